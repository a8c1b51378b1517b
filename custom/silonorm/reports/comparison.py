"""The statistics of a comparison: means over seeds, paired differences, and choices made on validation data.

Two kinds of doubt are kept apart. `ci95` comes from resampling test patients. `seed_sd` and `seed_ci95` come
from training again with other seeds.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from silonorm.core.files import natural_order
from silonorm.reports import figures
from silonorm.reports.figures import AT_THRESHOLD, MISSING, Table
from silonorm.reports.published import min_cell, published_metrics
from silonorm.reports.remarks import untrained_sites
from silonorm.results.schema import RunFolder
from silonorm.tasks.metrics import estimate
from silonorm.tasks.settings import METRICS, SEGMENTATION_METRICS, metrics_of, pooled_form, ranking_form

FORMAT = 1
FILE_NAME = "comparison.json"
# Each site's model on its own test data, and on every site's.
VIEWS = {"metrics": "test", "cross_site": "cross-site"}

Record = dict[str, Any]
# By view and then by metric, with the number of `images` in each resample.
Resamples = dict[str, dict[str, np.ndarray]]
_RESAMPLED_APART = "The seeds' test patients were resampled apart, so the difference's interval is too wide."
# Measured in docs/results/intervals.md.
_WIDE_FOR_SENSITIVITY = "The interval of a difference in sensitivity is up to about a fifth too wide."


@dataclass(frozen=True)
class Arm:
    """One row of a comparison: a method or a named variant of it, at one value of each varied setting."""

    name: str
    method: str
    fixed: dict[str, str]
    swept: dict[str, str]
    tuned: dict[str, str]

    @property
    def label(self) -> str:
        return " ".join([self.name, *(f"{key}={value}" for key, value in (self.swept | self.tuned).items())])


def describe_run(root: Path, folder: str, seed: int, error: str | None = None) -> Record:
    """One run's outcome. `error` is why it stopped, if that was before it could write a summary."""
    run = RunFolder(root / folder)
    record = {"seed": seed, "folder": folder, "status": "failed" if error else "pending", "error": error}
    if not (run.path / "summary.json").exists() or (summary := run.summary).get("error") == "Interrupted.":
        return record
    kept = ("rounds_completed", "selected_round", "validation", *VIEWS, "bytes", "exchanges", "seconds")
    members = {name: site for name, site in summary.get("sites", {}).items() if not site.get("external")}
    return record | {
        "status": "diverged" if summary.get("diverged") else summary["status"],
        "error": summary.get("error") or error,
        "untrained": [site for site in untrained_sites(summary) if site in members],
        "counts_hidden": any(site.get("counts_hidden") for site in members.values()),
        "min_cell": min_cell(*members.values()),
        "setup": (setup := summary.get("setup"))
        and {key: setup[key] for key in ("norm", "optimizer", "server_optimizer")},
        "classes": len(summary.get("classes", ())),
        **{key: summary.get(key) for key in kept},
    }


def compare_arms(
    root: Path, runs: Sequence[tuple[Arm, list[Record]]], metric: str, baseline: str
) -> list[Record]:
    """A record for each arm, from its runs as `describe_run` gave them."""
    best = best_arms(runs, metric)
    records = [_summarise_arm(arm, arm_runs, arm in best, metrics_of(metric)) for arm, arm_runs in runs]
    chosen = [record for record in records if record["chosen"]]
    resamples = {record["label"]: _resamples_by_seed(root, record) for record in chosen}
    for record in chosen:
        if (reference := _reference(record, chosen, baseline)) is not record:
            record["versus"] = reference["label"]
            record["difference"] = _differences(
                resamples[record["label"]], resamples[reference["label"]], metrics_of(metric)
            )
    return records


def best_arms(runs: Sequence[tuple[Arm, list[Record]]], metric: str) -> list[Arm]:
    """Among arms that differ only in tuned settings: the most finished seeds, then the best validation."""
    form = form_in(metric, "validation", (run for _, arm_runs in runs for run in arm_runs))

    def merit(entry: tuple[Arm, list[Record]]) -> tuple[int, float]:
        finished = [run for run in entry[1] if run["status"] == "finished"]
        return len(finished), mean_of(finished, "validation", form)["value"] or 0

    rivals: dict[tuple, list[tuple[Arm, list[Record]]]] = {}
    for arm, arm_runs in runs:
        rivals.setdefault((arm.name, *arm.swept.items()), []).append((arm, arm_runs))
    return [max(group, key=merit)[0] for group in rivals.values()]


def form_in(metric: str, part: str, runs: Iterable[Record]) -> str:
    """The one form of the metric by which these runs' validation or test figures are ranked."""
    return ranking_form(metric, filter(None, (run.get(part) for run in runs)))


def mean_of(runs: Sequence[Record], part: str, metric: str) -> Record:
    return over_seeds([(run.get(part) or {}).get(metric) for run in runs])


def _summarise_arm(arm: Arm, runs: list[Record], chosen: bool, names: Sequence[str]) -> Record:
    finished = [run for run in runs if run["status"] == "finished"]
    record: Record = {"label": arm.label, **vars(arm), "chosen": chosen, "versus": None, "difference": None}
    for status in ("finished", "diverged", "failed", "pending"):
        record[status] = sum(run["status"] == status for run in runs)
    for part in ("validation", *VIEWS):
        record[part] = {name: mean_of(finished, part, name) for name in names}
    if any(AT_THRESHOLD[0] in run["metrics"] for run in finished):
        record["metrics"] |= {name: mean_of(finished, "metrics", name) for name in AT_THRESHOLD}
    record["bytes"] = {way: _mean([run["bytes"][way] for run in finished]) for way in ("up", "down")}
    for cost in ("exchanges", "seconds"):
        record[cost] = _mean([run[cost] for run in finished])
    return record | {"runs": runs}


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def over_seeds(estimates: Sequence[Record | None]) -> Record:
    """The mean of one metric's estimates, with the spread between them.

    Seeds score the same test patients, so more seeds do not make the test set larger. The interval is
    therefore the mean of the seeds' intervals, and does not shrink with their number.
    """
    defined = [entry for entry in estimates if entry and entry["value"] is not None]
    values = [entry["value"] for entry in defined]
    intervals = [entry["ci95"] for entry in defined if entry.get("ci95")]
    result: Record = {
        "value": _mean(values),
        "ci95": np.mean(intervals, axis=0).tolist() if intervals else None,
        "seeds": len(values),
        "seed_sd": None,
        "seed_ci95": None,
    }
    if len(values) > 1:
        from scipy.special import stdtrit

        margin = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / len(values) ** 0.5
        result |= {"seed_sd": stdev(values), "seed_ci95": [fmean(values) - margin, fmean(values) + margin]}
    cautions = [entry["caution"] for entry in estimates if entry and "caution" in entry]
    return result | ({"caution": cautions[0]} if cautions else {})


def verdict(difference: Record) -> str:
    """Ahead or behind only if neither other patients nor other seeds would explain the difference."""
    intervals = [bounds for bounds in (difference["ci95"], difference["seed_ci95"]) if bounds]
    if not intervals:
        return MISSING
    if all(low > 0 for low, _ in intervals):
        return "ahead"
    return "behind" if all(high < 0 for _, high in intervals) else "unclear"


def _reference(record: Record, chosen: list[Record], baseline: str) -> Record:
    """The baseline at the same swept values. A single method is set against its own first row."""
    if all(other["name"] == baseline for other in chosen):
        return chosen[0]
    return next(
        other
        for other in chosen
        if other["name"] == baseline
        and all(record["swept"].get(key, value) == value for key, value in other["swept"].items())
    )


def _resamples_by_seed(root: Path, record: Record) -> dict[int, Resamples]:
    by_seed: dict[int, Resamples] = {}
    for outcome in record["runs"]:
        if outcome["status"] != "finished":
            continue
        run = RunFolder(root / outcome["folder"])
        by_seed[outcome["seed"]] = {view: {} for view in VIEWS}
        for view, counts in zip(VIEWS, (run.pooled_tally, run.cross_site_tally), strict=True):
            if counts is not None:
                rows = run.resampled(counts)
                by_seed[outcome["seed"]][view] = {
                    name: rows[name] for name in (*outcome[view], "images") if name in rows
                }
    return by_seed


def _differences(ours: dict[int, Resamples], theirs: dict[int, Resamples], names: Sequence[str]) -> Record:
    """Over the seeds that both arms finished."""
    pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
    return {
        view: {name: paired_difference([(a[view], b[view]) for a, b in pairs], name) for name in names}
        for view in VIEWS
    }


def paired_difference(seeds: Sequence[tuple[dict[str, np.ndarray], ...]], metric: str) -> Record:
    """Two arms' resampled metrics for each seed give the mean difference, resample by resample.

    The seeds' chance errors on a patient partly cancel in that mean. It holds only if every seed drew the
    same patients in each resample: otherwise the doubt about the test set would cancel too.
    """
    seeds = [pair for pair in seeds if all(metric in arm and not np.isnan(arm[metric][0]) for arm in pair)]
    length = min((len(arm[metric]) for pair in seeds for arm in pair), default=0)
    differences = [ours[metric][:length] - theirs[metric][:length] for ours, theirs in seeds]
    result = over_seeds([estimate(rows) for rows in differences])
    if result["ci95"] is None or len(seeds) == 1:
        return result
    drawn = np.array([[arm["images"][:length] for arm in pair] for pair in seeds])
    # An earlier release drew n of n patients, anew for each seed. Sizes that never vary tell nothing.
    if (drawn != drawn[0]).any() or not np.ptp(drawn, axis=-1).all():
        return result | {"caution": _RESAMPLED_APART}
    result["ci95"] = estimate(np.mean(differences, axis=0))["ci95"]
    return result | ({"caution": _WIDE_FOR_SENSITIVITY} if pooled_form(metric) == "sensitivity" else {})


# Did joining help? At each site, the paired difference between a federated model and the site's own.


OWN_METHOD = "local_only"
_MOST_SITES = 50
_FEWEST_PATIENTS = 5
_ANSWERS = {"ahead": "yes", "behind": "no, it did harm", "unclear": "unclear"}
_OTHER_CASES = "The two models were tested on different cases, so the difference is not paired."


def joining(root: Path, arms: Sequence[Record]) -> list[Record]:
    """A record for each site and each chosen arm, against the sites' own models at the same swept values."""
    chosen, records = [arm for arm in arms if arm["chosen"]], []
    for arm in (arm for arm in chosen if arm["method"] != OWN_METHOD):
        alone = (each for each in chosen if each["method"] == OWN_METHOD)
        if not (own := next((each for each in alone if each["swept"].items() <= arm["swept"].items()), None)):
            continue
        ours, theirs = (
            {
                run["seed"]: RunFolder(root / run["folder"])
                for run in each["runs"]
                if run["status"] == "finished"
            }
            for each in (arm, own)
        )
        pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
        sites = pairs[0][1].site_tallies if pairs else {}
        for site in sites if len(sites) <= _MOST_SITES else ():
            if metrics := site_difference(pairs, site):
                records.append(
                    {"site": site, "label": arm["label"], "versus": own["label"], "metrics": metrics}
                )
    return sorted(records, key=lambda record: natural_order(record["site"]))


def site_difference(pairs: Sequence[tuple[RunFolder, RunFolder]], site: str) -> Record:
    """By metric: both models' figures and their difference, as means over the pairs of runs."""
    pairs = [pair for pair in pairs if all(site in run.site_tallies for run in pair)]
    resamples = [tuple(run.resampled(run.site_tallies[site]) for run in pair) for pair in pairs]
    # A site draws the same resamples in every run, as long as its test patients are the same.
    is_paired = all(np.array_equal(ours["images"], theirs["images"]) for ours, theirs in resamples)
    counts = (count for ours, _ in pairs for count in ours.site_tallies[site]["patients"].tolist())
    found: dict[str, Any] = {}
    fewest = min(filter(None, counts), default=0)
    summary = pairs[0][0].summary if pairs else {}
    names = SEGMENTATION_METRICS if summary.get("task") == "segmentation" else METRICS
    for metric in names if pairs else ():
        ours, theirs = (
            over_seeds([run.summary["sites"][site]["metrics"][metric] for run in runs])
            for runs in zip(*pairs, strict=True)
        )
        caution = ours.get("caution") if is_paired else _OTHER_CASES
        difference = paired_difference(resamples, metric) | ({"caution": caution} if caution else {})
        # Resamples of so few patients show little of how others might differ.
        if not is_paired or fewest < _FEWEST_PATIENTS:
            difference |= {"ci95": None, "seed_ci95": None}
        found[metric] = {"model": ours, "own": theirs, "difference": difference}
        found[metric] |= {"min_cell": min_cell(summary["sites"][site]), "classes": len(summary["classes"])}
    return found


def joining_table(records: Sequence[Mapping[str, Any]], metric: str) -> Table:
    rows, marks = [], dict[str, int]()
    for record in records:
        found = record["metrics"][metric]
        ours, theirs, difference = (
            published_metrics({metric: found[key]}, min_cell(found), found.get("classes", 2))[metric]
            for key in ("model", "own", "difference")
        )
        caution = difference.get("caution")
        rows.append(
            [
                record["site"],
                record["label"],
                *(figures.stated(metric, each, units=False) for each in (ours, theirs)),
                figures.with_interval(metric, difference, signed=True),
                figures.interval(metric, difference["seed_ci95"], signed=True),
                _ANSWERS.get(verdict(difference), "cannot tell")
                + (f" [{marks.setdefault(caution, len(marks) + 1)}]" if caution else ""),
            ]
        )
    title = f"Did joining help? Each site's test {figures.METRIC_NAMES[metric]}{figures.unit(metric, ', %')}"
    header = ["Site", "Method", "Joined", "Alone", "Difference (95%, patients)", "95%, seeds", "Helped"]
    return Table(title, header, rows, [f"[{mark}] {text}" for text, mark in marks.items()])
