"""Pooled training, the yardstick: a plain PyTorch loop on all sites' images, cut into rounds.

The simulation gives one site all the data: see `Study.trainers`. Its optimiser's state lasts.
"""

from typing import Any, Literal

from silonorm.core.tensors import Tensors
from silonorm.methods.base import Method
from silonorm.methods.parts import one_optimizer
from silonorm.methods.plan import Kind, Plan, Sent
from silonorm.methods.records import Broadcast, Records, ServerState, SiteState, Total, Update, tensors
from silonorm.methods.server_round import ServerRound
from silonorm.methods.workbench import Steps, Workbench
from silonorm.nn.roles import trainable_weights
from silonorm.training.optimizers import Optimizer
from silonorm.training.server_optimizer import added


class Site(SiteState):
    optimizer: Tensors = tensors()


class Centralized(Method):
    name: Literal["centralized"] = "centralized"

    records = Records(site=Site)
    choose_when = "as a baseline of what pooling the data reaches"

    @classmethod
    def defaults(cls, study: dict[str, Any]) -> dict[str, Any]:
        return one_optimizer.defaults(study)

    def plan(self) -> Plan:
        images = Sent("the images themselves, which only a simulation can", Kind.IMAGES)
        return Plan(besides=images, one_optimizer=True)

    def site_step(self, site: Workbench, state: Site, down: Broadcast) -> Site:
        site.load(down.model)
        optimizer = Optimizer(site.setup.local.recipe, trainable_weights(site.network), state.optimizer)
        self.train(site, Steps(optimizer=optimizer))
        site.send(Update(model_change=site.change_from(down.model)))
        return Site(optimizer=optimizer.state())

    def server_step(self, current: ServerRound, state: ServerState, total: Total[Update]) -> ServerState:
        return ServerState(model=added(current.setup.roles, state.model, total.mean.model_change))
