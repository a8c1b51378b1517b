"""The one local training loop.

g = ∇loss + offset,  scaled down to norm `clip` if it is longer
v ← momentum·v + g + weight_decay·w          v starts each round at zero
w ← w − lr_t·v
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from silonorm.core.errors import RunError
from silonorm.core.tensors import Tensors
from silonorm.methods.interface import Training
from silonorm.study.schema import LocalSettings
from silonorm.training.schedule import rate_sum

AnyBatch = TypeVar("AnyBatch")


class Diverged(RunError):
    def __init__(self, what: str) -> None:
        super().__init__(f"training diverged ({what} is not finite). Lower local.lr, or set local.clip.")


def train_locally(
    network: nn.Module,
    local: LocalSettings,
    batches: Iterable[AnyBatch],
    rates: Sequence[float],
    loss_of: Callable[[AnyBatch, int], Tensor],
    gradient_offset: Tensors,
) -> Training:
    parameters = {name: tensor for name, tensor in network.named_parameters() if tensor.requires_grad}
    corrected = [parameters[name] for name in gradient_offset]
    trained = list(parameters.values())
    # In each parameter's own memory layout, which the multi-tensor kernels need.
    offsets = [torch.empty_like(parameters[name]).copy_(offset) for name, offset in gradient_offset.items()]
    descend = (_adam if local.optimizer == "adam" else _sgd)(trained, local)
    losses = []
    network.train()
    for step, (batch, rate) in enumerate(zip(batches, rates, strict=True)):
        for parameter in trained:
            parameter.grad = None
        loss = loss_of(batch, step)
        loss.backward()
        with torch.no_grad():
            if offsets:
                torch._foreach_add_([_gradient(parameter) for parameter in corrected], offsets)
            if local.clip:
                nn.utils.clip_grad_norm_(trained, local.clip, foreach=True)
            descend(rate)
        losses.append(loss.detach())
    network.zero_grad()
    return Training(len(rates), float(torch.stack(losses).mean()), rate_sum(list(rates), local.momentum))


def _gradient(parameter: Tensor) -> Tensor:
    """A parameter that this batch did not use still takes the correction, or option II would be wrong."""
    gradient = parameter.grad
    if gradient is None:
        gradient = parameter.grad = torch.zeros_like(parameter)
    elif gradient.stride() != parameter.stride():
        # The fused kernel pairs values by their place in memory.
        gradient = parameter.grad = torch.empty_like(parameter).copy_(gradient)
    return gradient


def _sgd(parameters: Sequence[Tensor], local: LocalSettings) -> Callable[[float], None]:
    # The functional form, because building an Optimizer imports the compiler: seconds, in every process.
    velocities = {parameter: torch.zeros_like(parameter) for parameter in parameters if local.momentum}
    # On a CPU the fused kernel can be ten times slower than a loop over the tensors.
    fused = any(parameter.device.type != "cpu" for parameter in parameters)

    def descend(rate: float) -> None:
        used = [parameter for parameter in parameters if parameter.grad is not None]
        sgd(
            used,
            [_gradient(parameter) for parameter in used],
            [velocities.get(parameter) for parameter in used],
            fused=fused,
            foreach=False,
            lr=rate,
            momentum=local.momentum,
            weight_decay=local.weight_decay,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )

    return descend


def _adam(parameters: Sequence[Tensor], local: LocalSettings) -> Callable[[float], None]:
    optimizer = torch.optim.AdamW(parameters, weight_decay=local.weight_decay)

    def descend(rate: float) -> None:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()

    return descend
