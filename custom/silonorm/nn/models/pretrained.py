"""Start a network from weights trained elsewhere."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from silonorm.core.errors import ConfigError
from silonorm.core.tensors import Tensors
from silonorm.nn.models.downloads import download
from silonorm.nn.models.weights_file import read_weights
from silonorm.nn.models.zoo import example_inputs
from silonorm.nn.norm.layers import unmixed_names
from silonorm.nn.roles import Role, find_roles
from silonorm.nn.settings import ModelSettings
from silonorm.nn.tracing import feeding, find_head, graph_only, undisturbed


@dataclass(frozen=True)
class WeightsFile:
    """Which weights a study started from. The name is a file's, without its folder, or the hub's."""

    name: str
    sha256: str


def load_pretrained(
    network: nn.Module,
    settings: ModelSettings,
    image_shape: tuple[int, ...],
    classes: Sequence[str] | None = None,
) -> WeightsFile | None:
    """Load every tensor but the head's, if its classes differ, and a small stem's."""
    if settings.pretrained is None:
        return None
    path = settings.pretrained if isinstance(settings.pretrained, Path) else download(settings)
    own = network.state_dict()
    source, trained_classes = read_weights(path, own)
    inputs = example_inputs(network, settings, image_shape)
    head = find_head(network, inputs)
    fitting = _fitting_tensors(network, settings, source, head, inputs)
    wanted = list(classes) if classes and trained_classes else trained_classes
    same_names = sorted(wanted) == sorted(trained_classes)
    network.load_state_dict(own | {name: fitting[name] for name in fitting if same_names or name not in head})
    if same_names and wanted != trained_classes:
        _reorder_head(network, head, inputs, trained_classes, wanted)
    with path.open("rb") as file:
        return WeightsFile(settings.hub_name or path.name, hashlib.file_digest(file, "sha256").hexdigest())


def _fitting_tensors(
    network: nn.Module, settings: ModelSettings, source: Tensors, head: frozenset[str], inputs: Tensor
) -> Tensors:
    """The file's tensors by the network's names. Refuses a file with too few or too many layers."""
    own, unmixed = network.state_dict(), unmixed_names(network)
    found = dict(source)
    # Both branches of a mixed layer start from the BN layer that it replaced. Its α is the study's.
    for name, before in unmixed.items():
        if before in found:
            found.setdefault(name, found[before])
        elif before is None and (name not in found or settings.alpha != "learn"):
            found[name] = own[name]
    for name, tensor in own.items():
        # The sum of a kernel over red, green and blue does to a grey image what it did to three copies of it.
        if name in found and tensor.dim() > 2 and (tensor.shape[1], *found[name].shape[1:2]) == (1, 3):
            found[name] = found[name].sum(dim=1, keepdim=True)
    fitting = {name: found[name] for name in own if name in found and found[name].shape == own[name].shape}
    replaceable = head | find_roles(network).names(Role.COUNTER)
    if settings.stem == "small":
        replaceable |= {next(iter(own))}
    if (own.keys() & found.keys()) - fitting.keys() - replaceable:
        # An auxiliary head has as many classes as the main one.
        replaceable |= _without_effect(network, inputs) & found.keys()
    misfit = f"model.pretrained: {settings.pretrained} does not fit {settings.name}"
    if lacking := [name for name in own if name not in fitting and name not in replaceable]:
        raise ConfigError(
            f"{misfit}: {len(lacking)} tensors, such as {lacking[0]}, are missing or have another shape. "
            f"The file holds {len(source)}, starting with {next(iter(source), 'none')}."
        )
    unplaced = [name for name in source if name not in own and name not in unmixed.values()]
    if surplus := _within_body(unplaced, own, head):
        raise ConfigError(
            f"{misfit}: it has layers that the model lacks, such as {surplus[0]}, so it is of a deeper or "
            "another model. Name that model in model.name, or give weights for this one."
        )
    return fitting


def _within_body(unplaced: list[str], own: Tensors, head: frozenset[str]) -> list[str]:
    """The weights that lie in, or continue the numbering of, a part of the network other than its head.

    The others are heads under other names, or statistics that GN has no use for.
    """
    # A user's class may hold the whole network in one attribute.
    depth = 0
    while len({tuple(name.split(".")[: depth + 1]) for name in own}) == 1 < len(own):
        depth += 1

    def part(name: str) -> str:
        return re.sub(r"\d+", "0", ".".join(name.split(".")[: depth + 1]))

    body = {part(name) for name in own if name not in head}
    in_head = tuple(f"{name.rpartition('.')[0]}." for name in head)
    return [
        name
        for name in unplaced
        if name.endswith((".weight", ".bias")) and part(name) in body and not name.startswith(in_head)
    ]


def _without_effect(network: nn.Module, inputs: Tensor) -> set[str]:
    with graph_only():
        logits = network.eval()(inputs)
    return set(find_roles(network).trainable) - feeding(network, logits)


@torch.no_grad()
def _reorder_head(
    network: nn.Module, head: frozenset[str], inputs: Tensor, trained: list[str], classes: Sequence[str]
) -> None:
    order = torch.tensor([trained.index(name) for name in classes])
    with undisturbed(network):
        expected = network.eval()(inputs)[:, order]
    own = network.state_dict()
    network.load_state_dict(
        own
        | {
            name: own[name].index_select(own[name].shape.index(len(order)), order)
            for name in head
            if len(order) in own[name].shape
        }
    )
    with undisturbed(network):
        if not torch.allclose(network(inputs), expected, rtol=1e-4, atol=1e-5):
            raise ConfigError(
                f"model.pretrained: these weights have the classes in the order {', '.join(trained)}, and "
                "this model's head cannot be reordered. List `classes` in that order."
            )
