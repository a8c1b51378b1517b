"""Score new images with a trained model, preprocessed as its training images were."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from silonorm.core.errors import ConfigError, DataError
from silonorm.core.seeds import random_stream
from silonorm.data.case import Level
from silonorm.data.check.exams import lacking_views
from silonorm.data.check.preview import as_image, save_png
from silonorm.data.check.problems import Findings
from silonorm.data.check.samples import standard_images
from silonorm.data.images.files import read_picture
from silonorm.data.images.picture import Header
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.volume import Volume, resampled
from silonorm.data.images.volume_files import write_nifti
from silonorm.data.masks import PALETTE
from silonorm.inference.inputs import Loaded, LoadedImage, OutputFolder, Source, sources
from silonorm.nn.norm.normaliser import reestimate_statistics
from silonorm.results.model import (
    WEIGHTS_FILE,
    ModelDescription,
    TrainedModel,
    load_model,
    require_weights,
    require_whole,
    write_model,
)
from silonorm.tasks import TASKS
from silonorm.tasks.classification import case_scores
from silonorm.training.device import choose_device

# From the scores of single files to those of breasts and exams, grouped by their DICOM headers.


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


class ScoredFile(NamedTuple):
    prediction: Prediction
    header: Header | None


def by_case(files: Sequence[ScoredFile], description: ModelDescription, level: Level) -> Iterator[Prediction]:
    """First the files that belong to no case, and then the cases."""
    headers, scores = {}, {}
    for prediction, header in files:
        if not (header and prediction.probabilities):
            yield prediction
        elif not header.exam or (level == "breast" and not header.side):
            yield Prediction(prediction.image, {}, f"its header names no {'side' if header.exam else 'exam'}")
        else:
            headers[prediction.image], scores[prediction.image] = header, prediction
    usable = standard_images(headers, headers, Findings(skip_unusable=False))
    cases = defaultdict(list)
    for name, header in headers.items():
        cases[header.patient, header.exam, header.side if level == "breast" else None].append(name)
    for (*_, side), members in cases.items():
        remarks = [
            f"{name} is left out, being raw or of another modality" for name in members if name not in usable
        ]
        if not (names := [name for name in members if name in usable]):
            yield Prediction(members[0], {}, "its modality is not MG")
            continue
        remarks += [f"{name}: {scores[name].remark}" for name in names if scores[name].remark]
        if level == "exam" and description.images.kind == "mammogram":
            lacking = lacking_views([(headers[name].side or "", headers[name].view) for name in names])
            remarks += [f"it lacks {', '.join(lacking)}"] * bool(lacking)
        probabilities = np.array([[*scores[name].probabilities.values()] for name in names])
        breasts = np.array([headers[name].side or name for name in names])
        [found] = case_scores(
            probabilities, breasts, np.zeros(len(names)), description.positive_index() or 0
        ).tolist()
        by_class = dict(zip(description.classes, found, strict=True))
        yield Prediction(
            names[0], by_class, "; ".join(remarks) or None, scores[names[0]].exam, side, len(names)
        )


# Where a network finds its evidence for a class (HiResCAM, Draelos and Carin 2020).
#
#     map = max(0, Σ_c A_c · ∂s/∂A_c)
#
# A is the last feature map, and s the class's log odds. Before global pooling and one linear layer, that is
# Grad-CAM. MONAI's needs the layer's name, and draws a strided network's map half a cell out of place.


_POOLS = (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)


class _LastMap:
    """A forward hook. Cell i of the map is centred on the input's pixel `start + i·step`, on each axis."""

    def __init__(self, inputs: Tensor) -> None:
        self.values: Tensor | None = None
        self.size, self.start, self.step = np.array(inputs.shape[2:]), np.zeros(2), np.ones(2)

    def __call__(self, layer: nn.Module, arguments: tuple[Tensor, ...], output: object) -> Tensor | None:
        if not (isinstance(output, Tensor) and output.dim() == 4 and min(output.shape[2:]) > 1):
            return None
        size = np.array(output.shape[2:])
        if (size != self.size).any():
            # A layer of another kind is taken to pool evenly.
            kernel = stride = self.size / size
            padding = np.zeros(2)
            if isinstance(layer, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d) and not isinstance(
                layer.padding, str
            ):
                kernel, stride, padding = map(np.array, (layer.kernel_size, layer.stride, layer.padding))
            self.start = self.start + self.step * ((kernel - 1) / 2 - padding)
            self.size, self.step = size, self.step * stride
        self.values = output
        # The next layer may work in place.
        return output.clone()

    def on_input(self, values: Tensor, shape: torch.Size) -> Tensor:
        rows, columns = (
            torch.from_numpy(2 * (np.arange(side) - start) / step / (size - 1) - 1)
            for side, start, step, size in zip(shape, self.start, self.step, self.size, strict=True)
        )
        grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)[None].to(values)
        return functional.grid_sample(values, grid, padding_mode="border", align_corners=True)[0, 0]


def saliency(network: nn.Module, inputs: Tensor, target: int) -> Tensor:
    """For 1 × C × H × W inputs: H × W values, of which 1 is the strongest evidence for or against."""
    last = _LastMap(inputs)
    layers = (
        layer for layer in network.modules() if not [*layer.children()] and not isinstance(layer, _POOLS)
    )
    hooks = [layer.register_forward_hook(last) for layer in layers]
    try:
        with torch.enable_grad():
            logits = network.eval()(inputs.detach().requires_grad_())[0]
            if last.values is None:
                raise ConfigError("This model has no feature map, so --explain has nothing to draw.")
            others = torch.cat([logits[:target], logits[target + 1 :]])
            [gradient] = torch.autograd.grad(logits[target] - others.logsumexp(0), last.values)
    finally:
        for hook in hooks:
            hook.remove()
    evidence = (gradient * last.values.detach()).sum(dim=1, keepdim=True).cpu()
    scale = evidence.abs().max().clamp_min(torch.finfo(evidence.dtype).tiny)
    return last.on_input(evidence.relu() / scale, inputs.shape[2:])


# What a model finds, brought back onto the image as it is stored: saliency maps and masks.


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


# Score new images with a trained model, preprocessed as its training images were.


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
