"""What each tensor and part of a network is: found by module type and by running it, never by name."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from silonorm.core.tensors import Tensors, on_host, pick

Forward = Callable[[Tensor], Tensor]
Named = Iterable[tuple[str, nn.Module]]


class Role(Enum):
    WEIGHT = "weight"
    BN_AFFINE = "BN affine"
    BN_MEAN = "BN running mean"
    BN_VARIANCE = "BN running variance"
    COUNTER = "BN batch counter"
    BUFFER = "other floating-point buffer"
    CONSTANT = "other buffer"


BN_STATISTICS = (Role.BN_MEAN, Role.BN_VARIANCE, Role.COUNTER)

_BN_ROLES = {
    "weight": Role.BN_AFFINE,
    "bias": Role.BN_AFFINE,
    "running_mean": Role.BN_MEAN,
    "running_var": Role.BN_VARIANCE,
    "num_batches_tracked": Role.COUNTER,
}


@dataclass(frozen=True)
class Roles:
    by_name: dict[str, Role]
    trainable: tuple[str, ...]
    # The parameters that are not trained, under all their names.
    frozen: frozenset[str]
    # The channels of each BN layer.
    batch_norms: dict[str, int]
    mixed_norms: tuple[str, ...]
    # The further names of tensors that a network holds in several places, each with its first name.
    aliases: dict[str, str]
    # Each tensor's shape and type, without its values.
    layout: Tensors
    # What else the server and a site each work out from their own code, and must agree on.
    derived: tuple[Any, ...] = ()

    def names(self, *roles: Role) -> frozenset[str]:
        return frozenset(name for name, role in self.by_name.items() if role in roles)

    def with_aliases(self, tensors: Tensors) -> Tensors:
        return tensors | {alias: tensors[name] for alias, name in self.aliases.items() if name in tensors}

    @property
    def layout_digest(self) -> str:
        layout = [(name, list(tensor.shape), str(tensor.dtype)) for name, tensor in self.layout.items()]
        return hashlib.sha256(json.dumps([*layout, *self.derived]).encode()).hexdigest()[:16]


class MixedNorm(nn.Module):
    """BN beside GN, each with its own γ and β. Every method treats the BN branch as a plain BN layer."""

    def __init__(self, batch: BatchNorm, group: nn.GroupNorm) -> None:
        super().__init__()
        self.batch, self.group = batch, group


def batch_norm_layers(network: nn.Module) -> dict[str, BatchNorm]:
    return {name: layer for name, layer in network.named_modules() if isinstance(layer, BatchNorm)}


def has_own_forward(layer: nn.Module) -> bool:
    """Whether a BN layer does more than normalise, as one with a built-in activation does."""
    return type(layer).forward not in (BatchNorm.forward, nn.SyncBatchNorm.forward)


def trainable_weights(network: nn.Module) -> Tensors:
    return {name: weight for name, weight in network.named_parameters() if weight.requires_grad}


def find_roles(network: nn.Module) -> Roles:
    modules = dict(network.named_modules(remove_duplicate=False))
    by_name, aliases = {}, {}
    first_names: dict[int, str] = {}
    for name, tensor in network.state_dict(keep_vars=True).items():
        owner, _, attribute = name.rpartition(".")
        if first_names.setdefault(id(tensor), name) != name:
            aliases[name] = first_names[id(tensor)]
        if isinstance(modules.get(owner), BatchNorm) and attribute in _BN_ROLES:
            by_name[name] = _BN_ROLES[attribute]
        elif isinstance(tensor, nn.Parameter):
            by_name[name] = Role.WEIGHT
        else:
            learned = tensor.is_floating_point() and not isinstance(modules.get(owner), MixedNorm)
            by_name[name] = Role.BUFFER if learned else Role.CONSTANT
    parameters = network.named_parameters(remove_duplicate=False)
    return Roles(
        by_name=by_name,
        trainable=tuple(trainable_weights(network)),
        frozen=frozenset(name for name, each in parameters if not each.requires_grad),
        batch_norms={name: layer.num_features for name, layer in batch_norm_layers(network).items()},
        mixed_norms=tuple(name for name, layer in modules.items() if isinstance(layer, MixedNorm)),
        aliases=aliases,
        layout={name: tensor.to("meta") for name, tensor in network.state_dict().items()},
    )


def copy_tensors(network: nn.Module, names: Iterable[str] | None = None) -> Tensors:
    """The network's state, on the CPU, in the standard memory layout, sharing nothing with it."""
    state = network.state_dict()
    return on_host(pick(state, state if names is None else names), copy=True)


def find_head(network: nn.Module, inputs: Tensor) -> frozenset[str]:
    """The tensors of the last linear or convolutional layer before the logits, and of all that follows it."""
    # Found by when they run. The order of definition says nothing of that.
    tensors = network.state_dict(keep_vars=True)
    own = set(map(id, tensors.values()))
    # For each operation: the network's tensors that it takes, and whether autograd saw it.
    operations: list[tuple[list[Tensor], bool]] = []

    def record(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        # Looking up a weight's shape or type is no use of it.
        if isinstance(result, Tensor):
            operands = [each for each in (*args, *kwargs.values()) if id(each) in own]
            operations.append((operands, result.grad_fn is not None))
        return result

    with graph_only(), Intercept(record):
        logits = network.eval()(inputs)
    fed = {id(tensors.get(name)) for name in feeding(network, logits)}
    used: set[int] = set()
    for operands, recorded in reversed(operations):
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


class FirstBlock(NamedTuple):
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


@torch.no_grad()
def find_first_block(network: nn.Module, inputs: Tensor) -> FirstBlock | None:
    """The longest such block whose output is all that the rest of the network needs, if there is one."""
    chain, logits = _opening_chain(network, inputs)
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

    logits = observe(network, inputs, record, _layers(network, ""))
    return list(takewhile(lambda name: calls.count(name) == 1, calls[:chained])), logits


def _layers(module: nn.Module, prefix: str) -> Named:
    for name, child in module.named_children():
        if isinstance(child, MixedNorm) or not list(child.children()):
            yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")


@torch.no_grad()
def observe(network: nn.Module, inputs: Tensor, record: Callable[..., None], only: Named = ()) -> Any:
    """Run in evaluation mode, with `record(name, module, arguments, output)` after each module."""
    with ExitStack() as hooks:
        for name, module in only or network.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(record, name)))
        return network.eval()(inputs)


class Intercept(torch.overrides.TorchFunctionMode):
    """Meanwhile, `handle(function, args, kwargs)` stands in for each of torch's functions."""

    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(function, args, kwargs or {})


@contextmanager
def forwards_replaced(forwards: Mapping[Any, Forward]) -> Iterator[None]:
    before = {layer: vars(layer).get("forward") for layer in forwards}
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer, earlier in before.items():
            del vars(layer)["forward"]
            if earlier:
                vars(layer)["forward"] = earlier


@contextmanager
def restoring(attribute: str, owners: Iterable[object]) -> Iterator[None]:
    with ExitStack() as afterwards:
        for owner in owners:
            afterwards.callback(setattr, owner, attribute, getattr(owner, attribute))
        yield


@contextmanager
def undisturbed(network: nn.Module) -> Iterator[None]:
    """Afterwards the network has the tensors and modes that it had, and the CPU its random stream."""
    with torch.random.fork_rng(devices=[]), ExitStack() as afterwards:
        afterwards.callback(network.load_state_dict, copy_tensors(network))
        # A class may freeze layers in its own `train`.
        with restoring("training", network.modules()), restoring("requires_grad", network.parameters()):
            yield


@contextmanager
def graph_only() -> Iterator[None]:
    """Autograd records what feeds what, but keeps no activations, so large images need little memory."""
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (tensor.shape, tensor.new_zeros(())), lambda kept: kept[1].expand(kept[0])
    )
    with torch.enable_grad(), hooks:
        yield


def feeding(network: nn.Module, output: Any) -> set[str]:
    """The trainable parameters that `output` was computed from, if it is a tensor."""
    seen, waiting = set(), [getattr(output, "grad_fn", None)]
    while waiting:
        if (step := waiting.pop()) and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    leaves = {id(getattr(step, "variable", None)) for step in seen}
    return {name for name, tensor in network.named_parameters(remove_duplicate=False) if id(tensor) in leaves}
