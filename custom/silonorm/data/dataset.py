"""What every reader returns, and all that training knows of data."""

import hashlib
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from silonorm.data.cases import Catalogue
from silonorm.data.images.settings import ImageSettings


class Images(Protocol):
    """Preprocessed images of one shape, in memory or on disk."""

    def take(self, rows: np.ndarray) -> Tensor:
        """These rows as a new float32 tensor, N × C × H × W, scaled to [0, 1]."""


@dataclass(frozen=True)
class ArrayImages:
    """Images in memory, N × C × ..., kept in their stored type until a batch is taken."""

    pixels: np.ndarray
    white: float

    def take(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self.pixels[rows].astype(np.float32)).div_(self.white)


@dataclass(frozen=True)
class Split:
    """Labelled samples. `patients` are anonymous integers: samples that share one belong together."""

    images: Images
    rows: np.ndarray
    labels: np.ndarray
    patients: np.ndarray
    # Only data from a label sheet have one.
    catalogue: Catalogue | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, positions: np.ndarray) -> "Split":
        return replace(
            self, rows=self.rows[positions], labels=self.labels[positions], patients=self.patients[positions]
        )

    def batch(self, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        return self.images.take(self.rows[positions]), torch.from_numpy(self.labels[positions]).long()

    def digest(self) -> str:
        """Of the labelled images, in whatever order."""
        samples = (
            hashlib.sha256(self.images.take(self.rows[[position]]).numpy().tobytes() + b"%d" % label).digest()
            for position, label in enumerate(self.labels.tolist())
        )
        return hashlib.sha256(b"".join(sorted(samples))).hexdigest()

    def class_counts(self, classes: int) -> list[int]:
        return np.bincount(self.labels, minlength=classes).tolist()


@dataclass(frozen=True)
class SiteData:
    """One site's data, or a whole data set before it is cut into sites. Labels index `classes`."""

    train: Split
    validation: Split
    test: Split
    classes: tuple[str, ...]
    image_shape: tuple[int, ...]
    # How the images were made from files, with nothing left to choose; None for arrays.
    preprocessing: ImageSettings | None = None
