"""Reads an export's headers and pixels on several threads, and notes what is wrong with each file."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from silonorm.core.cores import available_cores
from silonorm.core.progress import Say
from silonorm.data.checks import problems
from silonorm.data.checks.doubts import doubts
from silonorm.data.checks.problems import Findings, Kind
from silonorm.data.images.cache import CachedImages, ImageCache, Sighting
from silonorm.data.images.picture import ConstantImageError, Header, ImageError, SliceGap
from silonorm.data.images.preprocessing import settle
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.store import Listing

Result = TypeVar("Result")

_CHUNK = 64
_FAULTS = {ConstantImageError: problems.CONSTANT, SliceGap: problems.MISSING_SLICE}


class ExportReader:
    # Each holds a full-size image several times over, about 400 MB for a large one.
    most_threads = 8

    def __init__(self, cache: ImageCache, findings: Findings, say: Say) -> None:
        self.cache, self._findings, self._say = cache, findings, say
        self.store: Listing = cache.store
        self._sightings: dict[str, Sighting] = {}

    def all_headers(self, spare: Collection[str]) -> dict[str, Header]:
        """No row has asked for these files yet, so one that holds no image is no error."""

        def look(name: str) -> Sighting | None:
            return self._look(name) if name not in spare and self.store.holds_image(name) else None

        self._sightings |= self.each(look, self.store.names, "headers", problems.NOT_AN_IMAGE)
        return {name: sighting.header for name, sighting in self._sightings.items()}

    def headers(self, names: list[str]) -> dict[str, Header]:
        """Of the files that have one."""
        unseen = [name for name in names if name not in self._sightings]
        self._sightings |= self.each(self._look, unseen, "headers")
        return {name: self._sightings[name].header for name in names if name in self._sightings}

    def fill(self, names: list[str], settled: ImageSettings) -> dict[str, Any]:
        """Puts the files into the cache. `headers` must have seen them."""
        entries = dict(self.each(lambda name: self._fill(name, settled), names, "images"))
        for name, entry in entries.items():
            header = self._sightings[name].header
            for doubt in doubts(header, entry.flaws, settled):
                self._findings.add(doubt.kind, name)
            if header.is_mammogram and settled.kind == "plain":
                self._findings.add(problems.UNCROPPED, name)
        return entries

    def settle(self, images: ImageSettings, headers: Sequence[Header]) -> ImageSettings:
        return settle(images, headers)

    def images(self, entries: Sequence[Any], settled: ImageSettings) -> Any:
        return CachedImages(self.cache, entries, settled)

    def _look(self, name: str) -> Sighting:
        return self.cache.look(name)

    def _fill(self, name: str, settled: ImageSettings) -> Any:
        return self.cache.fill(self._sightings[name], settled)

    def each(
        self,
        work: Callable[[str], Result | None],
        names: list[str],
        what: str,
        fault: Kind = problems.UNREADABLE,
    ) -> Iterator[tuple[str, Result]]:
        """The results that there are, in order. Chunks keep the queue short, so that Ctrl-C ends it soon."""

        def attempt(name: str) -> Result | ImageError | None:
            try:
                return work(name)
            except ImageError as error:
                # A new error, as the old one's traceback would keep the file's pixels in memory.
                return type(error)(str(error))

        with ThreadPoolExecutor(min(available_cores(), self.most_threads)) as pool:
            for start in range(0, len(names), _CHUNK):
                chunk = names[start : start + _CHUNK]
                for done, (name, result) in enumerate(
                    zip(chunk, pool.map(attempt, chunk), strict=True), start + 1
                ):
                    self._say(f"Read {done:,} of {len(names):,} {what}.")
                    if isinstance(result, ImageError):
                        self._findings.add(_FAULTS.get(type(result), fault), f"{name}: {result}")
                    elif result is not None:
                        yield name, result
