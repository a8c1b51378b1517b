"""Reads an export's images into the cache, and says what is wrong with each, for a site or for one image."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from silonorm.core.process import Say, available_cores
from silonorm.data.case import Case, CaseSettings, DataSpec, headings_of
from silonorm.data.check import problems
from silonorm.data.check.problems import UNREADABLE, Fault, Findings
from silonorm.data.check.rows import Headers
from silonorm.data.images import settings
from silonorm.data.images.picture import ConstantImageError, Header, ImageError, SliceGap
from silonorm.data.images.reader import Entry, ImageCache, Listing, LoadedImage
from silonorm.data.images.settings import SCREENING_KINDS, SPECIAL_KINDS, SPECIAL_VIEWS, ImageSettings
from silonorm.data.site_file import SiteFile

Result = TypeVar("Result")

_LOOK = "Look at them with `silonorm preview`"
_FAULTS = {ConstantImageError: problems.CONSTANT, SliceGap: problems.MISSING_SLICE}


class Flaw(NamedTuple):
    """Why an image that could be read may still mislead a model."""

    # For a site's check, which counts such images; for one image; and for its tile in a preview.
    fault: Fault
    remark: str
    caption: str | None = None


def _shades(look: str) -> Flaw:
    remedy = f"{_LOOK}, and check the export's window, VOI table and bit depth"
    warning = problems.warning(f"image{{s}} that came out {look}", remedy)
    return Flaw(warning, f"it came out {look}", "poor shades")


def _orientation(fault: str, reading: str) -> Flaw:
    warning = problems.warning(f"NIfTI file{{s}} with {fault}", f"For these, {reading}. {_LOOK}")
    return Flaw(warning, f"it has {fault}, so {reading}")


FLAWS = {
    "black": _shades("nearly black"),
    "white": _shades("nearly white"),
    "few_levels": _shades("in few levels of grey"),
    "no_breast": Flaw(
        problems.NO_BREAST, "no clear breast was found, so it was used whole", "no clear breast"
    ),
    "stale_sform": _orientation(
        "an sform that contradicts the voxel sizes in pixdim", "pixdim and the qform are used"
    ),
    "two_orientations": _orientation("a qform and an sform of different orientations", "the sform is used"),
    "no_orientation": _orientation(
        "no orientation", "the axes are taken to point to the left, the front and the head"
    ),
}


class ExportReader:
    """Reads on several threads. What cannot be read goes into the findings, and not into the results."""

    def __init__(self, listing: Listing, cache: Path | None, findings: Findings, say: Say) -> None:
        self.listing, self.cache = listing, ImageCache(listing, cache)
        self._findings, self._say = findings, say
        self._headers: dict[str, Header] = {}

    def all_headers(self, spare: Collection[str]) -> dict[str, Header]:
        """No row has asked for these files yet, so one that holds no image is no error."""

        def look(name: str) -> Header | None:
            return self.cache.header(name) if name not in spare and self.listing.holds_image(name) else None

        self._headers |= self.each(look, self.listing.names, "headers", problems.NOT_AN_IMAGE)
        return dict(self._headers)

    def headers(self, names: list[str]) -> dict[str, Header]:
        unseen = [name for name in names if name not in self._headers]
        self._headers |= self.each(self.cache.header, unseen, "headers")
        return {name: self._headers[name] for name in names if name in self._headers}

    def settle(self, images: ImageSettings, headers: Sequence[Header]) -> ImageSettings:
        return self.cache.settle(images, headers, sorted(self._headers))

    def fill(self, names: list[str], settled: ImageSettings) -> dict[str, Entry]:
        """Puts the images into the cache. `headers` must have seen them."""
        entries = self.each(lambda name: self.cache.entry(name, settled), names, "images")
        for name, entry in entries.items():
            for flaw in _flaws(self._headers[name], entry.flaws, settled):
                self._findings.add(flaw.fault, name)
            if self._headers[name].is_mammogram and settled.kind == "plain":
                self._findings.add(problems.UNCROPPED, name)
        return entries

    def each(
        self, work: Callable[[str], Result | None], names: list[str], what: str, fault: Fault = UNREADABLE
    ) -> dict[str, Result]:
        def attempt(name: str) -> Result | ImageError | None:
            try:
                return work(name)
            except ImageError as error:
                # A new error, as the old one's traceback would keep the file's pixels in memory.
                return type(error)(str(error))

        results, pool = {}, ThreadPoolExecutor(min(available_cores(), self.listing.reader.most_threads))
        try:
            for done, (name, result) in enumerate(zip(names, pool.map(attempt, names), strict=True), 1):
                self._say(f"Read {done:,} of {len(names):,} {what}.")
                if isinstance(result, ImageError):
                    self._findings.add(_FAULTS.get(type(result), fault), f"{name}: {result}")
                elif result is not None:
                    results[name] = result
        finally:
            # So that Ctrl-C ends it soon.
            pool.shutdown(cancel_futures=True)
        return results


def remarks(image: LoadedImage) -> str | None:
    """All that there is to say of one image. Only a model of whole mammograms expects standard views."""
    header = image.header
    said = [flaw.remark for flaw in _flaws(header, image.prepared.flaws, image.settled)]
    if image.settled.kind == "mammogram":
        kinds = sorted({*header.special, *settings.named_kinds(header.view or "")})
        said += [f"it is a {SPECIAL_VIEWS[kind].noun.format(s='')}" for kind in kinds]
    return "; ".join(said) or None


def _flaws(header: Header, of_pixels: Sequence[str], settled: ImageSettings) -> list[Flaw]:
    found = [FLAWS[name] for name in of_pixels]
    if header.other_modality and settled.kind == "mammogram":
        found.append(Flaw(problems.OTHER_MODALITY, "its modality is not MG"))
    if header.for_processing:
        found.append(Flaw(problems.FOR_PROCESSING, "it is a raw image (FOR PROCESSING)"))
    return found


def wanted_views(
    cases: list[Case], headers: Headers, site: SiteFile, spec: DataSpec, by_headers: bool, findings: Findings
) -> list[Case]:
    """Without the special views that the site leaves out, or that the study has not asked for."""
    # A row that finds its files by their headers stands for several views.
    columns = () if by_headers else view_columns(site, spec.evaluation)
    views = [[headers[c.name].view or "", *(c.row.cells.get(name, "") for name in columns)] for c in cases]
    # A knee has a lateral view too, and an angiogram a subtraction.
    of_breasts = spec.images.kind == "mammogram" or any(map(settings.is_standard_view, set().union(*views)))
    kept = []
    for case, names in zip(cases, views, strict=True):
        header = headers[case.name]
        is_mammogram, kinds = of_breasts or header.is_mammogram, set(header.special)
        if is_mammogram and not _takes_every_view(spec.evaluation):
            kinds.update(*map(settings.named_kinds, names))
        unasked = kinds - {*SCREENING_KINDS, *spec.evaluation.special_views} if is_mammogram else set()
        if unwanted := kinds.intersection(site.leave_out) or unasked:
            kind = min(unwanted, key=SPECIAL_KINDS.index)
            noun, _, reason = SPECIAL_VIEWS[kind]
            why = f"{reason}. A study uses them if `evaluation.special_views` lists `{kind}`"
            remedy = f"`leave_out` lists `{kind}`" if kind in site.leave_out else why
            findings.add(problems.warning(f"{noun}, left out", remedy), case.name)
            continue
        kept.append(case)
        for kind in sorted(kinds if is_mammogram else kinds.intersection(SCREENING_KINDS)):
            noun, _, reason = SPECIAL_VIEWS[kind]
            remedy = f"{reason}. To leave them out, list `{kind}` under `leave_out`"
            findings.add(problems.warning(noun, remedy), case.name)
    return kept


def view_columns(site_file: SiteFile, evaluation: CaseSettings) -> Sequence[str]:
    return () if _takes_every_view(evaluation) else headings_of("view", site_file.columns)


def _takes_every_view(evaluation: CaseSettings) -> bool:
    """Such a study reads no view's name. A site's `leave_out` then goes by the headers' codes alone."""
    return set(evaluation.special_views) == set(SPECIAL_KINDS)
