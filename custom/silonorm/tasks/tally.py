"""What a site reports of a model's scores: counts that add up across sites."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from silonorm.core.errors import RunError
from silonorm.core.tensors import Tensors

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# A score histogram's bins: of equal width in asinh(2z), where z = log(p / mean of the other classes' p).
#
# They are narrow near chance, where a weak model's scores crowd, and reach to float32's limit.


# float32 holds no probability below e^−104.
_REACH = np.arcsinh(2 * 104.0)


def score_bins(classes: int) -> int:
    return 512 if classes == 2 else 128


def log_odds_of(probabilities: np.ndarray) -> np.ndarray:
    """Summing the other classes, in place of 1 − p, keeps the order of scores that have rounded to 1."""
    others, floor = probabilities @ (1 - np.eye(probabilities.shape[1])), np.finfo(np.float64).tiny
    return np.log(np.maximum(probabilities, floor)) - np.log(np.maximum(others, floor))


def bins_of(probabilities: np.ndarray) -> np.ndarray:
    classes = probabilities.shape[1]
    z = log_odds_of(probabilities) + np.log(max(classes - 1, 1))
    return np.clip(_place(z, classes), 0, score_bins(classes) - 1).astype(np.int64)


def log_odds_at(place: ArrayLike, classes: int) -> np.ndarray:
    """log(p / (1 − p)) at a place on the scale, on which bin b runs from b to b + 1."""
    return np.sinh((2 * np.asarray(place) / score_bins(classes) - 1) * _REACH) / 2 - np.log(classes - 1)


def probability_at(place: ArrayLike, classes: int) -> np.ndarray:
    return 1 / (1 + np.exp(-log_odds_at(place, classes)))


def edge_at(log_odds: float, classes: int) -> int:
    return round(float(_place(log_odds + np.log(classes - 1), classes)))


def _place(z: np.ndarray, classes: int) -> np.ndarray:
    return (np.arcsinh(2 * z) / _REACH + 1) / 2 * score_bins(classes)


# Reads a tally's tables as ROC curves and recalls. Arrays hold row 0 (the data), then each resample.


Tally = Mapping[str, Tensor]

TABLES = {"confusion": "confusion_cells", "scores": "score_cells"}


def table(counts: Tally, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The cells of "confusion" or "scores", and their (1 + R) rows of counts."""
    return counts[TABLES[name]].numpy().astype(np.int64), counts[name].numpy()


@dataclass(frozen=True)
class Roc:
    """One class against the rest: rows of images at or above each threshold, from the strictest down."""

    false_positives: np.ndarray
    true_positives: np.ndarray

    def pairs(self) -> np.ndarray:
        return self.false_positives[:, -1] * self.true_positives[:, -1]

    def area(self) -> np.ndarray:
        """Trapezoids, which count two scores in one bin as a tie."""
        return ratio(np.trapezoid(self.true_positives, self.false_positives), self.pairs())

    def tied_share(self) -> np.ndarray:
        """In row 0 alone."""
        return ratio(np.diff(self.true_positives[:1]) @ np.diff(self.false_positives[0]), self.pairs()[:1])

    def heights(self, false_positive_rates: np.ndarray) -> np.ndarray:
        """Each row's sensitivity at each rate: along a slope, interpolated; at a step, its top."""
        false, true = self.false_positives, self.true_positives
        # Rounded, because (1 − 0.9) · 10 falls just short of 1.
        allowed = np.round(np.outer(false[:, -1], false_positive_rates), 6)
        rows = np.arange(len(false))[:, None]
        # Raising each row above the one before lets one search serve them all.
        raised = rows * (false.max() + 1)
        left = (
            np.searchsorted((false + raised).ravel(), allowed + raised, "right") - 1 - rows * false.shape[1]
        )
        right = np.minimum(left + 1, false.shape[1] - 1)
        along = (allowed - false[rows, left]) / np.maximum(false[rows, right] - false[rows, left], 1)
        found = true[rows, left] + along * (true[rows, right] - true[rows, left])
        return ratio(found, np.where(self.pairs() > 0, true[:, -1], 0)[:, None])


class Histogram(NamedTuple):
    """One class against the rest: its occupied bins, from the highest score down, and rows of counts."""

    bins: np.ndarray
    negatives: np.ndarray
    positives: np.ndarray


def roc(tally: Tally, classes: int, positive: int) -> Roc:
    _, *counts = histogram(tally, classes, positive)
    return Roc(*np.pad(counts, [(0, 0), (0, 0), (1, 0)]).cumsum(axis=2))


def histogram(tally: Tally, classes: int, positive: int) -> Histogram:
    cells, counts = table(tally, "scores")
    scored = 1 if classes == 2 else positive
    own = cells // (2 * score_bins(classes)) == scored
    cells, counts = cells[own], counts[:, own]
    bins, is_positive = cells // 2 % score_bins(classes), cells % 2
    if scored != positive:
        bins, is_positive = score_bins(classes) - 1 - bins, 1 - is_positive
    falling, ranks = np.unique(-bins, return_inverse=True)
    histograms = np.zeros((2, len(counts), len(falling)))
    histograms[is_positive, :, ranks] = counts.T
    return Histogram(-falling, *histograms)


def images_by_class(tally: Tally, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """For each row and true class: all images, and those classified correctly."""
    cells, counts = table(tally, "confusion")
    true, predicted = np.divmod(cells, classes)
    images, correct = np.zeros((2, classes, len(counts)))
    np.add.at(images, true, counts.T.astype(float))
    correct[true[true == predicted]] = counts.T[true == predicted]
    return images.T, correct.T


def balanced_accuracy(images: np.ndarray, correct: np.ndarray) -> np.ndarray:
    return np.where((images > 0).sum(axis=1) > 1, mean_of_defined(ratio(correct, images), axis=1), np.nan)


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.full(numerator.shape, np.nan), where=denominator > 0)


def mean_of_defined(values: np.ndarray, axis: int) -> np.ndarray:
    return ratio(np.nansum(values, axis=axis), (~np.isnan(values)).sum(axis=axis))


# The Poisson bootstrap of a site's patients. Each patient's draws follow from a key of their own.


_WEIGHTS_AT_ONCE = 1 << 21


def patient_keys(patients: np.ndarray, labels: np.ndarray, seed: int, simulated: bool) -> dict[int, bytes]:
    """By patient. If `simulated`, it depends on the seed and their number alone, at whichever site."""
    names, owners = np.unique(patients, return_inverse=True)
    # The server knows the seed. With the seed alone it could solve for each patient's place in the sheet.
    secret = "" if simulated else hashlib.sha256(owners.tobytes() + labels.tobytes()).hexdigest()
    return {name: f"{seed} {secret} {name}".encode() for name in names.tolist()}


def resample(by_patient: "csr_array | np.ndarray", keys: list[bytes], replicates: int) -> np.ndarray:
    """Sums of the rows, each taken a Poisson(1) number of times: replicates × columns.

    Drawing n of a site's n patients would shrink the variance by (n − 1)/n, and tie the draws to the site.
    """
    sums = np.zeros((replicates, by_patient.shape[1]), np.int64)
    at_once = max(1, _WEIGHTS_AT_ONCE // max(replicates, 1))
    for start in range(0, len(keys) if replicates else 0, at_once):
        bits = b"".join(
            hashlib.shake_128(key).digest(2 * replicates) for key in keys[start : start + at_once]
        )
        times = _poisson_quantiles()[np.frombuffer(bits, "<u2")].reshape(-1, replicates)
        sums += (by_patient[start : start + at_once].T @ times).T
    return sums


def resampled_sums(
    values: np.ndarray, patients: np.ndarray, keys: dict[int, bytes], replicates: int
) -> np.ndarray:
    """From a row of whole numbers for each image: their sums in the data, and then in each resample."""
    names, owners = np.unique(patients, return_inverse=True)
    by_patient = np.zeros((len(names), values.shape[1]), np.int64)
    np.add.at(by_patient, owners, values)
    return np.vstack(
        [by_patient.sum(axis=0), resample(by_patient, [keys[name] for name in names.tolist()], replicates)]
    )


@cache
def _poisson_quantiles() -> np.ndarray:
    from scipy.special import pdtr

    return np.searchsorted(pdtr(np.arange(12), 1), (np.arange(1 << 16) + 0.5) / (1 << 16)).astype(np.int32)


# Figures that compare images of one site only, so that recognising the site earns nothing.
#
# Site i has wᵢ = n⁺ᵢ·n⁻ᵢ pairs of an image of a class and one of another. A within-site figure is
# Σ wᵢ·mᵢ / Σ wᵢ, over the sites' own figures mᵢ. For the AUC, wᵢ·mᵢ counts the rightly ordered pairs.
# Both sums are held as whole numbers, which add up across sites:
#
#     within           (1 + R) × C × ...  256·w times: 1, AUC, ties, balanced accuracy, the ROC curve's heights
#     within_patients  C × 3              p⁺·p⁻ times: 1, p⁺, p⁻, in patients of the class and of the rest


# Counts are added without knowing the study's specificity, so they hold a whole curve.
FALSE_POSITIVE_RATES = np.array(sorted([*range(21), 0.1, 0.5, 2.5, 25, *range(30, 101, 10)])) / 100
_FIRST_HEIGHT = 4
_FIGURES = _FIRST_HEIGHT + len(FALSE_POSITIVE_RATES)
_PARTS_OF_A_PAIR = 256
WITHIN_KEYS = ("within", "within_patients")


def is_within_sum(tally: Tally) -> bool:
    """One site's tally leaves these counts out, since they follow from its tables."""
    return "within" in tally


def within_counts(tally: Tally) -> dict[str, np.ndarray]:
    if is_within_sum(tally):
        return {name: tally[name].long().numpy() for name in WITHIN_KEYS}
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


def within_shapes(classes: int, replicates: int) -> tuple[tuple[int, ...], ...]:
    return (1 + replicates, classes, _FIGURES), (classes, 3)


def within_problem(tally: Tally, classes: int, replicates: int) -> str | None:
    within, patients = within_counts(tally).values()
    if (within.shape, patients.shape) != within_shapes(classes, replicates):
        return (
            f"its within-site counts do not have the shape for {classes} classes and {replicates} resamples"
        )
    if (within > within[..., :1]).any() or ((patients > 0) != (within[0, :, :1] > 0)).any():
        return "its within-site counts disagree with its pairs"
    return None


def within_curves(tally: Tally, positive: int | None) -> np.ndarray:
    """Each row's sensitivity at FALSE_POSITIVE_RATES, for one class or with None the mean over classes."""
    within = within_counts(tally)["within"][:, slice(None) if positive is None else [positive]]
    return mean_of_defined(ratio(within[..., _FIRST_HEIGHT:], within[..., :1]), axis=1)


def within_metrics(tally: Tally, positive: int | None, specificity: float) -> dict[str, np.ndarray]:
    pairs, ordered, tied, balanced = within_counts(tally)["within"][..., :_FIRST_HEIGHT].T
    between = [
        np.interp(1 - specificity, FALSE_POSITIVE_RATES, unit) for unit in np.eye(len(FALSE_POSITIVE_RATES))
    ]
    return {
        "balanced_accuracy": ratio(balanced.sum(axis=0), pairs.sum(axis=0)),
        "auc": mean_of_defined(ratio(ordered, pairs), axis=0),
        "sensitivity": within_curves(tally, positive) @ between,
        "ties": mean_of_defined(ratio(tied, pairs), axis=0),
    }


def within_support(tally: Tally) -> np.ndarray:
    """Three rows of patients by class.

    The first is Kish's effective number, since sites weigh unequally. The others are the patients of the
    class, and of the rest, at the site of an average pair.
    """
    pairs, own, rest = within_counts(tally)["within_patients"].T.astype(float)
    return np.nan_to_num([ratio(pairs**2, rest), ratio(own, pairs), ratio(rest, pairs)])


# What a site reports of a model's scores: counts that add up across sites.
#
# The site resamples its own patients, and counts a confusion matrix and score histograms for the data as they
# are (row 0) and for each resample (rows 1 to R). Adding the sites' rows gives a bootstrap of the pooled data,
# clustered by patient. Only occupied cells are held:
#
#     confusion_cells  K            true class · C + predicted class, ascending
#     confusion        (1 + R) × K  images in each
#     score_cells      L            (scored class · bins + bin) · 2 + (the image is of that class), ascending
#     scores           (1 + R) × L  images in each
#     patients         1 + C        patients in all, then those with an image of each class
#
# A sum also holds the counts of `within_site`. docs/evaluation.md says what these counts reveal.


_KEYS = {"patients", *TABLES, *TABLES.values()}
_COUNT_TYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)
_MAX_COUNT = 1 << 40
_MAX_WITHIN_COUNT = 1 << 54


def scored_classes(classes: int) -> range:
    """With two classes, one histogram is the mirror image of the other."""
    return range(1, 2) if classes == 2 else range(classes)


def tally(
    probabilities: np.ndarray,
    labels: np.ndarray,
    patients: np.ndarray,
    *,
    replicates: int,
    seed: int = 0,
    simulated: bool = False,
    keys: dict[int, bytes] | None = None,
    verdicts: np.ndarray | None = None,
) -> dict[str, Tensor]:
    """Count N × C probabilities. The resamples depend on the seed, patients and labels, not on the scores.

    `keys` stand in for those that `patient_keys` makes of `seed` and `simulated`. `verdicts` are the
    predicted classes, if not the likeliest.
    """
    probabilities = np.asarray(probabilities, dtype=np.float64)
    if not np.isfinite(probabilities).all():
        raise RunError("The model's scores are not finite. Training has diverged; lower the learning rate.")
    labels = np.asarray(labels, dtype=np.int64)
    names, owners = np.unique(patients, return_inverse=True)
    classes = probabilities.shape[1]
    scored = np.array(scored_classes(classes))
    score_cells = (scored * score_bins(classes) + bins_of(probabilities)[:, scored]) * 2
    score_cells += labels[:, None] == scored
    confusion_cells = labels * classes + (probabilities.argmax(axis=1) if verdicts is None else verdicts)

    # Numbering the score cells after the confusion cells lets one pass count both.
    all_cells = np.column_stack([confusion_cells, classes**2 + score_cells])
    cells, columns = np.unique(all_cells, return_inverse=True)
    counts = np.zeros((1 + replicates, len(cells)), dtype=np.int64)
    counts[0] = np.bincount(columns.ravel(), minlength=len(cells))
    if replicates and len(labels):
        from scipy.sparse import csr_array

        keys = keys or patient_keys(patients, labels, seed, simulated)
        entries = np.repeat(owners, all_cells.shape[1]), columns.ravel()
        by_patient = csr_array((np.ones(columns.size, np.int32), entries), shape=(len(names), len(cells)))
        counts[1:] = resample(by_patient, [keys[name] for name in names.tolist()], replicates)

    first_score = np.searchsorted(cells, classes**2)
    patients_by_class = np.bincount(np.unique(owners * classes + labels) % classes, minlength=classes)
    return {
        "confusion_cells": narrow(cells[:first_score]),
        "confusion": narrow(counts[:, :first_score]),
        "score_cells": narrow(cells[first_score:] - classes**2),
        "scores": narrow(counts[:, first_score:]),
        "patients": narrow(np.array([len(names), *patients_by_class])),
    }


def narrow(counts: np.ndarray) -> Tensor:
    largest = counts.max(initial=0)
    dtype = next(dtype for dtype in _COUNT_TYPES if largest <= torch.iinfo(dtype).max)
    return torch.from_numpy(np.ascontiguousarray(counts)).to(dtype)


def add_tallies(a: Tally, b: Tally) -> dict[str, Tensor]:
    total = {"patients": narrow((a["patients"].long() + b["patients"].long()).numpy())}
    for name, cells_name in TABLES.items():
        (cells_a, counts_a), (cells_b, counts_b) = table(a, name), table(b, name)
        cells = np.union1d(cells_a, cells_b)
        # Cells first, so that each addition runs along memory.
        counts = np.zeros((len(cells), len(counts_a)), dtype=np.int64)
        counts[np.searchsorted(cells, cells_a)] = counts_a.T
        counts[np.searchsorted(cells, cells_b)] += counts_b.T
        total |= {cells_name: narrow(cells), name: narrow(counts.T)}
    within_a, within_b = within_counts(a), within_counts(b)
    return total | {name: narrow(within_a[name] + within_b[name]) for name in within_a}


def tally_problem(tally: Tally, classes: int, replicates: int) -> str | None:
    """Why these tensors cannot have come from `tally`, or None if they can."""
    within = WITHIN_KEYS if is_within_sum(tally) else ()
    if set(tally) != {*_KEYS, *within}:
        return f"its counts should be exactly {', '.join(sorted({*_KEYS, *within}))}"
    for name, tensor in tally.items():
        values = tensor.numpy() if tensor.dtype in _COUNT_TYPES else None
        largest = _MAX_WITHIN_COUNT if name in within else _MAX_COUNT
        if values is None or values.min(initial=0) < 0 or int(values.max(initial=0)) > largest:
            return f"{name} holds values that are not counts"
    if tally["patients"].shape != (1 + classes,):
        return f"patients does not have the shape for {classes} classes"

    scored, cells_per_class = scored_classes(classes), 2 * score_bins(classes)
    limits = {
        "confusion": (0, classes**2),
        "scores": (scored.start * cells_per_class, scored.stop * cells_per_class),
    }
    for name, (lowest, limit) in limits.items():
        cells, counts = table(tally, name)
        if cells.ndim != 1 or counts.shape != (1 + replicates, len(cells)):
            return f"{name} does not have the shape for {replicates} resamples"
        if (np.diff(cells, prepend=lowest - 1, append=limit) <= 0).any():
            return f"the cells of {name} are out of order or out of range"
    images = tally["confusion"].sum(dim=1)
    if not torch.equal(tally["scores"].sum(dim=1), images * len(scored)):
        return "its scores and its confusion matrix count different numbers of images"
    held = np.r_[int(images[0]), images_by_class(tally, classes)[0][0]]
    if not ((np.minimum(held, 1) <= tally["patients"].numpy()) & (tally["patients"].numpy() <= held)).all():
        return "its counts of patients and of images disagree"
    return within_problem(tally, classes, replicates) if within else None


# A tally with a place for every cell, so that its shape says nothing and sites can add theirs blindly.


def dense_layout(classes: int, replicates: int) -> Tensors:
    def counts(*shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    tables = {
        name: counts(1 + replicates, len(cells), dtype=torch.int32) for name, cells in _cells(classes).items()
    }
    within = zip(WITHIN_KEYS, within_shapes(classes, replicates), strict=True)
    return tables | {"patients": counts(1 + classes)} | {name: counts(*shape) for name, shape in within}


def to_dense(counts: Tensors, classes: int) -> Tensors:
    dense = {"patients": counts["patients"].long()}
    for name, cells in _cells(classes).items():
        dense[name] = torch.zeros(len(counts[name]), len(cells), dtype=torch.int32)
        dense[name][:, counts[TABLES[name]].long() - cells.start] = counts[name].int()
    return dense | {name: torch.from_numpy(each) for name, each in within_counts(counts).items()}


def from_dense(total: Tensors, classes: int) -> Tensors:
    tally = dict(total)
    for name, cells in _cells(classes).items():
        occupied = total[name][0].nonzero().flatten()
        tally |= {TABLES[name]: occupied + cells.start, name: total[name][:, occupied]}
    return {name: narrow(each.numpy()) for name, each in tally.items()}


def _cells(classes: int) -> dict[str, range]:
    scored, each = scored_classes(classes), 2 * score_bins(classes)
    return {"confusion": range(classes**2), "scores": range(scored.start * each, scored.stop * each)}
