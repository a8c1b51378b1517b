"""Each site trains alone, and sends no part of its model: the baseline for "did joining help?"."""

from typing import Any, Literal

from silonorm.core.tensors import Tensors
from silonorm.methods.base import Method
from silonorm.methods.parts import one_optimizer, sharing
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
    # The optimiser's state lasts, as in lockstep. Otherwise it starts anew in each round, as in FedAvg.
    one_optimizer: bool = True

    records = Records(site=Site)
    choose_when = "as a baseline of what each site reaches alone"

    @classmethod
    def has_one_optimizer(cls, study: dict[str, Any]) -> bool:
        return str(one_optimizer.given(study, "method.one_optimizer")).lower() not in ("false", "no", "off")

    @classmethod
    def defaults(cls, study: dict[str, Any]) -> dict[str, Any]:
        return one_optimizer.defaults(study) if cls.has_one_optimizer(study) else {}

    def plan(self) -> Plan:
        return Plan(sharing.NOTHING, one_optimizer=self.one_optimizer)

    def site_step(self, site: Workbench, state: Site, down: Broadcast) -> SiteState:
        if not self.one_optimizer:
            return super().site_step(site, state, down)
        site.load(self.site_model(site.setup, state, down))
        optimizer = Optimizer(site.setup.local.recipe, trainable_weights(site.network), state.optimizer)
        self.train(site, Steps(optimizer=optimizer))
        site.send(Update())
        return Site(personal=site.personal(), optimizer=optimizer.state())

    def server_step(self, current: ServerRound, state: ServerState, total: Total[Any]) -> ServerState:
        return state
