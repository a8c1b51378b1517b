"""The one training loop, the samples that each of its steps sees, and its learning rate."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, count, islice
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from silonorm.core.errors import RunError
from silonorm.core.tensors import Tensors, on_device, pick, random_stream
from silonorm.training.optimizers import local_optimizer
from silonorm.training.settings import LocalSettings

# The cosine ends at this share of the rate. Option II divides by the rates, so they never reach zero.
FINAL_RATE_SHARE = 0.01
# About the square root of the smallest normal float32.
_NEGLIGIBLE_GRADIENT = 1e-19

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")


class Diverged(RunError):
    def __init__(self, what: str) -> None:
        super().__init__(f"training diverged ({what} is not finite). Lower local.lr or server.lr.")


class Training(NamedTuple):
    steps: int
    mean_loss: float
    # A = Σ a_t in w₀ − w_E = Σ a_t·g_t, which holds for SGD with any rates and momentum.
    rate_sum: float


def train_locally(
    network: nn.Module,
    local: LocalSettings,
    batches: Iterable[Item],
    rates: Sequence[float],
    loss_of: Callable[[Item, int], Tensor],
    gradient_offset: Tensors,
    optimizer: Callable[[float], None] | None = None,
) -> Training:
    """Each step's gradient is ∇loss + offset. `optimizer` steps at a rate; by default a new one does."""
    optimizer = optimizer or local_optimizer(local, network, {}).step
    shift_gradients = gradient_shift(network, gradient_offset)
    losses = []
    network.train().zero_grad()
    for step, (batch, rate) in enumerate(zip(batches, rates, strict=True)):
        loss = loss_of(batch, step)
        loss.backward()
        shift_gradients()
        optimizer(rate)
        losses.append(loss.detach())
    return Training(len(rates), float(torch.stack(losses).mean()), rate_sum(rates, local.momentum))


def without_tiny_gradients(outputs: Tensor) -> Tensor:
    """Those of an image that is surely right would run back as subnormal numbers, on which a CPU crawls."""
    if outputs.requires_grad:
        outputs.register_hook(lambda gradient: gradient.hardshrink(_NEGLIGIBLE_GRADIENT))
    return outputs


def gradient_shift(network: nn.Module, offset: Tensors) -> Callable[[], None]:
    weights = pick(dict(network.named_parameters()), offset)
    # In each weight's own memory layout, which the multi-tensor kernels need.
    placed = on_device(offset, next(network.parameters()).device) if offset else {}
    offsets = [torch.empty_like(weight).copy_(placed[name]) for name, weight in weights.items()]

    def shift() -> None:
        # A weight that this batch did not use still takes the offset, or option II would be wrong.
        if offsets:
            torch._foreach_add_(list(map(gradient_of, weights.values())), offsets)

    return shift


def gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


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


def round_batches(
    local: LocalSettings, labels: ndarray, size: int, number: int, *stream: int | str, secret: bool = False
) -> list[ndarray]:
    """The batches of round `number`, which takes up the shuffled epochs where the round before left off.

    A `secret` order hides little if a round takes most of the images, so such a round takes a resample.
    """
    resampled = secret and (not local.steps or 2 * local.steps * size > len(labels))

    def epoch(index: int) -> ndarray:
        random = random_stream(*stream, index)
        if local.balance != "sampling":
            return one_pass(len(labels), random, resampled)
        chances = 1 / np.bincount(labels)[labels]
        return random.choice(len(labels), len(labels), p=chances / chances.sum())

    if local.epochs:
        epochs = range((number - 1) * local.epochs, number * local.epochs)
        return [batch for index in epochs for batch in cut_into_batches(epoch(index), size)]

    # Steps take only full batches.
    assert local.steps
    size = min(size, len(labels))
    per_epoch = len(labels) // size
    first, taken = divmod((number - 1) * local.steps, per_epoch)
    by_epoch = (epoch(index)[: per_epoch * size].reshape(per_epoch, -1) for index in count(first))
    return list(islice(chain.from_iterable(by_epoch), taken, taken + local.steps))


def one_pass(size: int, random: np.random.Generator, resampled: bool) -> ndarray:
    return random.integers(size, size=size) if resampled else random.permutation(size)


def cut_into_batches(positions: ndarray, batch_size: int) -> list[ndarray]:
    """Every position once. A last batch of one joins the batch before it, since BN needs two."""
    ends = list(range(batch_size, len(positions), batch_size))
    if ends and batch_size > 1 and len(positions) - ends[-1] == 1:
        ends.pop()
    return np.split(positions, ends) if len(positions) else []


class Prefetch(Generic[Loaded]):
    """One result that is loaded before it is asked for, such as while a site waits for the server."""

    def __init__(self) -> None:
        self._begun: dict[Hashable, Future[Loaded]] = {}

    def begin(self, key: Hashable, load: Callable[[], Loaded]) -> None:
        pool = ThreadPoolExecutor(1)
        self._begun = {key: pool.submit(load)}
        pool.shutdown(wait=False)

    def take(self, key: Hashable, load: Callable[[], Loaded]) -> Loaded:
        begun = self._begun.pop(key, None)
        return begun.result() if begun else load()


def read_ahead(load: Callable[[Item], Loaded], items: Iterable[Item], workers: int) -> Iterator[Loaded]:
    """`load` of each item, in order, with at most `workers` results waiting, so that a GPU never has to.

    Threads, because reading and converting arrays release the interpreter's lock, and the worker processes
    of torch's DataLoader would have to be forked from a FLARE process or be sent pickles.
    """
    if not workers:
        yield from map(load, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        waiting: deque[Future[Loaded]] = deque()
        for item in items:
            waiting.append(pool.submit(load, item))
            if len(waiting) > workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
