"""Read a study file with its `KEY=VALUE` overrides, write it back, and square it with a stored run's."""

import copy
import os
import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import yaml

from silonorm.core.errors import ConfigError
from silonorm.core.files import write_text
from silonorm.core.settings import InvalidSettings, parse_yaml, read_yaml, validate
from silonorm.methods.base import OutsideMethod
from silonorm.nn.settings import is_hub_name
from silonorm.study.defaults import DEFAULT_METHOD
from silonorm.study.evaluation_only import evaluating
from silonorm.study.schema import FREE_KEYS, Study
from silonorm.study.upgrade import upgraded

_PATH_KEYS = ("simulate.data.path", "model.pretrained")
_EITHER_OR = {"steps": "epochs", "epochs": "steps"}
# A wrong value under these keys leaves nothing sound for further checks to look at.
_DEFINING_KEYS = ("method", "model", "simulate", "sites", "images", "classes")
# A resumed run does not remember these. They are about where it runs, or about this once.
_OF_THE_MOMENT = ("name", "device", "compute.workers", "federation.allow_changed_data")
_OPTIMIZER_KEYS = ("optimizer", "lr", "momentum", "beta1", "weight_decay")


class ChangedStudy(ConfigError):
    def __init__(self, differences: dict[str, tuple[Any, Any]]) -> None:
        super().__init__(
            f"Cannot resume: {key} was {was!r} and is now {now!r}. Restore it, or start a new run."
            for key, (was, now) in sorted(differences.items())
        )
        self.differences = differences


class _Dumper(yaml.SafeDumper):
    """Writes what YAML 1.1 and 1.2 read alike: text such as `1e3` or `08` gets quotes too."""


_Dumper.add_implicit_resolver("!number", re.compile(r"[-+.]*[\d_][\w.+-]*$"), list("-+.0123456789"))


def load_study(
    path: Path | str | None,
    overrides: Iterable[str] = (),
    *,
    check: Callable[[Study], None] | None = None,
    evaluate: Path | str | None = None,
    like: Study | None = None,
    settle: Callable[[Study], Study] | None = None,
) -> Study:
    """The study in `path`. Paths in the file start from its folder, and those in overrides from here.

    Without a path, every key has its default. With `check`, the files that the study names must exist,
    and one error lists the check's problems with the file's own. With `evaluate`, the study's sites
    only score the model in that folder. A baseline takes from `like` whatever it leaves open of the
    optimiser, the normaliser and the number of steps. What `settle` makes of the study is checked.
    """
    if evaluate:
        study = evaluating(load_study(path, overrides), Path(evaluate))
        if check:
            check(study)
        return study
    content = {} if path is None else upgraded(read_yaml(Path(path)))
    path = Path(path or "the default study")
    for override in overrides:
        _apply(content, override)
    try:
        study = validate(Study, content, path.parent, str(path), must_exist=check is not None)
    except InvalidSettings as error:
        further = _problems_of_the_rest(content, error, path, check) if check else []
        raise ConfigError(error.problems + further) from error
    if like:
        study = _replaced(study, _inherited(study, like))
    is_assumed_secure = study.secure and "privacy.secure" not in study.stated
    if check and is_assumed_secure and isinstance(study.method, OutsideMethod):
        is_secure = not study.obstacle_to_secure_sums(study.loaded_method)
        study = _replaced(study, {"privacy.secure": is_secure})
    if settle:
        study = settle(study)
    if check:
        check(study)
    return study


def resumed(study: Study, stored: Study) -> Study:
    """The stored study, with what `study` may change. What it leaves to the defaults stays as it was."""
    before, now, stated = stored.identity(), study.identity(), study.stated
    differences = {
        key: (before.get(key), now.get(key))
        for key in stated & (before.keys() | now.keys())
        if before.get(key) != now.get(key) and not (key == "privacy.secure" and stored.secure == study.secure)
    }
    # A section that one study has and the other lacks.
    old, new = stored.model_dump(), study.model_dump()
    for key in stated & {"compression", "simulate"}:
        if (old[key] is None) != (new[key] is None):
            differences[key] = (old[key], new[key])
    if differences:
        raise ChangedStudy(differences)
    kept = [*_OF_THE_MOMENT, *(key for key in (*FREE_KEYS, *_PATH_KEYS) if key in stated)]
    return _replaced(stored.stating(stated), {key: reduce(getitem, key.split("."), new) for key in kept})


def resumed_from(path: Path, study: Study, strict: bool = True) -> Study:
    """As `resumed`, if a study is stored at `path`. Unless `strict`, that may be another run's."""
    if not path.is_file():
        return study
    with nullcontext() if strict else suppress(ConfigError):
        return resumed(study, load_study(path))
    return study


def _inherited(study: Study, like: Study) -> dict[str, Any]:
    """Keys that belong together are inherited together, unless the study states what they go with."""
    theirs, stated = like.model_dump(), study.stated
    keys = ["rounds", "local.warmup_rounds", "local.clip", "evaluation.every"]
    if not stated & {"local.steps", "local.epochs"}:
        keys += ["local.steps", "local.epochs"]
    if "model.norm" not in stated or study.model.norm == like.model.norm:
        keys += ["model.norm", "model.groups", "model.alpha", "model.reference_images"]
    if not stated & {"local.optimizer", "local.momentum"} or study.local.optimizer == like.local.optimizer:
        keys += [f"local.{key}" for key in _OPTIMIZER_KEYS]
    values: dict[str, Any] = {
        key: reduce(getitem, key.split("."), theirs) for key in keys if key not in stated
    }
    # The server's AdamW is the optimiser whose state lasts, unless the baseline's was set apart.
    is_set_apart = any(
        f"local.{key}" in stated and getattr(study.local, key) != getattr(like.local, key)
        for key in _OPTIMIZER_KEYS
    )
    if like.server.optimizer == "adamw" and study.loaded_method.plan().one_optimizer and not is_set_apart:
        server = like.server
        lasting = ("adamw", server.lr, 0.0, server.momentum, server.weight_decay or like.local.weight_decay)
        values |= {f"local.{key}": value for key, value in zip(_OPTIMIZER_KEYS, lasting, strict=True)}
    return values


def _replaced(study: Study, values: dict[str, Any]) -> Study:
    content = study.model_dump()
    for key, value in values.items():
        *parents, last = key.split(".")
        reduce(getitem, parents, content)[last] = value
    return validate(Study, content, None, "the study").stating(study.stated)


def write_study(study: Study, path: Path) -> None:
    """Write every key, defaults too, so that the file means the same to later releases."""
    folder = path.parent.resolve()

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return Path(os.path.relpath(value, folder)).as_posix() if isinstance(value, Path) else value

    write_text(
        path, yaml.dump(plain(study.model_dump()), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    )


def _apply(content: dict[str, Any], override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not all(key.split(".")):
        raise ConfigError(f"--set {override!r} is not KEY=VALUE, as in local.lr=0.1.")
    value: Any
    if key in _PATH_KEYS and text.lower() not in ("", "null", "imagenet", "true", "false"):
        is_name = key == "model.pretrained" and is_hub_name(text, Path())
        value = text if is_name else str(Path(os.path.expanduser(text)).absolute())  # noqa: PTH111
    else:
        value = parse_yaml(text, f"--set {key}")
    *parents, last = key.split(".")
    section = content
    for parent in parents:
        child = section.get(parent)
        section[parent] = child if isinstance(child, dict) else {} if child is None else {"name": child}
        section = section[parent]
    if key == "method.name" and value != section.get("name", DEFAULT_METHOD):
        # One method's settings mean nothing to another.
        section.clear()
    if parents == ["local"] and last in _EITHER_OR and value is not None:
        section.pop(_EITHER_OR[last], None)
    section[last] = value


def _problems_of_the_rest(
    content: dict[str, Any], error: InvalidSettings, path: Path, check: Callable[[Study], None]
) -> list[str]:
    """Check the study as it would be without its faulty keys."""
    rest = copy.deepcopy(content)
    for keys, unknown in error.keys:
        if not keys or (not unknown and keys[0] in _DEFINING_KEYS):
            return []
        with suppress(KeyError, TypeError):
            section = rest
            for key in keys[:-1]:
                section = section[key]
            del section[keys[-1]]
    try:
        check(validate(Study, rest, path.parent, str(path), must_exist=True))
    except InvalidSettings:
        return []
    except ConfigError as further:
        return further.problems
    return []
