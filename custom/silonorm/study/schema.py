"""Every key of a study file. docs/study-file.md describes them for users."""

import hashlib
import json
import operator
import re
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import torch
from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from silonorm.core.cores import available_cores
from silonorm.core.plugins import is_plugin, or_plugin
from silonorm.core.seeds import random_stream
from silonorm.core.settings import Settings, listed
from silonorm.data.cases import TaskName
from silonorm.data.images.settings import ImageSettings
from silonorm.data.simulation.settings import MAX_SITES, SimulateSettings
from silonorm.methods import METHODS, Method
from silonorm.methods.centralized import Centralized
from silonorm.methods.lockstep import Lockstep
from silonorm.methods.lockstep_low_rank import LowRankLockstep
from silonorm.methods.outside import OutsideMethod
from silonorm.nn.settings import ModelSettings
from silonorm.privacy.settings import NoiseSettings, PrivacySettings
from silonorm.tasks.by_name import TASKS
from silonorm.tasks.settings import SELECTABLE, EvaluationSettings
from silonorm.tasks.task import Task
from silonorm.training.devices import Machine
from silonorm.training.settings import ComputeSettings, LocalSettings, Recipe, ServerSettings
from silonorm.uplink.low_rank import CompressionSettings

STUDY_FORMAT = 1
DEFAULT_METHOD = "bn_scaffold"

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


def _task_name(name: object) -> object:
    return re.sub(r"[\s_-]", "", name).lower() if isinstance(name, str) else name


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
    task: Annotated[TaskName, BeforeValidator(_task_name)] = "classification"
    method: AnyMethod
    model: ModelSettings = ModelSettings()
    # 0: see `silonorm.study.evaluation_only`.
    rounds: int = Field(60, ge=0, le=999_999)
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
    classes: tuple[str, ...] | None = Field(None, min_length=2)
    images: ImageSettings = ImageSettings()
    federation: FederationSettings = FederationSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    privacy: PrivacySettings | None = None
    device: str = "auto"
    compute: ComputeSettings = ComputeSettings()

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
    def optimizer(self) -> Recipe:
        """Of a method that has only one."""
        return self.server.over(self.local.recipe)

    @property
    def local_as_run(self) -> LocalSettings:
        """Where there is one optimiser, the schedule is of its rate."""
        has_one = self.loaded_method.plan().one_optimizer
        return self.local.model_copy(update={"lr": self.optimizer.lr}) if has_one else self.local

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
        content.setdefault(
            "name",
            re.sub(r".*:_*", "", name).lower() if name in METHODS or is_plugin(name) else DEFAULT_METHOD,
        )
        if name in METHODS:
            content = _with_defaults(content, METHODS[name].defaults(content))
        if name in METHODS and METHODS[name].norm:
            content["model"] = _with_norm(content.get("model", {}), METHODS[name].norm)
        if isinstance(method, dict) and "alpha" in method and name in METHODS and METHODS[name].norm:
            raise ValueError("method.alpha belongs to the model's layers. Write it as model.alpha.")
        if content.get("sites") is None and not content.get("test_sites"):
            content.setdefault("simulate", {})
        return _for_task(content, str(_task_name(content.get("task"))))

    @field_validator("format")
    @classmethod
    def _known_format(cls, number: int) -> int:
        if not 1 <= number <= STUDY_FORMAT:
            raise ValueError(f"this silonorm reads study files up to format {STUDY_FORMAT}, not {number}.")
        return number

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


_SECTIONS = (
    "name",
    "method",
    "model",
    "local",
    "server",
    "simulate",
    "images",
    "federation",
    "evaluation",
    "compute",
)


def _with_defaults(content: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    content = dict(content)
    for path, value in defaults.items():
        key, _, inner = path.partition(".")
        if not inner:
            content.setdefault(key, value)
        elif isinstance(section := content.get(key, {}), dict) and section.get(inner) is None:
            content[key] = section | {inner: value}
    return content


def _for_task(content: dict[str, Any], task: str) -> dict[str, Any]:
    if task not in ("multilabel", "segmentation"):
        return content
    defaults: dict[str, Any] = {"evaluation.select_by": SELECTABLE[task][0]}
    if task == "segmentation":
        defaults["model.name"] = "unet"
    if isinstance(simulate := content.get("simulate"), dict):
        defaults |= {"simulate.partition": {"kind": "iid"}}
        if task == "segmentation" and isinstance(data := simulate.get("data") or {}, dict):
            content = content | {"simulate": simulate | {"data": {"kind": "shapes"} | data}}
    return _with_defaults(content, defaults)


def _with_norm(model: Any, norm: str | None) -> Any:
    """`norm: batch` leaves a network's BN layers in place, for the method to convert."""
    if isinstance(model, ModelSettings):
        model = model.model_dump()
    if isinstance(model, dict) and model.get("norm", "batch") not in ("batch", norm):
        raise ValueError(
            f"the method turns BN layers into norm: {norm}, but model.norm is {model['norm']}. "
            "Leave model.norm out."
        )
    return model | {"norm": norm} if isinstance(model, dict) else model


def _flat(content: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in content.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = "a file" if isinstance(value, Path) else value
    return flat
