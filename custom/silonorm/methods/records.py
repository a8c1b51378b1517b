"""What survives a round on each side, and what passes between them. A method adds fields by subclassing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar, dataclass_transform

import torch

from silonorm.core.tensors import Tensors, as_group, in_group, weighted_sum

if TYPE_CHECKING:
    from silonorm.methods.setup import Setup


def tensors() -> Any:
    """The default of a field that holds named tensors. Empty stands for zero."""
    return field(default_factory=dict)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    """Each field is `Tensors`, or a number that may be None. Nobody changes a record's tensors in place."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    def flat(self) -> Tensors:
        """Every tensor as `field/name`, the form on the wire and on disk."""
        groups = (as_group(value, name) for name, value in vars(self).items() if isinstance(value, dict))
        return {name: tensor for group in groups for name, tensor in group.items()}

    def numbers(self) -> dict[str, float]:
        return {name: float(value) for name, value in vars(self).items() if isinstance(value, int | float)}

    def whole(self) -> Tensors:
        """`flat`, with each number as a tensor."""
        return self.flat() | {
            name: torch.tensor(n, dtype=torch.float64) for name, n in self.numbers().items()
        }

    @classmethod
    def from_whole(cls, whole: Tensors) -> Self:
        return cls.from_flat(whole, {name: float(each) for name, each in whole.items() if "/" not in name})

    @classmethod
    def from_flat(cls, flat: Tensors, numbers: Mapping[str, float]) -> Self:
        groups = {
            each.name: in_group(flat, each.name) for each in fields(cls) if each.default_factory is dict
        }
        return cls(
            **groups, **{each.name: numbers[each.name] for each in fields(cls) if each.name in numbers}
        )


class ServerState(Record):
    # The whole network. Tensors that stay at the sites keep their initial values here.
    model: Tensors = tensors()


class SiteState(Record):
    personal: Tensors = tensors()


class Broadcast(Record):
    model: Tensors = tensors()

    @property
    def stands_alone(self) -> bool:
        """False if a site completes it from the last round's."""
        return True


class Update(Record):
    model_change: Tensors = tensors()

    def as_term(self, setup: "Setup", site: str) -> Self:
        """What the update adds to the sum, for a method that needs more than a sum of what was sent.

        Its names and shapes must be the same at every site.
        """
        return self


class Records(NamedTuple):
    server: type[ServerState] = ServerState
    site: type[SiteState] = SiteState
    down: type[Broadcast] = Broadcast
    up: type[Update] = Update


Up = TypeVar("Up", bound=Update)


@dataclass(frozen=True)
class Total(Generic[Up]):
    """All that a server step learns of a round's updates u_i."""

    # Σ p_i·u_i / Σ p_i, over the sites that replied.
    mean: Up
    # Σ p_i over those sites, and whether they are all.
    weight: float
    everyone: bool


def add_up(kind: type[Up], terms: Iterable[tuple[float, Update]]) -> Up:
    """Σ share·update, field by field, holding one update at a time."""
    return kind.from_whole(weighted_sum((share, update.whole()) for share, update in terms))
