"""The server's side of each kind of request: what it sends, what it accepts, and who may be missing."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from silonorm.core.errors import RunError
from silonorm.core.tensors import Tensors
from silonorm.federation.protocol.messages import (
    Answer,
    Evaluate,
    Message,
    Prepare,
    Question,
    Ready,
    Scored,
    Train,
    Trained,
)
from silonorm.federation.protocol.transport import Transport
from silonorm.federation.server.checkpoint import Absence, Ledger
from silonorm.federation.server.inbox import Check, Replies, Spool, layout_problem
from silonorm.federation.server.workbench import ServerWorkbench
from silonorm.federation.site.store import round_of
from silonorm.methods.interface import ServerRound, Setup
from silonorm.methods.state import Contribution, ServerState, Update, in_group
from silonorm.study import Study
from silonorm.tasks.tally import tally_problem
from silonorm.version import VERSION

MAX_EXCHANGES = 100_000


class RoundFailed(RunError):
    """`causes` holds the reason of each site that is out, or the server's own."""

    def __init__(self, what: str, causes: Mapping[str, str], diverged: bool) -> None:
        by_cause: dict[str, list[str]] = {}
        for site, cause in sorted(causes.items()):
            by_cause.setdefault(cause, []).append(site)
        listed = " ".join(f"{', '.join(sites)}: {cause}" for cause, sites in by_cause.items())
        super().__init__(f"{what} failed. {listed}")
        self.diverged = diverged


@dataclass(frozen=True)
class TrainedRound:
    state: ServerState
    replies: dict[str, Trained]


class Requester:
    """Asks the sites, and books the traffic and the absences in `ledger`."""

    def __init__(
        self, study: Study, ledger: Ledger, transport: Transport, folder: Path, say: Callable[[str], None]
    ) -> None:
        self._study = study
        self._ledger = ledger
        self._transport = transport
        self._spool = Spool(folder / ".replies")
        self._say = say
        self._fingerprint = study.fingerprint()
        self._server: ServerWorkbench | None = None

    def prepare(self, everyone: bool) -> dict[str, Ready]:
        """A site may be offline unless `everyone` is needed, but one that refuses stops the study."""
        sites, what = self._study.site_names, "Preparing the sites"
        requests = {site: Message(Prepare(**self._common(site, self._ledger.round))) for site in sites}
        # Hear them all out, so that one error lists every site's problem.
        replies = self._ask(requests, _ready_problem, 0, "preparation")
        if replies.refused or len(replies.headers) < (len(sites) if everyone else self._needed(len(sites))):
            raise RoundFailed(what, replies.causes, diverged=False)
        return {site: header for site, header in replies.headers.items() if isinstance(header, Ready)}

    def train(self, current: ServerRound, state: ServerState, sites: list[str], store: bool) -> TrainedRound:
        """One round: the sites' steps, any exchanges in mid-round, and the server's step."""
        method = self._study.method
        current = self._equipped(current, sites)
        needed = self._needed(len(sites))
        requests = {site: self._train_request(current, state, site, store) for site in sites}
        template = method.update_template(current, state)
        updates: dict[str, tuple[Trained, Callable[[], Tensors]]] = {}
        causes: dict[str, str] = {}
        for exchange in range(MAX_EXCHANGES):
            check = partial(self._training_problem, current, template, exchange)
            replies = self._ask(requests, check, needed - len(updates), "training")
            self._ledger.exchanges += not method.pools_data
            causes |= replies.causes
            if len(updates) + len(replies.headers) < needed:
                raise RoundFailed(f"Round {current.number}", causes, replies.diverged)
            questions = {}
            for site, header in replies.headers.items():
                if isinstance(header, Trained):
                    updates[site] = (header, replies.loader(site))
                else:
                    questions[site] = replies.loader(site)()
            if not questions:
                break
            state, answers = method.answer(current, state, questions)
            # Answered questions must not pile up on disk, but a finished site's update may be waiting there.
            if not (updates and template.flat()):
                self._spool.clear()
            requests = {
                site: Message(Answer(**self._common(site, current.number), exchange=exchange), answers[site])
                for site in questions
            }
        else:
            raise RunError(f"Round {current.number} did not end within {MAX_EXCHANGES:,} exchanges.")
        trained = {site: updates[site][0] for site in sites if site in updates}
        contributions = [
            Contribution(site, current.weights[site], reply.scalars, partial(_load_update, *updates[site]))
            for site, reply in trained.items()
        ]
        return TrainedRound(method.server_step(current, state, contributions), trained)

    def evaluate(
        self, setup: Setup, state: ServerState, state_ids: Mapping[str, str], round_number: int, split: Any
    ) -> dict[str, tuple[Scored, Tensors]]:
        """Have the sites score the model of `round_number`. All sites take the test, to get their model."""
        requests = {}
        for site, ready in self._ledger.roster.items():
            if split == "test" or sum(ready.class_counts[split]):
                state_id = state_ids.get(site)
                sent = self._study.method.evaluation_broadcast(
                    setup, state, round_of(state_id) if state_id else None
                )
                common = self._common(site, round_number) | {"state_id": state_id}
                requests[site] = Message(Evaluate(**common, split=split, scalars=sent.scalars), sent.flat())
        if not requests:
            return {}
        replicates = self._study.evaluation.replicates if split == "test" else 0
        # Sites with nothing to score count as present.
        needed = self._needed(len(self._ledger.roster)) - (len(self._ledger.roster) - len(requests))
        replies = self._ask(requests, partial(_scores_problem, setup.classes, replicates), needed, split)
        if len(replies.headers) < needed:
            raise RoundFailed(f"The {split} of round {round_number}", replies.causes, replies.diverged)
        return {
            site: (header, replies.loader(site)())
            for site, header in replies.headers.items()
            if isinstance(header, Scored)
        }

    def release_replies(self) -> None:
        self._spool.clear()

    def _equipped(self, current: ServerRound, sites: list[str]) -> ServerRound:
        self._server = self._server or ServerWorkbench(self._study, current.setup)
        self._server.start_round(current.number)
        samples = sum(sum(self._ledger.roster[site].class_counts["train"]) for site in sites)
        return replace(current, samples=samples, server=self._server)

    def _train_request(self, current: ServerRound, state: ServerState, site: str, store: bool) -> Message:
        state_id = self._ledger.state_ids.get(site)
        sent = self._study.method.broadcast(current, state, round_of(state_id) if state_id else None)
        best = self._ledger.best_state_ids.get(site)
        common = self._common(site, current.number)
        return Message(Train(**common, best_state_id=best, store=store, scalars=sent.scalars), sent.flat())

    def _training_problem(
        self, current: ServerRound, template: Update, exchange: int, reply: Message
    ) -> str | None:
        header, method = reply.header, self._study.method
        if isinstance(header, Question) and method.exchanges and header.exchange == exchange:
            return method.question_problem(current, exchange, reply.tensors)
        if not isinstance(header, Trained):
            return f"it is a {header.kind} message, not an update"
        if round_of(header.state_id) != current.number:
            return f"it is stale: it comes from round {round_of(header.state_id)}"
        if header.scalars.keys() != template.scalars.keys():
            return f"it has the scalars {sorted(header.scalars)}, not {sorted(template.scalars)}"
        return layout_problem(reply.tensors, template.flat()) or method.scalar_problem(header.scalars)

    def _ask(self, requests: Mapping[str, Message], check: Check, needed: int, during: str) -> Replies:
        ledger, timeout = self._ledger, self._study.federation.round_timeout
        replies = Replies(requests, check, needed, self._spool)
        self._transport.ask(requests, replies, timeout)
        replies.close(timeout)
        # Pooled training stands for one machine, where nothing would cross a wire.
        federated = during == "training" and not self._study.method.pools_data
        traffic = ledger.training_bytes if federated else ledger.other_bytes
        traffic.up += replies.bytes
        traffic.down += sum(request.size for request in requests.values())
        number = next(iter(requests.values())).header.round
        for site, cause in sorted(replies.causes.items()):
            ledger.absences.append(Absence(round=number, site=site, during=during, cause=cause))
        if during != "preparation" and len(replies.headers) >= needed:
            for site, cause in sorted((replies.stale | replies.causes).items()):
                self._say(f"Round {number}, {during}, {site}: {cause}")
        return replies

    def _needed(self, asked: int) -> int:
        return min(self._study.federation.min_sites or asked, asked)

    def _common(self, site: str, round_number: int) -> dict[str, Any]:
        return {
            "request_id": secrets.token_hex(8),
            "round": round_number,
            "run_id": self._ledger.run_id,
            "version": VERSION,
            "fingerprint": self._fingerprint,
            "state_id": self._ledger.state_ids.get(site),
            "variates_since": self._ledger.variates_since,
        }


def _load_update(header: Trained, load: Callable[[], Tensors]) -> Update:
    return Update.from_flat(load(), header.scalars)


def _ready_problem(reply: Message) -> str | None:
    if not isinstance(reply.header, Ready):
        return f"it is a {reply.header.kind} message, not a description of the site"
    counts = reply.header.class_counts.values()
    whole = len(counts) == 3 and all(
        len(row) == len(reply.header.classes) and min(row) >= 0 for row in counts
    )
    return None if whole else "its class counts are incomplete"


def _scores_problem(classes: int, replicates: int, reply: Message) -> str | None:
    if not isinstance(reply.header, Scored):
        return f"it is a {reply.header.kind} message, not scores"
    own, cross_site = (in_group(reply.tensors, group) for group in ("own", "cross_site"))
    tallies: Iterable[Tensors] = (own, cross_site) if cross_site else (own,)
    return next(filter(None, (tally_problem(counts, classes, replicates) for counts in tallies)), None)
