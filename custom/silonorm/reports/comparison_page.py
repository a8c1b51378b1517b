"""What the report of a comparison says."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from silonorm.artifacts.run import RunFolder
from silonorm.reports import comparison_tables, figures, parts
from silonorm.reports.charts import Axis, Forest, ForestRow, Line, Plot, linear_axis, style
from silonorm.reports.comparison import VIEWS, Record
from silonorm.reports.comparison_tables import Table
from silonorm.tasks.settings import METRICS

_MOST_SITE_ROWS = 400


@dataclass(frozen=True)
class _Shown:
    """A chosen arm, with the runs that finished."""

    arm: Record
    runs: list[RunFolder]
    colour: str
    dashes: str

    def line(self, points: parts.Points, dots: bool = False) -> Line:
        return Line(self.arm["label"], points, self.colour, self.dashes, dots=dots)

    def mean_line(self, points_of: Callable[[RunFolder], parts.Points], dots: bool = False) -> Line:
        curves = [points for run in self.runs if (points := points_of(run))]
        steps = zip(*curves, strict=False)
        return self.line([(fmean(x for x, _ in step), fmean(y for _, y in step)) for step in steps], dots)


def comparison_page(folder: Path, comparison: Record) -> dict[str, Any]:
    metric, arms = comparison["metric"], comparison_tables.chosen_arms(comparison)
    shown = [
        _Shown(arm, [RunFolder(folder / run["folder"]) for run in _finished(arm)], *style(index))
        for index, arm in enumerate(arms)
    ]
    scored = [each for each in shown if each.runs]
    personal = any(map(comparison_tables.is_personal, arms))
    views = {view: f"{word} " for view, word in VIEWS.items() if personal or view == "metrics"}
    return {
        "comparison": comparison,
        "answer": comparison_tables.answer(comparison),
        "forests": [_scores(shown, metric, *view) for view in views.items()],
        "differences": [_differences(shown, metric, *view) for view in views.items()],
        "sweeps": [
            _sweep(arms, metric, key) for key in dict.fromkeys(key for arm in arms for key in arm["swept"])
        ],
        "tables": [*comparison_tables.tables(comparison), _all_metrics(arms)],
        "learning": [
            parts.loss_plot([each.mean_line(parts.loss_points) for each in scored]),
            parts.validation_plot(
                [each.mean_line(lambda run: parts.validation_points(run, metric), True) for each in scored],
                metric,
            ),
        ],
        "bytes": parts.bytes_plot(
            [each.mean_line(lambda run: parts.validation_points(run, metric, True), True) for each in scored],
            metric,
        ),
        "roc": _roc(scored),
        "sites": _by_site(scored, metric),
        "mix": parts.class_mix(scored[0].runs[0].summary) if scored else None,
        "mix_of": scored[0].arm["label"] if scored else None,
        "drift": _drift(scored),
    }


def _finished(arm: Record) -> list[Record]:
    return [run for run in arm["runs"] if run["status"] == "finished"]


def _scores(shown: list[_Shown], metric: str, view: str, prefix: str) -> Forest:
    rows = []
    for each in shown:
        arm = each.arm
        values = [run[view][metric]["value"] for run in _finished(arm) if run[view]]
        marks = [value for value in values if value is not None]
        if each.runs:
            rows.append(
                parts.forest_row(arm["label"], metric, arm[view][metric], colour=each.colour, marks=marks)
            )
        else:
            rows.append(ForestRow(arm["label"], "diverged" if arm["diverged"] else "no result"))
    return Forest(parts.axis_title(metric, prefix), rows, parts.scale(metric))


def _differences(shown: list[_Shown], metric: str, view: str, prefix: str) -> Forest | None:
    compared = [
        each for each in shown if each.arm["difference"] and each.arm["difference"][view][metric]["seeds"]
    ]
    rows = [
        parts.forest_row(
            each.arm["label"], metric, each.arm["difference"][view][metric], True, colour=each.colour
        )
        for each in compared
    ]
    references = {each.arm["versus"] for each in compared}
    against = references.pop() if len(references) == 1 else "the baseline"
    title = f"{parts.axis_title(metric, prefix)}: difference from {against}"
    return Forest(title, rows, parts.scale(metric), rule=0) if rows else None


def _sweep(arms: list[Record], metric: str, key: str) -> Plot | None:
    """The values stand evenly spaced and in the order given, since they need not be numbers."""
    values = list(dict.fromkeys(arm["swept"][key] for arm in arms if key in arm["swept"]))
    curves: dict[str, parts.Points] = {}
    for arm in arms:
        if key in arm["swept"] and (score := arm["metrics"][metric]["value"]) is not None:
            others = (f"{other}={value}" for other, value in arm["swept"].items() if other != key)
            curves.setdefault(" ".join([arm["name"], *others]), []).append(
                (values.index(arm["swept"][key]), score)
            )
    if not curves:
        return None
    lines = [Line(label, curves[label], *style(index), dots=True) for index, label in enumerate(curves)]
    x = Axis(key, -0.5, len(values) - 0.5, list(enumerate(values)))
    scores = [score for line in lines for _, score in line.points]
    y = linear_axis(parts.axis_title(metric), scores, scale=parts.scale(metric))
    return Plot(f"Test {figures.METRIC_NAMES[metric]} against {key}", x, y, lines)


def _all_metrics(arms: list[Record]) -> Table:
    rows = [
        [arm["label"], *(figures.with_interval(name, arm["metrics"][name]) for name in METRICS)]
        for arm in arms
    ]
    return Table("Every test metric (95%, patients)", ["Method", *map(parts.axis_title, METRICS)], rows)


def _roc(scored: list[_Shown]) -> Plot | None:
    if not scored:
        return None
    lines = []
    for each in scored:
        run = each.runs[0]
        classes = run.summary["classes"]
        lines.append(
            each.line(
                parts.roc_points(run.pooled_tally, len(classes), run.evaluation.positive_index(classes))
            )
        )
    found = scored[0].runs[0].summary["metrics"]["sensitivity"]
    subject = f"finding {found['positive_class']}" if found["positive_class"] else "mean of classes"
    return parts.roc_plot(f"ROC, first seed: {subject}", lines, found["specificity"])


def _by_site(scored: list[_Shown], metric: str) -> Forest | None:
    """One seed only, because another seed may give a site other data."""
    by_site: dict[str, list[ForestRow]] = {}
    for each in scored:
        if _finished(each.arm)[0] is not each.arm["runs"][0]:
            continue
        for site, results in each.runs[0].summary["sites"].items():
            entry = (results.get("metrics") or {}).get(metric, {})
            by_site.setdefault(site, []).append(
                parts.forest_row(each.arm["label"], metric, entry, colour=each.colour)
            )
    rows = [row for site, rows in by_site.items() for row in (ForestRow(site, "", strong=True), *rows)]
    fits = 0 < len(rows) <= _MOST_SITE_ROWS
    return (
        Forest(f"{parts.axis_title(metric, 'test ')}, first seed", rows, parts.scale(metric))
        if fits
        else None
    )


def _drift(scored: list[_Shown]) -> list[Plot | None]:
    def lines(when: int) -> list[Line]:
        return [
            each.mean_line(lambda run: parts.drift_points(parts.drift_by_site(run.summary))[when], True)
            for each in scored
        ]

    before, after = lines(0), lines(1)
    distances = linear_axis("Distance", [0, *(y for line in before + after for _, y in line.points)])
    return [
        parts.drift_plot("Before correction", before, distances),
        parts.drift_plot("After correction", after, distances),
    ]
