"""The study's `simulate:` key."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from silonorm.core.plugins import Plugin, or_plugin
from silonorm.core.settings import FilePath, Settings

MAX_SITES = 1000
# With `sizes: unequal`, the largest site holds this many times the smallest one's samples.
UNEQUAL_RATIO = 10


if TYPE_CHECKING:
    DataKind = str | Plugin
else:
    DataKind = Annotated[
        Literal["digits", "shapes", "npz", "idx", "folder", "sheet", "torchvision"], *or_plugin(Plugin)
    ]


class DataSettings(Settings):
    kind: DataKind = "digits"
    path: FilePath | None = None
    # torchvision only.
    name: Literal["MNIST", "FashionMNIST", "KMNIST", "CIFAR10", "CIFAR100"] | None = None
    # Held out where the data set has no such split of its own.
    validation: float = Field(0.1, ge=0, lt=1)
    test: float = Field(0.2, ge=0, lt=1)
    # Keep at most this many samples of each split, for quick trials.
    limit: int | None = Field(None, ge=2)

    @model_validator(mode="after")
    def _source_is_named(self) -> Self:
        if self.kind in ("digits", "shapes") and self.path is not None:
            raise ValueError(f"the built-in {self.kind} take no path. Set kind to npz, idx, folder or sheet.")
        if self.kind in ("npz", "idx", "folder", "sheet") and self.path is None:
            raise ValueError(f"kind {self.kind} needs a path.")
        if (self.kind == "torchvision") != (self.name is not None):
            raise ValueError("kind torchvision, and no other, needs a name such as CIFAR10.")
        return self


class PartitionSettings(Settings):
    kind: Literal["iid", "labels", "dirichlet", "column"] = "labels"
    # labels: without it, the sites' classes are disjoint.
    classes_per_site: int | None = Field(None, ge=1)
    # dirichlet: the smaller, the more the sites' class mixes differ.
    alpha: float = Field(0.5, gt=0)
    # column: each value makes a site, or each list in `groups` does.
    column: str | None = None
    groups: tuple[tuple[str, ...], ...] | None = None
    sizes: Literal["equal", "unequal"] | tuple[float, ...] = "equal"

    @field_validator("sizes", mode="before")
    @classmethod
    def _word_or_ratios(cls, sizes: Any) -> Any:
        if sizes in ("equal", "unequal"):
            return sizes
        if isinstance(sizes, list | tuple) and all(size and 0 < float(size) < 1e9 for size in sizes):
            return tuple(float(size) for size in sizes)
        raise ValueError(f"{sizes!r} is not equal, unequal, or a list of positive numbers.")

    @model_validator(mode="after")
    def _keys_suit_the_kind(self) -> Self:
        if self.classes_per_site is not None and self.kind != "labels":
            raise ValueError(f"classes_per_site goes with kind labels, not {self.kind}.")
        if (self.kind == "column") != (self.column is not None) or (self.groups and self.kind != "column"):
            raise ValueError("kind column, and no other, takes `column` (required) and `groups`.")
        if self.kind == "column" and self.sizes != "equal":
            raise ValueError("a column decides the sites' sizes, so leave `sizes` out.")
        return self


class AppearanceSettings(Settings):
    """Stand-ins for different scanners. The first site is unchanged, and the last gets the full effect."""

    # The share of the contrast that is lost.
    contrast: float = Field(0, ge=0, lt=1)
    # The standard deviation of Gaussian noise, on pixels in [0, 1].
    noise: float = Field(0, ge=0, le=1)


class SimulateSettings(Settings):
    data: DataSettings = DataSettings()
    sites: int = Field(2, ge=1, le=MAX_SITES)
    partition: PartitionSettings = PartitionSettings()
    appearance: AppearanceSettings = AppearanceSettings()
    # Score each personal model on all sites' test data. With many sites that can outlast the training.
    cross_site: bool = True
    # The most training that a crash may cost. 0 saves every round, as real sites always do.
    checkpoint_seconds: float | None = Field(None, ge=0)

    @property
    def site_names(self) -> tuple[str, ...]:
        return tuple(f"site-{number}" for number in range(1, self.sites + 1))

    @property
    def relative_sizes(self) -> list[float]:
        if isinstance(self.partition.sizes, tuple):
            return list(self.partition.sizes)
        ratio = UNEQUAL_RATIO if self.partition.sizes == "unequal" else 1
        return [ratio ** (site / max(self.sites - 1, 1)) for site in range(self.sites)]

    @model_validator(mode="after")
    def _partition_is_possible(self) -> Self:
        if len(self.relative_sizes) != self.sites:
            raise ValueError(
                f"partition.sizes has {len(self.relative_sizes)} entries for {self.sites} sites."
            )
        if self.partition.kind == "column" and self.data.kind != "sheet":
            raise ValueError(f"a partition by column needs data of kind sheet, not {self.data.kind}.")
        return self
