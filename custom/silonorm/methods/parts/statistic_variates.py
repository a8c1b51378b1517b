"""Variates for BN statistics: each layer's mean and variance, as `layer.mean` and `layer.var`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from silonorm.core.tensors import Tensors
from silonorm.nn.norm.correction import CorrectedForward, Correction, Statistics
from silonorm.nn.norm.folding import affines_folded
from silonorm.nn.norm.normaliser import Normaliser
from silonorm.nn.roles import BatchNorm, Roles, batch_norm_layers


class Corrected(Normaliser):
    """Corrects each layer's batch statistics, and afterwards has their uncorrected mean in `seen`."""

    def __init__(self, corrections: Mapping[str, Correction], decay: float) -> None:
        """A step's statistics weigh `decay` to the power of the steps that follow it."""
        self._corrections = corrections
        self._decay = decay
        self.seen: dict[str, Statistics] = {}

    @contextmanager
    def over(self, network: nn.Module) -> Iterator[None]:
        layers = batch_norm_layers(network)
        self._forwards = {
            name: CorrectedForward(layer, self._corrections.get(name, Correction()), self._decay)
            for name, layer in layers.items()
        }
        by_layer = {layers[name]: each for name, each in self._corrections.items()}
        with super().over(network), affines_folded(network, by_layer):
            yield
        self.seen = {name: seen for name, forward in self._forwards.items() if (seen := forward.finish())}

    def forward(self, name: str, layer: BatchNorm, x: Tensor) -> Tensor:
        return self._forwards[name](x)

    def variate(self, roles: Roles) -> Tensors:
        """A layer that is frozen or never called keeps zeros, and its correction is never applied."""
        return zero_variate(roles) | {
            f"{layer}.{part}": tensor.cpu()
            for layer, seen in self.seen.items()
            for part, tensor in seen._asdict().items()
        }


def zero_variate(roles: Roles) -> Tensors:
    dtype = roles.layout[roles.trainable[0]].dtype
    return {
        f"{layer}.{part}": torch.zeros(channels, dtype=dtype)
        for layer, channels in roles.batch_norms.items()
        for part in Statistics._fields
    }


def layer_statistics(variate: Tensors, layer: str, device: torch.device) -> Statistics:
    # The variate is a sum of changes, so rounding or noise can leave a variance below zero.
    return Statistics(variate[f"{layer}.mean"].to(device), variate[f"{layer}.var"].to(device).clamp_min(0))
