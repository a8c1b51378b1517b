"""A digest of what a study reads from files, so that runs on other data are never set side by side."""

import hashlib
from pathlib import Path

import numpy as np

from silonorm.data.dataset import Split
from silonorm.data.simulation.sites import simulate_sites
from silonorm.data.simulation.sources import load_data_set
from silonorm.data.splits import SPLITS
from silonorm.study import Study

_IMAGES_AT_ONCE = 64


class Inputs:
    """It depends on no path and no seed, and reads each data set once."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}

    def digest(self, study: Study) -> str:
        assert study.simulate
        simulate = study.simulate
        source = repr(
            (simulate.data, simulate.partition, study.images, study.classes, study.model.pretrained)
        )
        if source not in self._known:
            self._known[source] = _digest(study)
        return self._known[source]


def _digest(study: Study) -> str:
    assert study.simulate
    data = load_data_set(study.simulate.data, study.images, study.classes)
    parts: list[object] = [data.classes, *(_split_digest(getattr(data, name)) for name in SPLITS)]
    if study.simulate.partition.kind == "column":
        # Only here do the files decide who holds what.
        sites = simulate_sites(study.simulate, study.images, study.classes, study.seed).sites.values()
        parts += [getattr(site, name).rows.tolist() for site in sites for name in SPLITS]
    if isinstance(study.model.pretrained, Path):
        with study.model.pretrained.open("rb") as file:
            parts.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _split_digest(split: Split) -> str:
    digest = hashlib.sha256(np.array([split.labels, split.patients], np.int64).tobytes())
    for start in range(0, len(split), _IMAGES_AT_ONCE):
        digest.update(split.images.take(split.rows[start : start + _IMAGES_AT_ONCE]).numpy().tobytes())
    return digest.hexdigest()
