"""Methods that differ only in which tensors stay at the site."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from torch import nn

from silonorm.core.settings import one_or_many
from silonorm.methods import plan as plans
from silonorm.methods.base import Method
from silonorm.methods.plan import Plan, Setup, Sharing, needs_batch_norm
from silonorm.nn.models.zoo import module_problem


class FedAvg(Method):
    """McMahan et al. 2017."""

    name: Literal["fedavg"] = "fedavg"
    choose_when = "when the sites' data are alike"


class SiloBN(Method):
    """Andreux et al. 2020."""

    name: Literal["silobn"] = "silobn"
    choose_when = "when scanners differ and classes are mixed alike"

    def plan(self) -> Plan:
        return Plan(plans.ALL_BUT_STATISTICS, needs=(needs_batch_norm,))


class FedBN(Method):
    """Li et al. 2021."""

    name: Literal["fedbn"] = "fedbn"
    choose_when = "when scanners differ strongly and every site that will use the model takes part"

    def plan(self) -> Plan:
        return Plan(plans.ALL_BUT_BATCH_NORM, needs=(needs_batch_norm,))


class _HeadAndFeatures(Method):
    """The two methods that cut the network into feature layers and a head."""

    # The modules that make the head. None: the last linear layer that runs.
    head: Annotated[tuple[str, ...], BeforeValidator(one_or_many), Field(min_length=1)] | None = None

    def head_names(self, setup: Setup) -> frozenset[str]:
        if self.head is None:
            return setup.head
        prefixes = tuple(f"{module}." for module in self.head)
        return frozenset(name for name in setup.roles.by_name if name.startswith(prefixes))

    def a_head_and_more(self, setup: Setup, network: nn.Module) -> str | None:
        if problem := next(filter(None, (module_problem(network, name) for name in self.head or ())), None):
            return f"cannot find method.head: {setup.model.name} {problem}"
        in_head = [name in self.head_names(setup) for name in setup.roles.trainable]
        if any(in_head) and not all(in_head):
            return None
        return (
            "needs trainable weights both in the head and before it, but "
            f"{'all' if any(in_head) else 'none'} of {setup.model.name}'s are in the head. Set method.head."
        )


class FedPer(_HeadAndFeatures):
    """Arivazhagan et al. 2019."""

    name: Literal["fedper"] = "fedper"
    choose_when = "when the images are alike and each site has its own mix of classes"

    def plan(self) -> Plan:
        return Plan(plans.ALL_BUT_HEAD._replace(stays=self.head_names), needs=(self.a_head_and_more,))


class LGFedAvg(_HeadAndFeatures):
    """Liang et al. 2020."""

    name: Literal["lg_fedavg"] = "lg_fedavg"
    choose_when = "when sites have plenty of data and messages must be small"

    def plan(self) -> Plan:
        return Plan(Sharing("the classifier head", self._feature_names), needs=(self.a_head_and_more,))

    def _feature_names(self, setup: Setup) -> frozenset[str]:
        return frozenset(setup.roles.by_name) - self.head_names(setup)
