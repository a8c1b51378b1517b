"""Where and how a network computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from silonorm.core.errors import ConfigError
from silonorm.training.settings import ComputeSettings


@dataclass(frozen=True)
class Machine:
    device: torch.device
    compute: ComputeSettings

    @property
    def workers(self) -> int:
        default = 0 if self.device.type == "cpu" else 2
        return default if self.compute.workers is None else self.compute.workers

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
