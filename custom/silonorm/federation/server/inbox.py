"""Collect the replies to one set of requests, and keep out any that must not reach the model."""

import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from silonorm.core.errors import SilonormError
from silonorm.core.files import tensor_write_error, write_failure
from silonorm.core.tensors import Tensors, first_non_finite
from silonorm.federation.protocol.messages import Failed, Message, Reply, Request

# Replies beyond this many bytes wait on disk, so the server's memory does not grow with the sites.
MEMORY_BUDGET = 96 << 20

# Why a reply cannot be used, or None.
Check = Callable[[Message], str | None]


class Spool:
    """Holds tensors until all sites have replied and they can be added up in a fixed order."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bytes = self._files = 0

    def hold(self, tensors: Tensors) -> Callable[[], Tensors]:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._bytes + size <= MEMORY_BUDGET:
            self._bytes += size
            return lambda: tensors
        self._files += 1
        path = self._folder / f"{self._files}.safetensors"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
        except SafetensorError as error:
            raise write_failure(path, tensor_write_error(error)) from error
        except OSError as error:
            raise write_failure(path, error) from error
        return partial(load_file, path)

    def clear(self) -> None:
        self._bytes = self._files = 0
        shutil.rmtree(self._folder, ignore_errors=True)


class Replies:
    """An `Inbox` that needs `needed` good replies."""

    def __init__(self, requests: Mapping[str, Message], check: Check, needed: int, spool: Spool) -> None:
        self._asked = {site: request.header for site, request in requests.items()}
        self._check = check
        self._needed = needed
        self._spool = spool
        self._pending = set(requests)
        self._loaders: dict[str, Callable[[], Tensors]] = {}
        self._headers: dict[str, Request | Reply] = {}
        self._own_error: SilonormError | None = None
        # Why each site that is out is out.
        self.causes: dict[str, str] = {}
        # The sites that did reply, with an error or with something unusable.
        self.refused: set[str] = set()
        self.stale: dict[str, str] = {}
        self.diverged = False
        self.bytes = 0

    @property
    def waiting_for(self) -> set[str]:
        is_hopeless = self._own_error or len(self._headers) + len(self._pending) < self._needed
        return set() if is_hopeless else set(self._pending)

    @property
    def headers(self) -> dict[str, Request | Reply]:
        """The accepted replies, in the order of the requests and not of their arrival."""
        return {site: self._headers[site] for site in self._asked if site in self._headers}

    def loader(self, site: str) -> Callable[[], Tensors]:
        return self._loaders[site]

    def accept(self, site: str, reply: Message) -> bool:
        asked, header = self._asked.get(site), reply.header
        if asked is None or (header.request_id, header.round) != (asked.request_id, asked.round):
            self.stale[site] = (
                f"its reply was rejected as stale: it answers another request, of round {header.round}."
            )
            return False
        if site not in self._pending:
            return False
        self.bytes += reply.size
        if cause := self._cause_against(reply):
            self.refused.add(site)
            self.fail(site, cause)
            return False
        try:
            self._loaders[site] = self._spool.hold(reply.tensors)
        except SilonormError as error:
            self._own_error = error
            return False
        self._headers[site] = header
        self._pending.remove(site)
        return True

    def fail(self, site: str, cause: str) -> None:
        if site in self._pending:
            self._pending.remove(site)
            self.causes[site] = cause if cause.endswith((".", "?")) else f"{cause}."

    def close(self, timeout: float) -> None:
        if self._own_error:
            raise self._own_error
        for site in sorted(self.waiting_for):
            self.fail(site, self.stale.get(site, f"no reply within {timeout:g} s (federation.round_timeout)"))
        self._pending.clear()

    def _cause_against(self, reply: Message) -> str | None:
        if isinstance(reply.header, Failed):
            self.diverged |= reply.header.diverged
            return reply.header.cause[:4000] or "it failed"
        if name := first_non_finite(reply.tensors):
            self.diverged = True
            return f"its reply was rejected: {name} is not finite"
        problem = self._check(reply)
        return problem and f"its reply was rejected: {problem}"
