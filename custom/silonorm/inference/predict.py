"""Scores new images with a trained model, each read as its training images were."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor, nn

from silonorm.core.errors import ConfigError, DataError
from silonorm.core.files import writing
from silonorm.core.process import Say, silent
from silonorm.core.settings import validate
from silonorm.core.tensors import random_stream
from silonorm.data.case import Case, Level, grouped, missing_views
from silonorm.data.check import preview, problems, reading, rows
from silonorm.data.images import preprocessing
from silonorm.data.images.picture import Header, ImageError
from silonorm.data.images.reader import READERS, Files, Listing, LoadedImage, load, load_image
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.store import ImageFile, ImageStore, open_file
from silonorm.data.lazy import dicom, monai
from silonorm.nn.norm.normaliser import reestimate_statistics
from silonorm.results import model as model_files
from silonorm.results.model import ModelDescription, TrainedModel
from silonorm.tasks.classification import case_scores
from silonorm.training.device import choose_device

BATCH = 16
# Fewer images give poor statistics, and more hardly change them.
FEWEST_TO_ADAPT = 16
MOST_TO_ADAPT = 1024
_POOLS = (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)
_STRIDED = (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d)
_SALIENCY_COLOUR = np.array([1, 0.25, 0], np.float32)[:, None, None]
_SALIENCY_OPACITY = 0.55


@dataclass(frozen=True)
class Prediction:
    # Of a breast or an exam, the first of its images.
    image: str
    # By class. Empty if the image could not be used.
    probabilities: dict[str, float]
    # Why it could not be used, or why its score deserves less trust.
    remark: str | None = None
    # The accession number, or else the Study Instance UID.
    exam: str | None = None
    side: str | None = None
    images: int = 1
    # None unless the model has a threshold.
    above_threshold: bool | None = None
    # Of a segmentation, in place of the probabilities: the mask's file, and its pixels or voxels by class.
    mask: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    # The class that the model's threshold decides on, or else the likeliest. Labels are joined by "; ".
    prediction: str | None = None


# With the header of a file that has a result.
Scored = tuple[Prediction, Header | None]


def predict(
    model: TrainedModel | Path | str,
    images: Iterable[Path | str],
    *,
    adapt: Path | str | None = None,
    device: str = "auto",
    level: Level = "image",
    explain: Path | str | None = None,
    out: Path | str | None = None,
) -> Iterator[Prediction]:
    """One result for each file, in order, or for each case. A folder or zip stands for the images in it."""
    if not isinstance(model, TrainedModel):
        model = load_for_prediction(Path(model), Path(adapt) if adapt else None, device)
    elif adapt or device != "auto":
        raise ConfigError("adapt and device say how to load a model, so give its folder.")
    paths = [Path(images)] if isinstance(images, Path | str) else list(map(Path, images))
    description, settled = model.description, model.description.file_settings()
    task, reader = description.loaded_task, READERS[settled.kind]
    if level not in get_args(Level):
        raise ConfigError(f"level is {level!r}; choose image, breast or exam.")
    if out and not task.is_dense:
        raise ConfigError("--out is for a segmentation's masks.")
    if task.is_dense and not out:
        raise ConfigError("This model segments. Give --out a folder for its masks.")
    if (explain or level != "image") and (reader.in_patches or not task.has_one_class):
        raise ConfigError("--explain and --level are for a classification of 2-D images.")
    if level == "exam" and description.positive_index() is None:
        raise ConfigError("This model has no positive class, so no breast can decide an exam. Score breasts.")

    found = [source for path in paths for source in _sources(path, settled)]
    files = {}
    if folder := out or explain:
        flag, ending = ("--out", reader.mask_suffix) if out else ("--explain", ".saliency.png")
        files = _output_files(Path(folder), flag, ending, paths, found)
    scored = _scored(model, found, 1 if out or reader.in_patches else BATCH, files)
    results = (each for each, _ in scored) if level == "image" else _by_case(list(scored), description, level)
    return map(partial(_with_verdict, description), results)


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
    if isinstance(model, TrainedModel):
        settings = model.description.file_settings()
    elif model:
        settings = model_files.read_model(Path(model))[1].file_settings()
    else:
        settings = validate(ImageSettings, keys, None, "preprocess")
    if settings.kind != "volume":
        return load_image(image if isinstance(image, bytes) else Path(image), settings).pixels
    found = [] if isinstance(image, bytes) else _sources(Path(image), settings.for_volumes())
    if len(found) != 1:
        raise ConfigError("Give the path of one NIfTI file, or of one folder of DICOM slices.")
    if isinstance(volume := found[0].load(), str):
        raise DataError(f"{found[0].name} cannot be used: {volume}.")
    return volume.pixels


def load_for_prediction(folder: Path, adapt: Path | None, device: str, say: Say = silent) -> TrainedModel:
    """A whole model. `adapt` is a folder or zip of unlabelled images for re-estimating BN statistics."""
    model = model_files.load_model(folder)
    description = model.description
    (model_files.require_weights if adapt else model_files.require_whole)(folder, description)
    model.network.to(choose_device(device))
    if adapt is None:
        return model
    if (norm := description.model.norm) in ("reference", "frozen"):
        cause = f"it was trained with model.norm: {norm}, so its BN statistics are not those of any images"
        raise ConfigError(f"--adapt would spoil this model: {cause}. Leave --adapt out.")
    batches = _adaptation_batches(adapt, description.file_settings(), say)
    reestimate_statistics(model.network, map(model.inputs, batches))
    return TrainedModel(model.network, description.model_copy(update={"lacks": None, "site": "adapted"}))


def keep_model(model: TrainedModel, folder: Path) -> None:
    if (folder / model_files.WEIGHTS_FILE).exists():
        raise ConfigError(f"{folder} already holds a model. Choose another folder.")
    model_files.write_model(folder, model.network.state_dict(), model.description)


class _Source(NamedTuple):
    name: str
    files: Callable[[], Files]
    settled: ImageSettings

    def load(self) -> LoadedImage | str:
        """Or why it cannot be used."""
        try:
            return load(READERS[self.settled.kind], self.files(), self.settled)
        except ImageError as error:
            return str(error)


def _sources(path: Path, settled: ImageSettings) -> list[_Source]:
    reader = READERS[settled.kind]

    def one_file() -> Files:
        if reader.image_of(path.name) != path.name:
            raise ImageError("the model takes volumes: a NIfTI file, or a folder of DICOM slices")
        return [ImageFile(path.name, partial(open_file, path))]

    if not path.is_dir() and path.suffix.lower() != ".zip":
        return [_Source(str(path), one_file, settled)]
    listing = Listing(ImageStore(path), reader)
    if not (names := list(filter(listing.holds_image, listing.names))):
        raise ConfigError(f"{path} holds no {reader.takes}.")
    return [_Source(str(path / name), partial(listing.files, name), settled) for name in names]


def _output_files(
    folder: Path, flag: str, ending: str, given: Sequence[Path], found: Sequence[_Source]
) -> dict[str, Path]:
    """Gives each source a file whose path is the source's own, below what all of them share."""
    if inside := next((path for path in given if folder.resolve().is_relative_to(path.resolve())), None):
        raise ConfigError(f"{flag} {folder} lies in {inside}, where its files would be scored next time.")
    with writing(folder):
        # Its files show patients.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    parents = [os.path.normpath(Path(source.name, "..").absolute()) for source in found]
    root = os.path.commonpath(parents or ["/"])
    return {source.name: folder / f"{os.path.relpath(source.name, root)}{ending}" for source in found}


def _scored(model: TrainedModel, found: list[_Source], size: int, files: dict[str, Path]) -> Iterator[Scored]:
    for start in range(0, len(found), size):
        batch = [(source.name, source.load()) for source in found[start : start + size]]
        usable = [image.pixels for _, image in batch if not isinstance(image, str)]
        outputs = iter(model.probabilities(torch.from_numpy(np.stack(usable))).numpy() if usable else ())
        for name, image in batch:
            if isinstance(image, str):
                yield Prediction(name, {}, image), None
            elif not np.isfinite(probabilities := next(outputs)).all():
                yield Prediction(name, {}, "the model's output is not finite"), None
            else:
                yield _result(model, name, image, probabilities, files.get(name)), image.header


def _result(
    model: TrainedModel, name: str, image: LoadedImage, scores: np.ndarray, path: Path | None
) -> Prediction:
    """`path` is for a segmentation's mask, or else for a saliency map."""
    classes, remark, exam = model.description.classes, reading.remarks(image), None
    if path and model.description.loaded_task.is_dense:
        mask = image.prepared.placement.write_mask(scores, path)
        sizes = np.bincount(mask.ravel(), minlength=len(classes)).tolist()
        return Prediction(name, {}, remark, mask=str(path), sizes=dict(zip(classes, sizes, strict=True)))
    if path:
        _draw_saliency(model, image, scores, path)
    if image.header.exam:
        with image.files[0].open() as file:
            exam = dicom.exam_of(dicom.read_tags(file))
    return Prediction(name, dict(zip(classes, scores.tolist(), strict=True)), remark, exam)


def _by_case(files: Sequence[Scored], description: ModelDescription, level: Level) -> Iterator[Prediction]:
    """First the files that belong to no breast or exam, and then those, as the DICOM headers group them."""
    headers, scored, positive = {}, {}, description.positive_index() or 0
    for prediction, header in files:
        if not header:
            yield prediction
        elif not header.exam or (level == "breast" and not header.side):
            yield Prediction(prediction.image, {}, f"its header names no {'side' if header.exam else 'exam'}")
        else:
            headers[prediction.image], scored[prediction.image] = header, prediction
    usable = rows.standard_images(headers, headers, problems.Findings(skip_unusable=False))
    for group in grouped(map(Case.from_header, headers, headers.values()), level):
        if not (cases := [case for case in group if case.name in usable]):
            yield Prediction(group[0].name, {}, "its modality is not MG")
            continue
        said = [f"{c.name} is left out, being raw or of another modality" for c in group if c not in cases]
        members = [scored[case.name] for case in cases]
        said += [f"{each.image}: {each.remark}" for each in members if each.remark]
        if level == "exam" and description.images.kind == "mammogram" and (missing := missing_views(cases)):
            said.append(f"it lacks {', '.join(missing)}")
        probabilities = np.array([[*each.probabilities.values()] for each in members])
        breasts = np.array([case.side or case.name for case in cases])
        [scores] = case_scores(probabilities, breasts, np.zeros(len(cases)), positive)
        by_class = dict(zip(description.classes, scores.tolist(), strict=True))
        side = cases[0].side if level == "breast" else None
        yield Prediction(cases[0].name, by_class, "; ".join(said) or None, members[0].exam, side, len(cases))


def _with_verdict(description: ModelDescription, prediction: Prediction) -> Prediction:
    """One threshold decides at every level, so an exam is recalled if one of its breasts is."""
    if not prediction.probabilities:
        return prediction
    scores, threshold = np.array([[*prediction.probabilities.values()]]), description.threshold
    [verdict] = description.loaded_task.verdicts(scores, description.classes)
    above = verdict == threshold.positive_class if threshold else None
    return replace(prediction, prediction=verdict, above_threshold=above)


def _adaptation_batches(path: Path, settled: ImageSettings, say: Say) -> Iterator[Tensor]:
    """Shuffled, because neighbouring files share a patient, and a batch of them understates the variance."""
    # Of a volume, the middle patch.
    files, to_size = _sources(path, settled), monai.transforms.ResizeWithPadOrCrop(settled.shape)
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


def _draw_saliency(model: TrainedModel, image: LoadedImage, scores: np.ndarray, path: Path) -> None:
    """On the image as it is stored: for the positive class, or without one for the likeliest."""
    positive, placement = model.description.positive_index(), image.prepared.placement
    assert isinstance(placement, preprocessing.Placement)
    inputs = model.inputs(torch.from_numpy(image.pixels[None]))
    evidence = saliency(model.network, inputs, int(scores.argmax()) if positive is None else positive)
    cover = _SALIENCY_OPACITY * placement.on_original(evidence.numpy())
    stored = preprocessing.read_picture(image.files[0].read(), image.settled.version)
    preview.save_png(preview.as_image((1 - cover) * stored.pixels + cover * _SALIENCY_COLOUR), path)


def saliency(network: nn.Module, inputs: Tensor, target: int) -> Tensor:
    """For 1 × C × H × W inputs: H × W values, of which 1 is the strongest evidence for or against.

        map = max(0, Σ_c A_c · ∂s/∂A_c)        (HiResCAM, Draelos and Carin 2020)

    A is the last feature map, and s the class's log odds. Before global pooling and one linear layer, that is
    Grad-CAM. MONAI's needs the layer's name, and draws a strided network's map half a cell out of place.
    """
    maps: list[tuple[nn.Module, Tensor]] = []

    def keep(layer: nn.Module, arguments: object, output: object) -> Tensor | None:
        if not (isinstance(output, Tensor) and output.dim() == 4 and min(output.shape[2:]) > 1):
            return None
        maps.append((layer, output))
        # The next layer may work in place.
        return output.clone()

    with ExitStack() as hooks, torch.enable_grad():
        for layer in network.modules():
            if not [*layer.children()] and not isinstance(layer, _POOLS):
                hooks.enter_context(layer.register_forward_hook(keep))
        logits = network.eval()(inputs.detach().requires_grad_())[0]
        if not maps:
            raise ConfigError("This model has no feature map, so --explain has nothing to draw.")
        last, others = maps[-1][1], torch.cat([logits[:target], logits[target + 1 :]])
        [gradient] = torch.autograd.grad(logits[target] - others.logsumexp(0), last)
    evidence = (gradient * last.detach()).sum(dim=1, keepdim=True).cpu()
    scale = evidence.abs().max().clamp_min(torch.finfo(evidence.dtype).tiny)
    return _on_input(evidence.relu() / scale, maps, inputs.shape[2:])


def _on_input(values: Tensor, maps: Sequence[tuple[nn.Module, Tensor]], shape: torch.Size) -> Tensor:
    """Cell i of the last map is centred on the input's pixel `start + i·step`, on each axis."""
    size, start, step = np.array(shape), np.zeros(2), np.ones(2)
    for layer, output in maps:
        if (size != output.shape[2:]).any():
            # A layer of another kind is taken to pool evenly.
            kernel, stride, padding = size / output.shape[2:], size / output.shape[2:], np.zeros(2)
            if isinstance(layer, _STRIDED) and not isinstance(layer.padding, str):
                kernel, stride, padding = map(np.array, (layer.kernel_size, layer.stride, layer.padding))
            start += step * ((kernel - 1) / 2 - padding)
            size, step = np.array(output.shape[2:]), step * stride
    # For each pixel, its place on the map from -1 to 1, the column first.
    pixels = np.moveaxis(np.indices(shape), 0, -1)
    grid = torch.from_numpy(2 * (pixels - start) / step / (size - 1) - 1).flip(-1)[None].to(values)
    return nn.functional.grid_sample(values, grid, padding_mode="border", align_corners=True)[0, 0]
