"""FedTAN (Wang et al. 2023): in each round's first step, all sites normalise as one batch, layer by layer.

    forward     μ = Σ p_i·μ_i                σ² = Σ p_i·(σ_i² + (μ_i − μ)²)
    backward    G_μ = Σ p_i·∂L_i/∂μ          G_σ² = Σ p_i·∂L_i/∂σ²
                site i goes on with  G_μ + 2·(μ_i − μ)·G_σ²  for μ_i  and  G_σ²  for σ_i²

The average of the sites' gradients is then the gradient of Σ p_i·L_i under the pooled statistics: that of the
joined batch, when p_i is the site's share of it. The round's other steps are FedAvg's.

The variance travels with the mean, so a BN layer costs two exchanges and not three, for the same result.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from silonorm.core.tensors import Tensors, weighted_sum
from silonorm.methods.base import Method
from silonorm.methods.interface import Batch, ServerRound, Setup, Workbench
from silonorm.methods.state import ServerState, in_group
from silonorm.nn.norm.correction import update_running_statistics
from silonorm.nn.norm.overrides import forwards_replaced, override_problems
from silonorm.nn.roles import BatchNorm, batch_norm_layers

# A question holds one of these sets, each name as `layer/name`.
_FORWARD = {"mean", "var", "count"}
_BACKWARD = {"mean_gradient", "var_gradient"}


class FedTAN(Method):
    name: Literal["fedtan"] = "fedtan"

    shares = "all weights and BN statistics; one batch's statistics and their gradients, layer by layer"
    choose_when = "when classes differ, local steps are few and the network between sites is fast"
    needs_batch_norm = True
    exchanges = True
    unprotectable_because = "it also sends one batch's statistics and their gradients in mid-round"

    def problems(self, network: nn.Module, setup: Setup) -> list[str]:
        return super().problems(network, setup) + override_problems(network, self.name)

    def train(self, site: Workbench) -> None:
        layers = batch_norm_layers(site.network)
        joined = {layer: partial(_normalise_as_one, site, name, layer) for name, layer in layers.items()}

        def loss(batch: Batch, step: int) -> Tensor:
            # Not sooner: a network that saves memory runs layers again in the first backward pass.
            if step == 1:
                first_step.close()
            return site.loss(site.network(batch.inputs), batch.labels)

        with ExitStack() as first_step:
            first_step.enter_context(forwards_replaced(joined))
            site.train(loss=loss)

    def question_problem(self, current: ServerRound, exchange: int, tensors: Tensors) -> str | None:
        layer = _layer_of(tensors)
        parts = in_group(tensors, layer)
        channels = current.setup.roles.batch_norms.get(layer)
        if channels is None or len(parts) != len(tensors) or parts.keys() not in (_FORWARD, _BACKWARD):
            return "it holds neither the statistics of one BN layer nor their gradients"
        for part, tensor in parts.items():
            shape = () if part == "count" else (channels,)
            if tensor.shape != shape or tensor.dtype != torch.float64:
                return f"{layer}/{part} is not float64 of shape {shape}"
        if parts.keys() == _FORWARD and (parts["var"].min() < 0 or parts["count"] < 1):
            return f"{layer} has a negative variance or an empty batch"
        return None

    def answer(
        self, current: ServerRound, state: ServerState, questions: Mapping[str, Tensors]
    ) -> tuple[ServerState, dict[str, Tensors]]:
        # A network that skips layers at random can bring sites to different layers.
        alike: defaultdict[frozenset[str], list[str]] = defaultdict(list)
        for site, tensors in questions.items():
            alike[frozenset(tensors)].append(site)
        answers: dict[str, Tensors] = {}
        for sites in alike.values():
            layer = _layer_of(questions[sites[0]])
            present = sum(current.weights[site] for site in sites)
            terms = [(current.weights[site] / present, in_group(questions[site], layer)) for site in sites]
            answers |= dict.fromkeys(sites, _pool(terms))
        return state, answers

    def details(self, setup: Setup, state: ServerState) -> dict[str, Any]:
        return {"bn_layers": len(setup.roles.batch_norms)}


def _layer_of(question: Tensors) -> str:
    return next(iter(question), "").rpartition("/")[0]


def _pool(terms: list[tuple[float, Tensors]]) -> Tensors:
    pooled = weighted_sum(terms)
    if pooled.keys() == _FORWARD:
        pooled["var"] += sum(weight * (own["mean"] - pooled["mean"]).square() for weight, own in terms)
        pooled["count"] = torch.stack([own["count"] for _, own in terms]).sum()
    return pooled


def _exchange(site: Workbench, layer: str, like: Tensor, **parts: Tensor) -> Tensors:
    answer = site.exchange({f"{layer}/{part}": tensor.cpu().double() for part, tensor in parts.items()})
    return {part: tensor.to(like, copy=True) for part, tensor in answer.items()}


class _Pooled(torch.autograd.Function):
    """(μ_i, σ_i²) → (μ, σ²), by way of the server in both directions."""

    @staticmethod
    def forward(
        context: Any, mean: Tensor, var: Tensor, count: int, site: Workbench, layer: str
    ) -> tuple[Tensor, Tensor, Tensor]:
        pooled = _exchange(site, layer, mean, mean=mean, var=var, count=torch.tensor(count))
        context.site, context.layer, context.gap = site, layer, mean - pooled["mean"]
        context.mark_non_differentiable(pooled["count"])
        return pooled["mean"], pooled["var"], pooled["count"]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        pooled = _exchange(
            context.site, context.layer, context.gap, mean_gradient=gradients[0], var_gradient=gradients[1]
        )
        of_var = pooled["var_gradient"]
        return pooled["mean_gradient"] + 2 * context.gap * of_var, of_var, None, None, None


def _normalise_as_one(site: Workbench, name: str, layer: BatchNorm, x: Tensor) -> Tensor:
    if not layer.training:
        return BatchNorm.forward(layer, x)
    precise = x.to(torch.promote_types(x.dtype, torch.float32))
    own_var, own_mean = torch.var_mean(precise, [0, *range(2, x.dim())], correction=0)
    mean, var, count = _Pooled.apply(own_mean, own_var, x.numel() // x.shape[1], site, name)
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        update_running_statistics(layer, mean[None], (var * count / (count - 1).clamp_min(1))[None])
    per_channel = (-1, *[1] * (x.dim() - 2))
    scale = (var + layer.eps).rsqrt() * (1 if layer.weight is None else layer.weight)
    output = (precise - mean.view(per_channel)) * scale.view(per_channel)
    return (output if layer.bias is None else output + layer.bias.view(per_channel)).to(x.dtype)
