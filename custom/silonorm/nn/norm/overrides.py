"""Change how BN layers compute, for a while, without changing the network's classes or tensors."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor, nn

from silonorm.nn.norm.layers import has_own_forward
from silonorm.nn.roles import batch_norm_layers

Layer = TypeVar("Layer", bound=nn.Module)


@contextmanager
def forwards_replaced(forwards: Mapping[Layer, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in forwards:
            del vars(layer)["forward"]


def override_problems(network: nn.Module, method: str) -> list[str]:
    """A BN subclass with a forward of its own would silently lose what it adds, an activation say."""
    return [
        f"{method} replaces the forward pass of BN layers, but {name} is a {type(layer).__name__} with its "
        "own. Use plain BatchNorm layers."
        for name, layer in batch_norm_layers(network).items()
        if has_own_forward(layer)
    ][:1]
