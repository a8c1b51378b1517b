"""The base of every typed setting, and the one reader of the YAML files that users type."""

import codecs
import difflib
import os
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo
from pydantic_core import ErrorDetails

from silonorm.core.errors import ConfigError

MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 32


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True, protected_namespaces=()
    )


def one_or_many(value: object) -> object:
    """For a key that takes a list: one value stands for a list of one, and null for none."""
    if value is None:
        return ()
    return value if isinstance(value, list | tuple | dict) else (value,)


def _forward_slashes(value: object) -> object:
    return value.strip().replace("\\", "/") if isinstance(value, str) else value


def _from_the_file(path: Path, info: ValidationInfo) -> Path:
    context = info.context or {}
    if context.get("base") is not None:
        path = Path(os.path.normpath(Path(context["base"]).resolve() / path.expanduser()))
    if context.get("must_exist") and not path.exists():
        raise ValueError(f"{path} does not exist. Paths are relative to the file that holds them.")
    return path


# A path as typed in a file: relative to that file.
FilePath = Annotated[Path, BeforeValidator(_forward_slashes), AfterValidator(_from_the_file)]

SettingsT = TypeVar("SettingsT", bound=BaseModel)


class _TextLoader(yaml.BaseLoader):
    """Reads each scalar as text and leaves its type to the settings, so `007` and `no` stay as typed."""

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value in ("", "~", "null", "Null", "NULL")
        return None if is_null else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be text", problem_mark=key_node.start_mark)
            key, value = key_node.value, self.construct_object(value_node, deep=True)
            if key in own:
                problem = f"the key {key!r} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
            if key == "<<" and isinstance(value, dict):
                merged.update(value)
            else:
                own[key] = value
        return merged | own


def parse_yaml(text: str, source: str) -> Any:
    try:
        documents = [document for document in yaml.load_all(text, _TextLoader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in (error.problem or "") else ""
        raise ConfigError(f"{source}{line}: not valid YAML: {error.problem}.{hint}") from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{source} is not a YAML text file: {str(error).splitlines()[0]}.") from error
    except RecursionError as error:
        raise ConfigError(f"{source} nests more than {MAX_DEPTH} levels deep.") from error
    if len(documents) > 1:
        raise ConfigError(f"{source} holds {len(documents)} YAML documents. Keep one.")
    content = documents[0] if documents else None
    # Aliases let a small file stand for a huge one.
    for count, depth in enumerate(_depths(content, 0)):
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise ConfigError(f"{source} holds more than {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
    return content


def _depths(value: Any, depth: int) -> Iterator[int]:
    yield depth
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _depths(child, depth + 1)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    if len(raw) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than the 1 MiB limit for a settings file.")
    # Text pasted from a page or a document often has no-break spaces where spaces were typed.
    content = parse_yaml(_decode(raw).rstrip("\x1a").replace("\xa0", " "), str(path))
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold `key: value` lines.")
    return content


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


class InvalidSettings(ConfigError):
    """`keys` holds, for each problem, the keys that lead to it and whether the last one is unknown."""

    def __init__(self, problems: Iterable[str], keys: list[tuple[list[str], bool]]) -> None:
        super().__init__(problems)
        self.keys = keys


def validate(
    kind: type[SettingsT],
    content: Mapping[str, Any],
    base: Path | None,
    source: str,
    must_exist: bool = False,
) -> SettingsT:
    """Build settings, or raise a `ConfigError` with every problem. Relative paths start from `base`."""
    try:
        return kind.model_validate(content, context={"base": base, "must_exist": must_exist})
    except ValidationError as error:
        problems = dict.fromkeys(f"{source}: {_explain(kind, problem)}" for problem in error.errors())
        keys = [(_locate(kind, e["loc"])[0], e["type"] == "extra_forbidden") for e in error.errors()]
        raise InvalidSettings(problems, keys) from error


def nearest_name(name: str, valid: list[str]) -> str:
    """A sentence that offers the closest valid name, or all of them."""
    close = difflib.get_close_matches(name.lower(), valid, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(valid)}."


def _explain(root: type[BaseModel], problem: ErrorDetails) -> str:
    keys, siblings = _locate(root, problem["loc"])
    key = ".".join(keys)
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key!r}. {nearest_name(keys[-1], siblings)}"
    if problem["type"] == "missing":
        return f"{key} is required."
    if problem["type"] == "union_tag_invalid":
        context = problem["ctx"]
        valid = [tag.strip(" '") for tag in context["expected_tags"].split(",")]
        return f"{key}: unknown name {context['tag']!r}. {nearest_name(context['tag'], valid)}"
    if problem["type"] == "value_error":
        message = problem["msg"].removeprefix("Value error, ")
        return f"{key}: {message}" if key else message
    expected = problem["msg"].removeprefix("Input ").split(", unable to")[0]
    if problem["type"] in ("model_type", "model_attributes_type", "dict_type"):
        expected = "should hold `key: value` pairs"
    found = "empty" if problem["input"] is None else repr(problem["input"])[:80]
    return f"{key} is {found}, but {'it ' if expected.startswith('should') else ''}{expected}."


def _locate(root: type[BaseModel], location: tuple[int | str, ...]) -> tuple[list[str], list[str]]:
    """The keys as the user typed them, without pydantic's union tags, and the valid keys beside the last."""
    keys: list[str] = []
    siblings: list[str] = []
    choices: list[Any] = [root]
    for part in location:
        models = [choice for choice in choices if isinstance(choice, type) and issubclass(choice, BaseModel)]
        if len(choices) > 1:
            choices = [m for m in models if part in (f.default for f in m.model_fields.values())][:1]
            continue
        keys.append(str(part))
        fields = models[0].model_fields if models else {}
        siblings = list(fields)
        choices = _alternatives(fields[part].annotation) if part in fields and isinstance(part, str) else []
    return keys, siblings


def _alternatives(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, types.UnionType):
        return [kind for argument in get_args(annotation) for kind in _alternatives(argument)]
    return [] if annotation is type(None) else [annotation]
