"""Other people's code, named as `package.module:Name`. A site reads its policy before it comes here."""

import pkgutil
import re
from typing import Any

from silonorm.core.errors import ConfigError

_PATH = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")


def is_plugin(name: object) -> bool:
    return isinstance(name, str) and _PATH.fullmatch(name) is not None


def resolve(path: str, key: str) -> Any:
    """The class or function at `path`, which the study gave under `key`."""
    try:
        found = pkgutil.resolve_name(path)
    except ImportError as error:
        raise ConfigError(
            f"{key}: cannot import {path}: no module named {error.name!r}. "
            "Install its package or add it to PYTHONPATH."
        ) from error
    except AttributeError as error:
        module, _, name = path.partition(":")
        raise ConfigError(f"{key}: cannot import {path}: no {name!r} in {module}.") from error
    if not callable(found):
        raise ConfigError(f"{key}: {path} is neither a class nor a function.")
    return found
