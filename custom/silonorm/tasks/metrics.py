"""Metrics and their 95% intervals, from a tally. Arrays hold row 0 (the data) and then each resample."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from silonorm.tasks.settings import EvaluationSettings
from silonorm.tasks.tally import Tally, score_bins, table

# With fewer patients than this, resampling them gives intervals that are much too narrow.
FEW_PATIENTS = 10
_TOLERATED_TIES = 0.05


@dataclass(frozen=True)
class Roc:
    """One class against the rest: rows of images at or above each threshold, from the strictest down."""

    false_positives: np.ndarray
    true_positives: np.ndarray

    def _pairs(self) -> np.ndarray:
        return self.false_positives[:, -1] * self.true_positives[:, -1]

    def area(self) -> np.ndarray:
        """Trapezoids, which count two scores in one bin as a tie."""
        return _ratio(np.trapezoid(self.true_positives, self.false_positives), self._pairs())

    def tied_share(self) -> np.ndarray:
        return _ratio((np.diff(self.true_positives) * np.diff(self.false_positives)).sum(1), self._pairs())

    def sensitivity(self, specificity: float) -> np.ndarray:
        """The curve's height at this specificity: along a slope, interpolated; at a step, its top."""
        false, true = self.false_positives, self.true_positives
        # Rounded, because (1 − 0.9) · 10 falls just short of 1.
        allowed = np.round((1 - specificity) * false[:, -1], 6)
        rows = np.arange(len(false))
        left = (false <= allowed[:, None]).sum(axis=1) - 1
        right = np.minimum(left + 1, false.shape[1] - 1)
        along = (allowed - false[rows, left]) / np.maximum(false[rows, right] - false[rows, left], 1)
        found = true[rows, left] + along * (true[rows, right] - true[rows, left])
        return _ratio(found, np.where(self._pairs() > 0, true[:, -1], 0))


def roc(tally: Tally, classes: int, positive: int) -> Roc:
    cells, counts = table(tally, "scores")
    scored = 1 if classes == 2 else positive
    own = cells // (2 * score_bins(classes)) == scored
    cells, counts = cells[own], counts[:, own]
    bins, is_positive = cells // 2, cells % 2
    if scored != positive:
        bins, is_positive = -bins, 1 - is_positive
    thresholds, ranks = np.unique(-bins, return_inverse=True)
    histograms = np.zeros((2, len(counts), 1 + len(thresholds)))
    histograms[is_positive, :, 1 + ranks] = counts.T
    return Roc(*histograms.cumsum(axis=2))


def resampled_metrics(
    tally: Tally, classes: Sequence[str], settings: EvaluationSettings
) -> dict[str, np.ndarray]:
    """Each metric in each row of the tally; NaN where it is undefined."""
    return _resampled(
        tally, _curves(tally, len(classes), settings.positive_index(classes)), classes, settings
    )


def _curves(tally: Tally, classes: int, positive: int | None) -> dict[int, Roc]:
    wanted = [positive or 0] if classes == 2 else np.flatnonzero(_images_by_class(tally, classes)[0][0])
    return {int(index): roc(tally, classes, int(index)) for index in wanted}


def _resampled(
    tally: Tally, curves: dict[int, Roc], classes: Sequence[str], settings: EvaluationSettings
) -> dict[str, np.ndarray]:
    images, correct = _images_by_class(tally, len(classes))
    positive = settings.positive_index(classes)
    recalls = list(_ratio(correct, images).T)
    sensitivities = [
        curve.sensitivity(settings.specificity)
        for index, curve in curves.items()
        if positive in (None, index)
    ]
    rows = len(images)
    return {
        "accuracy": _ratio(correct.sum(axis=1), images.sum(axis=1)),
        "balanced_accuracy": np.where((images > 0).sum(axis=1) > 1, mean_of_defined(recalls, rows), np.nan),
        "auc": mean_of_defined([curve.area() for curve in curves.values()], rows),
        "sensitivity": mean_of_defined(sensitivities, rows),
    }


def _images_by_class(tally: Tally, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """For each row and true class: all images, and those classified correctly."""
    cells, counts = table(tally, "confusion")
    true, predicted = np.divmod(cells, classes)
    images, correct = np.zeros((2, classes, len(counts)))
    np.add.at(images, true, counts.T.astype(float))
    correct[true[true == predicted]] = counts.T[true == predicted]
    return images.T, correct.T


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.full(numerator.shape, np.nan), where=denominator > 0)


def mean_of_defined(series: Sequence[np.ndarray], length: int) -> np.ndarray:
    stacked = np.reshape(series, (len(series), length))
    return _ratio(np.nansum(stacked, axis=0), (~np.isnan(stacked)).sum(axis=0))


def estimate(values: np.ndarray) -> dict[str, Any]:
    """Row 0, with the percentile interval of the resamples in which the metric is defined."""
    if np.isnan(values[0]):
        return {"value": None, "ci95": None}
    defined = values[1:][~np.isnan(values[1:])]
    # The (R + 1)·p-th smallest value, which does not narrow the interval when R is small.
    interval = np.quantile(defined, [0.025, 0.975], method="weibull").tolist() if len(defined) else None
    return {"value": float(values[0]), "ci95": interval}


def summarise(tally: Tally, classes: Sequence[str], settings: EvaluationSettings) -> dict[str, dict]:
    """For each metric its `value` and `ci95`, with a `caution` and `counts` where few cases support it."""
    positive = settings.positive_index(classes)
    curves = _curves(tally, len(classes), positive)
    summary = {name: estimate(rows) for name, rows in _resampled(tally, curves, classes, settings).items()}
    patients, *by_class = tally["patients"].tolist()
    counts = dict(zip(classes, by_class, strict=True))
    images = int(tally["confusion"][0].sum())

    for name, entry in summary.items():
        cautions = [_too_few(name, entry["value"], patients, counts)]
        if entry["value"] is not None and name in ("auc", "sensitivity"):
            cautions.append(_too_close(list(curves.values())))
        if entry["ci95"] is not None and entry["ci95"][0] == entry["ci95"][1]:
            cautions.append(_widen_or_warn(name, entry, patients))
        if any(cautions):
            entry |= {"caution": " ".join(filter(None, cautions)), "counts": counts}
    summary["accuracy"] |= {"images": images, "patients": patients}
    summary["sensitivity"] |= {
        "specificity": settings.specificity,
        "positive_class": None if positive is None else classes[positive],
    }
    return summary


def _too_few(metric: str, value: float | None, patients: int, counts: dict[str, int]) -> str | None:
    present = {name: count for name, count in counts.items() if count}
    if not present:
        return "Undefined: there are no images."
    if value is None:
        if len(present) == 1:
            return f"Undefined: every image is of class {next(iter(present))}."
        return "Undefined: no image is of the positive class."
    if metric == "accuracy":
        return f"Rests on only {_patients(patients)}." if patients < FEW_PATIENTS else None
    rarest = min(present, key=present.__getitem__)
    if present[rarest] < FEW_PATIENTS:
        return f"Rests on only {_patients(present[rarest])} of class {rarest}."
    return None


def _patients(count: int) -> str:
    return f"{count} patient{'' if count == 1 else 's'}"


def _too_close(curves: list[Roc]) -> str | None:
    tied = mean_of_defined([curve.tied_share()[:1] for curve in curves], 1)[0]
    return f"The scores barely differ: {tied:.0%} of pairs count as ties." if tied > _TOLERATED_TIES else None


def _widen_or_warn(metric: str, entry: dict[str, Any], patients: int) -> str | None:
    """Resampling finds no doubt in a perfect score. For accuracy, Clopper and Pearson's bound does."""
    if metric != "accuracy" or entry["value"] not in (0, 1):
        return "Every resample gave the same value, so the interval understates the doubt."
    bound = 0.025 ** (1 / patients)
    entry["ci95"] = [bound, 1.0] if entry["value"] == 1 else [0.0, 1 - bound]
    return None
