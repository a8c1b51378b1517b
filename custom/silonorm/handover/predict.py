"""Score new images with a trained model, preprocessed as its training images were."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from silonorm.artifacts.model import (
    WEIGHTS_FILE,
    TrainedModel,
    load_model,
    require_weights,
    require_whole,
    write_model,
)
from silonorm.core.errors import ConfigError, DataError
from silonorm.core.seeds import random_stream
from silonorm.data.cases import Level
from silonorm.data.checks.doubts import remarks
from silonorm.data.images.files import read_content, read_exam, read_header
from silonorm.data.images.picture import Header, ImageError
from silonorm.data.images.placement import Placement
from silonorm.data.images.preprocessing import model_input, prepare
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.store import ImageFile, ImageStore, open_file
from silonorm.handover.cases import Prediction, ScoredFile, by_case, with_verdict
from silonorm.handover.explaining import Explainer
from silonorm.nn.norm.adaptation import reestimate_statistics
from silonorm.training.devices import choose_device

BATCH = 16
# Fewer images give poor statistics, and more hardly change them.
FEWEST_TO_ADAPT = 16
MOST_TO_ADAPT = 1024


class _Loaded(NamedTuple):
    pixels: np.ndarray
    placement: Placement
    header: Header
    exam: str | None
    remark: str | None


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
    (require_weights if adapt else require_whole)(folder, description)
    model.network.to(choose_device(device))
    if adapt is None:
        return model
    if description.model.norm in ("reference", "frozen"):
        raise ConfigError(
            f"--adapt would spoil this model: it was trained with model.norm: {description.model.norm}, "
            "so its BN statistics are not those of any images. Leave --adapt out."
        )
    batches = _adaptation_batches(adapt, description.file_settings(), say)
    reestimate_statistics(model.network, map(model.inputs, batches))
    # The threshold was fixed for other statistics.
    adapted = {"lacks": None, "site": "adapted", "threshold": None}
    return TrainedModel(model.network, description.model_copy(update=adapted))


def keep_model(model: TrainedModel, folder: Path) -> None:
    if (folder / WEIGHTS_FILE).exists():
        raise ConfigError(f"{folder} already holds a model. Choose another folder.")
    write_model(folder, model.network.state_dict(), model.description)


def predict(
    model: TrainedModel, paths: Iterable[Path], level: Level = "image", explain: Path | None = None
) -> Iterator[Prediction]:
    """One result for each file, in order, or for each case. A folder or zip stands for the images in it."""
    description, paths = model.description, list(paths)
    if level not in get_args(Level):
        raise ConfigError(f"level is {level!r}; choose image, breast or exam.")
    if level == "exam" and description.positive_index() is None:
        raise ConfigError("This model has no positive class, so no breast can decide an exam. Score breasts.")
    files, settled = [file for path in paths for file in _files(path)], description.file_settings()
    explainer = Explainer(model, explain, paths, files) if explain else None
    scored = _scored(model, settled, iter(files), level != "image", explainer)
    found = (
        (each.prediction for each in scored)
        if level == "image"
        else by_case(list(scored), description, level)
    )
    return (with_verdict(prediction, description, level) for prediction in found)


def _scored(
    model: TrainedModel,
    settled: ImageSettings,
    files: Iterator[ImageFile],
    with_exam: bool,
    explainer: Explainer | None,
) -> Iterator[ScoredFile]:
    while batch := list(islice(files, BATCH)):
        loaded = [_load(file, settled, with_exam) for file in batch]
        usable = [image.pixels for image in loaded if isinstance(image, _Loaded)]
        rows = iter(model.probabilities(torch.from_numpy(np.stack(usable))).tolist() if usable else ())
        for file, image in zip(batch, loaded, strict=True):
            if isinstance(image, str):
                yield ScoredFile(Prediction(file.name, {}, image), None)
            elif not np.isfinite(scores := next(rows)).all():
                yield ScoredFile(Prediction(file.name, {}, "the model's output is not finite"), None)
            else:
                if explainer:
                    explainer.draw(file, image.pixels, image.placement, scores)
                by_class = dict(zip(model.description.classes, scores, strict=True))
                yield ScoredFile(Prediction(file.name, by_class, image.remark, image.exam), image.header)


def _files(path: Path) -> list[ImageFile]:
    if not path.is_dir() and path.suffix.lower() != ".zip":
        return [ImageFile(str(path), partial(open_file, path))]
    store = ImageStore(path)
    names = list(filter(store.holds_image, store.names))
    if not names:
        raise ConfigError(f"{path} holds no DICOM, PNG, JPEG or TIFF file.")
    return [ImageFile(str(path / name), partial(store.open, name)) for name in names]


def _load(file: ImageFile, settled: ImageSettings, with_exam: bool = False) -> _Loaded | str:
    """Or why it cannot be used."""
    try:
        with file.open() as stream:
            header = read_header(stream)
            prepared = prepare(read_content(stream), settled)
            exam = read_exam(stream) if with_exam and header.exam else None
    except ImageError as error:
        return str(error)
    remark = remarks(header, prepared.flaws, settled)
    return _Loaded(model_input(prepared.pixels, settled), prepared.placement, header, exam, remark)


def _adaptation_batches(path: Path, settled: ImageSettings, say: Callable[[str], None]) -> Iterator[Tensor]:
    """Shuffled, because neighbouring files share a patient, and a batch of them understates the variance."""
    files = _files(path)
    batch: list[np.ndarray] = []
    used = 0
    for position in random_stream("adapt").permutation(len(files)):
        if isinstance(image := _load(files[position], settled), str):
            say(f"{files[position].name} is left out: {image}.")
            continue
        # Hold a full batch back, so that the last one is never smaller.
        if len(batch) == 2 * BATCH:
            yield torch.from_numpy(np.stack(batch[:BATCH]))
            del batch[:BATCH]
        batch.append(image.pixels)
        used += 1
        if used == MOST_TO_ADAPT:
            break
    if used < FEWEST_TO_ADAPT:
        raise DataError(f"Adapting needs at least {FEWEST_TO_ADAPT} usable images, and {path} has {used}.")
    yield torch.from_numpy(np.stack(batch))
    say(f"Re-estimated the BN statistics on {used:,} images.")
