"""What a site adds to a secure sum for its update, and how the server reads that sum."""

import torch

from silonorm.core.tensors import Tensors
from silonorm.methods.records import Update
from silonorm.methods.setup import Setup

# The group of every masked tensor.
MASKED = "masked"
_LOSS = "mean loss"


def as_summand(update: Update, setup: Setup, site: str, loss: float | None) -> Tensors:
    """All of it counts by the site's weight, so whole numbers become floating-point."""
    tensors = update.as_term(setup, site).whole() | {_LOSS: torch.tensor(loss or 0.0, dtype=torch.float64)}
    return {name: each if each.is_floating_point() else each.double() for name, each in tensors.items()}


def from_sum(kind: type[Update], total: Tensors) -> tuple[Update, float]:
    return kind.from_whole(total), float(total[_LOSS])
