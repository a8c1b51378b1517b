"""Start a network from weights trained elsewhere."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from silonorm.core.errors import ConfigError
from silonorm.core.tensors import Tensors
from silonorm.nn.models.zoo import example_inputs, torchvision_function
from silonorm.nn.norm.layers import unmixed_names
from silonorm.nn.roles import Role, find_roles
from silonorm.nn.settings import ModelSettings
from silonorm.nn.tracing import find_head

# torchvision's DenseNet files were written when layer names could hold a dot: norm.1 is now norm1.
_DOTTED_DENSENET_NAME = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")


def load_pretrained(network: nn.Module, settings: ModelSettings, image_shape: tuple[int, ...]) -> None:
    """Load every tensor but the head's, if its classes differ, and a small stem's."""
    if settings.pretrained is None:
        return
    source = _read(settings.pretrained) if isinstance(settings.pretrained, Path) else _download(settings)
    source = {_DOTTED_DENSENET_NAME.sub(r"\1\2", name): tensor for name, tensor in source.items()}
    own = network.state_dict()
    # Both branches of a mixed layer start from the BN layer that it replaced. Its α is the study's.
    for name, before in unmixed_names(network).items():
        if before in source:
            source.setdefault(name, source[before])
        elif before is None and (name not in source or settings.alpha != "learn"):
            source[name] = own[name]
    roles = find_roles(network)
    replaceable = find_head(network, example_inputs(network, settings, image_shape))
    if settings.stem == "small":
        replaceable |= {next(iter(own))}
    fitting = {name: source[name] for name in own if name in source and source[name].shape == own[name].shape}
    lacking = [
        name
        for name in own
        if name not in fitting and roles.by_name[name] is not Role.COUNTER and name not in replaceable
    ]
    if lacking:
        raise ConfigError(
            f"model.pretrained: {settings.pretrained} does not fit {settings.name}: {len(lacking)} tensors, "
            f"such as {lacking[0]}, are missing or have another shape."
        )
    network.load_state_dict(own | fitting)


def _read(path: Path) -> Tensors:
    if not path.is_file():
        raise ConfigError(f"model.pretrained: {path} is not a file.")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        # weights_only admits tensors and plain containers, and runs no code from the file.
        content = torch.load(path, map_location="cpu", weights_only=True)
        return {name: tensor for name, tensor in content.items() if isinstance(tensor, torch.Tensor)}
    except Exception as error:
        raise ConfigError(
            f"model.pretrained: {path} is neither a safetensors file nor a PyTorch file of tensors alone."
        ) from error


def _download(settings: ModelSettings) -> Tensors:
    if not (name := torchvision_function(settings)):
        raise ConfigError(
            f"model.pretrained: torchvision has no weights for {settings.name}. Give a weights file."
        )
    from torchvision.models import get_model_weights

    try:
        return dict(get_model_weights(name).DEFAULT.get_state_dict(check_hash=True, weights_only=True))
    except (OSError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"model.pretrained: could not download torchvision's {name} weights ({error}). "
            "Offline, give the path of a weights file."
        ) from error
