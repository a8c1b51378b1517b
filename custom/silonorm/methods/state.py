"""What survives a round on each side, and what passes between them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Self

from silonorm.core.tensors import Tensors


@dataclass(frozen=True, kw_only=True)
class Record:
    """Groups of named tensors, and a few scalars. Nobody changes a record's tensors in place."""

    # What only one method needs.
    extra: Tensors = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)

    @classmethod
    def groups(cls) -> list[str]:
        return [group.name for group in fields(cls) if group.name != "scalars"]

    def flat(self) -> Tensors:
        """Every tensor as `group/name`, the form on the wire and on disk."""
        return {
            f"{group}/{name}": tensor
            for group in self.groups()
            for name, tensor in getattr(self, group).items()
        }

    @classmethod
    def from_flat(cls, tensors: Tensors, scalars: Mapping[str, float]) -> Self:
        return cls(scalars=dict(scalars), **{group: in_group(tensors, group) for group in cls.groups()})


def in_group(tensors: Tensors, group: str) -> Tensors:
    prefix = f"{group}/"
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


@dataclass(frozen=True, kw_only=True)
class _WithVariates(Record):
    """c and k on the server and in a broadcast; c_i and k_i at a site. Empty stands for zero."""

    gradient_variate: Tensors = field(default_factory=dict)
    statistic_variate: Tensors = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ServerState(_WithVariates):
    # The whole network. Tensors that stay at the sites keep their initial values here.
    model: Tensors


@dataclass(frozen=True, kw_only=True)
class SiteState(_WithVariates):
    personal: Tensors = field(default_factory=dict)
    # The global weights that the site last trained from, by which it works out c.
    previous_global: Tensors = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Broadcast(_WithVariates):
    model: Tensors


@dataclass(frozen=True, kw_only=True)
class Update(Record):
    model_change: Tensors = field(default_factory=dict)
    gradient_variate_change: Tensors = field(default_factory=dict)
    statistic_variate_change: Tensors = field(default_factory=dict)


@dataclass(frozen=True)
class Contribution:
    """One site's accepted update. `load` may read it from disk, so hold one update at a time."""

    site: str
    # p_i, the site's share among all sites, present or not.
    weight: float
    scalars: dict[str, float]
    load: Callable[[], Update]
