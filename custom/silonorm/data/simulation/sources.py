"""Turn any simulated study's data into one `SiteData` with all three splits."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from silonorm.core.errors import ConfigError
from silonorm.core.plugins import Plugin
from silonorm.core.seeds import random_stream
from silonorm.data.cases import CaseSettings, TaskName
from silonorm.data.checks.problems import MAX_CLASSES
from silonorm.data.dataset import SiteData, Split
from silonorm.data.images.settings import ImageSettings
from silonorm.data.outside import load_outside
from silonorm.data.simulation.array_set import ArraySet
from silonorm.data.simulation.arrays import read_digits, read_idx, read_npz, read_torchvision
from silonorm.data.simulation.folders import ClassFolders
from silonorm.data.simulation.settings import DataSettings
from silonorm.data.simulation.shapes import make_shapes
from silonorm.data.splits import SPLITS


def load_data_set(
    settings: DataSettings,
    images: ImageSettings,
    classes: tuple[str, ...] | None,
    cases: CaseSettings | None = None,
    task: TaskName = "classification",
    site_column: str | None = None,
) -> SiteData:
    """The splits depend on no seed, so every method and seed is tested on the same samples.

    Where a sheet's `site_column` makes the sites, each site's patients are split on their own.
    """
    if isinstance(settings.kind, Plugin):
        return load_outside(settings.kind, "simulate.data.kind", settings.path, classes)
    if settings.kind == "sheet":
        from silonorm.data.site_data import load_site_data
        from silonorm.data.site_file import read_site_file

        assert settings.path is not None
        return load_site_data(read_site_file(settings.path), images, classes, None, cases, task, site_column)
    if settings.kind == "shapes":
        return make_shapes(settings, images, classes)
    return _load_in_memory(settings, images, classes, _stamp(settings.path))


def _stamp(path: Path | None) -> int:
    if path is None or not path.exists():
        return 0
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return hash(tuple((file, file.stat().st_mtime_ns) for file in files if file.is_file()))


# The checks before a run, the run, and a comparison's next run all ask for the same data.
@lru_cache(maxsize=1)
def _load_in_memory(
    settings: DataSettings, images: ImageSettings, classes: tuple[str, ...] | None, stamp: int
) -> SiteData:
    name = str(settings.path or settings.name or settings.kind)
    source = _open(settings, name)
    classes, labels = _index_classes(source.labels, classes, name)
    rows = {split: np.flatnonzero(source.splits == split) for split in SPLITS}
    for split in ("test", "validation"):
        if not len(rows[split]):
            rows["train"], rows[split] = _hold_out(rows["train"], labels, getattr(settings, split), split)
    kept = [rows[split][limited(len(rows[split]), settings.limit)] for split in SPLITS]
    stored, shape, settled = source.images(np.sort(np.concatenate(kept)), images)
    train, validation, test = (Split(stored, part, labels[part], patients=part) for part in kept)
    return SiteData(train, validation, test, classes, shape, settled)


def limited(samples: int, limit: int | None) -> np.ndarray:
    """The positions of at most `limit` samples, always the same ones."""
    return np.sort(random_stream("limit").permutation(samples)[:limit])


def _open(settings: DataSettings, name: str) -> ClassFolders | ArraySet:
    if settings.name is not None:
        return ArraySet(read_torchvision(settings.name, settings.path), name)
    if settings.path is None:
        return ArraySet(read_digits(), name)
    if not settings.path.exists():
        raise ConfigError(f"simulate.data.path: {settings.path} does not exist.")
    if settings.kind == "folder":
        return ClassFolders(settings.path)
    return ArraySet((read_npz if settings.kind == "npz" else read_idx)(settings.path), name)


def _index_classes(
    labels: np.ndarray, wanted: tuple[str, ...] | None, source: str
) -> tuple[tuple[str, ...], np.ndarray]:
    """The study's `classes` reorder names that the data has, or name numbered classes in rising order."""
    if labels.dtype.kind == "f" and (labels == labels.round()).all():
        labels = labels.astype(np.int64)
    values, indices = np.unique(labels, return_inverse=True)
    found = tuple(values.astype(str).tolist())
    if not 2 <= len(found) <= MAX_CLASSES:
        raise ConfigError(
            f"{source} has {len(found)} distinct labels; a study takes 2 to {MAX_CLASSES} classes."
        )
    if wanted is None:
        return found, indices
    if sorted(wanted) == sorted(found):
        return wanted, np.array([wanted.index(name) for name in found])[indices]
    if values.dtype.kind in "ui" and len(wanted) == len(found):
        return wanted, indices
    raise ConfigError(f"classes lists {', '.join(wanted)}, but {source} has {', '.join(found[:20])}.")


def _hold_out(
    rows: np.ndarray, labels: np.ndarray, share: float, purpose: str
) -> tuple[np.ndarray, np.ndarray]:
    """The rest of these rows, and `share` of each class."""
    held = np.zeros(len(rows), bool)
    for label in np.unique(labels[rows]).tolist():
        members = random_stream(purpose, label).permutation(np.flatnonzero(labels[rows] == label))
        held[members[: round(share * len(members))]] = True
    return rows[~held], rows[held]
