"""Which of a machine's NVIDIA GPUs torch can use, and why it cannot use the others."""

import itertools
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import torch
from filelock import BaseFileLock, FileLock, Timeout

from silonorm.core.files import writing

_ASK_DRIVER = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]


def usable_gpus() -> list[int]:
    return [index for index in _visible() if not _is_too_old(index)]


def why_no_gpu() -> str | None:
    """None if torch has a GPU to use, or the machine has none."""
    if usable_gpus():
        return None
    if _visible():
        return (
            f"torch {torch.__version__} has no code for a GPU as old as its {torch.cuda.get_device_name(0)}"
        )
    try:
        driver = subprocess.run(_ASK_DRIVER, capture_output=True, text=True, timeout=30)
    except OSError:
        return None
    except subprocess.TimeoutExpired:
        return "its nvidia-smi does not answer"
    said = (driver.stdout + driver.stderr).strip().partition("\n")[0].rstrip(".")[:200]
    if driver.returncode:
        return f"its nvidia-smi fails: {said}"
    if not torch.version.cuda:
        return f"torch {torch.__version__} is a build for the CPU alone"
    hidden = ", or CUDA_VISIBLE_DEVICES names none of its GPUs" * ("CUDA_VISIBLE_DEVICES" in os.environ)
    return f"its NVIDIA driver {said} may be too old for torch's CUDA {torch.version.cuda}{hidden}"


def take_place(folder: Path) -> tuple[int, BaseFileLock]:
    """The lowest number that no other running job holds, and the lock that holds it."""
    for place in itertools.count():
        lock = FileLock(folder / f".job-{place}.lock", timeout=0, thread_local=False)
        with writing(folder), suppress(Timeout):
            lock.acquire()
            break
    return place, lock


def _visible() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_available() else 0)


def _is_too_old(index: int) -> bool:
    built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    major, minor = torch.cuda.get_device_capability(index)
    return 10 * major + minor < min(built_for, default=0)
