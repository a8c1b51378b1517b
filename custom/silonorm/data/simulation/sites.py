"""A simulated study's sites."""

from dataclasses import dataclass, replace

import numpy as np

from silonorm.data.cases import CaseSettings, TaskName
from silonorm.data.dataset import SiteData, Split
from silonorm.data.images.settings import ImageSettings
from silonorm.data.simulation import partition
from silonorm.data.simulation.appearance import ShiftedImages
from silonorm.data.simulation.settings import AppearanceSettings, SimulateSettings
from silonorm.data.simulation.sources import limited, load_data_set
from silonorm.data.splits import SPLITS


@dataclass(frozen=True)
class SimulatedSites:
    sites: dict[str, SiteData]
    # The samples of all sites together.
    pooled: SiteData


def simulate_sites(
    settings: SimulateSettings,
    images: ImageSettings,
    classes: tuple[str, ...] | None,
    seed: int,
    cases: CaseSettings | None = None,
    task: TaskName = "classification",
) -> SimulatedSites:
    data = load_data_set(settings.data, images, classes, cases, task, settings.partition.column)
    kept = {name: limited(len(getattr(data, name)), settings.data.limit) for name in SPLITS}
    splits: dict[str, Split] = {name: getattr(data, name).subset(kept[name]) for name in SPLITS}
    if settings.partition.kind == "column":
        values = _column_values(settings, images, classes, task, cases)
        groups = partition.column_groups(settings, np.concatenate(list(values.values())))
        site_of = {n: partition.sites_by_column(splits[n], values[n][kept[n]], groups) for n in SPLITS}
    else:
        site_of = _by_shares(settings, splits, len(data.label_names or data.classes), seed)
    if settings.appearance != AppearanceSettings():
        splits = {name: _shifted(splits[name], site_of[name], settings) for name in SPLITS}

    def held_by(sites: list[int]) -> SiteData:
        train, validation, test = (
            splits[n].subset(np.flatnonzero(np.isin(site_of[n], sites))) for n in SPLITS
        )
        return replace(data, train=train, validation=validation, test=test)

    return SimulatedSites(
        sites={name: held_by([site]) for site, name in enumerate(settings.site_names)},
        pooled=held_by(list(range(settings.sites))),
    )


def _by_shares(
    settings: SimulateSettings, splits: dict[str, Split], classes: int, seed: int
) -> dict[str, np.ndarray]:
    shares = partition.class_shares(settings, np.array(splits["train"].class_counts(classes)), seed)
    site_of = {name: partition.sites_by_shares(split, shares, seed) for name, split in splits.items()}
    if settings.partition.sizes != "equal" and (np.count_nonzero(shares, axis=1) == 1).all():
        site_of["train"] = partition.thin_to_sizes(site_of["train"], settings.relative_sizes, seed)
    return site_of


def _column_values(
    settings: SimulateSettings,
    images: ImageSettings,
    classes: tuple[str, ...] | None,
    task: TaskName,
    cases: CaseSettings | None,
) -> dict[str, np.ndarray]:
    from silonorm.data.site_data import sheet_column
    from silonorm.data.site_file import read_site_file

    assert settings.data.path is not None and settings.partition.column is not None
    site_file = read_site_file(settings.data.path)
    return sheet_column(site_file, images, classes, settings.partition.column, task, cases)


def _shifted(split: Split, site_of: np.ndarray, settings: SimulateSettings) -> Split:
    strength = np.zeros(split.rows.max(initial=0) + 1)
    strength[split.rows] = site_of / max(settings.sites - 1, 1)
    images = ShiftedImages(split.images, settings.appearance, strength)
    return replace(
        split, images=images, patches=split.patches and replace(split.patches, change=images.shifted)
    )
