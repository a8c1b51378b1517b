"""What the study's `privacy:` settings do to a site's round, and what the round costs."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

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
from silonorm.privacy.settings import PrivacySettings
from silonorm.training.loop import Training, train_locally
from silonorm.uplink.noise import Yardstick, clip_and_noise
from silonorm.uplink.stages import Stage


def round_charge(privacy: PrivacySettings, bench: Workbench) -> Charge:
    rate, steps = 1.0, 1
    if privacy.unit == "image":
        rate, steps = min(1.0, bench.batch_size / len(bench.training_split)), len(bench.planned_batches())
    return Charge(unit=privacy.unit, noise_multiplier=privacy.noise_multiplier, sample_rate=rate, steps=steps)


def uplink_stages(
    privacy: PrivacySettings | None, roles: Roles, received: Tensors, yardsticks: Mapping[str, Yardstick]
) -> list[Stage]:
    """Under `unit: site`, running statistics are measured by the variances that the server sent."""
    if privacy is None or privacy.unit != "site":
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
    """`unit: image`. A method sees the images only as noisy gradients, which cover all that it sends."""

    privacy: PrivacySettings

    def train(self, steps: Steps) -> Training:
        if steps.loss or steps.network or steps.batch_size not in (None, self.batch_size) or self.training:
            _refuse("trains in a way of its own")
        charge, images = round_charge(self.privacy, self), len(self.training_split)
        # The accountant assumes that the server can predict neither the samples nor what is done to them.
        generator = torch.Generator().manual_seed(secrets.randbits(63))
        self.machine.seed(secrets.randbits(63))
        samples = (poisson_sample(images, charge.sample_rate) for _ in range(charge.steps))
        parameters = dict(self.network.named_parameters())

        def stand_in_loss(positions: np.ndarray, step: int) -> Tensor:
            """⟨w, g⟩, whose gradient is the private gradient g, so that the usual loop can take the step."""
            pieces, expected_size = self._pieces(positions, generator), charge.sample_rate * images
            gradient = dp_sgd.private_gradient(self.network, pieces, self.loss, expected_size, self.privacy)
            terms = [(parameters[name] * each).sum() for name, each in gradient.items()]
            return sum((penalty() for penalty in steps.penalties), torch.stack(terms).sum())

        rates, local = self.rates(charge.steps), self.setup.local
        self.training = train_locally(
            self.network, local, samples, rates, stand_in_loss, steps.gradient_offset, steps.optimizer
        )
        return self.training

    def full_gradient(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _refuse("takes a gradient over all images, without noise")

    def batches(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _refuse("reads the images outside the noisy steps")

    def _pieces(self, positions: np.ndarray, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        size = dp_sgd.images_at_once(self.network)
        for start in range(0, len(positions), size):
            batch = self.batch(self.training_split, positions[start : start + size], generator)
            yield batch.inputs, batch.labels


def _refuse(reason: str) -> NoReturn:
    raise ConfigError(f"privacy.unit: image cannot cover the method, because it {reason}.")
