"""FLARE's Executor: it passes each task to the site, and the site's reply back."""

import gc
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.x509.verification import VerificationError
from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal
from nvflare.lighter import utils

from silonorm.core.errors import ConfigError, SilonormError
from silonorm.core.process import keep_freed_memory
from silonorm.federation.messages import Failed, Message, Prepare
from silonorm.federation.site.site import Site
from silonorm.flare import layout
from silonorm.flare.internals import set_patience
from silonorm.flare.simulator import Simulation
from silonorm.flare.wire import (
    LARGE_BYTES,
    TAKE_TURNS,
    TASK_BYTES,
    TASK_IS_READY,
    await_turn,
    end_turn,
    from_shareable,
    refuse_filters_that_break_sums,
    to_shareable,
)
from silonorm.study import ResolvedStudy, load_study
from silonorm.study.preflight import find_site_file
from silonorm.training.device import take_place, why_no_gpu
from silonorm.version import VERSION

# How long a site waits for the server's word before it looks for a task anyway.
POLL_SECONDS = 5.0
# Before a process's first task, the server does not know that it listens.
FIRST_POLL_SECONDS = 0.1
# A message is taken for lost after this long, and the time that it needs on the slowest link.
LOST_SECONDS = 15.0
SLOWEST_BYTES_A_SECOND = 32_000
# FLARE sends a message in pieces of this size, and waits anew for each.
PIECE_BYTES = 1 << 20


class SiteExecutor(Executor):
    """It takes no arguments, so a job cannot point a site at any path."""

    def __init__(self) -> None:
        super().__init__()
        self._site: Site | None = None
        self._task_is_ready = threading.Event()
        self._poll_seconds = FIRST_POLL_SECONDS
        self._word = Shareable()
        self._is_fetching_in_turn = False
        # Direct calls arrive on many threads, and may overlap with a task. torch keeps its caches by thread.
        self._worker = ThreadPoolExecutor(1)
        self._last_reply: Message | None = None
        self._place = 0

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.START_RUN:
            fl_ctx.get_engine().register_aux_message_handler(TASK_IS_READY, self._hear)
            # The many objects of torch's modules need not be searched for garbage again.
            gc.freeze()
            keep_freed_memory()
            if not _is_simulated(fl_ctx):
                self._settle_in(fl_ctx)
        elif event_type == EventType.BEFORE_PULL_TASK:
            self._await_task(fl_ctx)
            self._expect_losses(fl_ctx)
        elif event_type == EventType.AFTER_PULL_TASK and self._is_fetching_in_turn:
            self._is_fetching_in_turn = False
            end_turn(fl_ctx)
        elif event_type == EventType.END_RUN and self._site:
            self._worker.submit(self._site.abandon_round)

    def execute(
        self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal
    ) -> Shareable:
        self._poll_seconds = POLL_SECONDS
        reply = self._worker.submit(self._reply_to, from_shareable(shareable), fl_ctx).result()
        if isinstance(reply.header, Failed) and not _is_simulated(fl_ctx):
            # FLARE can forward this log to the server, so it gets only what the server is told anyway.
            self.log_error(fl_ctx, f"The task {task_name} failed: {reply.header.cause}")
        if self._word.get(TAKE_TURNS) and reply.size > LARGE_BYTES:
            await_turn(fl_ctx, abort_signal)
        self._expect_losses(fl_ctx, reply.size)
        return to_shareable(reply)

    def _settle_in(self, fl_ctx: FLContext) -> None:
        # Jobs that run at once at a site take its GPUs in turn. The lock ends with the process.
        self._place, self._lock = take_place(layout.kept_folder(_kit(fl_ctx)))
        if reason := why_no_gpu():
            self.log_warning(fl_ctx, f"This site can use no GPU: {reason}.")
        # FLARE would write a dozen lines for each round, to each of its logs.
        logging.getLogger("nvflare.private.fed.client").setLevel(logging.WARNING)

    def _expect_losses(self, fl_ctx: FLContext, reply_bytes: int = 0) -> None:
        """FLARE's five minutes are long for a message that a reset has lost, and short for a large update."""
        if not _is_simulated(fl_ctx):
            fetched = min(self._word.get(TASK_BYTES, PIECE_BYTES), PIECE_BYTES)
            fetch, submit = (LOST_SECONDS + size / SLOWEST_BYTES_A_SECOND for size in (fetched, reply_bytes))
            set_patience(fl_ctx, fetch=fetch, check=LOST_SECONDS, submit=submit)

    def _reply_to(self, request: Message, fl_ctx: FLContext) -> Message:
        """A request comes twice if the answer to its direct call was slow or lost."""
        if self._last_reply and self._last_reply.echo == request.echo:
            return self._last_reply
        try:
            if self._site is None or isinstance(request.header, Prepare):
                self._site = _open_site(fl_ctx, self._place)
            reply = self._site.handle(request)
        except SilonormError as error:
            reply = Message(Failed(**request.echo, cause=error.shareable))
        # A masked reply cannot be made twice.
        is_masked = getattr(request.header, "cohort", None)
        self._last_reply = reply if reply.size <= LARGE_BYTES or is_masked else None
        return reply

    def _hear(self, topic: str, request: Shareable, fl_ctx: FLContext) -> Shareable:
        self._word = request
        self._task_is_ready.set()
        return make_reply(ReturnCode.OK)

    def _await_task(self, fl_ctx: FLContext) -> None:
        """A fetch that finds no task costs half a second in the simulator, and traffic everywhere."""
        abort_signal, deadline = fl_ctx.get_run_abort_signal(), time.monotonic() + self._poll_seconds
        while time.monotonic() < deadline and not abort_signal.triggered:
            if self._task_is_ready.wait(FIRST_POLL_SECONDS):
                self._task_is_ready.clear()
                if self._word[TAKE_TURNS] and self._word[TASK_BYTES] > LARGE_BYTES:
                    await_turn(fl_ctx, abort_signal)
                    self._is_fetching_in_turn = True
                return


def _is_simulated(fl_ctx: FLContext) -> bool:
    return bool(fl_ctx.get_prop(FLContextKey.SIMULATE_MODE))


def _kit(fl_ctx: FLContext) -> Path:
    return Path(fl_ctx.get_workspace().get_root_dir()).absolute()


def _open_site(fl_ctx: FLContext, place: int) -> Site:
    name, simulated = fl_ctx.get_identity_name(), _is_simulated(fl_ctx)
    if simulated:
        simulation = Simulation.inherited()
        study = load_study(simulation.study_file)
        folder = simulation.results(study.name) / "sites" / name
        site_file = None if study.simulate else find_site_file(name, simulation.site_configs)
    else:
        kit = _kit(fl_ctx)
        study = _deployed_study(fl_ctx)
        folder = layout.kept_folder(kit, study.name)
        site_file = layout.site_file(kit, study.dataset)
        if study.simulate and not site_file.exists():
            site_file = None
    return Site(
        study,
        name,
        folder,
        site_file=site_file,
        simulated=simulated,
        place=place,
        check_engine=partial(refuse_filters_that_break_sums, study, fl_ctx),
        endorser=None
        if simulated
        else KitEndorser(Path(fl_ctx.get_workspace().get_startup_kit_dir()).absolute()),
    )


def _deployed_study(fl_ctx: FLContext) -> ResolvedStudy:
    path = layout.deployed_study(fl_ctx.get_prop(FLContextKey.APP_ROOT))
    try:
        return load_study(path)
    except ConfigError as error:
        problem = error.problems[0].replace(str(path), path.name)
        raise ConfigError(
            f"its silonorm {VERSION} cannot read the study. Install the server's. {problem}"
        ) from error


# A startup kit's certificate vouches for its site's masking key.
#
# Whoever provisioned the kits can make any certificate, so against the coordinator only pinned keys help.


@dataclass(frozen=True)
class KitEndorser:
    startup: Path

    def endorse(self, statement: str) -> dict[str, str]:
        key = utils.load_private_key_file(self.startup / "client.key")
        chain = (self.startup / "client.crt").read_text(encoding="ascii")
        return {"certificates": chain, "signature": utils.sign_content(statement, key)}

    def is_endorsed(self, site: str, statement: str, endorsement: dict[str, str]) -> bool:
        root = utils.load_crt(self.startup / "rootCA.pem")
        try:
            own, *issuers = x509.load_pem_x509_certificates(endorsement["certificates"].encode())
            utils.verify_cert_chain(own, issuers, root)
            utils.verify_content(statement, endorsement["signature"], own.public_key())
        except (KeyError, TypeError, ValueError, InvalidSignature, VerificationError):
            return False
        return [name.value for name in own.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)] == [site]
