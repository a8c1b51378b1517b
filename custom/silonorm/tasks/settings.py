"""A study's `evaluation:` key."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field, field_validator

from silonorm.core.errors import ConfigError
from silonorm.core.settings import Settings, nearest_name

METRICS = ("accuracy", "balanced_accuracy", "auc", "sensitivity")
MAX_REPLICATES = 5000

_FINDINGS = {"malignant", "cancer", "positive", "abnormal", "disease", "tumor", "tumour", "yes", "true", "1"}
_NO_FINDINGS = {"benign", "normal", "negative", "healthy", "control", "no", "false", "0"}


class EvaluationSettings(Settings):
    # Rounds between validations; 0 is never.
    every: int = Field(5, ge=0)
    select_by: str = "accuracy"
    keep: Literal["best", "last"] = "best"
    # Sensitivity is read off the ROC curve at this specificity.
    specificity: float = Field(0.9, gt=0, lt=1)
    positive_class: str | None = None
    # Resamples of the test patients; 0 gives no intervals.
    replicates: int = Field(500, ge=0, le=MAX_REPLICATES)

    @field_validator("select_by")
    @classmethod
    def _is_a_metric(cls, name: str) -> str:
        if name not in METRICS:
            raise ValueError(f"unknown metric {name!r}. {nearest_name(name, list(METRICS))}")
        return name

    @field_validator("replicates")
    @classmethod
    def _can_give_an_interval(cls, replicates: int) -> int:
        if 0 < replicates < 40:
            raise ValueError(f"{replicates} is too few for a 95% interval. Give 40 or more, or 0 for none.")
        return replicates

    def positive_index(self, classes: Sequence[str]) -> int | None:
        """The class whose sensitivity is reported, or None for the mean over classes."""
        names = list(classes)
        if self.positive_class is not None:
            if self.positive_class not in names:
                raise ConfigError(
                    f"evaluation.positive_class is {self.positive_class!r}, which is not a class of these "
                    f"data. {nearest_name(self.positive_class, names)}"
                )
            return names.index(self.positive_class)
        if len(names) != 2:
            return None
        first, second = (name.casefold() for name in names)
        return 0 if first in _FINDINGS or second in _NO_FINDINGS else 1
