"""A data set from another package: `Name(root, split)` is a `Dataset` of (image, label[, patient])."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from silonorm.core.errors import DataError
from silonorm.core.plugins import Plugin, resolve
from silonorm.data.checks.problems import MAX_CLASSES
from silonorm.data.dataset import SiteData, Split
from silonorm.data.splits import SPLITS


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
    return SiteData(splits[0], splits[1], splits[2], classes or numbered, shapes.pop())


def _image(sample: Any) -> Tensor:
    return torch.as_tensor(sample[0], dtype=torch.float32).as_subclass(Tensor)
