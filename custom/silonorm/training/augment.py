"""Random changes to a training batch. Each sample draws its own, from a generator that the caller seeds."""

import math
from collections.abc import Iterable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Generator, Tensor

from silonorm.core.errors import ConfigError
from silonorm.core.plugins import Plugin
from silonorm.training.settings import Augmentation

Pair = tuple[Tensor, Tensor]

# Shares of a side. An eighth is the usual 4 pixels of a 32-pixel image.
_SHIFT = 1 / 8
_MEDICAL_SHIFT = 0.05
_ROTATION = math.radians(15)
_ZOOM = 1.1
_GAMMA = 1.25
_CONTRAST = 1.15
_BRIGHTNESS = 0.05


def augment(images: Tensor, kind: Augmentation, generator: Generator) -> Tensor:
    """A changed copy of a batch in [0, 1]. `generator` is always on the CPU."""
    return augment_with_masks(images, images[:, :0], kind, generator)[0]


def augment_with_masks(images: Tensor, masks: Tensor, kind: Augmentation, generator: Generator) -> Pair:
    """The masks, which have one channel or none, move with the images and keep their values."""
    if kind == "none":
        return images, masks
    if isinstance(kind, Plugin):
        return _users_own(images, masks, kind, generator)
    if kind == "medical" and images.ndim in (4, 5):
        images, masks = (_warp if images.ndim == 4 else _warp_volumes)(images, masks, generator)
        return _change_tones(images, generator), masks
    if images.ndim != 4:
        remedy = "`medical` or `none`" if images.ndim == 5 else "`none`"
        raise ConfigError(
            f"Augmentation {kind!r} needs 2-D images, and these are {images.ndim - 2}-D. Use {remedy}."
        )
    both = _shift(torch.cat([images, masks.to(images)], dim=1), generator, mirror=kind == "natural")
    return both[:, : images.shape[1]], both[:, images.shape[1] :].to(masks)


def _users_own(images: Tensor, masks: Tensor, plugin: Plugin, generator: Generator) -> Pair:
    transform = plugin.load("local.augment")
    if masks.numel() and plugin.name.startswith("torchvision."):
        from torchvision.tv_tensors import Image, Mask

        return _one_by_one(
            transform, map(Image, images), map(Mask, masks), (images, masks), plugin.name, generator
        )
    return _one_by_one(transform, images, masks, (images, masks), plugin.name, generator)


def _one_by_one(
    transform: Any,
    images: Iterable[Tensor],
    masks: Iterable[Tensor],
    like: Pair,
    name: str,
    generator: Generator,
) -> Pair:
    """As torchvision's and MONAI's transforms expect: an image, or with a mask the dictionary of both."""
    if hasattr(transform, "set_random_state"):
        transform.set_random_state(int(torch.randint(1 << 31, (), generator=generator)))
    pairs = []
    for image, mask in zip(images, masks, strict=True):
        try:
            pair = (
                itemgetter("image", "label")(transform({"image": image, "label": mask}))
                if mask.numel()
                else (transform(image), mask)
            )
        except (TypeError, KeyError, AttributeError, IndexError, ValueError) as error:
            if not mask.numel():
                raise
            raise ConfigError(
                f"local.augment: {name} must take and return a dictionary of `image` and `label`."
            ) from error
        pairs.append([torch.as_tensor(each).as_subclass(Tensor) for each in pair])
    if any(each.shape != batch.shape[1:] for pair in pairs for each, batch in zip(pair, like, strict=True)):
        raise ConfigError(f"local.augment: {name} must keep the shape {tuple(like[0].shape[1:])}.")
    changed, moved = map(torch.stack, zip(*pairs, strict=True))
    if (moved.float() % 1).any():
        raise ConfigError(f"local.augment: {name} blends the mask's classes. Give `label` the mode nearest.")
    return changed.to(like[0]), moved.to(like[1])


def _warp_volumes(images: Tensor, masks: Tensor, generator: Generator) -> Pair:
    """No flips, since many structures have a side."""
    from monai.transforms import RandAffined

    keys = ["image", "label"] if masks.numel() else ["image"]
    ranges = {"rotate_range": [_ROTATION] * 3, "scale_range": [_ZOOM - 1] * 3}
    ranges["translate_range"] = [_MEDICAL_SHIFT * side for side in images.shape[2:]]
    warp = RandAffined(
        keys, prob=1, mode=["bilinear", "nearest"][: len(keys)], padding_mode="zeros", **ranges
    )
    warp.set_random_state(int(torch.randint(1 << 31, (), generator=generator)))
    warped = [warp({"image": image, "label": mask}) for image, mask in zip(images, masks, strict=True)]
    changed, moved = (
        torch.stack([each[key].as_subclass(Tensor) for each in warped]) for key in ("image", "label")
    )
    return changed.to(images), moved.to(masks)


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


def _warp(images: Tensor, masks: Tensor, generator: Generator) -> Pair:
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
    sample = partial(
        torch.nn.functional.grid_sample, grid=grid, padding_mode="reflection", align_corners=False
    )
    return sample(images), sample(masks.to(images), mode="nearest").to(masks) if masks.numel() else masks


def _change_tones(images: Tensor, generator: Generator) -> Tensor:
    gamma, contrast, brightness = _uniform(images, 3, generator).view(3, -1, *[1] * (images.ndim - 1))
    images = images.clamp(min=0) ** (_GAMMA**gamma)
    mean = images.mean(tuple(range(1, images.ndim)), keepdim=True)
    return ((images - mean) * _CONTRAST**contrast + mean + _BRIGHTNESS * brightness).clamp_(0, 1)
