"""The requests under `privacy.secure`. A sum can be read only if its whole cohort has replied.

So a round in which a site fails is repeated among the rest, and a roll call finds out when that site is back.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from silonorm.artifacts.run import SUMMED
from silonorm.core.errors import RunError
from silonorm.core.tensors import Tensors, in_group, layout_problem
from silonorm.federation.protocol.messages import Answer, Message, Question, Train, Trained, round_of
from silonorm.federation.protocol.subgroups import summable
from silonorm.federation.protocol.sums import MASKED, as_summand, from_sum
from silonorm.federation.server import hidden_counts
from silonorm.federation.server.inbox import Replies
from silonorm.federation.server.requests import MAX_EXCHANGES, Played, Requester, RoundFailed, Scores
from silonorm.federation.server.roll import Roll, masked_layout, read_sum
from silonorm.methods.base import Exchanging, Visit
from silonorm.methods.records import ServerState, Total
from silonorm.methods.server_round import ServerRound
from silonorm.methods.setup import Setup
from silonorm.tasks.operating_point import OperatingPoint
from silonorm.uplink import fixed_point
from silonorm.uplink.fixed_point import Grid, Wrapped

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
            hidden_counts.require_room(setup, self._replicates("test"), 1 + len(subgroups))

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
            sites, counts, subgroups = hidden_counts.collect(
                self._roll, current, split, self._replicates(split), scored, state_ids
            )
        except hidden_counts.CountsWithheld as failure:
            if split == "test":
                raise
            self._say(f"{failure} The round goes without validation.")
            return Scores({})
        return replace(scores, summed={SUMMED: counts}, summed_sites=sites, summed_subgroups=subgroups)
