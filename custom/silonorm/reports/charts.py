"""The geometry of a report's charts; templates/charts.html draws them.

Every run ends with a report, and a comparison holds hundreds of runs. Plain SVG and HTML take milliseconds
where matplotlib takes seconds, and the browser lays out names of any length or script.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from statistics import fmean
from typing import Any

import numpy as np

from silonorm.reports import figures
from silonorm.results.schema import RunFolder
from silonorm.tasks.settings import ranking_form
from silonorm.tasks.tally import FALSE_POSITIVE_RATES, Tally, roc, within_curves

MAX_POINTS = 300
# Paul Tol's bright and muted colours, which most colour-blind readers can tell apart.
_COLOURS = (
    *("#4477aa", "#ee6677", "#228833", "#ccbb44", "#aa3377"),
    *("#66ccee", "#ee7733", "#332288", "#44aa99", "#999999"),
)
_DASHES = ("", "7 4", "2 3")
INK = "#1c2733"


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def style(index: int) -> tuple[str, str]:
    """A colour, and dashes once the colours have run out."""
    return colour(index), _DASHES[index // len(_COLOURS) % len(_DASHES)]


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: list[tuple[float, str]]
    logarithmic: bool = False

    def at(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        value = math.log10(value) if self.logarithmic else value
        return (value - self.low) / (self.high - self.low)


def linear_axis(title: str, values: Iterable[float], *, scale: float = 1, whole: bool = False) -> Axis:
    """About five round ticks around the values. Labels show `scale` times the value, as for per cent."""
    scaled = [scale * value for value in values] or [0.0]
    low, high = min(scaled), max(scaled)
    if high - low < 1e-6 * max(abs(high), 1):
        margin = max(abs(high), 1) / 20
        low, high = low - margin * (low != 0), high + margin * (high not in (scale, 1) or low == 0)
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if (high - low) / (factor * power) <= 6)
    step = max(step, 1) if whole else step
    first, last = math.floor(round(low / step, 6)), math.ceil(round(high / step, 6))
    ticks = [(count * step / scale, f"{count * step:,.8g}") for count in range(first, last + 1)]
    return Axis(title, ticks[0][0], ticks[-1][0], ticks)


def log_axis(title: str, values: Sequence[float], units: Sequence[str] = ()) -> Axis:
    """Powers of ten around positive values. `units` name the powers of a thousand."""
    low = math.floor(math.log10(min(values)))
    high = max(math.ceil(math.log10(max(values))), low + 1)
    ticks = []
    for power in range(low, high + 1, math.ceil((high - low) / 6)):
        has_unit = 0 <= power < 3 * len(units)
        ticks.append(
            (10.0**power, f"{10 ** (power % 3)} {units[power // 3]}" if has_unit else f"{10.0**power:g}")
        )
    return Axis(title, low, high, ticks, logarithmic=True)


@dataclass
class Line:
    label: str
    points: list[tuple[float, float]]
    colour: str = _COLOURS[0]
    dashes: str = ""
    width: float = 2
    dots: bool = False

    def __post_init__(self) -> None:
        stride = math.ceil(len(self.points) / MAX_POINTS)
        if stride > 1:
            self.points = [*self.points[:-1:stride], self.points[-1]]


@dataclass(frozen=True)
class Plot:
    title: str
    x: Axis
    y: Axis
    lines: list[Line]
    # A vertical rule, and what it marks.
    rule: tuple[float, str] | None = None


Fit = Callable[[Sequence[float]], Axis]


def plot(
    title: str, lines: Sequence[Line], x: Fit, y: Fit, rule: tuple[float, str] | None = None
) -> Plot | None:
    """The lines that have points, on axes fitted to them."""
    if not (drawn := [line for line in lines if line.points]):
        return None
    across, up = zip(*(point for line in drawn for point in line.points), strict=True)
    return Plot(title, x(across), y(up), drawn, rule)


@dataclass(frozen=True)
class ForestRow:
    label: str
    text: str
    value: float | None = None
    interval: Sequence[float] | None = None
    colour: str = _COLOURS[0]
    # The seeds' own values.
    marks: Sequence[float] = ()
    note: str = ""
    strong: bool = False


@dataclass
class Forest:
    title: str
    rows: list[ForestRow]
    scale: float
    rule: float | None = None
    axis: Axis = field(init=False)
    notes: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.notes = list(dict.fromkeys(row.note for row in self.rows if row.note))
        values = [
            self.rule,
            *(v for row in self.rows for v in (row.value, *(row.interval or ()), *row.marks)),
        ]
        self.axis = linear_axis("", [value for value in values if value is not None], scale=self.scale)


# The charts that the report of a run and the report of a comparison both show.


Points = list[tuple[float, float]]

_NOT_SHOWN = ("not shown, since a class has few patients", "#dfe4ea")


@dataclass(frozen=True)
class Series:
    """Runs that are drawn as one line. Without a label, it stays out of the legend."""

    runs: list[RunFolder]
    label: str = ""
    colour: str = colour(0)
    dashes: str = ""

    def line(self, points: Points, dots: bool = False) -> Line:
        return Line(self.label, points, self.colour, self.dashes, dots=dots)

    def mean_line(self, points_of: Callable[[RunFolder], Points], dots: bool = True) -> Line:
        steps = zip(*(points for run in self.runs if (points := points_of(run))), strict=False)
        return self.line([(fmean(x for x, _ in step), fmean(y for _, y in step)) for step in steps], dots)


def metric_axis(metric: str, values: Sequence[float]) -> Axis:
    return linear_axis(axis_title(metric), values, scale=figures.scale(metric))


def axis_title(metric: str, prefix: str = "") -> str:
    text = f"{prefix}{figures.METRIC_NAMES[metric]}{figures.unit(metric, ', %')}"
    return text[0].upper() + text[1:]


def forest_row(
    label: str, metric: str, entry: Mapping[str, Any], signed: bool = False, **look: Any
) -> ForestRow:
    if not entry:
        return ForestRow(label, "no result")
    text = (
        figures.stated(metric, entry)
        if entry["value"] is None
        else figures.with_interval(metric, entry, signed)
    )
    return ForestRow(label, text, entry["value"], entry["ci95"], note=entry.get("caution", ""), **look)


def learning_plots(series: Sequence[Series], metric: str, kept: int | None = None) -> dict[str, Any]:
    """Loss and validation by round, and validation against bytes."""
    records = (record for each in series for run in each.runs for record in run.rounds)
    metric = ranking_form(metric, filter(None, (record.get("validation") for record in records)))

    def validation(against_bytes: bool) -> list[Line]:
        return [each.mean_line(lambda run: _validation_points(run, metric, against_bytes)) for each in series]

    def rounds(numbers: Sequence[float]) -> Axis:
        return linear_axis("Round", [0, kept or 0, *numbers], whole=True)

    title, scores = f"Validation {figures.METRIC_NAMES[metric]}", partial(metric_axis, metric)
    sent = partial(log_axis, "Bytes so far, up and down, all sites", units=("B", "kB", "MB", "GB", "TB"))
    return {
        "learning": [
            plot("Training loss", [each.mean_line(_losses, False) for each in series], rounds, _loss_axis),
            plot(title, validation(False), rounds, scores, (kept, "kept") if kept else None),
        ],
        "bytes": plot(f"{title} against bytes", validation(True), sent, scores),
    }


def _losses(run: RunFolder) -> Points:
    return [(record["round"], record["loss"]) for record in run.rounds if record.get("loss") is not None]


def _loss_axis(losses: Sequence[float]) -> Axis:
    spans_decades = min(losses) > 0 and max(losses) > 30 * min(losses)
    return log_axis("Loss", losses) if spans_decades else linear_axis("Loss", [0, *losses])


def _validation_points(run: RunFolder, metric: str, against_bytes: bool) -> Points:
    sent = accumulate(record["bytes"]["up"] + record["bytes"]["down"] for record in run.rounds)
    points = [
        (total if against_bytes else record["round"], (record.get("validation") or {}).get(metric))
        for record, total in zip(run.rounds, sent, strict=True)
    ]
    return [(x, value) for x, value in points if x and value is not None]


def roc_points(counts: Tally, classes: int, positive: int | None) -> Points:
    """One class against the rest, or with None the mean height of every class's curve."""
    first_row = {**counts, "scores": counts["scores"][:1]}
    curves = [
        roc(first_row, classes, index) for index in (range(classes) if positive is None else [positive])
    ]
    rates = [
        (false / false[-1], true / true[-1])
        for false, true in ((curve.false_positives[0], curve.true_positives[0]) for curve in curves)
        if false[-1] and true[-1]
    ]
    if len(rates) > 1:
        # Finer near zero, where a good model's curve bends.
        grid = np.linspace(0, 1, 101) ** 2
        rates = [(np.r_[0, grid], np.r_[0, np.mean([np.interp(grid, *rate) for rate in rates], axis=0)])]
    return list(zip(*(rate.tolist() for rate in rates[0]), strict=True)) if rates else []


def within_site_roc_points(counts: Tally, positive: int | None) -> Points:
    heights = within_curves(counts, positive)[0].tolist()
    points = zip(FALSE_POSITIVE_RATES.tolist(), heights, strict=True)
    return [] if np.isnan(heights[0]) else [(0, 0), *points]


def roc_plot(title: str, lines: Sequence[Line], specificity: float) -> Plot | None:
    if not (drawn := [line for line in lines if line.points]):
        return None
    chance = Line("", [(0, 0), (1, 1)], "#b6bec8", "4 4", width=1)
    x, y = (linear_axis(name, [0, 1], scale=100) for name in ("100 − specificity, %", "Sensitivity, %"))
    return Plot(title, x, y, [chance, *drawn], (1 - specificity, f"{100 * specificity:g}% specificity"))


def class_mix(summary: Mapping[str, Any]) -> dict[str, Any] | None:
    """Each site's images by class, from a published summary. The classes that it hides share one bar."""
    classes = [(name, colour(index)) for index, name in enumerate(summary.get("classes", ()))]
    sites, legend = {}, dict.fromkeys(classes)
    for name, site in summary["sites"].items():
        if "class_cells" not in site:
            continue
        cells, whole = site["class_cells"].values(), sum(site["class_counts"]["all"])
        bars = [
            (*each, cell / whole)
            for each, cell in zip(classes, cells, strict=True)
            if isinstance(cell, int) and cell
        ]
        if not all(isinstance(cell, int) for cell in cells):
            bars.append((*_NOT_SHOWN, 1 - sum(share for *_, share in bars)))
            legend[_NOT_SHOWN] = None
        sizes = (f"{figures.count(size)} {split}" for split, size in site["sizes"].items())
        sites[name] = {"bars": bars, "sizes": " · ".join(sizes)}
    return {"classes": list(legend), "sites": sites} if sites else None


def drift_by_site(summary: Mapping[str, Any]) -> dict[str, dict[str, Sequence[float]]]:
    return {
        name: site["bn_drift"] for name, site in (summary.get("sites") or {}).items() if site.get("bn_drift")
    }


def drift_layers(drift: Mapping[str, Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(layer for site in drift.values() for layer in site))


def drift_points(run: RunFolder, corrected: bool) -> Points:
    """The mean over sites for each layer."""
    drift = drift_by_site(run.summary)
    return [
        (number, fmean(site[layer][corrected] for site in drift.values() if layer in site))
        for number, layer in enumerate(drift_layers(drift), 1)
    ]


def drift_plot(title: str, lines: Sequence[Line], same_scale_as: Sequence[Line] = ()) -> Plot | None:
    others = [y for line in same_scale_as for _, y in line.points]
    layers = partial(linear_axis, "BN layer, from the input", whole=True)
    return plot(title, lines, layers, lambda distances: linear_axis("Distance", [0, *distances, *others]))
