"""What a site needs before it can work: leave from its policy, its data, its device and a network."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import nn

from silonorm.core.errors import ConfigError, SiteFileError
from silonorm.core.plugins import Plugin, is_plugin
from silonorm.core.process import throttled
from silonorm.data.case import subgroups_of
from silonorm.data.dataset import SiteData, digest_of
from silonorm.data.simulate.sites import SimulatedSites, simulate_sites
from silonorm.data.site_data import load_outside
from silonorm.data.site_file import SiteFile
from silonorm.federation.messages import Subgroup
from silonorm.federation.site.policy import require_permission
from silonorm.federation.site.train import DPSGDWorkbench, NoiseShare
from silonorm.methods.base import Method
from silonorm.methods.setup import Setup
from silonorm.methods.workbench import Workbench
from silonorm.privacy.policy import MIN_CELL, SitePolicy
from silonorm.study import Study
from silonorm.study.networks import new_network
from silonorm.study.preflight import coverage_problems, dp_sgd_problems
from silonorm.training.device import Machine, choose_device


class SharedResources:
    """What the sites of one process have in common. Each loads its own tensors into any idle network."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._setups: dict[tuple[int, tuple[int, ...]], Setup] = {}
        self.idle_networks: defaultdict[tuple[int, torch.device], list[nn.Module]] = defaultdict(list)

    @cached_property
    def simulation(self) -> SimulatedSites:
        study = self._study
        assert study.simulate
        return simulate_sites(
            study.simulate, study.images, study.classes, study.seed, study.evaluation, study.task
        )

    def setup(self, data: SiteData, machine: Machine) -> Setup:
        key = (len(data.classes), data.image_shape)
        if key not in self._setups:
            network, setup = new_network(self._study, *key)
            # A site does not take the server's word that its protection holds.
            if problems := coverage_problems(self._study) + dp_sgd_problems(self._study, network, setup):
                raise ConfigError(problems)
            self._setups[key] = setup
            self.idle_networks[id(setup), machine.device].append(machine.place(network))
        return self._setups[key]


@dataclass(frozen=True)
class SiteResources:
    study: Study
    method: Method
    name: str
    data: SiteData
    # All sites' samples, which only a simulation has.
    pooled: SiteData | None
    machine: Machine
    setup: Setup
    shared: SharedResources
    memory_mb: float | None = None
    min_cell: int = MIN_CELL

    @cached_property
    def subgroups(self) -> dict[str, np.ndarray]:
        """For each characteristic that the site gives, the subgroup of each of its rows."""
        if not (catalogue := self.data.test.catalogue):
            return {}
        level = self.study.evaluation.level
        return {
            name: subgroups_of(catalogue, name, level, self.min_cell) for name in catalogue.characteristics
        }

    @property
    def test_subgroups(self) -> list[Subgroup]:
        rows = self.data.test.rows
        return [
            (name, value)
            for name, values in self.subgroups.items()
            for value in np.unique(values[rows]).tolist()
        ]

    @cached_property
    def split_digests(self) -> dict[str, str]:
        return {name: digest_of(samples) for name, samples in self._sample_digests.items()}

    @cached_property
    def ordered_digest(self) -> str:
        """Batches are drawn by position, so samples in another order are other inputs."""
        return hashlib.sha256(b" ".join(map(b"".join, self._sample_digests.values()))).hexdigest()

    @cached_property
    def _sample_digests(self) -> dict[str, list[bytes]]:
        return {name: getattr(self.data, name).sample_digests() for name in ("train", "validation", "test")}

    @contextmanager
    def workbench(
        self,
        round_number: int,
        protected: bool = True,
        share: NoiseShare | None = None,
        secret: str | None = None,
    ) -> Iterator[Workbench]:
        study, setup, machine = self.study, self.setup, self.machine
        held = len(study.trainers.get(self.name, ()))
        # A site that has the data of all sees as many samples in a step as they would together.
        training, factor = (
            (self.pooled, study.sites_per_round) if held > 1 and self.pooled else (self.data, 1)
        )
        noise = study.noise if protected else None
        kind = partial(DPSGDWorkbench, privacy=noise, share=share) if noise and noise.is_dp_sgd else Workbench
        idle = self.shared.idle_networks[id(setup), machine.device]
        network = idle.pop() if idle else machine.place(setup.new_network())
        data = training.train, self.data.validation, factor * study.local.batch_size
        bench = kind(
            setup, self.method.plan(), self.name, round_number, machine, network, *data, self.memory_mb
        )
        bench.draw_by(secret)
        try:
            yield bench
        finally:
            idle.append(network)


def apply_policy(study: Study, name: str, site_file: SiteFile | None, simulated: bool) -> None:
    if site_file or not simulated:
        require_permission(study, site_file.policy if site_file else SitePolicy(), name, simulated=simulated)


def wanted_device(study: Study, site_file: SiteFile | None) -> str:
    return site_file.device if site_file and site_file.device else study.device


def site_machine(study: Study, site_file: SiteFile | None, place: int) -> Machine:
    return study.machine(choose_device(wanted_device(study, site_file), place))


def gather_resources(
    study: Study,
    name: str,
    site_file: SiteFile | None,
    simulated: bool,
    shared: SharedResources,
    place: int = 0,
) -> SiteResources:
    apply_policy(study, name, site_file, simulated)
    machine = site_machine(study, site_file, place)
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


def _own_data(study: Study, name: str, site_file: SiteFile) -> SiteData:
    if study.dataset and is_plugin(study.dataset):
        return load_outside(Plugin(name=study.dataset), "dataset", site_file.images, study.classes)
    from silonorm.data.site_data import load_site_data

    say = throttled()
    return load_site_data(
        site_file,
        study.images,
        study.classes,
        lambda line: say(f"{name}: {line}"),
        study.evaluation.at_site(name in study.test_sites),
        study.task,
    )
