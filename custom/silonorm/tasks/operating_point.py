"""From a trained network's logits to risks and verdicts. This is the step between training and the test.

    risks = softmax(scale · logits + shift), or for several labels the sigmoid of each

Scale and shift are a logistic regression on the validation scores' log odds (Platt 1999). It reads only the
histograms, so it also works on a sum of hidden counts. Where they hold too few patients, the shift only
undoes `local.balance`: log(a class's true share / its share in training), after Saerens et al. 2002.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat
from torch import Tensor

from silonorm.core.tensors import Tensors
from silonorm.tasks.bins import log_odds_at
from silonorm.tasks.settings import EvaluationSettings
from silonorm.tasks.threshold import Finding, Threshold

# Patients with the finding, and without it.
FEWEST_TO_CALIBRATE = 5


class Calibration(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    # By class.
    scale: tuple[PositiveFloat, ...]
    shift: tuple[float, ...]
    # On validation data. Otherwise only the prior is corrected.
    fitted: bool

    @classmethod
    def of(cls, scale: np.ndarray, shift: np.ndarray, fitted: bool) -> "Calibration | None":
        return (
            cls(scale=scale.tolist(), shift=shift.tolist(), fitted=fitted) if fitted or shift.any() else None
        )

    def apply(self, logits: Tensor) -> Tensor:
        return logits * logits.new_tensor(self.scale) + logits.new_tensor(self.shift)

    def then(self, later: "Calibration | None") -> "Calibration | None":
        if later is None:
            return self
        scale = np.array(later.scale)
        return self.of(scale * self.scale, scale * self.shift + later.shift, self.fitted or later.fitted)


class OperatingPoint(BaseModel):
    """Where there is no threshold, the verdict is the network's own, which no calibration changes."""

    model_config = ConfigDict(frozen=True)

    calibration: Calibration | None = None
    # On the calibrated scale, by the place of their class.
    thresholds: dict[int, Threshold] = {}

    @property
    def shift(self) -> np.ndarray:
        return np.array(self.calibration.shift if self.calibration else 0.0)


# Counts the validation data at a point. None if that cannot be done now.
Recount = Callable[[OperatingPoint], Tensors | None]


class TrainingSet(NamedTuple):
    """Data that were balanced on their own."""

    weight: float
    class_counts: Sequence[int]
    images: int


class Fit(NamedTuple):
    """The calibrated log odds are slope · log odds + intercept."""

    slope: float
    intercept: float
    fitted: bool
    threshold: Threshold | None


def fit_finding(finding: Finding, prior_shift: float, settings: EvaluationSettings) -> Fit:
    fitted = min(finding.patients) >= FEWEST_TO_CALIBRATE
    slope, intercept = platt([finding], [0.0]) if fitted else (1.0, prior_shift)
    if not (raw := finding.threshold(settings)):
        return Fit(slope, intercept, fitted, None)
    # The intercept gives way by up to half a bin, so that the threshold lands on an edge again.
    threshold = raw.moved_to(slope * raw.log_odds + intercept, finding.classes)
    return Fit(slope, threshold.log_odds - slope * raw.log_odds, fitted, threshold)


def platt(findings: Sequence[Finding], offsets: Sequence[float]) -> tuple[float, float]:
    """a and b in logit P(finding) = a · log odds + b + the finding's offset.

    Platt's targets, (n⁺ + 1)/(n⁺ + 2) and 1/(n⁻ + 2), keep the fit finite where the classes lie apart. A unit
    normal prior on log a keeps the order of the scores, and keeps a near 1 where the data say little.
    """
    from scipy.optimize import minimize
    from scipy.special import expit, logit

    columns = []
    for finding, offset in zip(findings, offsets, strict=True):
        bins, negatives, positives = finding.scores
        middles = log_odds_at(bins + 0.5, finding.classes)
        columns.append([middles, np.full(len(bins), offset), negatives[0], positives[0]])
    log_odds, known, well, ill = np.concatenate(columns, axis=1)
    cases, targets = well + ill, ill * (ill.sum() + 1) / (ill.sum() + 2) + well / (well.sum() + 2)
    # Centred, so that the two unknowns hardly depend on each other.
    centre = np.average(log_odds, weights=cases)

    def loss_and_gradient(unknowns: np.ndarray) -> tuple[float, np.ndarray]:
        log_slope, height = unknowns
        spread = np.exp(log_slope) * (log_odds - centre)
        risks = spread + height + known
        errors = cases * expit(risks) - targets
        loss = cases @ np.logaddexp(0, risks) - targets @ risks + log_slope**2 / 2
        return loss, np.array([errors @ spread + log_slope, errors.sum()])

    start = [0, logit(targets.sum() / cases.sum())]
    log_slope, height = minimize(loss_and_gradient, start, jac=True, bounds=[(-8, 8), (None, None)]).x
    return float(np.exp(log_slope)), float(height - np.exp(log_slope) * centre)
