"""Where and how a site computes."""

import ctypes
import os
import platform
from functools import cache

import torch
from torch import nn

from silonorm.core.errors import ConfigError
from silonorm.study import Study

# From glibc's malloc.h, each with our value.
_TRIM_THRESHOLD = (-1, 256 << 20)
_MMAP_THRESHOLD = (-3, 32 << 20)


def available_cores() -> int:
    stated = os.environ.get("OMP_NUM_THREADS", "").strip()
    if stated.isdecimal() and int(stated):
        return int(stated)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count(study: Study) -> int:
    """The same in every engine, because the thread count changes how sums are rounded."""
    at_once = min(study.sites_per_round, len(study.training_sites))
    return study.compute.threads or max(1, available_cores() // at_once)


def choose_device(wanted: str, position: int = 0) -> torch.device:
    """`position` spreads the sites that share a machine over its GPUs."""
    gpus = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if wanted in ("auto", "cuda") and gpus:
        return torch.device("cuda", position % gpus)
    try:
        device = torch.device("cpu" if wanted == "auto" else wanted)
    except RuntimeError as error:
        raise ConfigError(f"device {wanted!r} is not auto, cpu, cuda, cuda:N or mps.") from error
    absent_gpu = device.type == "cuda" and (device.index or 0) >= gpus
    if absent_gpu or (device.type == "mps" and not torch.backends.mps.is_available()):
        raise ConfigError(f"device is {wanted}, which this machine does not have. Use auto or cpu.")
    return device


@cache
def keep_freed_memory() -> None:
    """Otherwise glibc returns each step's gradients to the system, and the next step faults them in."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in (_TRIM_THRESHOLD, _MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, value)


def seed_device(device: torch.device, seed: int) -> None:
    # torch.manual_seed records a stack trace for each kind of accelerator that is absent: 2 ms a call.
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


def loader_workers(study: Study, device: torch.device) -> int:
    if study.compute.workers is not None:
        return study.compute.workers
    return 0 if device.type == "cpu" else 2


def uses_channels_last(study: Study) -> bool:
    # A user's module may call .view(), which channels-last tensors refuse.
    return study.model.is_built_in if study.compute.channels_last is None else study.compute.channels_last


def place(network: nn.Module, study: Study, device: torch.device) -> nn.Module:
    network.to(device)
    if uses_channels_last(study):
        for tensor in network.parameters():
            if tensor.dim() == 4:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)
    return network


def mixed_precision(study: Study, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=study.compute.precision == "bfloat16")
