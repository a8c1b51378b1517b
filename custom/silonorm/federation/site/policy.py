"""What a hospital allows: which studies it joins, how much privacy they may spend, and how counts may leave.

The server names the study, and with it the run's folder, so a real site keeps none of these records in there.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from silonorm.core.errors import ConfigError, RunError, SiteFileError
from silonorm.core.files import locked, read_json, write_json
from silonorm.core.process import throttled
from silonorm.core.settings import Plugin, is_plugin
from silonorm.data.check.inspection import load_site_data
from silonorm.data.dataset import SiteData
from silonorm.data.site_file import SiteFile, read_site_file
from silonorm.data.sources import load_outside
from silonorm.federation.messages import Request, Train
from silonorm.federation.site.train import SharedResources, SiteResources, round_charge
from silonorm.methods.plan import Kind
from silonorm.methods.workbench import Workbench
from silonorm.privacy.accounting import Budget
from silonorm.privacy.masks import Endorser
from silonorm.privacy.policy import MIN_CELL, SitePolicy
from silonorm.study import ResolvedStudy
from silonorm.training.device import Machine, choose_device

COUNTED_FORMAT = 1
_PLAIN_ARGUMENTS = {"width", "zero_init_residual", "drop_rate", "memory_efficient"}


@dataclass
class Hospital:
    """A site's own settings, which no study can change."""

    name: str
    site_file: Path | SiteFile | None
    # It runs on the researcher's own machine.
    simulated: bool
    # Which of the machine's GPUs it takes.
    place: int = 0
    endorser: Endorser | None = None

    @cached_property
    def file(self) -> SiteFile | None:
        return read_site_file(self.site_file) if isinstance(self.site_file, Path) else self.site_file

    @property
    def file_path(self) -> Path | None:
        return self.site_file if isinstance(self.site_file, Path) else None

    @property
    def policy(self) -> SitePolicy:
        return self.file.policy if self.file else SitePolicy()

    def require_permission(self, study: ResolvedStudy) -> None:
        if self.file or not self.simulated:
            require_permission(study, self.policy, self.name, simulated=self.simulated)

    def wanted_device(self, study: ResolvedStudy) -> str:
        return self.file.device if self.file and self.file.device else study.device

    def machine(self, study: ResolvedStudy) -> Machine:
        return study.machine(choose_device(self.wanted_device(study), self.place))


def gather_resources(study: ResolvedStudy, hospital: Hospital, shared: SharedResources) -> SiteResources:
    """The policy comes first, before any image is read or any outside code is imported."""
    hospital.require_permission(study)
    name, site_file, machine = hospital.name, hospital.file, hospital.machine(study)
    if study.simulate:
        data, pooled = shared.simulation.sites[name], shared.simulation.pooled
    elif site_file is None:
        raise SiteFileError(f"{name} has no site file.", "it has no site file")
    else:
        data, pooled = _own_data(study, name, site_file), None
    # Without a label sheet, a simulation has no patients to protect.
    without_file = None, MIN_CELL if study.has_label_sheets else 1
    limits = (site_file.memory_mb, site_file.policy.min_cell) if site_file else without_file
    setup = shared.setup(data, machine)
    return SiteResources(study, study.loaded_method, name, data, pooled, machine, setup, shared, *limits)


def _own_data(study: ResolvedStudy, name: str, site_file: SiteFile) -> SiteData:
    if study.dataset and is_plugin(study.dataset):
        return load_outside(Plugin(name=study.dataset), "dataset", site_file.images, study.classes)
    say = throttled()
    return load_site_data(site_file, study.data_spec(name), lambda line: say(f"{name}: {line}"))


def require_permission(study: ResolvedStudy, policy: SitePolicy, site: str = "", *, simulated: bool) -> None:
    asked = [("datasets", "data set", study.dataset), ("models", "model", study.model.name)]
    if study.makes_a_model:
        asked.insert(1, ("methods", "method", study.method.name))
    if isinstance(study.local.loss, Plugin):
        asked.append(("losses", "loss", study.local.loss.name))
    if isinstance(study.local.augment, Plugin):
        asked.append(("augmentations", "augmentation", study.local.augment.name))
    problems = [
        f"its policy does not allow the {what} {name} (policy.{key})."
        for key, what, name in asked
        if (is_plugin(name) if getattr(policy, key) is None else name not in getattr(policy, key))
    ]
    if study.simulate and study.simulate.data.kind not in ("digits", "shapes") and not simulated:
        problems.append("a real site reads only the data in its own site file, so the study needs `sites:`.")
    if study.model.is_built_in and (extra := set(study.model.arguments) - _PLAIN_ARGUMENTS):
        # torchvision's `weights` argument, for one, would make the site download a file.
        problems.append(f"a site does not take model.arguments.{min(extra)} for a built-in model.")
    problems += _argument_problems(study, policy)
    if policy.privacy:
        problems += policy.privacy.problems(study.noise, study.sites_per_round if study.shares_noise else 1)
    # A site that does not train has only its counts to mask.
    if policy.secure and (study.trains(site) or policy.secure.hide_counts):
        problems += policy.secure.problems(study.most_in_a_sum, site, study.training_sites)
    if problems:
        raise ConfigError(problems)
    if policy.methods is None and (sent := study.loaded_method.plan().first_of(Kind.PER_IMAGE)):
        raise ConfigError(
            f"method {study.method.name} sends values of single images ({sent.what}), so policy.methods in "
            "the site file must list it."
        )


def _argument_problems(study: ResolvedStudy, policy: SitePolicy) -> Iterator[str]:
    """Only the hospital knows what its classes do with a path or an address."""
    local = study.local
    given = {
        "model.arguments": {} if study.model.is_built_in else study.model.arguments,
        "method": study.method.model_extra or {},
        "local.loss.arguments": {} if isinstance(local.loss, str) else local.loss.arguments,
        "local.augment.arguments": {} if isinstance(local.augment, str) else local.augment.arguments,
    }
    for key, arguments in given.items():
        for name, value in arguments.items():
            allowed = policy.arguments.get(name)
            takes_any = [each.lower() for each in allowed or ()] == ["any"]
            if not takes_any and not all(_is_allowed(part, allowed) for part in _parts(value)):
                yield f"its policy does not allow {key}.{name} to be {value!r:.80} (policy.arguments)."


def _is_allowed(value: Any, allowed: tuple[str, ...] | None) -> bool:
    if isinstance(value, int | float | None):
        return allowed is None or str(value).lower() in map(str.lower, allowed)
    if allowed is None:
        return bool(re.fullmatch(r"[\w +-]{0,64}", word := str(value))) and not (word and Path(word).exists())
    return value in allowed


def _parts(value: Any) -> list[Any]:
    inner = [*value, *value.values()] if isinstance(value, dict) else value
    return [part for each in inner for part in _parts(each)] if isinstance(inner, list | tuple) else [value]


@dataclass
class PrivacyBudget:
    """The study's part in the site's ledger. A study without noise has none."""

    study: ResolvedStudy
    hospital: Hospital
    folder: Path

    def spend(self, request: Train, bench: Workbench) -> None:
        if noise := self.study.noise:
            rounds_left = max(self.study.rounds - request.round, 0) + 1
            self._ledger(request).spend(round_charge(noise, bench), rounds_left)

    def spent(self, request: Request, tight: bool = False) -> dict[str, Any]:
        """As a reply states it."""
        own, fellow = self._ledger(request).spent(tight) if self.study.noise else (None, None)
        return {"epsilon": own, "fellow_epsilon": fellow}

    def affordable_rounds(self, request: Request, bench: Workbench) -> int | None:
        """From `bench`'s round on. None if the budget lasts."""
        if not (noise := self.study.noise):
            return None
        wanted = self.study.rounds - bench.round + 1
        affordable = self._ledger(request).affordable_rounds(round_charge(noise, bench), wanted)
        return None if affordable == wanted else affordable

    def _ledger(self, request: Request) -> Budget:
        assert self.study.noise
        hospital, policy = self.hospital, self.hospital.policy.privacy
        if policy and policy.ledger:
            path = policy.ledger
        elif hospital.file_path and not hospital.simulated:
            path = hospital.file_path.with_suffix(".privacy.json")
        else:
            path = self.folder.with_name(f"{hospital.name}.privacy.json")
        budget = Budget(path, self.study.name, request.run_id, self.study.noise, policy)
        if request.state_id:
            budget.require_record()
        return budget


def release_counts(folder: Path, site: str, scored: str, group: dict[str, list[str | None]]) -> None:
    """Note that counts leave in a sum over `group`, or openly if it is empty, and refuse any other way.

    The same images cannot be drawn anew. So one model's counts on one split leave a real site in one way
    only, whatever the job: openly, or in a sum with the same sites on the same data.
    """
    notes = folder.with_name(f"{site}.counted")
    path = notes / f"{scored}.json"
    with locked(notes):
        if not path.exists():
            write_json(path, {"format": COUNTED_FORMAT, "group": group})
        earlier = read_json(path, COUNTED_FORMAT)["group"]
    if earlier == group:
        return
    if earlier.keys() == group.keys():
        changed = ", ".join(name for name in sorted(group) if group[name] != earlier[name])
        how = f"in a sum with other data or another state at {changed}"
    else:
        how = f"in a sum over {', '.join(sorted(earlier))}" if earlier else "openly"
    raise RunError(
        f"it has given this model's counts before, {how}. The difference would show one site's hidden "
        "counts. Score the model as it was scored then, or at new sites by themselves."
    )
