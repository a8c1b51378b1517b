"""Sums under secure aggregation. One can be read only if its whole group of sites has replied.

So a round in which a site fails is repeated among the rest, and a handshake finds out when that site is back.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from silonorm.core.errors import RunError
from silonorm.core.process import Say
from silonorm.core.tensors import Tensors, as_group, in_group, layout_problem
from silonorm.federation import messages
from silonorm.federation.messages import MASKED, Group, Message, Present
from silonorm.federation.server import sites as plain
from silonorm.federation.server.checkpoint import RunRecord
from silonorm.federation.server.sites import Accepted, Query, RoundFailed, Sum
from silonorm.privacy import fixed_point, masks
from silonorm.privacy.fixed_point import Grid, MasksRemain, Wrapped
from silonorm.study import ResolvedStudy

# A site that keeps spoiling rounds sits out twice as many each time, up to this.
MAX_ROUNDS_OUT = 64


class MaskedSites(plain.Sites):
    def __init__(
        self, study: ResolvedStudy, record: RunRecord, transport: messages.Transport, folder: Path, say: Say
    ) -> None:
        super().__init__(study, record, transport, folder, say)
        # The sites that answered their last handshake and have not failed since.
        self._present: dict[str, Present] = {}
        # The sites that have heard of all present offers.
        self._informed: set[str] = set()
        self._numbers = itertools.count(1)
        self._spoiled: Counter[str] = Counter()
        self._back_in_round: dict[str, int] = {}

    def begin(self) -> None:
        sites, record = self._record.members, self._record
        causes = self._shake_hands(sites, record.round, 0, "preparation")
        if len(self._present) < (self.needed(len(sites)) if record.round else len(sites)):
            raise RoundFailed("Agreeing on keys", causes)
        for site, present in self._present.items():
            update = {"affordable_rounds": present.affordable_rounds}
            record.sites[site] = record.sites[site].model_copy(update=update)

    def secure_sums(self) -> dict[str, int]:
        return {"min_sites": self._study.fewest_in_a_sum, "widenings": self._record.widenings}

    def summable_subgroups(self, sites: Iterable[str]) -> list[messages.Subgroup]:
        offers = [self._present[site].offer for site in sites if site in self._present]
        return messages.summable([offer.subgroups for offer in offers])

    def sum(self, query: Query) -> Sum:
        if not query.can_repeat:
            return self._sum_once(query)
        needed = self.needed(len(query.sites))
        rested = [site for site in query.sites if self._back_in_round.get(site, 0) <= query.round]
        sites = rested if len(rested) >= needed else query.sites
        causes, diverged = self._shake_hands(sites, query.round, needed, query.during), False
        while len(group := [site for site in sites if site in self._present]) >= needed:
            try:
                total = self._add_up(MaskedTerms(self, self._record, query, group), needed)
            except RoundFailed as failure:
                causes, diverged = causes | failure.causes, failure.diverged
                self._leave_out(failure.causes, query.round)
            except Wrapped as wrapped:
                for name in wrapped.names:
                    self._record.grids[name] = fixed_point.wider(name, Grid(*self._record.grids[name]))
                self._record.widenings += 1
            else:
                self._informed.update(group)
                for site in group:
                    del self._spoiled[site]
                return total
            self.release_replies()
        raise RoundFailed(query.title, causes, diverged)

    def _sum_once(self, query: Query) -> Sum:
        if causes := self._shake_hands(query.sites, query.round, len(query.sites), query.during):
            raise RoundFailed(query.title, causes)
        try:
            return self._add_up(MaskedTerms(self, self._record, query, query.sites), len(query.sites))
        except Wrapped:
            cause = "the sum cannot be used: it fails its check."
            raise RoundFailed(query.title, {"server": cause}) from None

    def group(self, sites: list[str], state_ids: Mapping[str, str], **keys: Any) -> Group:
        """For one request."""
        is_known = self._informed.issuperset(sites)
        offers = {} if is_known else {site: present.offer for site, present in self._present.items()}
        weights = {site: self._record.weights[site] for site in sites}
        states = {site: origin for site in sites if (origin := messages.origin_of(state_ids.get(site)))}
        return Group(number=next(self._numbers), weights=weights, states=states, offers=offers, **keys)

    def _shake_hands(self, sites: list[str], number: int, needed: int, during: str) -> dict[str, str]:
        """If any of the sites is away, ask them all. Returns why each that is still away is."""
        if self._present.keys() >= set(sites):
            return {}
        requests = {}
        for site in sites:
            costs = {"rounds_done": self._record.round, "weight": self._record.weights[site]}
            requests[site] = Message(messages.Handshake(**self.keys(site, number) | costs))
            self._present.pop(site, None)
        replies = self.ask(requests, partial(plain.kind_problem, Present), needed, during)
        self._present |= replies.headers
        # If one site hides its counts all must, or its own would be the sum less the others'.
        self.hides_counts |= any(present.hides_counts for present in self._present.values())
        self._informed.clear()
        return replies.causes

    def _leave_out(self, sites: Iterable[str], number: int) -> None:
        for site in sites:
            self._present.pop(site, None)
            self._back_in_round[site] = number + min(2 ** self._spoiled[site], MAX_ROUNDS_OUT)
            self._spoiled[site] += 1


class MaskedTerms(plain.PlainTerms):
    """One attempt at a sum within one group. Its sites are all told the same: the masks depend on it."""

    def __init__(self, asker: MaskedSites, record: RunRecord, query: Query, sites: list[str]) -> None:
        super().__init__(query, sites, len(sites), record.weights)
        self._asker, self._record, self._layout = asker, record, query.layout()
        adaptive = fixed_point.adaptive(self._layout)
        for name in set(adaptive) - record.grids.keys():
            record.grids[name] = fixed_point.first_grid(query.likely_size(name))
        self._grids = {name: Grid(*record.grids[name]) for name in adaptive}
        self._expected = _masked_layout(self._layout, self._grids)
        self._last_rounds = plain.last_rounds(sites, query.state_ids)
        self._in_step = sites == record.last_sites and self._last_rounds == {query.round - 1}

    def last_rounds(self, site: str) -> plain.LastRounds:
        return self._last_rounds if self._in_step else plain.not_up_to_date(self._last_rounds)

    def told(self, exchange: int) -> dict[str, Any]:
        if exchange:
            return {"group": self._asker.group(self.sites, {})}
        events = (*self._record.readmissions, *self._record.data_changes)
        changes = sum(after == self.query.round - 1 for after, _ in events)
        about = {"in_step": self._in_step, "changes": changes, "grids": list(self._grids.values())}
        return {"group": self._asker.group(self.sites, self.query.state_ids, **about)}

    def question_problem(self, exchange: int, tensors: Tensors) -> str | None:
        layout = self._question_layout(tensors)
        return layout_problem(tensors, _masked_layout(layout, {}) if layout else {})

    def term_problem(self, reply: Message) -> str | None:
        return layout_problem(reply.tensors, self._expected)

    def answers(self, questions: Mapping[str, Accepted]) -> dict[str, Tensors]:
        number, first = self.query.round, self.sites[0]
        if len(questions) < len(self.sites) or len({frozenset(q.load()) for q in questions.values()}) > 1:
            raise RunError(
                f"In round {number} the sites reached different layers, whose values no secure sum "
                "can hold. Use a network that skips no layer at random."
            )
        pooled = _unmasked_sum(questions, self._question_layout(questions[first].load()), {})
        if problem := self.query.question_problem(0, pooled):
            raise RunError(f"In round {number} a sum cannot be used: {problem}.")
        return dict.fromkeys(self.sites, self.query.answer({first: pooled})[first])

    def total(self, replies: Mapping[str, Accepted]) -> Tensors:
        total = _unmasked_sum(replies, self._layout, self._grids)
        for name, grid in self._grids.items():
            bits = 8 * self._layout[name].itemsize
            self._record.grids[name] = fixed_point.next_grid(grid, total[name], bits)
        return total

    def _question_layout(self, masked: Tensors) -> Tensors:
        return self.query.question_layout(in_group(masked, MASKED).keys() - {fixed_point.CHECKS})


def _masked_layout(layout: Tensors, grids: Mapping[str, Grid]) -> Tensors:
    return as_group(fixed_point.coded_layout(layout, grids), MASKED)


def _unmasked_sum(replies: Mapping[str, Accepted], layout: Tensors, grids: Mapping[str, Grid]) -> Tensors:
    total = masks.add_up(in_group(reply.load(), MASKED) for reply in replies.values())
    try:
        return fixed_point.decode(total, layout, grids)
    except MasksRemain:
        raise RunError(
            f"The masks of {', '.join(replies)} do not cancel: the sites were not told the same, or "
            "a filter changed a message. Nothing of that sum was used."
        ) from None
