"""A method's one declaration: what stays at a site, what leaves it, and what the method needs.

Sites and the server hold each update to it. The refusals under `privacy:` and a site's policy, and the table
of what leaves a site, all follow from it.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar, dataclass_transform

import torch
from torch import nn

from silonorm.core.tensors import Tensors, as_group, in_group, layout_problem, pick, weighted_sum
from silonorm.methods.setup import Setup
from silonorm.nn.norm.normaliser import override_problem
from silonorm.nn.roles import BN_STATISTICS, Role

if TYPE_CHECKING:
    from silonorm.methods.setup import Setup


class Kind(Enum):
    """How a value depends on a site's images."""

    # Not at all, or only on their number.
    BOOKKEEPING = auto()
    # Only through the gradients of the local steps.
    CHANGE = auto()
    # A mean over images, which noise on the update can cover and DP-SGD cannot.
    MEAN = auto()
    # Neither can cover it.
    UNCOVERED = auto()
    # Values of single images.
    PER_IMAGE = auto()
    IMAGES = auto()


@dataclass(frozen=True)
class Sent:
    # Completes "it sends …".
    what: str
    kind: Kind
    # For a field of tensors: tensors with their names, shapes and types.
    like: Callable[[Setup], Tensors] | None = None
    # For a number: whether a value can be right.
    accepts: Callable[[float], bool] = lambda value: True
    # For a field of tensors: whether it is sent in a round.
    in_round: Callable[[int], bool] = lambda number: True


class Sharing(NamedTuple):
    # Completes "it sends the change in …". None if no part of the model leaves.
    leaves: str | None = "all weights and BN statistics"
    stays: Callable[[Setup], frozenset[str]] = lambda setup: frozenset()
    # Tensors that all sites have alike, but whose change the server finds in another way.
    unsent: Callable[[Setup], frozenset[str]] = lambda setup: frozenset()


# What a method lacks to train this network, if anything. It completes "method NAME …".
Need = Callable[[Setup, nn.Module], str | None]


@dataclass(frozen=True)
class Plan:
    sharing: Sharing = field(default_factory=Sharing)
    # The update's other fields, by name.
    sends: Mapping[str, Sent] = field(default_factory=dict)
    # What leaves outside the update, such as in mid-round.
    besides: Sent | None = None
    needs: tuple[Need, ...] = ()
    # Sites keep values of their own for weights that they also share.
    personal_weights: bool = False
    # The server's state is a sum of the sites', so nothing may change an update after it has left.
    has_variates: bool = False
    # Sites may fill different parts of the update: see `Method.own_part`.
    has_own_parts: bool = False
    # All steps are taken by the optimiser of `local:`, whose state lasts. The server has none besides.
    one_optimizer: bool = False
    # A round is one step, so few are saved, and a site that misses one can start afresh.
    one_step: bool = False

    @property
    def leaving(self) -> list[Sent]:
        change = self.sharing.leaves and Sent(f"the change in {self.sharing.leaves}", Kind.CHANGE)
        return [sent for sent in (change, *self.sends.values(), self.besides) if sent]

    @property
    def exchanges(self) -> bool:
        """Whether sites put questions to the server in mid-round."""
        return bool(self.besides and self.besides.kind is not Kind.IMAGES)

    def first_of(self, *kinds: Kind) -> Sent | None:
        return next((sent for sent in self.leaving if sent.kind in kinds), None)

    def stays(self, setup: Setup) -> frozenset[str]:
        return self.sharing.stays(setup)

    def is_personal(self, setup: Setup) -> bool:
        """Whether sites end with models of their own."""
        return self.personal_weights or bool(self.stays(setup))

    def shared(self, setup: Setup) -> list[str]:
        """The tensors whose change is sent."""
        left_out = self.stays(setup) | setup.roles.names(Role.CONSTANT) | setup.roles.frozen
        left_out |= self.sharing.unsent(setup)
        return [name for name in setup.roles.by_name if name not in left_out] if self.sharing.leaves else []

    @property
    def number_names(self) -> list[str]:
        return sorted(name for name, sent in self.sends.items() if not sent.like)

    def update_layout(self, setup: Setup, round_number: int) -> Tensors:
        layout = as_group(pick(setup.roles.layout, self.shared(setup)), "model_change")
        for name, sent in self.sends.items():
            layout |= as_group(sent.like(setup), name) if sent.like and sent.in_round(round_number) else {}
        return layout

    def update_problem(
        self, setup: Setup, round_number: int, tensors: Tensors, numbers: Mapping[str, float]
    ) -> str | None:
        """How an update differs from what is declared."""
        if sorted(numbers) != (declared := self.number_names):
            return f"it has the numbers {sorted(numbers)}, not {declared}"
        if wrong := next((name for name in declared if not self.sends[name].accepts(numbers[name])), None):
            return f"its {wrong} cannot be {numbers[wrong]:g}"
        return layout_problem(tensors, self.update_layout(setup, round_number))


# Which tensors stay at a site: the rows of one table.


EVERYTHING = Sharing()
ALL_BUT_STATISTICS = Sharing(
    "all weights, without BN statistics", lambda setup: setup.roles.names(*BN_STATISTICS)
)
ALL_BUT_BATCH_NORM = Sharing(
    "all weights outside BN layers", lambda setup: setup.roles.names(Role.BN_AFFINE, *BN_STATISTICS)
)
ALL_BUT_HEAD = Sharing("all weights and BN statistics outside the classifier head", lambda setup: setup.head)
NOTHING = Sharing(None, lambda setup: frozenset(setup.roles.by_name))


# What several methods need of a study.


def needs_one_class_an_image(setup: Setup, network: nn.Module) -> str | None:
    return (
        None if setup.task.name == "classification" else f"is for classification, not task {setup.task.name}."
    )


def needs_ordinary_layers(setup: Setup, network: nn.Module) -> str | None:
    if setup.model.has_batch_statistics or not setup.roles.batch_norms:
        return None
    return f"needs BN layers that follow their batch, so it cannot take model.norm: {setup.model.norm}."


def needs_batch_norm(setup: Setup, network: nn.Module) -> str | None:
    if setup.roles.batch_norms:
        return needs_ordinary_layers(setup, network)
    return (
        f"works on BN layers, and {setup.model.name} with norm: {setup.model.norm} has none. "
        "Choose a BN model, or another method."
    )


def needs_replaceable_statistics(setup: Setup, network: nn.Module) -> str | None:
    problem = override_problem(network, setup.example_inputs(network))
    return f"changes how BN layers normalise, but {problem}" if problem else needs_batch_norm(setup, network)


# A method with one of these needs works only with BN layers that follow their batch.
NEEDS_BATCH_STATISTICS = {needs_ordinary_layers, needs_batch_norm, needs_replaceable_statistics}


# What survives a round on each side, and what passes between them. A method adds fields by subclassing.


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


# Format 1 of checkpoints and site states kept some fields under `extra` and among the numbers.
# By method: how a name began, and how it begins now.
_RENAMED = {
    "bn_scaffold": {"extra/": "affine_gradients/"},
    "fedbps": {"extra/": "levels/"},
    "fedgkt": {"extra/top/": "top/", "extra/server_logits": "teacher/logits"},
    "fedadp": {"batch_size/": "batch_sizes/", "batch": "trained/batch", "group": "trained/group"},
}


def from_format_1(method: str, tensors: Tensors, numbers: dict[str, float]) -> Tensors:
    """The tensors under today's names, with the numbers that have become tensors."""
    renamed, result = _RENAMED.get(method, {}), dict(tensors)
    for name, value in (tensors | numbers).items():
        if old := next(filter(name.startswith, renamed), None):
            tensor = value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)
            result[renamed[old] + name.removeprefix(old)] = tensor
    return result
