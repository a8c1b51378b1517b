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
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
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
        # With momentum 1, one pass leaves the batch's statistics here.
        mean, unbiased_var = torch.zeros_like(self.offset.mean), torch.zeros_like(self.offset.var)
        torch.batch_norm_update_stats(x.detach(), mean, unbiased_var, 1.0)
        count = x.numel() // x.shape[1]
        corrected = self.corrected(Statistics(mean, unbiased_var * ((count - 1) / count)))
        above_floor = corrected.var > self.variance_floor
        output = _AdditiveNorm.apply(x, layer.weight, layer.bias, mean, *corrected, above_floor, layer.eps)
        return output, mean, unbiased_var


class _AdditiveNorm(torch.autograd.Function):
    """The additive form on the native kernels, which make fewer passes than autograd would.

    With g the incoming gradient and x̃ = (x − μ̃)/σ̃:

        dβ = Σ g        dγ = Σ g·x̃        dx = γ/σ̃·(g − dβ/N − [above the floor]·(x − μ)/σ̃·dγ/N)
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *constants: Any) -> Tensor:
        mean, corrected_mean, corrected_var, above_floor, ctx.eps = constants
        ctx.save_for_backward(x, weight, mean, corrected_mean, corrected_var, above_floor)
        return functional.batch_norm(x, corrected_mean, corrected_var, weight, bias, False, 0.0, ctx.eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, corrected_mean, corrected_var, above_floor = ctx.saved_tensors
        inverse = (corrected_var + ctx.eps).rsqrt()
        gamma = torch.ones_like(inverse) if weight is None else weight
        _, d_gamma, d_beta = torch.ops.aten.native_batch_norm_backward(
            g, x, gamma, None, None, corrected_mean, inverse, True, ctx.eps, [False, True, True]
        )
        scale = gamma * inverse
        share = scale / -(x.numel() // x.shape[1])
        slope = share * inverse * d_gamma * above_floor
        # (x − μ)·slope + share·dβ in one pass: a variance of 1 − ε makes the kernel a plain affine map.
        unit = torch.full_like(mean, 1 - ctx.eps)
        dx = functional.batch_norm(x, mean, unit, slope, share * d_beta, False, 0.0, ctx.eps)
        dx.addcmul_(g, scale.to(g.dtype).view(-1, *[1] * (x.dim() - 2)))
        needed = ctx.needs_input_grad
        return dx, d_gamma if needed[1] else None, d_beta if needed[2] else None, *[None] * 5


@dataclass
class _Average:
    """Σ decay^(T−t)·s_t / Σ decay^(T−t): an exponentially weighted mean with no bias from its start."""

    decay: float
    total: Tensor | float = 0.0
    weight: float = 0.0

    def add(self, values: Tensor) -> None:
        weights = [self.decay**age for age in reversed(range(len(values)))]
        fade = self.decay ** len(values)
        self.total = self.total * fade + _beside(values, weights) @ values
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
        bessel = _beside(means[0], [count / (count - 1) for count in counts])[:, None]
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
    layer.running_mean.mul_(kept).add_(_beside(means, weights) @ means)
    layer.running_var.mul_(kept).add_(_beside(means, weights) @ unbiased_vars)
    layer.num_batches_tracked.add_(batches)


def _beside(tensor: Tensor, values: list[float]) -> Tensor:
    """`new_tensor` would make the host wait for a GPU."""
    return torch.tensor(values, dtype=tensor.dtype).to(tensor.device, non_blocking=True)
