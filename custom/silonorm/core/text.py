"""Users' text, kept as text wherever it is written."""

import re


def as_cell(text: str) -> str:
    """A spreadsheet runs a CSV cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts site-2 before site-10. For lists that people read, never for sums or masks."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))]
