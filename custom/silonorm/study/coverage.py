"""Whether a study's `privacy:` settings cover all that its method sends. Sites check this for themselves."""

import torch
from torch import nn

from silonorm.methods.plan import Kind
from silonorm.methods.setup import Setup
from silonorm.nn.models.zoo import network_input
from silonorm.privacy import dp_sgd
from silonorm.study.schema import Study

_COVERED = {"site": (Kind.BOOKKEEPING, Kind.CHANGE, Kind.MEAN), "image": (Kind.BOOKKEEPING, Kind.CHANGE)}


def coverage_problems(study: Study) -> list[str]:
    if (privacy := study.privacy) is None:
        return []
    plan = study.loaded_method.plan()
    uncovered = [sent for sent in plan.leaving if sent.kind not in _COVERED[privacy.unit]]
    # Noise goes on the update's tensors alone.
    noiseless = [plan.besides, *(sent for sent in plan.sends.values() if not sent.like)]
    uncovered += [sent for sent in noiseless if sent and sent.kind is not Kind.BOOKKEEPING]
    problems = [
        f"privacy.unit: {privacy.unit} cannot cover method {study.method.name}, because it sends "
        f"{sent.what}. Choose another method, or other settings for it."
        for sent in uncovered[:1]
    ]
    if privacy.max_epsilon and not privacy.noise_multiplier:
        problems.append("privacy.max_epsilon cannot be kept without noise. Raise privacy.noise_multiplier.")
    if privacy.unit == "image" and study.local.balance == "sampling":
        problems.append("privacy.unit: image draws every image equally often. Use local.balance: weights.")
    return problems


def dp_sgd_problems(study: Study, network: nn.Module, setup: Setup) -> list[str]:
    if study.privacy is None or study.privacy.unit != "image":
        return []
    made_up = torch.rand(3, *setup.image_shape, generator=torch.Generator().manual_seed(0))
    problem = dp_sgd.network_problem(
        network, network_input(made_up, setup.model).to(next(network.parameters()))
    )
    return [f"privacy.unit: image (DP-SGD) cannot protect {setup.model.name}: {problem}."] if problem else []
