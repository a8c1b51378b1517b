"""Score new images with a trained model, preprocessed as its training images were."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from silonorm.artifacts.model import (
    WEIGHTS_FILE,
    ModelDescription,
    TrainedModel,
    load_model,
    require_weights,
    require_whole,
    write_model,
)
from silonorm.core.errors import ConfigError, DataError
from silonorm.core.seeds import random_stream
from silonorm.data.cases import Level
from silonorm.data.images.settings import ImageSettings
from silonorm.handover.cases import Prediction, ScoredFile, by_case
from silonorm.handover.drawing import draw_saliency, write_mask
from silonorm.handover.inputs import LoadedImage, OutputFolder, Source, sources
from silonorm.nn.norm.adaptation import reestimate_statistics
from silonorm.tasks.by_name import TASKS
from silonorm.training.devices import choose_device

BATCH = 16
# Fewer images give poor statistics, and more hardly change them.
FEWEST_TO_ADAPT = 16
MOST_TO_ADAPT = 1024
_NOT_FINITE = "the model's output is not finite"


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
    adapted = {"lacks": None, "site": "adapted"}
    return TrainedModel(model.network, description.model_copy(update=adapted))


def keep_model(model: TrainedModel, folder: Path) -> None:
    if (folder / WEIGHTS_FILE).exists():
        raise ConfigError(f"{folder} already holds a model. Choose another folder.")
    write_model(folder, model.network.state_dict(), model.description)


def predict(
    model: TrainedModel,
    paths: Iterable[Path],
    level: Level = "image",
    explain: Path | None = None,
    out: Path | None = None,
) -> Iterator[Prediction]:
    """One result for each file, in order, or for each case. A folder or zip stands for the images in it."""
    description, paths, settled = model.description, list(paths), model.description.file_settings()
    _require_fitting_options(description, level, bool(explain), bool(out))
    found = [source for path in paths for source in sources(path, settled)]
    if out:
        return map(partial(_segmented, model, OutputFolder(out, "--out", paths, found)), found)
    maps = OutputFolder(explain, "--explain", paths, found) if explain else None
    # Volumes differ in size.
    scored = _scored(model, iter(found), 1 if settled.kind == "volume" else BATCH, maps)
    results = (
        (each.prediction for each in scored)
        if level == "image"
        else by_case(list(scored), description, level)
    )
    return map(partial(_with_verdict, description), results)


def _with_verdict(description: ModelDescription, prediction: Prediction) -> Prediction:
    """One threshold decides at every level, so an exam is recalled if one of its breasts is."""
    if not prediction.probabilities:
        return prediction
    scores, threshold = np.array([[*prediction.probabilities.values()]]), description.threshold
    [verdict] = description.loaded_task.verdicts(scores, description.classes)
    above = verdict == threshold.positive_class if threshold else None
    return replace(prediction, prediction=verdict, above_threshold=above)


def _require_fitting_options(description: ModelDescription, level: str, explain: bool, out: bool) -> None:
    if level not in get_args(Level):
        raise ConfigError(f"level is {level!r}; choose image, breast or exam.")
    if out != TASKS[description.task].is_dense:
        raise ConfigError(
            "--out is for a segmentation's masks."
            if out
            else "This model segments. Give --out a folder for its masks."
        )
    if (explain or level != "image") and (
        description.task != "classification" or description.images.kind == "volume"
    ):
        raise ConfigError("--explain and --level are for a classification of 2-D images.")
    if level == "exam" and description.positive_index() is None:
        raise ConfigError("This model has no positive class, so no breast can decide an exam. Score breasts.")


def _scored(
    model: TrainedModel, found: Iterator[Source], at_once: int, maps: OutputFolder | None
) -> Iterator[ScoredFile]:
    while batch := list(islice(found, at_once)):
        loaded = [source.load() for source in batch]
        usable = [image.pixels for image in loaded if not isinstance(image, str)]
        rows = iter(model.probabilities(torch.from_numpy(np.stack(usable))).tolist() if usable else ())
        for source, image in zip(batch, loaded, strict=True):
            if isinstance(image, str):
                yield ScoredFile(Prediction(source.name, {}, image), None)
            elif not np.isfinite(scores := next(rows)).all():
                yield ScoredFile(Prediction(source.name, {}, _NOT_FINITE), None)
            else:
                if maps and isinstance(image, LoadedImage):
                    draw_saliency(model, image, scores, maps.path(source, ".saliency.png"))
                by_class = dict(zip(model.description.classes, scores, strict=True))
                yield ScoredFile(Prediction(source.name, by_class, image.remark, image.exam), image.header)


def _segmented(model: TrainedModel, masks: OutputFolder, source: Source) -> Prediction:
    if isinstance(image := source.load(), str):
        return Prediction(source.name, {}, image)
    [probabilities] = model.probabilities(torch.from_numpy(image.pixels[None])).numpy()
    if not np.isfinite(probabilities).all():
        return Prediction(source.name, {}, _NOT_FINITE)
    path, classes = (
        masks.path(source, ".mask.png" if isinstance(image, LoadedImage) else ".mask.nii.gz"),
        model.description.classes,
    )
    sizes = np.bincount(write_mask(image, probabilities, path).ravel(), minlength=len(classes)).tolist()
    return Prediction(
        source.name, {}, image.remark, mask=str(path), sizes=dict(zip(classes, sizes, strict=True))
    )


def _adaptation_batches(path: Path, settled: ImageSettings, say: Callable[[str], None]) -> Iterator[Tensor]:
    """Shuffled, because neighbouring files share a patient, and a batch of them understates the variance."""
    from monai.transforms import ResizeWithPadOrCrop

    # Of a volume, the middle patch.
    files, to_size = sources(path, settled), ResizeWithPadOrCrop(settled.shape)
    batch: list[np.ndarray] = []
    used = 0
    for position in random_stream("adapt").permutation(len(files)):
        if isinstance(image := files[position].load(), str):
            say(f"{files[position].name} is left out: {image}.")
            continue
        # Hold a full batch back, so that the last one is never smaller.
        if len(batch) == 2 * BATCH:
            yield torch.from_numpy(np.stack(batch[:BATCH]))
            del batch[:BATCH]
        batch.append(to_size(image.pixels).numpy())
        used += 1
        if used == MOST_TO_ADAPT:
            break
    if used < FEWEST_TO_ADAPT:
        raise DataError(f"Adapting needs at least {FEWEST_TO_ADAPT} usable images, and {path} has {used}.")
    yield torch.from_numpy(np.stack(batch))
    say(f"Re-estimated the BN statistics on {used:,} images.")
