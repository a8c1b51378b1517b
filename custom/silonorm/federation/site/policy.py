"""Hold a study against a site's policy, before the site reads any image or imports any outside code."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from silonorm.core.errors import ConfigError
from silonorm.core.plugins import is_plugin
from silonorm.methods.plan import Kind
from silonorm.privacy.policy import SitePolicy
from silonorm.study import Study

_PLAIN_ARGUMENTS = {"width", "zero_init_residual", "drop_rate", "memory_efficient"}


def require_permission(study: Study, policy: SitePolicy, site: str = "", *, simulated: bool) -> None:
    """`simulated` means that the site runs on the researcher's own machine."""
    local = study.local
    asked = [
        ("datasets", "data set", study.dataset),
        *([("methods", "method", study.method.name)] if study.rounds else []),
        ("models", "model", study.model.name),
        *([] if isinstance(local.loss, str) else [("losses", "loss", local.loss.name)]),
        *([] if isinstance(local.augment, str) else [("augmentations", "augmentation", local.augment.name)]),
    ]
    problems = [
        f"its policy does not allow the {what} {name} (policy.{key})."
        for key, what, name in asked
        if (is_plugin(name) if getattr(policy, key) is None else name not in getattr(policy, key))
    ]
    if study.simulate and study.simulate.data.kind not in ("digits", "shapes") and not simulated:
        problems.append("a real site reads only the data in its own site file, so the study needs `sites:`.")
    if study.model.is_built_in and (extra := set(study.model.arguments) - _PLAIN_ARGUMENTS):
        # torchvision's `weights` argument, for one, would make the site download a file.
        problems.append(f"a site does not take model.arguments.{min(extra)} for a built-in model.")
    problems += _argument_problems(study, policy)
    if policy.privacy:
        problems += policy.privacy.problems(study.noise, study.sites_per_round if study.shares_noise else 1)
    # A site that does not train has only its counts to mask.
    if policy.secure and (study.trains(site) or policy.secure.hide_counts):
        problems += policy.secure.problems(study.secure, site, study.training_sites, study.sites_per_round)
    if problems:
        raise ConfigError(problems)
    if policy.methods is None and (sent := study.loaded_method.plan().first_of(Kind.PER_IMAGE)):
        raise ConfigError(
            f"method {study.method.name} sends values of single images ({sent.what}), so policy.methods in "
            "the site file must list it."
        )


def _argument_problems(study: Study, policy: SitePolicy) -> Iterator[str]:
    """Only the hospital knows what its classes do with a path or an address."""
    local = study.local
    given = {
        "model.arguments": {} if study.model.is_built_in else study.model.arguments,
        "method": study.method.model_extra or {},
        "local.loss.arguments": {} if isinstance(local.loss, str) else local.loss.arguments,
        "local.augment.arguments": {} if isinstance(local.augment, str) else local.augment.arguments,
    }
    for key, arguments in given.items():
        for name, value in arguments.items():
            allowed = policy.arguments.get(name)
            takes_any = [each.lower() for each in allowed or ()] == ["any"]
            if not takes_any and not all(_is_allowed(part, allowed) for part in _parts(value)):
                yield f"its policy does not allow {key}.{name} to be {value!r:.80} (policy.arguments)."


def _is_allowed(value: Any, allowed: tuple[str, ...] | None) -> bool:
    if isinstance(value, int | float | None):
        return allowed is None or str(value).lower() in map(str.lower, allowed)
    if allowed is None:
        return bool(re.fullmatch(r"[\w +-]{0,64}", word := str(value))) and not (word and Path(word).exists())
    return value in allowed


def _parts(value: Any) -> list[Any]:
    inner = [*value, *value.values()] if isinstance(value, dict) else value
    return [part for each in inner for part in _parts(each)] if isinstance(inner, list | tuple) else [value]
