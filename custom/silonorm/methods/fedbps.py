"""FedBPS (arXiv 2402.16091): each weight is personal or shared, by how uncertain the federation is of it.

    site     μ_i = w_E                v_i = 1/(n_i·F_i + λ)                   a diagonal Laplace posterior
    server   μ = Σ p_i·μ_i            v = Σ p_i·(v_i + (μ_i − μ)²)            the Gaussian nearest in KL
    site     w₀ = μ_i where v is among the largest `share` of all its elements, and μ elsewhere

We derived these from a summary of the paper. `share: auto` and the rule for BN statistics are our own.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, field_validator

from silonorm.core.tensors import Tensors, difference, pick, weighted_sum
from silonorm.methods.base import Method, apply_change
from silonorm.methods.interface import ServerRound, Setup, Workbench
from silonorm.methods.state import Broadcast, Contribution, ServerState, SiteState, Update, in_group
from silonorm.nn.fisher import diagonal_fisher
from silonorm.nn.roles import BN_STATISTICS, Role

# What `share: auto` chooses from, and starts with.
AUTO_SHARES = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9)
FIRST_AUTO_SHARE = 0.5

SHARE = "share"
VARIANCE = "variance"
# With `share: auto`: a loss for each share, and 1 if the site could measure them.
VALIDATION_LOSS = "validation_loss"
VALIDATED = "validated"


class FedBPS(Method):
    """The server's and the broadcast's `extra` hold the `levels` of the trainable tensors."""

    name: Literal["fedbps"] = "fedbps"
    # The share of the parameters that is personal.
    share: float | Literal["auto"] = 0.7
    # λ
    prior_precision: float = Field(1.0, gt=0)
    # At most this many images, drawn anew each round, estimate F_i. None: all.
    samples: int | None = Field(128, ge=2)
    # Where BN's running statistics live. auto: at the site, unless the share is 0.
    statistics: Literal["auto", "local", "shared"] = "auto"

    shares = "all weights and a variance for each; the most uncertain are not overwritten"
    choose_when = "when each site wants its own model and nobody knows which layers should be personal"
    unprotectable_because = "it also sends a variance for each weight, computed from single images' gradients"

    @field_validator("share", mode="before")
    @classmethod
    def _fraction_or_auto(cls, share: Any) -> Any:
        if str(share).strip().lower() == "auto":
            return "auto"
        try:
            if 0 <= float(share) <= 1:
                return float(share)
        except (TypeError, ValueError):
            pass
        raise ValueError(f"{share!r} is neither auto nor a number from 0 to 1, such as 0.7 for 70%.")

    @property
    def candidates(self) -> tuple[float, ...]:
        return AUTO_SHARES if self.share == "auto" else (self.share,)

    def stays(self, setup: Setup) -> frozenset[str]:
        # Once the sites' weights differ, averaged statistics describe nobody's activations.
        local = self.statistics == "local" or (self.statistics == "auto" and self.share != 0)
        return setup.roles.names(*BN_STATISTICS, Role.BUFFER) if local else frozenset()

    def is_personal(self, setup: Setup) -> bool:
        return self.share != 0 or super().is_personal(setup)

    # At a site

    def site_model(self, setup: Setup, state: SiteState, broadcast: Broadcast) -> Tensors:
        return self._merged(setup, state, broadcast, broadcast.scalars[SHARE])

    def _merged(self, setup: Setup, state: SiteState, broadcast: Broadcast, share: float) -> Tensors:
        if not state.personal:
            return broadcast.model
        level = self.candidates.index(share)
        weights = {
            name: torch.where(levels <= level, state.personal[name], broadcast.model[name])
            for name, levels in broadcast.extra.items()
        }
        for alias, name in setup.roles.aliases.items():
            if name in weights:
                weights[alias] = weights[name]
        return broadcast.model | pick(state.personal, self.stays(setup)) | weights

    def site_step(self, site: Workbench, state: SiteState, broadcast: Broadcast) -> tuple[SiteState, Update]:
        setup = site.setup
        update = self._try_shares(site, state, broadcast) if self.share == "auto" else Update()
        site.load(self.site_model(setup, state, broadcast))
        site.train()
        end = site.tensors()
        drawn = site.batches("train", drawn=self.samples)
        fisher = diagonal_fisher(site.network, ((batch.inputs, batch.labels) for batch in drawn))
        variances = {
            f"{VARIANCE}/{name}": information.mul_(site.training_samples)
            .add_(self.prior_precision)
            .reciprocal_()
            for name, information in fisher.items()
        }
        # From the server's μ, not from the site's own start, so that μ + Δ_i = μ_i.
        change = self.model_change(setup, broadcast.model, end)
        update = site.release(replace(update, model_change=change, extra=update.extra | variances))
        return SiteState(personal=pick(end, sorted({*setup.roles.trainable, *self.stays(setup)}))), update

    @torch.no_grad()
    def _try_shares(self, site: Workbench, state: SiteState, broadcast: Broadcast) -> Update:
        """The validation loss of the model that each share would give this site now."""
        losses, seen = torch.zeros(len(AUTO_SHARES), dtype=torch.float64), 0
        for position, share in enumerate(AUTO_SHARES if state.personal else ()):
            site.load(self._merged(site.setup, state, broadcast, share))
            seen = 0
            for batch in site.batches("validation", drawn=self.samples):
                loss = site.loss(site.network.eval()(batch.inputs), batch.labels)
                losses[position] += loss.item() * len(batch.labels)
                seen += len(batch.labels)
        return Update(extra={VALIDATION_LOSS: losses / max(seen, 1)}, scalars={VALIDATED: float(seen > 0)})

    # On the server

    def initial_state(self, setup: Setup, model: Tensors) -> ServerState:
        return ServerState(
            model=model, scalars={SHARE: FIRST_AUTO_SHARE if self.share == "auto" else self.share}
        )

    def evaluation_broadcast(self, setup: Setup, state: ServerState, last_round: int | None) -> Broadcast:
        return replace(
            super().evaluation_broadcast(setup, state, last_round),
            extra={} if last_round is None else state.extra,
            scalars={SHARE: state.scalars[SHARE]},
        )

    def update_template(self, current: ServerRound, state: ServerState) -> Update:
        extra = {f"{VARIANCE}/{name}": state.model[name] for name in current.setup.roles.trainable}
        template = replace(super().update_template(current, state), extra=extra)
        if self.share != "auto":
            return template
        losses = torch.zeros(len(AUTO_SHARES), dtype=torch.float64)
        return replace(template, extra=extra | {VALIDATION_LOSS: losses}, scalars={VALIDATED: 0.0})

    def scalar_problem(self, scalars: Mapping[str, float]) -> str | None:
        return None if scalars.get(VALIDATED, 0) in (0, 1) else f"its {VALIDATED} is neither 0 nor 1"

    def server_step(
        self, current: ServerRound, state: ServerState, updates: Sequence[Contribution]
    ) -> ServerState:
        change, variance = pooled_posterior(updates)
        scalars = dict(state.scalars)
        if judges := [update for update in updates if update.scalars.get(VALIDATED)]:
            losses = sum(update.weight * update.load().extra[VALIDATION_LOSS] for update in judges)
            scalars[SHARE] = AUTO_SHARES[int(torch.as_tensor(losses).argmin())]
            scalars[VALIDATED] = scalars.get(VALIDATED, 0) + 1
        return ServerState(
            model=apply_change(current.setup, state.model, change),
            extra=levels(pick(variance, current.setup.roles.trainable), self.candidates),
            scalars=scalars,
        )

    def details(self, setup: Setup, state: ServerState) -> dict[str, Any]:
        level = self.candidates.index(state.scalars[SHARE])
        personal: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        for name in setup.roles.trainable:
            layer = name.rpartition(".")[0] or name
            personal[layer] += int((state.extra[name] <= level).sum())
            sizes[layer] += state.extra[name].numel()
        chosen = {"rounds_validated": int(state.scalars.get(VALIDATED, 0))} if self.share == "auto" else {}
        by_layer = {layer: round(personal[layer] / size, 4) for layer, size in sizes.items() if size}
        return {SHARE: state.scalars[SHARE], **chosen, "personal_share": by_layer}


def pooled_posterior(updates: Sequence[Contribution]) -> tuple[Tensors, Tensors]:
    """The change in μ, and v. It takes two passes, to hold one update at a time."""
    present = sum(update.weight for update in updates)
    change = weighted_sum((update.weight / present, update.load().model_change) for update in updates)

    def second_moment(update: Update) -> Tensors:
        own = in_group(update.extra, VARIANCE)
        gaps = difference(pick(update.model_change, own), change)
        return {name: own[name].clamp_min(0).addcmul_(gap, gap) for name, gap in gaps.items()}

    return change, weighted_sum((update.weight / present, second_moment(update.load())) for update in updates)


def levels(variance: Tensors, shares: Sequence[float]) -> Tensors:
    """For each element, at how many of the rising `shares` it is still shared: all masks in one byte."""
    joined = torch.cat([tensor.flatten() for tensor in variance.values()]).numpy()
    counts = [round(share * len(joined)) for share in shares]
    largest_first = np.argpartition(-joined, [min(count, len(joined) - 1) for count in counts])
    result = np.zeros(len(joined), np.uint8)
    for count in counts:
        result[largest_first[count:]] += 1
    pieces = torch.from_numpy(result).split([tensor.numel() for tensor in variance.values()])
    return {
        name: piece.reshape(variance[name].shape).clone()
        for name, piece in zip(variance, pieces, strict=True)
    }
