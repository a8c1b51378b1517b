"""`torch.optim`'s steps, with their state as named tensors, so that it can outlast a round.

g is first scaled down to norm `clip`, if it is longer
sgd      v ← momentum·v + g + weight_decay·w        w ← w − rate·v
adamw    Loshchilov and Hutter 2019, with β₁ = momentum

These are torch's functions and not its classes, which import its compiler: three seconds in each process.
"""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from silonorm.core.tensors import Tensors, plain_copy
from silonorm.nn.roles import Role, Roles
from silonorm.training.settings import Recipe, ServerSettings


class Stepper(Protocol):
    def step(self, rate: float) -> None:
        """Use the weights' gradients, and clear them."""


class Optimizer:
    def __init__(self, recipe: Recipe, weights: Tensors, state: Tensors | None = None) -> None:
        """It changes `weights` in place, and copies `state`."""
        self._recipe, self._weights = recipe, weights
        self._state: dict[str, Tensors] = {name: {} for name in weights}
        for key, value in (state or {}).items():
            name, _, entry = key.rpartition("/")
            # Moments must lie in memory as their weight does.
            place = torch.empty_like(value if entry == "step" else weights[name])
            self._state[name][entry] = place.copy_(value)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        recipe = self._recipe
        if recipe.clip:
            nn.utils.clip_grad_norm_(self._weights.values(), recipe.clip, foreach=True)
        gradients = {name: each.grad for name, each in self._weights.items() if each.grad is not None}
        weights, states = (
            [self._weights[name] for name in gradients],
            [self._state[name] for name in gradients],
        )
        (_sgd if recipe.kind == "sgd" else _adamw)(recipe, rate, weights, list(gradients.values()), states)
        for weight in weights:
            weight.grad = None

    def state(self) -> Tensors:
        """As `weight's name/entry`. Take no step after this."""
        return {
            f"{name}/{entry}": value.cpu().contiguous()
            for name, state in self._state.items()
            for entry, value in state.items()
        }


def _sgd(
    recipe: Recipe, rate: float, weights: list[Tensor], gradients: list[Tensor], states: list[Tensors]
) -> None:
    velocities = [state.get("momentum_buffer") for state in states]
    settings: dict[str, Any] = {"lr": rate, "momentum": recipe.momentum, "weight_decay": recipe.weight_decay}
    sgd(weights, gradients, velocities, dampening=0, nesterov=False, maximize=False, **settings)
    for state, velocity in zip(states, velocities, strict=True):
        if velocity is not None:
            state["momentum_buffer"] = velocity


def _adamw(
    recipe: Recipe, rate: float, weights: list[Tensor], gradients: list[Tensor], states: list[Tensors]
) -> None:
    for weight, state in zip(weights, states, strict=True):
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
    means, squares, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
    settings: dict[str, Any] = {"lr": rate, "beta1": recipe.momentum, "beta2": 0.999, "eps": 1e-8}
    # The fused kernel is several times faster on a CPU.
    settings |= {"weight_decay": recipe.weight_decay, "fused": all(each.is_cpu for each in weights) or None}
    adamw(weights, gradients, means, squares, [], steps, amsgrad=False, maximize=False, **settings)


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


# The seam between the sites' mean change Δ and the next global model.
#
# −Δ of the trainable weights is a gradient for a `torch.optim` optimiser (Reddi et al. 2021). All else, such as
# BN statistics, is an estimate and no step, so its Δ is added as it is.


class ServerOptimizer:
    def __init__(self, settings: ServerSettings, roles: Roles, state: Tensors) -> None:
        self._recipe = settings.recipe
        self._roles = roles
        # The optimiser's own, as `weight's name/entry`. It is part of the checkpoint.
        self.state = state

    @property
    def only_adds(self) -> bool:
        return self._recipe == ServerSettings().recipe

    def apply(self, model: Tensors, change: Tensors) -> Tensors:
        result = added(self._roles, model, change)
        descent = {
            name: -change[name] for name in self._roles.trainable if name in change and not self.only_adds
        }
        if descent:
            weights, state = stepped(self._recipe, model, descent, self.state, self._recipe.lr)
            self.state |= state
            result |= self._roles.with_aliases(weights)
        return result


def added(roles: Roles, model: Tensors, change: Tensors) -> Tensors:
    """w + Δ"""
    result = dict(model)
    for name, step in change.items():
        old = model[name]
        result[name] = old + (step if old.is_floating_point() else step.round().to(old.dtype))
        if roles.by_name[name] is Role.BN_VARIANCE:
            # Rounding, or a site's noise, can carry a small variance below zero.
            result[name].clamp_min_(torch.finfo(old.dtype).tiny)
    return result
