"""The seam for what is predicted. Methods, sites and the server know no more of it than this."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from silonorm.core.tensors import Tensors
from silonorm.data.dataset import Split
from silonorm.tasks.threshold import Threshold

# The mean over a batch, from the network's outputs and the targets.
Loss = Callable[[Tensor, Tensor], Tensor]


class Task(Protocol):
    def loss(self, class_weights: Tensor | None = None) -> Loss: ...

    def predictions(self, outputs: Tensor) -> Tensor: ...

    def counts(self, predictions: np.ndarray, split: Split, replicates: int, seed: int) -> Tensors:
        """All that leaves a site of its predictions. Counts add up across sites."""

    def counts_problem(self, counts: Tensors, classes: int, replicates: int) -> str | None: ...

    def total(self, counts: Iterable[Tensors]) -> Tensors: ...

    def summand(self, counts: Tensors, classes: int) -> Tensors:
        """The counts as tensors that can be added blindly: in the same layout at every site."""

    def summand_layout(self, classes: int, replicates: int) -> Tensors: ...

    def from_sum(self, total: Tensors, classes: int) -> Tensors: ...

    def metrics(self, counts: Tensors, classes: Sequence[str]) -> dict[str, dict[str, Any]]: ...

    def threshold(self, validation: Tensors, classes: Sequence[str]) -> Threshold | None: ...

    def test_metrics(
        self, counts: Tensors, classes: Sequence[str], threshold: Threshold | None
    ) -> dict[str, dict[str, Any]]:
        """`metrics`, and those that only the final test needs."""

    def calibration(self, counts: Tensors, classes: Sequence[str]) -> dict[str, Any]: ...
