"""Which split a patient belongs to. It depends on that patient's id alone, so new patients move nobody."""

from silonorm.core.seeds import derive_seed
from silonorm.data.site_file import Shares
from silonorm.data.spelling import label_key, without_leading_zeros

SPLITS = ("train", "validation", "test")

_SPELLINGS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "holdout"], "test"),
}


def named_split(text: str) -> str | None:
    return _SPELLINGS.get(label_key(text))


def split_of(patient: str, shares: Shares) -> str:
    place = _place(patient)
    if place >= 1 - shares.test:
        return "test"
    return "validation" if place < shares.validation else "train"


def held_for_validation(patient: str, shares: Shares) -> bool:
    """For a sheet that names only training and test patients."""
    return _place(patient) < shares.validation


def _place(patient: str) -> float:
    """In [0, 1). A spreadsheet that drops an id's leading zeros does not move the patient."""
    return derive_seed("split", without_leading_zeros(patient)) / 2**63
