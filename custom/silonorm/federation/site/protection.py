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
from silonorm.methods.workbench import Batch, Steps, Workbench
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

    @property
    def deviation_of_gradient(self) -> float:
        """Of the noise that this site adds to each value of a step's gradient."""
        return self._deviation / self._expected_size

    @property
    def _deviation(self) -> float:
        return self.privacy.noise_multiplier * self.privacy.clip / math.sqrt(self._trusted_sites)

    def train(self, steps: Steps) -> Training:
        own_way = steps.loss or steps.network or (steps.normaliser and self.setup.roles.batch_norms)
        if own_way or steps.batch_size not in (None, self.batch_size) or self.training:
            self._refuse("trains in a way of its own")
        charge, split = self.charge(), self.training_split
        units = split.patients if self.privacy.unit == "patient" else np.arange(len(split))
        # Without noise, only a resample keeps two sums apart. With it, an image twice would break the bound.
        resampled = self.secret and not charge.noise_multiplier
        pool = self._one_pass(split, "clipped") if resampled else np.arange(len(split))
        samples = (pool[poisson_sample(units[pool], charge.sample_rate)] for _ in range(charge.steps))
        parameters, normaliser = dict(self.network.named_parameters()), self.setup.normaliser(self.network)

        def stand_in_loss(positions: np.ndarray, step: int) -> Tensor:
            """⟨w, g⟩, whose gradient is the private gradient g, so that the usual loop can take the step."""
            pieces = self._pieces(positions, units)
            mechanism = dp_sgd.Mechanism(self.privacy.clip, self._deviation, self._expected_size)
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

    def _pieces(self, positions: np.ndarray, units: np.ndarray) -> Iterator[dp_sgd.Piece]:
        size = dp_sgd.images_at_once(self.network, self.setup.image_shape)
        for start in range(0, len(positions), size):
            taken = positions[start : start + size]
            inputs, labels, _ = map(torch.cat, zip(*map(self._alone, taken), strict=True))
            yield dp_sgd.Piece(inputs, labels, torch.from_numpy(units[taken]))

    def _alone(self, position: int) -> Batch:
        """The accountant assumes that what is done to an image is secret, and depends on no other image.

        So each is cut and augmented by itself, by a secret of its own. Dropout gets a new one too.
        """
        self.draw_by(secrets.token_hex(32))
        generator = torch.Generator().manual_seed(secrets.randbits(63))
        return self.batch(self.training_split, np.array([position]), generator)

    def _refuse(self, reason: str) -> NoReturn:
        raise ConfigError(f"privacy.unit: {self.privacy.unit} cannot cover the method, because it {reason}.")
