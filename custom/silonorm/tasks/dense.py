"""A tally with a place for every cell, so that its shape says nothing and sites can add theirs blindly."""

import torch

from silonorm.core.tensors import Tensors
from silonorm.tasks import within_site
from silonorm.tasks.bins import score_bins
from silonorm.tasks.counts import TABLES
from silonorm.tasks.tally import narrow, scored_classes


def dense_layout(classes: int, replicates: int) -> Tensors:
    def counts(*shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    tables = {
        name: counts(1 + replicates, len(cells), dtype=torch.int32) for name, cells in _cells(classes).items()
    }
    within = zip(within_site.KEYS, within_site.shapes(classes, replicates), strict=True)
    return tables | {"patients": counts(1 + classes)} | {name: counts(*shape) for name, shape in within}


def to_dense(counts: Tensors, classes: int) -> Tensors:
    dense = {"patients": counts["patients"].long()}
    for name, cells in _cells(classes).items():
        dense[name] = torch.zeros(len(counts[name]), len(cells), dtype=torch.int32)
        dense[name][:, counts[TABLES[name]].long() - cells.start] = counts[name].int()
    return dense | {name: torch.from_numpy(each) for name, each in within_site.within_counts(counts).items()}


def from_dense(total: Tensors, classes: int) -> Tensors:
    tally = dict(total)
    for name, cells in _cells(classes).items():
        occupied = total[name][0].nonzero().flatten()
        tally |= {TABLES[name]: occupied + cells.start, name: total[name][:, occupied]}
    return {name: narrow(each.numpy()) for name, each in tally.items()}


def _cells(classes: int) -> dict[str, range]:
    scored, each = scored_classes(classes), 2 * score_bins(classes)
    return {"confusion": range(classes**2), "scores": range(scored.start * each, scored.stop * each)}
