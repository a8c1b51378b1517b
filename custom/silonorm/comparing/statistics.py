"""A comparison's figures, from its runs' folders: means, paired differences, and the tuning's choices."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from silonorm.core.files import natural_order
from silonorm.privacy.policy import MIN_CELL
from silonorm.reports.figures import AT_THRESHOLD
from silonorm.results.comparison import VIEWS, Arm, Outcome, Row, form_in, mean_of, over_seeds
from silonorm.results.schema import SUMMARY_FILE, Estimate, Gain, Metrics, RunFolder, Scored, SiteDifference
from silonorm.tasks.metrics import estimate, pooled_form

# By metric, its value in the data and in each resample. `images` has the size of each.
Resamples = dict[str, np.ndarray]
Tried = tuple[Arm, list[Outcome]]

_MOST_SITES = 50
_FEWEST_PATIENTS = 5
_OTHER_CASES = "The two models were tested on different cases, so the difference is not paired."
_RESAMPLED_APART = "The seeds' test patients were resampled apart, so the difference's interval is too wide."
_WIDE_FOR_SENSITIVITY = "The interval of a difference in sensitivity is up to about a fifth too wide."


def outcome_of(root: Path, folder: str, seed: int, error: str | None = None) -> Outcome:
    """`error` is why the run stopped, if that was before it could write a summary."""
    run = RunFolder(root / folder)
    if not (run.path / SUMMARY_FILE).exists() or run.results.error == "Interrupted.":
        return Outcome(seed=seed, folder=folder, status="failed" if error else "pending", error=error)
    results, members = run.results, run.results.members
    return Outcome(
        seed=seed,
        folder=folder,
        status="diverged" if results.diverged else results.status,
        error=results.error or error,
        untrained=[name for name, site in members.items() if site.untrained],
        counts_hidden=any(site.counts_hidden for site in members.values()),
        min_cell=max((site.min_cell for site in members.values()), default=MIN_CELL),
        classes=len(results.classes),
        **results.model_dump(include={"rounds_completed", "selected_round", "setup", *Scored.model_fields}),
    )


def merits(rivals: Sequence[list[Outcome]], metric: str) -> list[tuple[int, float]]:
    """What ranks tuned values: the most finished seeds, and then the best validation."""
    form = form_in(metric, "validation", (run for runs in rivals for run in runs))
    finished = ([run for run in runs if run.status == "finished"] for runs in rivals)
    return [(len(runs), mean_of(runs, "validation", form)["value"] or 0) for runs in finished]


def best_arms(tried: Sequence[Tried], metric: str) -> list[Arm]:
    """The best of each group of arms that differ only in tuned settings."""
    groups = defaultdict(list)
    for (arm, _), merit in zip(tried, merits([runs for _, runs in tried], metric), strict=True):
        groups[arm.name, *arm.swept.items()].append((merit, arm))
    return [max(group, key=lambda entry: entry[0])[1] for group in groups.values()]


def compare_arms(
    root: Path, tried: Sequence[Tried], names: Sequence[str], metric: str, baseline: str
) -> list[Row]:
    """A row for each arm, with the metrics in `names`. `metric` chooses among tuned values."""
    best = best_arms(tried, metric)
    rows = [_row(arm, runs, arm in best, names) for arm, runs in tried]
    chosen = [row for row in rows if row.chosen]
    resamples = {row.label: _resamples(root, row) for row in chosen}
    for row in chosen:
        if (reference := _reference(row, chosen, baseline)) is not row:
            ours, theirs = resamples[row.label], resamples[reference.label]
            row.versus = reference.label
            row.difference = {view: _differences(ours[view], theirs[view], names) for view in VIEWS}
    return rows


def _row(arm: Arm, runs: list[Outcome], chosen: bool, names: Sequence[str]) -> Row:
    finished = [run for run in runs if run.status == "finished"]

    def means(part: str, metrics: Sequence[str]) -> Metrics:
        return {name: mean_of(finished, part, name) for name in metrics}

    def mean(values: list) -> float | None:
        return fmean(values) if values else None

    has_threshold = any(AT_THRESHOLD[0] in run.metrics for run in finished)
    return Row(
        **arm.model_dump(),
        chosen=chosen,
        versus=None,
        difference=None,
        validation=means("validation", names),
        metrics=means("metrics", [*names, *AT_THRESHOLD] if has_threshold else names),
        cross_site=means("cross_site", names),
        bytes={way: mean([run.bytes[way] for run in finished]) for way in ("up", "down")},
        exchanges=mean([run.exchanges for run in finished]),
        seconds=mean([run.seconds for run in finished]),
        runs=runs,
    )


def _reference(row: Row, chosen: list[Row], baseline: str) -> Row:
    """The baseline at the same swept values. A single method is set against its own first row."""
    if len(rows := [other for other in chosen if other.name == baseline]) == len(chosen):
        return chosen[0]
    return next(
        other
        for other in rows
        if all(row.swept.get(key, value) == value for key, value in other.swept.items())
    )


def _resamples(root: Path, row: Row) -> dict[str, dict[int, Resamples]]:
    """By view and seed."""
    found: dict[str, dict[int, Resamples]] = {view: {} for view in VIEWS}
    for outcome in row.finished:
        run = RunFolder(root / outcome.folder)
        for view, counts in zip(VIEWS, (run.pooled_counts, run.cross_site_counts), strict=True):
            if counts is not None:
                stored = {*outcome.part(view), "images"}
                resampled = run.resampled(counts).items()
                found[view][outcome.seed] = {name: values for name, values in resampled if name in stored}
    return found


def _differences(ours: dict[int, Resamples], theirs: dict[int, Resamples], names: Sequence[str]) -> Metrics:
    """Over the seeds that both arms finished."""
    pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
    return {name: paired_difference(pairs, name) for name in names}


def paired_difference(seeds: Sequence[Sequence[Resamples]], metric: str) -> Estimate:
    """Two arms' resampled metrics for each seed give the mean difference, resample by resample.

    The seeds' chance errors on a patient partly cancel in that mean. It holds only if every seed drew the
    same patients in each resample: otherwise the uncertainty of the test set would cancel too.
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


def site_differences(root: Path, rows: Sequence[Row]) -> list[SiteDifference]:
    """Did joining help? Each chosen arm against each site's own model, at the same swept values."""
    chosen, found = [row for row in rows if row.chosen], []
    alone = [row for row in chosen if row.role == "alone"]
    for row in chosen:
        own = next((each for each in alone if each.swept.items() <= row.swept.items()), None)
        if row.role == "alone" or not own:
            continue
        ours, theirs = ({run.seed: RunFolder(root / run.folder) for run in of.finished} for of in (row, own))
        pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]
        if pairs and len(sites := pairs[0][1].site_counts) <= _MOST_SITES:
            found += [site_difference(site, row.label, own.label, pairs) for site in sites]
    return sorted((each for each in found if each.metrics), key=lambda each: natural_order(each.site))


def site_difference(
    site: str, label: str, versus: str, pairs: Sequence[tuple[RunFolder, RunFolder]]
) -> SiteDifference:
    """Both models' figures at one site, and their difference, as means over the pairs of runs."""
    found = SiteDifference(site=site, label=label, versus=versus, metrics={})
    if not (pairs := [pair for pair in pairs if all(site in run.site_counts for run in pair)]):
        return found
    resamples = [[run.resampled(run.site_counts[site]) for run in pair] for pair in pairs]
    # A site draws the same resamples in every run, as long as its test patients are the same.
    is_paired = all(np.array_equal(ours["images"], theirs["images"]) for ours, theirs in resamples)
    patients = (count for ours, _ in pairs for count in ours.site_counts[site]["patients"].tolist())
    # Resamples of so few patients show little of how others might differ.
    has_interval = is_paired and min(filter(None, patients), default=0) >= _FEWEST_PATIENTS
    first = pairs[0][0].results
    for metric in first.loaded_task.metric_names:
        model, own = (
            over_seeds([run.results.sites[site].metrics[metric] for run in runs])
            for runs in zip(*pairs, strict=True)
        )
        difference = paired_difference(resamples, metric)
        if caution := model.get("caution") if is_paired else _OTHER_CASES:
            difference["caution"] = caution
        if not has_interval:
            difference |= {"ci95": None, "seed_ci95": None}
        limits = {"min_cell": first.sites[site].min_cell, "classes": len(first.classes)}
        found.metrics[metric] = Gain(model=model, own=own, difference=difference, **limits)
    return found
