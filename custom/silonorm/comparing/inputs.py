"""A digest of what a study reads from files, so that runs on other data are never set side by side."""

import hashlib
from pathlib import Path

from silonorm.data.simulation.sites import simulate_sites
from silonorm.data.simulation.sources import load_data_set
from silonorm.data.splits import SPLITS
from silonorm.study import Study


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
    parts: list[object] = [data.classes, *(getattr(data, name).digest() for name in SPLITS)]
    parts += [getattr(data, name).labels.tolist() + getattr(data, name).patients.tolist() for name in SPLITS]
    if study.simulate.partition.kind == "column":
        # Only here do the files decide who holds what.
        sites = simulate_sites(study.simulate, study.images, study.classes, study.seed).sites.values()
        parts += [getattr(site, name).rows.tolist() for site in sites for name in SPLITS]
    if isinstance(study.model.pretrained, Path):
        with study.model.pretrained.open("rb") as file:
            parts.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
