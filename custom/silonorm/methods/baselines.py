"""The baselines: all sites' images pooled, and each site alone."""

from typing import Any, Literal

from silonorm.core.tensors import Tensors
from silonorm.methods.base import Method
from silonorm.methods.plan import (
    NOTHING,
    Broadcast,
    Kind,
    Plan,
    Records,
    Sent,
    ServerState,
    SiteState,
    Total,
    Update,
    tensors,
)
from silonorm.methods.workbench import ServerRound, Steps, Workbench
from silonorm.nn.roles import trainable_weights
from silonorm.training.optimizers import Optimizer, added

# Pooled training, the yardstick: a plain PyTorch loop on all sites' images, cut into rounds.
#
# The simulation gives one site all the data: see `ResolvedStudy.trainers`. Its optimiser's state lasts.


class Site(SiteState):
    optimizer: Tensors = tensors()


class Centralized(Method):
    name: Literal["centralized"] = "centralized"

    records = Records(site=Site)
    choose_when = "as a baseline of what pooling the data reaches"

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


# Each site trains alone, and sends no part of its model: the baseline for "did joining help?".


class AloneSite(SiteState):
    optimizer: Tensors = tensors()


class LocalOnly(Method):
    name: Literal["local_only"] = "local_only"
    # The optimiser's state lasts, as in lockstep. Otherwise it starts anew in each round, as in FedAvg.
    one_optimizer: bool = True

    records = Records(site=AloneSite)
    choose_when = "as a baseline of what each site reaches alone"

    def plan(self) -> Plan:
        return Plan(NOTHING, one_optimizer=self.one_optimizer)

    def site_step(self, site: Workbench, state: AloneSite, down: Broadcast) -> SiteState:
        if not self.one_optimizer:
            return super().site_step(site, state, down)
        site.load(self.site_model(site.setup, state, down))
        optimizer = Optimizer(site.setup.local.recipe, trainable_weights(site.network), state.optimizer)
        self.train(site, Steps(optimizer=optimizer))
        site.send(Update())
        return AloneSite(personal=site.personal(), optimizer=optimizer.state())

    def server_step(self, current: ServerRound, state: ServerState, total: Total[Any]) -> ServerState:
        return state
