"""A threshold that is fixed on validation data, and what it does on other data.

It lies on an edge between two bins, so the histograms count exactly the cases at or above it.
"""

from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict

from silonorm.data.cases import Level
from silonorm.tasks.bins import edge_at, log_odds_at, log_odds_of, probability_at
from silonorm.tasks.counts import Histogram, Tally, histogram, ratio, table
from silonorm.tasks.intervals import FEW_PATIENTS, cautioned
from silonorm.tasks.settings import EvaluationSettings

# A threshold that is right for a site is taken for wrong this often, and the site then fixes its own.
_SIGNIFICANCE = 0.1


class Threshold(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    positive_class: str
    level: Level
    # A case is recalled if its probability of that class is this or more.
    probability: float
    # The same, where the probability rounds to 0 or 1.
    log_odds: float
    # It is the lowest that reached this specificity on so many validation cases of other classes.
    specificity: float
    negatives: int

    def recalls(self, probabilities: np.ndarray, positive: int) -> np.ndarray:
        return log_odds_of(probabilities)[:, positive] >= self.log_odds

    def moved_to(self, log_odds: float, classes: int) -> "Threshold":
        """To the nearest edge."""
        return self.model_copy(update=_on_edge(edge_at(log_odds, classes), classes))


def _on_edge(edge: int, classes: int) -> dict[str, Any]:
    return {
        "probability": float(probability_at(edge, classes)),
        "log_odds": float(log_odds_at(edge, classes)),
    }


class Outcomes(NamedTuple):
    """Cases in the data, and then in each resample."""

    true_positives: np.ndarray
    false_positives: np.ndarray
    positives: np.ndarray
    negatives: np.ndarray

    def shares(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each figure's part and whole."""
        true, false, ill, well = self
        return {
            "threshold_sensitivity": (true, ill),
            "threshold_specificity": (well - false, well),
            "threshold_ppv": (true, true + false),
            "threshold_recall_rate": (true + false, ill + well),
        }


class Finding(NamedTuple):
    """One class of a tally against the rest: a classification's positive class, or one of several labels."""

    name: str
    # Its place among the network's outputs.
    output: int
    tally: Tally
    # The tally's number of classes, and the place of this one.
    classes: int
    positive: int

    @property
    def scores(self) -> Histogram:
        return histogram(self.tally, self.classes, self.positive)

    @property
    def patients(self) -> tuple[int, int]:
        """Those with a case of this class, and those with one of another."""
        total, *by_class = self.tally["patients"].tolist()
        # A patient with cases of two other classes counts twice in their sum.
        return by_class[self.positive], min(sum(by_class) - by_class[self.positive], total)

    def threshold(self, settings: EvaluationSettings) -> Threshold | None:
        bins, negatives, _ = self.scores
        if not (total := int(negatives[0].sum())):
            return None
        too_many = negatives[0].cumsum() > round((1 - settings.specificity) * total, 6)
        return Threshold(
            positive_class=self.name,
            level=settings.level,
            specificity=settings.specificity,
            negatives=total,
            **_on_edge(bins[too_many.argmax()] + 1, self.classes),
        )

    def refutes(self, threshold: Threshold) -> bool:
        """Whether these cases show that the threshold misses its specificity, and suffice to fix another."""
        from scipy.stats import binomtest

        well, allowed = self.patients[1], 1 - threshold.specificity
        if well < FEW_PATIENTS or round(allowed * well, 6) < 1:
            return False
        # In patients, since one patient's cases are alike.
        found = self.above(threshold)
        recalled = round(well * found.false_positives[0] / found.negatives[0])
        return bool(binomtest(recalled, well, allowed).pvalue < _SIGNIFICANCE)

    def above(self, threshold: Threshold) -> Outcomes:
        """What this threshold would have decided."""
        bins, negatives, positives = self.scores
        above = bins >= edge_at(threshold.log_odds, self.classes)
        return Outcomes(
            *(each.sum(axis=1) for each in (positives[:, above], negatives[:, above], positives, negatives))
        )

    def decided(self) -> Outcomes:
        """What the sites did decide, each at the threshold that it uses."""
        cells, counts = table(self.tally, "confusion")
        ill, called = (each == self.positive for each in np.divmod(cells, self.classes))
        return Outcomes(
            *(counts[:, each].sum(axis=1, dtype=float) for each in (ill & called, ~ill & called, ill, ~ill))
        )

    def figures(self, outcomes: Outcomes) -> dict[str, dict[str, Any]]:
        (ill, well), patients = self.patients, int(self.tally["patients"][0])
        recalled = int(outcomes.true_positives[0] + outcomes.false_positives[0])
        supports = [
            (ill, f"of class {self.name}"),
            (well, f"of another class than {self.name}"),
            (min(recalled, patients), "above the threshold"),
            (patients, ""),
        ]
        return {
            name: cautioned(ratio(part, whole), *support) | {"cases": [int(part[0]), int(whole[0])]}
            for (name, (part, whole)), support in zip(outcomes.shares().items(), supports, strict=True)
        }
