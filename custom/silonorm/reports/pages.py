"""report.html: one file that opens offline, for a run, a comparison or a cohort."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from silonorm.core.errors import ConfigError
from silonorm.core.files import StorageError, read_json, write_text
from silonorm.reports import cohort, comparison, figures
from silonorm.reports.charts import (
    INK,
    Forest,
    ForestRow,
    Line,
    Plot,
    Series,
    axis_title,
    class_mix,
    colour,
    drift_by_site,
    drift_layers,
    drift_plot,
    drift_points,
    forest_row,
    learning_plots,
    roc_plot,
    roc_points,
    style,
    within_site_roc_points,
)
from silonorm.reports.comparison import joining_table
from silonorm.reports.comparison_page import comparison_page, is_personal, traffic
from silonorm.reports.figures import Table
from silonorm.reports.methods_text import methods_paragraph, settings_table
from silonorm.reports.published import Shown, published_run
from silonorm.reports.remarks import remarks, shortcut, was_tested
from silonorm.reports.tables import (
    class_tables,
    figures_table,
    patients_table,
    run_curves,
    subgroup_forests,
    subgroup_tables,
    threshold_sentence,
    threshold_table,
)
from silonorm.results.schema import RunFolder
from silonorm.tasks.settings import WITHIN_SITE, pooled_form, ranking_form
from silonorm.version import VERSION

if TYPE_CHECKING:
    from jinja2 import Environment


def write_report(folder: Path) -> Path:
    """Write the report of the run, comparison or cohort in `folder`, and return its path."""
    try:
        if (folder / comparison.FILE_NAME).is_file():
            content = read_json(folder / comparison.FILE_NAME, comparison.FORMAT)
            page = _templates().get_template("comparison.html").render(comparison_page(folder, content))
        elif (folder / cohort.FILE_NAME).is_file():
            content = read_json(folder / cohort.FILE_NAME, cohort.FORMAT)
            page = _templates().get_template("cohort.html").render(cohort.cohort_page(content))
        elif (folder / "summary.json").is_file():
            page = _templates().get_template("run.html").render(run_page(published_run(folder)))
        else:
            raise ConfigError(
                f"{folder} holds no summary.json or {comparison.FILE_NAME}. "
                "Give the folder of a run that has ended, or of a comparison."
            )
    except KeyError as error:
        raise StorageError(f"The results in {folder} lack {error}.", "a stored file is damaged") from error
    path = folder / "report.html"
    write_text(path, page)
    return path


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader

    environment = Environment(
        loader=PackageLoader("silonorm.reports"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals["version"] = VERSION
    environment.filters["percent"] = lambda share: f"{100 * share:.2f}%"
    return environment


# What the report of one run says.


_MOST_CURVES = 20


def run_page(run: RunFolder) -> dict[str, Any]:
    """`run` is a `published_run`."""
    summary, metric = run.summary, run.select_by
    scored = summary["status"] == "finished"
    return {
        "summary": summary,
        "answer": [*_answer(summary, metric), *remarks(summary)] if scored else _failure(summary),
        "cards": _cards(summary) if scored else [],
        "privacy": figures.protection(summary),
        "facts": {} if "evaluated" in summary else _facts(summary),
        "paper": _for_a_paper(run) if scored else None,
        "about": [patients_table(summary), settings_table(summary)],
        **learning_plots([Series([run])], metric, summary["selected_round"] if scored else None),
        "forests": _forests(summary, metric) if scored else [],
        "roc": _roc(run)
        if scored and figures.is_classification(summary) and summary["shown"] == Shown.EXACT
        else None,
        "mix": None if "evaluated" in summary else class_mix(summary),
        "drift": _drift(run),
        "records": _records(summary),
    }


def _for_a_paper(run: RunFolder) -> dict[str, Any]:
    summary = run.summary
    return {
        "figures": figures_table(summary),
        "threshold": threshold_sentence(summary),
        "at_threshold": threshold_table(summary),
        "joining": joining_table([summary["against"]], run.select_by) if "against" in summary else None,
        "by_class": class_tables(summary),
        "curves": run_curves(run),
        "subgroups": subgroup_forests(summary),
        "by_subgroup": subgroup_tables(summary),
        "methods": methods_paragraph(summary),
    }


def _leading_form(summary: Mapping[str, Any], metric: str) -> str:
    return ranking_form(metric, [summary["metrics"]]) if shortcut(summary) else metric


def _answer(summary: Mapping[str, Any], metric: str) -> list[str]:
    # Of two classes, naming each site's commoner one can earn a high accuracy.
    if metric == "accuracy" and len(summary["classes"]) == 2 and _leading_form(summary, "auc") != "auc":
        metric = "auc"
    metric = _leading_form(summary, metric)
    entry, name = summary["metrics"][metric], figures.METRIC_NAMES[metric]
    if entry["value"] is None:
        ending = f"its test {name} is {figures.stated(metric, entry)}"
        return [f"{summary['method']} finished, but {ending}.", entry.get("caution", "")]
    images = figures.counted(figures.tested(summary["metrics"])["images"], f"test {figures.level(summary)}")
    scored = sum(was_tested(site) for site in summary["sites"].values() if not site.get("external"))
    data = f"{images} at {figures.counted(scored, 'site')}"
    sentences = [
        f"{summary['method']} reaches a test {name} of {figures.stated(metric, entry)}.",
        f"The 95% interval is {figures.interval(metric, entry['ci95'])}, from {data}."
        if entry["ci95"]
        else f"That is from {data}.",
    ]
    if external := summary.get("external"):
        found = external["metrics"][pooled_form(metric)]
        sentences.append(f"In the external test it is {figures.stated(metric, found)}")
        sentences[-1] += f" ({figures.interval(metric, found['ci95'])})." if found["ci95"] else "."
    if is_personal(summary) and metric in summary["cross_site"]:
        across = figures.stated(metric, summary["cross_site"][metric])
        sentences.append(f"Each site has its own model; on all sites' test data, those reach {across}.")
    return [*sentences, *filter(None, [entry.get("caution"), shortcut(summary)])]


def _failure(summary: Mapping[str, Any]) -> list[str]:
    ending = "diverged" if summary.get("diverged") else "failed"
    rounds = figures.counted(summary.get("rounds_completed") or 0, "round")
    return [f"{summary['method']} {ending} after {rounds}.", summary.get("error") or ""]


def _cards(summary: Mapping[str, Any]) -> list[dict[str, str]]:
    """One for each metric, with its other form in small print."""
    cards, metrics = [], summary["metrics"]
    names = figures.headline(summary)
    if figures.AT_THRESHOLD[0] in metrics:
        # Balanced accuracy is the mean of those two. Earlier releases' accuracy is not at the threshold.
        names = ("auc", *figures.AT_THRESHOLD[:2], "accuracy" if "kept" in summary else "threshold_ppv")
    elif shortcut(summary):
        names = ("auc", *names)
    for metric in dict.fromkeys(names):
        form = _leading_form(summary, metric)
        entry, title = metrics[form], figures.METRIC_NAMES[form]
        if metric == "sensitivity":
            found = entry["positive_class"] or "mean of classes"
            title += f" for {found}, at {100 * entry['specificity']:g}% specificity"
        lines = [f"95%: {figures.bounds(metric, entry)}"] if entry["ci95"] else []
        if metric in WITHIN_SITE and len(summary["sites"]) > 1:
            label, other = ("Within sites", WITHIN_SITE[metric]) if form == metric else ("Pooled", metric)
            lines.append(f"{label}: {figures.with_interval(metric, metrics[other])}")
        cards.append(
            {
                "title": title[0].upper() + title[1:],
                "value": figures.stated(metric, entry),
                "lines": "\n".join(lines),
                "caution": entry.get("caution", ""),
            }
        )
    return cards


def _facts(summary: Mapping[str, Any]) -> dict[str, Any]:
    facts = {
        "Rounds": summary.get("rounds_completed"),
        "Round kept": summary.get("selected_round"),
        "Traffic": figures.size(traffic(summary)),
        "Exchanges": summary.get("exchanges"),
        "Time": figures.duration(summary.get("seconds")),
    }
    return {name: value for name, value in facts.items() if value not in (None, figures.MISSING)}


def _forests(summary: Mapping[str, Any], metric: str) -> list[Forest]:
    views = [
        ("metrics", name, "test ")
        for name in dict.fromkeys([metric, "accuracy", "auc", *figures.AT_THRESHOLD[:2], "hd95"])
        if name in summary["metrics"]
    ]
    if is_personal(summary):
        views.append(("cross_site", metric, "cross-site "))
    forests = []
    for view, name, prefix in views:
        rows: list[ForestRow] = []
        external: list[ForestRow] = []
        for site, results in summary["sites"].items():
            entry = (results.get(view) or {}).get(name, {})
            if results.get("external") and entry:
                external.append(forest_row(f"{site}, external", name, entry, colour=colour(1)))
            elif entry or not (results.get("counts_hidden") or results.get("external")):
                rows.append(forest_row(site, name, entry))
        together = {name: "All sites"}
        if len(summary["sites"]) > 1 and WITHIN_SITE.get(name) in summary[view]:
            together = {WITHIN_SITE[name]: "Within sites"} | together
        rows += [
            forest_row(label, form, summary[view][form], colour=INK, strong=True)
            for form, label in together.items()
        ]
        rule = summary[view].get(_leading_form(summary, name), {}).get("value")
        forests.append(Forest(axis_title(name, prefix), rows + external, figures.scale(name), rule))
    return [*forests, *_calibration_by_site(summary)]


def _calibration_by_site(summary: Mapping[str, Any]) -> list[Forest]:
    """Scores can be risks over all sites, and too high or too low at each."""
    name = "observed_over_expected"
    rows = [forest_row(site, name, found[name]) for site, found in summary["sites"].items() if name in found]
    return [Forest(axis_title(name), rows, 1, rule=1)] if len(rows) > 1 else []


def _roc(run: RunFolder) -> Plot | None:
    classes, settings = run.summary["classes"], run.evaluation
    positive = settings.positive_index(classes)
    if positive is None:
        title, whole = "ROC: each class against the rest", "mean of classes"
        curves = [(name, run.pooled_tally, index) for index, name in enumerate(classes)]
    else:
        title, whole = f"ROC: finding {classes[positive]}", "all sites"
        curves = [
            (site + ", external" * run.summary["sites"][site].get("external", False), counts, positive)
            for site, counts in run.site_tallies.items()
            # Its steps could be counted.
            if run.summary["sites"][site]["shown"] == Shown.EXACT
        ]
    lines = [
        Line(label, roc_points(counts, len(classes), found), *style(index), width=1.2)
        for index, (label, counts, found) in enumerate(curves if len(curves) <= _MOST_CURVES else [])
    ]
    pooled = roc_points(run.pooled_tally, len(classes), positive)
    if shortcut(run.summary) and (within := within_site_roc_points(run.pooled_tally, positive)):
        lines += [
            Line(f"{whole}, pooled", pooled, INK, "7 4", width=1.2),
            Line("within sites", within, INK, width=2.4),
        ]
    else:
        lines.append(Line(whole, pooled, INK, width=2.4))
    return roc_plot(title, lines, settings.specificity)


def _absent_rounds(absence: Mapping[str, Any]) -> str:
    more = f", and {absence['repeats']:,} more until {absence['last_round']}" if "repeats" in absence else ""
    return f"{absence['round']}{more}"


def _records(summary: Mapping[str, Any]) -> list[Table]:
    absences = [
        [_absent_rounds(entry), entry["site"], entry["cause"]] for entry in summary.get("absences", [])
    ]
    tables = [
        Table(
            f"Settings of {summary['method']}", ["Key", "Value"], _flattened(summary.get("settings") or {})
        ),
        Table("What the method found", ["Quantity", "Value"], _flattened(summary.get("details") or {})),
        Table("Absences", ["Round", "Site", "Cause"], absences),
    ]
    return [table for table in tables if table.rows]


def _flattened(content: Mapping[str, Any], prefix: str = "") -> list[list[str]]:
    rows = []
    for key, value in content.items():
        if isinstance(value, dict):
            rows += _flattened(value, f"{prefix}{key}: ")
        else:
            text = "none" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
            rows.append([f"{prefix}{key}", text])
    return rows


def _drift(run: RunFolder) -> dict[str, Any] | None:
    if not (sites := drift_by_site(run.summary)):
        return None
    before, after = drift_points(run, False), drift_points(run, True)
    lines = [Line("before correction", before, style(1)[0], dots=True)]
    if after != before:
        lines.append(Line("after correction", after, dots=True))
    return {
        "plot": drift_plot("Mean over sites", lines),
        "sites": sites,
        "layers": drift_layers(sites),
        "corrected": after != before,
        "largest": max(distance for site in sites.values() for pair in site.values() for distance in pair)
        or 1,
    }
