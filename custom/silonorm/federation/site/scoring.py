"""A site's answer to `Evaluate`: counts from its validation or test images, and in the end its own model."""

import math
from pathlib import Path

import numpy as np

from silonorm.artifacts.model import DESCRIPTION_FILE, WEIGHTS_FILE, ModelDescription, write_model
from silonorm.core.seeds import derive_seed
from silonorm.core.tensors import Tensors, as_group
from silonorm.data.dataset import SiteData, Split
from silonorm.federation.protocol.subgroups import group_name
from silonorm.federation.site.own_scores import write_own_scores
from silonorm.federation.site.resources import SiteResources
from silonorm.methods.workbench import Workbench
from silonorm.nn.norm.adaptation import reestimate_statistics
from silonorm.nn.roles import BN_STATISTICS, copy_tensors
from silonorm.tasks.intervals import FEW_PATIENTS
from silonorm.tasks.operating_point import FEWEST_TO_CALIBRATE, OperatingPoint, TrainingSet
from silonorm.tasks.task import Task
from silonorm.training.loop import Diverged

IMAGES_FOR_STATISTICS = 1024
# Beside held test counts: those at the site's own point, which are for its own figures.
AT_HOME = "at_home"


def estimate_own_statistics(bench: Workbench, data: SiteData) -> None:
    """For a site that has not trained yet: BN statistics that stay there would still be the initial ones."""
    setup = bench.setup
    if setup.model.has_batch_statistics and bench.plan.stays(setup) & setup.roles.names(*BN_STATISTICS):
        # Only their pixels are used.
        bench.training_split = data.train if len(data.train) else data.test
        batches = bench.batches("train", max(bench.batch_size, 2), drawn=IMAGES_FOR_STATISTICS)
        reestimate_statistics(bench.network, (batch.inputs for batch in batches))


def validate(bench: Workbench, point: OperatingPoint) -> Tensors:
    split = bench.validation_split
    predictions = _predictions(bench, split, final=False)
    return as_group(_count(bench, bench.setup.task.at(point), predictions, split, 0), "own")


def test(
    bench: Workbench, resources: SiteResources, folder: Path, shared: OperatingPoint, hold: bool
) -> tuple[Tensors, OperatingPoint]:
    """The counts, and the point that the site uses.

    Also stores the site's scores, and its model unless a simulation's server has the same one.
    """
    study, data, pooled = resources.study, resources.data, resources.pooled
    personal, keeps_scores = bench.plan.is_personal(bench.setup), bool(data.test.catalogue or not pooled)
    validates = study.trains(bench.name) and study.evaluation.every and len(data.train)
    may_differ = validates and (personal or shared.thresholds) and not bench.setup.task.is_dense
    predictions = {"test": _predictions(bench, data.test)}
    if keeps_scores or may_differ:
        predictions["validation"] = _predictions(bench, data.validation)
    point = _own_point(bench, data, predictions["validation"], shared) if may_differ else shared
    task = bench.setup.task.at(point)

    # In a hidden sum, verdicts at one site's own threshold would stand out against the histograms.
    summed = task.at(shared) if hold and point.thresholds else task
    groups = {"own": (summed, predictions["test"], data.test)}
    for position, (name, value) in enumerate(resources.test_subgroups):
        members = np.flatnonzero(resources.subgroups[name][data.test.rows] == value)
        groups[group_name(position)] = summed, predictions["test"][members], data.test.subset(members)
    if hold:
        groups[AT_HOME] = task, predictions["test"], data.test
    if pooled and personal and study.simulate and study.simulate.cross_site:
        groups["cross_site"] = task, _predictions(bench, pooled.test), pooled.test
    counts: Tensors = {}
    for group, scored in groups.items():
        counts |= as_group(_count(bench, *scored, study.evaluation.replicates), group)

    if keeps_scores:
        write_own_scores(folder, task, data, predictions, resources.subgroups)
    if study.rounds and (personal or point != shared or not pooled):
        description = ModelDescription(
            method=study.method.name,
            round=bench.round,
            site=bench.name,
            model=bench.setup.model,
            classes=data.classes,
            image_shape=data.image_shape,
            images=data.preprocessing or study.images,
            task=study.task,
            evaluation=study.evaluation,
            calibration=point.calibration,
            **task.stored_thresholds(),
        )
        write_model(folder, copy_tensors(bench.network), description)
    elif study.rounds:
        # The site may have had a threshold of its own before the study was extended.
        for name in (WEIGHTS_FILE, DESCRIPTION_FILE):
            (folder / name).unlink(missing_ok=True)
    return counts, point


def _own_point(
    bench: Workbench, data: SiteData, predictions: np.ndarray, shared: OperatingPoint
) -> OperatingPoint:
    """From the site's validation images, of which nothing leaves for this."""
    task, classes = bench.setup.task, data.classes

    def count(point: OperatingPoint) -> Tensors:
        return _count(bench, task.at(point), predictions, data.validation, 0)

    # A network of its own needs a calibration of its own.
    if bench.plan.is_personal(bench.setup):
        raw = count(OperatingPoint())
        patients = [each.patients for each in task.findings(raw, classes)]
        if all(ill >= FEWEST_TO_CALIBRATE and well >= FEW_PATIENTS for ill, well in patients):
            trained_on = TrainingSet(1, task.class_counts(data.train, len(classes)), len(data.train))
            return task.fix_point(raw, classes, bench.setup.local.balance, [trained_on], count)
    return task.at(shared).own_point(count(shared), classes)


def _predictions(bench: Workbench, split: Split, final: bool = True) -> np.ndarray:
    predictions = bench.predictions(split, final)
    if not math.isfinite(predictions.sum()):
        raise Diverged("the model's output")
    return predictions


def _count(bench: Workbench, task: Task, predictions: np.ndarray, split: Split, replicates: int) -> Tensors:
    # The resamples depend on whose patients they are, never on the model or the seed, so that runs pair.
    return task.counts(predictions, split, replicates, derive_seed("resamples", bench.name))
