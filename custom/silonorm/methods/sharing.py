"""Methods that differ only in which tensors stay at the site. Each class is one row of that table."""

from typing import Literal

from silonorm.methods.base import Method
from silonorm.methods.interface import Setup
from silonorm.nn.roles import BN_STATISTICS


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
