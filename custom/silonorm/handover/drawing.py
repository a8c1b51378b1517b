"""What a model finds, brought back onto the image as it is stored: saliency maps and masks."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from silonorm.artifacts.model import TrainedModel
from silonorm.data.checks.preview import as_image, save_png
from silonorm.data.images.files import read_picture
from silonorm.data.masks import PALETTE
from silonorm.data.volumes.nifti import write_nifti
from silonorm.data.volumes.volume import Volume, resampled
from silonorm.handover.inputs import Loaded, LoadedImage
from silonorm.nn.saliency import saliency

_COLOUR = np.array([1, 0.25, 0], np.float32)[:, None, None]
_OPACITY = 0.55


def draw_saliency(model: TrainedModel, image: LoadedImage, scores: Sequence[float], path: Path) -> None:
    """For the positive class, or without one for the likeliest."""
    positive = model.description.positive_index()
    inputs = model.inputs(torch.from_numpy(image.pixels[None]))
    evidence = saliency(model.network, inputs, int(np.argmax(scores)) if positive is None else positive)
    cover = _OPACITY * image.placement.on_original(evidence.numpy())
    picture = read_picture(image.content, model.description.images.version)
    save_png(as_image((1 - cover) * picture.pixels + cover * _COLOUR), path)


def write_mask(image: Loaded, probabilities: np.ndarray, path: Path) -> np.ndarray:
    """Writes and returns each stored pixel's likeliest class. What the model did not see is background."""
    if isinstance(image, LoadedImage):
        mask = np.argmax([image.placement.on_original(each) for each in probabilities], axis=0).astype(
            np.uint8
        )
        picture = Image.fromarray(mask)
        picture.putpalette(np.array(PALETTE, np.uint8).tobytes())
        save_png(picture, path)
    else:
        mask = (
            resampled(Volume(probabilities, image.affine), image.stored.grid, "bilinear")
            .argmax(axis=0)
            .astype(np.uint8)
        )
        write_nifti(path, mask, image.stored)
    return mask
