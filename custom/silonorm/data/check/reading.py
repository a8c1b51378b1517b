"""Reads an export's images into the cache, and notes what is wrong with each."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from silonorm.core.process import Say, available_cores
from silonorm.data.case import CaseSettings, characteristic_headings
from silonorm.data.check import problems
from silonorm.data.check.problems import Findings, Kind
from silonorm.data.check.samples import Sample
from silonorm.data.images.cache import CachedArray, CachedImages, ImageCache, Made, Sighting, cached_array
from silonorm.data.images.picture import (
    ConstantImageError,
    Header,
    ImageError,
    ShadeFault,
    SliceGap,
    digest_pixels,
)
from silonorm.data.images.preprocessing import WHITE, Flaws, settle
from silonorm.data.images.settings import (
    SCREENING_KINDS,
    SPECIAL_KINDS,
    ImageSettings,
    SpecialKind,
    named_kinds,
    standard_view,
)
from silonorm.data.images.store import Listing
from silonorm.data.images.volume import Grid, in_hounsfield_units, prepare_volume, with_window
from silonorm.data.images.volume_files import DOUBTS, VolumeStore
from silonorm.data.site_file import SiteFile

if TYPE_CHECKING:
    from torch import Tensor

# Why an image that could be read may still mislead a model. `check`, `preview` and `predict` all say so.


class Doubt(NamedTuple):
    # For a site's check, which counts such images, and for one image.
    kind: Kind
    remark: str


_SHADES: dict[ShadeFault, str] = {
    "black": "nearly black",
    "white": "nearly white",
    "few_levels": "in few levels of grey",
}
_AFTER_RECALL = "Such images follow a recall, so they give the label away"
_NOT_STANDARD = "Such images differ from standard views"
# Each kind's name, and why it matters.
_SPECIAL: dict[SpecialKind, tuple[str, str]] = {
    "spot": ("spot compression view{s}", _AFTER_RECALL),
    "magnification": ("magnification view{s}", _AFTER_RECALL),
    "rolled": ("rolled view{s}", _AFTER_RECALL),
    "tangential": ("tangential view{s}", _AFTER_RECALL),
    "cleavage": ("cleavage view{s}", _AFTER_RECALL),
    "axillary": ("view{s} of the axilla", _AFTER_RECALL),
    "lateral": ("true lateral view{s}", _AFTER_RECALL),
    "contrast": ("contrast image{s}", _AFTER_RECALL),
    "slice": ("tomosynthesis slice{s}", _NOT_STANDARD),
    "biopsy": ("biopsy image{s}", _AFTER_RECALL),
    "specimen": ("specimen image{s}", _AFTER_RECALL),
    "implant": ("view{s} of a breast with an implant", _NOT_STANDARD),
    "synthetic": ("synthetic 2-D image{s}", _NOT_STANDARD),
    "projection": ("tomosynthesis projection{s}", _NOT_STANDARD),
    "subtraction": ("contrast subtraction image{s}", _AFTER_RECALL),
    "annotated": ("picture{s} with burnt-in annotation", "It may name the patient or mark the finding"),
}


def doubts(header: Header, flaws: Flaws, settled: ImageSettings) -> list[Doubt]:
    found = []
    if flaws.shades:
        remedy = (
            "Look at them with `silonorm preview`, and check the export's window, VOI table and bit depth"
        )
        kind = Kind("warning", f"image{{s}} that came out {_SHADES[flaws.shades]}", remedy)
        found.append(Doubt(kind, f"it came out {_SHADES[flaws.shades]}"))
    if flaws.breast_missed:
        found.append(Doubt(problems.NO_BREAST, "no clear breast was found, so it was used whole"))
    if header.other_modality and settled.kind == "mammogram":
        found.append(Doubt(problems.OTHER_MODALITY, "its modality is not MG"))
    if header.for_processing:
        found.append(Doubt(problems.FOR_PROCESSING, "it is a raw image (FOR PROCESSING)"))
    return found


def view_columns(site_file: SiteFile, cases: CaseSettings) -> Sequence[str]:
    return () if _takes_every_view(cases) else characteristic_headings("view", site_file.columns)


def _takes_every_view(cases: CaseSettings) -> bool:
    """Such a study reads no view's name. A site's `leave_out` then goes by the headers' codes alone."""
    return set(cases.special_views) == set(SPECIAL_KINDS)


def wanted_views(
    samples: Sequence[Sample],
    headers: Mapping[str, Header],
    site_file: SiteFile,
    images: ImageSettings,
    cases: CaseSettings,
    by_headers: bool,
    findings: Findings,
) -> list[Sample]:
    """Without the special views that the site leaves out, or that the study has not asked for."""
    # A row that finds its files by their headers stands for several views.
    columns = () if by_headers else view_columns(site_file, cases)
    views = [[headers[s.name].view or "", *(s.row.cells.get(name, "") for name in columns)] for s in samples]
    standard = set(map(standard_view, set().union(*views))) - {None}
    # A knee has a lateral view too, and an angiogram a subtraction.
    of_breasts = images.kind == "mammogram" or bool(standard)
    kept = []
    for sample, names in zip(samples, views, strict=True):
        header = headers[sample.name]
        is_mammogram, kinds = of_breasts or header.is_mammogram, set(header.special)
        if is_mammogram and not _takes_every_view(cases):
            kinds.update(*map(named_kinds, names))
        unasked = kinds - {*SCREENING_KINDS, *cases.special_views} if is_mammogram else set()
        if unwanted := kinds.intersection(site_file.leave_out) or unasked:
            kind = min(unwanted, key=SPECIAL_KINDS.index)
            name, reason = _SPECIAL[kind]
            why = f"{reason}. A study uses them if `evaluation.special_views` lists `{kind}`"
            remedy = f"`leave_out` lists `{kind}`" if kind in site_file.leave_out else why
            findings.add(Kind("warning", f"{name}, left out", remedy), sample.name)
            continue
        kept.append(sample)
        for kind in sorted(kinds if is_mammogram else kinds.intersection(SCREENING_KINDS)):
            name, reason = _SPECIAL[kind]
            remedy = f"{reason}. To leave them out, list `{kind}` under `leave_out`"
            findings.add(Kind("warning", name, remedy), sample.name)
    return kept


def remarks(header: Header, flaws: Flaws, settled: ImageSettings) -> str | None:
    """All that there is to say of one image. Only a model of whole mammograms expects standard views."""
    kinds = {*header.special, *named_kinds(header.view or "")} if settled.kind == "mammogram" else set()
    special = [f"it is a {_SPECIAL[kind][0].format(s='')}" for kind in sorted(kinds)]
    return "; ".join([*(doubt.remark for doubt in doubts(header, flaws, settled)), *special]) or None


# Reads an export's headers and pixels on several threads, and notes what is wrong with each file.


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


# Reads an export's volumes into the cache, as `reading` does its 2-D images.


_VOLUMES_TO_TELL = 5


@dataclass(frozen=True)
class VolumeEntry:
    name: str
    array: CachedArray
    side = None

    @property
    def flaws(self) -> Flaws:
        return Flaws(*self.array.notes["flaws"])

    @property
    def stored_digest(self) -> str:
        return self.array.notes["stored_digest"]

    @property
    def prepared_grid(self) -> Grid:
        return self._grids()[0]

    @property
    def stored_grids(self) -> list[Grid]:
        """Its own, and then `Volume.other_grids`."""
        return self._grids()[1:]

    def _grids(self) -> list[Grid]:
        return [Grid(tuple(shape), np.array(affine)) for shape, affine in self.array.notes["grids"]]


@dataclass(frozen=True)
class CachedVolumes:
    """`dataset.Images` of whole volumes. They differ in size, so they are taken one at a time."""

    cache: ImageCache
    entries: Sequence[VolumeEntry]
    settled: ImageSettings

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a patch."""
        return (1, *(self.settled.shape or ()))

    def image(self, row: int) -> np.ndarray:
        return np.divide(self.entries[row].array.open(), WHITE, dtype=np.float32)

    def take(self, rows: np.ndarray) -> "Tensor":
        import torch

        return torch.from_numpy(np.stack([self.image(row) for row in rows]))


class VolumeReader(ExportReader):
    # A thread holds a whole volume several times over.
    most_threads = 2

    def __init__(self, cache: ImageCache, findings: Findings, say: Say) -> None:
        super().__init__(cache, findings, say)
        self.store = self._volumes = VolumeStore(cache.store)

    def settle(self, images: ImageSettings, headers: Sequence[Header]) -> ImageSettings:
        """One window serves all of a site's volumes, so that a crop without air is CT like the others."""
        settled = images.for_volumes()
        return with_window(settled, lambda: self._holds_ct(settled))

    def _holds_ct(self, settled: ImageSettings) -> bool:
        def make(name: str) -> Made:
            return np.array([in_hounsfield_units(self._volumes.read(name, settled))]), {}

        names, votes = sorted(self._sightings), []
        for name in names[:: max(1, len(names) // _VOLUMES_TO_TELL)][:_VOLUMES_TO_TELL]:
            # `fill` names what cannot be read.
            with suppress(ImageError):
                vote = cached_array(self.cache, self._volumes.files(name), "is CT", partial(make, name))
                votes.append(bool(vote.open()[0]))
        return 2 * sum(votes) > len(votes)

    def fill(self, names: list[str], settled: ImageSettings) -> dict[str, Any]:
        entries = super().fill(names, settled)
        for name, entry in entries.items():
            for fault, reading in map(DOUBTS.__getitem__, entry.array.notes["doubts"]):
                remedy = f"For these, {reading}. Look at them with `silonorm preview`"
                self._findings.add(Kind("warning", f"NIfTI file{{s}} with {fault}", remedy), name)
        return entries

    def images(self, entries: Sequence[Any], settled: ImageSettings) -> CachedVolumes:
        return CachedVolumes(self.cache, entries, settled)

    def _look(self, name: str) -> Sighting:
        return Sighting(name, self._volumes.header(name), None)

    def _fill(self, name: str, settled: ImageSettings) -> VolumeEntry:
        def make() -> Made:
            stored = self._volumes.read(name, settled)
            prepared = prepare_volume(stored, settled)
            grids = (prepared.grid, stored.grid, *stored.other_grids)
            return prepared.pixels, {
                "grids": [[grid.shape, grid.affine.tolist()] for grid in grids],
                "stored_slices": stored.stored_slices,
                "stored_digest": digest_pixels(stored.voxels),
                "flaws": prepared.flaws,
                "doubts": stored.doubts,
            }

        recipe = f"volume {settled.spacing} {settled.window} {settled.version}"
        return VolumeEntry(name, cached_array(self.cache, self._volumes.files(name), recipe, make))
