"""Train BatchNorm networks across hospitals whose data differ.

The names in `__all__` are the whole Python API; docs/python-api.md describes them. They load on first use,
so that the command's help needs neither torch nor nvflare.
"""

import importlib
from typing import TYPE_CHECKING, Any

from silonorm.errors import ConfigError, DataError, RunError, SilonormError
from silonorm.version import VERSION as __version__

if TYPE_CHECKING:
    from silonorm.federation.export import load_model
    from silonorm.workflows.run import run

__all__ = ["ConfigError", "DataError", "RunError", "SilonormError", "__version__", "load_model", "run"]

_MODULES = {"load_model": "federation.export", "run": "workflows.run"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'silonorm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"silonorm.{_MODULES[name]}"), name)
