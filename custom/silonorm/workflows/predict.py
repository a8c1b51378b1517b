"""Score new images with a trained model, preprocessed as its training images were."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from silonorm.artifacts.model import WEIGHTS_FILE, ModelDescription, TrainedModel, load_model, write_model
from silonorm.core.errors import ConfigError, DataError
from silonorm.core.seeds import random_stream
from silonorm.data.checks.doubts import remarks
from silonorm.data.images.files import read_content, read_header
from silonorm.data.images.picture import ImageError
from silonorm.data.images.preprocessing import model_input, prepare
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.store import ImageFile, ImageStore, open_file
from silonorm.nn.norm.adaptation import reestimate_statistics
from silonorm.training.devices import choose_device

BATCH = 16
# Fewer images give poor statistics, and more hardly change them.
FEWEST_TO_ADAPT = 16
MOST_TO_ADAPT = 1024


@dataclass(frozen=True)
class Prediction:
    image: str
    # By class. Empty if the image could not be used.
    probabilities: dict[str, float]
    # Why it could not be used, or why its score deserves less trust.
    remark: str | None = None


def load_for_prediction(
    folder: Path,
    *,
    adapt: Path | None = None,
    device: str = "auto",
    say: Callable[[str], None] = lambda _: None,
) -> TrainedModel:
    """A whole model. `adapt` is a folder or zip of unlabelled images for re-estimating BN statistics."""
    model = load_model(folder)
    description = model.description
    if description.lacks == "weights" or (description.lacks and adapt is None):
        raise _incomplete(folder, description)
    model.network.to(choose_device(device))
    if adapt is None:
        return model
    if description.model.norm in ("reference", "frozen"):
        raise ConfigError(
            f"--adapt would spoil this model: it was trained with model.norm: {description.model.norm}, "
            "so its BN statistics are not those of any images. Leave --adapt out."
        )
    batches = _adaptation_batches(adapt, _preprocessing(description), say)
    reestimate_statistics(model.network, map(model.inputs, batches))
    return TrainedModel(model.network, description.model_copy(update={"lacks": None, "site": "adapted"}))


def keep_model(model: TrainedModel, folder: Path) -> None:
    if (folder / WEIGHTS_FILE).exists():
        raise ConfigError(f"{folder} already holds a model. Choose another folder.")
    write_model(folder, model.network.state_dict(), model.description)


def predict(model: TrainedModel, paths: Iterable[Path]) -> Iterator[Prediction]:
    """One result for each file, in order. A folder or zip stands for the images in it."""
    files = [file for path in paths for file in _files(path)]
    return _scored(model, _preprocessing(model.description), iter(files))


def _scored(model: TrainedModel, settled: ImageSettings, files: Iterator[ImageFile]) -> Iterator[Prediction]:
    while batch := list(islice(files, BATCH)):
        loaded = [_load(file, settled) for file in batch]
        usable = [image for image, _ in loaded if image is not None]
        scores = iter(model.probabilities(torch.from_numpy(np.stack(usable))).tolist() if usable else ())
        for file, (image, remark) in zip(batch, loaded, strict=True):
            by_class = (
                {} if image is None else dict(zip(model.description.classes, next(scores), strict=True))
            )
            if not np.isfinite(list(by_class.values())).all():
                by_class, remark = {}, "the model's output is not finite"
            yield Prediction(file.name, by_class, remark)


def _incomplete(folder: Path, description: ModelDescription) -> ConfigError:
    sites = sorted(path.parent for path in folder.glob(f"sites/*/{WEIGHTS_FILE}"))
    remedy = f"Give a site's folder{f', such as {sites[0]}' if sites else ''}"
    if description.lacks == "bn_statistics":
        return ConfigError(
            f"{description.method} keeps the BN statistics at the sites, so the model in {folder} has none. "
            f"{remedy}, or estimate them with --adapt on a folder of your own images."
        )
    return ConfigError(
        f"{description.method} keeps some weights at the sites, so {folder} has no whole model. {remedy}."
    )


def _preprocessing(description: ModelDescription) -> ImageSettings:
    channels, *sides = description.image_shape
    if len(sides) != 2 or channels not in (1, 3):
        shape = " × ".join(map(str, description.image_shape))
        raise ConfigError(f"This model takes arrays of {shape}, not image files. Load it in Python.")
    # Only a model trained on arrays still says `auto`.
    kind = "mammogram" if description.images.kind == "mammogram" else "plain"
    return ImageSettings.model_validate({"kind": kind, "size": sides, "channels": channels})


def _files(path: Path) -> list[ImageFile]:
    if not path.is_dir() and path.suffix.lower() != ".zip":
        return [ImageFile(str(path), partial(open_file, path))]
    store = ImageStore(path)
    names = list(filter(store.holds_image, store.names))
    if not names:
        raise ConfigError(f"{path} holds no DICOM, PNG, JPEG or TIFF file.")
    return [ImageFile(str(path / name), partial(store.open, name)) for name in names]


def _load(file: ImageFile, settled: ImageSettings) -> tuple[np.ndarray | None, str | None]:
    try:
        with file.open() as stream:
            header = read_header(stream)
            prepared = prepare(read_content(stream), settled)
    except ImageError as error:
        return None, str(error)
    return model_input(prepared.pixels, settled), remarks(header, prepared.flaws, settled)


def _adaptation_batches(path: Path, settled: ImageSettings, say: Callable[[str], None]) -> Iterator[Tensor]:
    """Shuffled, because neighbouring files share a patient, and a batch of them understates the variance."""
    files = _files(path)
    batch: list[np.ndarray] = []
    used = 0
    for position in random_stream("adapt").permutation(len(files)):
        image, remark = _load(files[position], settled)
        if image is None:
            say(f"{files[position].name} is left out: {remark}.")
            continue
        # Hold a full batch back, so that the last one is never smaller.
        if len(batch) == 2 * BATCH:
            yield torch.from_numpy(np.stack(batch[:BATCH]))
            del batch[:BATCH]
        batch.append(image)
        used += 1
        if used == MOST_TO_ADAPT:
            break
    if used < FEWEST_TO_ADAPT:
        raise DataError(f"Adapting needs at least {FEWEST_TO_ADAPT} usable images, and {path} has {used}.")
    yield torch.from_numpy(np.stack(batch))
    say(f"Re-estimated the BN statistics on {used:,} images.")
