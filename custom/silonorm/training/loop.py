"""The one training loop. Each step's gradient is ∇loss + offset."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from silonorm.core.errors import RunError
from silonorm.core.tensors import Tensors
from silonorm.nn.roles import trainable_weights
from silonorm.training.optimizers import Optimizer, Stepper
from silonorm.training.schedule import rate_sum
from silonorm.training.settings import LocalSettings

AnyBatch = TypeVar("AnyBatch")
# About the square root of the smallest normal float32.
_NEGLIGIBLE_GRADIENT = 1e-19


class Diverged(RunError):
    def __init__(self, what: str) -> None:
        super().__init__(f"training diverged ({what} is not finite). Lower local.lr or server.lr.")


class Training(NamedTuple):
    steps: int
    mean_loss: float
    # A = Σ a_t in w₀ − w_E = Σ a_t·g_t, which holds for SGD with any rates and momentum.
    rate_sum: float


def train_locally(
    network: nn.Module,
    local: LocalSettings,
    batches: Iterable[AnyBatch],
    rates: Sequence[float],
    loss_of: Callable[[AnyBatch, int], Tensor],
    gradient_offset: Tensors,
    optimizer: Stepper | None = None,
) -> Training:
    """Without an `optimizer`, a new one starts with no momentum."""
    optimizer = optimizer or Optimizer(local.recipe, trainable_weights(network))
    shift_gradients = gradient_shift(network, gradient_offset)
    losses = []
    network.train().zero_grad()
    for step, (batch, rate) in enumerate(zip(batches, rates, strict=True)):
        loss = loss_of(batch, step)
        loss.backward()
        shift_gradients()
        optimizer.step(rate)
        losses.append(loss.detach())
    return Training(len(rates), float(torch.stack(losses).mean()), rate_sum(rates, local.momentum))


def without_tiny_gradients(outputs: Tensor) -> Tensor:
    """Those of an image that is surely right would run back as subnormal numbers, on which a CPU crawls."""
    if outputs.requires_grad:
        outputs.register_hook(lambda gradient: functional.hardshrink(gradient, _NEGLIGIBLE_GRADIENT))
    return outputs


def gradient_shift(network: nn.Module, offset: Tensors) -> Callable[[], None]:
    """A function that adds `offset` to the network's gradients."""
    by_name = dict(network.named_parameters())
    parameters = [by_name[name] for name in offset]
    # In each parameter's own memory layout, which the multi-tensor kernels need.
    offsets = [torch.empty_like(by_name[name]).copy_(tensor) for name, tensor in offset.items()]

    def gradient(parameter: Tensor) -> Tensor:
        # A parameter that this batch did not use still takes the offset, or option II would be wrong.
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        return parameter.grad

    def shift() -> None:
        if offsets:
            torch._foreach_add_(list(map(gradient, parameters)), offsets)

    return shift
