"""A site's answer to `Evaluate`: counts from its validation or test images, and in the end its own model."""

import math
from pathlib import Path

import numpy as np

from silonorm.artifacts.model import ModelDescription, write_model
from silonorm.core.seeds import derive_seed
from silonorm.core.tensors import Tensors, as_group
from silonorm.data.dataset import SiteData, Split
from silonorm.federation.protocol.subgroups import group_name
from silonorm.federation.site.own_scores import write_own_scores
from silonorm.federation.site.resources import SiteResources
from silonorm.methods.workbench import Workbench
from silonorm.nn.norm.adaptation import reestimate_statistics
from silonorm.nn.roles import BN_STATISTICS, copy_tensors
from silonorm.tasks.threshold import Threshold
from silonorm.training.loop import Diverged

IMAGES_FOR_STATISTICS = 1024


def estimate_own_statistics(bench: Workbench, data: SiteData) -> None:
    """For a site that has not trained yet: BN statistics that stay there would still be the initial ones."""
    setup = bench.setup
    if setup.model.has_batch_statistics and bench.plan.stays(setup) & setup.roles.names(*BN_STATISTICS):
        # Only their pixels are used.
        bench.training_split = data.train if len(data.train) else data.test
        batches = bench.batches("train", max(bench.batch_size, 2), drawn=IMAGES_FOR_STATISTICS)
        reestimate_statistics(bench.network, (batch.inputs for batch in batches))


def validate(bench: Workbench) -> Tensors:
    split = bench.validation_split
    return _count(bench, _predictions(bench, split, final=False), split, "own", 0)


def test(bench: Workbench, resources: SiteResources, folder: Path, threshold: Threshold | None) -> Tensors:
    """Also stores the site's scores, and its model unless a simulation's server has the same one."""
    study, data, pooled = resources.study, resources.data, resources.pooled
    replicates, scores = study.evaluation.replicates, {"test": _predictions(bench, data.test)}
    counts = _count(bench, scores["test"], data.test, "own", replicates)
    for position, (name, value) in enumerate(resources.test_subgroups):
        members = np.flatnonzero(resources.subgroups[name][data.test.rows] == value)
        counts |= _count(
            bench, scores["test"][members], data.test.subset(members), group_name(position), replicates
        )
    personal = bench.plan.is_personal(bench.setup)
    if pooled and personal and study.simulate and study.simulate.cross_site:
        counts |= _count(bench, _predictions(bench, pooled.test), pooled.test, "cross_site", replicates)
    if data.test.catalogue or not pooled:
        scores["validation"] = _predictions(bench, data.validation)
        write_own_scores(folder, bench.setup.task, data, scores, resources.subgroups)
    if study.rounds and (personal or not pooled):
        description = ModelDescription(
            method=study.method.name,
            round=bench.round,
            site=bench.name,
            model=study.model,
            classes=data.classes,
            image_shape=data.image_shape,
            images=data.preprocessing or study.images,
            task=study.task,
            evaluation=study.evaluation,
            threshold=threshold,
        )
        write_model(folder, copy_tensors(bench.network), description)
    return counts


def _predictions(bench: Workbench, split: Split, final: bool = True) -> np.ndarray:
    predictions = bench.predictions(split, final)
    if not math.isfinite(predictions.sum()):
        raise Diverged("the model's output")
    return predictions


def _count(bench: Workbench, predictions: np.ndarray, split: Split, group: str, replicates: int) -> Tensors:
    # The resamples depend on whose patients they are, never on the model or the seed, so that runs pair.
    seed = derive_seed("resamples", bench.name)
    return as_group(bench.setup.task.counts(predictions, split, replicates, seed), group)
