"""The public way from an image file to a model's input."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from silonorm.artifacts.model import TrainedModel, read_model
from silonorm.core.errors import ConfigError
from silonorm.core.settings import validate
from silonorm.data.images.preprocessing import model_input, prepare_file
from silonorm.data.images.settings import ImageSettings


def preprocess(
    image: Path | str | bytes,
    model: TrainedModel | Path | str | None = None,
    *,
    kind: Literal["auto", "plain", "mammogram"] | None = None,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
) -> np.ndarray:
    """C × H × W values of float32 in [0, 1]: for a model or its folder, or by a study's `images:` keys."""
    keys = {key: value for key, value in {"kind": kind, "size": size, "channels": channels}.items() if value}
    if model and keys:
        raise ConfigError(f"A model has its own image settings. Give it or {min(keys)}, not both.")
    if model:
        description = model.description if isinstance(model, TrainedModel) else read_model(Path(model))[1]
        settings = description.file_settings()
    else:
        settings = validate(ImageSettings, keys, None, "preprocess")
    prepared, settled, _ = prepare_file(image if isinstance(image, bytes) else Path(image), settings)
    return model_input(prepared.pixels, settled)
