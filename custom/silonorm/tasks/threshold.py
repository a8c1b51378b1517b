"""A threshold that is fixed on validation data, and what it does on other data.

It lies on an edge between two bins, so the histograms count exactly the cases at or above it.
"""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict

from silonorm.data.cases import Level
from silonorm.tasks.bins import edge_at, log_odds_at, probability_at
from silonorm.tasks.counts import Tally, histogram, ratio
from silonorm.tasks.intervals import cautioned
from silonorm.tasks.settings import EvaluationSettings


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

    def suits(self, settings: EvaluationSettings, classes: Sequence[str]) -> bool:
        positive = settings.positive_index(classes)
        return positive is not None and (self.positive_class, self.level) == (
            classes[positive],
            settings.level,
        )


def fix_threshold(
    validation: Tally, classes: Sequence[str], settings: EvaluationSettings
) -> Threshold | None:
    if (positive := settings.positive_index(classes)) is None:
        return None
    bins, negatives, _ = histogram(validation, len(classes), positive)
    if not (total := int(negatives[0].sum())):
        return None
    too_many = negatives[0].cumsum() > round((1 - settings.specificity) * total, 6)
    edge = bins[too_many.argmax()] + 1
    return Threshold(
        positive_class=classes[positive],
        level=settings.level,
        probability=float(probability_at(edge, len(classes))),
        log_odds=float(log_odds_at(edge, len(classes))),
        specificity=settings.specificity,
        negatives=total,
    )


def at_threshold(tally: Tally, classes: Sequence[str], threshold: Threshold) -> dict[str, dict[str, Any]]:
    positive = classes.index(threshold.positive_class)
    bins, negatives, positives = histogram(tally, len(classes), positive)
    above = bins >= edge_at(threshold.log_odds, len(classes))
    true, false, ill, well = (
        each.sum(axis=1) for each in (positives[:, above], negatives[:, above], positives, negatives)
    )
    patients, *by_class = tally["patients"].tolist()
    # A patient with cases of two other classes counts twice in their sum.
    others = min(sum(by_class) - by_class[positive], patients)
    shares = {
        "sensitivity": (true, ill, by_class[positive], f"of class {threshold.positive_class}"),
        "specificity": (well - false, well, others, f"of another class than {threshold.positive_class}"),
        "ppv": (true, true + false, min(int(true[0] + false[0]), patients), "above the threshold"),
        "recall_rate": (true + false, ill + well, patients, ""),
    }
    return {
        f"threshold_{name}": cautioned(ratio(part, whole), count, who)
        | {"cases": [int(part[0]), int(whole[0])]}
        for name, (part, whole, count, who) in shares.items()
    }
