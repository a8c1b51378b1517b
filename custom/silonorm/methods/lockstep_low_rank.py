"""Lockstep under `compression:`. `silonorm.uplink.low_rank` has the mathematics.

Only factors travel, in both directions. Each site holds a replica of the model and the optimiser, and takes
the server's step itself. A site that missed a round gets both whole, as all do once replicas have drifted.
"""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from pydantic import PrivateAttr

from silonorm.core.seeds import random_stream
from silonorm.core.tensors import Tensors, as_group, in_group, pick
from silonorm.methods import lockstep
from silonorm.methods.base import Visit
from silonorm.methods.plan import Kind, Plan, Sent
from silonorm.methods.records import Broadcast, Records, SiteState, Total, tensors
from silonorm.methods.server_round import ServerRound
from silonorm.methods.setup import Setup
from silonorm.methods.workbench import Workbench
from silonorm.training.server_optimizer import added
from silonorm.uplink import low_rank
from silonorm.uplink.stages import Outgoing

# ‖replica − model‖/‖model‖ on a sample. Rounding on other hardware adds about 1e-7 a step.
MAX_DRIFT = 1e-4
_SAMPLED_OF_EACH_TENSOR = 4


class Server(lockstep.Server):
    basis: Tensors = tensors()
    # Of the last round's sum: T, and what was sent whole.
    triangles: Tensors = tensors()
    gradient: Tensors = tensors()
    drift: float = 0.0
    resends: float = 0.0


class Site(SiteState):
    model: Tensors = tensors()
    optimizer: Tensors = tensors()
    basis: Tensors = tensors()
    round: float = 0.0


class Down(Broadcast):
    basis: Tensors = tensors()
    # Either this, with the whole model,
    optimizer: Tensors = tensors()
    # or these, for a replica, with a sample of the weights that it should arrive at.
    triangles: Tensors = tensors()
    gradient: Tensors = tensors()
    check: Tensors = tensors()

    @property
    def stands_alone(self) -> bool:
        return not self.check


class Up(lockstep.Up):
    left_factor: Tensors = tensors()
    right_factor: Tensors = tensors()
    drift: float = 0.0


class LowRankLockstep(lockstep.Lockstep):
    records = Records(Server, Site, Down, Up)

    _rank: int = PrivateAttr(1)

    @classmethod
    def of_rank(cls, rank: int) -> Self:
        method = cls()
        method._rank = rank
        return method

    def plan(self) -> Plan:
        def factors(left: bool) -> Sent:
            return Sent(
                f"in {'odd' if left else 'even'} rounds, a factor of each matrix in one batch's gradient",
                Kind.CHANGE,
                lambda setup: low_rank.factor_layout(self._matrices(setup), self._rank, left),
                in_round=lambda number: low_rank.is_left(number) == left,
            )

        sends = {
            "left_factor": factors(left=True),
            "right_factor": factors(left=False),
            "gradient": Sent("the rest of that gradient", Kind.CHANGE, self._sent_whole),
            "drift": Sent("how far its copy of the model is off", Kind.BOOKKEEPING, accepts=lambda x: x >= 0),
        }
        return replace(super().plan(), sends=sends)

    def _matrices(self, setup: Setup) -> Tensors:
        return low_rank.compressible(pick(setup.roles.layout, setup.roles.trainable), self._rank)

    def _sent_whole(self, setup: Setup) -> Tensors:
        matrices = self._matrices(setup)
        return {name: setup.roles.layout[name] for name in setup.roles.trainable if name not in matrices}

    # At a site

    def site_step(self, site: Workbench, state: Site, down: Down) -> Site:
        if down.check:
            replica = _follow(site.setup, site.round - 1, state, down)
            expected, found = down.check["sample"], _sample(site.setup, replica.model)
            drift = float((found - expected).norm() / expected.norm().clamp_min(1e-30))
        else:
            replica, drift = Site(optimizer=down.optimizer), 0.0
        model = replica.model | down.model
        # A residual from before a gap no longer cancels against the other sites'.
        stage = partial(_compressed, down.basis, low_rank.is_left(site.round), state.round == site.round - 1)
        site.send(Up(**self.gradient_at(site, model), drift=drift), stages=[stage])
        return replace(replica, model=model, basis=down.basis, round=site.round)

    # On the server

    def init(self, setup: Setup, model: Tensors) -> Server:
        matrices = pick(model, self._matrices(setup))
        return Server(
            model=model, basis=low_rank.first_basis(matrices, self._rank, random_stream(setup.seed, "basis"))
        )

    def broadcast(self, current: ServerRound, state: Server, visit: Visit) -> Down:
        if not visit.trains:
            return Down(model=state.model)
        if visit.last_round != current.number - 1 or state.drift > MAX_DRIFT:
            return Down(model=state.model, optimizer=state.optimizer, basis=state.basis)
        return Down(
            model=pick(state.model, self.plan().shared(current.setup)),
            basis=state.basis,
            triangles=state.triangles,
            gradient=state.gradient,
            check={"sample": _sample(current.setup, state.model)},
        )

    def server_step(self, current: ServerRound, state: Server, total: Total[Up]) -> Server:
        mean = total.mean
        basis, triangles = low_rank.orthonormalised(mean.left_factor | mean.right_factor)
        summed = Down(basis=basis, triangles=triangles, gradient=mean.gradient)
        followed = _follow(current.setup, current.number, state, summed)
        return replace(
            followed,
            model=added(current.setup.roles, followed.model, mean.model_change),
            basis=basis,
            triangles=triangles,
            gradient=mean.gradient,
            drift=mean.drift,
            resends=state.resends + (state.drift > MAX_DRIFT),
        )

    def details(self, setup: Setup, state: Server) -> dict[str, Any]:
        return {"rank": self._rank, "resends_after_drift": int(state.resends)}


def _follow(setup: Setup, round_number: int, holder: Any, summed: Down) -> Any:
    """That round's step, by the same operations on the server and at a site."""
    left = low_rank.is_left(round_number)
    expanded = low_rank.expand(summed.basis, summed.triangles, holder.basis, left, setup.roles.layout)
    return lockstep.take_step(setup, round_number, holder, summed.gradient | expanded)


def _compressed(basis: Tensors, left: bool, remembers: bool, update: Outgoing) -> Outgoing:
    gradient = in_group(update.wire, "gradient")
    factors, residual = low_rank.compress(gradient, update.memory if remembers else {}, basis, left)
    replaced = as_group(basis, "gradient")
    wire = {name: each for name, each in update.wire.items() if name not in replaced}
    wire |= as_group(factors, "left_factor" if left else "right_factor")
    return Outgoing(wire, wire, residual)


def _sample(setup: Setup, model: Tensors) -> torch.Tensor:
    flat = (model[name].flatten() for name in setup.roles.trainable)
    return torch.cat([each[:: -(-len(each) // _SAMPLED_OF_EACH_TENSOR)] for each in flat])
