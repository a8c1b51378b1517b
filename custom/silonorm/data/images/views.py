"""Kinds of image that are not standard screening views. A site file's `leave_out` names them."""

from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator

SpecialKind = Literal[
    "spot",
    "magnification",
    "biopsy",
    "specimen",
    "implant",
    "synthetic",
    "projection",
    "subtraction",
    "annotated",
]


def _kinds(value: object) -> list[str]:
    """A list, or names with commas between them, in any case."""
    entries = value if isinstance(value, list | tuple) else [value or ""]
    names = [name for entry in entries for name in str(entry).replace(",", " ").lower().split()]
    if unknown := [name for name in names if name not in get_args(SpecialKind)]:
        raise ValueError(
            f"{unknown[0]!r} is no kind of image. Choose from {', '.join(get_args(SpecialKind))}."
        )
    return names


LeftOutKinds = Annotated[tuple[SpecialKind, ...], BeforeValidator(_kinds)]
