"""The public way from an image file to a model's input."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from silonorm.artifacts.model import TrainedModel, read_model
from silonorm.core.errors import ConfigError, DataError
from silonorm.core.settings import validate
from silonorm.data.images.preprocessing import model_input, prepare_file
from silonorm.data.images.settings import ImageSettings
from silonorm.handover.inputs import sources


def preprocess(
    image: Path | str | bytes,
    model: TrainedModel | Path | str | None = None,
    *,
    kind: Literal["auto", "plain", "mammogram", "volume"] | None = None,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    spacing: float | Sequence[float] | None = None,
    window: Sequence[float] | Literal["percentiles"] | None = None,
    version: int | None = None,
) -> np.ndarray:
    """Channels × sides of float32 in [0, 1]: for a model or its folder, or by a study's `images:` keys."""
    given = {"kind": kind, "size": size, "channels": channels, "spacing": spacing, "window": window}
    keys = {key: value for key, value in (given | {"version": version}).items() if value}
    if model and keys:
        raise ConfigError(f"A model has its own image settings. Give it or {min(keys)}, not both.")
    if model:
        description = model.description if isinstance(model, TrainedModel) else read_model(Path(model))[1]
        settings = description.file_settings()
    else:
        settings = validate(ImageSettings, keys, None, "preprocess")
    if settings.kind == "volume":
        found = [] if isinstance(image, bytes) else sources(Path(image), settings.for_volumes())
        if len(found) != 1:
            raise ConfigError("Give the path of one NIfTI file, or of one folder of DICOM slices.")
        if isinstance(volume := found[0].load(), str):
            raise DataError(f"{found[0].name} cannot be used: {volume}.")
        return volume.pixels
    prepared, settled, _ = prepare_file(image if isinstance(image, bytes) else Path(image), settings)
    return model_input(prepared.pixels, settled)
