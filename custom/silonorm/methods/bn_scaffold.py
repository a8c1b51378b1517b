"""BN-SCAFFOLD (Quintana et al. 2024, arXiv 2410.03281): SCAFFOLD, with variates for BN statistics too.

    option I    k_i⁺ = the mean of the uncorrected batch statistics in a pass at the received model
    option II   k_i⁺ = their exponentially weighted mean over the round's steps
    server      k ← k + Σ p_i·(k_i⁺ − k_i)        over the sites that replied

`silonorm.nn.norm.correction` has the three ways in which k_i and k correct a batch's statistics.

The pooled form also needs G, all sites' recent gradients of each BN layer's γ and β. c holds those, plus
the weight decay λ·w, so the sites send nothing more:

    server      G ← ρ·G + (1 − ρ)·(c − λ·w)       ρ is `gradient_decay`

Our addition for partial participation: a site trains with plain BN until it has a k_i, and the k that is
broadcast is divided by the weight of the sites that have one. Zeros would otherwise pass for variances.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeVar

import torch
from pydantic import Field
from torch import nn

from silonorm.core.tensors import Tensors, add, difference, pick, weighted_sum
from silonorm.methods.interface import ServerRound, Setup, Workbench
from silonorm.methods.scaffold import GradientVariates
from silonorm.methods.state import Broadcast, Contribution, ServerState, SiteState, Update
from silonorm.nn.norm.correction import (
    Additive,
    CorrectedForward,
    Correction,
    Pooled,
    Renormalised,
    Statistics,
)
from silonorm.nn.norm.folding import affines_folded
from silonorm.nn.norm.overrides import forwards_replaced, override_problems
from silonorm.nn.roles import Role, batch_norm_layers

# In an update, 1 if it holds the site's first k_i. On the server, Σ p_i over the sites that have one.
FIRST_VARIATE = "first_variate"
COVERED_WEIGHT = "covered_weight"

Result = TypeVar("Result")


class BNScaffold(GradientVariates):
    name: Literal["bn_scaffold"] = "bn_scaffold"
    correction: Literal["renormalised", "pooled", "additive", "none"] = "renormalised"
    # σ²_th, for the additive form.
    variance_floor: float = Field(0.3, gt=0)
    # Option II weighs a step's statistics by this to the power of the steps that follow it.
    statistics_decay: float = Field(0.9, ge=0, le=1)
    # ρ, for the pooled form. G is a round old, and without smoothing that delay makes training oscillate.
    gradient_decay: float = Field(0.9, ge=0, lt=1)
    # How much of the pooled form's backward pass uses G. 0 is the renormalised form.
    pooled_share: float = Field(0.8, ge=0, le=1)

    shares = "all weights and BN statistics; variates for gradients and statistics"
    choose_when = "when one BN model must serve sites whose classes differ"
    needs_batch_norm = True

    def problems(self, network: nn.Module, setup: Setup) -> list[str]:
        return super().problems(network, setup) + override_problems(network, self.name)

    def site_step(self, site: Workbench, state: SiteState, broadcast: Broadcast) -> tuple[SiteState, Update]:
        corrections = self.corrections(site, state, broadcast)
        update = Update(scalars={FIRST_VARIATE: float(not state.statistic_variate)})
        if self.option == "I":
            site.load(broadcast.model)
            gradient, statistics = _run_corrected(site, corrections, 1.0, site.full_gradient)
            update = replace(update, gradient_variate_change=difference(gradient, state.gradient_variate))
        site.load(broadcast.model)
        global_variate = self.global_variate(state, broadcast)
        offset = add(global_variate, state.gradient_variate, -1)
        training, recent = _run_corrected(
            site, corrections, self.statistics_decay, lambda: site.train(gradient_offset=offset)
        )
        change = difference(statistics if self.option == "I" else recent, state.statistic_variate)
        update = replace(update, statistic_variate_change=change)
        return self.conclude(site, state, broadcast, global_variate, training, update)

    def corrections(self, site: Workbench, state: SiteState, broadcast: Broadcast) -> dict[str, Correction]:
        if self.correction == "none" or not state.statistic_variate:
            return {}
        corrections: dict[str, Correction] = {}
        for name, layer in batch_norm_layers(site.network).items():
            own = _layer_statistics(state.statistic_variate, name, site.device)
            pooled = _layer_statistics(broadcast.statistic_variate, name, site.device)
            affine = [f"{name}.weight", f"{name}.bias"]
            if self.correction == "additive":
                corrections[name] = Additive(own, pooled, self.variance_floor)
            elif all(part in broadcast.extra for part in affine):
                of_gamma, of_beta = (broadcast.extra[part].to(site.device) for part in affine)
                forward = Renormalised(own, pooled, layer.eps)
                corrections[name] = Pooled(forward, of_gamma, of_beta, self.pooled_share)
            else:
                corrections[name] = Renormalised(own, pooled, layer.eps)
        return corrections

    def evaluation_broadcast(self, setup: Setup, state: ServerState, last_round: int | None) -> Broadcast:
        pooled = {name: k / state.scalars[COVERED_WEIGHT] for name, k in state.statistic_variate.items()}
        common = super().evaluation_broadcast(setup, state, last_round)
        return replace(common, statistic_variate=pooled, extra=state.extra)

    def update_template(self, current: ServerRound, state: ServerState) -> Update:
        template = super().update_template(current, state)
        return replace(
            template,
            statistic_variate_change=_zero_statistics(current.setup, state.model),
            scalars=template.scalars | {FIRST_VARIATE: 0.0},
        )

    def scalar_problem(self, scalars: Mapping[str, float]) -> str | None:
        if scalars[FIRST_VARIATE] not in (0, 1):
            return f"its {FIRST_VARIATE} is neither 0 nor 1"
        return super().scalar_problem(scalars)

    def server_step(
        self, current: ServerRound, state: ServerState, updates: Sequence[Contribution]
    ) -> ServerState:
        stepped = super().server_step(current, state, updates)
        change = weighted_sum((update.weight, update.load().statistic_variate_change) for update in updates)
        newly_covered = sum(update.weight * update.scalars[FIRST_VARIATE] for update in updates)
        return replace(
            stepped,
            statistic_variate=add(state.statistic_variate, change),
            scalars=stepped.scalars | {COVERED_WEIGHT: state.scalars.get(COVERED_WEIGHT, 0) + newly_covered},
            extra=self._affine_gradients(current.setup, state, stepped.gradient_variate),
        )

    def _affine_gradients(self, setup: Setup, before: ServerState, global_variate: Tensors) -> Tensors:
        """G, which stays empty unless the form is pooled. A layer that is not trained has none."""
        if self.correction != "pooled":
            return {}
        affine = setup.roles.names(Role.BN_AFFINE)
        names = [name for name in setup.roles.trainable if name in affine]
        latest = add(pick(global_variate, names), pick(before.model, names), -setup.weight_decay)
        return weighted_sum([(self.gradient_decay, before.extra), (1 - self.gradient_decay, latest)])


def _run_corrected(
    site: Workbench, corrections: dict[str, Correction], decay: float, work: Callable[[], Result]
) -> tuple[Result, Tensors]:
    """Do `work` with the BN layers corrected. Also returns the mean of their uncorrected statistics."""
    layers = batch_norm_layers(site.network)
    forwards = {
        name: CorrectedForward(layers[name], corrections.get(name, Correction()), decay) for name in layers
    }
    with (
        forwards_replaced({layers[name]: forward for name, forward in forwards.items()}),
        affines_folded(site.network, {layers[name]: each for name, each in corrections.items()}),
    ):
        result = work()
    # A layer that is frozen or never called keeps zeros, and its correction is never applied.
    statistics = _zero_statistics(site.setup, site.network.state_dict())
    for name, forward in forwards.items():
        if seen := forward.finish():
            statistics |= {f"{name}.mean": seen.mean.cpu(), f"{name}.var": seen.var.cpu()}
    return result, statistics


def _zero_statistics(setup: Setup, model: Tensors) -> Tensors:
    dtype = model[setup.roles.trainable[0]].dtype
    return {
        f"{layer}.{part}": torch.zeros(channels, dtype=dtype)
        for layer, channels in setup.roles.batch_norms.items()
        for part in Statistics._fields
    }


def _layer_statistics(variate: Tensors, layer: str, device: torch.device) -> Statistics:
    # The variate is a sum of changes, so rounding or noise can leave a variance below zero.
    return Statistics(variate[f"{layer}.mean"].to(device), variate[f"{layer}.var"].to(device).clamp_min(0))
