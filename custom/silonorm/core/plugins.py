"""Other people's code, named as `package.module:Name`. A site reads its policy before it comes here."""

import importlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import Field, PlainSerializer, WrapValidator

from silonorm.core.errors import ConfigError
from silonorm.core.settings import Arguments, Settings

_PATH = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")


def is_plugin(name: object) -> bool:
    return isinstance(name, str) and _PATH.fullmatch(name) is not None


class _ImportFailed(ConfigError):
    """The code's own words may hold a site's paths."""

    def __init__(self, what: str, error: Exception) -> None:
        self._kind = f"{what}: importing it raises {type(error).__name__}"
        super().__init__(f"{self._kind}: {error}")

    @property
    def shareable(self) -> str:
        return self._kind


def resolve(path: str, key: str) -> Any:
    """The class or function at `path`, which the study gave under `key`."""
    module, _, name = path.partition(":")
    what = f"{key}: cannot import {path}"
    try:
        found = getattr(importlib.import_module(module), name, None)
    # A module may raise anything as it loads.
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name):
            raise _ImportFailed(what, error) from error
        raise ConfigError(
            f"{what}: no module named {error.name!r}. Install its package or add it to PYTHONPATH."
        ) from error
    if found is None:
        raise ConfigError(f"{what}: no {name!r} in {module}.")
    if not callable(found):
        raise ConfigError(f"{key}: {path} is neither a class nor a function.")
    return found


class Plugin(Settings):
    """A loss, an augmentation or a data set. Reading a study never imports it."""

    name: str
    arguments: Arguments = Field(default_factory=dict)

    def load(self, key: str) -> Callable[..., Any]:
        """An instance of the class, or the function, with the arguments given."""
        found = resolve(self.name, key)
        try:
            return found(**self.arguments) if isinstance(found, type) else partial(found, **self.arguments)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{key}: cannot build {self.name}: {error}. Check its arguments.") from error


def or_plugin(kind: type[Settings]) -> tuple[WrapValidator, PlainSerializer]:
    """Annotations by which a key also takes `package.module:Name`, alone or as the `name` of a `kind`."""

    def read(value: Any, as_built_in: Callable[[Any], Any]) -> Any:
        content = value if isinstance(value, dict) else {"name": value}
        return kind.model_validate(content) if is_plugin(content.get("name")) else as_built_in(value)

    def write(value: Any, info: Any) -> Any:
        return value.model_dump(mode=info.mode) if isinstance(value, Settings) else value

    return WrapValidator(read), PlainSerializer(write)
