"""`torch.optim` optimisers whose state is named tensors, so that it can outlast a round.

g is first scaled down to norm `clip`, if it is longer
sgd      v ← momentum·v + g + weight_decay·w        w ← w − rate·v
adamw    Loshchilov and Hutter 2019, with β₁ = momentum
"""

from typing import Protocol

import torch
from torch import nn

from silonorm.core.tensors import Tensors, plain_copy
from silonorm.training.settings import Recipe


class Stepper(Protocol):
    def step(self, rate: float) -> None:
        """Use the weights' gradients, and clear them."""


class Optimizer:
    def __init__(self, recipe: Recipe, weights: Tensors, state: Tensors | None = None) -> None:
        """It changes `weights` in place, and copies `state`."""
        self._clip, self._weights = recipe.clip, weights
        tensors, decay = list(weights.values()), recipe.weight_decay
        self._torch = (
            torch.optim.SGD(tensors, momentum=recipe.momentum, weight_decay=decay)
            if recipe.kind == "sgd"
            # The fused kernel is several times faster on a CPU.
            else torch.optim.AdamW(
                tensors, betas=(recipe.momentum, 0.999), weight_decay=decay, fused=tensors[0].is_cpu or None
            )
        )
        for key, value in (state or {}).items():
            name, _, entry = key.rpartition("/")
            # Moments must lie in memory as their weight does.
            place = torch.empty_like(value if entry == "step" else weights[name])
            self._torch.state[weights[name]][entry] = place.copy_(value)

    def step(self, rate: float) -> None:
        if self._clip:
            nn.utils.clip_grad_norm_(self._weights.values(), self._clip, foreach=True)
        self._torch.param_groups[0]["lr"] = rate
        self._torch.step()
        self._torch.zero_grad()

    def state(self) -> Tensors:
        """As `weight's name/entry`. Take no step after this."""
        return {
            f"{name}/{entry}": value.cpu().contiguous()
            for name, weight in self._weights.items()
            for entry, value in self._torch.state[weight].items()
        }


class GradientOnly:
    """Leaves the weights alone and keeps their gradient, for an optimiser that is somewhere else."""

    def __init__(self, weights: Tensors) -> None:
        self._weights = weights
        self.gradient: Tensors = {}

    def step(self, rate: float) -> None:
        for name, weight in self._weights.items():
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            self.gradient[name], weight.grad = gradient.cpu().contiguous(), None


def stepped(
    recipe: Recipe, model: Tensors, gradient: Tensors, state: Tensors, rate: float
) -> tuple[Tensors, Tensors]:
    """The weights that have a gradient, and the optimiser's state, after one step. No argument changes."""
    weights = {name: plain_copy(model[name]) for name in gradient}
    for name, weight in weights.items():
        weight.grad = plain_copy(gradient[name]) if recipe.clip else gradient[name].contiguous()
    optimizer = Optimizer(recipe, weights, state)
    optimizer.step(rate)
    return weights, optimizer.state()
