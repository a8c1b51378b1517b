"""One attack on one update: recover the labels, invert from several starts, and keep the best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from silonorm.auditing.inversion import Matcher, invert
from silonorm.auditing.label_recovery import recover_labels
from silonorm.auditing.observation import Observation

# The first guess is grey, with this much noise.
_START_SPREAD = 0.2


@dataclass(frozen=True)
class Attack:
    images: Tensor
    labels: Tensor
    # 1 − cos. The attacker can see it, so it may choose among restarts by it.
    distance: float
    # The labels were not granted, and the classifier is not sent.
    labels_guessed: bool
    # For each restart.
    iterations: list[int]


def attack(
    seen: Observation,
    granted_labels: Tensor | None,
    iterations: Sequence[int],
    seconds_each: float,
    seed: int,
    progress: Callable[[int, int, float], None],
) -> Attack:
    """One restart for each entry of `iterations`. The best is the one that explains the update best."""
    generator = torch.Generator().manual_seed(seed)
    count, like = sum(seen.batch_sizes), next(seen.network.parameters())
    possible, recovered = recover_labels(seen, generator)
    results, done = [], []
    for restart, limit in enumerate(iterations):
        if granted_labels is None:
            # The update does not say which step had which label.
            labels = possible.cpu()[torch.randperm(count, generator=generator)]
        else:
            labels = granted_labels[torch.arange(count) % len(granted_labels)]
        # Clipped or noisy statistics can mislead, so every other start does without them.
        matcher = Matcher(seen, labels, use_statistics=not seen.protected or restart % 2 == 1)
        start = 0.5 + _START_SPREAD * (torch.rand(count, *seen.image_shape, generator=generator) - 0.5)
        images, taken = invert(matcher, start.to(like), limit, seconds_each, partial(progress, restart))
        results.append((images.cpu(), labels, matcher.distance(images)))
        done.append(taken)
    images, labels, distance = min(results, key=lambda result: result[2])
    return Attack(images, labels, distance, granted_labels is None and not recovered, done)
