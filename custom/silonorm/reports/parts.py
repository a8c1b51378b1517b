"""The charts that the report of a run and the report of a comparison both show."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from statistics import fmean
from typing import Any

import numpy as np

from silonorm.artifacts.run import RunFolder
from silonorm.reports import figures
from silonorm.reports.charts import Axis, ForestRow, Line, Plot, colour, linear_axis, log_axis
from silonorm.tasks.metrics import roc
from silonorm.tasks.tally import Tally

Points = list[tuple[float, float]]


def scale(metric: str) -> int:
    return 1 if metric == "auc" else 100


def axis_title(metric: str, prefix: str = "") -> str:
    text = f"{prefix}{figures.METRIC_NAMES[metric]}{'' if metric == 'auc' else ', %'}"
    return text[0].upper() + text[1:]


def forest_row(
    label: str, metric: str, entry: Mapping[str, Any], signed: bool = False, **look: Any
) -> ForestRow:
    if not entry:
        return ForestRow(label, "no result")
    text = "undefined" if entry["value"] is None else figures.with_interval(metric, entry, signed)
    return ForestRow(label, text, entry["value"], entry["ci95"], note=entry.get("caution", ""), **look)


def loss_points(run: RunFolder) -> Points:
    return [(record["round"], record["loss"]) for record in run.rounds if record.get("loss") is not None]


def validation_points(run: RunFolder, metric: str, against_bytes: bool = False) -> Points:
    sent = accumulate(record["bytes"]["up"] + record["bytes"]["down"] for record in run.rounds)
    points = [
        (total if against_bytes else record["round"], (record.get("validation") or {}).get(metric))
        for record, total in zip(run.rounds, sent, strict=True)
    ]
    return [(x, value) for x, value in points if x and value is not None]


def _drawn(lines: Sequence[Line]) -> tuple[list[Line], list[float], list[float]]:
    points = [point for line in lines for point in line.points]
    return [line for line in lines if line.points], [x for x, _ in points], [y for _, y in points]


def loss_plot(lines: Sequence[Line]) -> Plot | None:
    drawn, rounds, losses = _drawn(lines)
    if not drawn:
        return None
    spans_decades = min(losses) > 0 and max(losses) > 30 * min(losses)
    y = log_axis("Loss", losses) if spans_decades else linear_axis("Loss", [0, *losses])
    return Plot("Training loss", linear_axis("Round", [0, *rounds], whole=True), y, drawn)


def validation_plot(lines: Sequence[Line], metric: str, rule: tuple[float, str] | None = None) -> Plot | None:
    drawn, rounds, values = _drawn(lines)
    if not drawn:
        return None
    x = linear_axis("Round", [0, *rounds, *(rule or ())[:1]], whole=True)
    y = linear_axis(axis_title(metric), values, scale=scale(metric))
    return Plot(f"Validation {figures.METRIC_NAMES[metric]}", x, y, drawn, rule)


def bytes_plot(lines: Sequence[Line], metric: str) -> Plot | None:
    drawn, sent, values = _drawn(lines)
    if not drawn:
        return None
    x = log_axis("Bytes so far, up and down, all sites", sent, ("B", "kB", "MB", "GB", "TB"))
    y = linear_axis(axis_title(metric), values, scale=scale(metric))
    return Plot(f"Validation {figures.METRIC_NAMES[metric]} against bytes", x, y, drawn)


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


def roc_plot(title: str, lines: Sequence[Line], specificity: float) -> Plot | None:
    drawn, _, _ = _drawn(lines)
    if not drawn:
        return None
    chance = Line("chance", [(0, 0), (1, 1)], "#b6bec8", "4 4", width=1, in_legend=False)
    x, y = (linear_axis(name, [0, 1], scale=100) for name in ("100 − specificity, %", "Sensitivity, %"))
    return Plot(title, x, y, [chance, *drawn], (1 - specificity, f"{100 * specificity:g}% specificity"))


def class_mix(summary: Mapping[str, Any]) -> dict[str, Any] | None:
    """Each site's training images by class."""
    sites = summary.get("sites") or {}
    counts = {name: site["class_counts"] for name, site in sites.items() if site.get("class_counts")}
    if not counts:
        return None
    return {
        "classes": [(name, colour(index)) for index, name in enumerate(summary["classes"])],
        "sites": counts,
    }


def drift_by_site(summary: Mapping[str, Any]) -> dict[str, dict[str, Sequence[float]]]:
    return {
        name: site["bn_drift"] for name, site in (summary.get("sites") or {}).items() if site.get("bn_drift")
    }


def drift_layers(drift: Mapping[str, Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(layer for site in drift.values() for layer in site))


def drift_points(drift: Mapping[str, Mapping[str, Sequence[float]]]) -> tuple[Points, Points]:
    """The mean over sites for each layer, before and after correction."""
    layers = drift_layers(drift)
    before, after = (
        [
            (float(number), fmean(site[layer][when] for site in drift.values() if layer in site))
            for number, layer in enumerate(layers, 1)
        ]
        for when in (0, 1)
    )
    return before, after


def drift_plot(title: str, lines: Sequence[Line], distances: Axis | None = None) -> Plot | None:
    drawn, layers, values = _drawn(lines)
    if not drawn:
        return None
    x = linear_axis("BN layer, from the input", layers, whole=True)
    return Plot(title, x, distances or linear_axis("Distance", [0, *values]), drawn)
