"""Settings of the whole process, which only entry points change."""

import ctypes
import platform

# From glibc's malloc.h, each with our value.
_TRIM_THRESHOLD = (-1, 256 << 20)
_MMAP_THRESHOLD = (-3, 32 << 20)


def keep_freed_memory() -> None:
    """Otherwise glibc returns each step's gradients to the system, and the next step faults them in."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in (_TRIM_THRESHOLD, _MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, value)
