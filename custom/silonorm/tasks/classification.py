"""One class for each image."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from silonorm.core.tensors import Tensors
from silonorm.data.dataset import Split
from silonorm.tasks.calibration import calibration, precision_and_brier
from silonorm.tasks.dense import dense_layout, from_dense, to_dense
from silonorm.tasks.levels import case_labels, case_scores
from silonorm.tasks.metrics import resampled_metrics, summarise
from silonorm.tasks.tally import add_tallies, tally, tally_problem
from silonorm.tasks.task import Loss, Task
from silonorm.tasks.threshold import Threshold, at_threshold, fix_threshold


class Classification(Task):
    name = "classification"

    def loss(self, class_weights: Tensor | None = None) -> Loss:
        if self.own_loss or class_weights is None:
            return super().loss(class_weights)
        # PyTorch's own mean divides by the batch's weights, which undoes them in a batch without positives.
        total = partial(functional.cross_entropy, weight=class_weights, reduction="sum")
        return lambda logits, labels: total(logits, labels) / len(labels)

    def _mean_loss(self, own: Loss | None) -> Loss:
        return own or functional.cross_entropy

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

    def summand(self, counts: Tensors, classes: int) -> Tensors:
        return to_dense(counts, classes)

    def summand_layout(self, classes: int, replicates: int) -> Tensors:
        return dense_layout(classes, replicates)

    def from_sum(self, total: Tensors, classes: int) -> Tensors:
        return from_dense(total, classes)

    def resampled(self, counts: Tensors, classes: Sequence[str]) -> dict[str, np.ndarray]:
        images = counts["confusion"].sum(dim=1).numpy()
        return resampled_metrics(counts, classes, self.evaluation) | {"images": images}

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
