"""The Gaussian mechanism on one round's whole update (Dwork and Roth 2014; McMahan et al. 2018).

An update has G ≤ 2 parts, each with its own bound, so that large statistics cannot crowd out the weights:

    weights       v = the changes as they are                          C = clip
    statistics    v = (Δμ/σ, Δσ²/σ²), σ² known to the server already   C = statistics_clip·√len(v)

    released = v·min(1, C/‖v‖) + N(0, (z·2C·√G)²)

Whatever the site holds and remembers, two clipped parts lie at most 2C apart. In units of 2C, two updates
lie at most √G apart, so the noise is z times the sensitivity: z is the accountant's noise multiplier.

Relative statistics make one bound suit every layer, and let a variance stay positive under any noise.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from silonorm.privacy.randomness import with_noise
from silonorm.privacy.settings import NoiseSettings
from silonorm.uplink.stages import Outgoing, Stage

# Under noise a variance moves by at most this share of itself in one round.
MAX_VARIANCE_CHANGE = 0.9
# Keeps the scale of a dead channel above zero.
_SMALLEST_VARIANCE = 1e-5


@dataclass(frozen=True)
class Yardstick:
    """Puts one BN statistic's change in relative terms. It must hold nothing that the server lacks."""

    # The change that would leave the statistic at the value that the server expects.
    origin: Tensor
    # The variance that the server expects.
    variance: Tensor
    of_variance: bool

    def relative(self, change: Tensor) -> Tensor:
        return (change - self.origin) / self._unit

    def absolute(self, relative: Tensor) -> Tensor:
        return relative * self._unit + self.origin

    @property
    def _unit(self) -> Tensor:
        variance = self.variance.clamp_min(_SMALLEST_VARIANCE)
        return variance if self.of_variance else variance.sqrt()


def clip_and_noise(settings: NoiseSettings, yardsticks: Mapping[str, Yardstick]) -> Stage:
    """Whole numbers pass as they are: BN's batch counters follow from the number of steps."""

    def stage(update: Outgoing) -> Outgoing:
        covered = {name: tensor for name, tensor in update.wire.items() if tensor.is_floating_point()}
        sticks = {name: stick for name, stick in yardsticks.items() if name in covered}
        released = update.wire | protect_update(covered, sticks, settings)
        return Outgoing(released, released, update.memory)

    return stage


def protect_update(
    tensors: Mapping[str, Tensor], yardsticks: Mapping[str, Yardstick], settings: NoiseSettings
) -> dict[str, Tensor]:
    """Every tensor, clipped and with noise. Those that have a yardstick are the statistics."""
    weights = {name: tensor for name, tensor in tensors.items() if name not in yardsticks}
    statistics = {name: stick.relative(tensors[name].double()) for name, stick in yardsticks.items()}
    noise = settings.noise_multiplier * 2 * math.sqrt(bool(weights) + bool(statistics))

    def within_reach(name: str, relative: Tensor, bound: float) -> Tensor:
        limit = MAX_VARIANCE_CHANGE if noise and yardsticks[name].of_variance else bound
        return relative.clamp(-limit, limit)

    released = {}
    shrink = _shrinking(weights, settings.clip)
    for name, tensor in weights.items():
        released[name] = with_noise(_scaled(tensor, shrink), noise * settings.clip).to(tensor.dtype)

    bound = settings.statistics_clip * math.sqrt(sum(tensor.numel() for tensor in statistics.values()))
    statistics = {name: within_reach(name, tensor, math.inf) for name, tensor in statistics.items()}
    shrink = _shrinking(statistics, bound)
    for name, tensor in statistics.items():
        noisy = within_reach(name, with_noise(_scaled(tensor, shrink), noise * bound), bound)
        released[name] = yardsticks[name].absolute(noisy).to(tensors[name].dtype)
    return {name: released[name] for name in tensors}


def _shrinking(part: Mapping[str, Tensor], bound: float) -> float:
    """min(1, C/‖v‖), or 0 for a part that is not finite: a failure would tell the server about the data."""
    norm = math.hypot(*(float(torch.linalg.vector_norm(tensor.double())) for tensor in part.values()))
    return bound / max(norm, bound) if norm and math.isfinite(norm) else 0.0


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor.double() * factor if factor else torch.zeros_like(tensor, dtype=torch.float64)
