"""A method: its settings, and two pure steps over named state.

The steps here are FedAvg's (McMahan et al. 2017) over whatever does not stay at the site:

    site     Δ_i = w_E − w₀
    server   w ← w + Σ p_i·Δ_i / Σ p_i        over the sites that replied
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import nn

from silonorm.core.settings import Settings
from silonorm.core.tensors import Tensors, difference, pick, weighted_sum
from silonorm.methods.interface import ServerRound, Setup, Workbench
from silonorm.methods.state import Broadcast, Contribution, ServerState, SiteState, Update
from silonorm.nn.norm.correction import Correction
from silonorm.nn.roles import Role


class Method(Settings):
    name: str

    # For `silonorm methods`.
    shares: ClassVar[str]
    choose_when: ClassVar[str]

    needs_batch_norm: ClassVar[bool] = False
    # What the method turns the model's BN layers into, as `model.norm` would.
    norm: ClassVar[str | None] = None
    # Why the method cannot use Adam, if it cannot.
    needs_sgd_because: ClassVar[str | None] = None
    # Why clipping and noise on the update do not cover all that the method sends, if they do not.
    unprotectable_because: ClassVar[str | None] = None
    # The site step calls `Workbench.exchange`.
    exchanges: ClassVar[bool] = False
    # Values of single images leave the site, so its policy must name the method.
    sends_per_image_values: ClassVar[bool] = False
    # One site trains on the data of all, which only a simulation can do.
    pools_data: ClassVar[bool] = False

    def problems(self, network: nn.Module, setup: Setup) -> list[str]:
        """Why this method cannot train this network; checked before round 1."""
        if self.needs_batch_norm and not setup.roles.batch_norms:
            return [
                f"method {self.name} works on BN layers, and {setup.model.name} with norm: "
                f"{setup.model.norm} has none. Choose a BN model, or another method."
            ]
        return []

    def stays(self, setup: Setup) -> frozenset[str]:
        """The tensors that never leave a site."""
        return frozenset()

    def is_personal(self, setup: Setup) -> bool:
        """Whether sites end with models of their own."""
        return bool(self.stays(setup))

    def shared_names(self, setup: Setup) -> list[str]:
        left_out = self.stays(setup) | setup.roles.names(Role.CONSTANT)
        return [name for name in setup.roles.by_name if name not in left_out]

    # At a site

    def site_model(self, setup: Setup, state: SiteState, broadcast: Broadcast) -> Tensors:
        """The whole model that this site trains from and predicts with."""
        return broadcast.model | state.personal

    def site_step(self, site: Workbench, state: SiteState, broadcast: Broadcast) -> tuple[SiteState, Update]:
        start = self.site_model(site.setup, state, broadcast)
        site.load(start)
        self.train(site)
        end = site.tensors()
        update = site.release(Update(model_change=self.model_change(site.setup, start, end)))
        return SiteState(personal=pick(end, sorted(self.stays(site.setup)))), update

    def train(self, site: Workbench) -> None:
        site.train()

    def model_change(self, setup: Setup, start: Tensors, end: Tensors) -> Tensors:
        return difference(pick(end, self.shared_names(setup)), start)

    def corrections(self, site: Workbench, state: SiteState, broadcast: Broadcast) -> dict[str, Correction]:
        """How the site's batch statistics are corrected in training, by BN layer."""
        return {}

    # On the server

    def initial_state(self, setup: Setup, model: Tensors) -> ServerState:
        return ServerState(model=model)

    def broadcast(self, current: ServerRound, state: ServerState, last_round: int | None) -> Broadcast:
        """What a site needs to train. `last_round` is that of its last accepted update, if it has one."""
        return self.evaluation_broadcast(current.setup, state, last_round)

    def evaluation_broadcast(self, setup: Setup, state: ServerState, last_round: int | None) -> Broadcast:
        """What a site needs for `site_model`. A new site also gets the initial values of what stays."""
        held = frozenset() if last_round is None else self.stays(setup)
        return Broadcast(model={name: tensor for name, tensor in state.model.items() if name not in held})

    def update_template(self, current: ServerRound, state: ServerState) -> Update:
        """An update with the right names, shapes and types. The server rejects any that differs."""
        return Update(model_change=pick(state.model, self.shared_names(current.setup)))

    def scalar_problem(self, scalars: Mapping[str, float]) -> str | None:
        """Why an update's scalars, which have the template's names and are finite, cannot be used."""
        return None

    def question_problem(self, current: ServerRound, exchange: int, tensors: Tensors) -> str | None:
        """Why what a site sent in mid-round, which is finite, cannot be used."""
        return None

    def answer(
        self, current: ServerRound, state: ServerState, questions: Mapping[str, Tensors]
    ) -> tuple[ServerState, dict[str, Tensors]]:
        """Answer one mid-round exchange, by default with the weighted mean of what the sites sent."""
        present = sum(current.weights[site] for site in questions)
        mean = weighted_sum((current.weights[site] / present, tensors) for site, tensors in questions.items())
        return state, dict.fromkeys(questions, mean)

    def server_step(
        self, current: ServerRound, state: ServerState, updates: Sequence[Contribution]
    ) -> ServerState:
        return replace(state, model=apply_change(current.setup, state.model, mean_change(updates)))

    def without_variates(self, state: ServerState) -> ServerState:
        """The state from which the server goes on when every site restarts its variates from zero."""
        return state

    def details(self, setup: Setup, state: ServerState) -> dict[str, Any]:
        """What the results should say of this method's state, as JSON."""
        return {}


def mean_change(updates: Sequence[Contribution]) -> Tensors:
    present = sum(update.weight for update in updates)
    return weighted_sum((update.weight / present, update.load().model_change) for update in updates)


def apply_change(setup: Setup, model: Tensors, change: Tensors) -> Tensors:
    result = dict(model)
    for name, step in change.items():
        old = model[name]
        result[name] = old + (step if old.is_floating_point() else step.round().to(old.dtype))
        if setup.roles.by_name[name] is Role.BN_VARIANCE:
            # Rounding, or a site's noise, can carry a small variance below zero.
            result[name].clamp_min_(torch.finfo(old.dtype).tiny)
    return result
