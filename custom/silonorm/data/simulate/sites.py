"""A simulated study's sites."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from silonorm.core.errors import ConfigError
from silonorm.core.seeds import random_stream
from silonorm.data.case import CaseSettings, TaskName
from silonorm.data.dataset import Images, SiteData, Split
from silonorm.data.images.settings import ImageSettings
from silonorm.data.simulate.settings import AppearanceSettings, SimulateSettings
from silonorm.data.simulate.sources import limited, load_data_set
from silonorm.data.spelling import fold
from silonorm.data.splits import SPLITS

# Decide which site holds each sample. A patient's samples stay together.
#
# Every kind but `column` is a table of shares, class by site, that applies to all three splits alike.


NOBODY = -1


def class_shares(settings: SimulateSettings, class_counts: np.ndarray, seed: int) -> np.ndarray:
    """shares[c, s] of class c goes to site s. Each row adds up to 1."""
    partition, classes = settings.partition, len(class_counts)
    if partition.kind == "labels":
        affinity = _held_classes(settings, classes, seed)
    elif partition.kind == "dirichlet":
        mixes = random_stream(seed, "dirichlet").dirichlet([partition.alpha] * classes, settings.sites)
        affinity = mixes.T + 1e-9
    else:
        affinity = np.ones((classes, settings.sites))
    # Sinkhorn scaling: use every sample, and come as near to the sites' sizes as their classes allow.
    counts, sizes = np.maximum(class_counts, 1), np.array(settings.relative_sizes)
    for _ in range(200):
        affinity = affinity * (sizes / (counts @ affinity))
        affinity /= affinity.sum(axis=1, keepdims=True)
    return affinity


def _held_classes(settings: SimulateSettings, classes: int, seed: int) -> np.ndarray:
    sites, each = settings.sites, settings.partition.classes_per_site
    held = np.zeros((classes, sites))
    if each is None:
        if sites > classes:
            raise ConfigError(
                f"simulate.partition: {sites} sites cannot hold disjoint classes out of only {classes}. "
                "Use fewer sites, or set classes_per_site."
            )
        held[np.arange(classes), np.arange(classes) * sites // classes] = 1
        return held
    if each > classes or each * sites < classes:
        raise ConfigError(
            f"simulate.partition.classes_per_site is {each}, but {sites} sites and {classes} classes need "
            f"{-(-classes // sites)} to {classes}."
        )
    random = random_stream(seed, "classes")
    for site in range(sites):
        # The classes held least so far, ties broken at random, so that all are held about equally often.
        held[np.argsort(held.sum(axis=1) + random.random(classes))[:each], site] = 1
    return held


def sites_by_shares(split: Split, shares: np.ndarray, seed: int) -> np.ndarray:
    patient_of, patient_class = _commonest(split.patients, split.labels)
    patient_site = np.empty(len(patient_class), np.int64)
    for label, row in enumerate(shares):
        random = random_stream(seed, "partition", label)
        members = random.permutation(np.flatnonzero(patient_class == label))
        # Evenly spaced points from a random start: rounding then favours no site.
        points = (np.arange(len(members)) + random.random()) / max(len(members), 1)
        patient_site[members] = np.searchsorted(np.cumsum(row) / row.sum(), points, side="right")
    return patient_site[patient_of].clip(max=shares.shape[1] - 1)


def thin_to_sizes(site_of: np.ndarray, sizes: list[float], seed: int) -> np.ndarray:
    """Sites with disjoint classes can differ in size only by leaving samples out."""
    held = np.bincount(site_of, minlength=len(sizes))
    wanted = np.array(sizes) * (held / np.array(sizes)).min()
    site_of = site_of.copy()
    for site, count in enumerate(wanted):
        members = random_stream(seed, "thin", site).permutation(np.flatnonzero(site_of == site))
        site_of[members[round(count) :]] = NOBODY
    return site_of


def column_groups(settings: SimulateSettings, values: np.ndarray) -> dict[str, int]:
    """The site of each value of the column."""
    found = sorted(set(values.tolist()))
    groups = settings.partition.groups or tuple((value,) for value in found)
    site_of = {fold(value): site for site, group in enumerate(groups) for value in group}
    where = f"simulate.partition: column {settings.partition.column!r}"
    if len(groups) != settings.sites:
        raise ConfigError(f"{where} makes {len(groups)} sites, but simulate.sites is {settings.sites}.")
    if len(site_of) != sum(map(len, groups)):
        raise ConfigError(f"{where} has a value in two groups.")
    if unplaced := [value for value in found if value not in site_of]:
        raise ConfigError(f"{where} has values that are in no group: {', '.join(map(repr, unplaced[:10]))}.")
    return site_of


def sites_by_column(split: Split, values: np.ndarray, groups: dict[str, int]) -> np.ndarray:
    patient_of, patient_site = _commonest(split.patients, np.array([groups[v] for v in values], np.int64))
    return patient_site[patient_of]


def _commonest(patients: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's patient, numbered from 0, and each patient's commonest value."""
    distinct, patient_of = np.unique(patients, return_inverse=True)
    if len(distinct) == len(patients):
        return np.arange(len(patients)), values
    votes = np.zeros((len(distinct), values.max() + 1), np.int32)
    np.add.at(votes, (patient_of, values), 1)
    return patient_of, votes.argmax(axis=1)


# Make simulated sites' images differ as those of different scanners do.


@dataclass(frozen=True)
class ShiftedImages:
    original: Images
    settings: AppearanceSettings
    # For each row, from 0 (unchanged) to 1 (the settings' full effect).
    strength: np.ndarray

    def take(self, rows: np.ndarray) -> Tensor:
        return self.shifted(self.original.take(rows), rows)

    def shifted(self, images: Tensor, rows: np.ndarray) -> Tensor:
        strength = torch.from_numpy(self.strength[rows]).float().view(-1, *[1] * (images.dim() - 1))
        images = torch.lerp(images, torch.tensor(0.5), strength * self.settings.contrast)
        if self.settings.noise:
            # Seeded by row: an image has one noise pattern, as a real one does.
            noise = [np.random.default_rng(row).standard_normal(images.shape[1:], np.float32) for row in rows]
            images += torch.from_numpy(np.stack(noise)) * strength * self.settings.noise
        return images.clamp_(0, 1)


# A simulated study's sites.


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
        groups = column_groups(settings, np.concatenate(list(values.values())))
        site_of = {n: sites_by_column(splits[n], values[n][kept[n]], groups) for n in SPLITS}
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
    shares = class_shares(settings, np.array(splits["train"].class_counts(classes)), seed)
    site_of = {name: sites_by_shares(split, shares, seed) for name, split in splits.items()}
    if settings.partition.sizes != "equal" and (np.count_nonzero(shares, axis=1) == 1).all():
        site_of["train"] = thin_to_sizes(site_of["train"], settings.relative_sizes, seed)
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
