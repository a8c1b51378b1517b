"""Workbenches that let a method send only what the study's `privacy:` settings cover."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from silonorm.core.errors import ConfigError
from silonorm.core.tensors import Tensors, pick
from silonorm.federation.protocol.messages import first_non_finite
from silonorm.federation.site.workbench import SiteWorkbench
from silonorm.methods.interface import LossFunction, Setup, Training
from silonorm.methods.state import Broadcast, SiteState, Update
from silonorm.nn.models.zoo import network_input
from silonorm.nn.roles import Role
from silonorm.privacy import dp_sgd
from silonorm.privacy.accounting import Charge
from silonorm.privacy.randomness import poisson_sample
from silonorm.privacy.settings import PrivacySettings
from silonorm.study import Study
from silonorm.training.loop import Diverged, train_locally
from silonorm.uplink.noise import Yardstick, protect_update


def protection_problems(study: Study) -> list[str]:
    """Why `study.privacy` would not cover all that the method sends."""
    method, privacy = study.method, study.privacy
    if privacy is None:
        return []
    reasons = {
        method.unprotectable_because: method.unprotectable_because,
        "it sends values of single images": method.sends_per_image_values,
        "it exchanges values in mid-round, without noise": method.exchanges,
        "it pools the images themselves": method.pools_data,
    }
    if reason := next((reason for reason, applies in reasons.items() if applies), None):
        return [f"`privacy:` cannot cover method {method.name}, because {reason}. Choose another method."]
    problems = []
    if privacy.max_epsilon and not privacy.noise_multiplier:
        problems.append("privacy.max_epsilon cannot be kept without noise. Raise privacy.noise_multiplier.")
    if privacy.unit == "image" and study.local.balance == "sampling":
        problems.append("privacy.unit: image draws every image equally often. Use local.balance: weights.")
    if privacy.unit == "image" and getattr(method, "option", None) == "I":
        problems.append("privacy.unit: image does not cover the extra pass of method.option: I. Use II.")
    return problems


def network_problems(study: Study, network: nn.Module, setup: Setup) -> list[str]:
    if study.privacy is None or study.privacy.unit != "image":
        return []
    made_up = torch.rand(3, *setup.image_shape, generator=torch.Generator().manual_seed(0))
    problem = dp_sgd.network_problem(
        network, network_input(made_up, setup.model).to(next(network.parameters()))
    )
    return [f"privacy.unit: image (DP-SGD) cannot protect {setup.model.name}: {problem}."] if problem else []


def statistic_yardsticks(setup: Setup, state: SiteState, broadcast: Broadcast) -> dict[str, Yardstick]:
    """By the name of each BN statistic that an update may hold.

    The server knows all that goes in: its running statistics, and k_i, a sum of released changes.
    """
    yardsticks = {}
    for layer, channels in setup.roles.batch_norms.items():
        zero = torch.zeros(channels)
        running = {
            "mean": broadcast.model.get(f"{layer}.running_mean", zero),
            "var": broadcast.model.get(f"{layer}.running_var", zero + 1),
        }
        own_variance = state.statistic_variate.get(f"{layer}.var")
        for part, value in running.items():
            of_variance = part == "var"
            yardsticks[f"model_change/{layer}.running_{part}"] = Yardstick(zero, running["var"], of_variance)
            # A first k_i is sent whole, and is measured from the running statistics.
            yardsticks[f"statistic_variate_change/{layer}.{part}"] = (
                Yardstick(value, running["var"], of_variance)
                if own_variance is None
                else Yardstick(zero, own_variance, of_variance)
            )
    return yardsticks


@dataclass
class ProtectedWorkbench(SiteWorkbench):
    # Whether the round's own result was not finite, which the server is not told.
    diverged: bool = False
    _released: Update | None = None

    @property
    def privacy(self) -> PrivacySettings:
        assert self.study.privacy
        return self.study.privacy

    def round_charge(self) -> Charge:
        raise NotImplementedError

    def step(self, state: SiteState, broadcast: Broadcast) -> tuple[SiteState, Update]:
        """A loss that is not finite is no failure here, because it depends on the images."""
        method = self.study.method
        new_state, update = method.site_step(self, state, broadcast)
        if update is not self._released:
            self._refuse("it sends an update that did not pass through `release`")
        if first_non_finite(new_state.personal):
            self.diverged = True
            before = method.site_model(self.setup, state, broadcast)
            new_state = replace(new_state, personal=pick(before, new_state.personal))
        if name := first_non_finite(update.flat()):
            raise Diverged(name)
        return new_state, update

    def exchange(self, tensors: Tensors) -> NoReturn:
        self._refuse("it exchanges values in mid-round, without noise")

    def _refuse(self, reason: str) -> NoReturn:
        raise ConfigError(
            f"privacy.unit: {self.privacy.unit} cannot cover method {self.study.method.name}, "
            f"because {reason}."
        )


@dataclass
class NoisyUpdateWorkbench(ProtectedWorkbench):
    """`unit: site`. Training is as usual, and the update is clipped and gets noise."""

    _yardsticks: dict[str, Yardstick] | None = None

    def round_charge(self) -> Charge:
        return Charge(unit="site", noise_multiplier=self.privacy.noise_multiplier, sample_rate=1, steps=1)

    def step(self, state: SiteState, broadcast: Broadcast) -> tuple[SiteState, Update]:
        self._yardsticks = statistic_yardsticks(self.setup, state, broadcast)
        return super().step(state, broadcast)

    def release(self, update: Update) -> Update:
        assert self._yardsticks is not None
        if self._released is not None:
            self._refuse("it releases two updates in one round")
        tensors = update.flat()
        counters = {f"model_change/{name}" for name in self.setup.roles.names(Role.COUNTER)}
        # Noise would only ruin a frozen weight. Its change goes as zero, whatever became of it.
        frozen = {
            key: torch.zeros_like(tensors[key])
            for name, weight in self.network.named_parameters()
            if not weight.requires_grad and (key := f"model_change/{name}") in tensors
        }
        covered = {
            name: each for name, each in tensors.items() if name not in counters and name not in frozen
        }
        if whole := [name for name, tensor in covered.items() if not tensor.is_floating_point()]:
            self._refuse(f"it sends {whole[0]} as whole numbers, which cannot take noise")
        self.diverged = first_non_finite(covered) is not None
        yardsticks = {name: stick for name, stick in self._yardsticks.items() if name in covered}
        self._released = Update.from_flat(
            tensors | frozen | protect_update(covered, yardsticks, self.privacy), update.scalars
        )
        return self._released


@dataclass
class DPSGDWorkbench(ProtectedWorkbench):
    """`unit: image`. A method sees the images only as noisy gradients, which cover all that it sends."""

    def round_charge(self) -> Charge:
        return Charge(
            unit="image",
            noise_multiplier=self.privacy.noise_multiplier,
            sample_rate=min(1.0, self.batch_size / self.training_samples),
            steps=len(self.planned_batches()),
        )

    def train(
        self,
        *,
        loss: LossFunction | None = None,
        gradient_offset: Tensors | None = None,
        batch_size: int | None = None,
        network: nn.Module | None = None,
    ) -> Training:
        if loss or network is not None or batch_size not in (None, self.batch_size) or self.training:
            self._refuse("it trains in a way of its own")
        charge = self.round_charge()
        # The accountant assumes that the server can predict neither the samples nor what is done to them.
        generator = torch.Generator().manual_seed(secrets.randbits(63))
        torch.manual_seed(secrets.randbits(63))
        samples = (poisson_sample(self.training_samples, charge.sample_rate) for _ in range(charge.steps))
        parameters = dict(self.network.named_parameters())

        def stand_in_loss(positions: np.ndarray, step: int) -> Tensor:
            """⟨w, g⟩, whose gradient is the private gradient g, so that the usual loop can take the step."""
            gradient = dp_sgd.private_gradient(
                self.network,
                self._pieces(positions, generator),
                self.loss,
                charge.sample_rate * self.training_samples,
                self.privacy,
            )
            return torch.stack([(parameters[name] * each).sum() for name, each in gradient.items()]).sum()

        self.training = train_locally(
            self.network,
            self.study.local,
            samples,
            self.rates(charge.steps),
            stand_in_loss,
            gradient_offset or {},
        )
        return self.training

    def release(self, update: Update) -> Update:
        self._released = update
        return update

    def full_gradient(self) -> NoReturn:
        self._refuse("it takes a gradient over all images, without noise")

    def batches(self, *arguments: Any, **keywords: Any) -> NoReturn:
        self._refuse("it reads the images outside the noisy steps")

    def _pieces(self, positions: np.ndarray, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        size = dp_sgd.images_at_once(self.network)
        for start in range(0, len(positions), size):
            batch = self.batch(self.training_split, positions[start : start + size], generator)
            yield batch.inputs, batch.labels


def training_workbench(study: Study) -> type[SiteWorkbench]:
    if study.privacy is None:
        return SiteWorkbench
    return NoisyUpdateWorkbench if study.privacy.unit == "site" else DPSGDWorkbench
