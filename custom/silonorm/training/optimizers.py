"""Optimisers that are stated whole, with their state as named tensors, so that it can outlast a round.

    g is first scaled down to norm `clip`, if it is longer
    sgd      v ← momentum·v + g + weight_decay·w        w ← w − rate·v
    adamw    Loshchilov and Hutter 2019, with β₁ = momentum

The rules call torch's functions and not its classes, which import its compiler: three seconds a process.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from silonorm.core.tensors import Tensors, as_group, pick, plain_copy
from silonorm.nn.roles import Role, Roles, trainable_weights
from silonorm.training.settings import LocalSettings, ServerSettings


@dataclass(frozen=True)
class Rule(ABC):
    momentum: float
    weight_decay: float

    name: ClassVar[str]
    # Whether other machines that take the same steps stay within rounding of each other. A rule that rests
    # on an eigendecomposition, say, does not.
    replayable: ClassVar[bool] = False

    @abstractmethod
    def step(self, weights: Tensors, gradient: Tensors, state: dict[str, Tensors], rate: float) -> None:
        """Change the weights in place, and each one's state: named tensors of any shape, at first none."""


class SGD(Rule):
    name, replayable = "sgd", True

    def step(self, weights: Tensors, gradient: Tensors, state: dict[str, Tensors], rate: float) -> None:
        velocities = [state[name].get("momentum_buffer") for name in weights]
        keys: dict[str, Any] = {"lr": rate, "momentum": self.momentum, "weight_decay": self.weight_decay}
        keys |= {"dampening": 0, "nesterov": False, "maximize": False}
        sgd(list(weights.values()), list(gradient.values()), velocities, **keys)
        for name, velocity in zip(weights, velocities, strict=True):
            if velocity is not None:
                state[name]["momentum_buffer"] = velocity


class AdamW(Rule):
    name, replayable = "adamw", True

    def step(self, weights: Tensors, gradient: Tensors, state: dict[str, Tensors], rate: float) -> None:
        own = [state[name] for name in weights]
        for entries, weight in zip(own, weights.values(), strict=True):
            if not entries:
                entries["step"] = torch.zeros((), dtype=torch.float32)
                entries |= {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
        means, squares, steps = ([each[key] for each in own] for key in ("exp_avg", "exp_avg_sq", "step"))
        keys: dict[str, Any] = {"lr": rate, "beta1": self.momentum, "beta2": 0.999, "eps": 1e-8}
        keys |= {"weight_decay": self.weight_decay, "amsgrad": False, "maximize": False}
        # The fused kernel is several times faster on a CPU.
        fused = all(weight.is_cpu for weight in weights.values()) or None
        adamw(list(weights.values()), list(gradient.values()), means, squares, [], steps, fused=fused, **keys)


RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (SGD, AdamW)}


class Group(NamedTuple):
    """The weights of one role, such as the head's or the matrices, and how they are stepped."""

    rule: Rule
    holds: Callable[[str, Tensor], bool] = lambda name, weight: True
    # The group's learning rate over the optimiser's.
    rate_factor: float = 1.0


class OptimizerSpec(NamedTuple):
    """An optimiser, with nothing left to choose. A weight belongs to the first group that holds it."""

    groups: tuple[Group, ...]
    lr: float
    clip: float | None = None

    def summary(self) -> dict[str, Any]:
        """As results state it, by the last group, which holds all that the others leave."""
        rule = self.groups[-1].rule
        return {"kind": rule.name, "lr": self.lr, **vars(rule), "clip": self.clip}


def local_spec(local: LocalSettings) -> OptimizerSpec:
    momentum = local.momentum if local.optimizer == "sgd" else local.beta1
    return OptimizerSpec((Group(RULES[local.optimizer](momentum, local.weight_decay)),), local.lr, local.clip)


def server_spec(server: ServerSettings) -> OptimizerSpec:
    return OptimizerSpec((Group(RULES[server.optimizer](server.momentum, server.weight_decay)),), server.lr)


class Optimizer:
    def __init__(self, spec: OptimizerSpec, weights: Tensors, state: Tensors) -> None:
        """It changes `weights` in place, and copies `state`."""
        self._spec, self._weights = spec, weights
        self._state: dict[str, Tensors] = {name: {} for name in weights}
        for key, value in state.items():
            name, _, entry = key.rpartition("/")
            # Fused kernels need a moment to lie in memory as its weight does, and `step` on the CPU.
            like = weights[name] if value.shape == weights[name].shape else value
            device = "cpu" if entry == "step" else weights[name].device
            self._state[name][entry] = torch.empty_like(like, dtype=value.dtype, device=device).copy_(value)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        if self._spec.clip:
            nn.utils.clip_grad_norm_(self._weights.values(), self._spec.clip, foreach=True)
        left = {name: weight.grad for name, weight in self._weights.items() if weight.grad is not None}
        for rule, holds, rate_factor in self._spec.groups:
            if gradient := {name: left.pop(name) for name in list(left) if holds(name, self._weights[name])}:
                rule.step(pick(self._weights, gradient), gradient, self._state, rate * rate_factor)
        for weight in self._weights.values():
            weight.grad = None

    def state(self) -> Tensors:
        """As `weight's name/entry`. Take no step after this."""
        entries = (entry for name, state in self._state.items() for entry in as_group(state, name).items())
        return {key: value.cpu().contiguous() for key, value in entries}


def local_optimizer(local: LocalSettings, network: nn.Module, state: Tensors) -> Optimizer:
    return Optimizer(local_spec(local), trainable_weights(network), state)


def stepped(
    spec: OptimizerSpec, model: Tensors, gradient: Tensors, state: Tensors, rate: float
) -> tuple[Tensors, Tensors]:
    """The weights that have a gradient, and the optimiser's state, after one step. No argument changes."""
    weights = {name: plain_copy(model[name]) for name in gradient}
    for name, weight in weights.items():
        weight.grad = plain_copy(gradient[name]) if spec.clip else gradient[name].contiguous()
    optimizer = Optimizer(spec, weights, state)
    optimizer.step(rate)
    return weights, optimizer.state()


class ServerOptimizer:
    """From the sites' mean change Δ to the next global model.

    −Δ of the trainable weights is a gradient for an optimiser (Reddi et al. 2021). All else, such as BN
    statistics, is an estimate and no step, so its Δ is added as it is.
    """

    def __init__(self, settings: ServerSettings, roles: Roles, state: Tensors) -> None:
        self._spec, self._roles = server_spec(settings), roles
        self.only_adds = self._spec == server_spec(ServerSettings())
        # It is part of the checkpoint.
        self.state = state

    def apply(self, model: Tensors, change: Tensors) -> Tensors:
        result = added(self._roles, model, change)
        trained = [name for name in self._roles.trainable if name in change]
        if self.only_adds or not trained:
            return result
        descent = {name: -change[name] for name in trained}
        weights, state = stepped(self._spec, model, descent, self.state, self._spec.lr)
        self.state |= state
        return result | self._roles.with_aliases(weights)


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
