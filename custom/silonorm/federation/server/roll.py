"""Which sites can be in a secure sum, and the reading of that sum."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from silonorm.core.errors import RunError
from silonorm.core.tensors import Tensors, as_group, in_group
from silonorm.federation.protocol.messages import Cohort, Message, Present, RollCall, origin_of
from silonorm.federation.protocol.sums import MASKED
from silonorm.federation.server.checkpoint import Ledger
from silonorm.federation.server.inbox import Check, Replies
from silonorm.uplink import fixed_point, masks
from silonorm.uplink.fixed_point import Grid, MasksRemain

# A site that keeps spoiling rounds sits out twice as many each time, up to this.
MAX_ROUNDS_OUT = 64

# From the requests, the check of a reply, the replies needed, and what they are for.
Ask = Callable[[Mapping[str, Message], Check, int, str], Replies]
# What every request holds, for a site and a round.
Common = Callable[[str, int], dict[str, Any]]


class Roll:
    def __init__(self, ledger: Ledger, ask: Ask, common: Common) -> None:
        self.ledger, self.ask, self.common = ledger, ask, common
        # The sites that answered their last roll call and have not failed since.
        self.present: dict[str, Present] = {}
        self.hides_counts = False
        # The sites that have heard of all present offers.
        self._informed: set[str] = set()
        self._numbers = itertools.count(1)
        self._spoiled: Counter[str] = Counter()
        self._back_in_round: dict[str, int] = {}

    def call(self, sites: list[str], number: int, needed: int, during: str) -> dict[str, str]:
        """If any of the sites is away, ask them all. Returns why each that is still away is."""
        if self.present.keys() >= set(sites):
            return {}
        requests = {}
        for site in sites:
            costs: dict[str, Any] = {"rounds_done": self.ledger.round, "weight": self.ledger.weights[site]}
            requests[site] = Message(RollCall(**self.common(site, number), **costs))
            self.present.pop(site, None)
        replies = self.ask(requests, _roll_call_problem, needed, during)
        self.present |= {site: each for site, each in replies.headers.items() if isinstance(each, Present)}
        self.hides_counts |= any(present.hides_counts for present in self.present.values())
        self._informed.clear()
        return replies.causes

    def rested(self, sites: list[str], number: int) -> list[str]:
        return [site for site in sites if self._back_in_round.get(site, 0) <= number]

    def leave_out(self, sites: Iterable[str], number: int) -> None:
        for site in sites:
            self.present.pop(site, None)
            self._back_in_round[site] = number + min(2 ** self._spoiled[site], MAX_ROUNDS_OUT)
            self._spoiled[site] += 1

    def note_success(self, sites: list[str]) -> None:
        self._informed.update(sites)
        for site in sites:
            del self._spoiled[site]

    def cohort(self, sites: list[str], state_ids: Mapping[str, str], **keys: Any) -> Cohort:
        """For one request."""
        informed = self._informed.issuperset(sites)
        offers = {} if informed else {site: present.offer for site, present in self.present.items()}
        weights = {site: self.ledger.weights[site] for site in sites}
        states = {site: origin for site in sites if (origin := origin_of(state_ids.get(site)))}
        return Cohort(number=next(self._numbers), weights=weights, states=states, offers=offers, **keys)


def masked_layout(layout: Tensors, grids: Mapping[str, Grid]) -> Tensors:
    return as_group(fixed_point.coded_layout(layout, grids), MASKED)


def read_sum(replies: Replies, layout: Tensors, grids: Mapping[str, Grid]) -> Tensors:
    total = masks.add_up(in_group(replies.loader(site)(), MASKED) for site in replies.headers)
    try:
        return fixed_point.decode(total, layout, grids)
    except MasksRemain:
        raise RunError(
            f"The masks of {', '.join(replies.headers)} do not cancel: the sites were not told the same, or "
            "a filter changed a message. Nothing of that sum was used."
        ) from None


def _roll_call_problem(reply: Message) -> str | None:
    return None if isinstance(reply.header, Present) else "it does not answer the roll call"
