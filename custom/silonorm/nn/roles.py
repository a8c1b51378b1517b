"""What each tensor of a network is, found once, by module type and never by name."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from silonorm.core.tensors import Tensors, plain_copy
from silonorm.nn.norm.layers import FixedMix, MixedNorm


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


def batch_norm_layers(network: nn.Module) -> dict[str, BatchNorm]:
    return {name: layer for name, layer in network.named_modules() if isinstance(layer, BatchNorm)}


def trainable_weights(network: nn.Module) -> Tensors:
    return {name: weight for name, weight in network.named_parameters() if weight.requires_grad}


def find_roles(network: nn.Module) -> Roles:
    modules = dict(network.named_modules(remove_duplicate=False))
    by_name = {}
    first_names: dict[int, str] = {}
    aliases = {}
    for name, tensor in network.state_dict(keep_vars=True).items():
        owner, _, attribute = name.rpartition(".")
        if first_names.setdefault(id(tensor), name) != name:
            aliases[name] = first_names[id(tensor)]
        if isinstance(modules.get(owner), BatchNorm) and attribute in _BN_ROLES:
            by_name[name] = _BN_ROLES[attribute]
        elif isinstance(tensor, nn.Parameter):
            by_name[name] = Role.WEIGHT
        else:
            learned = tensor.is_floating_point() and not isinstance(modules.get(owner), FixedMix)
            by_name[name] = Role.BUFFER if learned else Role.CONSTANT
    return Roles(
        by_name=by_name,
        trainable=tuple(trainable_weights(network)),
        frozen=frozenset(
            name for name, each in network.named_parameters(remove_duplicate=False) if not each.requires_grad
        ),
        batch_norms={name: layer.num_features for name, layer in batch_norm_layers(network).items()},
        mixed_norms=tuple(name for name, layer in modules.items() if isinstance(layer, MixedNorm)),
        aliases=aliases,
        layout={name: tensor.to("meta") for name, tensor in network.state_dict().items()},
    )


def copy_tensors(network: nn.Module, names: Iterable[str] | None = None) -> Tensors:
    """The network's state, on the CPU, in the standard memory layout, sharing nothing with it."""
    state = network.state_dict()
    return {name: plain_copy(state[name]) for name in (state if names is None else names)}
