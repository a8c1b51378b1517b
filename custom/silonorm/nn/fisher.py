"""The diagonal of the empirical Fisher information.

    F = (1/n)·Σ_j (∇_w log p(y_j | x_j, w))²

Each sample's gradient is squared before the mean is taken. The square of a batch's mean gradient is another
quantity, which vanishes at a minimum.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from silonorm.core.tensors import Tensors
from silonorm.nn.memory import MIB, measure_memory

# For the gradients and activations of the samples that are in flight together.
MEMORY_BUDGET = 256 * MIB
_MOST_AT_ONCE = 128
_FEW = 8


def diagonal_fisher(network: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> Tensors:
    """F by trainable parameter, on the CPU, from (inputs, labels). BN uses its running statistics."""
    network.eval()
    weights = {
        name: tensor.detach().contiguous()
        for name, tensor in network.named_parameters()
        if tensor.requires_grad
    }
    totals = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    seen = 0
    for inputs, labels in _regrouped(network, batches):
        _add_squares(totals, _per_sample_gradients(network, weights, inputs, labels))
        seen += len(labels)
    return {name: total.div_(max(seen, 1)).cpu() for name, total in totals.items()}


def samples_at_once(network: nn.Module, inputs: Tensor) -> int:
    need = measure_memory(network, inputs)
    return min(max(1, MEMORY_BUDGET // (2 * need.trainable + need.per_sample)), _MOST_AT_ONCE)


def _regrouped(
    network: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]
) -> Iterator[tuple[Tensor, Tensor]]:
    """The same samples in groups that fill the budget, since each call of vmap has a fixed cost."""
    group: list[tuple[Tensor, Tensor]] = []
    at_once = 0
    for inputs, labels in batches:
        at_once = at_once or samples_at_once(network, inputs[:1])
        for sample in zip(inputs, labels, strict=True):
            group.append(sample)
            if len(group) == at_once:
                yield _stacked(group)
                group = []
    if group:
        yield _stacked(group)


def _stacked(samples: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    inputs, labels = zip(*samples, strict=True)
    return torch.stack(inputs).contiguous(), torch.stack(labels)


def _per_sample_gradients(network: nn.Module, weights: Tensors, inputs: Tensor, labels: Tensor) -> Tensors:
    # Each place once: functional_call does not restore a module that it reaches by two paths.
    first_names = {parameter: name for name, parameter in network.named_parameters()}
    places = {
        place: first_names[parameter]
        for path, module in network.named_modules()
        for place, parameter in module.named_parameters(path, recurse=False, remove_duplicate=False)
        if parameter.requires_grad
    }

    def loss(weights: Tensors, image: Tensor, label: Tensor) -> Tensor:
        placed = {place: weights[name] for place, name in places.items()}
        logits = torch.func.functional_call(network, placed, image[None], tie_weights=False)
        return functional.cross_entropy(logits, label[None])

    try:
        return torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))(weights, inputs, labels)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        # vmap cannot follow a module that branches on its input's values or has its own autograd function.
        tracked = {name: tensor.detach().requires_grad_() for name, tensor in weights.items()}
        rows = [
            torch.autograd.grad(loss(tracked, image, label), list(tracked.values()), materialize_grads=True)
            for image, label in zip(inputs, labels, strict=True)
        ]
        return dict(zip(weights, map(torch.stack, zip(*rows, strict=True)), strict=True))


def _add_squares(totals: Tensors, gradients: Tensors) -> None:
    for name, per_sample in gradients.items():
        if len(per_sample) > _FEW:
            totals[name] += per_sample.square().sum(dim=0)
            continue
        # A model of which so few samples fit is large, and this makes no copy of its gradients.
        for gradient in per_sample:
            totals[name].addcmul_(gradient, gradient)
