"""What the study's `privacy:` settings do to a site's round, and what the round costs."""

import math
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from silonorm.core.errors import ConfigError
from silonorm.core.tensors import Tensors
from silonorm.methods.workbench import Steps, Workbench
from silonorm.nn.roles import Roles
from silonorm.privacy import dp_sgd
from silonorm.privacy.accounting import Charge
from silonorm.privacy.randomness import poisson_sample
from silonorm.privacy.settings import NoiseSettings
from silonorm.study import Study
from silonorm.training.loop import Training, train_locally
from silonorm.uplink.noise import Yardstick, clip_and_noise
from silonorm.uplink.stages import Stage


class NoiseShare(NamedTuple):
    """A site's part in one pooled step of DP-SGD, of which a secure sum shows only the whole.

    The sites' batches add up to the pooled one, in proportion to their weights p_i. Each site divides by its
    batch and counts by p_i, so every clipped gradient and every share of the noise counts alike.
    """

    batch_size: float
    sites: int

    @classmethod
    def of(cls, study: Study, weight: float, sites: int) -> "NoiseShare | None":
        pooled = len(study.training_sites) * study.local.batch_size
        return cls(weight * pooled, sites) if study.shares_noise else None


def round_charge(privacy: NoiseSettings, bench: Workbench) -> Charge:
    if isinstance(bench, DPSGDWorkbench):
        return bench.charge()
    return Charge(unit=privacy.unit, noise_multiplier=privacy.noise_multiplier, sample_rate=1, steps=1)


def uplink_stages(
    privacy: NoiseSettings | None, roles: Roles, received: Tensors, yardsticks: Mapping[str, Yardstick]
) -> list[Stage]:
    """Under `unit: site`, running statistics are measured by the variances that the server sent."""
    if privacy is None or privacy.is_dp_sgd:
        return []
    yardsticks = dict(yardsticks)
    for layer, channels in roles.batch_norms.items():
        variance = received.get(f"{layer}.running_var", torch.ones(channels))
        for part in ("mean", "var"):
            stick = Yardstick(torch.zeros(channels), variance, of_variance=part == "var")
            yardsticks[f"model_change/{layer}.running_{part}"] = stick
    return [clip_and_noise(privacy, yardsticks)]


@dataclass(kw_only=True)
class DPSGDWorkbench(Workbench):
    """A method sees the images only as noisy gradients, which cover all that it sends."""

    privacy: NoiseSettings
    share: NoiseShare | None = None

    def charge(self) -> Charge:
        return Charge(
            unit=self.privacy.unit,
            noise_multiplier=self.privacy.noise_multiplier,
            sample_rate=min(1.0, self._expected_size / len(self.training_split)),
            steps=len(self.planned_batches()),
            noise_of_others=math.sqrt((self.share.sites - 1) / self._trusted_sites) if self.share else 1,
        )

    @property
    def _expected_size(self) -> float:
        return self.share.batch_size if self.share else min(self.batch_size, len(self.training_split))

    @property
    def _trusted_sites(self) -> int:
        """Those whose shares alone must make up the noise."""
        return max(self.share.sites - self.privacy.colluders, 1) if self.share else 1

    def train(self, steps: Steps) -> Training:
        own_way = steps.loss or steps.network or (steps.normaliser and self.setup.roles.batch_norms)
        if own_way or steps.batch_size not in (None, self.batch_size) or self.training:
            self._refuse("trains in a way of its own")
        charge, split, clip = self.charge(), self.training_split, self.privacy.clip
        units = split.patients if self.privacy.unit == "patient" else np.arange(len(split))
        deviation = charge.noise_multiplier * clip / math.sqrt(self._trusted_sites)
        # The accountant assumes that the server can predict neither the samples nor what is done to them.
        generator = torch.Generator().manual_seed(secrets.randbits(63))
        self.machine.seed(secrets.randbits(63))
        samples = (poisson_sample(units, charge.sample_rate) for _ in range(charge.steps))
        parameters, normaliser = dict(self.network.named_parameters()), self.setup.normaliser(self.network)

        def stand_in_loss(positions: np.ndarray, step: int) -> Tensor:
            """⟨w, g⟩, whose gradient is the private gradient g, so that the usual loop can take the step."""
            pieces = self._pieces(positions, units, generator)
            mechanism = dp_sgd.Mechanism(clip, deviation, self._expected_size)
            gradient = dp_sgd.private_gradient(self.network, normaliser, pieces, self.loss, mechanism)
            terms = [(parameters[name] * each).sum() for name, each in gradient.items()]
            return sum((penalty() for penalty in steps.penalties), torch.stack(terms).sum())

        rates, local = self.rates(charge.steps), self.setup.local
        self.training = train_locally(
            self.network, local, samples, rates, stand_in_loss, steps.gradient_offset, steps.optimizer
        )
        return self.training

    def full_gradient(self, *arguments: Any, **keywords: Any) -> NoReturn:
        self._refuse("takes a gradient over all images, without noise")

    def batches(self, *arguments: Any, **keywords: Any) -> NoReturn:
        self._refuse("reads the images outside the noisy steps")

    def _pieces(
        self, positions: np.ndarray, units: np.ndarray, generator: torch.Generator
    ) -> Iterator[dp_sgd.Piece]:
        size = dp_sgd.images_at_once(self.network, self.setup.image_shape)
        for start in range(0, len(positions), size):
            taken = positions[start : start + size]
            batch = self.batch(self.training_split, taken, generator)
            yield dp_sgd.Piece(batch.inputs, batch.labels, torch.from_numpy(units[taken]))

    def _refuse(self, reason: str) -> NoReturn:
        raise ConfigError(f"privacy.unit: {self.privacy.unit} cannot cover the method, because it {reason}.")
