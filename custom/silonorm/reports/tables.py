"""The tables and curves of a run that a journal asks for, from its published summary."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from silonorm.data.splits import SPLITS
from silonorm.privacy.small_cells import total
from silonorm.reports import figures
from silonorm.reports.charts import (
    INK,
    Forest,
    ForestRow,
    Line,
    Plot,
    Points,
    axis_title,
    colour,
    forest_row,
    linear_axis,
)
from silonorm.reports.figures import AT_THRESHOLD, Table
from silonorm.reports.published import Shown
from silonorm.results.schema import RunFolder
from silonorm.tasks.settings import SEGMENTATION_METRICS
from silonorm.tasks.tally import Tally, roc

Record = Mapping[str, Any]

_BY_SUBGROUP = ("auc", *AT_THRESHOLD, *SEGMENTATION_METRICS)
_BY_CLASS = ("auc", "within_site_auc", "average_precision", *AT_THRESHOLD[:2], "brier", *SEGMENTATION_METRICS)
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
            patients = [site["patients"][split] for site in members]
            images = total(site["sizes"][split] for site in members)
            cell = figures.count(patients[0] if len(members) == 1 else total(patients))
            cells.append(cell if images == "*" else f"{cell} ({figures.count(images)})")
        return [label, *cells]

    own = {name: site for name, site in sites.items() if not site.get("external")}
    rows = [row(name, [site]) for name, site in own.items()] + [row("All", [*own.values()])] * (len(own) > 1)
    rows += [row(f"{name}, external", [site]) for name, site in sites.items() if name not in own]
    notes = figures.count_notes(cell for row in rows for cell in row[1:])
    return Table("Patients (images)", ["Site", *map(str.capitalize, splits)], rows, notes) if sites else None


class _Cautions(dict[str, int]):
    """A mark leads from each figure with a caution to the table's notes."""

    def cell(self, name: str, entry: Record) -> str:
        caution = entry.get("caution")
        mark = f" [{self.setdefault(caution, len(self) + 1)}]" if caution else ""
        return figures.with_interval(name, entry) + figures.cases(entry) + mark

    def notes(self) -> list[str]:
        return [f"[{mark}] {text}" for text, mark in self.items()]


def figures_table(summary: Record) -> Table | None:
    if "task" not in summary and "brier" not in summary["metrics"]:
        return None
    sets, marks = test_sets(summary), _Cautions()
    entries = [each["metrics"] | (each["calibration"] or {}) for each in sets.values()]

    several_sites = len([site for site in summary["sites"].values() if not site.get("external")]) > 1
    names = ["auc", *["within_site_auc"] * several_sites, "average_precision", *AT_THRESHOLD]
    names += ["brier", "slope", "observed_over_expected", *SEGMENTATION_METRICS]
    counts = [figures.tested(each["metrics"]) for each in sets.values()]
    rows = [
        [
            f"{figures.level(summary).capitalize()}s (patients)",
            *(f"{figures.count(each['images'])} ({figures.count(each['patients'])})" for each in counts),
        ],
        *(
            [axis_title(name), *(marks.cell(name, each[name]) for each in entries)]
            for name in names
            if name in entries[0]
        ),
    ]
    return Table("With 95% intervals", ["", *sets], rows, [*figures.count_notes(rows[0][1:]), *marks.notes()])


def threshold_table(summary: Record, most_sites: int | None = None) -> Table | None:
    """Every site's verdicts, since a threshold that suits all sites together can fail one of them."""
    if AT_THRESHOLD[0] not in summary["metrics"]:
        return None
    rows, marks = [], _Cautions()

    def add(label: str, found: Record, threshold: str) -> None:
        rows.append([label, threshold, *(marks.cell(name, found["metrics"][name]) for name in AT_THRESHOLD)])
        if shared := found.get("at_shared_threshold"):
            add("  at the shared threshold", {"metrics": shared}, _threshold(summary))

    sites = {name: site for name, site in summary["sites"].items() if AT_THRESHOLD[0] in site["metrics"]}
    has_own = any(map(_threshold, sites.values()))
    together = "by site" if has_own else _threshold(summary)
    if len(summary["sites"]) > 1 or not sites:
        add("All sites", summary, together)
    for name, site in list(sites.items())[:most_sites]:
        own = _threshold(site)
        add(
            f"{name}, external" if site.get("external") else name,
            site,
            f"{own}, own" if own else _threshold(summary),
        )
    if sum(site.get("external", False) for site in sites.values()) > 1:
        add("All external sites", summary["external"], _threshold(summary))
    header = ["", "Threshold", "Sensitivity, %", "Specificity, %", "PPV, %", "Recall rate, %"]
    return Table("Each site at the threshold, with 95% intervals", header, rows, marks.notes())


def _threshold(found: Record) -> str:
    if threshold := found.get("threshold"):
        return figures.probability(threshold["probability"])
    return "by label" if found.get("thresholds") else ""


def threshold_sentence(summary: Record, verb: str = "is") -> str | None:
    """Without the number of negative cases, since the positive ones would follow from it."""
    if threshold := summary.get("threshold"):
        chance = figures.probability(threshold["probability"])
        subject = f"The threshold {verb} a probability of {chance} for {threshold['positive_class']},"
    elif threshold := next(iter(summary.get("thresholds", {}).values()), None):
        subject = f"Each label's threshold {verb}"
    else:
        return None
    own = sum(bool(_threshold(site)) for site in summary["sites"].values())
    others = (
        f" At {figures.counted(own, 'site')}, the site's own validation data fixed another." if own else ""
    )
    return (
        f"{subject} the lowest with {100 * threshold['specificity']:g}% specificity on the validation "
        f"{threshold['level']}s.{others}"
    )


def run_curves(run: RunFolder) -> list[Plot | None]:
    summary = run.summary
    if not summary.get("calibration"):
        return []
    positive, sets = run.evaluation.positive_index(summary["classes"]), test_sets(summary)
    tallies = [run.pooled_tally, *([run.external_tally] if len(sets) > 1 else [])]
    calibration: list[Line] = []
    precision: list[Line] = []
    for index, ((label, found), counts) in enumerate(zip(sets.items(), tallies, strict=True)):
        if found["shown"] < Shown.EXACT:
            continue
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

    # Where the class is rare, all risks lie in one corner.
    reach = linear_axis(
        "", [0, *(each for line in calibration for point in line.points for each in point)]
    ).high
    diagonal = [Line("", [(0, 0), (reach, reach)], _GREY, "4 4", width=1)] if calibration else []

    def square(title: str, across: str, up: str, lines: list[Line], top: float = 1) -> Plot | None:
        axes = [linear_axis(f"{name}, %", [0, top], scale=100) for name in (across, up)]
        return (
            Plot(title, axes[0], axes[1], drawn)
            if (drawn := [line for line in lines if line.points])
            else None
        )

    return [
        square("Calibration, with 95% intervals", "Predicted", "Observed", diagonal + calibration, reach),
        square("Precision and recall", "Sensitivity (recall)", "PPV (precision)", precision),
    ]


def _precision_points(counts: Tally, classes: int, positive: int) -> Points:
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
        tables += [Table(f"{title}, by class", ["", *map(axis_title, columns)], rows, notes)] * (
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
                figures.count(_size(each)),
                *(figures.with_interval(key, each[key]) for key in names),
            ]
            for name, values in (found.get("subgroups") or {}).items()
            for value, each in values.items()
        ]
        header = [
            "Subgroup",
            f"{figures.level(summary).capitalize()}s",
            *(axis_title(name).replace(" at the threshold", "") for name in names),
        ]
        notes = figures.count_notes(row[1] for row in rows)
        if any(cell.startswith(("≈", "withheld")) for row in rows for cell in row[2:]):
            notes.append("Figures that would give away a count of few patients are rounded (≈) or withheld.")
        if rows:
            tables.append(Table(f"{title}, by subgroup", header, rows, notes))
    return tables


def _size(metrics: Record) -> int | str:
    tested = figures.tested(metrics)
    return tested["patients" if tested["images"] == "*" else "images"]


def subgroup_forests(summary: Record) -> list[Forest]:
    forests = []
    for title, found in test_sets(summary).items():
        subgroups = {name: values for name, values in (found.get("subgroups") or {}).items() if values}
        rows, metric = [], next(name for name in _BY_SUBGROUP if name in found["metrics"])
        for name, values in subgroups.items():
            rows.append(ForestRow(name, "", strong=True))
            rows += [forest_row(value, metric, each[metric]) for value, each in values.items()]
        if rows:
            whole = found["metrics"][metric]
            rows.append(forest_row("All", metric, whole, colour=INK, strong=True))
            forests.append(Forest(f"{title}: {axis_title(metric)}", rows, 1, whole["value"]))
    return forests
