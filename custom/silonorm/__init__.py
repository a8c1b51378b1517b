"""Train BatchNorm networks across hospitals whose data differ.

The names in `__all__` are the whole Python API. They load on first use, so that the command's help needs
neither torch nor nvflare.
"""

import importlib
from typing import TYPE_CHECKING, Any

from silonorm.core.errors import ConfigError, DataError, RunError, SilonormError
from silonorm.version import VERSION as __version__

if TYPE_CHECKING:
    from silonorm.api import check, cohort, evaluate, job, predict, rehearse, report, run
    from silonorm.auditing.run import audit
    from silonorm.comparing.runner import compare
    from silonorm.inference.export import Scorer, export
    from silonorm.inference.predict import preprocess
    from silonorm.methods.own_loop import BNScaffoldSite, add_variates
    from silonorm.results.model import load_model

__all__ = ["ConfigError", "DataError", "RunError", "SilonormError", "__version__"]
# Each does what the command of its name does.
__all__ += ["audit", "check", "cohort", "compare", "evaluate", "export", "job", "predict", "rehearse"]
__all__ += ["report", "run"]
# For a trained model, and for a training loop of the user's own.
__all__ += ["BNScaffoldSite", "Scorer", "add_variates", "load_model", "preprocess"]

# Of the names that are not in `api`.
_MODULES = {
    "BNScaffoldSite": "methods.own_loop",
    "Scorer": "inference.export",
    "add_variates": "methods.own_loop",
    "audit": "auditing.run",
    "compare": "comparing.runner",
    "export": "inference.export",
    "load_model": "results.model",
    "preprocess": "inference.predict",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'silonorm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"silonorm.{_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
