"""The one training loop, the samples that each of its steps sees, and its learning rate."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, count, islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from silonorm.core.errors import RunError
from silonorm.core.tensors import Tensors, random_stream
from silonorm.nn.roles import trainable_weights
from silonorm.training.optimizers import Optimizer, Stepper, local_spec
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
    optimizer: Stepper | None = None,
) -> Training:
    """Each step's gradient is ∇loss + offset. Without an `optimizer`, a new one starts with no momentum."""
    optimizer = optimizer or Optimizer(local_spec(local), trainable_weights(network))
    shift_gradients = gradient_shift(network, gradient_offset)
    losses = []
    network.train().zero_grad()
    for step, (batch, rate) in enumerate(zip(batches, rates, strict=True)):
        loss = loss_of(batch, step)
        loss.backward()
        shift_gradients()
        optimizer.step(rate)
        losses.append(loss.detach())
    return Training(len(rates), float(torch.stack(losses).mean()), rate_sum(rates, local.momentum))


def without_tiny_gradients(outputs: Tensor) -> Tensor:
    """Those of an image that is surely right would run back as subnormal numbers, on which a CPU crawls."""
    if outputs.requires_grad:
        outputs.register_hook(lambda gradient: functional.hardshrink(gradient, _NEGLIGIBLE_GRADIENT))
    return outputs


def gradient_shift(network: nn.Module, offset: Tensors) -> Callable[[], None]:
    """A function that adds `offset` to the network's gradients."""
    by_name = dict(network.named_parameters())
    # In each parameter's own memory layout, which the multi-tensor kernels need.
    offsets = [torch.empty_like(by_name[name]).copy_(tensor) for name, tensor in offset.items()]

    def gradient(name: str) -> Tensor:
        # A parameter that this batch did not use still takes the offset, or option II would be wrong.
        if (parameter := by_name[name]).grad is None:
            parameter.grad = torch.zeros_like(parameter)
        return parameter.grad

    def shift() -> None:
        if offsets:
            torch._foreach_add_(list(map(gradient, offset)), offsets)

    return shift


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

    # Steps take only full batches.
    assert local.steps
    batch_size = min(batch_size, len(labels))
    per_epoch = len(labels) // batch_size
    first, taken = divmod((round_number - 1) * local.steps, per_epoch)
    by_epoch = (epoch(number)[: per_epoch * batch_size].reshape(per_epoch, -1) for number in count(first))
    return list(islice(chain.from_iterable(by_epoch), taken, taken + local.steps))


def one_pass(size: int, random: np.random.Generator, resampled: bool) -> np.ndarray:
    """Every position in random order, or as many drawn with replacement."""
    return random.integers(size, size=size) if resampled else random.permutation(size)


def cut_into_batches(positions: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Every position once. A last batch of one joins the batch before it, since BN needs two."""
    ends = list(range(batch_size, len(positions), batch_size))
    if ends and batch_size > 1 and len(positions) - ends[-1] == 1:
        ends.pop()
    return np.split(positions, ends) if len(positions) else []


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
