"""Saliency maps, laid on the images as they are stored."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from silonorm.artifacts.model import TrainedModel
from silonorm.core.errors import ConfigError
from silonorm.core.files import writing
from silonorm.data.checks.preview import as_image, save_png
from silonorm.data.images.files import read_content, read_picture
from silonorm.data.images.placement import Placement
from silonorm.data.images.store import ImageFile
from silonorm.nn.saliency import saliency

_COLOUR = np.array([1, 0.25, 0], np.float32)[:, None, None]
_OPACITY = 0.55


class Explainer:
    """Writes `<folder>/<the file's path below what all files share>.saliency.png`."""

    def __init__(
        self, model: TrainedModel, folder: Path, given: Sequence[Path], files: Sequence[ImageFile]
    ) -> None:
        if inside := next((path for path in given if folder.resolve().is_relative_to(path.resolve())), None):
            raise ConfigError(
                f"--explain {folder} lies in {inside}, where its pictures would be scored next time."
            )
        with writing(folder):
            # The pictures show patients.
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._model, self._folder = model, folder
        self._root = os.path.commonpath([_absolute(file).parent for file in files] or [Path.cwd()])

    def draw(
        self, file: ImageFile, pixels: np.ndarray, placement: Placement, scores: Sequence[float]
    ) -> None:
        """For the positive class, or without one for the likeliest."""
        positive = self._model.description.positive_index()
        inputs = self._model.inputs(torch.from_numpy(pixels[None]))
        evidence = saliency(
            self._model.network, inputs, int(np.argmax(scores)) if positive is None else positive
        )
        cover = _OPACITY * placement.on_original(evidence.numpy())
        with file.open() as stream:
            original = read_picture(read_content(stream)).pixels
        path = self._folder / f"{_absolute(file).relative_to(self._root)}.saliency.png"
        save_png(as_image((1 - cover) * original + cover * _COLOUR), path)


def _absolute(file: ImageFile) -> Path:
    return Path(os.path.normpath(Path(file.name).absolute()))
