"""Build the network that a study names."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from silonorm.core.errors import ConfigError
from silonorm.core.plugins import resolve
from silonorm.core.settings import nearest_name
from silonorm.nn.models.small_cnn import SmallCNN
from silonorm.nn.norm.layers import convert_normalisation
from silonorm.nn.settings import ModelSettings

TORCHVISION_MODELS = ("resnet18", "resnet50", "densenet121")
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def build_network(
    settings: ModelSettings, classes: int, image_shape: tuple[int, ...], seed: int
) -> nn.Module:
    """A plain module with random weights that depend on `seed` alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if settings.name in TORCHVISION_MODELS:
            network = _torchvision_network(settings, classes)
        else:
            build = SmallCNN if settings.name == "small_cnn" else resolve(settings.name, "model.name")
            offered = {"num_classes": classes, "in_channels": image_shape[0]}
            if settings.is_built_in:
                offered["side"] = min(image_shape[1:])
            accepted = inspect.signature(build).parameters
            network = _construct(build, settings, {key: offered[key] for key in offered if key in accepted})
        convert_normalisation(network, settings)
    for name in settings.freeze:
        if problem := module_problem(network, name):
            raise ConfigError(f"model.freeze: {settings.name} {problem}")
        network.get_submodule(name).requires_grad_(False)
    return network


def module_problem(network: nn.Module, name: str) -> str | None:
    """What is wrong with a name that a user gave for one of the network's modules."""
    known = [path for path, _ in network.named_modules(remove_duplicate=False) if path]
    if name in known:
        return None
    as_deep = [path for path in known if path.count(".") <= name.count(".")]
    return f"has no module {name!r}. {nearest_name(name, as_deep)}"


def network_input(images: Tensor, settings: ModelSettings) -> Tensor:
    """Turn a batch in [0, 1] into what the network takes.

    torchvision's networks keep their three input channels, so that their weights load into the plain class.
    """
    if settings.name not in TORCHVISION_MODELS:
        return images
    mean, std = _imagenet_statistics(images.device, images.dtype)
    return (images - mean) / std


@cache
def _imagenet_statistics(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Made once, because copying them to a GPU makes the host wait for it."""
    with torch.inference_mode(False):
        return torch.tensor([_IMAGENET_MEAN, _IMAGENET_STD], device=device, dtype=dtype).view(2, 3, 1, 1)


def example_inputs(network: nn.Module, settings: ModelSettings, image_shape: tuple[int, ...]) -> Tensor:
    """Two images of noise, always the same, as `network` takes them."""
    images = torch.rand(2, *image_shape, generator=torch.Generator().manual_seed(0))
    return network_input(images, settings).to(next(network.parameters(), images))


def _torchvision_network(settings: ModelSettings, classes: int) -> nn.Module:
    # Importing torchvision takes seconds, which runs of the other models need not pay.
    from torchvision import models

    network: Any = _construct(getattr(models, settings.name), settings, {"num_classes": classes})
    if settings.stem == "small":
        convolution = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
        if isinstance(network, models.DenseNet):
            network.features.conv0, network.features.pool0 = convolution, nn.Identity()
        else:
            network.conv1, network.maxpool = convolution, nn.Identity()
    return network


def _construct(build: Callable[..., Any], settings: ModelSettings, defaults: dict[str, Any]) -> nn.Module:
    try:
        network = build(**(defaults | settings.arguments))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"model: cannot build {settings.name}: {error}. Check model.arguments.") from error
    if not isinstance(network, nn.Module):
        raise ConfigError(
            f"model.name: {settings.name} gives a {type(network).__name__}, not a torch.nn.Module."
        )
    return network
