"""The study's network, as the server starts it."""

import torch
from torch import nn

from silonorm.core.errors import ConfigError
from silonorm.core.seeds import derive_seed
from silonorm.methods.setup import Setup
from silonorm.nn.models.pretrained import load_pretrained
from silonorm.nn.models.zoo import build_network, example_inputs
from silonorm.nn.roles import find_roles
from silonorm.study.schema import Study


def new_network(study: Study, classes: int, image_shape: tuple[int, ...]) -> tuple[nn.Module, Setup]:
    network = build_network(study.model, classes, image_shape, derive_seed(study.seed, "initial weights"))
    return network, Setup(
        study.model,
        study.local,
        study.task,
        find_roles(network),
        classes,
        image_shape,
        study.rounds,
        study.seed,
        study.site_names,
    )


def initial_network(study: Study, classes: int, image_shape: tuple[int, ...]) -> tuple[nn.Module, Setup]:
    """The network of round 0, checked against the images and the method."""
    network, setup = new_network(study, classes, image_shape)
    # The other checks run the network to look at it, so that must work first.
    if problems := _shape_problems(network, setup):
        raise ConfigError(problems)
    method = study.loaded_method
    problems = [
        f"method {method.name} {lack}" for need in method.plan().needs if (lack := need(setup, network))
    ]
    if method.norm not in (None, study.model.norm):
        problems.append(f"method {method.name} needs model.norm: {method.norm}.")
    if not setup.roles.trainable:
        problems.append(f"model {study.model.name} has no trainable parameter.")
    try:
        load_pretrained(network, study.model, image_shape)
    except ConfigError as error:
        problems += error.problems
    if problems:
        raise ConfigError(problems)
    return network, setup


@torch.no_grad()
def _shape_problems(network: nn.Module, setup: Setup) -> list[str]:
    described = f"model {setup.model.name} on images of {' × '.join(map(str, setup.image_shape))}"
    try:
        logits = network.eval()(example_inputs(network, setup.model, setup.image_shape))
    except (RuntimeError, ValueError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        return [
            f"{described} fails: {reason}. Change images.size or images.channels, or try model.stem: small."
        ]
    if getattr(logits, "shape", None) != (2, setup.classes):
        found = tuple(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
        return [
            f"{described} returns {found} for 2 images; it must return logits of shape (2, {setup.classes})."
        ]
    return []
