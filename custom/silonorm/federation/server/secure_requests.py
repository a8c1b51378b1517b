"""The requests under `privacy.secure`. A sum can be read only if its whole cohort has replied.

So a round in which a site fails is repeated among the rest, and a roll call finds out when that site is back.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from silonorm.artifacts.run import SUMMED
from silonorm.core.errors import ConfigError, RunError
from silonorm.core.progress import Say
from silonorm.core.tensors import Tensors, as_group, in_group, layout_problem
from silonorm.federation.protocol.messages import (
    Answer,
    Cohort,
    Collect,
    Message,
    Present,
    Question,
    RollCall,
    Scored,
    Train,
    Trained,
    round_of,
)
from silonorm.federation.protocol.sums import MASKED, as_summand, from_sum
from silonorm.federation.protocol.transport import Transport
from silonorm.federation.server.checkpoint import Ledger
from silonorm.federation.server.inbox import Replies
from silonorm.federation.server.requests import MAX_EXCHANGES, Played, Requester, RoundFailed, Scores
from silonorm.methods.base import Exchanging, Visit
from silonorm.methods.records import ServerState, Total
from silonorm.methods.server_round import ServerRound
from silonorm.methods.setup import Setup
from silonorm.study import Study
from silonorm.uplink import fixed_point, masks
from silonorm.uplink.fixed_point import Grid, MasksRemain, Wrapped

# Of the dense counts that a site masks for the test.
MAX_COUNT_BYTES = 1 << 29
# A site that keeps spoiling rounds sits out twice as many each time, up to this.
MAX_ROUNDS_OUT = 64


class CountsWithheld(RoundFailed):
    """The sites have scored a model, but their hidden counts cannot be added up."""


class _Incomplete(Exception):
    def __init__(self, replies: Replies) -> None:
        self.replies = replies


class SecureRequester(Requester):
    def __init__(self, study: Study, ledger: Ledger, transport: Transport, folder: Path, say: Say) -> None:
        super().__init__(study, ledger, transport, folder, say)
        self._numbers = itertools.count(1)
        # The sites that answered their last roll call and have not failed since.
        self._present: dict[str, Present] = {}
        # The sites that have heard of all present offers.
        self._informed: set[str] = set()
        self._spoiled: Counter[str] = Counter()
        self._back_in_round: dict[str, int] = {}
        self._hides_counts = bool(study.privacy and study.privacy.hide_counts)

    def greet(self, setup: Setup) -> None:
        sites, number = list(self._study.site_names), self._ledger.round
        replies = self._call_roll(sites, number, 0, "preparation")
        if replies.refused or len(self._present) < self._needed(len(sites)):
            raise RoundFailed("Agreeing on keys", replies.causes, diverged=False)
        for site, present in self._present.items():
            update = {"affordable_rounds": present.affordable_rounds}
            self._ledger.roster[site] = self._ledger.roster[site].model_copy(update=update)
        size = sum(each.nbytes for each in self._counts_layout(setup, "test").values())
        if self._hides_counts and size > MAX_COUNT_BYTES:
            raise ConfigError(
                f"Hidden test counts would take {size / 1e6:,.0f} MB a site. Lower evaluation.replicates."
            )

    # Training

    def train(self, current: ServerRound, state: ServerState, sites: list[str], store: bool) -> Played:
        needed, what = self._needed(len(sites)), f"Round {current.number}"
        rested = [site for site in sites if self._back_in_round.get(site, 0) <= current.number]
        sites, causes = rested if len(rested) >= needed else sites, {}
        if not self._present.keys() >= set(sites):
            causes = self._call_roll(sites, current.number, needed, "training").causes
        cohort, diverged = [site for site in sites if site in self._present], False
        while len(cohort) >= needed:
            try:
                return self._attempt(current, state, cohort, needed, store)
            except _Incomplete as incomplete:
                failed, diverged = incomplete.replies.causes, incomplete.replies.diverged
                causes |= failed
                cohort = [site for site in cohort if site not in failed]
                self._leave_out(failed, current.number)
            except Wrapped as wrapped:
                for name in wrapped.names:
                    self._ledger.grids[name] = fixed_point.wider(name, Grid(*self._ledger.grids[name]))
                self._ledger.widenings += 1
            self.release_replies()
        raise RoundFailed(what, causes, diverged)

    def _attempt(
        self, current: ServerRound, state: ServerState, sites: list[str], needed: int, store: bool
    ) -> Played:
        layout, number = self._update_layout(current), current.number
        grids = self._grids(layout, state)
        last_rounds = {site: round_of(state_id) for site, state_id in self._ledger.state_ids.items()}
        in_step = set(sites) == set(self._ledger.cohort) and all(
            last_rounds.get(s) == number - 1 for s in sites
        )
        numbers, tensors = self._for_all(
            current, state, [last_rounds.get(site) for site in sites], in_step, True
        )
        cohort = partial(self._cohort, sites, in_step=in_step, grids=list(grids.values()))
        told, requests = cohort(), {}
        for site in sites:
            common, best = self._common(site, number), self._ledger.best_state_ids.get(site)
            header = Train(**common, best_state_id=best, store=store, numbers=numbers, cohort=told)
            requests[site] = Message(header, self._undelivered(site, tensors))
        expected = as_group(fixed_point.coded_layout(layout, grids), MASKED)
        for exchange in range(MAX_EXCHANGES):
            replies = self._ask(
                requests, partial(self._reply_problem, current, exchange, expected), needed, "training"
            )
            self._ledger.exchanges += 1
            if len(replies.headers) < len(sites):
                raise _Incomplete(replies)
            self._informed.update(sites)
            if all(isinstance(header, Trained) for header in replies.headers.values()):
                break
            state, answer = self._answer(current, state, exchange, replies)
            told = cohort()
            requests = {
                site: Message(Answer(**self._common(site, number), exchange=exchange, cohort=told), answer)
                for site in sites
            }
        else:
            raise RunError(f"Round {number} did not end within {MAX_EXCHANGES:,} exchanges.")
        total = _read_sum(replies, layout, grids)
        for name, grid in grids.items():
            self._ledger.grids[name] = fixed_point.next_grid(grid, total[name], 8 * layout[name].itemsize)
        for site in sites:
            self._note_delivered(current, site, tensors)
            self._spoiled.pop(site, None)
        self._ledger.cohort = sites
        mean, loss = from_sum(self._method.records.up, total)
        present = sum(current.weights[site] for site in sites)
        state = self._method.server_step(
            current, state, Total(mean, present, len(sites) == len(current.weights))
        )
        trained = {site: header for site, header in replies.headers.items() if isinstance(header, Trained)}
        return Played(state, trained, None if self._study.noise else loss)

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
            return layout_problem(reply.tensors, as_group(fixed_point.coded_layout(layout, {}), MASKED))
        return self._trained_problem(current, header) or layout_problem(reply.tensors, expected)

    def _question_layout(self, current: ServerRound, masked: Tensors) -> Tensors:
        assert isinstance(self._method, Exchanging)
        return self._method.question_layout(current, in_group(masked, MASKED).keys() - {fixed_point.CHECKS})

    def _answer(
        self, current: ServerRound, state: ServerState, exchange: int, replies: Replies
    ) -> tuple[ServerState, Tensors]:
        assert isinstance(self._method, Exchanging)
        first = next(iter(replies.headers))
        if len({frozenset(replies.loader(site)()) for site in replies.headers}) > 1:
            raise RunError(
                f"In round {current.number} the sites reached different layers, whose values no secure sum "
                "can hold. Use a network that skips no layer at random."
            )
        pooled = _read_sum(replies, self._question_layout(current, replies.loader(first)()), {})
        self.release_replies()
        if problem := self._method.question_problem(current, exchange, pooled):
            raise RunError(f"In round {current.number} a sum cannot be used: {problem}.")
        state, answers = self._method.answer(current, state, {first: pooled})
        return state, answers[first]

    def _for_all(
        self,
        current: ServerRound,
        state: ServerState,
        last_rounds: list[int | None],
        in_step: bool,
        trains: bool,
    ) -> tuple[dict[str, float], Tensors]:
        """One broadcast for all sites. Unless they are in step, it suits one that has missed rounds."""
        visits = {last_rounds[0]} if in_step else {None if last is None else -1 for last in last_rounds}
        downs = [self._method.broadcast(current, state, Visit(last, trains)) for last in visits]
        return downs[0].numbers(), {name: each for down in downs for name, each in down.flat().items()}

    # Who is there

    def _call_roll(self, sites: list[str], number: int, needed: int, during: str) -> Replies:
        def problem(reply: Message) -> str | None:
            return None if isinstance(reply.header, Present) else "it does not answer the roll call"

        done = self._ledger.round
        requests = {
            site: Message(
                RollCall(**self._common(site, number), rounds_done=done, weight=self._ledger.weights[site])
            )
            for site in sites
        }
        replies = self._ask(requests, problem, needed, during)
        self._present = {site: each for site, each in self._present.items() if site not in sites}
        self._present |= {site: each for site, each in replies.headers.items() if isinstance(each, Present)}
        self._hides_counts |= any(present.hides_counts for present in self._present.values())
        self._informed.clear()
        return replies

    def _leave_out(self, sites: Iterable[str], number: int) -> None:
        for site in sites:
            self._present.pop(site, None)
            self._back_in_round[site] = number + min(2 ** self._spoiled[site], MAX_ROUNDS_OUT)
            self._spoiled[site] += 1

    def _cohort(self, sites: list[str], **keys: Any) -> Cohort:
        informed = self._informed.issuperset(sites)
        offers = {} if informed else {site: present.offer for site, present in self._present.items()}
        weights = {site: self._ledger.weights[site] for site in sites}
        return Cohort(number=next(self._numbers), weights=weights, offers=offers, **keys)

    # Hidden counts

    def evaluate(
        self, current: ServerRound, state: ServerState, state_ids: Mapping[str, str], split: Any
    ) -> Scores:
        """If one site hides its counts all must, or its own would be the sum less the others'."""
        if not self._hides_counts:
            return super().evaluate(current, state, state_ids, split)
        last_rounds: list[int | None] = [0 if site in state_ids else None for site in self._ledger.roster]
        numbers, tensors = self._for_all(current, state, last_rounds, False, False)
        # The sites first only score, since one that fails once the counts are asked for spoils them for good.
        scored = self._score(current, state_ids, split, lambda site: (numbers, tensors), hold=True)
        try:
            sites, counts = self._collect(
                current, split, {site: each for site, (each, _) in scored.by_site.items()}
            )
        except RoundFailed as failure:
            if split == "test":
                raise CountsWithheld(failure.what, failure.causes, diverged=False) from None
            self._say(f"{failure} The round goes without validation.")
            return Scores({})
        return replace(scored, summed={SUMMED: counts}, summed_sites=sites)

    def _collect(
        self, current: ServerRound, split: Any, scored: Mapping[str, Scored]
    ) -> tuple[list[str], Tensors]:
        setup, number, what = (
            current.setup,
            current.number,
            f"Adding up the {split} counts of round {current.number}",
        )
        fixed = next((header.counted_with for header in scored.values() if header.counted_with), None)
        sites = fixed or [site for site in scored if sum(self._ledger.roster[site].class_counts[split])]
        if missing := set(sites) - scored.keys():
            cause = "it is absent, and a second sum without it would show its counts. Resume when it is back."
            raise RoundFailed(what, dict.fromkeys(missing, cause), diverged=False)
        if not self._present.keys() >= set(sites):
            _require_all(what, self._call_roll(sites, number, len(sites), split), sites)
        layout, cohort = self._counts_layout(setup, split), self._cohort(sites)
        expected = as_group(fixed_point.coded_layout(layout, {}), MASKED)
        requests = {
            site: Message(Collect(**self._common(site, number), split=split, cohort=cohort)) for site in sites
        }
        replies = self._ask(
            requests, lambda reply: layout_problem(reply.tensors, expected), len(sites), split
        )
        _require_all(what, replies, sites)
        try:
            counts = setup.task.from_sum(_read_sum(replies, layout, {}), setup.classes)
            problem = setup.task.counts_problem(counts, setup.classes, self._replicates(split))
        except Wrapped:
            problem = "it fails its check"
        if problem:
            raise RoundFailed(what, {"server": f"the sum cannot be used: {problem}."}, diverged=False)
        return sites, counts

    def _counts_layout(self, setup: Setup, split: str) -> Tensors:
        return setup.task.summand_layout(setup.classes, self._replicates(split))


def _require_all(what: str, replies: Replies, sites: list[str]) -> None:
    if len(replies.headers) < len(sites):
        raise RoundFailed(what, replies.causes, diverged=False)


def _read_sum(replies: Replies, layout: Tensors, grids: Mapping[str, Grid]) -> Tensors:
    total = masks.add_up(in_group(replies.loader(site)(), MASKED) for site in replies.headers)
    try:
        return fixed_point.decode(total, layout, grids)
    except MasksRemain:
        raise RunError(
            f"The masks of {', '.join(replies.headers)} do not cancel: the sites were not told the same, or "
            "a filter changed a message. Nothing of that sum was used."
        ) from None
