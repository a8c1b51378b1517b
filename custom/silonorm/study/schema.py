"""Every key of a study file. docs/study-file.md describes them for users."""

import hashlib
import json
import operator
import re
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from silonorm.core.settings import Settings
from silonorm.data.images.settings import ImageSettings
from silonorm.data.simulation.settings import MAX_SITES, SimulateSettings
from silonorm.methods import METHODS, Method
from silonorm.nn.settings import ModelSettings
from silonorm.privacy.settings import PrivacySettings
from silonorm.tasks.settings import EvaluationSettings
from silonorm.training.augmentation import Augmentation

STUDY_FORMAT = 1
DEFAULT_METHOD = "bn_scaffold"
DEFAULT_STEPS = 10

# Keys that may differ between a run and its resumption, or between the server's study and a site's.
_FREE_KEYS = (
    "format",
    "name",
    "rounds",
    "device",
    "compute.threads",
    "compute.workers",
    "federation.round_timeout",
    "federation.min_sites",
    "simulate.checkpoint_seconds",
)

if TYPE_CHECKING:
    AnyMethod = Method
else:
    AnyMethod = Annotated[reduce(operator.or_, METHODS.values()), Field(discriminator="name")]


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}", name):
        raise ValueError(f"{name!r} also names a folder, so use up to 63 letters, digits, '-' and '_'.")
    return name


def _not_reserved(name: str) -> str:
    if name.lower() in ("server", "cross_site"):
        raise ValueError(f"{name!r} is reserved. Give the site another name.")
    return name


Name = Annotated[str, AfterValidator(_plain_name)]


class LocalSettings(Settings):
    """A site's training in one round."""

    steps: int | None = Field(None, ge=1, le=1_000_000)
    epochs: int | None = Field(None, ge=1, le=10_000)
    batch_size: int = Field(32, ge=1)
    optimizer: Literal["sgd", "adam"] = "sgd"
    lr: float = Field(0.05, gt=0)
    momentum: float = Field(0.0, ge=0, lt=1)
    weight_decay: float = Field(0.0, ge=0)
    warmup_rounds: int = Field(5, ge=0)
    schedule: Literal["cosine", "step", "constant"] = "cosine"
    # The largest norm of a step's gradient, after any correction.
    clip: float | None = Field(None, gt=0)
    augment: Augmentation = "none"
    balance: Literal["none", "weights", "sampling"] = "none"

    @model_validator(mode="before")
    @classmethod
    def _steps_unless_epochs(cls, content: Any) -> Any:
        if isinstance(content, dict) and content.get("steps") is None and content.get("epochs") is None:
            return content | {"steps": DEFAULT_STEPS}
        return content

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both.")
        if self.optimizer == "adam" and self.momentum:
            raise ValueError("momentum is for the sgd optimizer; adam has its own.")
        return self


class FederationSettings(Settings):
    # The share of the sites that is drawn for each round.
    participation: float = Field(1.0, gt=0, le=1)
    weights: Literal["samples", "equal"] = "samples"
    # None: every site that is asked must reply.
    min_sites: int | None = Field(None, ge=1)
    # Seconds to wait for the replies to one request.
    round_timeout: float = Field(3600, gt=0)


class ComputeSettings(Settings):
    # None: the machine's cores, shared among the sites of a round.
    threads: int | None = Field(None, ge=1, le=1024)
    precision: Literal["float32", "bfloat16"] = "float32"
    # None: on for the built-in models.
    channels_last: bool | None = None
    # Threads that read batches ahead. None: 2 with a GPU, where the CPU is free, and otherwise none.
    workers: int | None = Field(None, ge=0, le=64)


class Study(Settings):
    format: int = STUDY_FORMAT
    name: Name
    method: AnyMethod
    model: ModelSettings = ModelSettings()
    rounds: int = Field(60, ge=1, le=999_999)
    local: LocalSettings = LocalSettings()
    seed: int = Field(0, ge=0)
    simulate: SimulateSettings | None = None
    sites: tuple[Annotated[Name, AfterValidator(_not_reserved)], ...] | None = Field(
        None, min_length=1, max_length=MAX_SITES
    )
    # The name under which the sites know the data that this study asks for.
    dataset: Name | None = None
    classes: tuple[str, ...] | None = Field(None, min_length=2)
    images: ImageSettings = ImageSettings()
    federation: FederationSettings = FederationSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    privacy: PrivacySettings | None = None
    device: str = "auto"
    compute: ComputeSettings = ComputeSettings()

    @property
    def site_names(self) -> tuple[str, ...]:
        return self.simulate.site_names if self.simulate else self.sites or ()

    @property
    def sites_per_round(self) -> int:
        return max(1, round(self.federation.participation * len(self.site_names)))

    @property
    def training_sites(self) -> tuple[str, ...]:
        return self.site_names[:1] if self.method.pools_data else self.site_names

    def identity(self) -> dict[str, Any]:
        """The keys that decide the result, as `a.b: value`. Paths count as equal, since files move."""
        return {key: value for key, value in _flat(self.model_dump()).items() if key not in _FREE_KEYS}

    def fingerprint(self) -> str:
        return hashlib.sha256(
            json.dumps([self.rounds, self.identity()], sort_keys=True).encode()
        ).hexdigest()[:16]

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        content = {key: value for key, value in content.items() if value is not None or key not in _SECTIONS}
        for key in ("method", "model"):
            if isinstance(content.get(key), str):
                content[key] = {"name": content[key]}
        method = content.setdefault("method", {})
        if isinstance(method, dict):
            method = content["method"] = {"name": DEFAULT_METHOD} | method
        name = str(method["name"] if isinstance(method, dict) else getattr(method, "name", ""))
        content.setdefault("name", name if name in METHODS else DEFAULT_METHOD)
        if name in METHODS and METHODS[name].norm:
            content["model"] = _with_norm(content.get("model", {}), METHODS[name].norm)
        if isinstance(method, dict) and "alpha" in method and name in METHODS and METHODS[name].norm:
            raise ValueError("method.alpha belongs to the model's layers. Write it as model.alpha.")
        if content.get("sites") is None:
            content.setdefault("simulate", {})
        return content

    @field_validator("format")
    @classmethod
    def _known_format(cls, number: int) -> int:
        if not 1 <= number <= STUDY_FORMAT:
            raise ValueError(f"this silonorm reads study files up to format {STUDY_FORMAT}, not {number}.")
        return number

    @field_validator("sites", "classes")
    @classmethod
    def _no_repeats(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if names and len(set(names)) < len(names):
            raise ValueError(f"{next(name for name in names if names.count(name) > 1)!r} is listed twice.")
        return names

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
            raise ValueError(f"{device!r} is not auto, cpu, cuda, cuda:N or mps.")
        return device

    @model_validator(mode="after")
    def _norm_suits_the_method(self) -> Self:
        if self.method.norm not in (None, self.model.norm):
            raise ValueError(
                f"method {self.method.name} turns BN layers into norm: {self.method.norm}, but model.norm is "
                f"{self.model.norm}. Leave model.norm out."
            )
        return self

    @model_validator(mode="after")
    def _simulated_or_real(self) -> Self:
        if self.simulate and self.sites:
            raise ValueError(
                "give `simulate` or `sites`, not both. The number of simulated sites is simulate.sites."
            )
        return self


_SECTIONS = ("name", "method", "model", "local", "simulate", "images", "federation", "evaluation", "compute")


def _with_norm(model: Any, norm: str | None) -> Any:
    """`norm: batch` leaves a network's BN layers in place, for the method to convert."""
    if isinstance(model, ModelSettings):
        model = model.model_dump()
    if isinstance(model, dict) and model.get("norm", "batch") == "batch":
        return model | {"norm": norm}
    return model


def _flat(content: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in content.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = "a file" if isinstance(value, Path) else value
    return flat
