"""How figures are written, the same in the terminal and in a report."""

import io
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import rich.console
import rich.table

from silonorm.data.spelling import printable
from silonorm.tasks.settings import METRICS, SEGMENTATION_METRICS, WITHIN_SITE, pooled_form

# A table of text, for a page or a terminal.


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()

    def text(self) -> str:
        """Never wrapped or cut to the terminal's width, which would hide figures."""
        table = rich.table.Table(box=None, pad_edge=False)
        for heading, *cells in zip(self.header, *self.rows, strict=True):
            numeric = not any(character.isalpha() for character in "".join(cells))
            table.add_column(printable(heading), justify="right" if numeric else "left")
        for row in self.rows:
            table.add_row(*map(printable, row))
        console = rich.console.Console(file=io.StringIO(), width=sys.maxsize, markup=False, emoji=False)
        lines = [
            "".join(part.text for part in line).rstrip() for line in console.render_lines(table, pad=False)
        ]
        lines += map(printable, self.notes)
        return "\n".join([printable(self.title), *lines] if self.title else lines)


# How figures are written, the same in the terminal and in a report.


MISSING = "–"
AT_THRESHOLD = ("threshold_sensitivity", "threshold_specificity", "threshold_ppv", "threshold_recall_rate")
METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "sensitivity": "sensitivity on the ROC curve",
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


def stated(metric: str, entry: Mapping[str, Any], units: bool = True, signed: bool = False) -> str:
    """An entry's value, which `silonorm.reports.published` may have withheld or rounded."""
    if entry.get("withheld"):
        return "withheld"
    if entry.get("rounded"):
        return f"≈{scale(metric) * entry['value']:{'+' if signed else ''}zg}{unit(metric) if units else ''}"
    return with_unit(metric, entry["value"]) if units else number(metric, entry["value"], signed)


def bounds(metric: str, entry: Mapping[str, Any], signed: bool = False) -> str:
    if entry.get("rounded"):
        return " to ".join(f"{scale(metric) * bound:g}" for bound in entry["ci95"])
    return interval(metric, entry["ci95"], signed)


def with_interval(metric: str, entry: Mapping[str, Any], signed: bool = False) -> str:
    text = stated(metric, entry, False, signed)
    return f"{text} ({bounds(metric, entry, signed)})" if entry.get("ci95") else text


def cases(entry: Mapping[str, Any]) -> str:
    """The counts behind a share, as far as they may be shown."""
    if "cases" not in entry:
        return ""
    part, whole = entry["cases"]
    return f" · n = {whole:,}" if part is None else f" · {part:,} of {whole:,}"


def probability(value: float) -> str:
    """With enough digits to tell it from 0 and from 1."""
    nines = -math.floor(math.log10(1 - value)) - 1 if 0.9 < value < 1 else 0
    return f"{value:.{3 + nines}g}"


def is_classification(summary: Mapping[str, Any]) -> bool:
    return summary.get("task", "classification") == "classification"


def headline(summary: Mapping[str, Any]) -> tuple[str, ...]:
    """The metrics that every table of a run shows.

    `sensitivity` sets a threshold of its own on the test data, so it is shown only if it chose the round.
    """
    if summary.get("task") == "segmentation":
        return SEGMENTATION_METRICS
    select_by = (summary.get("setup") or {}).get("evaluation", {}).get("select_by")
    return tuple(name for name in METRICS if name != "sensitivity" or name == select_by)


def tested(metrics: Mapping[str, Any]) -> Mapping[str, Any]:
    """The numbers of `images` and `patients` behind these metrics."""
    return next((entry for entry in metrics.values() if entry and "images" in entry), {"images": 0})


def images_in(site: Mapping[str, Any], split: str) -> Any:
    """Earlier releases stored only the counts by class."""
    return site.get("sizes", {}).get(split, sum((site.get("class_counts") or {}).get(split, ())))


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


def count(cell: int | str | None) -> str:
    """A number, or the mark that stands for one that is not shown."""
    return f"{cell:,}" if isinstance(cell, int) else cell or MISSING


def counted(cell: int | str, noun: str) -> str:
    if isinstance(cell, int):
        return f"{cell:,} {noun}{'' if cell == 1 else 's'}"
    words = {"<": "fewer than ", "≥": "at least ", "*": "an undisclosed number of"}[cell[0]]
    return f"{words}{cell[1:]} {noun}s"


def count_notes(cells: Iterable[str]) -> list[str]:
    marks = {
        "<": "<n: fewer than n patients.",
        "*": "*: suppressed, so that no small cell follows by subtraction.",
        "≥": "≥: the sum of the cells that are shown.",
    }
    used = {cell[:1] for cell in cells}
    return [note for mark, note in marks.items() if mark in used]


def server_view(summary: Mapping[str, Any]) -> str:
    """What the server saw of single sites. Pooled training and a site's own evaluation have no server."""
    trains, secure = "evaluated" not in summary, summary.get("secure")
    if (trains and summary["method"] == "centralized") or not (trains or len(summary["sites"]) > 1):
        return ""
    hidden = any(site.get("counts_hidden") and not site.get("external") for site in summary["sites"].values())
    sent = {"updates": bool(secure)} if trains and summary["method"] != "local_only" else {}
    sent["scores"] = bool(secure) and hidden
    summed = " and ".join(name for name, is_summed in sent.items() if is_summed)
    words = {"updates": "updates", "scores": "histograms of scores"}
    if summary["method"] == "fedgkt":
        words["updates"] = "feature maps, logits and labels of single images"
    apart = " and ".join(words[name] for name, is_summed in sent.items() if not is_summed)
    if not (secure and summed):
        return f"There was no secure aggregation: the server saw each site's own {apart}."
    sums = (
        f"With secure aggregation, the server saw {summed} only as sums over {secure['min_sites']} "
        "or more sites"
    )
    return f"{sums}, and each site's own {apart}." if apart else f"{sums}."


def protection(summary: Mapping[str, Any]) -> list[str]:
    """What the server could not see, and what the noise promises."""
    is_real = not (summary.get("setup") or {"simulated": True})["simulated"]
    lines = [view] if (is_real or summary.get("secure")) and (view := server_view(summary)) else []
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
