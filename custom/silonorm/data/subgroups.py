"""From each image's value to each case's subgroup, under names that may leave the site."""

import re
from collections import Counter
from collections.abc import Collection

import numpy as np

from silonorm.data.cases import Catalogue, Level

# Its images disagree. Too few patients have its value. It has none.
MIXED, OTHER, UNKNOWN = "mixed", "other", "unknown"


def subgroups_of(
    catalogue: Catalogue, name: str, level: Level, min_cell: int, public: Collection[str] = ()
) -> np.ndarray:
    """By image. A value that is not `public` keeps its name only if `min_cell` patients have it."""
    cases, values = catalogue.cases(level).tolist(), catalogue.characteristics[name].tolist()
    by_case: dict[int, str] = {}
    for case, value in zip(cases, values, strict=True):
        if value:
            by_case[case] = value if by_case.get(case, value) == value else MIXED
    groups = [by_case.get(case, UNKNOWN) for case in cases]
    holders = Counter(group for group, _ in set(zip(groups, catalogue.patients.tolist(), strict=True)))
    named = {UNKNOWN, MIXED, *public, *(group for group, count in holders.items() if count >= min_cell)}
    return np.array([group if group in named else OTHER for group in groups], dtype=str)


def reading_order(value: str) -> tuple[int, float, str]:
    """Numbers and bands rise, words follow by the alphabet, and the leftovers come last."""
    if value in (MIXED, OTHER, UNKNOWN):
        return 2, 0, value
    number = re.match(r"(<?)(\d+(\.\d+)?)", value)
    return (0, float(number[2]) - bool(number[1]), value) if number else (1, 0, value.casefold())
