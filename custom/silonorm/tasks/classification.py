"""One class for each image."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from silonorm.core.plugins import Plugin
from silonorm.core.tensors import Tensors
from silonorm.data.dataset import Split
from silonorm.tasks.calibration import calibration, precision_and_brier
from silonorm.tasks.dense import dense_layout, from_dense, to_dense
from silonorm.tasks.levels import case_labels, case_scores
from silonorm.tasks.metrics import summarise
from silonorm.tasks.settings import EvaluationSettings
from silonorm.tasks.tally import add_tallies, tally, tally_problem
from silonorm.tasks.task import Loss
from silonorm.tasks.threshold import Threshold, at_threshold, fix_threshold


@dataclass(frozen=True)
class Classification:
    evaluation: EvaluationSettings
    # In place of cross-entropy.
    own_loss: Plugin | None = None
    # Simulated sites share one numbering of the patients, and each seed deals them out anew.
    simulated: bool = False

    def loss(self, class_weights: Tensor | None = None) -> Loss:
        if self.own_loss:
            own = self.own_loss.load("local.loss")
            return partial(_any_loss, own, class_weights)
        if class_weights is None:
            return functional.cross_entropy
        # PyTorch's own mean divides by the batch's weights, which undoes them in a batch without positives.
        total = partial(functional.cross_entropy, weight=class_weights, reduction="sum")
        return lambda logits, labels: total(logits, labels) / len(labels)

    @staticmethod
    def predictions(outputs: Tensor) -> Tensor:
        return outputs.cpu().double().softmax(dim=1)

    def counts(self, predictions: np.ndarray, split: Split, replicates: int, seed: int) -> Tensors:
        count = partial(tally, *self._by_case(predictions, split), replicates=replicates)
        # Without the site's seed, a patient keeps their draws at any site, so runs pair across partitions.
        return count(seed=0, simulated=True) if self.simulated else count(seed=seed)

    def _by_case(self, predictions: np.ndarray, split: Split) -> tuple[np.ndarray, ...]:
        if self.evaluation.level == "image":
            return predictions, split.labels, split.patients
        catalogue = split.catalogue
        assert catalogue
        breasts, cases = (catalogue.cases(level)[split.rows] for level in ("breast", self.evaluation.level))
        positive = self.evaluation.positive_index(catalogue.classes) or 0
        return (
            case_scores(predictions, breasts, cases, positive),
            case_labels(split.labels, cases, positive),
            split.patients[np.unique(cases, return_index=True)[1]],
        )

    def counts_problem(self, counts: Tensors, classes: int, replicates: int) -> str | None:
        return tally_problem(counts, classes, replicates)

    def total(self, counts: Iterable[Tensors]) -> Tensors:
        return reduce(add_tallies, counts)

    summand = staticmethod(to_dense)
    summand_layout = staticmethod(dense_layout)
    from_sum = staticmethod(from_dense)

    def metrics(self, counts: Tensors, classes: Sequence[str]) -> dict[str, dict[str, Any]]:
        return summarise(counts, classes, self.evaluation)

    def threshold(self, validation: Tensors, classes: Sequence[str]) -> Threshold | None:
        return fix_threshold(validation, classes, self.evaluation)

    def test_metrics(
        self, counts: Tensors, classes: Sequence[str], threshold: Threshold | None
    ) -> dict[str, dict[str, Any]]:
        return (
            self.metrics(counts, classes)
            | precision_and_brier(counts, classes, self.evaluation.positive_index(classes))
            | (at_threshold(counts, classes, threshold) if threshold else {})
        )

    def calibration(self, counts: Tensors, classes: Sequence[str]) -> dict[str, Any]:
        return calibration(counts, classes, self.evaluation.positive_index(classes))


def _any_loss(loss: Loss, class_weights: Tensor | None, logits: Tensor, labels: Tensor) -> Tensor:
    """A user's loss gives only its mean, so it is weighted one class at a time."""
    if isinstance(loss, torch.nn.Module):
        loss.to(logits.device)
    if class_weights is None:
        return loss(logits, labels)
    members = {label: labels == label for label in labels.unique().tolist()}
    terms = [class_weights[c] * rows.sum() * loss(logits[rows], labels[rows]) for c, rows in members.items()]
    return torch.stack(terms).sum() / len(labels)
