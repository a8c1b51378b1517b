"""A digest of what a study reads from files, so that runs on other data are never set side by side."""

import hashlib
from pathlib import Path

from silonorm.data.simulation.sites import simulate_sites
from silonorm.data.simulation.sources import load_data_set
from silonorm.data.site_data import load_site_data
from silonorm.data.site_file import read_site_file
from silonorm.data.splits import SPLITS
from silonorm.study import Study
from silonorm.study.site_files import find_site_file


class Inputs:
    """It depends on no path and no seed, and reads each data set once."""

    def __init__(self, site_configs: Path | None = None, remote: bool = False) -> None:
        """`remote` sites' data cannot be read from here."""
        self._site_configs, self._remote = site_configs, remote
        self._known: dict[str, str] = {}

    def digest(self, study: Study) -> str:
        where = (study.simulate.data, study.simulate.partition) if study.simulate else (study.site_names,)
        source = repr(
            (
                *where,
                study.task,
                study.images,
                study.classes,
                study.model.pretrained,
                study.evaluation.split,
                study.evaluation.special_views,
            )
        )
        if source not in self._known:
            parts = _simulated(study) if study.simulate else [] if self._remote else self._of_sites(study)
            if isinstance(study.model.pretrained, Path):
                with study.model.pretrained.open("rb") as file:
                    parts.append(hashlib.file_digest(file, "sha256").hexdigest())
            self._known[source] = hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
        return self._known[source]

    def _of_sites(self, study: Study) -> list[object]:
        parts: list[object] = []
        for site in study.site_names if study.has_label_sheets else ():
            site_file = read_site_file(find_site_file(site, self._site_configs))
            cases = study.evaluation.at_site(site in study.test_sites)
            data = load_site_data(site_file, study.images, study.classes, cases=cases, task=study.task)
            parts += [getattr(data, name).digest() for name in SPLITS]
        return parts


def _simulated(study: Study) -> list[object]:
    assert study.simulate
    data = load_data_set(
        study.simulate.data,
        study.images,
        study.classes,
        study.evaluation,
        study.task,
        study.simulate.partition.column,
    )
    parts: list[object] = [data.classes, *(getattr(data, name).digest() for name in SPLITS)]
    parts += [getattr(data, name).labels.tolist() + getattr(data, name).patients.tolist() for name in SPLITS]
    if study.simulate.partition.kind == "column":
        # Only here do the files decide who holds what.
        sites = simulate_sites(
            study.simulate, study.images, study.classes, study.seed, study.evaluation, study.task
        ).sites.values()
        parts += [getattr(site, name).rows.tolist() for site in sites for name in SPLITS]
    return parts
