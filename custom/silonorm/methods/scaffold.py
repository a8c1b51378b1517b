"""SCAFFOLD (Karimireddy et al. 2020).

Each local step uses g − c_i + c in place of the gradient g. The server keeps c = Σ p_i·c_i over all sites:

    c ← c + Σ p_i·(c_i⁺ − c_i)           over the sites that replied

    option I    c_i⁺ = the gradient over the site's whole data at the received model
    option II   c_i⁺ = c_i − c − Δ_i/A    with Δ_i = w_E − w₀

The server moves the weights by η times the sites' mean Δ_i. η is `server_rate`, the paper's global step size.

The paper has A = E·lr. We use `Training.rate_sum`, which stays exact under momentum and a changing rate.

Option II sends no variates up, since the server has Δ_i, A and c. When all sites replied with the same A,
c = (w_old − w_new)/(η·A), which the sites work out from the two global models, so none go down either.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, field_validator

from silonorm.core.tensors import Tensors, add, difference, pick, weighted_sum
from silonorm.methods.base import Method, apply_change, mean_change
from silonorm.methods.interface import ServerRound, Setup, Training, Workbench
from silonorm.methods.state import Broadcast, Contribution, ServerState, SiteState, Update

RATE_SUM = "rate_sum"


class GradientVariates(Method):
    """SCAFFOLD's steps, which BN-SCAFFOLD extends."""

    option: Literal["I", "II"] = "II"
    server_rate: float = Field(1.0, gt=0)

    needs_sgd_because = "its control variates are read off the change in the weights, which only SGD allows"

    @field_validator("option", mode="before")
    @classmethod
    def _roman(cls, option: Any) -> str:
        return {"1": "I", "2": "II"}.get(str(option), str(option).upper())

    def site_step(self, site: Workbench, state: SiteState, broadcast: Broadcast) -> tuple[SiteState, Update]:
        update = Update()
        if self.option == "I":
            site.load(broadcast.model)
            update = Update(gradient_variate_change=difference(site.full_gradient(), state.gradient_variate))
        site.load(broadcast.model)
        global_variate = self.global_variate(state, broadcast)
        training = site.train(gradient_offset=add(global_variate, state.gradient_variate, -1))
        return self.conclude(site, state, broadcast, global_variate, training, update)

    def global_variate(self, state: SiteState, broadcast: Broadcast) -> Tensors:
        if RATE_SUM in broadcast.scalars:
            return _mean_descent(state.previous_global, broadcast.model, broadcast.scalars[RATE_SUM])
        return broadcast.gradient_variate

    def conclude(
        self,
        site: Workbench,
        state: SiteState,
        broadcast: Broadcast,
        global_variate: Tensors,
        training: Training,
        update: Update,
    ) -> tuple[SiteState, Update]:
        """Add the model's change to `update`, release it, and move the site's variates by what was released.

        Taken before clipping or noise, c_i would part for good from what the server adds to c.
        """
        trainable = site.setup.roles.trainable
        change = self.model_change(site.setup, broadcast.model, site.tensors())
        scalars = update.scalars | {RATE_SUM: training.rate_sum}
        update = site.release(replace(update, model_change=change, scalars=scalars))
        return SiteState(
            gradient_variate=add(
                state.gradient_variate, self._variate_change(site.setup, update, global_variate)
            ),
            statistic_variate=add(state.statistic_variate, update.statistic_variate_change),
            previous_global=pick(broadcast.model, trainable) if self.option == "II" else {},
        ), update

    def _variate_change(self, setup: Setup, update: Update, global_variate: Tensors) -> Tensors:
        """c_i⁺ − c_i, by the same arithmetic at the site and on the server."""
        if self.option == "I":
            return update.gradient_variate_change
        change = pick(update.model_change, setup.roles.trainable)
        return weighted_sum([(-1 / update.scalars[RATE_SUM], change), (-1.0, global_variate)])

    def broadcast(self, current: ServerRound, state: ServerState, last_round: int | None) -> Broadcast:
        common = self.evaluation_broadcast(current.setup, state, last_round)
        if RATE_SUM in state.scalars and last_round == current.number - 1:
            return replace(common, scalars={RATE_SUM: state.scalars[RATE_SUM]})
        return replace(common, gradient_variate=state.gradient_variate)

    def update_template(self, current: ServerRound, state: ServerState) -> Update:
        return replace(
            super().update_template(current, state),
            gradient_variate_change=pick(
                state.model, current.setup.roles.trainable if self.option == "I" else ()
            ),
            scalars={RATE_SUM: 1.0},
        )

    def scalar_problem(self, scalars: Mapping[str, float]) -> str | None:
        return None if scalars[RATE_SUM] > 0 else f"its {RATE_SUM} is not positive"

    def server_step(
        self, current: ServerRound, state: ServerState, updates: Sequence[Contribution]
    ) -> ServerState:
        model = apply_change(current.setup, state.model, self._server_change(current.setup, updates))
        rate_sums = {update.scalars[RATE_SUM] for update in updates}
        if self.option == "II" and len(updates) == len(current.weights) and len(rate_sums) == 1:
            rate_sum = self.server_rate * rate_sums.pop()
            variate = _mean_descent(pick(state.model, current.setup.roles.trainable), model, rate_sum)
            return ServerState(model=model, gradient_variate=variate, scalars={RATE_SUM: rate_sum})
        change = weighted_sum(
            (update.weight, self._variate_change(current.setup, update.load(), state.gradient_variate))
            for update in updates
        )
        return ServerState(model=model, gradient_variate=add(state.gradient_variate, change))

    def _server_change(self, setup: Setup, updates: Sequence[Contribution]) -> Tensors:
        """BN statistics are estimates, not steps, so η leaves them alone."""
        change, roles = mean_change(updates), setup.roles
        if self.server_rate != 1:
            for name in change:
                if roles.aliases.get(name, name) in roles.trainable:
                    change[name].mul_(self.server_rate)
        return change

    def without_variates(self, state: ServerState) -> ServerState:
        return ServerState(model=state.model)


class Scaffold(GradientVariates):
    name: Literal["scaffold"] = "scaffold"
    shares = "all weights and BN statistics; gradient variates"
    choose_when = "when classes differ between sites and the model has no BN"


def _mean_descent(old: Tensors, new: Tensors, rate_sum: float) -> Tensors:
    """c = (w_old − w_new)/A"""
    return {name: (tensor - new[name]).div_(rate_sum) for name, tensor in old.items()}
