"""Metrics, their 95% intervals and their cautions, from a tally."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from silonorm.tasks.settings import METRICS, WITHIN_SITE, EvaluationSettings
from silonorm.tasks.tally import (
    Histogram,
    Tally,
    balanced_accuracy,
    histogram,
    images_by_class,
    is_sum,
    log_odds_at,
    mean_of_defined,
    probability_at,
    ratio,
    roc,
    score_bins,
    within_metrics,
    within_support,
)

# 95% intervals from a figure's rows: its value in the data, then in each resample (NaN if undefined).


# docs/results/intervals.md shows the intervals on both sides of this limit.
FEW_PATIENTS = 20

Metrics = dict[str, dict[str, Any]]


def estimate(rows: np.ndarray, patients: Sequence[float] | None = None) -> dict[str, Any]:
    """`value` and `ci95`. For a share, give the `patients` of each group that it is a mean over."""
    if np.isnan(rows[0]):
        return {"value": None, "ci95": None}
    value, resamples = float(rows[0]), rows[1:][~np.isnan(rows[1:])]
    if len(resamples) < 2:
        return {"value": value, "ci95": None}
    # The (R + 1)·p-th smallest value, which does not narrow the interval when R is small.
    low, high = np.quantile(resamples, [0.025, 0.975], method="weibull")
    if patients is not None:
        groups = np.array(patients, dtype=float)
        if 0 < value < 1:
            low, high = _wilson(value, resamples.var(ddof=1), _t_quantile(groups))
        # No resample shows a kind of patient that the sample missed. With chance 5%, n patients miss a kind
        # that makes up 1 − 0.05^(1/n) of their group: the rule of three.
        unseen = (1 - 0.05 ** (1 / groups.min())) / len(groups)
        low, high = min(low, value * (1 - unseen)), max(high, value + (1 - value) * unseen)
    return {"value": value, "ci95": [float(low), float(high)]}


def cautioned(rows: np.ndarray, patients: int, who: str = "", is_share: bool = True) -> dict[str, Any]:
    """An estimate that rests on so many patients, whom `who` describes."""
    found, who = estimate(rows, [patients] if is_share else None), f" {who}".rstrip()
    if found["value"] is None:
        reason = f"all cases are{who}" if patients else f"there are no cases{who}"
        return found | {"caution": f"Undefined: {reason}."}
    if patients < FEW_PATIENTS:
        return found | {"caution": f"Rests on only {patients} patient{'s' * (patients != 1)}{who}."}
    return found


def _wilson(share: float, variance: float, quantile: float) -> tuple[float, float]:
    """Wilson's interval, for the number of trials that gives a share this variance.

    A share that is high by luck also varies little in resamples, so percentiles lie too close to it.
    """
    pull = quantile**2 * variance / (share * (1 - share))
    margin = np.sqrt(quantile**2 * variance + pull**2 / 4)
    return (share + pull / 2 - margin) / (1 + pull), (share + pull / 2 + margin) / (1 + pull)


def _t_quantile(groups: np.ndarray) -> float:
    """With Satterthwaite's degrees of freedom, as if patients varied alike in each group."""
    from scipy.special import stdtrit

    freedom = (1 / groups).sum() ** 2 / (1 / groups**2 / np.maximum(groups - 1, 1)).sum()
    return float(stdtrit(freedom, 0.975))


# Metrics, their 95% intervals and their cautions, from a tally.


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
    within = within_metrics(tally, positive, settings.specificity) if is_sum(tally) else pooled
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

    summed = is_sum(tally)
    effective = within_support(tally)[0].tolist() if summed else by_class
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
    _, own, rest = within_support(tally)
    if metric != "sensitivity":
        if any(own) and (own + rest)[own > 0].mean() < FEW_PATIENTS:
            yield "The sites hold few patients each, so the interval is too wide."
    elif any(own):
        negatives = rest[own > 0].mean() if positive is None else rest[positive]
        if round((1 - specificity) * negatives, 6) < _FEW_FALSE_POSITIVES:
            yield "Each site sets its own threshold on few patients, which flatters the sensitivity."


# Whether scores can be read as risks, and the average precision.
#
# All come from the histograms, with each case at the middle of its bin, so they ask nothing more of a site.


GROUPS = 10
_NEWTON_STEPS = 30


def precision_and_brier_rows(tally: Tally, classes: int, positive: int | None) -> dict[str, np.ndarray]:
    """AP = Σ ΔR·P over the thresholds. Brier = mean (p − y)², summed over classes if none is positive."""
    precisions, squares = [], []
    for index in range(classes) if positive is None else [positive]:
        bins, negatives, positives = histogram(tally, classes, index)
        risks, cases = probability_at(bins + 0.5, classes), negatives + positives
        squares.append(ratio(negatives @ risks**2 + positives @ (1 - risks) ** 2, cases.sum(axis=1)))
        # The order within a bin is unknown, so its positives stand at its middle.
        found, called = (each.cumsum(axis=1) - (each - 1) / 2 for each in (positives, cases))
        holds_both = positives.sum(axis=1) * negatives.any(axis=1)
        precisions.append(ratio((positives * found / called).sum(axis=1), holds_both))
    return {
        "average_precision": mean_of_defined(np.array(precisions), axis=0),
        "brier": np.sum(squares, axis=0),
    }


def precision_and_brier(
    tally: Tally, classes: Sequence[str], positive: int | None
) -> dict[str, dict[str, Any]]:
    rows, (patients, *by_class) = (
        precision_and_brier_rows(tally, len(classes), positive),
        tally["patients"].tolist(),
    )
    rarest = (
        min(range(len(classes)), key=lambda index: by_class[index] or np.inf)
        if positive is None
        else positive
    )
    return {
        "average_precision": cautioned(
            rows["average_precision"], by_class[rarest], f"of class {classes[rarest]}"
        ),
        "brier": cautioned(rows["brier"], patients, is_share=positive is not None),
    }


def calibration(tally: Tally, classes: Sequence[str], positive: int | None) -> dict[str, Any]:
    """Without a positive class, the curve is of every class's probability together."""
    count, (patients, *by_class) = len(classes), tally["patients"].tolist()
    if positive is None:
        parts = zip(*(histogram(tally, count, index) for index in range(count)), strict=True)
        scores = Histogram(*(np.concatenate(part, axis=-1) for part in parts))
        # Most of these probabilities are near 0, so quantiles would show nothing else.
        tenths = probability_at(np.arange(score_bins(count)) + 0.5, count)
        return {"curve": _curve(scores, tenths, count, patients)}
    bins, negatives, positives = scores = histogram(tally, count, positive)
    expected = (negatives + positives) @ probability_at(bins + 0.5, count)
    slopes = _slopes(log_odds_at(bins + 0.5, count), negatives, positives)
    ill = by_class[positive], f"of class {classes[positive]}"
    slope = cautioned(slopes, *ill, is_share=False)
    if np.isnan(slopes).mean() > 0.025:
        slope |= {"ci95": None, "caution": "The classes' scores overlap too little to fit a slope."}
    return {
        "observed_over_expected": cautioned(ratio(positives.sum(axis=1), expected), *ill, is_share=False),
        "slope": slope,
        "curve": _curve(scores, _quantiles(scores, count), count, patients),
    }


def _quantiles(scores: Histogram, classes: int) -> np.ndarray:
    """For each bin of the scale, the share of cases below its middle."""
    cases = np.bincount(scores.bins, scores.negatives[0] + scores.positives[0], score_bins(classes))
    return (cases.cumsum() - cases / 2) / max(cases.sum(), 1)


def _curve(scores: Histogram, places: np.ndarray, classes: int, patients: int) -> list[dict[str, Any]]:
    """A point for each tenth of `places`, which run from 0 to 1 over the bins."""
    risks = probability_at(np.arange(score_bins(classes)) + 0.5, classes)
    groups, points = np.minimum(places * GROUPS, GROUPS - 1).astype(int), []
    for group in np.unique(groups[scores.bins]).tolist():
        inside, span = groups[scores.bins] == group, np.flatnonzero(groups == group)
        cases = (scores.negatives + scores.positives)[:, inside]
        observed, size = (
            ratio(scores.positives[:, inside].sum(axis=1), cases.sum(axis=1)),
            int(cases[0].sum()),
        )
        points.append(
            {
                "range": probability_at([span[0], span[-1] + 1], classes).tolist(),
                "cases": size,
                "predicted": float(cases[0] @ risks[scores.bins[inside]] / size),
                "observed": estimate(observed, [min(size, patients)]),
            }
        )
    return points


def _slopes(log_odds: np.ndarray, negatives: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """b in logit P(y = 1) = a + b·logit p (Cox 1958), by Newton's method. NaN where the classes lie apart."""
    from scipy.special import expit

    def highest(counts: np.ndarray, sign: int) -> np.ndarray:
        return np.where(counts > 0, sign * log_odds, -np.inf).max(axis=1, initial=-np.inf)

    overlap = (highest(negatives, 1) > -highest(positives, -1)) & (
        highest(positives, 1) > -highest(negatives, -1)
    )
    cases, positives = (negatives + positives)[overlap], positives[overlap]
    terms = np.stack([np.ones_like(log_odds), log_odds])
    fit, step = np.zeros((2, len(cases), 2))
    for _ in range(_NEWTON_STEPS):
        risks = expit(fit @ terms)
        curvature = np.einsum("rk,ik,jk->rij", cases * risks * (1 - risks), terms, terms, optimize=True)
        step = np.einsum("rij,rj->ri", np.linalg.pinv(curvature), (positives - cases * risks) @ terms.T)
        fit += step
        if (abs(step) < 1e-6).all():
            break
    slopes = np.full(len(overlap), np.nan)
    slopes[overlap] = np.where(abs(step[:, 1]) < 1e-4, fit[:, 1], np.nan)
    return slopes
