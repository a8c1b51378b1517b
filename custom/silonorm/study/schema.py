"""Every key of a study file. docs/study-file.md describes them for users."""

import hashlib
import json
import operator
import re
from collections.abc import Container, Iterable, Iterator
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import torch
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from silonorm.core.plugins import is_plugin, or_plugin
from silonorm.core.process import available_cores
from silonorm.core.seeds import random_stream
from silonorm.core.settings import Settings, listed
from silonorm.data.case import TaskName
from silonorm.data.images.settings import ImageSettings
from silonorm.data.simulate.settings import MAX_SITES, SimulateSettings
from silonorm.methods import METHODS, Method
from silonorm.methods.base import OutsideMethod
from silonorm.methods.baselines import Centralized
from silonorm.methods.lockstep import Lockstep
from silonorm.methods.low_rank import CompressionSettings, LowRankLockstep
from silonorm.methods.plan import Kind
from silonorm.nn.settings import ModelSettings
from silonorm.privacy.policy import SMALLEST_COHORT, NoiseSettings, PrivacySettings
from silonorm.study.defaults import filled_in, spelled_out, task_name, with_defaults
from silonorm.study.upgrade import STUDY_FORMAT
from silonorm.tasks import TASKS
from silonorm.tasks.settings import EvaluationSettings
from silonorm.tasks.task import Task
from silonorm.training.device import Machine
from silonorm.training.settings import DEFAULT_ROUNDS, ComputeSettings, LocalSettings, ServerSettings

# Keys that may differ between a run and its resumption, or between the server's study and a site's.
FREE_KEYS = (
    "format",
    "name",
    "rounds",
    "device",
    "compute.threads",
    "compute.workers",
    "federation.round_timeout",
    "federation.min_sites",
    "federation.allow_changed_data",
    "simulate.checkpoint_seconds",
    "evaluation.subgroups",
    "evaluation.age_bands",
)

if TYPE_CHECKING:
    AnyMethod = Method | OutsideMethod
else:
    AnyMethod = Annotated[
        reduce(operator.or_, METHODS.values()), Field(discriminator="name"), *or_plugin(OutsideMethod)
    ]


def _plain_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}", name):
        raise ValueError(f"{name!r} also names a folder, so use up to 63 letters, digits, '-' and '_'.")
    return name


def _not_reserved(name: str) -> str:
    if name.lower() in ("server", "cross_site"):
        raise ValueError(f"{name!r} is reserved. Give the site another name.")
    return name


Name = Annotated[str, AfterValidator(_plain_name)]
DataSetName = Annotated[str, AfterValidator(lambda name: name if is_plugin(name) else _plain_name(name))]


class FederationSettings(Settings):
    # The share of the sites that is drawn for each round.
    participation: float = Field(1.0, gt=0, le=1)
    weights: Literal["samples", "equal"] = "samples"
    # None: every site that is asked must reply.
    min_sites: int | None = Field(None, ge=1)
    # Seconds to wait for the replies to one request.
    round_timeout: float = Field(3600, gt=0)
    # On resuming: go on although a site's images, labels or splits have changed. The results then say so.
    allow_changed_data: bool = False


class Study(Settings):
    format: int = STUDY_FORMAT
    name: Name
    task: Annotated[TaskName, BeforeValidator(task_name)] = "classification"
    method: AnyMethod
    model: ModelSettings = ModelSettings()
    # 0: see `silonorm.study.evaluation_only`.
    rounds: int = Field(DEFAULT_ROUNDS, ge=0, le=999_999)
    local: LocalSettings = LocalSettings()
    server: ServerSettings = ServerSettings()
    compression: CompressionSettings | None = None
    seed: int = Field(0, ge=0)
    simulate: SimulateSettings | None = None
    sites: tuple[Annotated[Name, AfterValidator(_not_reserved)], ...] | None = Field(
        None, min_length=1, max_length=MAX_SITES
    )
    # Real sites that only test the final model. They need not be under `sites` too.
    test_sites: Annotated[
        tuple[Annotated[Name, AfterValidator(_not_reserved)], ...], BeforeValidator(listed)
    ] = Field((), max_length=MAX_SITES)
    # The name under which the sites know the data that this study asks for.
    dataset: DataSetName | None = None
    classes: Annotated[tuple[str, ...] | None, BeforeValidator(lambda names: names and listed(names))] = None
    images: ImageSettings = ImageSettings()
    federation: FederationSettings = FederationSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    privacy: PrivacySettings | None = None
    device: str = "auto"
    compute: ComputeSettings = ComputeSettings()

    _stated: frozenset[str] = PrivateAttr(frozenset())
    _overruled: tuple[str, ...] = PrivateAttr(())

    @property
    def stated(self) -> frozenset[str]:
        """The sections and keys that its author gave, as `a` and `a.b`. The rest are defaults."""
        return self._stated

    @property
    def overruled(self) -> tuple[str, ...]:
        """The keys of `local:` that the author gave, and for which `server:` names another value."""
        return self._overruled

    def stating(self, keys: Iterable[str]) -> Self:
        study = self.model_copy()
        study._stated = frozenset(keys)
        return study

    def __eq__(self, other: object) -> bool:
        """Whether a value was stated or is a default makes no difference."""
        return isinstance(other, Study) and vars(self) == vars(other)

    @property
    def site_names(self) -> tuple[str, ...]:
        if self.simulate:
            return self.simulate.site_names
        return tuple(dict.fromkeys([*(self.sites or ()), *self.test_sites]))

    @property
    def training_sites(self) -> tuple[str, ...]:
        return tuple(name for name in self.site_names if name not in self.test_sites)

    @property
    def has_label_sheets(self) -> bool:
        return self.simulate.data.kind == "sheet" if self.simulate else not is_plugin(self.dataset or "")

    def trains(self, site: str) -> bool:
        return bool(self.rounds) and site not in self.test_sites

    @property
    def sites_per_round(self) -> int:
        return max(1, round(self.federation.participation * len(self.training_sites)))

    def planned_sites(self, round_number: int) -> list[str]:
        sites = list(self.trainers)
        order = random_stream(self.seed, "participation", round_number).permutation(len(sites))
        return [sites[position] for position in sorted(order[: self.sites_per_round])]

    @property
    def smallest_cohort(self) -> int:
        return self.federation.min_sites or self.sites_per_round

    @property
    def secure(self) -> bool:
        """Pooled training sends nothing, so it can stand beside secure methods as their baseline."""
        return bool(self.privacy and self.privacy.secure) and not isinstance(self.method, Centralized)

    def obstacle_to_secure_sums(self, method: Method) -> str | None:
        """Why real sites do not mask their updates by default."""
        plan, name = method.plan(), self.method.name
        if not plan.leaving or plan.first_of(Kind.PER_IMAGE, Kind.IMAGES):
            return f"what method {name} sends is no sum"
        if plan.has_own_parts:
            return f"the sites of method {name} can each fill another part of the sum"
        if self.sites_per_round < SMALLEST_COHORT:
            return f"it needs {SMALLEST_COHORT} sites in a round, and the study has {self.sites_per_round}"
        if self.smallest_cohort < SMALLEST_COHORT:
            return f"it needs {SMALLEST_COHORT} sites, and federation.min_sites is {self.smallest_cohort}"
        return None

    @property
    def noise(self) -> NoiseSettings | None:
        has_any = self.privacy and self.privacy.noise_multiplier is not None
        return NoiseSettings.model_construct(**vars(self.privacy)) if has_any else None

    @property
    def shares_noise(self) -> bool:
        """Only a single step's gradient is linear in the noise. Later steps would start from too little."""
        return self.secure and isinstance(self.method, Lockstep) and bool(self.noise and self.noise.is_dp_sgd)

    @property
    def trainers(self) -> dict[str, tuple[str, ...]]:
        """The sites that train, each with the sites whose data it has."""
        names = self.training_sites
        return (
            dict.fromkeys(names[:1], names)
            if isinstance(self.method, Centralized)
            else {name: (name,) for name in names}
        )

    @property
    def threads(self) -> int:
        """Of each site. The same in every engine, because the thread count changes how sums are rounded."""
        return self.compute.threads or max(
            1, available_cores() // min(self.sites_per_round, len(self.trainers) or 1)
        )

    @property
    def loaded_method(self) -> Method:
        """This imports a method from another package, so a site asks for it only if its policy allows."""
        method = self.method.load() if isinstance(self.method, OutsideMethod) else self.method
        if self.compression and isinstance(self.method, Lockstep):
            method = LowRankLockstep.of_rank(self.compression.rank)
        return method.fitted(self.model)

    @property
    def loaded_task(self) -> Task:
        own_loss = None if isinstance(self.local.loss, str) else self.local.loss
        return TASKS[self.task](self.evaluation, own_loss, simulated=self.simulate is not None)

    def machine(self, device: torch.device) -> Machine:
        # A user's module may call .view(), which channels-last tensors refuse.
        wanted = self.model.is_built_in if self.compute.channels_last is None else self.compute.channels_last
        return Machine(device, self.compute.model_copy(update={"channels_last": wanted}))

    def identity(self) -> dict[str, Any]:
        """The keys that decide the result, as `a.b: value`. Paths count as equal, since files move."""
        return {key: value for key, value in _flat(self.model_dump()).items() if key not in FREE_KEYS}

    def fingerprint(self, keys: Container[str] | None = None) -> str:
        """Of all that decides the result, or of those among `keys`."""
        deciding = self.identity() | {"rounds": self.rounds}
        chosen = {key: value for key, value in deciding.items() if keys is None or key in keys}
        return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:16]

    @field_serializer("server", mode="wrap")
    def _no_idle_server(self, server: ServerSettings, dump: SerializerFunctionWrapHandler) -> Any:
        return None if server == ServerSettings() else dump(server)

    @model_validator(mode="wrap")
    @classmethod
    def _settled(cls, content: Any, checked: ModelWrapValidatorHandler[Self]) -> Self:
        """Every choice is made here, so that a study that is written out leaves none to its reader."""
        if not isinstance(content, dict):
            return checked(content)
        stated = spelled_out(content)
        typed, content = _flat(content), filled_in(stated)
        is_real = content.get("simulate") is None
        if is_real or "privacy" in content:
            study = checked(with_defaults(content, {"privacy.secure": True}))
            # Reading a study imports no plug-in, so `load_study` asks such a method later.
            method = Method() if isinstance(study.method, OutsideMethod) else study.loaded_method
            is_secure = is_real and not study.obstacle_to_secure_sums(method)
            content = with_defaults(content, {"privacy.secure": is_secure})
        study = checked(content)
        # Where null stands for a default, it states nothing.
        kept = _flat(stated)
        blank = {key for key, value in kept.items() if value is None}
        filled = {key for key, value in _flat(study.model_dump()).items() if value is not None}
        study._stated = frozenset(_paths(stated)) - (blank & filled)
        study._overruled = tuple(
            key for key in typed if key.startswith("local.") and kept.get(key) != typed[key]
        )
        return study

    @field_validator("format")
    @classmethod
    def _known_format(cls, number: int) -> int:
        if not 1 <= number <= STUDY_FORMAT:
            raise ValueError(f"this silonorm reads study files up to format {STUDY_FORMAT}, not {number}.")
        return STUDY_FORMAT

    @field_validator("sites", "test_sites", "classes")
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

    @field_validator("classes")
    @classmethod
    def _enough_classes(cls, names: tuple[str, ...] | None, info: ValidationInfo) -> tuple[str, ...] | None:
        if names is not None and len(names) < (1 if info.data.get("task") == "multilabel" else 2):
            raise ValueError("give two names or more, as in [benign, malignant]. Only multilabel takes one.")
        return names

    @model_validator(mode="after")
    def _simulated_or_real(self) -> Self:
        if self.simulate and self.sites:
            raise ValueError(
                "give `simulate` or `sites`, not both. The number of simulated sites is simulate.sites."
            )
        if self.simulate and self.test_sites:
            raise ValueError("test_sites are real sites, so the study needs `sites` and not `simulate`.")
        only_hands_out = self.method.name in ("fedavg", "silobn") and isinstance(self.model.pretrained, Path)
        if not self.rounds and not only_hands_out:
            raise ValueError(
                "rounds is 0. Give 1 or more, or score a finished model with --evaluate MODEL_DIR."
            )
        return self


def _paths(content: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in content.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _paths(value, f"{prefix}{key}.")


def _flat(content: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in content.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = "a file" if isinstance(value, Path) else value
    return flat
