"""Hybrid BN (Chen et al. 2025, arXiv 2505.21877), as we read it.

    site     first a pass with the received model, which measures the moments
             then training with   s = sigmoid(α)·s_batch + (1 − sigmoid(α))·s_global      for s = μ and s = σ²
    server   the global μ and σ² follow the pooled moments

α has a value for each BN channel. It starts at 0, is trained with the weights, and stays at the site. The
model is scored with the global statistics alone, so it is a plain BN network.

Departure: there is no further pass after the last round, so the statistics are those of the model before it.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from silonorm.core.tensors import Tensors, plain_copy
from silonorm.methods.parts.pooled_moments import CLIP, Measuring, PoolingMoments, Up
from silonorm.methods.records import Broadcast, Records, SiteState, tensors
from silonorm.methods.workbench import Steps, Workbench
from silonorm.nn.norm.normaliser import Normaliser, scale_and_shift
from silonorm.nn.roles import BatchNorm, batch_norm_layers


class Site(SiteState):
    # α, by layer.
    factors: Tensors = tensors()


class HybridBN(PoolingMoments):
    name: Literal["hybrid_bn"] = "hybrid_bn"
    # Its moments come from one pass of one model, so there is nothing to smooth.
    statistics_rate: float = Field(1.0, gt=0, le=1)
    # At most this many images, drawn anew each round, measure the moments. None: all.
    samples: int | None = Field(128, ge=2)

    records = Records(site=Site, up=Up)
    choose_when = "as a rival to compare with, where classes differ between sites or batches are small"

    def site_step(self, site: Workbench, state: Site, down: Broadcast) -> Site:
        site.load(down.model)
        with torch.no_grad(), (measuring := _InEvaluation()).over(site.network.eval()):
            for batch in site.batches("train", drawn=self.samples):
                site.network(batch.inputs)
        hybrid = Hybrid(site.network, state.factors)
        self.train(site, Steps(normaliser=hybrid, network=_WithFactors(site.network, hybrid), clip=CLIP))
        moments = measuring.moments(site.setup, down.model)
        site.send(Up(model_change=site.change_from(down.model), moments=moments))
        return Site(factors={name: plain_copy(factor) for name, factor in hybrid.factors.items()})


class Hybrid(Normaliser):
    def __init__(self, network: nn.Module, factors: Tensors) -> None:
        like = next(network.parameters())
        self.factors = {
            name: nn.Parameter(factors.get(name, torch.zeros(layer.num_features)).to(like, copy=True))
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


class _InEvaluation(Measuring):
    def takes(self, layer: BatchNorm) -> bool:
        return True


class _WithFactors(nn.Sequential):
    """The network, with α among its parameters."""

    def __init__(self, network: nn.Module, hybrid: Hybrid) -> None:
        super().__init__(network)
        for place, factor in enumerate(hybrid.factors.values()):
            self.register_parameter(f"factor_{place}", factor)
