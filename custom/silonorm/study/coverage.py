"""Whether a study's `privacy:` settings cover all that its method sends. Sites check this for themselves."""

import torch
from torch import nn

from silonorm.methods.centralized import Centralized
from silonorm.methods.plan import Kind
from silonorm.methods.setup import Setup
from silonorm.nn.models.zoo import network_input
from silonorm.privacy import dp_sgd
from silonorm.privacy.settings import SMALLEST_COHORT
from silonorm.study.schema import Study

_COVERED_BY_DP_SGD = (Kind.BOOKKEEPING, Kind.CHANGE)


def coverage_problems(study: Study) -> list[str]:
    return _secure_problems(study) + _noise_problems(study)


def _secure_problems(study: Study) -> list[str]:
    if not study.secure or not (study.rounds or (study.privacy and study.privacy.hide_counts)):
        return []
    problems, minimum = [], study.federation.min_sites
    if sent := study.loaded_method.plan().first_of(Kind.PER_IMAGE, Kind.IMAGES):
        problems.append(
            f"privacy.secure cannot cover method {study.method.name}, because it sends {sent.what}, and "
            "no sum. Choose another method."
        )
    if study.sites_per_round < SMALLEST_COHORT:
        problems.append(
            f"privacy.secure needs {SMALLEST_COHORT} or more sites in a round, and this study has "
            f"{study.sites_per_round}. Of two sites, each could work out the other's update."
        )
    elif minimum and minimum < SMALLEST_COHORT:
        problems.append(
            f"privacy.secure needs federation.min_sites of {SMALLEST_COHORT} or more, not {minimum}."
        )
    return problems


def _noise_problems(study: Study) -> list[str]:
    if (privacy := study.noise) is None:
        return []
    plan = study.loaded_method.plan()
    covered = _COVERED_BY_DP_SGD if privacy.is_dp_sgd else (*_COVERED_BY_DP_SGD, Kind.MEAN)
    uncovered = [sent for sent in plan.leaving if sent.kind not in covered]
    # Noise goes on the update's tensors alone.
    noiseless = [plan.besides, *(sent for sent in plan.sends.values() if not sent.like)]
    uncovered += [sent for sent in noiseless if sent and sent.kind is not Kind.BOOKKEEPING]
    if privacy.is_dp_sgd and isinstance(study.method, Centralized):
        # Pooled DP-SGD is the yardstick. Its guarantee is for the model.
        uncovered = []
    problems = [
        f"privacy.unit: {privacy.unit} cannot cover method {study.method.name}, because it sends "
        f"{sent.what}. Choose another method, or other settings for it."
        for sent in uncovered[:1]
    ]
    if privacy.max_epsilon and not privacy.noise_multiplier:
        problems.append("privacy.max_epsilon cannot be kept without noise. Raise privacy.noise_multiplier.")
    if privacy.is_dp_sgd and study.local.balance == "sampling":
        problems.append(
            f"privacy.unit: {privacy.unit} draws them all equally often. Use local.balance: weights."
        )
    return problems


def dp_sgd_problems(study: Study, network: nn.Module, setup: Setup) -> list[str]:
    if (privacy := study.noise) is None or not privacy.is_dp_sgd:
        return []
    made_up = torch.rand(3, *setup.image_shape, generator=torch.Generator().manual_seed(0))
    inputs = network_input(made_up, setup.model).to(next(network.parameters()))
    problem = dp_sgd.network_problem(network, inputs, setup.normaliser(network))
    return (
        [f"privacy.unit: {privacy.unit} (DP-SGD) cannot protect {setup.model.name}: {problem}."]
        if problem
        else []
    )
