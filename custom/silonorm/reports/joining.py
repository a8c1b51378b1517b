"""Did joining help? At each site, the paired difference between a federated model and the site's own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from silonorm.artifacts.run import RunFolder
from silonorm.core.text import natural_order
from silonorm.reports import figures
from silonorm.reports.comparison import Record, over_seeds, paired_difference, verdict
from silonorm.reports.published import min_cell, published_metrics
from silonorm.reports.table import Table
from silonorm.tasks.settings import METRICS, SEGMENTATION_METRICS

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
