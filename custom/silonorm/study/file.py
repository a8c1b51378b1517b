"""Read a study file, apply `KEY=VALUE` overrides, and write it back."""

import copy
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from silonorm.core.errors import ConfigError
from silonorm.core.files import write_text
from silonorm.core.settings import InvalidSettings, parse_yaml, read_yaml, validate
from silonorm.nn.settings import is_hub_name
from silonorm.study.evaluation_only import evaluating
from silonorm.study.schema import DEFAULT_METHOD, Study

_PATH_KEYS = ("simulate.data.path", "model.pretrained")
_EITHER_OR = {"steps": "epochs", "epochs": "steps"}
# A wrong value under these keys leaves nothing sound for further checks to look at.
_DEFINING_KEYS = ("method", "model", "simulate", "sites", "images", "classes")


class _Dumper(yaml.SafeDumper):
    """Writes what YAML 1.1 and 1.2 read alike: text such as `1e3` or `08` gets quotes too."""


_Dumper.add_implicit_resolver("!number", re.compile(r"[-+.]*[\d_][\w.+-]*$"), list("-+.0123456789"))


def load_study(
    path: Path | str | None,
    overrides: Iterable[str] = (),
    *,
    check: Callable[[Study], None] | None = None,
    evaluate: Path | str | None = None,
) -> Study:
    """The study in `path`. Paths in the file start from its folder, and those in overrides from here.

    Without a path, every key has its default. With `check`, the files that the study names must exist,
    and one error lists the check's problems with the file's own. With `evaluate`, the study's sites
    only score the model in that folder.
    """
    if evaluate:
        study = evaluating(load_study(path, overrides), Path(evaluate))
        if check:
            check(study)
        return study
    content = {} if path is None else read_yaml(Path(path))
    path = Path(path or "the default study")
    for override in overrides:
        _apply(content, override)
    try:
        study = validate(Study, content, path.parent, str(path), must_exist=check is not None)
    except InvalidSettings as error:
        further = _problems_of_the_rest(content, error, path, check) if check else []
        raise ConfigError(error.problems + further) from error
    if check:
        check(study)
    return study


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
