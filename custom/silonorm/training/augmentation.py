"""Random changes to a training batch. Each sample draws its own, from a generator that the caller seeds."""

import math

import torch
from torch import Generator, Tensor

from silonorm.core.errors import ConfigError
from silonorm.core.plugins import Plugin
from silonorm.training.settings import Augmentation

# Shares of a side. An eighth is the usual 4 pixels of a 32-pixel image.
_SHIFT = 1 / 8
_MEDICAL_SHIFT = 0.05
_ROTATION = math.radians(15)
_ZOOM = 1.1
_GAMMA = 1.25
_CONTRAST = 1.15
_BRIGHTNESS = 0.05


def augment(images: Tensor, kind: Augmentation, generator: Generator) -> Tensor:
    """A changed copy of a batch, N × C × H × W in [0, 1]. `generator` is always on the CPU."""
    if kind == "none":
        return images
    if isinstance(kind, Plugin):
        return _users_own(images, kind, generator)
    if images.ndim != 4:
        raise ConfigError(
            f"Augmentation {kind!r} needs 2-D images, and these are {images.ndim - 2}-D. Use `none`."
        )
    if kind == "medical":
        return _change_tones(_warp(images, generator), generator)
    return _shift(images, generator, mirror=kind == "natural")


def _users_own(images: Tensor, plugin: Plugin, generator: Generator) -> Tensor:
    """One image at a time, as torchvision's and MONAI's transforms expect. MONAI's hold their own stream."""
    transform = plugin.load("local.augment")
    if hasattr(transform, "set_random_state"):
        transform.set_random_state(int(torch.randint(1 << 31, (), generator=generator)))
    changed = [torch.as_tensor(transform(image)).as_subclass(Tensor) for image in images]
    if any(image.shape != images.shape[1:] for image in changed):
        raise ConfigError(f"local.augment: {plugin.name} must keep the shape {tuple(images.shape[1:])}.")
    return torch.stack(changed).to(images)


def _uniform(images: Tensor, count: int, generator: Generator) -> Tensor:
    """`count` numbers in [-1, 1) for each sample, count × N."""
    return (torch.rand(count, len(images), generator=generator) * 2 - 1).to(images, non_blocking=True)


def _shift(images: Tensor, generator: Generator, mirror: bool) -> Tensor:
    count, channels, height, width = images.shape
    down, across = max(1, int(height * _SHIFT)), max(1, int(width * _SHIFT))
    padded = torch.nn.functional.pad(images, (across, across, down, down))
    rows = torch.randint(2 * down + 1, (count, 1), generator=generator) + torch.arange(height)
    columns = torch.randint(2 * across + 1, (count, 1), generator=generator) + torch.arange(width)
    if mirror:
        columns = torch.where(torch.rand(count, 1, generator=generator) < 0.5, columns.flip(1), columns)
    places = (rows[:, :, None] * padded.shape[3] + columns[:, None, :]).view(count, 1, -1)
    # A blocking copy would make the host wait for a GPU.
    places = places.to(images.device, non_blocking=True)
    return padded.flatten(2).gather(2, places.expand(-1, channels, -1)).view(images.shape)


def _warp(images: Tensor, generator: Generator) -> Tensor:
    """Flips, rotation, zoom and shift in one resampling, so that fine detail is blurred only once."""
    turn, zoom, across, down, mirror, upend = _uniform(images, 6, generator)
    cos, sin = (turn * _ROTATION).cos() * _ZOOM**zoom, (turn * _ROTATION).sin() * _ZOOM**zoom
    x_sign, y_sign = torch.where(mirror < 0, -1, 1), torch.where(upend < 0, -1, 1)
    # The grid runs from -1 to 1 on both axes. Without the aspect ratio a rotation would shear.
    aspect = images.shape[2] / images.shape[3]
    matrix = torch.stack(
        [
            torch.stack([cos * x_sign, -sin * y_sign * aspect, 2 * _MEDICAL_SHIFT * across], 1),
            torch.stack([sin * x_sign / aspect, cos * y_sign, 2 * _MEDICAL_SHIFT * down], 1),
        ],
        1,
    )
    grid = torch.nn.functional.affine_grid(matrix, list(images.shape), align_corners=False)
    return torch.nn.functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _change_tones(images: Tensor, generator: Generator) -> Tensor:
    gamma, contrast, brightness = _uniform(images, 3, generator)[:, :, None, None, None]
    images = images.clamp(min=0) ** (_GAMMA**gamma)
    mean = images.mean((1, 2, 3), keepdim=True)
    return ((images - mean) * _CONTRAST**contrast + mean + _BRIGHTNESS * brightness).clamp_(0, 1)
