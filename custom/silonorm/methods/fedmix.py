"""FedMix and FedAdp (Marcellino, Villani and Bonelli): FedAvg over layers that compute α_b·BN(x) + α_g·GN(x).

FedAdp lets each site's memory decide:

    site     B_i = the largest of 2, 4, …, 64 that fits       (α_b, α_g) = (0, 1) if B_i ≤ 8, else (1, 0)
    server   each branch ← its mean over the sites that used it

A mean over all sites would dilute a branch's statistics with those of sites that never ran it.

Our addition: with `model.alpha: auto` the server evaluates with each branch's share of the training so far,
because a fixed mix would lean on an untrained branch whenever all sites are large, or all small.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator
from torch import Tensor, nn

from silonorm.core.errors import ConfigError
from silonorm.core.tensors import Tensors, pick, weighted_sum
from silonorm.methods.base import Method, apply_change
from silonorm.methods.interface import ServerRound, Setup, Workbench
from silonorm.methods.state import Broadcast, Contribution, ServerState, SiteState, Update
from silonorm.nn.memory import MIB, measure_memory

BATCH_SIZES = (2, 4, 8, 16, 32, 64)
LARGEST_GROUP_BATCH = 8
BATCH_SIZE = "batch_size"
# In the order of α.
BRANCHES = ("batch", "group")


class _Mixed(Method):
    norm = "mix"

    def details(self, setup: Setup, state: ServerState) -> dict[str, Any]:
        """α_b and α_g, by layer where they are learned."""
        if setup.model.alpha != "learn":
            alpha = state.model[f"{setup.roles.mixed_norms[0]}.alpha"].tolist()
            return {"alpha": {branch: round(value, 6) for branch, value in zip(BRANCHES, alpha, strict=True)}}
        return {
            "alpha_batch": {
                layer: round(state.model[f"{layer}.alpha_logit"].sigmoid().item(), 6)
                for layer in setup.roles.mixed_norms
            }
        }


class FedMix(_Mixed):
    name: Literal["fedmix"] = "fedmix"
    shares = "all weights and BN statistics, of layers that mix BN and GroupNorm"
    choose_when = "when classes differ between sites and the model need not stay a plain BN network"


class FedAdp(_Mixed):
    name: Literal["fedadp"] = "fedadp"
    # MiB for a training step, dealt out to the sites in turn. A site's own `memory_mb` goes first.
    memory_mb: tuple[Annotated[float, Field(gt=0)], ...] = ()

    shares = "all weights and BN statistics; its batch size"
    choose_when = "when some sites have too little memory for batches that suit BN"

    @field_validator("memory_mb", mode="before")
    @classmethod
    def _one_or_many(cls, budgets: Any) -> Any:
        return budgets if isinstance(budgets, list | tuple) else () if budgets is None else (budgets,)

    def problems(self, network: nn.Module, setup: Setup) -> list[str]:
        if setup.model.alpha == "learn":
            return [
                "method fedadp sets α at each site, so model.alpha cannot be learn. Give a pair, or auto."
            ]
        return []

    def site_step(self, site: Workbench, state: SiteState, broadcast: Broadcast) -> tuple[SiteState, Update]:
        batch_size = self.batch_size(site, broadcast.model)
        site.load(_with_branch(site.setup, broadcast.model, branch_for(batch_size)))
        site.train(batch_size=batch_size)
        change = self.model_change(site.setup, broadcast.model, site.tensors())
        return SiteState(), site.release(Update(model_change=change, scalars={BATCH_SIZE: float(batch_size)}))

    def batch_size(self, site: Workbench, model: Tensors) -> int:
        """The largest that fits the site's budget and that its data can fill."""
        possible = [size for size in BATCH_SIZES if size <= site.training_samples]
        budget = site.memory_mb or self._budget_of(site)
        if budget is None:
            return possible[-1]
        inputs = next(site.batches("train", 2)).inputs
        needs = {}
        for branch in BRANCHES:
            site.load(_with_branch(site.setup, model, branch))
            needs[branch] = measure_memory(site.network.train(), inputs)
        mib = {
            size: needs[branch_for(size)].of_step(size, site.setup.optimizer_buffers) / MIB
            for size in possible
        }
        fitting = [size for size in possible if mib[size] <= budget]
        if not fitting:
            raise ConfigError(
                f"a batch of 2 needs about {mib[2]:,.1f} MiB, but its memory_mb is {budget:g}. Raise that, "
                "or choose a smaller model or smaller images."
            )
        return fitting[-1]

    def _budget_of(self, site: Workbench) -> float | None:
        if not self.memory_mb:
            return None
        return self.memory_mb[site.setup.sites.index(site.name) % len(self.memory_mb)]

    def update_template(self, current: ServerRound, state: ServerState) -> Update:
        return replace(super().update_template(current, state), scalars={BATCH_SIZE: 2.0})

    def scalar_problem(self, scalars: Mapping[str, float]) -> str | None:
        if scalars[BATCH_SIZE] not in BATCH_SIZES:
            return (
                f"its {BATCH_SIZE} is {scalars[BATCH_SIZE]:g}, not one of {', '.join(map(str, BATCH_SIZES))}"
            )
        return None

    def server_step(
        self, current: ServerRound, state: ServerState, updates: Sequence[Contribution]
    ) -> ServerState:
        setup = current.setup
        own = {branch: self._branch_names(setup, branch) for branch in BRANCHES}
        common = sorted(set(self.shared_names(setup)).difference(*own.values()))
        change = _mean_change(updates, common)
        scalars = state.scalars | {
            f"{BATCH_SIZE}/{update.site}": update.scalars[BATCH_SIZE] for update in updates
        }
        for branch, names in own.items():
            users = [update for update in updates if branch_for(update.scalars[BATCH_SIZE]) == branch]
            change |= _mean_change(users, names)
            # Σ p_i over all updates that have trained the branch.
            scalars[branch] = scalars.get(branch, 0.0) + sum(update.weight for update in users)
        model = apply_change(setup, state.model, change)
        if setup.model.alpha == "auto":
            total = sum(scalars[branch] for branch in BRANCHES)
            model = _with_alpha(setup, model, [scalars[branch] / total for branch in BRANCHES])
        return ServerState(model=model, scalars=scalars)

    def _branch_names(self, setup: Setup, branch: str) -> list[str]:
        prefixes = tuple(f"{layer}.{branch}." for layer in setup.roles.mixed_norms)
        return [name for name in self.shared_names(setup) if name.startswith(prefixes)]

    def details(self, setup: Setup, state: ServerState) -> dict[str, Any]:
        sizes = {site: state.scalars.get(f"{BATCH_SIZE}/{site}") for site in setup.sites}
        return super().details(setup, state) | {
            BATCH_SIZE: {site: int(size) for site, size in sizes.items() if size}
        }


def branch_for(batch_size: float) -> str:
    return "group" if batch_size <= LARGEST_GROUP_BATCH else "batch"


def _with_branch(setup: Setup, model: Tensors, used: str) -> Tensors:
    return _with_alpha(setup, model, [float(branch == used) for branch in BRANCHES])


def _with_alpha(setup: Setup, model: Tensors, alpha: list[float]) -> dict[str, Tensor]:
    names = [f"{layer}.alpha" for layer in setup.roles.mixed_norms]
    return model | {name: model[name].new_tensor(alpha) for name in names}


def _mean_change(updates: Sequence[Contribution], names: list[str]) -> Tensors:
    present = sum(update.weight for update in updates)
    return weighted_sum(
        (update.weight / present, pick(update.load().model_change, names)) for update in updates
    )
