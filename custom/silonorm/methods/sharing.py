"""Methods that differ only in which tensors stay at the site. Each class is one row of that table."""

from typing import Any, Literal

from pydantic import Field, field_validator
from torch import nn

from silonorm.methods.base import Method
from silonorm.methods.interface import Setup
from silonorm.nn.models.zoo import module_problem
from silonorm.nn.roles import BN_STATISTICS, Role


class FedAvg(Method):
    """McMahan et al. 2017."""

    name: Literal["fedavg"] = "fedavg"
    shares = "all weights and BN statistics"
    choose_when = "when the sites' data are alike"


class SiloBN(Method):
    """Andreux et al. 2020."""

    name: Literal["silobn"] = "silobn"
    shares = "all weights; BN statistics stay"
    choose_when = "when scanners differ and classes are mixed alike"
    needs_batch_norm = True

    def stays(self, setup: Setup) -> frozenset[str]:
        return setup.roles.names(*BN_STATISTICS)


class FedBN(Method):
    """Li et al. 2021."""

    name: Literal["fedbn"] = "fedbn"
    shares = "all weights outside BN layers; BN layers stay"
    choose_when = "when scanners differ strongly and every site that will use the model takes part"
    needs_batch_norm = True

    def stays(self, setup: Setup) -> frozenset[str]:
        return setup.roles.names(Role.BN_AFFINE, *BN_STATISTICS)


class _HeadAndFeatures(Method):
    """The two rows that cut the network into feature layers and a head."""

    # The modules that make the head. None: the last linear layer that runs.
    head: tuple[str, ...] | None = Field(None, min_length=1)

    @field_validator("head", mode="before")
    @classmethod
    def _one_or_many(cls, head: Any) -> Any:
        return (head,) if isinstance(head, str) else head

    def head_names(self, setup: Setup) -> frozenset[str]:
        if self.head is None:
            return setup.head
        prefixes = tuple(f"{module}." for module in self.head)
        return frozenset(name for name in setup.roles.by_name if name.startswith(prefixes))

    def problems(self, network: nn.Module, setup: Setup) -> list[str]:
        if problem := next(filter(None, (module_problem(network, name) for name in self.head or ())), None):
            return [f"method.head: {setup.model.name} {problem}"]
        in_head = [name in self.head_names(setup) for name in setup.roles.trainable]
        if all(in_head) or not any(in_head):
            return [
                f"method {self.name} needs trainable weights both in the head and before it, but "
                f"{'all' if any(in_head) else 'none'} of {setup.model.name}'s are in the head. "
                "Set method.head."
            ]
        return []


class FedPer(_HeadAndFeatures):
    """Arivazhagan et al. 2019."""

    name: Literal["fedper"] = "fedper"
    shares = "the feature layers; the classifier head stays"
    choose_when = "when the images are alike and each site has its own mix of classes"

    def stays(self, setup: Setup) -> frozenset[str]:
        return self.head_names(setup)


class LGFedAvg(_HeadAndFeatures):
    """Liang et al. 2020."""

    name: Literal["lg_fedavg"] = "lg_fedavg"
    shares = "the classifier head; the feature layers stay"
    choose_when = "when sites have plenty of data and messages must be small"

    def stays(self, setup: Setup) -> frozenset[str]:
        return frozenset(setup.roles.by_name) - self.head_names(setup)


class LocalOnly(Method):
    name: Literal["local_only"] = "local_only"
    shares = "no part of the model"
    choose_when = "as a yardstick of what each site reaches alone"

    def stays(self, setup: Setup) -> frozenset[str]:
        return frozenset(setup.roles.by_name)


class Centralized(Method):
    name: Literal["centralized"] = "centralized"
    shares = "the images themselves (simulation only)"
    choose_when = "as a yardstick of what pooling the data reaches"
    pools_data = True
