"""A hospital's own data, checked and cached, in the form that training takes."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from silonorm.core.errors import DataError
from silonorm.core.plugins import Plugin, resolve
from silonorm.core.process import Say
from silonorm.data.case import CaseSettings, TaskName
from silonorm.data.check.inspection import Inspection, inspect_site, passed
from silonorm.data.check.problems import MAX_CLASSES
from silonorm.data.check.reading import CachedVolumes
from silonorm.data.dataset import SiteData, Split
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.volume import Patches
from silonorm.data.masks import Masks
from silonorm.data.sheets import NAME_THE_ENCODING
from silonorm.data.site_file import SiteFile
from silonorm.data.spelling import fold
from silonorm.data.splits import SPLITS
from silonorm.nn.inputs import InputSpec


def load_site_data(
    site_file: SiteFile,
    images: ImageSettings,
    classes: tuple[str, ...] | None,
    progress: Say | None = None,
    cases: CaseSettings | None = None,
    task: TaskName = "classification",
    site_column: str | None = None,
) -> SiteData:
    """Raises `DataError` if the check finds an error. `classes` are the study's, in label order."""
    inspection = passed(inspect_site(site_file, images, classes, progress, site_column, cases, task))
    for problem in inspection.problems:
        if NAME_THE_ENCODING in (problem.remedy or ""):
            # The log may be forwarded, so it gets the count and none of the values.
            logging.getLogger(__name__).warning("The label sheet has %s. %s", problem.summary, problem.remedy)
    cached = inspection.images
    assert cached is not None
    if len(inspection.classes) < 2 and task != "multilabel":
        raise DataError(
            f"The label sheet has one class only, {inspection.classes[0]!r}. List all under `classes`.",
            "its label sheet has one class only, and the study lists no classes",
        )
    labels = np.array([sample.label for sample in inspection.samples], np.int64)
    _, patients = np.unique([sample.patient for sample in inspection.samples], return_inverse=True)
    patches = None
    if isinstance(cached, CachedVolumes):
        masks = inspection.targets if isinstance(inspection.targets, Masks) else None
        volumes = [entry.array for entry in cached.entries]
        patches = Patches(cached.shape[1:], cached.settled.spacing or (), volumes, masks)
    train, validation, test = (
        Split(cached, rows, labels[rows], patients[rows], inspection.catalogue, inspection.targets, patches)
        for rows in _rows(inspection).values()
    )
    return SiteData(
        train,
        validation,
        test,
        inspection.classes,
        InputSpec.of(cached.shape),
        cached.settled,
        inspection.label_names,
    )


def sheet_column(
    site_file: SiteFile,
    images: ImageSettings,
    classes: tuple[str, ...] | None,
    column: str,
    task: TaskName = "classification",
    cases: CaseSettings | None = None,
) -> dict[str, np.ndarray]:
    """Another column's text, without its case, for the samples of `train`, `validation` and `test`."""
    inspection = passed(inspect_site(site_file, images, classes, None, column, cases, task))
    values = np.array([fold(sample.row.cells[column]) for sample in inspection.samples])
    return {split: values[rows] for split, rows in _rows(inspection).items()}


def _rows(inspection: Inspection) -> dict[str, np.ndarray]:
    splits = np.array([sample.split for sample in inspection.samples])
    return {split: np.flatnonzero(splits == split) for split in SPLITS}


# A data set from another package: `Name(root, split)` is a `Dataset` of (image, label[, patient]).


@dataclass(frozen=True)
class _Images:
    dataset: Any

    def take(self, rows: np.ndarray) -> Tensor:
        return torch.stack([_image(self.dataset[row]) for row in rows.tolist()])


def load_outside(plugin: Plugin, key: str, root: Path | None, classes: tuple[str, ...] | None) -> SiteData:
    """Reads every sample once, to check it. Images are then read again as they are needed."""
    build, splits, shapes = resolve(plugin.name, key), [], set()
    # Each patient's number and split.
    seen: dict[Any, tuple[int, str]] = {}

    def refuse(problem: str) -> DataError:
        return DataError(f"{key}: {plugin.name} {problem}.", f"its data set {problem}")

    for name in SPLITS:
        dataset, labels, patients = build(root, name, **plugin.arguments), [], []
        for row in range(len(dataset)):
            image, label, *patient = sample = dataset[row]
            number, first_split = seen.setdefault(
                str(patient[0]) if patient else (name, row), (len(seen), name)
            )
            if first_split != name:
                raise refuse(f"has one patient in both {first_split} and {name}")
            if (
                isinstance(label, str)
                or label != int(label)
                or not 0 <= label < len(classes or range(MAX_CLASSES))
            ):
                raise refuse("gives a label that is not the position of a class, counted from 0")
            if not torch.as_tensor(image).is_floating_point() or not _image(sample).isfinite().all():
                raise refuse("gives an image that is not of finite floating-point values")
            shapes.add(tuple(_image(sample).shape))
            labels.append(int(label))
            patients.append(number)
        splits.append(
            Split(_Images(dataset), np.arange(len(labels)), *np.array([labels, patients], np.int64))
        )
    if len(shapes) != 1:
        raise refuse(f"gives images of {len(shapes)} shapes, and must give all in one")
    numbered = tuple(map(str, range(max(split.labels.max(initial=1) for split in splits) + 1)))
    return SiteData(splits[0], splits[1], splits[2], classes or numbered, InputSpec.of(shapes.pop()))


def _image(sample: Any) -> Tensor:
    return torch.as_tensor(sample[0], dtype=torch.float32).as_subclass(Tensor)
