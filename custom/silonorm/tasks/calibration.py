"""Whether scores can be read as risks, and the average precision.

All come from the histograms, with each case at the middle of its bin, so they ask nothing more of a site.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from silonorm.tasks.bins import log_odds_at, probability_at, score_bins
from silonorm.tasks.counts import Histogram, Tally, histogram, mean_of_defined, ratio
from silonorm.tasks.intervals import cautioned, estimate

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
