"""Read batches ahead of the training step, so that a GPU does not wait for the disk."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")


def read_ahead(load: Callable[[Item], Loaded], items: Iterable[Item], workers: int) -> Iterator[Loaded]:
    """`load` of each item, in order, with at most `workers` results waiting.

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
        while waiting:
            yield waiting.popleft().result()
