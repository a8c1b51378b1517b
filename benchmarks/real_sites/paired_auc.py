"""Within-site AUC over several patient splits, from the scores that the sites keep, with paired resamples.

AUC = Σ U / Σ n⁺·n⁻        over each split at each site, where U counts the rightly ordered pairs
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from benchmarks import runner

RESAMPLES = 2000
POSITIVE = "malignant"


class Pairs(NamedTuple):
    """In the data, and then in each resample of the patients."""

    ordered: np.ndarray
    counted: np.ndarray


def site_pairs(files: Sequence[Path], seed: int) -> Pairs:
    """From one site's scores.csv of each split. Every model of that site gets the same resamples."""
    splits = [[row for row in runner.read_sheet(file) if row["split"] == "test"] for file in files]
    patients = sorted({row["patient"] for rows in splits for row in rows})
    chances = np.full(len(patients), 1 / len(patients))
    drawn = np.random.default_rng(seed).multinomial(len(patients), chances, RESAMPLES)
    times = np.r_[np.ones((1, len(patients))), drawn]
    ordered, counted = np.zeros((2, len(times)))
    for rows in splits:
        weights = times[:, np.searchsorted(patients, [row["patient"] for row in rows])]
        scores = np.array([float(row[f"p_{POSITIVE}"]) for row in rows])
        ill = np.array([row["label"] == POSITIVE for row in rows])
        right = (1 + np.sign(scores[ill, None] - scores[~ill])) / 2
        ordered += (weights[:, ill] @ right * weights[:, ~ill]).sum(axis=1)
        counted += weights[:, ill].sum(axis=1) * weights[:, ~ill].sum(axis=1)
    return Pairs(ordered, counted)


def auc(sites: Iterable[Pairs]) -> np.ndarray:
    ordered, counted = np.sum(list(sites), axis=0)
    return ordered / np.where(counted, counted, np.nan)


def difference(ours: Sequence[Pairs], theirs: Sequence[Pairs]) -> runner.Keys:
    """Between two models' AUCs at the same sites, with its 95% interval."""
    gaps = auc(ours) - auc(theirs)
    interval = np.nanpercentile(gaps[1:], [2.5, 97.5])
    return {"value": round(gaps[0], 3), "interval": interval.round(3).tolist()}
