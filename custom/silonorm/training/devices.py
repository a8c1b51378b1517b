"""Where and how a network computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from silonorm.core.errors import ConfigError
from silonorm.training.gpus import usable_gpus, why_no_gpu
from silonorm.training.settings import ComputeSettings


@dataclass(frozen=True)
class Machine:
    device: torch.device
    compute: ComputeSettings

    @property
    def workers(self) -> int:
        default = 0 if self.device.type == "cpu" else 2
        return default if self.compute.workers is None else self.compute.workers

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name(self.device)}, {self.device}"
        return self.device.type.upper()

    def place(self, network: nn.Module) -> nn.Module:
        for tensor in network.to(self.device).parameters():
            tensor.data = self.laid_out(tensor.data)
        return network

    def laid_out(self, tensor: torch.Tensor) -> torch.Tensor:
        layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
        return tensor.to(memory_format=layout) if layout and self.compute.channels_last else tensor

    def mixed_precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.compute.precision == "bfloat16")

    def seed(self, seed: int) -> None:
        """For what draws on the global stream, such as dropout."""
        # torch.manual_seed records a stack trace for each kind of accelerator that is absent: 2 ms a call.
        (torch.default_generator if self.device.type == "cpu" else torch).manual_seed(seed)


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def choose_device(wanted: str, position: int = 0) -> torch.device:
    """`position` spreads the sites that share a machine over its GPUs."""
    gpus = usable_gpus() if wanted != "cpu" else []
    if wanted in ("auto", "cuda") and gpus:
        return torch.device("cuda", gpus[position % len(gpus)])
    try:
        device = torch.device("cpu" if wanted == "auto" else wanted)
    except RuntimeError as error:
        raise ConfigError(f"device {wanted!r} is not auto, cpu, cuda, cuda:N or mps.") from error
    if device.type == "cuda" and (device.index or 0) not in gpus:
        reason = why_no_gpu() or f"it can use {', '.join(f'cuda:{index}' for index in gpus) or 'no GPU'}"
        raise ConfigError(f"device is {wanted}, which this machine does not have: {reason}. Use auto or cpu.")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise ConfigError(f"device is {wanted}, which this machine does not have. Use auto or cpu.")
    return device


def unwanted_cpu(wanted: str) -> str | None:
    """Why `device: auto` takes the CPU, on a machine that has a GPU."""
    return why_no_gpu() if wanted == "auto" else None
