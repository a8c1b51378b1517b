"""A method's one declaration: what stays at a site, what leaves it, and what the method needs.

Sites and the server hold each update to it. The refusals under `privacy:` and a site's policy, and the table
of what leaves a site, all follow from it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from torch import nn

from silonorm.core.tensors import Tensors, as_group, layout_problem, pick
from silonorm.methods.setup import Setup
from silonorm.nn.roles import Role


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
