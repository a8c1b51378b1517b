"""A site's step in one round, and the only way by which anything of it leaves."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from silonorm.core.errors import ConfigError
from silonorm.core.tensors import Tensors, first_non_finite, pick
from silonorm.federation.site.protection import uplink_stages
from silonorm.methods.base import Method
from silonorm.methods.records import Broadcast, SiteState, Up
from silonorm.methods.workbench import Workbench
from silonorm.privacy.settings import NoiseSettings
from silonorm.training.loop import Diverged
from silonorm.uplink.noise import Yardstick
from silonorm.uplink.stages import Outgoing, Stage

AskServer = Callable[[Tensors], Tensors]


class Kept(NamedTuple):
    """All that a site carries from round to round."""

    state: SiteState
    uplink_memory: Tensors
    # Under `privacy.secure`: a digest of all that the state was made from, and then the round's sites.
    lineage: tuple[str, ...] = ()


@dataclass
class SiteStep:
    """The workbench's `Outbox`."""

    method: Method
    bench: Workbench
    privacy: NoiseSettings | None
    kept: Kept
    down: Broadcast
    ask_server: AskServer | None = None
    # After `take`: what leaves, and the first of the round's own results that was not finite.
    outgoing: Outgoing | None = None
    numbers: dict[str, float] = field(default_factory=dict)
    diverged: str | None = None

    def take(self) -> Kept:
        """Under noise, divergence is no failure, because it depends on the images."""
        bench, before = self.bench, self.kept.state
        bench.outbox = self
        try:
            state = self.method.site_step(bench, before, self.down)
        finally:
            # The cycle would keep each site's tensors alive until the collector runs.
            del bench.outbox
        if self.outgoing is None or bench.training is None:
            raise ConfigError(f"method {self.method.name} must train and call `send` in its site step.")
        if name := first_non_finite(state.personal):
            self.diverged = self.diverged or name
            state = replace(
                state, personal=pick(self.method.site_model(bench.setup, before, self.down), state.personal)
            )
        if not math.isfinite(bench.training.mean_loss):
            self.diverged = "the loss"
        if name := first_non_finite(self.outgoing.wire) if self.privacy else self.diverged:
            raise Diverged(name)
        return Kept(state, self.outgoing.memory)

    def send(self, update: Up, yardsticks: Mapping[str, Yardstick], stages: Sequence[Stage]) -> Up:
        bench, tensors, self.numbers = self.bench, update.flat(), update.numbers()
        outgoing = Outgoing(tensors, tensors, self.kept.uplink_memory)
        for stage in stages:
            outgoing = stage(outgoing)
        problem = bench.plan.update_problem(bench.setup, bench.round, outgoing.wire, self.numbers)
        if problem := "it is the round's second" if self.outgoing else problem:
            raise ConfigError(
                f"method {self.method.name} sends an update that is not in its plan: {problem}."
            )
        self.diverged = first_non_finite(outgoing.wire)
        for stage in uplink_stages(self.privacy, bench.setup.roles, self.down.model, yardsticks):
            outgoing = stage(outgoing)
        self.outgoing = outgoing
        return update.from_flat(outgoing.as_decoded, self.numbers)

    def exchange(self, tensors: Tensors) -> Tensors:
        if self.ask_server is None or self.bench.plan.besides is None:
            raise ConfigError(f"method {self.method.name} exchanges values that are not in its plan.")
        if name := first_non_finite(tensors):
            raise Diverged(name)
        return self.ask_server(tensors)
