"""Find all that is wrong with a study before any training."""

from collections.abc import Mapping, Sequence
from functools import partial

from silonorm.core.errors import ConfigError, DataError
from silonorm.core.plugins import Plugin
from silonorm.data.cases import CaseSettings
from silonorm.data.masks import MAX_CLASSES
from silonorm.data.simulation.sites import simulate_sites
from silonorm.data.simulation.sources import load_data_set
from silonorm.methods.lockstep import Lockstep
from silonorm.methods.plan import Kind
from silonorm.nn.models.checks import problems_without_images
from silonorm.study import Study
from silonorm.study.coverage import coverage_problems, dp_sgd_problems
from silonorm.study.networks import initial_network
from silonorm.tasks.settings import SELECTABLE
from silonorm.training.settings import ServerSettings

# BN needs two samples to have a variance.
MIN_TRAINING_SAMPLES = 2


def check_study(study: Study) -> None:
    if problems := _task_problems(study):
        raise ConfigError(problems)
    problems, data = settings_problems(study), None
    try:
        if study.simulate:
            data = load_data_set(
                study.simulate.data,
                study.images,
                study.classes,
                study.evaluation,
                study.task,
                study.simulate.partition.column,
            )
            problems += _partition_problems(study)
        if classes := data.classes if data else study.classes:
            study.evaluation.positive_index(classes)
    except (ConfigError, DataError) as error:
        problems += getattr(error, "problems", [str(error)])
    if data:
        problems += _model_problems(study, len(data.classes), data.image_shape)
    else:
        images, count = study.images, len(study.classes) if study.classes else None
        check = partial(_model_problems, study)
        problems += problems_without_images(study.model, count, images.channels, images.shape, check)
    if problems:
        raise ConfigError(problems)


def _model_problems(study: Study, classes: int, image_shape: tuple[int, ...]) -> list[str]:
    try:
        start = initial_network(study, classes, image_shape)
    except ConfigError as error:
        return error.problems
    return dp_sgd_problems(study, start.network, start.setup)


def _task_problems(study: Study) -> list[str]:
    task, evaluation, problems = study.task, study.evaluation, []
    if evaluation.select_by not in SELECTABLE[task]:
        choices = ", ".join(SELECTABLE[task])
        problems.append(f"evaluation.select_by is {evaluation.select_by}, and task {task} has {choices}.")
    has_shapes = bool(study.simulate and study.simulate.data.kind == "shapes")
    if has_shapes and (
        task != "segmentation" or len(study.classes or "ab") != 2 or study.images.kind == "volume"
    ):
        problems.append("simulate.data.kind: shapes is for task segmentation, in 2-D and with two classes.")
    if task == "classification":
        return problems
    if not (study.has_label_sheets or has_shapes):
        problems.append(
            f"task {task} needs data with a label sheet: real `sites:`, or simulate.data.kind: sheet."
        )
    if evaluation.level != "image" or evaluation.positive_class:
        problems.append(
            f"evaluation.level and evaluation.positive_class are for task classification, not {task}."
        )
    if task == "segmentation" and study.local.balance == "prior":
        problems.append("local.balance: prior is for the labels of whole images, not task segmentation.")
    if task == "segmentation" and len(study.classes or ()) > MAX_CLASSES:
        problems.append(f"task segmentation takes up to {MAX_CLASSES} classes.")
    return problems


def settings_problems(study: Study) -> list[str]:
    """Settings that are each valid but do not go together."""
    plan, name, problems = (
        study.loaded_method.plan(),
        study.method.name,
        coverage_problems(study) + _task_problems(study),
    )
    if not study.training_sites:
        problems.append("Every site is under test_sites, so none trains. To score a model, give --evaluate.")
    for key in ("level", "subgroups"):
        if not study.has_label_sheets and getattr(study.evaluation, key) != getattr(CaseSettings(), key):
            problems.append(f"evaluation.{key} needs data with a label sheet. Leave it out.")
    if plan.first_of(Kind.IMAGES) and not study.simulate:
        problems.append(f"method {name} pools the sites' images, so it needs `simulate:` and not `sites:`.")
    if study.server != ServerSettings() and not (plan.sharing.leaves or plan.one_optimizer):
        problems.append(
            f"`server:` would have no effect, because method {name} sends no weights. Leave it out."
        )
    if plan.one_step and study.local.steps != 1:
        steps = study.rounds * study.local.steps if study.local.steps else "the number of steps"
        problems.append(
            f"method {name} takes one step a round. Set local.steps to 1 and rounds to {steps}, and scale "
            "local.warmup_rounds and evaluation.every alike."
        )
    if study.compression and not isinstance(study.method, Lockstep):
        problems.append(f"`compression:` is for method lockstep, not {name}. Leave it out.")
    if study.compression and study.sites_per_round < len(study.training_sites):
        problems.append(
            "`compression:` needs federation.participation: 1, because a site that sat out a round must be "
            "sent the whole model and optimiser."
        )
    for key, choice in (("local.loss", study.local.loss), ("local.augment", study.local.augment)):
        if isinstance(choice, Plugin):
            choice.load(key)
    if (minimum := study.federation.min_sites or 0) > study.sites_per_round:
        problems.append(
            f"federation.min_sites is {minimum}, but a round has only {study.sites_per_round} sites."
        )
    return problems


def size_problems(training_samples: Mapping[str, int]) -> list[str]:
    small = [
        f"{name} has {count}" for name, count in training_samples.items() if count < MIN_TRAINING_SAMPLES
    ]
    if not small:
        return []
    listed = ", ".join(small[:10]) + (f", and {len(small) - 10} more sites" if len(small) > 10 else "")
    return [
        f"A site needs at least {MIN_TRAINING_SAMPLES} training images: {listed}. "
        "Use fewer sites or more data."
    ]


def prior_problems(
    study: Study, training_counts: Sequence[Sequence[int]], classes: Sequence[str]
) -> list[str]:
    """Under `balance: prior`, only a site that holds two classes teaches the difference between them."""
    if study.local.balance != "prior" or study.task != "classification" or len(study.trainers) < 2:
        return []
    first, *others = ({name for name, n in zip(classes, own, strict=True) if n} for own in training_counts)
    while linked := [held for held in others if held & first]:
        first, others = first.union(*linked), [held for held in others if held not in linked]
    if not (apart := set().union(*others)):
        return []
    return [
        f"local.balance: prior cannot learn to tell {min(first)!r} from {min(apart)!r}, because no site "
        "holds both, and no other class links them. Leave it out."
    ]


def _partition_problems(study: Study) -> list[str]:
    assert study.simulate
    try:
        sites = simulate_sites(
            study.simulate, study.images, study.classes, study.seed, study.evaluation, study.task
        ).sites
    except ConfigError as error:
        return error.problems
    counts = [site.train.class_counts(len(site.classes)) for site in sites.values()]
    classes = next(iter(sites.values())).classes
    return size_problems({name: len(site.train) for name, site in sites.items()}) or prior_problems(
        study, counts, classes
    )
