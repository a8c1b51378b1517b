"""What a site needs before it can work: leave from its policy, its data, its device and a network."""

import hashlib
import resource
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import psutil
import torch
from torch import nn

from silonorm.core.errors import ConfigError, SiteFileError
from silonorm.core.plugins import Plugin, is_plugin
from silonorm.core.process import throttled
from silonorm.data.case import subgroups_of
from silonorm.data.dataset import SiteData, digest_of
from silonorm.data.simulate.sites import SimulatedSites, simulate_sites
from silonorm.data.site_data import load_outside, load_site_data
from silonorm.data.site_file import SiteFile
from silonorm.federation.messages import StepTimings, Subgroup
from silonorm.federation.site.policy import Hospital
from silonorm.federation.site.train import DPSGDWorkbench, NoiseShare
from silonorm.methods.base import Method
from silonorm.methods.setup import Setup
from silonorm.methods.workbench import Steps, Workbench
from silonorm.nn.inputs import InputSpec
from silonorm.privacy.policy import MIN_CELL
from silonorm.study import ResolvedStudy
from silonorm.study.networks import new_network
from silonorm.study.preflight import coverage_problems, dp_sgd_problems
from silonorm.training.device import Machine

# A rehearsal times steps for about this long.
TIMED_SECONDS = 2.0
MOST_TIMED_STEPS = 20


class SharedResources:
    """What the sites of one process have in common. Each loads its own tensors into any idle network."""

    def __init__(self, study: ResolvedStudy) -> None:
        self._study = study
        self._setups: dict[tuple[int, InputSpec], Setup] = {}
        self.idle_networks: defaultdict[tuple[int, torch.device], list[nn.Module]] = defaultdict(list)

    @cached_property
    def simulation(self) -> SimulatedSites:
        study = self._study
        assert study.simulate
        return simulate_sites(
            study.simulate, study.images, study.classes, study.seed, study.evaluation, study.task
        )

    def setup(self, data: SiteData, machine: Machine) -> Setup:
        key = (len(data.classes), data.input_spec)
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
    study: ResolvedStudy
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


def gather_resources(study: ResolvedStudy, hospital: Hospital, shared: SharedResources) -> SiteResources:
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
    return load_site_data(
        site_file,
        study.images,
        study.classes,
        lambda line: say(f"{name}: {line}"),
        study.evaluation.at_site(name in study.test_sites),
        study.task,
    )


def time_steps(resources: SiteResources) -> StepTimings:
    """For a rehearsal: a few steps on the site's images, of which only the cost leaves."""
    device, data, steps_a_round, step = resources.machine.device, resources.data, 0, 0.0
    if resources.study.trains(resources.name) and len(data.train):
        with resources.workbench(1) as bench:
            steps_a_round = len(bench.planned_batches())
        # The first use of a setup also loads kernels, asks for memory and draws the reference images.
        single = _with_steps(resources.setup, 1)
        count = round(TIMED_SECONDS / min(_train(resources, single) for _ in range(2)))
        several = _with_steps(single, max(1, min(count, steps_a_round, MOST_TIMED_STEPS)))
        step = min(_train(resources, several) for _ in range(2)) / (several.local.steps or 1)
    split = max(data.train, data.validation, data.test, key=len)
    # Volumes are scored whole, one at a time.
    sample = split.subset(
        np.arange(min(len(split), 1 if split.patches else resources.study.local.batch_size))
    )
    with resources.workbench(1, protected=False) as bench:
        scoring = min(_timed(lambda: bench.predictions(sample), device) for _ in range(2))
    if device.type == "cuda":
        used, memory = torch.cuda.max_memory_reserved(device), torch.cuda.mem_get_info(device)[1]
    else:
        used, memory = (
            1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            psutil.virtual_memory().total,
        )
    return StepTimings(
        step_seconds=step,
        steps_a_round=steps_a_round,
        seconds_to_score_an_image=scoring / len(sample),
        memory_used=used,
        memory=memory,
    )


def _train(resources: SiteResources, setup: Setup) -> float:
    with resources.workbench(1) as bench:
        bench.setup = setup
        return _timed(lambda: bench.train(Steps()), resources.machine.device)


def _with_steps(setup: Setup, steps: int) -> Setup:
    return replace(setup, local=setup.local.model_copy(update={"steps": steps, "epochs": None}))


def _timed(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
