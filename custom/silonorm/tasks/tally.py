"""What a site reports of a model's scores: counts that add up across sites.

The site resamples its own patients, and counts a confusion matrix and score histograms for the data as they
are (row 0) and for each resample (rows 1 to R). Adding the sites' rows gives a bootstrap of the pooled data,
clustered by patient. Only occupied cells are held:

    confusion_cells  K            true class · C + predicted class, ascending
    confusion        (1 + R) × K  images in each
    score_cells      L            (scored class · bins + bin) · 2 + (the image is of that class), ascending
    scores           (1 + R) × L  images in each
    patients         1 + C        patients in all, then those with an image of each class

A sum also holds the counts of `within_site`. docs/evaluation.md says what these counts reveal.
"""

import numpy as np
import torch
from torch import Tensor

from silonorm.core.errors import RunError
from silonorm.tasks import within_site
from silonorm.tasks.bins import bins_of, score_bins
from silonorm.tasks.counts import TABLES, Tally, images_by_class, table
from silonorm.tasks.resampling import patient_keys, resample

_KEYS = {"patients", *TABLES, *TABLES.values()}
_COUNT_TYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)
_MAX_COUNT = 1 << 40
_MAX_WITHIN_COUNT = 1 << 54


def scored_classes(classes: int) -> range:
    """With two classes, one histogram is the mirror image of the other."""
    return range(1, 2) if classes == 2 else range(classes)


def tally(
    probabilities: np.ndarray,
    labels: np.ndarray,
    patients: np.ndarray,
    *,
    replicates: int,
    seed: int = 0,
    simulated: bool = False,
    keys: dict[int, bytes] | None = None,
    verdicts: np.ndarray | None = None,
) -> dict[str, Tensor]:
    """Count N × C probabilities. The resamples depend on the seed, patients and labels, not on the scores.

    `keys` stand in for those that `patient_keys` makes of `seed` and `simulated`. `verdicts` are the
    predicted classes, if not the likeliest.
    """
    probabilities = np.asarray(probabilities, dtype=np.float64)
    if not np.isfinite(probabilities).all():
        raise RunError("The model's scores are not finite. Training has diverged; lower the learning rate.")
    labels = np.asarray(labels, dtype=np.int64)
    names, owners = np.unique(patients, return_inverse=True)
    classes = probabilities.shape[1]
    scored = np.array(scored_classes(classes))
    score_cells = (scored * score_bins(classes) + bins_of(probabilities)[:, scored]) * 2
    score_cells += labels[:, None] == scored
    confusion_cells = labels * classes + (probabilities.argmax(axis=1) if verdicts is None else verdicts)

    # Numbering the score cells after the confusion cells lets one pass count both.
    all_cells = np.column_stack([confusion_cells, classes**2 + score_cells])
    cells, columns = np.unique(all_cells, return_inverse=True)
    counts = np.zeros((1 + replicates, len(cells)), dtype=np.int64)
    counts[0] = np.bincount(columns.ravel(), minlength=len(cells))
    if replicates and len(labels):
        from scipy.sparse import csr_array

        keys = keys or patient_keys(patients, labels, seed, simulated)
        entries = np.repeat(owners, all_cells.shape[1]), columns.ravel()
        by_patient = csr_array((np.ones(columns.size, np.int32), entries), shape=(len(names), len(cells)))
        counts[1:] = resample(by_patient, [keys[name] for name in names.tolist()], replicates)

    first_score = np.searchsorted(cells, classes**2)
    patients_by_class = np.bincount(np.unique(owners * classes + labels) % classes, minlength=classes)
    return {
        "confusion_cells": narrow(cells[:first_score]),
        "confusion": narrow(counts[:, :first_score]),
        "score_cells": narrow(cells[first_score:] - classes**2),
        "scores": narrow(counts[:, first_score:]),
        "patients": narrow(np.array([len(names), *patients_by_class])),
    }


def narrow(counts: np.ndarray) -> Tensor:
    largest = counts.max(initial=0)
    dtype = next(dtype for dtype in _COUNT_TYPES if largest <= torch.iinfo(dtype).max)
    return torch.from_numpy(np.ascontiguousarray(counts)).to(dtype)


def add_tallies(a: Tally, b: Tally) -> dict[str, Tensor]:
    total = {"patients": narrow((a["patients"].long() + b["patients"].long()).numpy())}
    for name, cells_name in TABLES.items():
        (cells_a, counts_a), (cells_b, counts_b) = table(a, name), table(b, name)
        cells = np.union1d(cells_a, cells_b)
        # Cells first, so that each addition runs along memory.
        counts = np.zeros((len(cells), len(counts_a)), dtype=np.int64)
        counts[np.searchsorted(cells, cells_a)] = counts_a.T
        counts[np.searchsorted(cells, cells_b)] += counts_b.T
        total |= {cells_name: narrow(cells), name: narrow(counts.T)}
    within_a, within_b = within_site.within_counts(a), within_site.within_counts(b)
    return total | {name: narrow(within_a[name] + within_b[name]) for name in within_a}


def tally_problem(tally: Tally, classes: int, replicates: int) -> str | None:
    """Why these tensors cannot have come from `tally`, or None if they can."""
    within = within_site.KEYS if within_site.is_sum(tally) else ()
    if set(tally) != {*_KEYS, *within}:
        return f"its counts should be exactly {', '.join(sorted({*_KEYS, *within}))}"
    for name, tensor in tally.items():
        values = tensor.numpy() if tensor.dtype in _COUNT_TYPES else None
        largest = _MAX_WITHIN_COUNT if name in within else _MAX_COUNT
        if values is None or values.min(initial=0) < 0 or int(values.max(initial=0)) > largest:
            return f"{name} holds values that are not counts"
    if tally["patients"].shape != (1 + classes,):
        return f"patients does not have the shape for {classes} classes"

    scored, cells_per_class = scored_classes(classes), 2 * score_bins(classes)
    limits = {
        "confusion": (0, classes**2),
        "scores": (scored.start * cells_per_class, scored.stop * cells_per_class),
    }
    for name, (lowest, limit) in limits.items():
        cells, counts = table(tally, name)
        if cells.ndim != 1 or counts.shape != (1 + replicates, len(cells)):
            return f"{name} does not have the shape for {replicates} resamples"
        if (np.diff(cells, prepend=lowest - 1, append=limit) <= 0).any():
            return f"the cells of {name} are out of order or out of range"
    images = tally["confusion"].sum(dim=1)
    if not torch.equal(tally["scores"].sum(dim=1), images * len(scored)):
        return "its scores and its confusion matrix count different numbers of images"
    held = np.r_[int(images[0]), images_by_class(tally, classes)[0][0]]
    if not ((np.minimum(held, 1) <= tally["patients"].numpy()) & (tally["patients"].numpy() <= held)).all():
        return "its counts of patients and of images disagree"
    return within_site.problem(tally, classes, replicates) if within else None
