"""This process: its cores, its settings, and its progress lines for people who wait."""

import ctypes
import gc
import importlib
import os
import platform
import sys
import time
from collections.abc import Callable

# Shows one line of progress.
Say = Callable[[str], None]


def available_cores() -> int:
    stated = os.environ.get("OMP_NUM_THREADS", "").strip()
    if stated.isdecimal() and int(stated):
        return int(stated)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Otherwise glibc returns each step's gradients to the system, and the next step faults them in.

    This changes the whole process, so only entry points call it.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 256 << 20)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD


def import_quickly(name: str) -> None:
    """Searching its many new objects for garbage would add a quarter to torch's import, in every process."""
    if name in sys.modules:
        return
    restore = gc.enable if gc.isenabled() else gc.disable
    gc.disable()
    try:
        importlib.import_module(name)
        # Or the search would only be put off, and then made once in each of the three generations.
        gc.freeze()
    finally:
        restore()


def print_progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def silent(line: str) -> None:
    pass


def throttled(say: Say = print_progress, seconds: float = 5) -> Say:
    """`say`, without the lines that come within `seconds` of the start or of the last one shown."""
    last_shown = time.monotonic()

    def sometimes(line: str) -> None:
        nonlocal last_shown
        if time.monotonic() - last_shown > seconds:
            last_shown = time.monotonic()
            say(line)

    return sometimes
