"""A site's answer to `Describe`: counts of its patients and exams. Small cells are suppressed here."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from silonorm.data.characteristics import public_values
from silonorm.data.dataset import SiteData
from silonorm.data.splits import SPLITS
from silonorm.data.subgroups import subgroups_of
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

    by_split = {name: np.unique(split.patients) for name, split in zip(SPLITS, splits, strict=True)}
    in_split = [name for name, members in by_split.items() for _ in members]
    characteristics, ages = {}, np.full(len(first), np.nan)
    if catalogue:
        ages = catalogue.ages[rows[first]]
        for name in catalogue.characteristics:
            values = subgroups_of(catalogue, name, "exam", min_cell, public_values(name, settings.age_bands))
            characteristics[name] = cells(values[rows[first]].tolist(), patients, min_cell)

    def total(count: int) -> Cell:
        return count if len(set(patients)) >= min_cell else "few"

    known = ~np.isnan(ages)
    has_ages = len(set(patients[known])) >= min_cell
    return SiteCohort(
        min_cell=min_cell,
        patients=total(len(set(patients))),
        exams=total(len(first)) if catalogue and any(catalogue.exams) else None,
        images=total(len(rows)),
        splits=dict.fromkeys(SPLITS, 0) | cells(in_split, np.concatenate([*by_split.values()]), min_cell),
        classes=dict.fromkeys(names, 0) | cells([names[each] for each in worst], patients, min_cell),
        characteristics=characteristics,
        age=(round(ages[known].mean(), 1), round(ages[known].std(ddof=1), 1)) if has_ages else None,
    )


def cells(values: Sequence[str], patients: np.ndarray, min_cell: int) -> dict[str, Cell]:
    """Counts that add up to a known total. So the suppressed ones together must hold enough patients too."""
    members: dict[str, list[int]] = defaultdict(list)
    for value, patient in zip(values, patients.tolist(), strict=True):
        members[value].append(patient)
    found: dict[str, Cell] = {}
    suppressed: set[int] = set()
    for value in sorted(members, key=lambda value: (len(set(members[value])), value)):
        if len(set(members[value])) < min_cell:
            found[value] = "few"
        else:
            found[value] = "hidden" if 0 < len(suppressed) < min_cell else len(members[value])
        if isinstance(found[value], str):
            suppressed.update(members[value])
    # In the order of their names, since the order of their sizes would tell more.
    return dict(sorted(found.items()))
