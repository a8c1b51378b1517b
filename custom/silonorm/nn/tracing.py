"""Parts of a network that are known by when they run. The order of definition says nothing of that."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from silonorm.nn.roles import batch_norm_layers


class _TensorUses(TorchFunctionMode):
    """Lists, for each operation, the network's tensors that it takes."""

    def __init__(self, own: Iterable[Tensor]) -> None:
        super().__init__()
        self._own = {id(tensor) for tensor in own}
        self.operations: list[list[Tensor]] = []

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        # Looking up a weight's shape or type is no use of it.
        if isinstance(result, Tensor):
            self.operations.append([arg for arg in (*args, *(kwargs or {}).values()) if id(arg) in self._own])
        return result


@torch.no_grad()
def find_head(network: nn.Module, inputs: Tensor) -> frozenset[str]:
    """The tensors of the last linear or convolutional layer that runs, and of all that runs after it."""
    tensors = network.state_dict(keep_vars=True)
    with _TensorUses(tensors.values()) as uses:
        network.eval()(inputs)
    used: set[int] = set()
    for operands in reversed(uses.operations):
        used.update(map(id, operands))
        if any(isinstance(tensor, nn.Parameter) and tensor.dim() > 1 for tensor in operands):
            break
    for layer in batch_norm_layers(network).values():
        if id(layer.running_mean) in used:
            used.add(id(layer.num_batches_tracked))
    return frozenset(name for name, tensor in tensors.items() if id(tensor) in used)
