"""What a site needs before it can work: its data, its device and a network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch

from silonorm.core.errors import ConfigError, SiteFileError
from silonorm.core.progress import throttled
from silonorm.core.seeds import derive_seed
from silonorm.data.dataset import SiteData
from silonorm.data.simulation.sites import SimulatedSites, simulate_sites
from silonorm.data.site_file import SiteFile
from silonorm.federation.site.permission import require_permission
from silonorm.federation.site.protection import network_problems, protection_problems
from silonorm.federation.site.workbench import SiteWorkbench
from silonorm.privacy.policy import SitePolicy
from silonorm.study import Study
from silonorm.study.networks import NetworkPool, new_network
from silonorm.training.devices import choose_device, keep_freed_memory, seed_device


class SharedResources:
    """What the sites of one process have in common."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._pools: dict[tuple[int, tuple[int, ...]], NetworkPool] = {}

    @cached_property
    def simulation(self) -> SimulatedSites:
        study = self._study
        assert study.simulate
        return simulate_sites(study.simulate, study.images, study.classes, study.seed)

    def networks(self, data: SiteData) -> NetworkPool:
        key = (len(data.classes), data.image_shape)
        if key not in self._pools:
            study = self._study
            # A site does not take the server's word that its protection holds.
            if study.privacy and (
                problems := protection_problems(study) or network_problems(study, *new_network(study, *key))
            ):
                raise ConfigError(problems)
            self._pools[key] = NetworkPool(study, *key)
        return self._pools[key]


@dataclass(frozen=True)
class SiteResources:
    study: Study
    name: str
    data: SiteData
    # All sites' samples, which only a simulation has.
    pooled: SiteData | None
    device: torch.device
    networks: NetworkPool
    memory_mb: float | None = None

    @contextmanager
    def workbench(
        self, round_number: int, kind: type[SiteWorkbench] = SiteWorkbench
    ) -> Iterator[SiteWorkbench]:
        study = self.study
        training = self.pooled if study.method.pools_data and self.pooled else self.data
        with self.networks.borrow(self.device) as network:
            # For what draws on the global stream, such as dropout.
            seed_device(self.device, derive_seed(study.seed, "network", self.name, round_number))
            yield kind(
                study,
                self.networks.setup,
                self.name,
                round_number,
                self.device,
                network,
                training.train,
                self.data.validation,
                self.memory_mb,
            )


def gather_resources(
    study: Study, name: str, site_file: SiteFile | None, simulated: bool, shared: SharedResources
) -> SiteResources:
    if site_file or not simulated:
        require_permission(study, site_file.policy if site_file else SitePolicy(), simulated=simulated)
    wanted = site_file.device if site_file and site_file.device else study.device
    device = choose_device(wanted, study.site_names.index(name) if simulated else 0)
    if device.type == "cpu":
        keep_freed_memory()
    if study.simulate:
        data, pooled = shared.simulation.sites[name], shared.simulation.pooled
    elif site_file is None:
        raise SiteFileError(f"{name} has no site file.", "it has no site file")
    else:
        from silonorm.data.site_data import load_site_data

        data, pooled = load_site_data(site_file, study.images, study.classes, _progress_printer(name)), None
    memory_mb = site_file.memory_mb if site_file else None
    return SiteResources(study, name, data, pooled, device, shared.networks(data), memory_mb)


def _progress_printer(site: str) -> Callable[[int, int], None]:
    say = throttled()
    return lambda done, total: say(f"{site}: prepared {done:,} of {total:,} images")
