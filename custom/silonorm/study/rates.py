"""The learning rates and momenta that a study leaves open, by its optimiser, network and length."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from silonorm.core.settings import Choice
from silonorm.methods.plan import Plan
from silonorm.study.schema import Study
from silonorm.training.rules import RULES
from silonorm.training.settings import ADAMW_BETA1, ADAMW_RATE, DEFAULT_STEPS


class Rates(NamedTuple):
    adamw: float
    sgd: float


_TRANSFORMERS = re.compile(r"vit|deit|beit|eva|swin|dino|xcit|hiera")
_PRETRAINED = {"a transformer": Rates(3e-5, 0.001), "a convolutional network": Rates(1e-4, 0.003)}
ADAMW_RATE_FROM_RANDOM_WEIGHTS = 0.003
# SOAP's and Muon's, in a study of so many steps or fewer. They fall with the root of the steps.
_FEW_STEPS, _IN_FEW_STEPS = 40, {"soap": 0.02, "muon": 0.03}
# β₁ = 1 − _FORGETTING/√steps, which is 0.5 at 40 steps and 0.87 at 600.
_FORGETTING, _LEAST_BETA1 = 3.2, 0.3
# Beside local steps: the server's share of its rate, and the sites' own rate.
_SERVERS_SHARE, _SITES_RATE = 1 / 3, 0.001


def is_transformer(name: str) -> bool:
    return bool(_TRANSFORMERS.search(name))


def pretrained_rate(name: str, optimizer: str) -> Choice:
    """A transformer's weights are erased by a rate that suits a convolutional network."""
    family = "a transformer" if is_transformer(name) else "a convolutional network"
    rates = _PRETRAINED[family]
    rate = rates.sgd if optimizer == "sgd" else rates.adamw
    return Choice("local.lr", rate, f"it suits {family} that is pretrained")


def choices(study: Study, plan: Plan) -> Iterator[Choice]:
    model, local, server = study.model, study.local, study.server
    described = f"{model.name} {model.arguments.get('model_name')}"
    if RULES[local.optimizer].of_matrices:
        steps = study.rounds * (local.steps or DEFAULT_STEPS)
        rate, beta1, why = _for_matrices(local.optimizer, steps, described if model.is_pretrained else None)
        yield from (Choice("local.lr", rate, why), Choice("local.beta1", beta1, why))
    elif model.is_pretrained and model.library in ("timm", "torchvision") and is_transformer(described):
        yield pretrained_rate(described, local.optimizer)
    elif local.optimizer == "adamw" and plan.one_optimizer and not model.is_pretrained:
        yield Choice("local.lr", ADAMW_RATE_FROM_RANDOM_WEIGHTS, "AdamW starts from random weights")
    elif local.optimizer == "adamw":
        yield Choice("local.lr", ADAMW_RATE, "it is AdamW's usual rate")
    elif RULES[server.optimizer].of_matrices:
        yield Choice("local.lr", _SITES_RATE, "the server takes the long step")

    if server.optimizer == "adamw":
        yield Choice("server.lr", ADAMW_RATE, "it is AdamW's usual rate")
        yield Choice("server.momentum", ADAMW_BETA1, "it is AdamW's usual β₁")
    elif RULES[server.optimizer].of_matrices:
        pretrained = described if model.is_pretrained else None
        rate, beta1, why = _for_matrices(server.optimizer, study.rounds, pretrained, _SERVERS_SHARE)
        yield from (Choice("server.lr", rate, why), Choice("server.momentum", beta1, why))


def _for_matrices(
    rule: str, steps: int, pretrained: str | None, share: float = 1
) -> tuple[float, float, str]:
    """The rate, β₁ and their reason. A `pretrained` network gets AdamW's rate, which moves it as far."""
    beta1 = round(min(max(1 - _FORGETTING / math.sqrt(steps or 1), _LEAST_BETA1), ADAMW_BETA1), 2)
    if pretrained:
        return (
            pretrained_rate(pretrained, rule).value,
            beta1,
            f"it suits {steps} steps from pretrained weights",
        )
    rate = share * _IN_FEW_STEPS[rule] * math.sqrt(_FEW_STEPS / max(steps, _FEW_STEPS))
    return float(f"{rate:.2g}"), beta1, f"it suits {steps} steps from random weights"
