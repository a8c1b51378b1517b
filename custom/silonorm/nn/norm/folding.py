"""The renormalised form's weights γ·r and biases β + γ·d, for all BN layers of a network at once.

Layer by layer they cost seven tiny kernels a step, and on a GPU launching kernels is most of a step's time.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from silonorm.nn.norm.correction import Correction, Renormalised
from silonorm.nn.roles import BatchNorm


@contextmanager
def affines_folded(network: nn.Module, corrections: Mapping[BatchNorm, Correction]) -> Iterator[None]:
    """Meanwhile, each forward pass of `network` starts by working out its layers' weights and biases."""
    # A frozen layer stays out: it would make the backward pass run further than it needs to.
    chosen = {
        layer: correction
        for layer, correction in corrections.items()
        if isinstance(correction, Renormalised)
        and all(tensor is not None and tensor.requires_grad for tensor in (layer.weight, layer.bias))
    }
    if not chosen:
        yield
        return
    parameters = [layer.weight for layer in chosen] + [layer.bias for layer in chosen]
    r, d = [each.r for each in chosen.values()], [each.d for each in chosen.values()]

    def fold(*_: object) -> None:
        folded = _Fold.apply(r, d, *parameters)
        for position, correction in enumerate(chosen.values()):
            correction.folded = folded[position], folded[len(chosen) + position]

    try:
        with network.register_forward_pre_hook(fold):
            yield
    finally:
        for correction in chosen.values():
            correction.folded = None


class _Fold(torch.autograd.Function):
    """(γ, β) → (γ·r, β + γ·d), so dγ = r·d_weight + d·d_bias and dβ = d_bias."""

    @staticmethod
    def forward(ctx: Any, r: list[Tensor], d: list[Tensor], *parameters: Tensor) -> tuple[Tensor, ...]:
        # Not save_for_backward: a network that saves memory passes through here in several backward passes.
        ctx.r, ctx.d = r, d
        gamma, beta = parameters[: len(r)], parameters[len(r) :]
        return *torch._foreach_mul(gamma, r), *torch._foreach_addcmul(beta, gamma, d)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        d_weight, d_bias = gradients[: len(ctx.r)], gradients[len(ctx.r) :]
        d_gamma = torch._foreach_mul(d_weight, ctx.r)
        torch._foreach_addcmul_(d_gamma, d_bias, ctx.d)
        return None, None, *d_gamma, *d_bias
