"""BN drift: how far a site's batch statistics lie from those of all sites' data.

    distance = √( mean over channels of ((μ − μ_all)² + (σ − σ_all)²) / σ_all² )

It needs the pooled data, so only simulated studies measure it.
"""

import torch

from silonorm.core.seeds import random_stream
from silonorm.data.dataset import Split
from silonorm.federation.site.workbench import SiteWorkbench
from silonorm.nn.norm.correction import CorrectedForward, Correction, Statistics
from silonorm.nn.norm.overrides import forwards_replaced, override_problems
from silonorm.nn.roles import batch_norm_layers
from silonorm.training.schedule import cut_into_batches

BATCHES = 4


def measure_drift(
    bench: SiteWorkbench, own: Split, pooled: Split, corrections: dict[str, Correction]
) -> dict[str, tuple[float, float]]:
    """The distance at each layer before and after correction. This changes the running statistics."""
    if not bench.setup.roles.batch_norms or override_problems(bench.network, "") or len(own) < 2:
        return {}
    everyone = _statistics(bench, pooled, {})
    before = _statistics(bench, own, {})
    after = _statistics(bench, own, corrections) if corrections else before
    drift = {
        name: (_distance(before[name], all_), _distance(after[name], all_)) for name, all_ in everyone.items()
    }
    return {name: pair for name, pair in drift.items() if torch.tensor(pair).isfinite().all()}


@torch.no_grad()
def _statistics(
    bench: SiteWorkbench, split: Split, corrections: dict[str, Correction]
) -> dict[str, Statistics]:
    layers = batch_norm_layers(bench.network)
    chosen = {name: corrections.get(name, Correction()) for name in layers}
    forwards = {name: CorrectedForward(layers[name], chosen[name], decay=1.0) for name in layers}
    batch_size = max(bench.study.local.batch_size, 2)
    sample = random_stream("drift").permutation(len(split))[: BATCHES * batch_size]
    bench.network.train()
    with forwards_replaced({layers[name]: forward for name, forward in forwards.items()}):
        for positions in cut_into_batches(sample, batch_size):
            bench.network(bench.batch(split, positions).inputs)
    return {name: chosen[name].corrected(seen) for name in layers if (seen := forwards[name].finish())}


def _distance(site: Statistics, everyone: Statistics) -> float:
    gap = (site.mean - everyone.mean).square() + (site.var.sqrt() - everyone.var.sqrt()).square()
    return float((gap / (everyone.var + 1e-5)).mean().sqrt())
