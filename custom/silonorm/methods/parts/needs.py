"""What several methods need of a study."""

from torch import nn

from silonorm.methods.setup import Setup
from silonorm.nn.norm.normaliser import override_problem


def one_class_an_image(setup: Setup, network: nn.Module) -> str | None:
    return (
        None if setup.task.name == "classification" else f"is for classification, not task {setup.task.name}."
    )


def ordinary_layers(setup: Setup, network: nn.Module) -> str | None:
    if setup.model.has_batch_statistics or not setup.roles.batch_norms:
        return None
    return f"needs BN layers that follow their batch, so it cannot take model.norm: {setup.model.norm}."


def batch_norm(setup: Setup, network: nn.Module) -> str | None:
    if setup.roles.batch_norms:
        return ordinary_layers(setup, network)
    return (
        f"works on BN layers, and {setup.model.name} with norm: {setup.model.norm} has none. "
        "Choose a BN model, or another method."
    )


def replaceable_statistics(setup: Setup, network: nn.Module) -> str | None:
    problem = override_problem(network, setup.example_inputs(network))
    return f"changes how BN layers normalise, but {problem}" if problem else batch_norm(setup, network)


# A method with one of these needs works only with BN layers that follow their batch.
BATCH_STATISTICS = {ordinary_layers, batch_norm, replaceable_statistics}
