"""A site's answer to `Evaluate`: counts from its validation or test images, and in the end its own model."""

import math
from pathlib import Path

from silonorm.artifacts.model import export_model
from silonorm.core.seeds import derive_seed
from silonorm.core.tensors import Tensors
from silonorm.data.dataset import Split
from silonorm.federation.site.drift import measure_drift
from silonorm.federation.site.resources import SiteResources
from silonorm.federation.site.workbench import SiteWorkbench
from silonorm.methods.state import Broadcast, SiteState
from silonorm.tasks.tally import tally
from silonorm.training.loop import Diverged

# Beyond this many simulated sites, BN drift would cost more than it shows.
MAX_SITES_WITH_DRIFT = 20


def validate(bench: SiteWorkbench, state: SiteState, broadcast: Broadcast) -> Tensors:
    bench.load(bench.study.method.site_model(bench.setup, state, broadcast))
    return _score(bench, bench.validation_split, "own", 0)


def conclude(
    bench: SiteWorkbench, state: SiteState, broadcast: Broadcast, resources: SiteResources, folder: Path
) -> tuple[Tensors, dict[str, tuple[float, float]]]:
    """Test the site's model and store it. Returns the counts and, in a simulation, the BN drift."""
    study, data, pooled = bench.study, resources.data, resources.pooled
    model = study.method.site_model(bench.setup, state, broadcast)
    bench.load(model)
    counts = _score(bench, data.test, "own", study.evaluation.replicates)
    personal = study.method.is_personal(bench.setup)
    if pooled and personal and study.simulate and study.simulate.cross_site:
        counts |= _score(bench, pooled.test, "cross_site", study.evaluation.replicates)
    if personal or not pooled:
        export_model(
            folder,
            model,
            study,
            bench.setup,
            classes=data.classes,
            images=data.preprocessing or study.images,
            round_number=bench.round,
            site=bench.name,
        )
    if not pooled or len(study.site_names) > MAX_SITES_WITH_DRIFT:
        return counts, {}
    corrections = study.method.corrections(bench, state, broadcast)
    return counts, measure_drift(bench, data.train, pooled.train, corrections)


def _score(bench: SiteWorkbench, split: Split, group: str, replicates: int) -> Tensors:
    probabilities = bench.probabilities(split)
    if not math.isfinite(probabilities.sum()):
        raise Diverged("the model's output")
    # The resamples depend on whose patients they are, never on the model, so that methods pair.
    seed = derive_seed(bench.study.seed, "resamples", bench.name if group == "own" else "")
    counts = tally(probabilities, split.labels, split.patients, replicates=replicates, seed=seed)
    return {f"{group}/{name}": tensor for name, tensor in counts.items()}
