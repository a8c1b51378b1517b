"""A study's `evaluation:` key."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from pydantic import Field, field_validator

from silonorm.core.errors import ConfigError
from silonorm.core.settings import nearest_name
from silonorm.data.case import CaseSettings

METRICS = ("accuracy", "balanced_accuracy", "auc", "sensitivity")
# Accuracy compares no two images, so it has one form.
WITHIN_SITE = {name: f"within_site_{name}" for name in METRICS[1:]}
ALL_METRICS = (*METRICS, *WITHIN_SITE.values())
SEGMENTATION_METRICS = ("dice", "iou", "hd95", "false_alarms")
SELECTABLE = {  # ALIAS
    "classification": ("auc", "accuracy", "balanced_accuracy", "sensitivity"),
    "multilabel": ("auc", "accuracy", "balanced_accuracy", "sensitivity"),
    "segmentation": SEGMENTATION_METRICS[:2],
}
METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "sensitivity": "sensitivity on the ROC curve",
    "average_precision": "average precision",
    "dice": "Dice",
    "iou": "IoU",
    "hd95": "95% Hausdorff distance",
    "false_alarms": "false alarms",
    "brier": "Brier score",
    "slope": "calibration slope",
    "observed_over_expected": "observed over expected cases",
    "threshold_sensitivity": "sensitivity at the threshold",
    "threshold_specificity": "specificity at the threshold",
    "threshold_ppv": "PPV at the threshold",
    "threshold_recall_rate": "recall rate at the threshold",
}
METRIC_NAMES |= {form: f"{METRIC_NAMES[name]} (within sites)" for name, form in WITHIN_SITE.items()}
MAX_REPLICATES = 5000

_FINDINGS = {"malignant", "cancer", "positive", "abnormal", "disease", "tumor", "tumour", "yes", "true", "1"}
_NO_FINDINGS = {"benign", "normal", "negative", "healthy", "control", "no", "false", "0"}


def metrics_of(metric: str) -> tuple[str, ...]:  # ALIAS
    """All that a comparison holds where this one ranks."""
    return SEGMENTATION_METRICS if metric in SEGMENTATION_METRICS else ALL_METRICS


def pooled_form(metric: str) -> str:
    return metric.removeprefix("within_site_")


def ranking_form(metric: str, results: Iterable[Mapping[str, Any]]) -> str:
    """The metric's within-site form; if any of the results lacks it, the pooled one stands in for all."""
    form = WITHIN_SITE.get(metric, metric)
    return form if all(_value(result, form) is not None for result in results) else metric


def _value(metrics: Mapping[str, Any], name: str) -> float | None:
    """summary.json holds a record for each metric, and rounds.jsonl the bare value."""
    entry = metrics.get(name)
    return entry["value"] if isinstance(entry, Mapping) else entry


class EvaluationSettings(CaseSettings):
    # Rounds between validations; 0 is never.
    every: int = Field(5, ge=0)
    select_by: str = "auc"
    # `auto` is the best round, or the last where validation is too small to choose.
    keep: Literal["auto", "best", "last"] = "auto"
    # The threshold is fixed here on validation data, and the ROC curve's height is read here.
    specificity: float = Field(0.9, gt=0, lt=1)
    positive_class: str | None = None
    # Resamples of the test patients; 0 gives no intervals.
    replicates: int = Field(500, ge=0, le=MAX_REPLICATES)

    @field_validator("select_by")
    @classmethod
    def _is_a_metric(cls, name: str) -> str:
        known = (*METRICS, "dice", "iou")
        if name not in (*known, *WITHIN_SITE.values()):
            raise ValueError(f"unknown metric {name!r}. {nearest_name(name, known)}")
        return pooled_form(name)

    @field_validator("replicates")
    @classmethod
    def _can_give_an_interval(cls, replicates: int) -> int:
        if 0 < replicates < 40:
            raise ValueError(f"{replicates} is too few for a 95% interval. Give 40 or more, or 0 for none.")
        return replicates

    def selection_value(self, metrics: Mapping[str, Any]) -> float | None:
        """The figure that chooses the kept round, from `summarise`'s result or from its bare values."""
        return _value(metrics, ranking_form(self.select_by, [metrics]))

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
        if len(names) != 2 and self.level != "image":
            raise ConfigError(
                f"evaluation.level: {self.level} needs evaluation.positive_class where there are more than "
                "two classes, to say which finding decides a case."
            )
        if len(names) != 2:
            return None
        first, second = (name.casefold() for name in names)
        is_first = first in _FINDINGS or first.endswith("+") or second in _NO_FINDINGS or second.endswith("-")
        return 0 if is_first else 1
