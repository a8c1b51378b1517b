"""The optimiser of `lockstep`, and of the baselines `centralized` and `local_only`. Its state lasts."""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from silonorm.nn.settings import ModelSettings

# Chosen on validation data: see docs/results/lockstep.md.
RATE_FROM_RANDOM_WEIGHTS = 0.003
RATE_FROM_PRETRAINED_WEIGHTS = 0.001


def given(study: dict[str, Any], path: str) -> Any:
    """What the study file gives as `section.key`, or None."""
    section, _, key = path.partition(".")
    return study[section].get(key) if isinstance(study.get(section), dict) else None


def defaults(study: dict[str, Any]) -> dict[str, Any]:
    """AdamW, whatever the rate. A study has SGD if it says so, or gives it a `momentum`."""
    kind = given(study, "local.optimizer") or ("adamw" if given(study, "local.momentum") is None else "sgd")
    chosen: dict[str, Any] = {"model.norm": "reference", "local.optimizer": kind}
    if kind != "sgd":
        chosen["local.lr"] = (
            RATE_FROM_PRETRAINED_WEIGHTS if _is_pretrained(study) else RATE_FROM_RANDOM_WEIGHTS
        )
    return chosen


def _is_pretrained(study: dict[str, Any]) -> bool:
    if str(given(study, "model.pretrained")).lower() not in ("none", "false", "no"):
        return True
    # Its own library may fetch the weights. The schema explains a model that is malformed.
    with suppress(ValidationError):
        return ModelSettings.model_validate(study.get("model", {})).is_pretrained
    return False


def under_local(study: dict[str, Any]) -> dict[str, Any]:
    """There is no second optimiser, so a key under `server:` is another name for that key of `local:`."""
    local, server = study.get("local", {}), study.get("server")
    if not (isinstance(local, dict) and isinstance(server, dict)):
        return study
    twins = ("optimizer", "lr", "momentum", "weight_decay")
    moved = {key: value for key, value in server.items() if key in twins and value is not None}
    was_sgd = local.get("optimizer", "sgd") == "sgd"
    is_sgd = moved["optimizer"] == "sgd" if "optimizer" in moved else was_sgd
    if is_sgd != was_sgd:
        # One optimiser's rate and momentum mean nothing to another.
        local = {key: value for key, value in local.items() if key not in ("lr", "momentum", "beta1")}
    if not is_sgd and "momentum" in moved:
        moved["beta1"] = moved.pop("momentum")
    return study | {"local": local | moved, "server": {k: v for k, v in server.items() if k not in twins}}
