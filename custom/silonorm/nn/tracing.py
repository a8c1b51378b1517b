"""Parts of a network that are known by when they run. The order of definition says nothing of that."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from silonorm.nn.roles import batch_norm_layers, copy_tensors


class _TensorUses(TorchFunctionMode):
    """Lists, for each operation, the network's tensors that it takes, and whether autograd saw it."""

    def __init__(self, own: Iterable[Tensor]) -> None:
        super().__init__()
        self._own = {id(tensor) for tensor in own}
        self.operations: list[tuple[list[Tensor], bool]] = []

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
            operands = [arg for arg in (*args, *(kwargs or {}).values()) if id(arg) in self._own]
            self.operations.append((operands, result.grad_fn is not None))
        return result


@contextmanager
def undisturbed(network: nn.Module) -> Iterator[None]:
    """Afterwards the network has the tensors and modes that it had, and the CPU its random stream."""
    tensors = copy_tensors(network)
    modes = {module: module.training for module in network.modules()}
    # A class may freeze layers in its own `train`.
    trainable = {parameter: parameter.requires_grad for parameter in network.parameters()}
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        network.load_state_dict(tensors)
        for module, training in modes.items():
            module.training = training
        for parameter, requires_grad in trainable.items():
            parameter.requires_grad_(requires_grad)


@contextmanager
def graph_only() -> Iterator[None]:
    """Autograd records what feeds what, but keeps no activations, so large images need little memory."""
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (tensor.shape, tensor.new_zeros(())), lambda kept: kept[1].expand(kept[0])
    )
    with torch.enable_grad(), hooks:
        yield


def feeding(network: nn.Module, output: Tensor) -> set[str]:
    """The trainable parameters that `output` was computed from."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (step := waiting.pop()) and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    leaves = {id(getattr(step, "variable", None)) for step in seen}
    return {name for name, tensor in network.named_parameters(remove_duplicate=False) if id(tensor) in leaves}


def find_head(network: nn.Module, inputs: Tensor) -> frozenset[str]:
    """The tensors of the last linear or convolutional layer before the logits, and of all that follows it."""
    tensors = network.state_dict(keep_vars=True)
    with graph_only(), _TensorUses(tensors.values()) as uses:
        logits = network.eval()(inputs)
    fed = (
        {id(tensors.get(name)) for name in feeding(network, logits)} if isinstance(logits, Tensor) else set()
    )
    used: set[int] = set()
    for operands, recorded in reversed(uses.operations):
        # A layer that serves only a further output, such as an embedding, may run after the head.
        if recorded and fed and any(tensor.requires_grad and id(tensor) not in fed for tensor in operands):
            continue
        used.update(map(id, operands))
        if any(isinstance(tensor, nn.Parameter) and tensor.dim() > 1 for tensor in operands):
            break
    for layer in batch_norm_layers(network).values():
        if id(layer.running_mean) in used:
            used.add(id(layer.num_batches_tracked))
    return frozenset(name for name, tensor in tensors.items() if id(tensor) in used)
