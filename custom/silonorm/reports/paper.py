"""The tables and curves of a run that a journal asks for."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from silonorm.artifacts.run import RunFolder
from silonorm.data.splits import SPLITS
from silonorm.reports import figures, parts
from silonorm.reports.charts import INK, Forest, ForestRow, Line, Plot, colour, linear_axis
from silonorm.reports.table import Table
from silonorm.tasks.counts import Tally, roc
from silonorm.tasks.settings import SEGMENTATION_METRICS

Record = Mapping[str, Any]

AT_THRESHOLD = ("threshold_sensitivity", "threshold_specificity", "threshold_ppv", "threshold_recall_rate")
_BY_SUBGROUP = ("auc", *AT_THRESHOLD, *SEGMENTATION_METRICS)
_BY_CLASS = ("auc", "within_site_auc", "average_precision", "sensitivity", "brier", *SEGMENTATION_METRICS)
_GREY = "#b6bec8"


def test_sets(summary: Record) -> dict[str, Record]:
    """The sites that trained the model, and apart from them those that only tested it."""
    return (
        {"Internal test": summary, "External test": summary["external"]}
        if summary.get("external")
        else {"Test": summary}
    )


def patients_table(summary: Record) -> Table | None:
    sites = {name: site for name, site in summary.get("sites", {}).items() if "patients" in site}
    splits = ("test",) if "evaluated" in summary else SPLITS

    def row(label: str, members: list[Record]) -> list[str]:
        cells = []
        for split in splits:
            images = sum(figures.images_in(site, split) for site in members)
            cells.append(f"{sum(site['patients'][split] for site in members):,} ({images:,})")
        return [label, *cells]

    own = {name: site for name, site in sites.items() if not site.get("external")}
    rows = [row(name, [site]) for name, site in own.items()] + [row("All", [*own.values()])] * (len(own) > 1)
    rows += [row(f"{name}, external", [site]) for name, site in sites.items() if name not in own]
    return Table("Patients (images)", ["Site", *map(str.capitalize, splits)], rows) if sites else None


def figures_table(summary: Record) -> Table | None:
    """A mark leads from each figure with a caution to the table's notes."""
    if "task" not in summary and "brier" not in summary["metrics"]:
        return None
    sets, marks = test_sets(summary), dict[str, int]()
    entries = [each["metrics"] | (each["calibration"] or {}) for each in sets.values()]

    def cell(name: str, entry: Record) -> str:
        caution = entry.get("caution")
        mark = f" [{marks.setdefault(caution, len(marks) + 1)}]" if caution else ""
        cases = " · {:,} of {:,}".format(*entry["cases"]) if "cases" in entry else ""
        return figures.with_interval(name, entry) + cases + mark

    several_sites = len([site for site in summary["sites"].values() if not site.get("external")]) > 1
    names = ["auc", *["within_site_auc"] * several_sites, "average_precision", *AT_THRESHOLD]
    names += ["brier", "slope", "observed_over_expected", *SEGMENTATION_METRICS]
    counts = [figures.tested(each["metrics"]) for each in sets.values()]
    rows = [
        [
            f"{figures.level(summary).capitalize()}s (patients)",
            *(f"{each['images']:,} ({each['patients']:,})" for each in counts),
        ],
        *(
            [parts.axis_title(name), *(cell(name, each[name]) for each in entries)]
            for name in names
            if name in entries[0]
        ),
    ]
    return Table(
        "With 95% intervals", ["", *sets], rows, [f"[{mark}] {text}" for text, mark in marks.items()]
    )


def threshold_sentence(summary: Record) -> str | None:
    if not (threshold := summary.get("threshold")):
        return None
    level = threshold["level"]
    return (
        f"The threshold is a probability of {figures.probability(threshold['probability'])} for "
        f"{threshold['positive_class']}, the lowest with {100 * threshold['specificity']:g}% specificity on "
        f"{figures.counted(threshold['negatives'], f'negative validation {level}')}."
    )


def curves(run: RunFolder) -> list[Plot | None]:
    summary = run.summary
    if not summary.get("calibration"):
        return []
    positive, sets = run.evaluation.positive_index(summary["classes"]), test_sets(summary)
    tallies = [run.pooled_tally, *([run.external_tally] if len(sets) > 1 else [])]
    calibration, precision = [Line("", [(0, 0), (1, 1)], _GREY, "4 4", width=1)], []
    for index, ((label, found), counts) in enumerate(zip(sets.items(), tallies, strict=True)):
        label, points = label if len(sets) > 1 else "", found["calibration"]["curve"]
        for point in points:
            ends = [(point["predicted"], bound) for bound in point["observed"]["ci95"] or ()]
            calibration.append(Line("", ends, colour(index), width=0.7))
        line = [(point["predicted"], point["observed"]["value"]) for point in points]
        calibration.append(Line(label, line, colour(index), dots=True))
        if positive is not None:
            precision.append(
                Line(label, _precision_points(counts, len(summary["classes"]), positive), colour(index))
            )

    def square(title: str, across: str, up: str, lines: list[Line]) -> Plot | None:
        axes = [linear_axis(f"{name}, %", [0, 1], scale=100) for name in (across, up)]
        return (
            Plot(title, axes[0], axes[1], drawn)
            if (drawn := [line for line in lines if line.points])
            else None
        )

    return [
        square("Calibration, with 95% intervals", "Predicted", "Observed", calibration),
        square("Precision and recall", "Sensitivity (recall)", "PPV (precision)", precision),
    ]


def _precision_points(counts: Tally, classes: int, positive: int) -> parts.Points:
    """As steps, so that the area is the average precision."""
    curve = roc({**counts, "scores": counts["scores"][:1]}, classes, positive)
    true, false = curve.true_positives[0], curve.false_positives[0]
    if not true[-1]:
        return []
    rises = np.flatnonzero(np.diff(true)) + 1
    return [
        (float(found / true[-1]), float(true[at] / (true[at] + false[at])))
        for at in rises
        for found in (true[at - 1], true[at])
    ]


def class_tables(summary: Record) -> list[Table]:
    """Each label's or structure's own figures, where there are several."""
    tables = []
    for title, found in test_sets(summary).items():
        columns = {
            name: entry["by_class"]
            for name in _BY_CLASS
            if "by_class" in (entry := found["metrics"].get(name, {}))
        }
        rows = [
            [
                label,
                *(
                    figures.with_interval(name, each[label]) + " *" * ("caution" in each[label])
                    for name, each in columns.items()
                ),
            ]
            for label in next(iter(columns.values()), ())
        ]
        notes = ["* Undefined, or from few patients; summary.json says which."] * any(
            "*" in cell for row in rows for cell in row[1:]
        )
        tables += [Table(f"{title}, by class", ["", *map(parts.axis_title, columns)], rows, notes)] * (
            len(rows) > 1
        )
    return tables


def subgroup_tables(summary: Record) -> list[Table]:
    tables = []
    for title, found in test_sets(summary).items():
        names = [name for name in _BY_SUBGROUP if name in found["metrics"]]
        rows = [
            [
                f"{name}: {value}",
                f"{figures.tested(each)['images']:,}",
                *(figures.with_interval(key, each[key]) for key in names),
            ]
            for name, values in (found.get("subgroups") or {}).items()
            for value, each in values.items()
        ]
        header = [
            "Subgroup",
            f"{figures.level(summary).capitalize()}s",
            *(parts.axis_title(name).replace(" at the threshold", "") for name in names),
        ]
        tables += [Table(f"{title}, by subgroup", header, rows)] * bool(rows)
    return tables


def subgroup_forests(summary: Record) -> list[Forest]:
    forests = []
    for title, found in test_sets(summary).items():
        subgroups = {name: values for name, values in (found.get("subgroups") or {}).items() if values}
        rows, metric = [], next(name for name in _BY_SUBGROUP if name in found["metrics"])
        for name, values in subgroups.items():
            rows.append(ForestRow(name, "", strong=True))
            rows += [
                parts.forest_row(value, metric, _briefly(each[metric])) for value, each in values.items()
            ]
        if rows:
            whole = found["metrics"][metric]
            rows.append(parts.forest_row("All", metric, _briefly(whole), colour=INK, strong=True))
            forests.append(Forest(f"{title}: {parts.axis_title(metric)}", rows, 1, whole["value"]))
    return forests


def _briefly(entry: Record) -> Record:
    """Each subgroup's own count of patients would make a note for every row."""
    is_small = entry.get("caution", "").startswith("Rests on only")
    return {**entry, "caution": "Rests on few patients."} if is_small else entry
