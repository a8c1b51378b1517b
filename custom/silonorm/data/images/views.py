"""Kinds of mammogram that are not standard screening views, and how sheets and headers name them."""

import re
from functools import lru_cache
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator

SpecialKind = Literal[
    "spot",
    "magnification",
    "rolled",
    "tangential",
    "cleavage",
    "axillary",
    "lateral",
    "biopsy",
    "specimen",
    "contrast",
    "subtraction",
    "slice",
    "projection",
    "implant",
    "synthetic",
    "annotated",
]
SPECIAL_KINDS: tuple[SpecialKind, ...] = get_args(SpecialKind)
# These are taken at screening too, so they are used unless a site leaves them out.
SCREENING_KINDS = ("implant", "synthetic", "annotated")

# The labels of the ACR's quality control manual: side, technique, view and modifier, as in LMCC or RCCRL.
_ABBREVIATION = re.compile(r"[lr]?(m|s|sm|ms)?(cc|mlo|xcc[lm]?|ml|lm|lmo|fb|sio|iso)(id|r[lmsi]|tan|at)?")
_WORDS: dict[SpecialKind, str] = {
    "spot": r"spot\w*|coned?|s",
    "magnification": r"(spot)?mag|magni\w+|m",
    "rolled": r"roll(ed)?|r[lmsi]",
    "tangential": r"[lr]?tan|tangen\w+",
    "cleavage": r"[lr]?cv|cleavage",
    "axillary": r"[lr]?at|axilla\w*",
    "lateral": r"ml|lm|true lateral|(medio ?lateral|latero ?medial)(?! obl)",
    "biopsy": r"(post)?biopsy|stereo\w*",
    "specimen": r"specimen",
    "contrast": r"contrast|ces?m|(low|high) energy",
    "subtraction": r"subtract\w+|recombined",
    "slice": r"slices?",
    "implant": r"id|implant",
    "synthetic": r"synth\w*|c ?view",
}


def _spelled_out(view: str) -> str:
    """`LMCC` as `m cc`."""
    words = re.findall(r"[^\W_]+", view.casefold())
    found = ((word, _ABBREVIATION.fullmatch(word)) for word in words)
    return " ".join(" ".join([*(m[1] or ""), m[2], m[3] or ""]).strip() if m else word for word, m in found)


@lru_cache(maxsize=1000)
def named_kinds(view: str) -> frozenset[SpecialKind]:
    """Those that a sheet's cell or View Position names, such as `LMCC` or `CC spot`."""
    words = _spelled_out(view)
    return frozenset(kind for kind, known in _WORDS.items() if re.search(rf"\b({known})\b", words))


def is_of_a_breast(view: str) -> bool:
    """A knee has a mediolateral view too, but none of these."""
    return bool(re.search(r"\b(cc|mlo|cranio ?caudal)\b", _spelled_out(view)))


def _kinds(value: object) -> list[str]:
    """A list, or names with commas between them, in any case."""
    entries = value if isinstance(value, list | tuple) else [value or ""]
    names = [name for entry in entries for name in str(entry).replace(",", " ").lower().split()]
    if names == ["all"]:
        return list(SPECIAL_KINDS)
    if unknown := [name for name in names if name not in SPECIAL_KINDS]:
        raise ValueError(f"{unknown[0]!r} is no kind of image. Choose from {', '.join(SPECIAL_KINDS)}.")
    return names


SpecialKinds = Annotated[tuple[SpecialKind, ...], BeforeValidator(_kinds)]
