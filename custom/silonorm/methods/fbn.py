"""FBN and Hybrid BN, as we read them. Their global μ and σ² follow the activations x of all sites together.

    site     a_i = mean(x − μ)        b_i = mean((x − μ)²)
    server   a = Σ p_i·a_i            b = Σ p_i·b_i
             μ ← μ + ρ·a              σ² ← σ² + ρ·(b − a² − σ²)

b − a² holds the variance between the sites, which a mean of their own variances would lose. The weights are
averaged as in FedAvg.
"""

from collections import Counter
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from silonorm.core.tensors import Tensors, add, on_device, on_host
from silonorm.methods.base import Broadcast, Method, Records, ServerState, SiteState, Total, Update, tensors
from silonorm.methods.plan import Kind, Plan, Sent, Setup, Sharing, needs_replaceable_statistics, with_role
from silonorm.methods.workbench import ServerRound, Steps, Workbench
from silonorm.nn.norm.normaliser import Frozen, Normaliser, scale_and_shift
from silonorm.nn.roles import BN_STATISTICS, BatchNorm, batch_norm_layers

# As in Hybrid BN's code. Statistics that lag do not undo a growth of the weights.
POOLED_MOMENTS_CLIP = 10.0


class Up(Update):
    # a_i and b_i, as `layer.first` and `layer.second`.
    moments: Tensors = tensors()


class Site(SiteState):
    # Hybrid BN's α, by layer.
    factors: Tensors = tensors()


class FBN(Method):
    """Federated BatchNorm (Guerraoui et al. 2024, arXiv 2405.14670). The training batches give the moments.

        y = γ·(x − μ)/√(σ² + ε) + β        in training too, with the global μ and σ² as constants

    Departures: the paper takes one step a round, and ours may take many. Gradients are clipped, and the
    variance has no Bessel correction.
    """

    name: Literal["fbn"] = "fbn"
    statistics_rate: float = Field(0.5, gt=0, le=1)  # ρ

    records = Records(up=Up)
    choose_when = "as a rival to compare with, where classes differ between sites"

    def plan(self) -> Plan:
        what = "the mean and mean square of each BN channel"
        moments = Sent(what, Kind.UNCOVERED, lambda setup: Measuring().moments(setup, setup.roles.layout))
        sharing = Sharing("all weights", unsent=with_role(*BN_STATISTICS))
        return Plan(sharing, {"moments": moments}, needs=(needs_replaceable_statistics,))

    def site_step(self, site: Workbench, state: Any, down: Broadcast) -> SiteState:
        site.load(down.model)
        self.train(site, Steps(normaliser=(measuring := Measuring()), clip=POOLED_MOMENTS_CLIP))
        moments = measuring.moments(site.setup, down.model)
        site.send(Up(model_change=site.change_from(down.model), moments=moments))
        return state

    def server_step(self, current: ServerRound, state: Any, total: Total[Up]) -> ServerState:
        roles, moments, change = current.setup.roles, total.mean.moments, dict(total.mean.model_change)
        for layer in roles.batch_norms:
            first, var = moments[f"{layer}.first"], state.model[f"{layer}.running_var"]
            pooled_var = moments[f"{layer}.second"] - first.square()
            change[f"{layer}.running_mean"] = self.statistics_rate * first
            change[f"{layer}.running_var"] = self.statistics_rate * (pooled_var - var)
            change[f"{layer}.num_batches_tracked"] = torch.ones(())
        # A layer may be known under several names, and need not count its batches.
        change = roles.with_aliases({name: each for name, each in change.items() if name in state.model})
        return replace(state, model=current.optimizer.apply(state.model, change))


class HybridBN(FBN):
    """Chen et al. 2025, arXiv 2505.21877. A pass with the received model gives the moments. Training then has

        s = sigmoid(α)·s_batch + (1 − sigmoid(α))·s_global        for s = μ and s = σ²

    α has a value for each BN channel. It starts at 0, is trained with the weights, and stays at the site. The
    model is scored with the global statistics alone, so it is a plain BN network.

    Departure: no pass follows the last round, so the statistics are those of the model before it.
    """

    name: Literal["hybrid_bn"] = "hybrid_bn"  # type: ignore[assignment]
    # Its moments come from one pass of one model, so there is nothing to smooth.
    statistics_rate: float = Field(1.0, gt=0, le=1)
    samples: int | None = Field(128, ge=2)

    records = Records(site=Site, up=Up)
    choose_when = "as a rival to compare with, where classes differ between sites or batches are small"

    def site_step(self, site: Workbench, state: Site, down: Broadcast) -> Site:
        site.load(down.model)
        with torch.no_grad(), (measuring := _InEvaluation()).over(site.network.eval()):
            for batch in site.batches("train", drawn=self.samples):
                site.network(batch.inputs)
        hybrid = Hybrid(site.network, state.factors)
        trained = nn.Sequential(site.network)
        for place, factor in enumerate(hybrid.factors.values()):
            trained.register_parameter(f"factor_{place}", factor)
        self.train(site, Steps(normaliser=hybrid, network=trained, clip=POOLED_MOMENTS_CLIP))
        moments = measuring.moments(site.setup, down.model)
        site.send(Up(model_change=site.change_from(down.model), moments=moments))
        return Site(factors=on_host({name: each.detach() for name, each in hybrid.factors.items()}))


class Measuring(Frozen):
    """Normalises by the global statistics, and notes the moments about them."""

    def __init__(self) -> None:
        self._sums: Tensors = {}
        self._images: Counter[str] = Counter()

    def forward(self, name: str, layer: BatchNorm, x: Tensor) -> Tensor:
        assert layer.running_mean is not None
        var, mean = torch.var_mean(x.detach().to(layer.running_mean), [0, *range(2, x.dim())], correction=0)
        first = mean - layer.running_mean
        moments = {f"{name}.first": first, f"{name}.second": var + first.square()}
        self._sums = add(self._sums, moments, len(x))
        self._images.update(dict.fromkeys(moments, len(x)))
        return super().forward(name, layer, x)

    def moments(self, setup: Setup, model: Tensors) -> Tensors:
        """A layer that never ran gives those that change nothing."""
        idle: Tensors = {}
        for layer in setup.roles.batch_norms:
            var = model[f"{layer}.running_var"]
            idle |= {f"{layer}.first": torch.zeros_like(var), f"{layer}.second": var.clone()}
        return idle | {name: total / self._images[name] for name, total in on_host(self._sums).items()}


class _InEvaluation(Measuring):
    def takes(self, layer: BatchNorm) -> bool:
        return True


class Hybrid(Normaliser):
    def __init__(self, network: nn.Module, factors: Tensors) -> None:
        like = next(network.parameters())
        placed = on_device(factors, like.device, copy=True)
        self.factors = {
            name: nn.Parameter(placed.get(name, like.new_zeros(layer.num_features)).to(like))
            for name, layer in batch_norm_layers(network).items()
        }

    def forward(self, name: str, layer: BatchNorm, x: Tensor) -> Tensor:
        assert layer.running_mean is not None and layer.running_var is not None
        precise, share = x.to(layer.running_mean), self.factors[name].sigmoid()
        per_channel, others = (-1, *[1] * (x.dim() - 2)), [0, *range(2, x.dim())]
        own_mean = precise.mean(others)
        centred = precise - own_mean.view(per_channel)
        var = layer.running_var.lerp(centred.square().mean(others), share)
        scale, bias = scale_and_shift(layer, var)
        shift = (1 - share) * (own_mean - layer.running_mean) * scale + bias
        return torch.addcmul(shift.view(per_channel), centred, scale.view(per_channel)).to(x.dtype)
