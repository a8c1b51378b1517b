"""Which samples each local step sees, and at what learning rate."""

import math
from collections.abc import Iterable, Iterator
from itertools import count, islice

import numpy as np

from silonorm.core.seeds import random_stream
from silonorm.training.settings import LocalSettings

# The cosine ends at this share of the rate. Option II divides by the rates, so they never reach zero.
FINAL_RATE_SHARE = 0.01


def learning_rate(local: LocalSettings, rounds: int, rounds_done: float) -> float:
    """The rate of the step that brings training to `rounds_done`, which may be a fraction."""
    if rounds_done <= local.warmup_rounds:
        return local.lr * rounds_done / local.warmup_rounds
    if local.schedule == "cosine":
        progress = (rounds_done - local.warmup_rounds) / (rounds - local.warmup_rounds)
        return local.lr * (FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * (1 + math.cos(math.pi * progress)) / 2)
    return local.lr / 10 if local.schedule == "step" and rounds_done > 0.75 * rounds else local.lr


def rate_sum(rates: Iterable[float], momentum: float) -> float:
    """A = Σ_t lr_t·(1 + m + … + m^t): how far a constant gradient of 1 moves a weight."""
    total = velocity = 0.0
    for rate in rates:
        velocity = momentum * velocity + 1
        total += rate * velocity
    return total


def cut_into_batches(positions: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Every position once. A last batch of one joins the batch before it, since BN needs two."""
    ends = list(range(batch_size, len(positions), batch_size))
    if ends and batch_size > 1 and len(positions) - ends[-1] == 1:
        ends.pop()
    return np.split(positions, ends) if len(positions) else []


def one_pass(size: int, random: np.random.Generator, resampled: bool) -> np.ndarray:
    """Every position in random order, or as many drawn with replacement."""
    return random.integers(size, size=size) if resampled else random.permutation(size)


def round_batches(
    local: LocalSettings,
    labels: np.ndarray,
    batch_size: int,
    round_number: int,
    *stream: int | str,
    secret: bool = False,
) -> list[np.ndarray]:
    """Each step's positions. A round takes up the site's shuffled epochs where the round before left off.

    A `secret` order hides little if a round takes most of the images, so such a round takes a resample.
    """
    resampled = secret and (not local.steps or 2 * local.steps * batch_size > len(labels))

    def epoch(number: int) -> np.ndarray:
        random = random_stream(*stream, number)
        if local.balance != "sampling":
            return one_pass(len(labels), random, resampled)
        chances = 1 / np.bincount(labels)[labels]
        return random.choice(len(labels), len(labels), p=chances / chances.sum())

    if local.epochs:
        epochs = range((round_number - 1) * local.epochs, round_number * local.epochs)
        return [batch for number in epochs for batch in cut_into_batches(epoch(number), batch_size)]

    assert local.steps
    batch_size = min(batch_size, len(labels))
    per_epoch = len(labels) // batch_size
    first_epoch, taken = divmod((round_number - 1) * local.steps, per_epoch)

    def full_batches() -> Iterator[np.ndarray]:
        for number in count(first_epoch):
            yield from epoch(number)[: per_epoch * batch_size].reshape(per_epoch, batch_size)

    return list(islice(full_batches(), taken, taken + local.steps))
