"""Fit weights to images of other channels or another size than they were trained on."""

import math
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.conv import _ConvNd as Convolution

from silonorm.core.tensors import Tensors
from silonorm.nn.tracing import undisturbed

# As timm, torchvision, MONAI and Hugging Face name a transformer's position embedding.
_POSITIONS = re.compile(r"pos(ition(al)?)?_?emb")
# Of an image. A kernel with more lies deeper in its network.
_MOST_CHANNELS = 4
# Of a class, for distillation, and registers.
_MOST_LEADING_TOKENS = 10


def resized(
    source: Tensors, network: nn.Module, inputs: Tensor, trained_shape: Sequence[int] | None = None
) -> Tensors:
    """`source` with what can be adapted. Without a `trained_shape`, its images are taken to be square."""
    own, result = network.state_dict(), dict(source)
    for name in own.keys() & source.keys():
        tensor, shape = source[name], own[name].shape
        if tensor.dim() != len(shape) or len(shape) < 3:
            continue
        if _POSITIONS.search(name) and len(shape) == 3:
            # A grid of patches can change its sides and keep its count.
            if tensor.shape != shape or trained_shape:
                result[name] = _resampled(tensor, shape[1], *_grids(network, inputs, trained_shape))
        elif shape[1] == inputs.shape[1] != tensor.shape[1] <= _MOST_CHANNELS:
            # A grey image, in any number of copies, then gives what it gave before.
            result[name] = tensor.float().sum(dim=1, keepdim=True).repeat_interleave(shape[1], 1) / shape[1]
    return result | _adapted_by_timm(result, network)


def _grids(
    network: nn.Module, inputs: Tensor, trained_shape: Sequence[int] | None
) -> tuple[list[int], list[int] | None]:
    """The sides of the grid of patches, which strided convolutions make: now, and before."""
    grid = list(inputs.shape[2:])

    def record(layer: nn.Module, arguments: Any, output: Tensor) -> None:
        grid[:] = map(min, grid, output.shape[2:])

    with ExitStack() as hooks, undisturbed(network), torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, Convolution) and max(layer.stride) > 1:
                hooks.enter_context(layer.register_forward_hook(record))
        network.eval()(inputs)
    if not trained_shape:
        return grid, None
    sides = zip(trained_shape[1:], inputs.shape[2:], grid, strict=True)
    return grid, [before // (now // patches) for before, now, patches in sides]


def _resampled(embedding: Tensor, tokens: int, grid: list[int], old: list[int] | None) -> Tensor:
    """1 × tokens × features, interpolated as by timm. Tokens before the patches, as for the class, stay."""
    leading = tokens - math.prod(grid)
    patches = embedding.shape[1] - leading
    if not 0 <= leading <= _MOST_LEADING_TOKENS or patches < 1:
        return embedding
    old = old or [round(patches ** (1 / len(grid)))] * len(grid)
    if math.prod(old) != patches or old == grid:
        return embedding
    maps = embedding[:, leading:].float().mT.unflatten(2, old)
    mode = {1: "linear", 2: "bicubic", 3: "trilinear"}[len(grid)]
    maps = functional.interpolate(maps, grid, mode=mode, antialias=mode == "bicubic")
    return torch.cat([embedding[:, :leading].float(), maps.flatten(2).mT], dim=1)


def _adapted_by_timm(source: Tensors, network: nn.Module) -> Tensors:
    """Each of timm's families resizes its further tables, such as Swin's and BEiT's relative positions."""
    own, module = network.state_dict(), type(network).__module__
    adapt = module.startswith("timm.") and getattr(sys.modules[module], "checkpoint_filter_fn", None)
    misfits = [name for name in own if name in source and source[name].shape != own[name].shape]
    if adapt and misfits:
        # Weights of another model make it raise anything. They are refused later, by the tensor's name.
        with suppress(Exception):
            adapted = adapt(dict(source), network)
            return {name: adapted[name] for name in misfits if name in adapted}
    return {}
