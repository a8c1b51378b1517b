"""Low-rank gradients with error feedback (PowerSGD, Vogels et al. 2019), at one exchange a step.

For each weight matrix, with B an orthonormal basis that everyone has:

    site i    M_i = g_i + ρ·e_i        sends F_i = M_i·B        e_i ← M_i − F_i·Bᵀ
    sum       F = Σ p_i·F_i            ĝ = F·Bᵀ
    next      B = Q of F = Q·T, and every matrix is transposed

PowerSGD sends both factors in each step; here they take turns. All of it is linear in the g_i, so ĝ depends
only on the pooled gradients. ρ is our addition: the part of e_i that other sites' residuals cancel would
otherwise grow without limit, and land in the sum as soon as a site is missing.

F_i and B travel in 16 bits, which pays for twice the rank. What F_i loses by that stays in e_i.
"""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from silonorm.core.errors import RunError
from silonorm.core.settings import Settings
from silonorm.core.tensors import Tensors

RESIDUAL_DECAY = 0.9
_SENT_AS = {torch.float32: torch.float16}


class CompressionSettings(Settings):
    """The study's `compression:` key."""

    rank: int = Field(48, ge=1, le=4096)


def is_left(round_number: int) -> bool:
    """Whether the round's factors have a row for each output of their layer, and not for each input."""
    return round_number % 2 == 1


def compressible(weights: Tensors, rank: int) -> Tensors:
    """The others, such as biases, are sent whole."""
    return {
        name: each for name, each in weights.items() if each.dim() > 1 and min(_matrix(each).shape) > rank
    }


def factor_layout(weights: Tensors, rank: int, left: bool) -> Tensors:
    return {
        name: each.new_empty(len(_matrix(each, left)), rank, dtype=_sent_type(each))
        for name, each in weights.items()
    }


def first_basis(weights: Tensors, rank: int, random: np.random.Generator) -> Tensors:
    noise = {
        name: torch.from_numpy(random.normal(size=(each[0].numel(), rank))).to(each)
        for name, each in weights.items()
    }
    return orthonormalised(noise)[0]


def compress(gradient: Tensors, residual: Tensors, basis: Tensors, left: bool) -> tuple[Tensors, Tensors]:
    """The F_i, and the new e_i."""
    factors, rest = {}, {}
    for name, directions in basis.items():
        own = gradient[name]
        rest[name] = own.add(residual[name], alpha=RESIDUAL_DECAY) if residual else own.clone()
        matrix, directions = _matrix(rest[name], left), directions.to(own.dtype)
        # A shorter one would shrink the noise of DP-SGD until rounding removes it.
        if ((directions.norm(dim=0) - 1).abs() > 0.01).any():
            raise RunError(f"it was sent a basis for {name} whose directions are not of length 1.")
        factors[name] = _narrowed(matrix @ directions)
        matrix.addmm_(factors[name].to(own.dtype), directions.T, alpha=-1)
    return factors, rest


def orthonormalised(factors: Tensors) -> tuple[Tensors, Tensors]:
    """Q and T. Only the server does this, because machines may choose other signs."""
    parts = {name: torch.linalg.qr(factor) for name, factor in factors.items()}
    return (
        {name: _narrowed(q).contiguous() for name, (q, _) in parts.items()},
        {name: t.contiguous() for name, (_, t) in parts.items()},
    )


def expand(new_basis: Tensors, triangles: Tensors, basis: Tensors, left: bool, like: Tensors) -> Tensors:
    """ĝ = Q·T·Bᵀ, in the weights' shapes."""
    gradient = {}
    for name, directions in basis.items():
        triangle = triangles[name]
        factor, directions = new_basis[name].to(triangle.dtype) @ triangle, directions.to(triangle.dtype)
        gradient[name] = (factor @ directions.T if left else directions @ factor.T).view(like[name].shape)
    return gradient


def _sent_type(values: Tensor) -> torch.dtype:
    return _SENT_AS.get(values.dtype, values.dtype)


def _narrowed(values: Tensor) -> Tensor:
    limit = torch.finfo(_sent_type(values)).max
    return values.clamp(-limit, limit).to(_sent_type(values))


def _matrix(weight: Tensor, left: bool = True) -> Tensor:
    return weight.flatten(1) if left else weight.flatten(1).T
