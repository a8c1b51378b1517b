"""A method from another package. Reading a study never imports it: a site first reads its policy."""

from typing import Any

from pydantic import ConfigDict, TypeAdapter, model_validator

from silonorm.core.errors import ConfigError
from silonorm.core.plugins import resolve
from silonorm.core.settings import Arguments, Settings, validate
from silonorm.methods.base import Method


class OutsideMethod(Settings):
    """Its other keys are the method's settings, which are checked once it is loaded."""

    model_config = ConfigDict(extra="allow")

    name: str

    @model_validator(mode="before")
    @classmethod
    def _typed_as_yaml_has_them(cls, content: Any) -> Any:
        return TypeAdapter(Arguments).validate_python(content)

    def load(self) -> Method:
        found = resolve(self.name, "method.name")
        if not (isinstance(found, type) and issubclass(found, Method)):
            raise ConfigError(f"method.name: {self.name} is not a subclass of silonorm.extend.Method.")
        method = validate(found, self.model_extra or {}, None, f"method {self.name}")
        return method.model_copy(update={"name": self.name})
