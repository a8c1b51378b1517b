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
_TECHNIQUES = {"m": "mag", "s": "spot"}
_STANDARD = {"CC": r"cc|cranio ?caudal", "MLO": r"mlo|medio ?lateral obl\w*"}
_WORDS: dict[SpecialKind, str] = {
    "spot": r"spot\w*|coned?",
    "magnification": r"(spot)?mag|magni\w+",
    "rolled": r"roll(ed)?|r[lmsi]",
    "tangential": r"[lr]?tan|tangen\w+",
    "cleavage": r"[lr]?cv|cleavage",
    "axillary": r"[lr]?at|axilla\w*",
    "lateral": r"ml|lm|true lateral|(medio ?lateral|latero ?medial)(?! obl)",
    "biopsy": r"(post)?biopsy|stereo\w*",
    "specimen": r"specimen",
    "contrast": r"contrast|ces?m|(low|high) energy",
    "subtraction": r"subtract\w+|recombined",
    "slice": r"slices?|tomo\w*|dbt",
    "implant": r"id|implant",
    "synthetic": r"synth\w*|c ?view",
}


def _spelled_out(view: str) -> str:
    """`LMCC` as `mag cc`."""
    words = []
    for word in re.findall(r"[^\W_]+", view.casefold()):
        if parts := _ABBREVIATION.fullmatch(word):
            words += [*map(_TECHNIQUES.__getitem__, parts[1] or ""), *filter(None, [parts[2], parts[3]])]
        else:
            words.append(word)
    return " ".join(words)


@lru_cache(maxsize=1000)
def named_kinds(view: str) -> frozenset[SpecialKind]:
    """Those that a sheet's cell or View Position names, such as `LMCC` or `CC spot`."""
    words = _spelled_out(view)
    kinds = frozenset(kind for kind, known in _WORDS.items() if re.search(rf"\b({known})\b", words))
    return kinds - {"slice"} if "synthetic" in kinds else kinds


def standard_view(view: str) -> str | None:
    words = _spelled_out(view)
    return next((name for name, known in _STANDARD.items() if re.search(rf"\b({known})\b", words)), None)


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
