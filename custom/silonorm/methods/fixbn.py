"""FixBN (Zhong et al. 2023): FedAvg up to a switch round, then training with frozen global statistics.

after the switch    y = γ·(x − running mean)/√(running variance + ε) + β
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field
from torch import Tensor, nn

from silonorm.core.tensors import pick
from silonorm.methods.base import Method
from silonorm.methods.interface import Batch, ServerRound, Setup, Workbench
from silonorm.methods.state import Contribution, ServerState
from silonorm.nn.roles import BN_STATISTICS, batch_norm_layers


class FixBN(Method):
    name: Literal["fixbn"] = "fixbn"
    # The last round that uses batch statistics. None: half-way. 0 suits a pretrained network.
    switch_round: int | None = Field(None, ge=0)

    shares = "all weights and BN statistics, which are frozen after a switch round"
    choose_when = "when classes differ between sites and FedAvg should change as little as possible"
    needs_batch_norm = True

    def last_plain_round(self, setup: Setup) -> int:
        return (setup.rounds + 1) // 2 if self.switch_round is None else self.switch_round

    def problems(self, network: nn.Module, setup: Setup) -> list[str]:
        problems = super().problems(network, setup)
        if self.last_plain_round(setup) > setup.rounds:
            problems.append(
                f"method.switch_round is {self.switch_round}, but the study ends after round {setup.rounds}."
            )
        untracked = [name for name, layer in batch_norm_layers(network).items() if layer.running_var is None]
        if untracked:
            problems.append(
                f"method fixbn freezes running statistics, and {untracked[0]} keeps none. "
                "Build it with track_running_stats=True."
            )
        return problems

    def train(self, site: Workbench) -> None:
        layers = batch_norm_layers(site.network).values()

        def frozen_loss(batch: Batch, step: int) -> Tensor:
            for layer in layers:
                layer.eval()
            return site.loss(site.network(batch.inputs), batch.labels)

        site.train(loss=frozen_loss if site.round > self.last_plain_round(site.setup) else None)

    def server_step(
        self, current: ServerRound, state: ServerState, updates: Sequence[Contribution]
    ) -> ServerState:
        stepped = super().server_step(current, state, updates)
        if current.number <= self.last_plain_round(current.setup):
            return stepped
        # A site's privacy noise would otherwise keep moving them.
        frozen = pick(state.model, current.setup.roles.names(*BN_STATISTICS))
        return replace(stepped, model=stepped.model | frozen)

    def details(self, setup: Setup, state: ServerState) -> dict[str, Any]:
        return {"switch_round": self.last_plain_round(setup)}
