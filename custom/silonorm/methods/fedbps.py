"""FedBPS (arXiv 2402.16091): each weight is personal or shared, by how uncertain the federation is of it.

    site     μ_i = w_E                v_i = 1/(n_i·F_i + λ)                   a diagonal Laplace posterior
    server   μ = Σ p_i·μ_i            v = Σ p_i·(v_i + (μ_i − μ)²)            the Gaussian nearest in KL
    site     w₀ = μ_i where v is among the largest `share` of all its elements, and μ elsewhere

A site sends Δ_i = μ_i − μ_old and v_i + Δ_i², so that v = Σ p_i·(v_i + Δ_i²) − (Σ p_i·Δ_i)².

We derived these from a summary of the paper. `share: auto` and the rule for BN statistics are our own.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, field_validator

from silonorm.core.tensors import Tensors, pick
from silonorm.methods import base
from silonorm.methods import plan as plans
from silonorm.methods.plan import Kind, Plan, Sent, Setup
from silonorm.methods.workbench import ServerRound, Steps, Workbench
from silonorm.nn.per_sample import diagonal_fisher
from silonorm.nn.roles import BN_STATISTICS, Role, copy_tensors

# What `share: auto` chooses from, and starts with.
AUTO_SHARES = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9)
FIRST_AUTO_SHARE = 0.5


class Server(base.ServerState):
    levels: Tensors = base.tensors()
    share: float = 0.0
    # The rounds in which `share: auto` had losses to choose by.
    validated: float = 0.0


class Down(base.Broadcast):
    levels: Tensors = base.tensors()
    share: float = 0.0


class Up(base.Update):
    second_moment: Tensors = base.tensors()
    # With `share: auto`: a loss for each share, all zero if the site could not measure them.
    validation: Tensors = base.tensors()


class FedBPS(base.Method):
    name: Literal["fedbps"] = "fedbps"
    share: float | Literal["auto"] = 0.7
    prior_precision: float = Field(1.0, gt=0)  # λ
    # At most this many images, drawn anew each round, estimate F_i. None: all.
    samples: int | None = Field(128, ge=2)
    # Where BN's running statistics live. auto: at the site, unless the share is 0.
    statistics: Literal["auto", "local", "shared"] = "auto"

    records = base.Records(server=Server, down=Down, up=Up)
    choose_when = "when each site wants its own model and nobody knows which layers should be personal"

    @field_validator("share", mode="before")
    @classmethod
    def _fraction_or_auto(cls, share: Any) -> Any:
        if str(share).strip().lower() == "auto":
            return "auto"
        with suppress(TypeError, ValueError):
            if 0 <= float(share) <= 1:
                return float(share)
        raise ValueError(f"{share!r} is neither auto nor a number from 0 to 1, such as 0.7 for 70%.")

    @property
    def candidates(self) -> tuple[float, ...]:
        return AUTO_SHARES if self.share == "auto" else (self.share,)

    def plan(self) -> Plan:
        variances = "a variance for each weight, computed from single images' gradients"
        sends = {"second_moment": Sent(variances, Kind.UNCOVERED, lambda setup: setup.trainable_layout)}
        if self.share == "auto":
            like = {"losses": torch.zeros(len(AUTO_SHARES), dtype=torch.float64)}
            what = "the validation loss of each share tried"
            sends["validation"] = Sent(what, Kind.UNCOVERED, lambda _: like)
        sharing = plans.EVERYTHING
        # Once the sites' weights differ, averaged statistics describe nobody's activations.
        if self.statistics == "local" or (self.statistics == "auto" and self.share != 0):
            sharing = plans.ALL_BUT_STATISTICS._replace(stays=plans.with_role(*BN_STATISTICS, Role.BUFFER))
        return Plan(sharing, sends, needs=(plans.needs_ordinary_layers,), personal_weights=self.share != 0)

    def site_model(self, setup: Setup, state: base.SiteState, down: Down) -> Tensors:
        if not state.personal:
            return down.model
        level, own = self.candidates.index(down.share), state.personal
        weights = {name: own[name].where(at <= level, down.model[name]) for name, at in down.levels.items()}
        return down.model | pick(own, self.plan().stays(setup)) | setup.roles.with_aliases(weights)

    def site_step(self, site: Workbench, state: base.SiteState, down: Down) -> base.SiteState:
        setup, samples = site.setup, len(site.training_split)
        validation = {"losses": self._try_shares(site, state, down)} if self.share == "auto" else {}
        site.load(self.site_model(setup, state, down))
        self.train(site, Steps())
        # From the server's μ, not from the site's own start, so that μ + Δ_i = μ_i.
        change = site.change_from(down.model)
        drawn = ((batch.inputs, batch.labels) for batch in site.batches("train", drawn=self.samples))
        second_moment = {}
        for name, fisher in diagonal_fisher(site.network, drawn, site.unweighted_loss).items():
            variance = fisher.mul_(samples).add_(self.prior_precision).reciprocal_()
            second_moment[name] = variance.addcmul_(change[name], change[name])
        site.send(Up(model_change=change, second_moment=second_moment, validation=validation))
        return base.SiteState(personal=site.personal() | copy_tensors(site.network, setup.roles.trainable))

    @torch.no_grad()
    def _try_shares(self, site: Workbench, state: base.SiteState, down: Down) -> torch.Tensor:
        """The validation loss of the model that each share would give this site now."""
        losses, seen = torch.zeros(len(AUTO_SHARES), dtype=torch.float64), 0
        for position, share in enumerate(AUTO_SHARES if state.personal else ()):
            site.load(self.site_model(site.setup, state, replace(down, share=share)))
            seen = 0
            for batch in site.batches("validation", drawn=self.samples):
                loss = site.loss(site.network.eval()(batch.inputs), batch.labels)
                losses[position] += loss.item() * len(batch.labels)
                seen += len(batch.labels)
        return losses / max(seen, 1)

    def init(self, setup: Setup, model: Tensors) -> Server:
        return Server(model=model, share=FIRST_AUTO_SHARE if self.share == "auto" else self.share)

    def broadcast(self, current: ServerRound, state: Server, visit: base.Visit) -> Down:
        model = super().broadcast(current, state, visit).model
        return Down(model=model, levels={} if visit.last_round is None else state.levels, share=state.share)

    def server_step(self, current: ServerRound, state: Server, total: base.Total[Up]) -> Server:
        change, losses = total.mean.model_change, total.mean.validation.get("losses")
        if losses is not None and losses.any():
            state = replace(state, share=AUTO_SHARES[int(losses.argmin())], validated=state.validated + 1)
        variance = pick(pooled_variance(total.mean), current.setup.roles.trainable)
        model = current.optimizer.apply(state.model, change)
        return replace(state, model=model, levels=levels(variance, self.candidates))

    def details(self, setup: Setup, state: Server) -> dict[str, Any]:
        level = self.candidates.index(state.share)
        personal: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        for name in setup.roles.trainable:
            layer = name.rpartition(".")[0] or name
            personal[layer] += int((state.levels[name] <= level).sum())
            sizes[layer] += state.levels[name].numel()
        chosen = {"rounds_validated": int(state.validated)} if self.share == "auto" else {}
        by_layer = {layer: round(personal[layer] / size, 4) for layer, size in sizes.items() if size}
        return {"share": state.share, **chosen, "personal_share": by_layer}


def pooled_variance(mean: Up) -> Tensors:
    return {name: moment - mean.model_change[name].square() for name, moment in mean.second_moment.items()}


def levels(variance: Tensors, shares: Sequence[float]) -> Tensors:
    """For each element, at how many of the rising `shares` it is still shared: all masks in one byte."""
    joined = torch.cat([tensor.flatten() for tensor in variance.values()]).numpy()
    counts = [round(share * len(joined)) for share in shares]
    largest_first = np.argpartition(-joined, [min(count, len(joined) - 1) for count in counts])
    result = np.zeros(len(joined), np.uint8)
    for count in counts:
        result[largest_first[count:]] += 1
    pieces = torch.from_numpy(result).split([tensor.numel() for tensor in variance.values()])
    return {name: piece.view_as(variance[name]).clone() for name, piece in zip(variance, pieces, strict=True)}
