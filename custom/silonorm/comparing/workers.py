"""Runs a comparison's studies side by side, in processes that each import torch once."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from pathlib import Path

from silonorm.core.errors import RunError, SilonormError
from silonorm.core.process import keep_freed_memory
from silonorm.federation.local_engine import run_locally
from silonorm.federation.server.checkpoint import has_checkpoint
from silonorm.study import Study

Job = tuple[Study, Path]
Ending = tuple[int, str | None]
RunJobs = Callable[[Sequence[Job], Callable[[], None]], Generator[Ending, None, None]]
_SECONDS_BETWEEN_TICKS = 1.0


def run_jobs(
    jobs: Sequence[Job], tick: Callable[[], None], workers: int, site_configs: Path | None
) -> Generator[Ending, None, None]:
    """Start the jobs in order, and yield each one's index and error as it ends. Meanwhile, call `tick`."""
    if min(workers, len(jobs)) > 1:
        yield from _in_processes(jobs, min(workers, len(jobs)), tick, site_configs)
    else:
        for index, job in enumerate(jobs):
            yield index, _attempt(job, site_configs, lambda line: tick())


def _attempt(
    job: Job, site_configs: Path | None, progress: Callable[[str], None] | None = None
) -> str | None:
    study, folder = job
    try:
        run_locally(
            study, folder, resume=has_checkpoint(folder), site_configs=site_configs, progress=progress
        )
    except SilonormError as error:
        return str(error)
    # A user's own model can raise anything, and the other runs should still go ahead.
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _in_processes(
    jobs: Sequence[Job], workers: int, tick: Callable[[], None], site_configs: Path | None
) -> Iterator[Ending]:
    # Forking a process that has used torch's threads, or CUDA, can hang.
    context = multiprocessing.get_context("spawn")
    lifeline, our_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (lifeline,))
    try:
        waiting = {pool.submit(_attempt, job, site_configs): index for index, job in enumerate(jobs)}
        while waiting:
            ended, _ = wait(waiting, _SECONDS_BETWEEN_TICKS, FIRST_COMPLETED)
            tick()
            for future in ended:
                yield waiting.pop(future), future.result()
        pool.shutdown()
    except BrokenProcessPool as error:
        raise RunError(
            "A worker process died, perhaps for lack of memory. Finished runs are kept: "
            "repeat the command with --resume and fewer --workers."
        ) from error
    finally:
        our_end.close()
        pool.shutdown()
        lifeline.close()


def _start_worker(lifeline: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    keep_freed_memory()
    threading.Thread(target=_end_with_the_parent, args=(lifeline,), daemon=True).start()


def _end_with_the_parent(lifeline: Connection) -> None:
    """The pipe closes when the parent is interrupted or killed. Checkpoints are atomic, so stop at once."""
    lifeline.poll(None)
    os._exit(1)
