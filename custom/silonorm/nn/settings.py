"""The study's `model:` key."""

import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from silonorm.core.settings import Arguments, FilePath, Settings, nearest_name, one_or_many

BUILT_IN_MODELS = ("small_cnn", "resnet18", "resnet50", "densenet121")
_CLASS_PATH = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")


def _imagenet_or_file(value: Any, as_file: ValidatorFunctionWrapHandler) -> Any:
    word = str(value).lower()
    if word in ("imagenet", "true", "yes"):
        return "imagenet"
    return None if word in ("false", "no") else as_file(value)


if TYPE_CHECKING:
    Pretrained = Path | Literal["imagenet"]
else:
    Pretrained = Annotated[FilePath, WrapValidator(_imagenet_or_file), PlainSerializer(lambda value: value)]


class ModelSettings(Settings):
    name: str = "small_cnn"
    norm: Literal["batch", "group", "mix"] = "batch"
    groups: int = Field(2, ge=1)
    # (α_b, α_g) for `norm: mix`. auto: (0.1, 0.9), or what fedadp makes of the sites' batch sizes.
    alpha: tuple[float, float] | Literal["auto", "learn"] = "auto"
    stem: Literal["standard", "small"] = "standard"
    # A weights file, which only the server reads, or `imagenet` for torchvision's download.
    pretrained: Pretrained | None = None
    # Modules whose parameters are not trained. Their BN statistics still follow the data.
    freeze: Annotated[tuple[str, ...], BeforeValidator(one_or_many)] = ()
    # Keyword arguments for the class.
    arguments: Arguments = {}

    @property
    def is_built_in(self) -> bool:
        return self.name in BUILT_IN_MODELS

    @field_validator("name")
    @classmethod
    def _known_or_importable(cls, name: str) -> str:
        if name not in BUILT_IN_MODELS and not _CLASS_PATH.fullmatch(name):
            raise ValueError(
                f"unknown model {name!r}. {nearest_name(name, list(BUILT_IN_MODELS))} "
                "Name your own as package.module:Name."
            )
        return name

    @field_validator("alpha", mode="before")
    @classmethod
    def _two_weights_or_a_word(cls, alpha: Any) -> Any:
        if isinstance(alpha, str) and alpha.strip().lower() in ("auto", "learn"):
            return alpha.strip().lower()
        with suppress(TypeError, ValueError):
            of_batch, of_group = map(float, alpha.strip("()").split(",") if isinstance(alpha, str) else alpha)
            if 0 <= of_batch <= 1 and 0 <= of_group <= 1 and of_batch + of_group > 0:
                return of_batch, of_group
        raise ValueError(
            f"{alpha!r} is not auto, learn, or the weights of BN and GN, as in [0.1, 0.9]: each from 0 to 1, "
            "and not both 0."
        )

    @model_validator(mode="after")
    def _alpha_needs_a_mix(self) -> Self:
        if self.alpha != "auto" and self.norm != "mix":
            raise ValueError(f"alpha goes with norm: mix, not {self.norm}.")
        return self
