"""Cut a network after its first block, without changing its class or its tensors' names."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from silonorm.nn.norm.layers import MixedNorm
from silonorm.nn.norm.normaliser import forwards_replaced


@dataclass(frozen=True)
class FirstBlock:
    """The first convolution, and the normalisation, activation and pooling that follow it."""

    layers: tuple[str, ...]
    # Of one sample.
    feature_shape: tuple[int, ...]
    dtype: torch.dtype

    def of(self, network: nn.Module) -> nn.Module:
        """The block as a module that shares the network's layers."""
        return nn.Sequential(*map(network.get_submodule, self.layers))

    def skipped(self, network: nn.Module) -> AbstractContextManager[None]:
        """Meanwhile, the network takes the block's features in place of images."""
        return forwards_replaced(dict.fromkeys(self.of(network).children(), lambda features: features))

    def holds(self, tensor_name: str) -> bool:
        return tensor_name.startswith(tuple(f"{layer}." for layer in self.layers))


@torch.no_grad()
def find_first_block(network: nn.Module, inputs: Tensor) -> FirstBlock | None:
    """The longest such block whose output is all that the rest of the network needs, if there is one."""
    chain, logits = _opening_chain(network.eval(), inputs)
    for length in range(len(chain), 0, -1):
        layers = nn.Sequential(*map(network.get_submodule, chain[:length]))
        if not 0 < len(list(layers.parameters())) < len(list(network.parameters())):
            continue
        # A skip connection around the cut shows as an error or as other logits. They are compared
        # exactly, because an untrained BatchNorm differs from the identity only by its epsilon.
        with suppress(RuntimeError, ValueError, AttributeError):
            features = layers(inputs)
            block = FirstBlock(tuple(chain[:length]), tuple(features.shape[1:]), features.dtype)
            with block.skipped(network):
                if torch.equal(network(features), logits):
                    return block
    return None


def _opening_chain(network: nn.Module, inputs: Tensor) -> tuple[list[str], Tensor]:
    """The layers that run first, each on the output of the one before and only once. Also the logits."""
    calls: list[str] = []
    chained = convolutions = 0
    flowing = inputs

    def record(name: str, layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        nonlocal chained, convolutions, flowing
        convolutions += any(tensor.dim() > 1 for tensor in layer.parameters())
        if chained == len(calls) and convolutions <= 1 and arguments and arguments[0] is flowing:
            chained, flowing = chained + 1, output
        calls.append(name)

    with ExitStack() as hooks:
        for name, layer in _layers(network, ""):
            hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        logits = network(inputs)
    return list(takewhile(lambda name: calls.count(name) == 1, calls[:chained])), logits


def _layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, MixedNorm) or not list(child.children()):
            yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")


# What makes FedGKT's site model of a network's first block: two bottleneck blocks and a classifier.
#
# With the block's own convolution that is eight layers, the ResNet-8 of He et al. 2020.


_PLANES = 16
_WIDTH = 4 * _PLANES
_LAYERS_BY_DIMENSIONS = {
    1: (nn.Conv1d, nn.BatchNorm1d),
    2: (nn.Conv2d, nn.BatchNorm2d),
    3: (nn.Conv3d, nn.BatchNorm3d),
}


def _convolution(inputs: int, outputs: int, size: int, dimensions: int) -> list[nn.Module]:
    convolution, norm = _LAYERS_BY_DIMENSIONS[dimensions]
    return [convolution(inputs, outputs, size, padding=size // 2, bias=False), norm(outputs)]


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, dimensions: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *_convolution(inputs, _PLANES, 1, dimensions),
            nn.ReLU(inplace=True),
            *_convolution(_PLANES, _PLANES, 3, dimensions),
            nn.ReLU(inplace=True),
            *_convolution(_PLANES, _WIDTH, 1, dimensions),
        )
        self.shortcut = nn.Sequential(
            *([] if inputs == _WIDTH else _convolution(inputs, _WIDTH, 1, dimensions))
        )

    def forward(self, maps: Tensor) -> Tensor:
        return (self.residual(maps) + self.shortcut(maps)).relu_()


class ResNet8Top(nn.Module):
    def __init__(self, feature_shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        dimensions = max(len(feature_shape) - 1, 1)
        self.blocks = nn.Sequential(
            _Bottleneck(feature_shape[0], dimensions), _Bottleneck(_WIDTH, dimensions)
        )
        self.classifier = nn.Linear(_WIDTH, classes)

    def forward(self, features: Tensor) -> Tensor:
        maps = self.blocks(features if features.dim() > 2 else features[..., None])
        return self.classifier(maps.flatten(2).mean(dim=2))
