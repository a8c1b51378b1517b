"""The study's network: built anew, checked against the method, and given its starting weights."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import nn

from silonorm.core.errors import ConfigError
from silonorm.core.tensors import derive_seed
from silonorm.methods.plan import Setup
from silonorm.nn.inputs import InputSpec
from silonorm.nn.models.checks import network_problem
from silonorm.nn.models.pretrained import WeightsFile, load_weights
from silonorm.nn.models.zoo import Architecture, first_line
from silonorm.nn.norm.reference import keep_function
from silonorm.nn.roles import find_roles, undisturbed
from silonorm.results.model import ModelDescription, load_tensors, read_model, require_weights
from silonorm.study.resolve import ResolvedStudy


class Start(NamedTuple):
    network: nn.Module
    setup: Setup
    pretrained: WeightsFile | None
    # If the network is that of a finished model, which is only scored.
    finished: ModelDescription | None = None


def new_network(study: ResolvedStudy, classes: int, spec: InputSpec) -> tuple[nn.Module, Setup]:
    model = study.model
    if study.makes_a_model:
        model = Architecture(model, classes, spec).with_own_standardisation()
    elif model.norm == "reference":
        # A finished model is scored as it was stored, and has its statistics already.
        model = model.model_copy(update={"norm": "frozen"})
    network = Architecture(model, classes, spec).build(derive_seed(study.seed, "initial weights"))
    roles = find_roles(network)
    if model.standardisation not in (study.model.standardisation, "none"):
        roles = replace(roles, derived=(model.model_dump()["standardisation"],))
    course = study.rounds, study.seed, study.training_sites
    return network, Setup(model, study.local, study.loaded_task, roles, classes, spec, *course)


def initial_network(
    study: ResolvedStudy, classes: int, spec: InputSpec, class_names: Sequence[str] | None = None
) -> Start:
    """The network of round 0, checked against the images and the method."""
    network, setup = new_network(study, classes, spec)
    architecture = Architecture(setup.model, classes, spec)
    # The other checks run the network to look at it, so that must work first.
    if problem := network_problem(network, architecture, setup.task.is_dense):
        raise ConfigError(problem)
    if not study.makes_a_model:
        return _finished_model(study, network, setup)

    method, model = study.loaded_method, study.model
    lacks = (need(setup, network) for need in method.plan().needs)
    problems = [f"method {method.name} {lack}" for lack in lacks if lack]
    if method.norm not in (None, model.norm):
        problems.append(f"method {method.name} needs model.norm: {method.norm}.")
    if not setup.roles.trainable:
        problems.append(f"model {model.name} has no trainable parameter.")
    rescale = model.rescale and study.local.optimizer == "sgd"
    options = {"rescale": rescale, "check_standardisation": model.standardisation == "auto"}
    try:
        pretrained = load_weights(network, architecture, class_names, **options)
    except ConfigError as error:
        problems += error.problems
    if problems := problems or _normaliser_problems(network, setup):
        raise ConfigError(problems)
    if pretrained and model.norm == "reference":
        keep_function(network, setup.reference_inputs(network))
    return Start(network, setup, pretrained)


def _normaliser_problems(network: nn.Module, setup: Setup) -> list[str]:
    if not (normaliser := setup.normaliser(network)):
        return []
    try:
        with undisturbed(network), normaliser.over(network.train()):
            network(setup.example_inputs(network)).sum().backward()
    except (ConfigError, RuntimeError) as error:
        return [f"model.norm: {setup.model.norm} cannot train {setup.model.name}: {first_line(error)}."]
    network.zero_grad()
    return []


def _finished_model(study: ResolvedStudy, network: nn.Module, setup: Setup) -> Start:
    path = study.model.pretrained
    assert isinstance(path, Path)
    tensors, description = read_model(path.parent, path.name)
    require_weights(path.parent, description)
    if (study.method.name, study.classes) != (handing_out(description), description.classes):
        remedy = "Give --evaluate MODEL_DIR instead."
        raise ConfigError(f"rounds is 0, but the study does not fit its model. {remedy}")
    load_tensors(network, tensors, description)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return Start(network, setup, WeightsFile(path.name, digest), description)


def handing_out(description: ModelDescription) -> str:
    """The method by which a finished model is scored. Under silobn, sites measure their own statistics."""
    return "silobn" if description.lacks else "fedavg"
