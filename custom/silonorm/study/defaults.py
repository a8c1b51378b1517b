"""What a study file leaves out, where that depends on its other keys.

These work on the file's content, before it is checked. What is malformed is left for the schema to explain.
"""

import re
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from silonorm.core.plugins import is_plugin
from silonorm.methods import METHODS, Method, one_optimizer
from silonorm.methods.one_optimizer import given
from silonorm.methods.plan import NEEDS_BATCH_STATISTICS, Kind
from silonorm.nn.settings import ModelSettings
from silonorm.tasks.settings import SELECTABLE

DEFAULT_METHOD = "bn_scaffold"
# Chosen on training loss and validation data: see docs/results/defaults.md.
DEFAULT_CLIP = 5.0

Content = dict[str, Any]

# For these, null means the same as leaving them out.
_SECTIONS = {"name", "method", "model", "local", "server", "simulate", "images", "federation", "evaluation"}
_SECTIONS |= {"compute", "privacy"}


def task_name(name: object) -> object:
    return re.sub(r"[\s_-]", "", name).lower() if isinstance(name, str) else name


def spelled_out(content: Content) -> Content:
    """Only what the file states, with each key in its one place."""
    content = {key: value for key, value in content.items() if value is not None or key not in _SECTIONS}
    for key in ("method", "model"):
        if isinstance(content.get(key), str):
            content[key] = {"name": content[key]}
    if (method := METHODS.get(_method_name(content))) and method.has_one_optimizer(content):
        return one_optimizer.under_local(content)
    return content


def filled_in(stated: Content) -> Content:
    name = _method_name(stated)
    own_name = re.sub(r".*:_*", "", name).lower() if name in METHODS or is_plugin(name) else DEFAULT_METHOD
    content = {"name": own_name, "local": {}} | stated
    has_noise = given(content, "privacy.noise_multiplier") is not None
    if has_noise and not _allows_dp_sgd(content):
        content = with_defaults(content, {"privacy.unit": "site"})
    if has_noise and given(content, "privacy.unit") != "site":
        content = _for_dp_sgd(content)
    elif isinstance(content["local"], dict):
        content["local"] = {"clip": DEFAULT_CLIP} | content["local"]
    content = _for_method(with_defaults(content, {"method.name": DEFAULT_METHOD}))
    if content.get("sites") is None and not content.get("test_sites"):
        content.setdefault("simulate", {})
    return _for_task(content, str(task_name(content.get("task"))))


def with_defaults(content: Content, defaults: Content) -> Content:
    """`defaults` are by `key` or `section.key`."""
    content = dict(content)
    for path, value in defaults.items():
        key, _, inner = path.partition(".")
        if not inner:
            content.setdefault(key, value)
        elif isinstance(section := content.get(key, {}), dict) and section.get(inner) is None:
            content[key] = section | {inner: value}
    return content


def _method_name(content: Content) -> str:
    method = content.get("method", {})
    return str(
        method.get("name", DEFAULT_METHOD) if isinstance(method, dict) else getattr(method, "name", "")
    )


def _needs_batch_statistics(method: Method) -> bool:
    return bool(method.norm or NEEDS_BATCH_STATISTICS & set(method.plan().needs))


def _allows_dp_sgd(content: Content) -> bool:
    """As far as the file's own keys tell. Otherwise the noise goes on the site's whole update."""
    if given(content, "model.norm") in ("batch", "mix") or given(content, "local.balance") == "sampling":
        return False
    if "method" not in content or not (kind := METHODS.get(_method_name(content))):
        return True
    with suppress(ValidationError):
        method = kind.model_validate(content["method"])
        return not (_needs_batch_statistics(method) or method.plan().first_of(Kind.MEAN))
    return True


def _for_dp_sgd(content: Content) -> Content:
    """It has no default clip, since the norm of a step's gradient is mostly the noise's."""
    # The default method, without its part for batch statistics.
    content = {"method": {"name": "scaffold"}} | content
    # In a split by class, one patient could move others into training or out of it.
    defaults = {"evaluation.split": "by_id"}
    if not ((kind := METHODS.get(_method_name(content))) and _needs_batch_statistics(kind())):
        defaults["model.norm"] = "reference"
    return with_defaults(content, defaults)


def _for_method(content: Content) -> Content:
    if not (method := METHODS.get(_method_name(content))):
        return content
    content = with_defaults(content, method.defaults(content))
    if not method.norm:
        return content
    if isinstance(content["method"], dict) and "alpha" in content["method"]:
        raise ValueError("method.alpha belongs to the model's layers. Write it as model.alpha.")
    return content | {"model": _with_norm(content.get("model", {}), method.norm)}


def _for_task(content: Content, task: str) -> Content:
    if task not in ("multilabel", "segmentation"):
        return content
    defaults: Content = {"evaluation.select_by": SELECTABLE[task][0]}
    if task == "segmentation":
        defaults["model.name"] = "unet"
    if isinstance(simulate := content.get("simulate"), dict):
        defaults |= {"simulate.partition": {"kind": "iid"}}
        if task == "segmentation" and isinstance(data := simulate.get("data") or {}, dict):
            content = content | {"simulate": simulate | {"data": {"kind": "shapes"} | data}}
    return with_defaults(content, defaults)


def _with_norm(model: Any, norm: str) -> Any:
    """`norm: batch` leaves a network's BN layers in place, for the method to convert."""
    if isinstance(model, ModelSettings):
        model = model.model_dump()
    if isinstance(model, dict) and model.get("norm", "batch") not in ("batch", norm):
        raise ValueError(
            f"the method turns BN layers into norm: {norm}, but model.norm is {model['norm']}. "
            "Leave model.norm out."
        )
    return model | {"norm": norm} if isinstance(model, dict) else model
