"""A site's answer to `Describe`: counts of its patients and exams. Small cells are suppressed here."""

from collections.abc import Sequence

import numpy as np

from silonorm.core.small_cells import is_blank, suppress
from silonorm.data.characteristics import public_values
from silonorm.data.dataset import SiteData
from silonorm.data.splits import SPLITS
from silonorm.data.subgroups import OTHER, reading_order, subgroups_of
from silonorm.federation.protocol.cohort import Cell, SiteCohort
from silonorm.tasks.levels import case_labels
from silonorm.tasks.settings import EvaluationSettings


def describe(data: SiteData, settings: EvaluationSettings, min_cell: int) -> SiteCohort:
    splits, catalogue = [getattr(data, name) for name in SPLITS], data.train.catalogue
    rows, labels, owners = (
        np.concatenate([getattr(split, key) for split in splits]) for key in ("rows", "labels", "patients")
    )
    exams = catalogue.cases("exam")[rows] if catalogue else owners
    # One image stands for each exam.
    first = np.unique(exams, return_index=True)[1]
    patients, positive = owners[first], settings.positive_index(names := data.label_names or data.classes)
    worst = case_labels(labels, exams, len(names) - 1 if positive is None else positive)

    by_split = {name: len(set(split.patients.tolist())) for name, split in zip(SPLITS, splits, strict=True)}
    characteristics: dict[str, dict[str, Cell]] = {}
    ages = np.full(len(first), np.nan)
    if catalogue:
        ages = catalogue.ages[rows[first]]
        for name in catalogue.characteristics:
            values = subgroups_of(catalogue, name, "exam", min_cell, public_values(name, settings.age_bands))
            found = cells(values[rows[first]].tolist(), patients, min_cell)
            # A value's name would tell that its cell is not empty.
            characteristics[name] = {OTHER: "hidden"} if is_blank(found) else found

    def total(count: int) -> Cell:
        return count if len(set(patients)) >= min_cell else "few"

    known = ~np.isnan(ages)
    has_ages = len(set(patients[known])) >= min_cell
    return SiteCohort(
        min_cell=min_cell,
        patients=total(len(set(patients))),
        exams=total(len(first)) if catalogue and any(catalogue.exams) else None,
        images=total(len(rows)),
        splits=suppress(by_split, by_split, min_cell),
        classes=cells([names[each] for each in worst], patients, min_cell, names),
        characteristics=characteristics,
        age=(round(ages[known].mean(), 1), round(ages[known].std(ddof=1), 1)) if has_ages else None,
    )


def cells(
    values: Sequence[str], patients: np.ndarray, min_cell: int, names: Sequence[str] = ()
) -> dict[str, Cell]:
    """Exams by value, in the order of `names`, or else as the values are read."""
    members: dict[str, list[int]] = {name: [] for name in names or sorted(set(values), key=reading_order)}
    for value, patient in zip(values, patients.tolist(), strict=True):
        members[value].append(patient)
    exams = {name: len(each) for name, each in members.items()}
    return suppress(exams, {name: len(set(each)) for name, each in members.items()}, min_cell)
