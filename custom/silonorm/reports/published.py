"""Results as a page, a card or the console may show them. The JSON files keep the exact ones.

Counts follow `silonorm.privacy.small_cells`, so a run's page hides what the cohort's table hides. A share would
give its denominator away, so it is withheld where that is a small cell, and rounded where it is hidden.
"""

import math
import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

from silonorm.data.case import MIXED, OTHER, UNKNOWN
from silonorm.data.splits import SPLITS
from silonorm.privacy.policy import MIN_CELL
from silonorm.privacy.small_cells import Cell, guessed, is_blank, shown, suppress, total
from silonorm.reports import figures
from silonorm.results.schema import RunFolder
from silonorm.tasks.settings import pooled_form

Record = Mapping[str, Any]

_RESTS_ON = re.compile(r"Rests on only (\d+) patient.*?\.(?= |$)")
_SHARES = ("accuracy", "balanced_accuracy", "sensitivity", "false_alarms")
# With the number of cases, these would tell how many are of each class.
_OF_BOTH_CLASSES = ("threshold_ppv", "threshold_recall_rate", "accuracy", "brier")
_WITHHELD = "Withheld, since it would give away a count of few patients. summary.json has it."
_ROUNDED = "Rounded, so as not to give away a count of few patients."
# A rounded figure is a multiple of one in so many.
_STEPS = 20


class Shown(IntEnum):
    """How much may be shown of the figures of one group of patients."""

    NOTHING = 0
    ROUNDED = 1
    EXACT = 2


def published_run(path: Path) -> RunFolder:
    run = RunFolder(path)
    run.summary = published(run.summary)
    return run


def min_cell(*sites: Record) -> int:
    return max((site.get("min_cell") or MIN_CELL for site in sites), default=MIN_CELL)


def published(summary: Record) -> dict[str, Any]:
    """A count that is not shown becomes text, such as `<5`, `*` or `≥40`."""
    sites = {name: _with_counts(site, summary) for name, site in summary.get("sites", {}).items()}
    result = {**summary, "sites": sites}
    for external in (False, True):
        members = [site for site in sites.values() if site.get("external", False) == external]
        # Otherwise the sum less the other sites would give a hidden count away.
        with_counts = all(site["shown"] == Shown.EXACT for site in members) and (
            figures.is_classification(summary) or min_cell(*members) == 1
        )
        for site in members:
            site |= _figures(site, summary, min_cell(site), site["shown"], with_counts)
            if isinstance(patients := site["tested"], str):
                site["metrics"] = _sized(site["metrics"], "*", patients)
        if not external and summary.get("metrics"):
            result |= _together(summary, members, summary, with_counts)
        elif external and summary.get("external"):
            result["external"] = _together(summary["external"], members, summary, with_counts)
    return result


def _with_counts(site: Record, summary: Record) -> dict[str, Any]:
    limit, images = min_cell(site), {split: figures.images_in(site, split) for split in SPLITS}
    patients = {split: site.get("patients", images).get(split, 0) for split in SPLITS}
    splits = {split: shown(cell, limit) for split, cell in suppress(patients, patients, limit).items()}
    sizes = {split: images[split] if isinstance(cell, int) else "*" for split, cell in splits.items()}
    found = {**site, "sizes": sizes, "tested": splits["test"], "small_classes": False}
    found |= {"patients": splits} if "patients" in site else {}
    found["shown"] = Shown.EXACT if isinstance(splits["test"], int) else Shown.NOTHING
    if not (figures.is_classification(summary) and site.get("class_counts")):
        return found

    def patients_behind(counts: Sequence[int]) -> dict[str, int]:
        """A site tells its images by class, and its patients only in all."""
        everyone, whole = sum(patients.values()), max(sum(images.values()), 1)
        estimates = (max(count * everyone // whole, min(count, 1)) for count in counts)
        return dict(zip(summary["classes"], estimates, strict=False))

    # Over all splits, as in the cohort's table. One split's classes could be subtracted from those.
    counts = [sum(each) for each in zip(*site["class_counts"].values(), strict=True)]
    classes = suppress(dict(zip(summary["classes"], counts, strict=True)), patients_behind(counts), limit)
    tested = _by_class(site.get("metrics") or {}) or patients_behind(site["class_counts"].get("test", ()))
    return found | {
        "class_cells": classes,
        "class_counts": {"all": guessed(classes, sum(counts), limit)},
        "shown": min(found["shown"], _allowed(classes), _allowed(suppress(tested, tested, limit))),
        "small_classes": any(0 < count < limit for count in tested.values()),
    }


def _together(found: Record, sites: Sequence[Record], summary: Record, with_counts: bool) -> dict[str, Any]:
    """The figures of several sites, and their subgroups."""
    # That four sites hold fewer than five such patients would show each to hold one.
    limit = min_cell(*sites) + max(sum(site["small_classes"] for site in sites) - 1, 0)
    allowed = sites[0]["shown"] if len(sites) == 1 else _allowed_of(found["metrics"], limit)
    result: dict[str, Any] = _figures(found, summary, limit, allowed, with_counts) | {"shown": allowed}
    is_sized = all(isinstance(site["tested"], int) for site in sites)
    if not is_sized:
        own = [figures.tested(site["metrics"]) if site.get("metrics") else {} for site in sites]
        sums = (total(each.get(key) for each in own) for key in ("images", "patients"))
        result["metrics"] = _sized(result["metrics"], *sums)
    # Such a site's subgroups are rows of the cohort's table, which names rare values and does not pool them.
    tests_all = any(site["sizes"]["train"] == 0 for site in sites) and min_cell(*sites) > 1
    result["subgroups"] = {
        name: _subgroups(
            values,
            summary,
            min_cell(*sites),
            is_sized and not (tests_all and {OTHER, MIXED, UNKNOWN} & {*values}),
        )
        for name, values in (found.get("subgroups") or {}).items()
    }
    return result


def _subgroups(values: Record, summary: Record, limit: int, is_sized: bool) -> dict[str, Any]:
    images, patients = (
        {value: figures.tested(metrics)[key] for value, metrics in values.items()}
        for key in ("images", "patients")
    )
    cells, found = suppress(images, patients, limit), {}
    for value, cell in cells.items():
        allowed = (
            Shown.NOTHING if cell == "few" else Shown.EXACT if isinstance(cell, int) else _allowed(cells)
        )
        allowed = min(allowed, _allowed_of(values[value], limit))
        found[value] = published_metrics(values[value], limit, len(summary["classes"]), allowed)
        if not (is_sized and isinstance(cell, int)):
            found[value] = _sized(found[value], "*", shown(cell, limit) if cell == "few" else "*")
    return found


def _by_class(metrics: Record) -> dict[str, int]:
    """Patients. Earlier releases stored them only beside a caution, so only where some class had few."""
    return next((entry["counts"] for entry in metrics.values() if entry and "counts" in entry), {})


def _allowed(cells: Mapping[str, Cell]) -> Shown:
    if is_blank(cells):
        return Shown.NOTHING
    return Shown.ROUNDED if "hidden" in cells.values() else Shown.EXACT


def _allowed_of(metrics: Record, limit: int) -> Shown:
    patients = _by_class(metrics) or {"all": figures.tested(metrics).get("patients", 0)}
    return _allowed(suppress(patients, patients, limit))


def _sized(metrics: Record, images: int | str, patients: int | str) -> dict[str, Any]:
    sizes = {"images": images, "patients": patients}
    return {name: entry | sizes if "images" in entry else entry for name, entry in metrics.items()}


def _figures(found: Record, summary: Record, limit: int, allowed: Shown, with_counts: bool) -> dict[str, Any]:
    def protect(metrics: Record) -> dict[str, Any]:
        return published_metrics(metrics, limit, len(summary["classes"]), allowed, with_counts)

    result = {
        key: protect(found[key]) for key in ("metrics", "cross_site", "at_shared_threshold") if found.get(key)
    }
    if ratio := found.get("observed_over_expected"):
        result |= protect({"observed_over_expected": ratio})
    if calibration := found.get("calibration"):
        curve = [point for point in calibration["curve"] if point["cases"] >= limit]
        entries = {name: entry for name, entry in calibration.items() if name != "curve"}
        result["calibration"] = protect(entries) | {"curve": curve}
    return result


def published_metrics(
    metrics: Record, limit: int, classes: int = 2, allowed: Shown = Shown.EXACT, with_counts: bool = False
) -> dict[str, Any]:
    """Each entry, marked if it is `withheld` or `rounded`. Only `with_counts` do its counts of cases stay."""
    return {
        name: _entry(name, entry, limit, classes, allowed, with_counts) for name, entry in metrics.items()
    }


def _entry(name: str, exact: Record, limit: int, classes: int, allowed: Shown, with_counts: bool) -> Record:
    entry = {key: value for key, value in exact.items() if key not in ("counts", "cases")}
    if "by_class" in entry:
        by_class = entry["by_class"].items()
        entry["by_class"] = {of: _entry(name, each, limit, 2, allowed, with_counts) for of, each in by_class}
    rests_on, (part, whole) = _RESTS_ON.search(entry.get("caution", "")), exact.get("cases", (0, 0))
    is_fraction = "cases" in exact or name == "accuracy"
    # A mean over several classes does not tell the size of the rarest.
    is_small = 0 < whole < limit or bool(
        rests_on and int(rests_on[1]) < limit and (is_fraction or classes <= 2)
    )
    tells_mix = allowed == Shown.ROUNDED and name in _OF_BOTH_CLASSES and ("cases" in exact or classes == 2)
    if allowed == Shown.NOTHING or tells_mix or (is_small and (is_fraction or pooled_form(name) in _SHARES)):
        blank = {key: None for key in ("value", "ci95", "seed_sd", "seed_ci95") if key in entry}
        return entry | blank | {"withheld": True, "caution": _WITHHELD}
    if entry["value"] is not None and (is_small or (allowed == Shown.ROUNDED and "cases" in exact)):
        bounds = None if is_small else entry["ci95"]
        return entry | {
            "value": round(_STEPS * entry["value"]) / _STEPS,
            "ci95": bounds
            and [math.floor(_STEPS * bounds[0]) / _STEPS, math.ceil(_STEPS * bounds[1]) / _STEPS],
            "rounded": True,
            "caution": f"Rests on few patients. {_ROUNDED}" if is_small else _ROUNDED,
        }
    if rests_on and (not with_counts or int(rests_on[1]) < limit):
        entry["caution"] = _RESTS_ON.sub("Rests on few patients.", entry["caution"])
    if with_counts and "cases" in exact:
        entry["cases"] = [None if 0 < part < limit or 0 < whole - part < limit else part, whole]
    return entry


def published_comparison(comparison: Record) -> dict[str, Any]:
    """With each arm's and each run's test figures as they may be shown, and no count at all."""

    def protect(record: Record, runs: Sequence[Record]) -> dict[str, Any]:
        limit, classes = min_cell(*runs), max((run.get("classes") or 2 for run in runs), default=2)
        views = (view for view in ("metrics", "cross_site") if record.get(view))
        return {**record, **{view: published_metrics(record[view], limit, classes) for view in views}}

    arms = [
        protect(arm, arm["runs"]) | {"runs": [protect(run, [run]) for run in arm["runs"]]}
        for arm in comparison["arms"]
    ]
    return {**comparison, "arms": arms}
