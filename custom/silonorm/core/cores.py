"""How many cores this process may use."""

import os


def available_cores() -> int:
    stated = os.environ.get("OMP_NUM_THREADS", "").strip()
    if stated.isdecimal() and int(stated):
        return int(stated)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
