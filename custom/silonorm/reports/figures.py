"""How figures are written, the same in the terminal and in a report."""

from collections.abc import Mapping, Sequence
from typing import Any

MISSING = "–"
METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "sensitivity": "sensitivity",
}


def number(metric: str, value: float | None, signed: bool = False) -> str:
    """AUC as a fraction; the others in per cent, without the sign of the unit."""
    if value is None:
        return MISSING
    sign = "+" if signed else ""
    return f"{value:{sign}z.3f}" if metric == "auc" else f"{100 * value:{sign}z.1f}"


def with_unit(metric: str, value: float | None) -> str:
    return "undefined" if value is None else number(metric, value) + ("" if metric == "auc" else "%")


def interval(metric: str, bounds: Sequence[float] | None, signed: bool = False) -> str:
    return MISSING if not bounds else " to ".join(number(metric, bound, signed) for bound in bounds)


def with_interval(metric: str, entry: Mapping[str, Any], signed: bool = False) -> str:
    text = number(metric, entry["value"], signed)
    return f"{text} ({interval(metric, entry['ci95'], signed)})" if entry.get("ci95") else text


def size(count: float | None) -> str:
    if count is None:
        return MISSING
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
