"""A study that an earlier release stored is read so that it means what it meant then."""

import re
from pathlib import Path
from typing import Any

from silonorm.nn.settings import is_hub_name
from silonorm.study.schema import STUDY_FORMAT

# Every stored study has these. A file that lacks one was written by hand, and takes today's defaults.
_ALWAYS_STORED = {"format", "name", "method", "model", "rounds", "local", "seed", "simulate", "sites"}
_ALWAYS_STORED |= {"dataset", "classes", "images", "federation", "evaluation", "privacy", "device", "compute"}

# Keys that format 1 lacks, and whose default would change a result, each with the value that does not.
_NEW_KEYS: dict[str, Any] = {
    "images.version": 1,
    "evaluation.split": "by_id",
    "evaluation.special_views": "all",
}


def upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """`content` is a study file's, with numbers as text, or a checkpoint's. It is not changed."""
    if str(content.get("format")) != "1" or not content.keys() >= _ALWAYS_STORED:
        return content
    study = {key: dict(value) if isinstance(value, dict) else value for key, value in content.items()}
    # A copy that was edited by hand may have anything in any place. The schema then says what is wrong.
    for key in ("method", "model"):
        if isinstance(study[key], str):
            study[key] = {"name": study[key]}
    if isinstance(study["model"], dict):
        _state_the_starting_weights(study)
    for path, value in _NEW_KEYS.items():
        section, key = path.split(".")
        if isinstance(study[section], dict):
            study[section].setdefault(key, value)
    if isinstance(study["method"], dict) and isinstance(study["local"], dict):
        _state_the_optimizer(study)
    _state_privacy(study)
    return study | {"format": STUDY_FORMAT}


def _state_the_starting_weights(study: dict[str, Any]) -> None:
    """timm's models took raw pixels. Only Hugging Face's weights were rescaled, and not under AdamW."""
    model, server = study["model"], study.get("server")
    is_timm = re.match(r"timm[.:]", str(model.get("name")))
    model.setdefault("standardisation", "none" if is_timm else "auto")
    has_adamw = isinstance(server, dict) and server.get("optimizer") == "adamw"
    model.setdefault("rescale", is_hub_name(str(model.get("pretrained")), Path()) and not has_adamw)


def _state_the_optimizer(study: dict[str, Any]) -> None:
    """Where a method had one optimiser, it was `local:`'s with `server:`'s keys laid over it."""
    method, local, server = study["method"], study["local"], study.get("server") or {}
    if method.get("name") == "local_only":
        method.setdefault("one_optimizer", False)
    lasts = str(method.get("one_optimizer")).lower() == "true"
    if not (lasts or method.get("name") in ("lockstep", "centralized")) or not isinstance(server, dict):
        return
    if server.get("optimizer") == "adamw" and local.get("optimizer") == "sgd":
        local |= {"optimizer": "adamw", "lr": 0.001, "momentum": 0.0}
    if server.get("lr") is not None:
        local["lr"] = server["lr"]
    if server.get("momentum") is not None:
        local["momentum" if local.get("optimizer") == "sgd" else "beta1"] = server["momentum"]
    if str(server.get("weight_decay", 0)) not in ("0", "0.0"):
        local["weight_decay"] = server["weight_decay"]
    study["server"] = None


def _state_privacy(study: dict[str, Any]) -> None:
    """No `privacy:` meant no secure aggregation. Without noise, its other keys meant nothing."""
    privacy = study["privacy"]
    if privacy is None and not study["simulate"]:
        study["privacy"] = {"secure": False}
    elif isinstance(privacy, dict):
        privacy.setdefault("secure", False)
        privacy.setdefault("colluders", 0)
        if privacy.get("noise_multiplier") is None:
            study["privacy"] = {key: privacy[key] for key in ("secure", "hide_counts") if key in privacy}
