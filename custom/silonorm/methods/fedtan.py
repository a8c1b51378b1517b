"""FedTAN (Wang et al. 2023): in a round's first step, all sites normalise as one batch, layer by layer.

    forward     μ = Σ p_i·μ_i                σ² = Σ p_i·(σ_i² + μ_i²) − μ²
    backward    G_μ = Σ p_i·∂L_i/∂μ          G_σ² = Σ p_i·∂L_i/∂σ²
                site i goes on with  G_μ + 2·(μ_i − μ)·G_σ²  for μ_i  and  G_σ²  for σ_i²

The average of the sites' gradients is then the gradient of Σ p_i·L_i under the pooled statistics: that of the
joined batch, when p_i is the site's share of it. The round's other steps are FedAvg's.

The variance travels with the mean, so a BN layer costs two exchanges and not three, for the same result.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from silonorm.core.tensors import Tensors, as_group, layout_problem
from silonorm.methods.base import Method, ServerState
from silonorm.methods.plan import Kind, Plan, Sent, Setup, needs_replaceable_statistics
from silonorm.methods.workbench import ServerRound, Steps, Workbench
from silonorm.nn.norm.correction import update_running_statistics
from silonorm.nn.norm.normaliser import Normaliser, scale_and_shift
from silonorm.nn.roles import BatchNorm
from silonorm.training.loop import Training

_STATISTICS = "in mid-round, one batch's size, mean and mean square at each BN layer, and their gradients"


class JoinedStatistics(Method):
    """The exchanges, which lockstep takes up too."""

    def plan(self) -> Plan:
        return Plan(besides=Sent(_STATISTICS, Kind.UNCOVERED), needs=(_joinable_layers,))

    def train(self, site: Workbench, steps: Steps) -> Training:
        return super().train(site, replace(steps, normaliser=_Joined(site)))

    def question_layout(self, current: ServerRound, names: Iterable[str]) -> Tensors:
        layer, _, part = min(names, default="").rpartition("/")
        if layer not in current.setup.roles.batch_norms:
            return {}
        vector = torch.empty(current.setup.roles.batch_norms[layer], dtype=torch.float64)
        if part.endswith("gradient"):
            return as_group({"mean_gradient": vector, "var_gradient": vector}, layer)
        return as_group({"mean": vector, "square": vector, "count": torch.tensor(0)}, layer)

    def question_problem(self, current: ServerRound, exchange: int, tensors: Tensors) -> str | None:
        if not (expected := self.question_layout(current, tensors)):
            return "it holds neither the statistics of a BN layer nor their gradients"
        layer = min(expected).rpartition("/")[0]
        if (problem := layout_problem(tensors, expected)) or f"{layer}/count" not in tensors:
            return problem
        impossible = tensors[f"{layer}/square"].min() < 0 or tensors[f"{layer}/count"] < 1
        return f"{layer} has a negative square or an empty batch" if impossible else None


class FedTAN(JoinedStatistics):
    name: Literal["fedtan"] = "fedtan"
    choose_when = "when classes differ, local steps are few and the network between sites is fast"

    def plan(self) -> Plan:
        return replace(super().plan(), needs=(needs_replaceable_statistics,))

    def details(self, setup: Setup, state: ServerState) -> dict[str, Any]:
        return {"bn_layers": len(setup.roles.batch_norms)}


def _joinable_layers(setup: Setup, network: nn.Module) -> str | None:
    """A network without BN has nothing to join."""
    return needs_replaceable_statistics(setup, network) if setup.roles.batch_norms else None


class _Joined(Normaliser):
    def __init__(self, site: Workbench) -> None:
        self._site, self._is_first_step = site, True

    def begin_step(self, step: int) -> None:
        self._is_first_step = step == 0

    def takes(self, layer: BatchNorm) -> bool:
        return self._is_first_step and layer.training

    def forward(self, name: str, layer: BatchNorm, x: Tensor) -> Tensor:
        precise = x.to(torch.promote_types(x.dtype, torch.float32))
        own_var, own_mean = torch.var_mean(precise, [0, *range(2, x.dim())], correction=0)
        mean, var, count = _Pooled.apply(own_mean, own_var, x.numel() // x.shape[1], self._site, name)
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            update_running_statistics(layer, mean[None], (var * count / (count - 1).clamp_min(1))[None])
        per_channel = (-1, *[1] * (x.dim() - 2))
        scale, shift = scale_and_shift(layer, var)
        output = (precise - mean.view(per_channel)) * scale.view(per_channel)
        return (output + shift.view(per_channel)).to(x.dtype)


def _exchange(site: Workbench, layer: str, **parts: Tensor) -> list[Tensor]:
    asked = as_group(parts, layer)
    answer = site.exchange(asked)
    return [answer[name] for name in asked]


class _Pooled(torch.autograd.Function):
    """(μ_i, σ_i²) → (μ, σ²), by way of the server in both directions, in float64."""

    @staticmethod
    def forward(context: Any, mean: Tensor, var: Tensor, count: int, site: Workbench, layer: str) -> Any:
        own = {"mean": mean.double(), "square": var.double() + mean.double().square()}
        of_all, square, total = _exchange(site, layer, **own, count=torch.tensor(count))
        pooled_mean, total = of_all.to(mean, copy=True), total.to(mean, copy=True)
        context.site, context.layer, context.gap = site, layer, mean - pooled_mean
        context.mark_non_differentiable(total)
        return pooled_mean, (square - of_all.square()).clamp_min(0).to(var), total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        own = {"mean_gradient": gradients[0].double(), "var_gradient": gradients[1].double()}
        pooled = _exchange(context.site, context.layer, **own)
        of_mean, of_var = (each.to(context.gap, copy=True) for each in pooled)
        return of_mean + 2 * context.gap * of_var, of_var, None, None, None
