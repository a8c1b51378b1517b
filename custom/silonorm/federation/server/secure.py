"""Which sites can be in a secure sum, and the reading of that sum."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from silonorm.core.errors import ConfigError, RunError
from silonorm.core.tensors import Tensors, as_group, in_group, layout_problem
from silonorm.federation.messages import (
    MASKED,
    Answer,
    Cohort,
    Collect,
    Message,
    Present,
    Question,
    RollCall,
    Scored,
    Subgroup,
    Train,
    Trained,
    as_summand,
    from_sum,
    group_name,
    origin_of,
    round_of,
    summable,
)
from silonorm.federation.server.checkpoint import Ledger
from silonorm.federation.server.sites import (
    MAX_EXCHANGES,
    Check,
    Played,
    Replies,
    Requester,
    RoundFailed,
    Scores,
)
from silonorm.methods.base import Exchanging, Visit
from silonorm.methods.plan import ServerState, Total
from silonorm.methods.setup import Setup
from silonorm.methods.workbench import ServerRound
from silonorm.privacy import fixed_point, masks
from silonorm.privacy.fixed_point import Grid, MasksRemain, Wrapped
from silonorm.results.schema import SUMMED
from silonorm.tasks.operating_point import OperatingPoint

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


# Add up the counts that the sites hold back.
#
# The same images cannot be drawn anew, so sums over two cohorts would show the counts of the site between them.
# Each split therefore has one cohort for the whole run.


MAX_BYTES = 1 << 29
_ABSENT = "it is absent, and a second sum without it would show its counts. Resume when it is back."


class CountsWithheld(RoundFailed):
    """The sites have scored a model, but their counts cannot be added up."""


def require_room(setup: Setup, replicates: int, groups: int) -> None:
    size = groups * sum(each.nbytes for each in setup.task.summand_layout(setup.classes, replicates).values())
    if size > MAX_BYTES:
        raise ConfigError(
            f"Hidden test counts would take {size / 1e6:,.0f} MB a site. Lower evaluation.replicates"
            f"{', or list fewer subgroups' * (groups > 1)}."
        )


def collect(
    roll: Roll,
    current: ServerRound,
    split: Any,
    replicates: int,
    scored: Mapping[str, Scored],
    state_ids: Mapping[str, str],
) -> tuple[list[str], Tensors, dict[Subgroup, Tensors]]:
    """The sites in the sum, the sum, and that of each subgroup which all of them have."""
    task, classes, number = current.setup.task, current.setup.classes, current.number

    def stop_for(causes: Mapping[str, str]) -> None:
        if causes:
            raise CountsWithheld(f"Adding up the {split} counts of round {number}", causes, diverged=False)

    fixed = next((header.counted_with for header in scored.values() if header.counted_with), None)
    sites = fixed or [site for site in scored if roll.ledger.roster[site].size(split)]
    stop_for(dict.fromkeys(set(sites) - scored.keys(), _ABSENT))
    stop_for(roll.call(sites, number, len(sites), split))
    subgroups = summable([roll.present[site].offer.subgroups for site in sites]) if split == "test" else []
    groups, one = ["own", *map(group_name, range(len(subgroups)))], task.summand_layout(classes, replicates)
    layout = {name: each for group in groups for name, each in as_group(one, group).items()}
    cohort = roll.cohort(sites, state_ids)
    expected = masked_layout(layout, {})
    requests = {
        site: Message(Collect(**roll.common(site, number), split=split, cohort=cohort)) for site in sites
    }
    replies = roll.ask(requests, lambda reply: layout_problem(reply.tensors, expected), len(sites), split)
    stop_for(replies.causes)
    try:
        total = read_sum(replies, layout, {})
        counts = [task.from_sum(in_group(total, group), classes) for group in groups]
        problem = next(
            filter(None, (task.counts_problem(each, classes, replicates) for each in counts)), None
        )
    except Wrapped:
        problem = "it fails its check"
    stop_for({"server": f"the sum cannot be used: {problem}."} if problem else {})
    return sites, counts[0], dict(zip(subgroups, counts[1:], strict=True))


# The requests under `privacy.secure`. A sum can be read only if its whole cohort has replied.
#
# So a round in which a site fails is repeated among the rest, and a roll call finds out when that site is back.


# Stands for a site's last round, where it is neither new nor known to be up to date.
_LONG_AGO = -1


class _Incomplete(Exception):
    def __init__(self, replies: Replies) -> None:
        self.replies = replies


class SecureRequester(Requester):
    def greet(self, setup: Setup) -> None:
        sites, ledger = self._ledger.members, self._ledger
        self._roll = roll = Roll(ledger, self._ask, self._common)
        causes = roll.call(sites, ledger.round, 0, "preparation")
        if len(roll.present) < (self._needed(len(sites)) if ledger.round else len(sites)):
            raise RoundFailed("Agreeing on keys", causes, diverged=False)
        for site, present in roll.present.items():
            update = {"affordable_rounds": present.affordable_rounds}
            ledger.roster[site] = ledger.roster[site].model_copy(update=update)
        if roll.hides_counts:
            subgroups = summable([present.offer.subgroups for present in roll.present.values()])
            require_room(setup, self._replicates("test"), 1 + len(subgroups))

    def train(self, current: ServerRound, state: ServerState, sites: list[str], store: bool) -> Played:
        needed, rested = self._needed(len(sites)), self._roll.rested(sites, current.number)
        sites = rested if len(rested) >= needed else sites
        causes, diverged = self._roll.call(sites, current.number, needed, "training"), False
        while len(cohort := [site for site in sites if site in self._roll.present]) >= needed:
            try:
                return self._attempt(current, state, cohort, needed, store)
            except _Incomplete as incomplete:
                causes, diverged = causes | incomplete.replies.causes, incomplete.replies.diverged
                self._roll.leave_out(incomplete.replies.causes, current.number)
            except Wrapped as wrapped:
                for name in wrapped.names:
                    self._ledger.grids[name] = fixed_point.wider(name, Grid(*self._ledger.grids[name]))
                self._ledger.widenings += 1
            self.release_replies()
        raise RoundFailed(f"Round {current.number}", causes, diverged)

    def _attempt(
        self, current: ServerRound, state: ServerState, sites: list[str], needed: int, store: bool
    ) -> Played:
        ledger, number, layout = self._ledger, current.number, self._update_layout(current)
        grids = self._grids(layout, state)
        last_rounds = {
            round_of(ledger.state_ids[site]) if site in ledger.state_ids else None for site in sites
        }
        in_step = sites == ledger.cohort and last_rounds == {number - 1}
        visits = last_rounds if in_step else {last and _LONG_AGO for last in last_rounds}
        numbers, tensors = self._for_all(current, state, visits, trains=True)
        changes = sum(after == number - 1 for after, _ in (*ledger.readmissions, *ledger.data_changes))
        cohort = self._roll.cohort(
            sites, ledger.state_ids, in_step=in_step, changes=changes, grids=list(grids.values())
        )
        requests = {}
        for site in sites:
            common, best = self._common(site, number), ledger.best_state_ids.get(site)
            header = Train(**common, best_state_id=best, store=store, numbers=numbers, cohort=cohort)
            requests[site] = Message(header, self._undelivered(site, tensors))
        state, replies = self._until_trained(current, state, requests, masked_layout(layout, grids), needed)
        self._roll.note_success(sites)
        total = read_sum(replies, layout, grids)
        for name, grid in grids.items():
            ledger.grids[name] = fixed_point.next_grid(grid, total[name], 8 * layout[name].itemsize)
        for site in sites:
            self._note_delivered(current, site, tensors)
        ledger.cohort = sites
        mean, loss = from_sum(self._method.records.up, total)
        weight, everyone = sum(cohort.weights.values()), len(sites) == len(current.weights)
        state = self._method.server_step(current, state, Total(mean, weight, everyone))
        trained = {site: reply for site, reply in replies.headers.items() if isinstance(reply, Trained)}
        return Played(state, trained, None if self._study.noise else loss)

    def _until_trained(
        self,
        current: ServerRound,
        state: ServerState,
        requests: dict[str, Message],
        expected: Tensors,
        needed: int,
    ) -> tuple[ServerState, Replies]:
        for exchange in range(MAX_EXCHANGES):
            check = partial(self._reply_problem, current, exchange, expected)
            replies = self._ask(requests, check, needed, "training")
            self._ledger.exchanges += 1
            if len(replies.headers) < len(requests):
                raise _Incomplete(replies)
            if all(isinstance(header, Trained) for header in replies.headers.values()):
                return state, replies
            state, answer = self._answer(current, state, replies)
            told: dict[str, Any] = {"exchange": exchange, "cohort": self._roll.cohort(list(requests), {})}
            requests = {
                site: Message(Answer(**self._common(site, current.number), **told), answer)
                for site in requests
            }
        raise RunError(f"Round {current.number} did not end within {MAX_EXCHANGES:,} exchanges.")

    def _update_layout(self, current: ServerRound) -> Tensors:
        setup, numbers = current.setup, dict.fromkeys(self._plan.number_names, 1.0)
        update = self._method.records.up.from_flat(self._plan.update_layout(setup, current.number), numbers)
        return as_summand(update, setup, setup.sites[0], None)

    def _grids(self, layout: Tensors, state: ServerState) -> dict[str, Grid]:
        """A change or a gradient is first guessed to be no larger than its weights."""
        known, names = self._ledger.grids, fixed_point.adaptive(layout)
        for name in set(names) - known.keys():
            weights = state.model.get(name.partition("/")[2])
            size = float(weights.abs().max()) if weights is not None and weights.numel() else 1
            known[name] = fixed_point.first_grid(size)
        return {name: Grid(*known[name]) for name in names}

    def _reply_problem(
        self, current: ServerRound, exchange: int, expected: Tensors, reply: Message
    ) -> str | None:
        header = reply.header
        if isinstance(header, Question) and self._plan.besides and header.exchange == exchange:
            layout = self._question_layout(current, reply.tensors)
            return layout_problem(reply.tensors, masked_layout(layout, {}))
        return self._trained_problem(current, header) or layout_problem(reply.tensors, expected)

    def _question_layout(self, current: ServerRound, masked: Tensors) -> Tensors:
        assert isinstance(self._method, Exchanging)
        return self._method.question_layout(current, in_group(masked, MASKED).keys() - {fixed_point.CHECKS})

    def _answer(
        self, current: ServerRound, state: ServerState, replies: Replies
    ) -> tuple[ServerState, Tensors]:
        assert isinstance(self._method, Exchanging)
        first = next(iter(replies.headers))
        if len({frozenset(replies.loader(site)()) for site in replies.headers}) > 1:
            raise RunError(
                f"In round {current.number} the sites reached different layers, whose values no secure sum "
                "can hold. Use a network that skips no layer at random."
            )
        pooled = read_sum(replies, self._question_layout(current, replies.loader(first)()), {})
        self.release_replies()
        if problem := self._method.question_problem(current, 0, pooled):
            raise RunError(f"In round {current.number} a sum cannot be used: {problem}.")
        state, answers = self._method.answer(current, state, {first: pooled})
        return state, answers[first]

    def _for_all(
        self, current: ServerRound, state: ServerState, last_rounds: set[int | None], trains: bool
    ) -> tuple[dict[str, float], Tensors]:
        """One broadcast that suits every site, since the masks depend on it."""
        downs = [self._method.broadcast(current, state, Visit(last, trains)) for last in last_rounds]
        return downs[0].numbers(), {name: each for down in downs for name, each in down.flat().items()}

    def evaluate(
        self,
        current: ServerRound,
        state: ServerState,
        state_ids: Mapping[str, str],
        split: Any,
        point: OperatingPoint,
    ) -> Scores:
        """If one site hides its counts all must, or its own would be the sum less the others'."""
        if not self._roll.hides_counts:
            return super().evaluate(current, state, state_ids, split, point)
        visits = {_LONG_AGO if site in state_ids else None for site in self._ledger.roster}
        broadcast = self._for_all(current, state, visits, trains=False)
        # The sites first only score, so that one that fails at that is not yet part of the cohort.
        members, roster = self._ledger.members, self._ledger.roster
        holding = {*members, *(site for site in roster if roster[site].hides_counts)}
        scores = self._score(current, state_ids, split, point, lambda site: broadcast, holding)
        if not (scored := {site: header for site, (header, _) in scores.by_site.items() if site in members}):
            return scores
        try:
            sites, counts, subgroups = collect(
                self._roll, current, split, self._replicates(split), scored, state_ids
            )
        except CountsWithheld as failure:
            if split == "test":
                raise
            self._say(f"{failure} The round goes without validation.")
            return Scores({})
        return replace(scores, summed={SUMMED: counts}, summed_sites=sites, summed_subgroups=subgroups)
