"""What a study counts as one case, and what a site knows of each image besides its pixels and label."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_validator

from silonorm.core.settings import Settings, listed
from silonorm.data.images.views import SpecialKinds
from silonorm.data.spelling import heading_key

Level = Literal["image", "breast", "exam"]
TaskName = Literal["classification", "multilabel", "segmentation"]
MAX_SUBGROUPS = 10


def _singular(value: object) -> object:
    return re.sub(r"(ination)?s?$", "", value.strip().lower(), count=1) if isinstance(value, str) else value


class CaseSettings(Settings):
    """The part of a study's `evaluation:` that decides what a site reads of its sheet and headers."""

    level: Annotated[Level, BeforeValidator(_singular)] = "image"
    # Columns of the label sheet, or DICOM tags.
    subgroups: Annotated[
        tuple[Annotated[str, Field(min_length=1, max_length=60)], ...],
        BeforeValidator(listed),
        Field(max_length=MAX_SUBGROUPS),
    ] = ()
    # The ages at which a new band starts.
    age_bands: Annotated[
        tuple[Annotated[int, Field(ge=1, le=90)], ...],
        BeforeValidator(listed),
        Field(min_length=1, max_length=20),
    ] = (40, 50, 60, 70)
    # How a site splits its patients where its sheet does not: see `silonorm.data.splits`.
    split: Literal["by_class", "by_id", "all_test"] = "by_class"
    # Those that are used, although screening does not take them.
    special_views: SpecialKinds = ()

    def at_site(self, only_tests: bool) -> Self:
        """Under `by_id` a patient's split follows from the id and the site file, at a test site too."""
        is_whole = only_tests and self.split == "by_class"
        return self.model_copy(update={"split": "all_test"}) if is_whole else self

    @field_validator("subgroups")
    @classmethod
    def _each_once(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        first: dict[str, str] = {}
        for name in names:
            first.setdefault(heading_key(name), name)
        return tuple(first.values())

    @field_validator("age_bands")
    @classmethod
    def _rising(cls, ages: tuple[int, ...]) -> tuple[int, ...]:
        if any(later <= earlier for earlier, later in pairwise(ages)):
            raise ValueError("list the ages at which a band starts in rising order, as in [50, 65].")
        return ages


@dataclass(frozen=True)
class Catalogue:
    """Text by row of a site's images. It names patients, so none of it leaves the site."""

    classes: tuple[str, ...]
    names: np.ndarray
    patients: np.ndarray
    # Empty where they are not known.
    exams: np.ndarray
    sides: np.ndarray
    # Each image's value, for those of the study's subgroups that this site gives.
    characteristics: dict[str, np.ndarray]
    # In years, or NaN.
    ages: np.ndarray

    def cases(self, level: Level) -> np.ndarray:
        """A number for each image, which the images of one case share."""
        return self._numbers[level]

    @cached_property
    def _numbers(self) -> dict[str, np.ndarray]:
        def numbered(*columns: np.ndarray) -> np.ndarray:
            return np.unique(np.rec.fromarrays(columns), return_inverse=True)[1]

        # An image of no known side stands alone.
        breasts = np.where(self.sides == "", self.names, self.sides)
        return {
            "image": np.arange(len(self.names)),
            "breast": numbered(self.patients, self.exams, breasts),
            "exam": numbered(self.patients, self.exams),
        }
