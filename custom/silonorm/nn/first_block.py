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
