"""Reads a tally's tables as ROC curves and recalls. Arrays hold row 0 (the data), then each resample."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from silonorm.tasks.bins import score_bins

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
