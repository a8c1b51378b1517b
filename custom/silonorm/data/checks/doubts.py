"""Why an image that could be read may still mislead a model. `check`, `preview` and `predict` all say so."""

from typing import NamedTuple

from silonorm.data.checks import problems
from silonorm.data.checks.problems import Kind
from silonorm.data.images.picture import Header
from silonorm.data.images.preprocessing import Flaws
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.shades import ShadeFault
from silonorm.data.images.views import SpecialKind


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
    "biopsy": ("biopsy image{s}", _AFTER_RECALL),
    "specimen": ("specimen image{s}", _AFTER_RECALL),
    "implant": ("view{s} of a breast with an implant", _NOT_STANDARD),
    "synthetic": ("synthetic 2-D image{s}", _NOT_STANDARD),
    "projection": ("tomosynthesis projection{s}", _NOT_STANDARD),
    "subtraction": ("contrast subtraction image{s}", _NOT_STANDARD),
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


def special_view(special: SpecialKind) -> Doubt:
    name, reason = _SPECIAL[special]
    remedy = f"{reason}. To leave them out, list `{special}` under `leave_out`"
    return Doubt(Kind("warning", name, remedy), f"it is a {name.format(s='')}")


def left_out(special: SpecialKind) -> Kind:
    return Kind("warning", f"{_SPECIAL[special][0]}, left out", f"`leave_out` lists `{special}`")


def remarks(header: Header, flaws: Flaws, settled: ImageSettings) -> str | None:
    """All that there is to say of one image. Only a model of whole mammograms expects standard views."""
    special = map(special_view, header.special if settled.kind == "mammogram" else ())
    return "; ".join(doubt.remark for doubt in (*doubts(header, flaws, settled), *special)) or None
