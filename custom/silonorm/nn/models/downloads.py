"""Fetch pretrained weights by name, into the library's own cache. Only the server does."""

from contextlib import suppress
from pathlib import Path

import torch

from silonorm.core.errors import ConfigError
from silonorm.nn.models.zoo import torchvision_function
from silonorm.nn.settings import ModelSettings

_OFFLINE = "Offline, give the path of a weights file."


def download(settings: ModelSettings) -> Path:
    return _from_torchvision(settings) if settings.pretrained == "imagenet" else _from_hub(settings)


def _from_hub(settings: ModelSettings) -> Path:
    name = str(settings.pretrained)
    repository, _, revision = name.partition("@")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ConfigError(
            f"model.pretrained: {name} is no file, and Hugging Face needs silonorm's `coordinator` extra. "
            "Install that, or give the path of a weights file."
        ) from error

    try:
        path = Path(hf_hub_download(repository, "model.safetensors", revision=revision or None))
    # Its errors come from several libraries, and have no common base.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ConfigError(
            f"model.pretrained: {name} is no file, and Hugging Face gave no model.safetensors for it "
            f"({reason}). {_OFFLINE}"
        ) from error
    if settings.library == "timm":
        # It states the standardisation, and lands beside the weights. Not every model has one.
        with suppress(Exception):
            hf_hub_download(repository, "config.json", revision=revision or None)
    return path


def _from_torchvision(settings: ModelSettings) -> Path:
    if not (name := torchvision_function(settings)):
        raise ConfigError(
            f"model.pretrained: torchvision has no weights for {settings.name}. Give a weights file."
        )
    from torchvision.models import get_model_weights

    try:
        weights = get_model_weights(name).DEFAULT
        weights.get_state_dict(check_hash=True, weights_only=True)
    except (OSError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"model.pretrained: could not download torchvision's {name} weights ({error}). {_OFFLINE}"
        ) from error
    return Path(torch.hub.get_dir(), "checkpoints", Path(weights.url).name)
