"""What the report of a comparison says."""

from functools import partial
from pathlib import Path
from typing import Any

from silonorm.reports import comparison_tables, figures, parts
from silonorm.reports.charts import Axis, Forest, ForestRow, Line, Plot, colour, plot, style
from silonorm.reports.class_mixes import shortcut
from silonorm.reports.comparison import VIEWS, Record
from silonorm.reports.parts import Series
from silonorm.reports.published import Shown, published_comparison, published_run
from silonorm.reports.table import Table
from silonorm.tasks.settings import METRICS, SEGMENTATION_METRICS, WITHIN_SITE, pooled_form

_MOST_SITE_ROWS = 400


def comparison_page(folder: Path, comparison: Record) -> dict[str, Any]:
    comparison = published_comparison(comparison)
    metric, arms = comparison_tables.shown_metric(comparison), comparison_tables.chosen_arms(comparison)
    scored = [
        Series([published_run(folder / run["folder"]) for run in _finished(arm)], arm["label"], *style(index))
        for index, arm in enumerate(arms)
        if arm["finished"]
    ]
    first_seeds = {arm["label"] for arm in arms if arm["runs"] and arm["runs"][0]["status"] == "finished"}
    before, after = (
        [each.mean_line(partial(parts.drift_points, corrected=corrected)) for each in scored]
        for corrected in (False, True)
    )
    warnings = [shortcut(each.runs[0].summary) for each in scored[:1]]
    personal = any(map(comparison_tables.is_personal, arms))
    views = {view: f"{word} " for view, word in VIEWS.items() if personal or view == "metrics"}
    return {
        "comparison": comparison,
        "answer": [*comparison_tables.answer(comparison), *filter(None, warnings)],
        "forests": [_scores(arms, metric, *view) for view in views.items()],
        "differences": [_differences(arms, metric, *view) for view in views.items()],
        "sweeps": [
            _sweep(arms, metric, key) for key in dict.fromkeys(key for arm in arms for key in arm["swept"])
        ],
        "tables": [*comparison_tables.tables(comparison), *_all_metrics(arms)],
        **parts.learning_plots(scored, comparison["metric"]),
        "roc": _roc(scored) if scored and figures.is_classification(scored[0].runs[0].summary) else None,
        "sites": _by_site([each for each in scored if each.label in first_seeds], comparison["metric"]),
        "mix": parts.class_mix(scored[0].runs[0].summary) if scored else None,
        "mix_of": scored[0].label if scored else None,
        "drift": [
            parts.drift_plot("Before correction", before, after),
            parts.drift_plot("After correction", after, before),
        ],
    }


def _finished(arm: Record) -> list[Record]:
    return [run for run in arm["runs"] if run["status"] == "finished"]


def _scores(arms: list[Record], metric: str, view: str, prefix: str) -> Forest:
    rows = []
    for index, arm in enumerate(arms):
        values = [run[view][metric]["value"] for run in _finished(arm) if metric in (run[view] or ())]
        marks = [value for value in values if value is not None]
        row = parts.forest_row(arm["label"], metric, arm[view][metric], colour=colour(index), marks=marks)
        rows.append(
            row if arm["finished"] else ForestRow(row.label, "diverged" if arm["diverged"] else "no result")
        )
    return Forest(parts.axis_title(metric, prefix), rows, figures.scale(metric))


def _differences(arms: list[Record], metric: str, view: str, prefix: str) -> Forest | None:
    rows, references = [], set()
    for index, arm in enumerate(arms):
        if arm["difference"] and (difference := arm["difference"][view][metric])["seeds"]:
            rows.append(parts.forest_row(arm["label"], metric, difference, True, colour=colour(index)))
            references.add(arm["versus"])
    against = references.pop() if len(references) == 1 else "the baseline"
    title = f"{parts.axis_title(metric, prefix)}: difference from {against}"
    return Forest(title, rows, figures.scale(metric), rule=0) if rows else None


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
    lines = [Line(label, curves[label], *style(index), dots=True) for index, label in enumerate(curves)]
    x = Axis(key, -0.5, len(values) - 0.5, list(enumerate(values)))
    title = f"Test {figures.METRIC_NAMES[metric]} against {key}"
    return plot(title, lines, lambda _: x, partial(parts.metric_axis, metric))


def _all_metrics(arms: list[Record]) -> list[Table]:
    forms = {
        "At the threshold": figures.AT_THRESHOLD,
        "Every test metric, pooled": METRICS,
        "Every test metric": SEGMENTATION_METRICS,
        "Every test metric, within sites": (*WITHIN_SITE.values(),),
    }
    return [
        Table(
            f"{title} (95%, patients)",
            ["Method", *(parts.axis_title(pooled_form(name)) for name in names)],
            [
                [arm["label"], *(figures.with_interval(name, arm["metrics"][name]) for name in names)]
                for arm in arms
                if names[0] in arm["metrics"]
            ],
        )
        for title, names in forms.items()
        if any(names[0] in arm["metrics"] for arm in arms)
    ]


def _roc(scored: list[Series]) -> Plot | None:
    runs = [each.runs[0] for each in scored]
    if any(run.summary["shown"] < Shown.EXACT for run in runs):
        return None
    positives = [run.evaluation.positive_index(run.summary["classes"]) for run in runs]
    both = list(zip(runs, positives, strict=True))
    curves = [parts.within_site_roc_points(run.pooled_tally, positive) for run, positive in both]
    within = all(curves) and any(shortcut(run.summary) for run in runs)
    if not within:
        curves = [
            parts.roc_points(run.pooled_tally, len(run.summary["classes"]), positive)
            for run, positive in both
        ]
    found = runs[0].summary["metrics"]["sensitivity"]
    subject = f"finding {found['positive_class']}" if found["positive_class"] else "mean of classes"
    lines = [each.line(points) for each, points in zip(scored, curves, strict=True)]
    return parts.roc_plot(
        f"ROC{' within sites' * within}, first seed: {subject}", lines, found["specificity"]
    )


def _by_site(scored: list[Series], metric: str) -> Forest | None:
    """One seed only, because another seed may give a site other data."""
    by_site: dict[str, list[ForestRow]] = {}
    for each in scored:
        for site, results in each.runs[0].summary["sites"].items():
            entry = (results.get("metrics") or {}).get(metric, {})
            by_site.setdefault(site, []).append(
                parts.forest_row(each.label, metric, entry, colour=each.colour)
            )
    rows = [row for site, rows in by_site.items() for row in (ForestRow(site, "", strong=True), *rows)]
    title = f"{parts.axis_title(metric, 'test ')}, first seed"
    return Forest(title, rows, figures.scale(metric)) if 0 < len(rows) <= _MOST_SITE_ROWS else None
