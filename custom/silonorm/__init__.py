"""Train BatchNorm networks across hospitals whose data differ.

The names in `__all__` are the whole Python API; docs/python-api.md describes them. They load on first use,
so that the command's help needs neither torch nor nvflare.
"""

import importlib
from typing import TYPE_CHECKING, Any

from silonorm.core.errors import ConfigError, DataError, RunError, SilonormError
from silonorm.version import VERSION as __version__

if TYPE_CHECKING:
    from silonorm.artifacts.model import load_model
    from silonorm.methods.own_loop import BNScaffoldSite, add_variates
    from silonorm.workflows.api import check, compare, job, predict, report
    from silonorm.workflows.audit import audit
    from silonorm.workflows.run import run

__all__ = [
    "BNScaffoldSite",
    "ConfigError",
    "DataError",
    "RunError",
    "SilonormError",
    "__version__",
    "add_variates",
    "audit",
    "check",
    "compare",
    "job",
    "load_model",
    "predict",
    "report",
    "run",
]

_MODULES = {
    "BNScaffoldSite": "methods.own_loop",
    "add_variates": "methods.own_loop",
    "audit": "workflows.audit",
    "load_model": "artifacts.model",
    "run": "workflows.run",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'silonorm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"silonorm.{_MODULES.get(name, 'workflows.api')}"), name)
