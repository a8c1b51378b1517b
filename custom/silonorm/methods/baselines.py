"""The baselines: a plain PyTorch loop that is cut into rounds, on all sites' images or on one site's."""

from typing import Literal

from silonorm.core.tensors import Tensors
from silonorm.methods.base import Broadcast, Method, Records, ServerState, SiteState, Total, Update, tensors
from silonorm.methods.plan import NOTHING, Kind, Plan, Sent
from silonorm.methods.workbench import ServerRound, Steps, Workbench
from silonorm.nn.roles import trainable_weights
from silonorm.training.optimizers import Optimizer, added, local_spec


class Site(SiteState):
    optimizer: Tensors = tensors()


class _PlainLoop(Method):
    records = Records(site=Site)

    def site_step(self, site: Workbench, state: Site, down: Broadcast) -> Site:
        site.load(self.site_model(site.setup, state, down))
        optimizer = Optimizer(local_spec(site.setup.local), trainable_weights(site.network), state.optimizer)
        self.train(site, Steps(optimizer=optimizer))
        site.send(Update(model_change=site.change_from(down.model)))
        return Site(personal=site.personal(), optimizer=optimizer.state() if site.plan.one_optimizer else {})

    def server_step(self, current: ServerRound, state: ServerState, total: Total[Update]) -> ServerState:
        return ServerState(model=added(current.setup.roles, state.model, total.mean.model_change))


class Centralized(_PlainLoop):
    """The simulation gives one site all the data: see `ResolvedStudy.trainers`."""

    name: Literal["centralized"] = "centralized"
    choose_when = "as a baseline of what pooling the data reaches"

    def plan(self) -> Plan:
        images = Sent("the images themselves, which only a simulation can", Kind.IMAGES)
        return Plan(besides=images, one_optimizer=True)


class LocalOnly(_PlainLoop):
    name: Literal["local_only"] = "local_only"
    # The optimiser's state lasts, as in lockstep. Otherwise it starts anew in each round, as in FedAvg.
    one_optimizer: bool = True

    choose_when = "as a baseline of what each site reaches alone"

    def plan(self) -> Plan:
        return Plan(NOTHING, one_optimizer=self.one_optimizer)
