"""A site's answer to `Evaluate`: counts from its validation or test images, and in the end its own model."""

import math
from pathlib import Path

from silonorm.artifacts.model import ModelDescription, write_model
from silonorm.core.seeds import derive_seed
from silonorm.core.tensors import Tensors, as_group
from silonorm.data.dataset import Split
from silonorm.federation.site.resources import SiteResources
from silonorm.methods.workbench import Workbench
from silonorm.nn.norm.adaptation import reestimate_statistics
from silonorm.nn.roles import BN_STATISTICS, copy_tensors
from silonorm.training.loop import Diverged

IMAGES_FOR_STATISTICS = 1024


def estimate_own_statistics(bench: Workbench) -> None:
    """For a site that has not trained yet: BN statistics that stay there would still be the initial ones."""
    setup = bench.setup
    if setup.model.has_batch_statistics and bench.plan.stays(setup) & setup.roles.names(*BN_STATISTICS):
        batches = bench.batches("train", max(bench.batch_size, 2), drawn=IMAGES_FOR_STATISTICS)
        reestimate_statistics(bench.network, (batch.inputs for batch in batches))


def validate(bench: Workbench) -> Tensors:
    return _score(bench, bench.validation_split, "own", 0)


def test(bench: Workbench, resources: SiteResources, folder: Path) -> Tensors:
    """Also stores the model, unless a simulation's server has the same one."""
    study, data, pooled = resources.study, resources.data, resources.pooled
    counts = _score(bench, data.test, "own", study.evaluation.replicates)
    personal = bench.plan.is_personal(bench.setup)
    if pooled and personal and study.simulate and study.simulate.cross_site:
        counts |= _score(bench, pooled.test, "cross_site", study.evaluation.replicates)
    if personal or not pooled:
        description = ModelDescription(
            method=study.method.name,
            round=bench.round,
            site=bench.name,
            model=study.model,
            classes=data.classes,
            image_shape=data.image_shape,
            images=data.preprocessing or study.images,
        )
        write_model(folder, copy_tensors(bench.network), description)
    return counts


def _score(bench: Workbench, split: Split, group: str, replicates: int) -> Tensors:
    predictions = bench.predictions(split)
    if not math.isfinite(predictions.sum()):
        raise Diverged("the model's output")
    # The resamples depend on whose patients they are, never on the model or the seed, so that runs pair.
    seed = derive_seed("resamples", bench.name)
    return as_group(bench.setup.task.counts(predictions, split, replicates, seed), group)
