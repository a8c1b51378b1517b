"""Read a study file with its `KEY=VALUE` overrides, write it back, and square it with a stored run's."""

import copy
import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from silonorm.core.errors import ConfigError
from silonorm.core.files import write_text
from silonorm.core.settings import InvalidSettings, dump_yaml, parse_yaml, read_yaml, validate
from silonorm.nn.settings import is_hub_name
from silonorm.results.model import WEIGHTS_FILE, read_model, require_weights
from silonorm.study.networks import handing_out
from silonorm.study.resolve import ResolvedStudy, resolve
from silonorm.study.schema import DEFAULT_METHOD, FREE_KEYS, Study
from silonorm.study.upgrade import upgraded

_PATH_KEYS = ("simulate.data.path", "model.pretrained")
_EITHER_OR = {"steps": "epochs", "epochs": "steps"}
# A wrong value under these keys leaves nothing sound for further checks to look at.
_DEFINING_KEYS = ("method", "model", "simulate", "sites", "images", "classes")
# A resumed run does not remember these. They are about where it runs, or about this once.
_OF_THE_MOMENT = ("name", "device", "compute.workers", "federation.allow_changed_data")
# What a study that scores a finished model keeps. The rest is the model's, or is about training.
_OF_THE_SITES = {
    "sites",
    "test_sites",
    "simulate",
    "dataset",
    "seed",
    "federation",
    "privacy",
    "device",
    "compute",
}


class ChangedStudy(ConfigError):
    def __init__(self, differences: dict[str, tuple[Any, Any]]) -> None:
        super().__init__(
            f"Cannot resume: {key} was {was!r} and is now {now!r}. Restore it, or start a new run."
            for key, (was, now) in sorted(differences.items())
        )
        self.differences = differences


def load_study(
    path: Path | str | None,
    overrides: Iterable[str] = (),
    *,
    check: Callable[[ResolvedStudy], None] | None = None,
    evaluate: Path | str | None = None,
    like: ResolvedStudy | None = None,
    settle: Callable[[ResolvedStudy], ResolvedStudy] | None = None,
) -> ResolvedStudy:
    """The study in `path`. Paths in the file start from its folder, and those in overrides from here.

    Without a path, every key has its default. With `check`, the files that the study names must exist,
    and one error lists the check's problems with the file's own. With `evaluate`, the study's sites
    only score the model in that folder. A baseline takes from `like` whatever it leaves open of the
    optimiser, the normaliser and the number of steps. What `settle` makes of the study is checked.
    """
    if evaluate:
        resolved = _evaluating(load_study(path, overrides), Path(evaluate))
        if check:
            check(resolved)
        return resolved
    content = {} if path is None else upgraded(read_yaml(Path(path)))
    path = Path(path or "the default study")
    for override in overrides:
        _apply(content, override)
    try:
        study = validate(Study, content, path.parent, str(path), must_exist=check is not None)
    except InvalidSettings as error:
        further = _problems_of_the_rest(content, error, path, check) if check else []
        raise ConfigError(error.problems + further) from error
    try:
        resolved = resolve(study, like=like, imports=check is not None)
    except ConfigError as error:
        raise ConfigError(f"{path}: {problem}" for problem in error.problems) from error
    if settle:
        resolved = settle(resolved)
    if check:
        check(resolved)
    return resolved


def resumed(study: ResolvedStudy, stored: ResolvedStudy) -> ResolvedStudy:
    """The stored study, with what `study` may change. What it leaves to the defaults stays as it was."""
    before, now, stated = stored.identity(), study.identity(), study.stated
    differences = {
        key: (before.get(key), now.get(key))
        for key in stated & (before.keys() | now.keys())
        if before.get(key) != now.get(key) and not (key == "privacy.secure" and stored.sums == study.sums)
    }
    # A section that one study has and the other lacks.
    old, new = stored.model_dump(), study.model_dump()
    for key in stated & {"compression", "simulate"}:
        if (old[key] is None) != (new[key] is None):
            differences[key] = (old[key], new[key])
    if differences:
        raise ChangedStudy(differences)
    kept = [*_OF_THE_MOMENT, *(key for key in (*FREE_KEYS, *_PATH_KEYS) if key in stated)]
    return stored.stating(stated).changed({key: study.value_of(key) for key in kept})


def resumed_from(path: Path, study: ResolvedStudy, strict: bool = True) -> ResolvedStudy:
    """As `resumed`, if a study is stored at `path`. Unless `strict`, that may be another run's."""
    if not path.is_file():
        return study
    with nullcontext() if strict else suppress(ConfigError):
        return resumed(study, load_study(path))
    return study


def stored_study(content: dict[str, Any], source: str) -> ResolvedStudy:
    """From a study's dump within another file."""
    return resolve(validate(Study, upgraded(content), None, source))


def require_same_study(study: ResolvedStudy, stored: dict[str, Any]) -> None:
    before, now = stored_study(stored, "the checkpoint's study").identity(), study.identity()
    # Format 1 left some of a method's settings open, to follow the rounds.
    unsettled = {f"method.{key}" for key, value in stored["method"].items() if value is None}
    unsettled &= {key for key, value in before.items() if value is not None}
    compared = (before.keys() | now.keys()) - unsettled
    if changed := [key for key in compared if before.get(key) != now.get(key)]:
        raise ChangedStudy({key: (before.get(key), now.get(key)) for key in changed})


def _evaluating(study: Study, folder: Path) -> ResolvedStudy:
    """The study's sites and `evaluation:`, for the model in `folder`."""
    description = read_model(folder)[1]
    require_weights(folder, description)
    if description.task != study.task:
        raise ConfigError(
            f"The model in {folder} is for task {description.task}, and the study for {study.task}."
        )
    # Under another split, the model would be tested on its own training patients.
    split = description.evaluation.split if description.evaluation else "by_id"
    reads_files = study.has_label_sheets
    content: dict[str, Any] = study.model_dump(include=_OF_THE_SITES) | {
        "name": f"{study.name[:52]}-evaluation",
        "rounds": 0,
        "task": description.task,
        "method": handing_out(description),
        "model": description.model.model_dump()
        | {"pretrained": (folder / WEIGHTS_FILE).resolve(), "freeze": ()},
        "local": {"batch_size": study.local.batch_size},
        "classes": description.classes,
        "images": (description.file_settings() if reads_files else description.images).model_dump(),
        "evaluation": study.evaluation.model_dump()
        | {"every": 0, "split": split if study.training_sites else "all_test"},
    }
    content["federation"]["participation"] = 1
    if not study.training_sites:
        content |= {"sites": study.site_names, "test_sites": ()}
    return resolve(validate(Study, content, None, "the evaluation"))


def write_study(study: Study, path: Path) -> None:
    """Write every key, defaults too, so that the file means the same to later releases."""
    folder = path.parent.resolve()

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return Path(os.path.relpath(value, folder)).as_posix() if isinstance(value, Path) else value

    write_text(path, dump_yaml(plain(study.model_dump())))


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
    if isinstance(reasons := content.get("reasons"), dict):
        reasons.pop(key, None)


def _problems_of_the_rest(
    content: dict[str, Any], error: InvalidSettings, path: Path, check: Callable[[ResolvedStudy], None]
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
        check(resolve(validate(Study, rest, path.parent, str(path), must_exist=True), imports=True))
    except InvalidSettings:
        return []
    except ConfigError as further:
        return further.problems
    return []
