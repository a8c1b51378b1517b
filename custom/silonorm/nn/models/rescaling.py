"""Fit pretrained weights for SGD, without changing what they compute.

A convolution followed by BN computes the same for weights w and α·w, but a step of SGD then turns it 1/α² as
far. The convolutions of timm's `resnet18.a1_in1k` have up to ten times the norm of fresh ones, so at a rate
that the classifier can bear they hardly learn. Each gets the norm of He's initialisation, √(2·inputs).
"""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd as Convolution

from silonorm.nn.roles import BatchNorm, copy_tensors


@torch.no_grad()
def rescale_convolutions(network: nn.Module, inputs: Tensor) -> None:
    """A network whose function this would change, as by a skip past the BN layer, stays as it is."""
    before, (logits, pairs) = copy_tensors(network), _trace(network, inputs)
    for convolution, norm in pairs.items():
        if not (convolution.weight.requires_grad and convolution.weight.any() and norm.weight is not None):
            continue
        alpha = math.sqrt(2 * convolution.weight.shape[1]) / float(convolution.weight.norm())
        var = norm.get_buffer("running_var")
        # ε does not scale.
        norm.weight.mul_(((alpha**2 * var + norm.eps) / (var + norm.eps)).sqrt() / alpha)
        var.mul_(alpha**2)
        for tensor in (*convolution.parameters(), norm.get_buffer("running_mean")):
            tensor.mul_(alpha)
    if not torch.allclose(network(inputs), logits, rtol=1e-3, atol=1e-3):
        network.load_state_dict(before)


def _trace(network: nn.Module, inputs: Tensor) -> tuple[Tensor, dict[Convolution, BatchNorm]]:
    """The logits, and each convolution whose output goes straight into a BN layer."""
    pairs: dict[Convolution, BatchNorm] = {}
    latest: list[Any] = [None, None]

    def ran(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, Convolution):
            latest[:] = module, output
        elif isinstance(module, BatchNorm) and arguments[0] is latest[1]:
            pairs[latest[0]] = module

    with ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, Convolution | BatchNorm):
                hooks.enter_context(module.register_forward_hook(ran))
        return network.eval()(inputs), pairs
