"""Each site trains alone, and sends no part of its model: the baseline for "did joining help?"."""

from typing import Any, Literal

from silonorm.core.tensors import Tensors
from silonorm.methods.base import Method
from silonorm.methods.parts import sharing
from silonorm.methods.plan import Plan
from silonorm.methods.records import Broadcast, Records, ServerState, SiteState, Total, Update, tensors
from silonorm.methods.server_round import ServerRound
from silonorm.methods.workbench import Steps, Workbench
from silonorm.nn.roles import trainable_weights
from silonorm.training.optimizers import Optimizer


class Site(SiteState):
    optimizer: Tensors = tensors()


class LocalOnly(Method):
    name: Literal["local_only"] = "local_only"
    # As in lockstep: `server:` and `local:` together set one optimiser, whose state lasts.
    one_optimizer: bool = False

    records = Records(site=Site)
    choose_when = "as a baseline of what each site reaches alone"

    def plan(self) -> Plan:
        return Plan(sharing.NOTHING, one_optimizer=self.one_optimizer)

    def site_step(self, site: Workbench, state: Site, down: Broadcast) -> SiteState:
        if not self.one_optimizer:
            return super().site_step(site, state, down)
        site.load(self.site_model(site.setup, state, down))
        optimizer = Optimizer(site.setup.optimizer, trainable_weights(site.network), state.optimizer)
        self.train(site, Steps(optimizer=optimizer))
        site.send(Update())
        return Site(personal=site.personal(), optimizer=optimizer.state())

    def server_step(self, current: ServerRound, state: ServerState, total: Total[Any]) -> ServerState:
        return state
