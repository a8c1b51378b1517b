"""FedTAN (Wang et al. 2023): in each round's first step, all sites normalise as one batch, layer by layer.

`parts.joined_statistics` has the exchanges. The round's other steps are FedAvg's.
"""

from dataclasses import replace
from typing import Any, Literal

from silonorm.methods.parts import joined_statistics, needs
from silonorm.methods.parts.joined_statistics import Joined, JoiningStatistics
from silonorm.methods.plan import Plan
from silonorm.methods.records import ServerState
from silonorm.methods.setup import Setup
from silonorm.methods.workbench import Steps, Workbench
from silonorm.training.loop import Training


class FedTAN(JoiningStatistics):
    name: Literal["fedtan"] = "fedtan"
    choose_when = "when classes differ, local steps are few and the network between sites is fast"

    def plan(self) -> Plan:
        return Plan(besides=joined_statistics.SENT, needs=(needs.replaceable_statistics,))

    def train(self, site: Workbench, steps: Steps) -> Training:
        return super().train(site, replace(steps, normaliser=Joined(site)))

    def details(self, setup: Setup, state: ServerState) -> dict[str, Any]:
        return {"bn_layers": len(setup.roles.batch_norms)}
