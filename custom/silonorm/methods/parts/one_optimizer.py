"""The optimiser of `lockstep` and `centralized`. The same keys mean the same for both."""

from typing import Any

# Chosen on validation data: see docs/results/lockstep.md.
RATE_FROM_RANDOM_WEIGHTS = 0.003
RATE_FROM_PRETRAINED_WEIGHTS = 0.001


def given(study: dict[str, Any], *keys: str) -> bool:
    """Whether the study file sets any of these `section.key`."""
    sections = ((study.get(section), key) for section, _, key in (each.partition(".") for each in keys))
    return any(isinstance(section, dict) and section.get(key) is not None for section, key in sections)


def defaults(study: dict[str, Any]) -> dict[str, Any]:
    """AdamW, unless the study speaks of SGD. `local.lr` alone does, as it does for every other method."""
    if given(study, "local.optimizer", "local.lr", "local.momentum", "server.optimizer", "server.momentum"):
        return {}
    pretrained = given(study, "model.pretrained")
    return {
        "server.optimizer": "adamw",
        "server.lr": RATE_FROM_PRETRAINED_WEIGHTS if pretrained else RATE_FROM_RANDOM_WEIGHTS,
    }
