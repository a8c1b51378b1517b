"""Batch normalisation whose statistics are corrected towards those of all sites.

With s = (μ, σ²) the batch's statistics, k_i the site's variate and k the global one:

additive (Quintana et al. 2024, arXiv 2410.03281)
    μ̃ = μ − k_i.mean + k.mean        σ̃² = max(σ² − k_i.var + k.var, σ²_th)
    y = γ·(x − μ̃)/√(σ̃² + ε) + β      gradients flow through μ and σ²

renormalised (ours; related to Batch Renormalization, Ioffe 2017)
    r = √((k_i.var + ε)/(k.var + ε))     d = (k_i.mean − k.mean)/√(k.var + ε)
    y = γ·(x̂·r + d) + β                  x̂ is the ordinary batch-normalised input

The two agree when s = k_i. When k_i is stale, the second stays bounded and the first does not.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from silonorm.nn.roles import BatchNorm

# Recorded batches are folded into the averages this often, so long rounds need no more memory.
_FOLD_EVERY = 128


class Statistics(NamedTuple):
    """Per-channel mean and biased variance; leading dimensions, if any, count batches."""

    mean: Tensor
    var: Tensor


class Correction:
    """No correction: plain BN. The subclasses are the two forms."""

    def corrected(self, batch: Statistics) -> Statistics:
        """The statistics that the layer in effect normalises with."""
        return batch

    def affine(self, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        return weight, bias

    def normalise(self, x: Tensor, layer: BatchNorm) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the batch's mean and its unbiased variance."""
        # With momentum 1 the native kernel leaves the batch's statistics here, at no extra cost.
        dtype = torch.promote_types(x.dtype, torch.float32)
        mean, unbiased_var = x.new_zeros((2, layer.num_features), dtype=dtype)
        weight, bias = self.affine(layer.weight, layer.bias)
        return (
            functional.batch_norm(x, mean, unbiased_var, weight, bias, True, 1.0, layer.eps),
            mean,
            unbiased_var,
        )


class Renormalised(Correction):
    def __init__(self, site: Statistics, pooled: Statistics, eps: float) -> None:
        self.eps = eps
        self.r = ((site.var + eps) / (pooled.var + eps)).sqrt()
        self.d = (site.mean - pooled.mean) / (pooled.var + eps).sqrt()

    def corrected(self, batch: Statistics) -> Statistics:
        # σ̃ = σ/r and μ̃ = μ − d·σ̃
        deviation = (batch.var + self.eps).sqrt() / self.r
        return Statistics(batch.mean - self.d * deviation, (deviation.square() - self.eps).clamp_min(0))

    def affine(self, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if weight is None:
            return self.r, self.d
        return weight * self.r, weight * self.d if bias is None else torch.addcmul(bias, weight, self.d)


class Additive(Correction):
    def __init__(self, site: Statistics, pooled: Statistics, variance_floor: float) -> None:
        self.offset = Statistics(pooled.mean - site.mean, pooled.var - site.var)
        self.variance_floor = variance_floor

    def corrected(self, batch: Statistics) -> Statistics:
        return Statistics(
            batch.mean + self.offset.mean, (batch.var + self.offset.var).clamp_min(self.variance_floor)
        )

    def normalise(self, x: Tensor, layer: BatchNorm) -> tuple[Tensor, Tensor, Tensor]:
        precise = x.to(self.offset.mean.dtype)
        var, mean = torch.var_mean(precise, [0, *range(2, x.dim())], correction=0)
        corrected = self.corrected(Statistics(mean, var))
        scale = (corrected.var + layer.eps).rsqrt()
        if layer.weight is not None:
            scale = scale * layer.weight
        shift = -corrected.mean * scale if layer.bias is None else layer.bias - corrected.mean * scale
        per_channel = (-1, *[1] * (x.dim() - 2))
        output = torch.addcmul(shift.view(per_channel), precise, scale.view(per_channel))
        count = x.numel() // x.shape[1]
        return output.to(x.dtype), mean.detach(), var.detach() * (count / (count - 1))


@dataclass
class _Average:
    """Σ decay^(T−t)·s_t / Σ decay^(T−t): an exponentially weighted mean with no bias from its start."""

    decay: float
    total: Tensor | float = 0.0
    weight: float = 0.0

    def add(self, values: Tensor) -> None:
        weights = [self.decay**age for age in reversed(range(len(values)))]
        fade = self.decay ** len(values)
        self.total = self.total * fade + values.new_tensor(weights) @ values
        self.weight = self.weight * fade + sum(weights)

    @property
    def value(self) -> Tensor:
        return torch.as_tensor(self.total / self.weight)


class CorrectedForward:
    """Stands in for one BN layer's forward pass, and records the uncorrected statistics that it sees."""

    def __init__(self, layer: BatchNorm, correction: Correction, decay: float) -> None:
        self._layer = layer
        self._correction = correction
        self._batches: list[tuple[Tensor, Tensor, int]] = []
        self._mean, self._var = _Average(decay), _Average(decay)

    def __call__(self, x: Tensor) -> Tensor:
        if not self._layer.training:
            return BatchNorm.forward(self._layer, x)
        output, mean, unbiased_var = self._correction.normalise(x, self._layer)
        self._batches.append((mean, unbiased_var, x.numel() // x.shape[1]))
        if len(self._batches) == _FOLD_EVERY:
            self._fold()
        return output

    def finish(self) -> Statistics | None:
        """Bring the running statistics up to date. Returns the weighted mean of the uncorrected ones."""
        self._fold()
        return Statistics(self._mean.value, self._var.value) if self._mean.weight else None

    @torch.no_grad()
    def _fold(self) -> None:
        if not self._batches:
            return
        means, unbiased_vars, counts = zip(*self._batches, strict=True)
        self._batches = []
        bessel = means[0].new_tensor([[count / (count - 1)] for count in counts])
        batches = Statistics(torch.stack(means), torch.stack(unbiased_vars) / bessel)
        self._mean.add(batches.mean)
        self._var.add(batches.var)
        corrected = self._correction.corrected(batches)
        update_running_statistics(self._layer, corrected.mean, corrected.var * bessel)


def update_running_statistics(layer: BatchNorm, means: Tensor, unbiased_vars: Tensor) -> None:
    """What PyTorch does after each batch, for all the batches in the rows of `means` at once."""
    if layer.running_mean is None or layer.running_var is None or layer.num_batches_tracked is None:
        return
    batches = len(means)
    if layer.momentum is None:
        weights = [1 / (int(layer.num_batches_tracked) + batches)] * batches
    else:
        weights = [layer.momentum * (1 - layer.momentum) ** age for age in reversed(range(batches))]
    kept = max(1 - sum(weights), 0.0)
    layer.running_mean.mul_(kept).add_(means.new_tensor(weights) @ means)
    layer.running_var.mul_(kept).add_(means.new_tensor(weights) @ unbiased_vars)
    layer.num_batches_tracked.add_(batches)
