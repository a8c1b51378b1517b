"""BN drift: how far a site's batch statistics lie from those of all sites' data.

    distance = √( mean over channels of ((μ − μ_all)² + (σ − σ_all)²) / σ_all² )

It needs the pooled data, so only simulated studies measure it.
"""

from typing import Any

import torch

from silonorm.core.seeds import random_stream
from silonorm.data.dataset import Split
from silonorm.federation.site.resources import SiteResources
from silonorm.methods.bn_scaffold import BNScaffold
from silonorm.methods.parts.needs import replaceable_statistics
from silonorm.methods.parts.statistic_variates import Corrected
from silonorm.methods.workbench import Workbench
from silonorm.nn.norm.correction import Correction, Statistics
from silonorm.training.schedule import cut_into_batches

BATCHES = 4
# Beyond this many, drift would cost more than it shows.
MAX_SITES = 20


def measure_drift(
    bench: Workbench, resources: SiteResources, state: Any, down: Any
) -> dict[str, tuple[float, float]]:
    """The distance at each layer before and after correction. This changes the running statistics."""
    own, method, setup = resources.data.train, resources.method, bench.setup
    if not resources.pooled or len(setup.sites) > MAX_SITES or replaceable_statistics(setup, bench.network):
        return {}
    corrections = method.corrections(bench.network, state, down) if isinstance(method, BNScaffold) else {}
    everyone = _statistics(bench, resources.pooled.train, {})
    before = _statistics(bench, own, {})
    after = _statistics(bench, own, corrections) if corrections else before
    drift = {
        name: (_distance(before[name], all_), _distance(after[name], all_))
        for name, all_ in everyone.items()
        if name in before and name in after
    }
    return {name: pair for name, pair in drift.items() if torch.tensor(pair).isfinite().all()}


@torch.no_grad()
def _statistics(bench: Workbench, split: Split, corrections: dict[str, Correction]) -> dict[str, Statistics]:
    batch_size = max(bench.setup.local.batch_size, 2)
    sample = random_stream("drift").permutation(len(split))[: BATCHES * batch_size]
    normaliser = Corrected(corrections, decay=1.0)
    with normaliser.over(bench.network.train()):
        for positions in cut_into_batches(sample, batch_size):
            bench.network(bench.batch(split, positions).inputs)
    return {
        name: corrections.get(name, Correction()).corrected(seen) for name, seen in normaliser.seen.items()
    }


def _distance(site: Statistics, everyone: Statistics) -> float:
    gap = (site.mean - everyone.mean).square() + (site.var.sqrt() - everyone.var.sqrt()).square()
    return float((gap / (everyone.var + 1e-5)).mean().sqrt())
