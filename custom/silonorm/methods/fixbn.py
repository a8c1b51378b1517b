"""FixBN (Zhong et al. 2023): FedAvg up to a switch round, then training with frozen global statistics.

    after the switch    y = γ·(x − running mean)/√(running variance + ε) + β

Our addition: gradients are then clipped, even with `local.clip: null`. Frozen statistics no longer undo a
growth of the weights, and where classes differ they describe no site's images, so steps can overflow.
"""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from silonorm.core.settings import Choice
from silonorm.methods.base import Method, ServerState, Total, Update
from silonorm.methods.plan import Plan, Setup, needs_replaceable_statistics, requires
from silonorm.methods.workbench import ServerRound, Steps, Workbench
from silonorm.nn.norm.normaliser import Frozen
from silonorm.nn.roles import BN_STATISTICS
from silonorm.training.loop import Training

# Gradients of runs that stay stable are mostly shorter, so it leaves those as the paper has them.
CLIP = 25.0


class FixBN(Method):
    name: Literal["fixbn"] = "fixbn"
    switch_round: int | None = Field(None, ge=0)

    choose_when = "when classes differ between sites and FedAvg should change as little as possible"

    def defaults(self, rounds: int) -> list[Choice]:
        """It is stored with the run, so that more rounds later do not undo the switch."""
        return [Choice("method.switch_round", (rounds + 1) // 2, "it is half-way")]

    def plan(self) -> Plan:
        too_late = f"has switch_round {self.switch_round}, but the study ends after round {{rounds}}."
        in_time = requires(lambda setup: self.last_plain_round(setup) <= setup.rounds, too_late)
        return Plan(needs=(needs_replaceable_statistics, in_time))

    def last_plain_round(self, setup: Setup) -> int:
        return (setup.rounds + 1) // 2 if self.switch_round is None else self.switch_round

    def train(self, site: Workbench, steps: Steps) -> Training:
        switched = site.round > self.last_plain_round(site.setup)
        return super().train(site, replace(steps, normaliser=Frozen(), clip=CLIP) if switched else steps)

    def server_step(self, current: ServerRound, state: ServerState, total: Total[Update]) -> ServerState:
        change = total.mean.model_change
        if current.number > self.last_plain_round(current.setup):
            # A site's privacy noise would otherwise keep moving them.
            frozen = current.setup.roles.names(*BN_STATISTICS)
            change = {name: tensor for name, tensor in change.items() if name not in frozen}
        return replace(state, model=current.optimizer.apply(state.model, change))

    def details(self, setup: Setup, state: ServerState) -> dict[str, Any]:
        return {"switch_round": self.last_plain_round(setup)}
