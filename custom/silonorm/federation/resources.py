"""What a site needs before it can work: its data, its device and a network."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from silonorm.data.dataset import SiteData
from silonorm.data.simulation.sites import SimulatedSites, simulate_sites
from silonorm.data.site_file import SiteFile
from silonorm.errors import SiteFileError
from silonorm.federation.devices import choose_device
from silonorm.federation.networks import NetworkPool
from silonorm.federation.permission import require_permission
from silonorm.policy import SitePolicy
from silonorm.study import Study

PROGRESS_SECONDS = 5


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
            self._pools[key] = NetworkPool(self._study, *key)
        return self._pools[key]


@dataclass(frozen=True)
class SiteResources:
    data: SiteData
    # All sites' samples, which only a simulation has.
    pooled: SiteData | None
    device: torch.device
    networks: NetworkPool


def gather_resources(
    study: Study, name: str, site_file: SiteFile | None, simulated: bool, shared: SharedResources
) -> SiteResources:
    if site_file or not simulated:
        require_permission(study, site_file.policy if site_file else SitePolicy(), simulated=simulated)
    wanted = site_file.device if site_file and site_file.device else study.device
    device = choose_device(wanted, study.site_names.index(name) if simulated else 0)
    if study.simulate:
        data, pooled = shared.simulation.sites[name], shared.simulation.pooled
    elif site_file is None:
        raise SiteFileError(f"{name} has no site file.", "it has no site file")
    else:
        from silonorm.data.site_data import load_site_data

        data, pooled = load_site_data(site_file, study.images, study.classes, _progress_printer(name)), None
    return SiteResources(data, pooled, device, shared.networks(data))


def _progress_printer(site: str) -> Callable[[int, int], None]:
    last_shown = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal last_shown
        if time.monotonic() - last_shown > PROGRESS_SECONDS:
            last_shown = time.monotonic()
            print(f"{site}: prepared {done:,} of {total:,} images", file=sys.stderr, flush=True)

    return show
