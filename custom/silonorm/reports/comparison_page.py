"""A comparison as sentences, as tables for people, and as CSV."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from silonorm.core.files import write_csv
from silonorm.reports import figures
from silonorm.reports.charts import (
    Axis,
    Forest,
    ForestRow,
    Line,
    Plot,
    Points,
    Series,
    axis_title,
    class_mix,
    colour,
    drift_plot,
    drift_points,
    forest_row,
    learning_plots,
    metric_axis,
    plot,
    roc_plot,
    roc_points,
    style,
    within_site_roc_points,
)
from silonorm.reports.comparison import OWN_METHOD, VIEWS, Record, form_in, joining_table, mean_of, verdict
from silonorm.reports.figures import Table
from silonorm.reports.methods_text import NORMS, optimisers
from silonorm.reports.published import Shown, published_comparison, published_run
from silonorm.reports.remarks import shortcut
from silonorm.tasks.settings import METRICS, SEGMENTATION_METRICS, WITHIN_SITE, metrics_of, pooled_form


def chosen_arms(comparison: Record) -> list[Record]:
    return [arm for arm in comparison["arms"] if arm["chosen"]]


def shown_metric(comparison: Record, part: str = "metrics") -> str:
    runs = [run for arm in comparison["arms"] for run in arm["runs"] if run.get(part)]
    return form_in(comparison["metric"], part, runs) if runs else comparison["metric"]


def traffic(record: Mapping[str, Any]) -> float | None:
    """Bytes up and down, of a run or an arm."""
    sent = record.get("bytes")
    return None if not sent or sent["up"] is None else sent["up"] + sent["down"]


def is_personal(record: Mapping[str, Any]) -> bool:
    """Whether the sites' models score differently on each other's data than on their own."""
    own, across = (record.get(view) or {} for view in VIEWS)
    return any(
        across[name]["value"] is not None and abs(across[name]["value"] - (own[name]["value"] or 0)) > 1e-9
        for name in (*METRICS, "dice")
        if name in across
    )


def comparison_answer(comparison: Record) -> list[str]:
    """The result in a few sentences, the most important first."""
    comparison = published_comparison(comparison)
    metric, arms = shown_metric(comparison), chosen_arms(comparison)
    name = figures.METRIC_NAMES[metric]
    findings = _across_settings if any(arm["swept"] for arm in arms) else _findings
    sentences = findings(arms, metric) or [f"No run gave a test {name}."]
    if metric in WITHIN_SITE and any(arm["finished"] for arm in arms):
        sentences.append(
            f"Some runs have no {name} within sites. The pooled one also rewards recognising the site."
        )
    tuned_by = shown_metric(comparison, "validation")
    if (
        metric not in METRICS
        and tuned_by in METRICS
        and any(arm["validation"][tuned_by]["seeds"] for arm in arms)
    ):
        sentences.append(f"Some runs have no validation {name}, so the validation figures are pooled.")
    kinds = {
        (setup["norm"], setup["optimizer"]["kind"], (setup["server_optimizer"] or {}).get("kind"))
        for setup in _setups(arms).values()
    }
    if len(kinds) > 1:
        sentences.append("The rows differ in optimiser or normalisation too; a table says what each had.")
    if len(comparison["seeds"]) == 1:
        sentences.append("With one seed, the variation between trainings is unknown.")
    if any(arm["tuned"] and arm["finished"] and not arm["validation"][tuned_by]["seeds"] for arm in arms):
        sentences.append(f"There is no validation {name} to tune by, so the first values were taken.")
    if any(run.get("counts_hidden") for arm in arms if arm["method"] == OWN_METHOD for run in arm["runs"]):
        sentences.append(
            "The sites hide their counts, so each finds its difference with `silonorm evaluate --against`."
        )
    total = sum(len(arm["runs"]) for arm in comparison["arms"])
    for status, words in {
        "diverged": "diverged",
        "failed": "failed",
        "pending": "did not run to the end",
    }.items():
        if count := sum(arm[status] for arm in comparison["arms"]):
            sentences.append(f"{count} of {figures.counted(total, 'run')} {words}; the means leave them out.")
    if incomplete := [arm["label"] for arm in arms if any(run.get("untrained") for run in arm["runs"])]:
        sentences.append(
            f"The figures of {', '.join(incomplete)} leave out sites that never trained, so they rest on "
            "fewer test images."
        )
    entries = (part["metrics"][metric] for arm in arms for part in (arm, arm["difference"]) if part)
    cautions = (entry.get("caution") for entry in entries)
    each_once = dict.fromkeys(
        part for caution in cautions if caution for part in re.split(r"(?<=\.) ", caution)
    )
    return [*sentences, *each_once]


def _findings(arms: list[Record], metric: str) -> list[str]:
    best, best_across = (_best(arms, metric, view) for view in VIEWS)
    if best is None:
        return []
    if best_across is None or not is_personal(best):
        rivals = sum(bool(arm["versus"]) for arm in arms) > 1
        return (
            _standing(best, metric, "metrics")
            + [f"{best['label']} is the best of those set against the baseline."] * rivals
        )
    # A site of few classes flatters its own model, so that figure never stands alone.
    own, across = (figures.stated(metric, best[view][metric]) for view in VIEWS)
    return [
        f"{best['label']} reaches a test {figures.METRIC_NAMES[metric]} of {own} on each site's own data, "
        f"and {across} on all sites' data.",
        *(_standing(best_across, metric, "cross_site") if best_across is not best else []),
    ]


def _across_settings(arms: list[Record], metric: str) -> list[str]:
    """The best row of a sweep may only be its easiest setting, so this gives ranges and counts."""
    name = figures.METRIC_NAMES[metric]
    names = {arm["label"]: arm["name"] for arm in arms}
    compared: dict[tuple[str, str], list[Record]] = {}
    for arm in arms:
        if arm["versus"] and names[arm["versus"]] != arm["name"]:
            difference = arm["difference"]["metrics"][metric]
            if difference["value"] is not None:
                compared.setdefault((arm["name"], names[arm["versus"]]), []).append(difference)
    sentences = []
    for (method, baseline), differences in compared.items():
        verdicts = [verdict(difference) for difference in differences]
        sentences.append(
            f"In test {name}, {method} is clearly ahead of {baseline} in {verdicts.count('ahead')} of "
            f"{figures.counted(len(verdicts), 'setting')}, and clearly behind in {verdicts.count('behind')}."
        )
    scores = sorted(
        (value, arm["label"]) for arm in arms if (value := arm["metrics"][metric]["value"]) is not None
    )
    if scores:
        low, high = (
            f"{figures.with_unit(metric, value)} ({label})" for value, label in (scores[0], scores[-1])
        )
        sentences.append(f"The test {name} runs from {low} to {high}.")
    if any(map(is_personal, arms)):
        sentences.append("Some sites have their own models; see the cross-site figures too.")
    return sentences


def _best(arms: list[Record], metric: str, view: str) -> Record | None:
    """The baseline is the yardstick, so it is the answer only when nothing else has a result."""
    return max(
        (arm for arm in arms if arm[view][metric]["value"] is not None),
        key=lambda arm: (bool(arm["versus"]), arm["finished"], arm[view][metric]["value"]),
        default=None,
    )


def _standing(arm: Record, metric: str, view: str) -> list[str]:
    quantity = f"{VIEWS[view]} {figures.METRIC_NAMES[metric]}"
    reaches = f"{arm['label']} reaches a {quantity} of {figures.stated(metric, arm[view][metric])}"
    difference = arm["difference"][view][metric] if arm["difference"] else None
    if difference is None or difference["value"] is None:
        return [f"{reaches}."]
    gap = figures.number(metric, abs(difference["value"])) + figures.unit(metric, " points")
    doubt = {
        "unclear": "Chance could explain the difference, at the 95% level.",
        figures.MISSING: "The difference has no interval.",
    }.get(verdict(difference), "The difference is clear at the 95% level.")
    return [f"{reaches}, {gap} {'below' if difference['value'] < 0 else 'above'} {arm['versus']}.", doubt]


def comparison_tables(comparison: Record) -> list[Table]:
    comparison = published_comparison(comparison)
    metric, tuned_by, arms = (
        shown_metric(comparison),
        shown_metric(comparison, "validation"),
        chosen_arms(comparison),
    )
    name, tuned_name = (figures.METRIC_NAMES[form] + figures.unit(form, ", %") for form in (metric, tuned_by))
    personal = any(map(is_personal, arms))
    found = [
        _scores_table(f"Mean {name}", arms, metric, tuned_by, personal),
        _differences_table(f"Paired difference in test {name}", arms, metric, "metrics"),
        _differences_table(f"Paired difference in cross-site {name}", arms * personal, metric, "cross_site"),
        _what_each_had(arms),
        joining_table(comparison.get("joining", ()), comparison["metric"]),
        _tuning(f"Tuning, by validation {tuned_name}", comparison, tuned_by),
    ]
    return [table for table in found if table.rows]


def _setups(arms: list[Record]) -> dict[str, Record]:
    return {arm["label"]: run["setup"] for arm in arms for run in arm["runs"] if run.get("setup")}


def _what_each_had(arms: list[Record]) -> Table:
    """It has rows only if they differ."""
    rows = [[label, NORMS[setup["norm"]], optimisers(setup)] for label, setup in _setups(arms).items()]
    differ = len({tuple(row[1:]) for row in rows}) > 1
    return Table("What each row had", ["Method", "Normalisation", "Optimiser"], rows if differ else [])


def _tally(runs: list[Record]) -> str:
    counts = Counter(run["status"] for run in runs)
    lost = [f"{counts[status]} {status}" for status in ("diverged", "failed", "pending") if counts[status]]
    return ", ".join([f"{counts['finished']}/{len(runs)}", *lost])


def _scores_table(title: str, arms: list[Record], metric: str, tuned_by: str, personal: bool) -> Table:
    header = ["Method", "Seeds", "Validation", "Test (95%, patients)", "SD, seeds"]
    rows = [
        [
            arm["label"],
            _tally(arm["runs"]),
            figures.number(metric, arm["validation"][tuned_by]["value"]),
            figures.with_interval(metric, arm["metrics"][metric]),
            figures.number(metric, arm["metrics"][metric]["seed_sd"]),
            *[figures.number(metric, arm["cross_site"][metric]["value"])] * personal,
            figures.size(traffic(arm)),
            figures.MISSING if arm["exchanges"] is None else f"{arm['exchanges']:,.0f}",
            figures.duration(arm["seconds"]),
        ]
        for arm in arms
    ]
    return Table(title, [*header, *["Cross-site"] * personal, "Bytes", "Exchanges", "Time"], rows)


def _differences_table(title: str, arms: list[Record], metric: str, view: str) -> Table:
    rows = []
    for arm in (arm for arm in arms if arm["difference"]):
        difference = arm["difference"][view][metric]
        rows.append(
            [
                arm["label"],
                arm["versus"],
                figures.number(metric, difference["value"], signed=True),
                figures.interval(metric, difference["ci95"], signed=True),
                figures.interval(metric, difference["seed_ci95"], signed=True),
                verdict(difference),
            ]
        )
    return Table(title, ["Method", "Against", "Difference", "95%, patients", "95%, seeds", "Verdict"], rows)


def _tuning(title: str, comparison: Record, metric: str) -> Table:
    """On the seeds that decided, and without test figures, so that nobody chooses by them."""
    rows, seeds = [], comparison.get("tuning_seeds") or comparison["seeds"]
    for arm in (arm for arm in comparison["arms"] if arm["tuned"]):
        runs = [run for run in arm["runs"] if run["seed"] in seeds]
        validation = mean_of(runs, "validation", metric)
        numbers = [figures.number(metric, validation[key]) for key in ("value", "seed_sd")]
        rows.append([arm["label"], _tally(runs), *numbers, "chosen" if arm["chosen"] else ""])
    return Table(title, ["Method", "Seeds", "Validation", "SD, seeds", "Choice"], rows)


def write_tables(folder: Path, comparison: Record) -> None:
    """comparison.csv has a row for each arm, and runs.csv one for each run."""
    comparison = published_comparison(comparison)
    arms, figure_columns = comparison["arms"], partial(_figure_columns, metrics_of(comparison["metric"]))
    keys = list(dict.fromkeys(key for arm in arms for key in arm["swept"] | arm["tuned"]))
    arm_rows, run_rows = [], []
    for arm in arms:
        settings = arm["fixed"] | arm["swept"] | arm["tuned"]
        identity = _pick(arm, "label", "name", "method") | {f"set:{key}": settings.get(key) for key in keys}
        row = identity | _pick(arm, "chosen", "finished", "diverged", "failed", "pending", "versus")
        row |= figure_columns(arm, "", ("seed_sd",))
        row |= figure_columns(arm["difference"] or {}, "difference_", ("seed_sd", "seed_ci95"), list(VIEWS))
        arm_rows.append(row | _cost_columns(arm))
        for run in arm["runs"]:
            outcome = _pick(run, "seed", "status", "rounds_completed", "selected_round")
            numbers = figure_columns(run, "", ()) | _cost_columns(run)
            run_rows.append(identity | outcome | numbers | _pick(run, "folder", "error"))
    _write_rows(folder / "comparison.csv", arm_rows)
    _write_rows(folder / "runs.csv", run_rows)


def _pick(record: Record, *keys: str) -> Record:
    return {key: record.get(key) for key in keys}


def _figure_columns(
    names: Sequence[str],
    record: Record,
    prefix: str,
    extras: Sequence[str],
    parts: Sequence[str] = ("validation", *VIEWS),
) -> Record:
    columns: Record = {}
    for part in parts:
        for metric in names:
            entry = (record.get(part) or {}).get(metric) or {}
            stem = f"{prefix}{'test' if part == 'metrics' else part}_{metric}"
            columns[stem] = entry.get("value")
            for key in extras if part == "validation" else ("ci95", *extras):
                if key.endswith("ci95"):
                    low, high = entry.get(key) or (None, None)
                    columns |= {f"{stem}_{key}_low": low, f"{stem}_{key}_high": high}
                else:
                    columns[f"{stem}_{key}"] = entry.get(key)
    return columns


def _cost_columns(record: Record) -> Record:
    sent = record.get("bytes") or {}
    return {f"bytes_{way}": sent.get(way) for way in ("up", "down")} | _pick(record, "exchanges", "seconds")


def _write_rows(path: Path, rows: list[Record]) -> None:
    write_csv(path, [rows[0], *(row.values() for row in rows)])


# What the report of a comparison says.


_MOST_SITE_ROWS = 400


def comparison_page(folder: Path, comparison: Record) -> dict[str, Any]:
    comparison = published_comparison(comparison)
    metric, arms = shown_metric(comparison), chosen_arms(comparison)
    scored = [
        Series([published_run(folder / run["folder"]) for run in _finished(arm)], arm["label"], *style(index))
        for index, arm in enumerate(arms)
        if arm["finished"]
    ]
    first_seeds = {arm["label"] for arm in arms if arm["runs"] and arm["runs"][0]["status"] == "finished"}
    before, after = (
        [each.mean_line(partial(drift_points, corrected=corrected)) for each in scored]
        for corrected in (False, True)
    )
    warnings = [shortcut(each.runs[0].summary) for each in scored[:1]]
    personal = any(map(is_personal, arms))
    views = {view: f"{word} " for view, word in VIEWS.items() if personal or view == "metrics"}
    return {
        "comparison": comparison,
        "answer": [*comparison_answer(comparison), *filter(None, warnings)],
        "forests": [_scores(arms, metric, *view) for view in views.items()],
        "differences": [_differences(arms, metric, *view) for view in views.items()],
        "sweeps": [
            _sweep(arms, metric, key) for key in dict.fromkeys(key for arm in arms for key in arm["swept"])
        ],
        "tables": [*comparison_tables(comparison), *_all_metrics(arms)],
        **learning_plots(scored, comparison["metric"]),
        "roc": _roc(scored) if scored and figures.is_classification(scored[0].runs[0].summary) else None,
        "sites": _by_site([each for each in scored if each.label in first_seeds], comparison["metric"]),
        "mix": class_mix(scored[0].runs[0].summary) if scored else None,
        "mix_of": scored[0].label if scored else None,
        "drift": [
            drift_plot("Before correction", before, after),
            drift_plot("After correction", after, before),
        ],
    }


def _finished(arm: Record) -> list[Record]:
    return [run for run in arm["runs"] if run["status"] == "finished"]


def _scores(arms: list[Record], metric: str, view: str, prefix: str) -> Forest:
    rows = []
    for index, arm in enumerate(arms):
        values = [run[view][metric]["value"] for run in _finished(arm) if metric in (run[view] or ())]
        marks = [value for value in values if value is not None]
        row = forest_row(arm["label"], metric, arm[view][metric], colour=colour(index), marks=marks)
        rows.append(
            row if arm["finished"] else ForestRow(row.label, "diverged" if arm["diverged"] else "no result")
        )
    return Forest(axis_title(metric, prefix), rows, figures.scale(metric))


def _differences(arms: list[Record], metric: str, view: str, prefix: str) -> Forest | None:
    rows, references = [], set()
    for index, arm in enumerate(arms):
        if arm["difference"] and (difference := arm["difference"][view][metric])["seeds"]:
            rows.append(forest_row(arm["label"], metric, difference, True, colour=colour(index)))
            references.add(arm["versus"])
    against = references.pop() if len(references) == 1 else "the baseline"
    title = f"{axis_title(metric, prefix)}: difference from {against}"
    return Forest(title, rows, figures.scale(metric), rule=0) if rows else None


def _sweep(arms: list[Record], metric: str, key: str) -> Plot | None:
    """The values stand evenly spaced and in the order given, since they need not be numbers."""
    values = list(dict.fromkeys(arm["swept"][key] for arm in arms if key in arm["swept"]))
    curves: dict[str, Points] = {}
    for arm in arms:
        if key in arm["swept"] and (score := arm["metrics"][metric]["value"]) is not None:
            others = (f"{other}={value}" for other, value in arm["swept"].items() if other != key)
            curves.setdefault(" ".join([arm["name"], *others]), []).append(
                (values.index(arm["swept"][key]), score)
            )
    lines = [Line(label, curves[label], *style(index), dots=True) for index, label in enumerate(curves)]
    x = Axis(key, -0.5, len(values) - 0.5, list(enumerate(values)))
    title = f"Test {figures.METRIC_NAMES[metric]} against {key}"
    return plot(title, lines, lambda _: x, partial(metric_axis, metric))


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
            ["Method", *(axis_title(pooled_form(name)) for name in names)],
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
    curves = [within_site_roc_points(run.pooled_tally, positive) for run, positive in both]
    within = all(curves) and any(shortcut(run.summary) for run in runs)
    if not within:
        curves = [
            roc_points(run.pooled_tally, len(run.summary["classes"]), positive) for run, positive in both
        ]
    found = runs[0].summary["metrics"]["sensitivity"]
    subject = f"finding {found['positive_class']}" if found["positive_class"] else "mean of classes"
    lines = [each.line(points) for each, points in zip(scored, curves, strict=True)]
    return roc_plot(f"ROC{' within sites' * within}, first seed: {subject}", lines, found["specificity"])


def _by_site(scored: list[Series], metric: str) -> Forest | None:
    """One seed only, because another seed may give a site other data."""
    by_site: dict[str, list[ForestRow]] = {}
    for each in scored:
        for site, results in each.runs[0].summary["sites"].items():
            entry = (results.get("metrics") or {}).get(metric, {})
            by_site.setdefault(site, []).append(forest_row(each.label, metric, entry, colour=each.colour))
    rows = [row for site, rows in by_site.items() for row in (ForestRow(site, "", strong=True), *rows)]
    title = f"{axis_title(metric, 'test ')}, first seed"
    return Forest(title, rows, figures.scale(metric)) if 0 < len(rows) <= _MOST_SITE_ROWS else None
