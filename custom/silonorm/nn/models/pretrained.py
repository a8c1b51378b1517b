"""Start a network from weights trained elsewhere."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn

from silonorm.core.errors import ConfigError
from silonorm.core.tensors import Tensors
from silonorm.nn.models.downloads import download
from silonorm.nn.models.rescaling import rescale_convolutions
from silonorm.nn.models.resizing import resized
from silonorm.nn.models.weights_file import read_weights
from silonorm.nn.models.zoo import example_inputs, for_channels, library_weights, standardisation
from silonorm.nn.norm.layers import unmixed_names
from silonorm.nn.roles import Role, find_roles
from silonorm.nn.settings import ModelSettings, Standardisation, stated_standardisation, stored_description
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
    *,
    rescale: bool = False,
    check_standardisation: bool = False,
) -> WeightsFile | None:
    """Load every tensor but the head's, if its classes differ, and a small stem's."""
    if not settings.is_pretrained:
        return None
    own, inputs = network.state_dict(), example_inputs(network, settings, image_shape)
    if settings.pretrained is None:
        (source, record), ours = _from_library(network, settings, image_shape, inputs), {}
    else:
        path = settings.pretrained if isinstance(settings.pretrained, Path) else download(settings)
        source, ours = read_weights(path, own), stored_description(path)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        record = WeightsFile(settings.hub_name or path.name, digest)
        if check_standardisation:
            _require_stated_standardisation(path, settings, image_shape[0])
    head, trained_classes = find_head(network, inputs), ours.get("classes", [])
    source = resized(source, network, inputs, ours.get("image_shape"))
    fitting = _fitting_tensors(network, settings, source, head, inputs)
    wanted = list(classes) if classes and trained_classes else trained_classes
    same_names = sorted(wanted) == sorted(trained_classes)
    network.load_state_dict(own | {name: fitting[name] for name in fitting if same_names or name not in head})
    if same_names and wanted != trained_classes:
        _reorder_head(network, head, inputs, trained_classes, wanted)
    # A study that goes on from one of our models keeps the norms that its training reached.
    if rescale and not ours:
        rescale_convolutions(network, inputs)
    return record


def _from_library(
    network: nn.Module, settings: ModelSettings, image_shape: tuple[int, ...], inputs: Tensor
) -> tuple[Tensors, WeightsFile]:
    with graph_only():
        classes = network.eval()(inputs).shape[1]
    loaded, fresh = library_weights(settings, classes, image_shape)
    if not loaded:
        raise ConfigError(
            f"model.arguments asks {settings.name} for weights, and it has none for this model and these "
            "images. Leave that argument out, or give a weights file as model.pretrained."
        )
    # What the library left random follows the study's seed.
    own = network.state_dict()
    source = {name: own.get(name, tensor) for name, tensor in fresh.items()} | loaded
    return source, WeightsFile(settings.name, hashlib.sha256(save(loaded)).hexdigest())


def _require_stated_standardisation(path: Path, settings: ModelSettings, channels: int) -> None:
    """The sites have worked theirs out already, and cannot see what came with a download."""
    stated = stated_standardisation(path, settings.library)
    wanted = for_channels(stated, settings, channels) if isinstance(stated, Standardisation) else None
    if stated != "auto" and wanted != standardisation(settings):
        values = f"{{mean: {list(wanted.mean)}, std: {list(wanted.std)}}}" if wanted else "none"
        raise ConfigError(
            f"model.pretrained: {settings.pretrained} was trained on pixels scaled otherwise than this model "
            f"scales them, which sites cannot learn without a download. Set model.standardisation: {values}."
        )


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
    fitting = {name: found[name] for name in own if name in found and found[name].shape == own[name].shape}
    replaceable = head | find_roles(network).names(Role.COUNTER)
    if settings.stem == "small":
        replaceable |= {next(iter(own))}
    if (own.keys() & found.keys()) - fitting.keys() - replaceable:
        # An auxiliary head has as many classes as the main one.
        replaceable |= _without_effect(network, inputs) & found.keys()
    misfit = (
        f"model.pretrained: {settings.pretrained or 'what the library gave'} does not fit {settings.name}"
    )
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
