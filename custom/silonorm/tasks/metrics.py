"""Metrics, their 95% intervals and their cautions, from a tally."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from silonorm.tasks import within_site
from silonorm.tasks.counts import Tally, balanced_accuracy, images_by_class, mean_of_defined, ratio, roc
from silonorm.tasks.intervals import FEW_PATIENTS, estimate
from silonorm.tasks.settings import METRICS, WITHIN_SITE, EvaluationSettings

# docs/results/intervals.md shows the intervals on both sides of these limits.
_FEW_FALSE_POSITIVES = 10
_TOLERATED_TIES = 0.05
_NO_PAIRS = "No site holds two classes, so the pooled figure stands in, and may only show that sites differ."


def resampled_metrics(
    tally: Tally, classes: Sequence[str], settings: EvaluationSettings
) -> dict[str, np.ndarray]:
    """Each metric in each row of the tally, and the share of `ties`; NaN where it is undefined."""
    images, correct = images_by_class(tally, len(classes))
    positive = settings.positive_index(classes)
    areas, sensitivities, ties = np.full((3, len(classes), len(images)), np.nan)
    for index in [positive or 0] if len(classes) == 2 else np.flatnonzero(images[0]).tolist():
        curve = roc(tally, len(classes), index)
        areas[index], ties[index] = curve.area(), curve.tied_share()
        if positive in (None, index):
            sensitivities[index] = curve.heights(np.array([1 - settings.specificity]))[:, 0]
    pooled = {
        "accuracy": ratio(correct.sum(axis=1), images.sum(axis=1)),
        "balanced_accuracy": balanced_accuracy(images, correct),
        "auc": mean_of_defined(areas, axis=0),
        "sensitivity": mean_of_defined(sensitivities, axis=0),
        "ties": mean_of_defined(ties, axis=0),
    }
    within = (
        within_site.metrics(tally, positive, settings.specificity) if within_site.is_sum(tally) else pooled
    )
    return pooled | {
        form: within[name] for name, form in (WITHIN_SITE | {"ties": "within_site_ties"}).items()
    }


def summarise(tally: Tally, classes: Sequence[str], settings: EvaluationSettings) -> dict[str, dict]:
    """For each metric its `value` and `ci95`, with a `caution` and `counts` where it cannot be trusted."""
    rows, positive = resampled_metrics(tally, classes, settings), settings.positive_index(classes)
    patients, *by_class = tally["patients"].tolist()
    counts = dict(zip(classes, by_class, strict=True))

    def entry(metric: str, form: str, supporting: Sequence[float], cautions: list[str]) -> dict[str, Any]:
        groups = {name: count for name, count in zip(classes, supporting, strict=True) if count}
        if np.isnan(rows[form][0]):
            found, cautions = estimate(rows[form]), [_why_undefined(counts, groups, settings.level)]
        else:
            groups = {"": patients} if metric == "accuracy" else groups
            finds_one = metric == "sensitivity" and positive is not None
            found = estimate(rows[form], [supporting[positive or 0]] if finds_one else [*groups.values()])
            cautions = [*_too_few(groups), *cautions]
            tied = rows["ties" if form == metric else "within_site_ties"][0]
            if metric in ("auc", "sensitivity") and tied > _TOLERATED_TIES:
                cautions.append(f"The scores barely differ: {tied:.0%} of pairs count as ties.")
        return found | ({"caution": " ".join(cautions), "counts": counts} if cautions else {})

    summed = within_site.is_sum(tally)
    effective = within_site.support(tally)[0].tolist() if summed else by_class
    summary = {
        name: entry(name, name, by_class, [_NO_PAIRS] if name in WITHIN_SITE and not any(effective) else [])
        for name in METRICS
    }
    for name, form in WITHIN_SITE.items():
        cautions = [*_small_sites(name, tally, positive, settings.specificity)] if summed else []
        summary[form] = entry(name, form, effective, cautions)
    summary["accuracy"] |= {
        "images": int(tally["confusion"][0].sum()),
        "patients": patients,
        "counts": counts,
    }
    for form in ("sensitivity", WITHIN_SITE["sensitivity"]):
        summary[form] |= {
            "specificity": settings.specificity,
            "positive_class": None if positive is None else classes[positive],
        }
    return summary


def _why_undefined(counts: dict[str, int], groups: dict[str, float], level: str) -> str:
    present = [name for name, count in counts.items() if count]
    if not present:
        return f"Undefined: there are no {level}s."
    if len(present) == 1:
        return f"Undefined: every {level} is of class {present[0]}."
    return "Undefined: no site holds both the positive class and another." if groups else _NO_PAIRS


def _too_few(groups: dict[str, float]) -> Iterator[str]:
    rarest = min(groups, key=groups.__getitem__)
    if (count := round(groups[rarest])) < FEW_PATIENTS:
        yield f"Rests on only {count} patient{'s' * (count != 1)}{rarest and f' of class {rarest}'}."


def _small_sites(metric: str, tally: Tally, positive: int | None, specificity: float) -> Iterator[str]:
    _, own, rest = within_site.support(tally)
    if metric != "sensitivity":
        if any(own) and (own + rest)[own > 0].mean() < FEW_PATIENTS:
            yield "The sites hold few patients each, so the interval is too wide."
    elif any(own):
        negatives = rest[own > 0].mean() if positive is None else rest[positive]
        if round((1 - specificity) * negatives, 6) < _FEW_FALSE_POSITIVES:
            yield "Each site sets its own threshold on few patients, which flatters the sensitivity."
