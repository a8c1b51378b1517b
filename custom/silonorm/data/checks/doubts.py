"""Why an image that could be read may still mislead a model. `check`, `preview` and `predict` all say so."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from silonorm.data import characteristics
from silonorm.data.cases import CaseSettings
from silonorm.data.checks import problems
from silonorm.data.checks.problems import Findings, Kind
from silonorm.data.checks.samples import Sample
from silonorm.data.images.picture import Header
from silonorm.data.images.preprocessing import Flaws
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.shades import ShadeFault
from silonorm.data.images.views import (
    SCREENING_KINDS,
    SPECIAL_KINDS,
    SpecialKind,
    named_kinds,
    standard_view,
)
from silonorm.data.site_file import SiteFile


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
    return () if _takes_every_view(cases) else characteristics.headings("view", site_file.columns)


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
