"""Figures that compare images of one site only, so that recognising the site earns nothing.

Site i has wᵢ = n⁺ᵢ·n⁻ᵢ pairs of an image of a class and one of another. A within-site figure is
Σ wᵢ·mᵢ / Σ wᵢ, over the sites' own figures mᵢ. For the AUC, wᵢ·mᵢ counts the rightly ordered pairs.
Both sums are held as whole numbers, which add up across sites:

    within           (1 + R) × C × ...  256·w times: 1, AUC, ties, balanced accuracy, the ROC curve's heights
    within_patients  C × 3              p⁺·p⁻ times: 1, p⁺, p⁻, in patients of the class and of the rest
"""

import numpy as np

from silonorm.tasks.counts import Tally, balanced_accuracy, images_by_class, mean_of_defined, ratio, roc

# Counts are added without knowing the study's specificity, so they hold a whole curve.
FALSE_POSITIVE_RATES = np.array(sorted([*range(21), 0.1, 0.5, 2.5, 25, *range(30, 101, 10)])) / 100
_FIRST_HEIGHT = 4
_FIGURES = _FIRST_HEIGHT + len(FALSE_POSITIVE_RATES)
_PARTS_OF_A_PAIR = 256
KEYS = ("within", "within_patients")


def is_sum(tally: Tally) -> bool:
    """One site's tally leaves these counts out, since they follow from its tables."""
    return "within" in tally


def within_counts(tally: Tally) -> dict[str, np.ndarray]:
    if is_sum(tally):
        return {name: tally[name].long().numpy() for name in KEYS}
    own = tally["patients"][1:].long().numpy()
    rest = own.sum() - own
    balanced = balanced_accuracy(*images_by_class(tally, len(own)))
    within = np.zeros((len(balanced), len(own), _FIGURES), dtype=np.int64)
    for index in np.flatnonzero(own * rest).tolist():
        curve = roc(tally, len(own), index)
        heights = curve.heights(FALSE_POSITIVE_RATES)
        ones = np.ones_like(balanced)
        figures = np.c_[ones, curve.area(), ones * curve.tied_share(), balanced, heights]
        within[:, index] = np.rint(_PARTS_OF_A_PAIR * curve.pairs()[:, None] * np.nan_to_num(figures))
    return {"within": within, "within_patients": (own * rest)[:, None] * np.c_[np.ones_like(own), own, rest]}


def shapes(classes: int, replicates: int) -> tuple[tuple[int, ...], ...]:
    return (1 + replicates, classes, _FIGURES), (classes, 3)


def problem(tally: Tally, classes: int, replicates: int) -> str | None:
    within, patients = within_counts(tally).values()
    if (within.shape, patients.shape) != shapes(classes, replicates):
        return (
            f"its within-site counts do not have the shape for {classes} classes and {replicates} resamples"
        )
    if (within > within[..., :1]).any() or ((patients > 0) != (within[0, :, :1] > 0)).any():
        return "its within-site counts disagree with its pairs"
    return None


def curves(tally: Tally, positive: int | None) -> np.ndarray:
    """Each row's sensitivity at FALSE_POSITIVE_RATES, for one class or with None the mean over classes."""
    within = within_counts(tally)["within"][:, slice(None) if positive is None else [positive]]
    return mean_of_defined(ratio(within[..., _FIRST_HEIGHT:], within[..., :1]), axis=1)


def metrics(tally: Tally, positive: int | None, specificity: float) -> dict[str, np.ndarray]:
    pairs, ordered, tied, balanced = within_counts(tally)["within"][..., :_FIRST_HEIGHT].T
    between = [
        np.interp(1 - specificity, FALSE_POSITIVE_RATES, unit) for unit in np.eye(len(FALSE_POSITIVE_RATES))
    ]
    return {
        "balanced_accuracy": ratio(balanced.sum(axis=0), pairs.sum(axis=0)),
        "auc": mean_of_defined(ratio(ordered, pairs), axis=0),
        "sensitivity": curves(tally, positive) @ between,
        "ties": mean_of_defined(ratio(tied, pairs), axis=0),
    }


def support(tally: Tally) -> np.ndarray:
    """Three rows of patients by class.

    The first is Kish's effective number, since sites weigh unequally. The others are the patients of the
    class, and of the rest, at the site of an average pair.
    """
    pairs, own, rest = within_counts(tally)["within_patients"].T.astype(float)
    return np.nan_to_num([ratio(pairs**2, rest), ratio(own, pairs), ratio(rest, pairs)])
