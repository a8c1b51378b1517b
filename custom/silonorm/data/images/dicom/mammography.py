"""What the header says of a mammogram: which kind of view it is, and which way up it is stored."""

import re

from pydicom import Dataset, uid

from silonorm.data.images.dicom.tags import text, texts
from silonorm.data.images.views import SpecialKind

# PS3.16 CID 4014 and 4015: each SNOMED CT code, and the SRT code of older files.
_VIEW_CODES: dict[SpecialKind, set[str]] = {
    "spot": {"399055006", "R-102D7"},
    "magnification": {"399163009", "R-102D6"},
    "rolled": {
        "399197002",
        "R-102D3",
        "399226006",
        "R-102D4",
        "414493004",
        "R-102CA",
        "415670009",
        "R-102C9",
    },
    "tangential": {"399110001", "R-102C2"},
    "cleavage": {"399161006", "R-102D2"},
    "axillary": {"399011000", "R-102D1", "442580003", "R-40AB2"},
    "lateral": {"399260004", "R-10224", "399352003", "R-10228"},
    "specimen": {"127457009", "G-8310"},
    "implant": {"399209000", "R-102D5"},
}
_STANDARD_VIEWS = {"399162004": "CC", "R-10242": "CC", "399368009": "MLO", "R-10226": "MLO"}
# Image Type's third and later values, PS3.3 C.8.11.7.1.4 and C.8.21.6.1.1.
_IMAGE_TYPES: dict[SpecialKind, str] = {
    "biopsy": r"STEREO_(SCOUT|MINUS|PLUS)|TOMO_SCOUT|(PREFIRE|POSTFIRE|POSTBIOPSY|POSTMARKER)(_MINUS|_PLUS)?",
    "synthetic": r"GENERATED_2D",
    "projection": r"TOMO_PROJ",
    "subtraction": r"SUBTRACTION|ADDITION",
    "contrast": r"(PRE|POST)_CONTRAST|(LOW|HIGH)_ENERGY",
    "slice": r"TOMOSYNTHESIS",
}
_PROJECTION_CLASSES = (
    uid.BreastProjectionXRayImageStorageForPresentation,
    uid.BreastProjectionXRayImageStorageForProcessing,
)
_ORIENTATION = re.compile(r"[AP][HFLR]*\\([HFLR][APHFLR]*)|([HFLR][APHFLR]*)\\[AP][HFLR]*")


def special_kinds(dataset: Dataset) -> list[SpecialKind]:
    views = list(dataset.get("ViewCodeSequence") or ())
    modifiers = [
        item for holder in (dataset, *views) for item in holder.get("ViewModifierCodeSequence") or ()
    ]
    codes = {text(item, "CodeValue") for item in views + modifiers}
    image_type = texts(dataset, "ImageType")[2:]
    kinds = {kind for kind, known in _VIEW_CODES.items() if codes & known}
    kinds |= {kind for kind, words in _IMAGE_TYPES.items() if any(re.fullmatch(words, v) for v in image_type)}
    if text(dataset, "BreastImplantPresent") == "YES":
        kinds.add("implant")
    if dataset.get("SOPClassUID") in _PROJECTION_CLASSES:
        kinds.add("projection")
    if text(dataset, "BurnedInAnnotation") == "YES":
        kinds.add("annotated")
    if dataset.get("SOPClassUID") == uid.BreastTomosynthesisImageStorage:
        kinds.add("slice")
    # Each of these says more exactly what the image is.
    if kinds & {"synthetic", "projection"}:
        kinds.discard("slice")
    if "subtraction" in kinds:
        kinds.discard("contrast")
    return sorted(kinds)


def laterality(dataset: Dataset) -> str:
    """The tags hold one letter, but some writers spell it out."""
    side = text(dataset, "ImageLaterality") or text(dataset, "Laterality")
    return {"LEFT": "L", "RIGHT": "R"}.get(side, side)


def view_position(dataset: Dataset) -> str:
    """Only the code is required, and only the two standard views are read from it."""
    codes = (text(item, "CodeValue") for item in dataset.get("ViewCodeSequence") or ())
    return next(filter(None, map(_STANDARD_VIEWS.get, codes)), text(dataset, "ViewPosition"))


def quarter_turns(dataset: Dataset) -> int:
    """Anticlockwise turns that put the head, or in a view from above the armpit, at the top.

    Patient Orientation gives the directions in which rows and columns run (PS3.3 C.7.6.1.1.1). One of them
    leads from chest wall to nipple or back. Any other content, such as CBIS-DDSM's `MLO`, says nothing.
    """
    match = _ORIENTATION.fullmatch(text(dataset, "PatientOrientation"))
    if match is None:
        return 0
    along_chest = match[1] or match[2]
    side = laterality(dataset)
    # Upright, the chest wall runs towards the feet, or else towards the other breast.
    backwards = "H" in along_chest or ("F" not in along_chest and along_chest[0] == side)
    return (0 if match[1] else 3) + (2 if backwards else 0)
