"""How figures are written, the same in the terminal and in a report."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from silonorm.tasks.settings import METRICS, SEGMENTATION_METRICS, WITHIN_SITE, pooled_form

MISSING = "–"
METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "sensitivity": "sensitivity",
}
METRIC_NAMES |= {form: f"{METRIC_NAMES[name]} (within sites)" for name, form in WITHIN_SITE.items()}
METRIC_NAMES |= {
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
_NOT_IN_PER_CENT = (
    "auc",
    "average_precision",
    "brier",
    "slope",
    "observed_over_expected",
    "dice",
    "iou",
    "hd95",
)
# The guarantee bounds a ratio of probabilities by e^ε.
_MEANINGLESS_EPSILON = 50


def unit(metric: str, per_cent: str = "%") -> str:
    return "" if pooled_form(metric) in _NOT_IN_PER_CENT else per_cent


def scale(metric: str) -> int:
    return 100 if unit(metric) else 1


def number(metric: str, value: float | None, signed: bool = False) -> str:
    style = f"{'+' if signed else ''}z.{1 if unit(metric) or metric == 'hd95' else 3}f"
    return MISSING if value is None else format(scale(metric) * value, style)


def with_unit(metric: str, value: float | None) -> str:
    return "undefined" if value is None else number(metric, value) + unit(metric)


def interval(metric: str, bounds: Sequence[float] | None, signed: bool = False) -> str:
    return MISSING if not bounds else " to ".join(number(metric, bound, signed) for bound in bounds)


def with_interval(metric: str, entry: Mapping[str, Any], signed: bool = False) -> str:
    text = number(metric, entry["value"], signed)
    return f"{text} ({interval(metric, entry['ci95'], signed)})" if entry.get("ci95") else text


def probability(value: float) -> str:
    """With enough digits to tell it from 0 and from 1."""
    nines = -math.floor(math.log10(1 - value)) - 1 if 0.9 < value < 1 else 0
    return f"{value:.{3 + nines}g}"


def is_classification(summary: Mapping[str, Any]) -> bool:
    return summary.get("task", "classification") == "classification"


def headline(summary: Mapping[str, Any]) -> tuple[str, ...]:
    """The metrics that every table of a run shows."""
    return SEGMENTATION_METRICS if summary.get("task") == "segmentation" else METRICS


def tested(metrics: Mapping[str, Any]) -> Mapping[str, int]:
    """The numbers of `images` and `patients` behind these metrics."""
    return next((entry for entry in metrics.values() if entry and "images" in entry), {"images": 0})


def images_in(site: Mapping[str, Any], split: str) -> int:
    """Earlier releases stored only the counts by class."""
    return site.get("sizes", {}).get(split, sum(site["class_counts"].get(split, ())))


def level(summary: Mapping[str, Any]) -> str:
    """What a run's figures count."""
    return summary.get("level", "image")


def size(count: float | None) -> str:
    if count is None:
        return MISSING
    for name in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {name}"
        count /= 1000
    return f"{count:.3g} TB"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    if seconds < 6000:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 3 * 86400 else f"{seconds / 86400:,.1f} days"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def protection(summary: Mapping[str, Any]) -> list[str]:
    """What the server could not see, and what the noise promises."""
    lines = []
    if secure := summary.get("secure"):
        hidden = any(
            site.get("counts_hidden") and not site.get("external") for site in summary["sites"].values()
        )
        saw = " and ".join(["updates"] * ("evaluated" not in summary) + ["scores"] * hidden)
        lines += [
            f"Secure aggregation: the server saw {saw} only as sums over {secure['min_sites']} or more sites."
        ] * bool(saw)
    return lines + (_guarantee(summary["privacy"]) if summary.get("privacy") else [])


def _guarantee(privacy: Mapping[str, Any]) -> list[str]:
    """The promise, and then what it leaves out."""
    if privacy["epsilon"] is None:
        return ["Privacy: clipping without noise, which gives no guarantee."]
    epsilon = rounded_up(privacy["epsilon"])
    weak = " An ε this large promises nothing." if epsilon > _MEANINGLESS_EPSILON else ""
    promise = f"ε = {epsilon:g}, δ = {privacy['delta']:g}, for {privacy['protects']}.{weak}"
    if privacy.get("shared_noise"):
        helpers = f", even with {counted(privacy['colluders'], 'site')} on its side" * bool(
            privacy["colluders"]
        )
        promise += (
            f" The sites share the noise, so that is against the server{helpers}. Against a fellow site, "
            f"ε = {rounded_up(privacy['epsilon_against_a_site']):g}."
        )
    outside = (f"  - {item}" for item in privacy["outside"])
    return [f"Privacy of the training messages: {promise}", "Outside the guarantee:", *outside]


def rounded_up(epsilon: float) -> float:
    """So as never to promise more than was computed."""
    return math.ceil(100 * epsilon) / 100
