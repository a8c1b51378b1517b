"""The diagonal of the empirical Fisher information.

    F = (1/n)·Σ_j (∇_w log p(y_j | x_j, w))²

Each sample's gradient is squared before the mean is taken. The square of a batch's mean gradient is another
quantity, which vanishes at a minimum.
"""

from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional

from silonorm.core.tensors import Tensors
from silonorm.nn.memory import MIB, measure_memory
from silonorm.nn.per_sample import Loss, per_sample_gradients
from silonorm.nn.roles import trainable_weights

# For the gradients and activations of the samples that are in flight together.
MEMORY_BUDGET = 256 * MIB
_MOST_AT_ONCE = 128
_FEW = 8


def diagonal_fisher(
    network: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], loss: Loss = functional.cross_entropy
) -> Tensors:
    """F by trainable parameter, on the CPU, from (inputs, labels), with `loss` as −log p.

    BN uses its running statistics.
    """
    network.eval()
    totals = {name: tensor.new_zeros(tensor.shape) for name, tensor in trainable_weights(network).items()}
    samples = (sample for batch in batches for sample in zip(*batch, strict=True))
    seen = at_once = 0
    for first in samples:
        # Groups that fill the budget, whatever the batches' size, since each call of vmap has a fixed cost.
        at_once = at_once or _samples_at_once(network, first[0][None])
        inputs, labels = map(torch.stack, zip(first, *islice(samples, at_once - 1), strict=True))
        _add_squares(totals, per_sample_gradients(network, inputs, labels, loss))
        seen += len(labels)
    return {name: total.div_(max(seen, 1)).cpu() for name, total in totals.items()}


def _samples_at_once(network: nn.Module, inputs: Tensor) -> int:
    need = measure_memory(network, inputs)
    return min(max(1, MEMORY_BUDGET // (2 * need.trainable + need.per_sample)), _MOST_AT_ONCE)


def _add_squares(totals: Tensors, gradients: Tensors) -> None:
    for name, per_sample in gradients.items():
        if len(per_sample) > _FEW:
            totals[name] += per_sample.square().sum(dim=0)
            continue
        # A model of which so few samples fit is large, and this makes no copy of its gradients.
        for gradient in per_sample:
            totals[name].addcmul_(gradient, gradient)
