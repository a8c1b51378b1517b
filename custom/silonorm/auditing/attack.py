"""One attack on one update: recover the labels, invert from several starts, and keep the best."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from silonorm.auditing.inversion import Matcher, Reconstruction, invert
from silonorm.auditing.label_recovery import recover_labels
from silonorm.auditing.observation import Observation

# The first guess is grey, with this much noise.
_START_SPREAD = 0.2


@dataclass(frozen=True)
class Attack:
    best: Reconstruction
    labels: Tensor
    # False where the labels were granted, or had to be guessed because the classifier is not sent.
    labels_recovered: bool
    # For each restart.
    iterations: list[int]


def attack(
    seen: Observation,
    iterations: Sequence[int],
    *,
    seed: int,
    seconds_each: float = math.inf,
    granted_labels: Tensor | None = None,
    progress: Callable[[int, int, float], None] = lambda restart, iteration, distance: None,
) -> Attack:
    """One restart for each entry of `iterations`. The best is the one that explains the update best."""
    generator = torch.Generator().manual_seed(seed)
    count, like = sum(seen.batch_sizes), next(seen.network.parameters())
    possible, recovered = recover_labels(seen, generator)
    results = []
    for restart, limit in enumerate(iterations):
        if granted_labels is None:
            # The update does not say which step had which label.
            labels = possible.cpu()[torch.randperm(count, generator=generator)]
        else:
            labels = granted_labels[torch.arange(count) % len(granted_labels)]
        # Clipped or noisy statistics can mislead, so every other start does without them.
        matcher = Matcher(seen, labels.to(like.device), use_statistics=not seen.protected or restart % 2 == 1)
        start = 0.5 + _START_SPREAD * (torch.rand(count, *seen.image_shape, generator=generator) - 0.5)
        results.append(
            (invert(matcher, start.to(like), limit, seconds_each, partial(progress, restart)), labels)
        )
    best, labels = min(results, key=lambda result: result[0].distance)
    done = [reconstruction.iterations for reconstruction, _ in results]
    return Attack(best, labels, recovered and granted_labels is None, done)
