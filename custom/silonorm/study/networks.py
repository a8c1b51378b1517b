"""The study's network, as the server starts it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from silonorm.core.errors import ConfigError
from silonorm.core.seeds import derive_seed
from silonorm.methods.setup import Setup
from silonorm.nn.models.checks import network_problems
from silonorm.nn.models.pretrained import WeightsFile, load_pretrained
from silonorm.nn.models.zoo import build_network, with_own_standardisation
from silonorm.nn.norm.reference import keep_function
from silonorm.nn.roles import find_roles, undisturbed
from silonorm.results.model import load_tensors
from silonorm.study.evaluation_only import evaluated_model
from silonorm.study.schema import Study


def new_network(study: Study, classes: int, image_shape: tuple[int, ...]) -> tuple[nn.Module, Setup]:
    # A finished model is scored as it was stored.
    model = with_own_standardisation(study.model, classes, image_shape) if study.rounds else study.model
    network = build_network(model, classes, image_shape, derive_seed(study.seed, "initial weights"))
    roles = find_roles(network)
    if model.standardisation not in (study.model.standardisation, "none"):
        roles = replace(roles, derived=(model.model_dump()["standardisation"],))
    return network, Setup(
        model,
        study.local,
        study.loaded_task,
        roles,
        classes,
        image_shape,
        study.rounds,
        study.seed,
        study.training_sites,
    )


class Start(NamedTuple):
    network: nn.Module
    setup: Setup
    pretrained: WeightsFile | None


def initial_network(
    study: Study, classes: int, image_shape: tuple[int, ...], class_names: Sequence[str] | None = None
) -> Start:
    """The network of round 0, checked against the images and the method."""
    network, setup = new_network(study, classes, image_shape)
    # The other checks run the network to look at it, so that must work first.
    if problems := network_problems(network, setup.model, classes, image_shape, setup.task.is_dense):
        raise ConfigError(problems)
    if not study.rounds:
        tensors, description, weights = evaluated_model(study)
        load_tensors(network, tensors, description)
        return Start(network, setup, weights)

    method = study.loaded_method
    problems = [
        f"method {method.name} {lack}" for need in method.plan().needs if (lack := need(setup, network))
    ]
    if method.norm not in (None, study.model.norm):
        problems.append(f"method {method.name} needs model.norm: {method.norm}.")
    if not setup.roles.trainable:
        problems.append(f"model {study.model.name} has no trainable parameter.")
    try:
        pretrained = load_pretrained(
            network,
            setup.model,
            image_shape,
            class_names,
            rescale=study.model.rescale and study.local.optimizer == "sgd",
            check_standardisation=study.model.standardisation == "auto",
        )
    except ConfigError as error:
        problems += error.problems
    if problems := problems or _normaliser_problems(network, setup):
        raise ConfigError(problems)
    if pretrained and study.model.norm == "reference":
        keep_function(network, setup.reference_inputs(network))
    return Start(network, setup, pretrained)


def _normaliser_problems(network: nn.Module, setup: Setup) -> list[str]:
    if not (normaliser := setup.normaliser(network)):
        return []
    with undisturbed(network):
        try:
            with normaliser.over(network.train()):
                network(setup.example_inputs(network)).sum().backward()
        except (ConfigError, RuntimeError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            return [f"model.norm: {setup.model.norm} cannot train {setup.model.name}: {reason}."]
        finally:
            network.zero_grad()
    return []
