"""Collect the replies to one set of requests, and keep out any that must not reach the model."""

import secrets
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from silonorm.core.errors import RunError, SilonormError
from silonorm.core.files import natural_order, tensor_write_error, write_failure
from silonorm.core.process import Say
from silonorm.core.tensors import Tensors, first_non_finite, in_group
from silonorm.federation.messages import (
    Answer,
    Describe,
    Described,
    Evaluate,
    Failed,
    Message,
    Prepare,
    Question,
    Ready,
    Reply,
    Request,
    Scored,
    SiteCohort,
    Subgroup,
    Train,
    Trained,
    Transport,
    group_name,
    round_of,
)
from silonorm.federation.server.checkpoint import Absence, Ledger, Tallies
from silonorm.methods.base import Exchanging, Visit
from silonorm.methods.plan import Kind, ServerState, Total, add_up
from silonorm.methods.setup import Setup
from silonorm.methods.workbench import ServerRound
from silonorm.study import Study
from silonorm.tasks.operating_point import OperatingPoint
from silonorm.version import VERSION

# Replies beyond this many bytes wait on disk, so the server's memory does not grow with the sites.
MEMORY_BUDGET = 96 << 20

# Why a reply cannot be used, or None.
Check = Callable[[Message], str | None]


class Spool:
    """Holds tensors until all sites have replied and they can be added up in a fixed order."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bytes = self._files = 0

    def hold(self, tensors: Tensors) -> Callable[[], Tensors]:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._bytes + size <= MEMORY_BUDGET:
            self._bytes += size
            return lambda: tensors
        self._files += 1
        path = self._folder / f"{self._files}.safetensors"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
        except SafetensorError as error:
            raise write_failure(path, tensor_write_error(error)) from error
        except OSError as error:
            raise write_failure(path, error) from error
        return partial(load_file, path)

    def clear(self) -> None:
        self._bytes = self._files = 0
        shutil.rmtree(self._folder, ignore_errors=True)


class Replies:
    """An `Inbox` that needs `needed` good replies."""

    def __init__(self, requests: Mapping[str, Message], check: Check, needed: int, spool: Spool) -> None:
        self._asked = {site: request.header for site, request in requests.items()}
        self._check = check
        self._needed = needed
        self._spool = spool
        self._pending = set(requests)
        self._loaders: dict[str, Callable[[], Tensors]] = {}
        self._headers: dict[str, Request | Reply] = {}
        self._own_error: SilonormError | None = None
        # Why each site that is out is out.
        self.causes: dict[str, str] = {}
        # The sites that did reply, with an error or with something unusable.
        self.refused: set[str] = set()
        self.stale: dict[str, str] = {}
        self.diverged = False
        self.bytes = 0

    @property
    def waiting_for(self) -> set[str]:
        is_hopeless = self._own_error or len(self._headers) + len(self._pending) < self._needed
        return set() if is_hopeless else set(self._pending)

    @property
    def headers(self) -> dict[str, Request | Reply]:
        """The accepted replies, in the order of the requests and not of their arrival."""
        return {site: self._headers[site] for site in self._asked if site in self._headers}

    def loader(self, site: str) -> Callable[[], Tensors]:
        return self._loaders[site]

    def accept(self, site: str, reply: Message) -> bool:
        asked, header = self._asked.get(site), reply.header
        if asked is None or (header.request_id, header.round) != (asked.request_id, asked.round):
            self.stale[site] = (
                f"its reply was rejected as stale: it answers another request, of round {header.round}."
            )
            return False
        if site not in self._pending:
            return False
        self.bytes += reply.size
        if cause := self._cause_against(reply):
            self.refused.add(site)
            self.fail(site, cause)
            return False
        try:
            self._loaders[site] = self._spool.hold(reply.tensors)
        except SilonormError as error:
            self._own_error = error
            return False
        self._headers[site] = header
        self._pending.remove(site)
        return True

    def fail(self, site: str, cause: str) -> None:
        if site in self._pending:
            self._pending.remove(site)
            self.causes[site] = cause if cause.endswith((".", "?")) else f"{cause}."

    def close(self, timeout: float) -> None:
        if self._own_error:
            raise self._own_error
        for site in sorted(self.waiting_for):
            self.fail(site, self.stale.get(site, f"no reply within {timeout:g} s (federation.round_timeout)"))
        self._pending.clear()

    def _cause_against(self, reply: Message) -> str | None:
        if isinstance(reply.header, Failed):
            self.diverged |= reply.header.diverged
            return reply.header.cause[:4000] or "it failed"
        if name := first_non_finite(reply.tensors):
            self.diverged = True
            return f"its reply was rejected: {name} is not finite"
        problem = self._check(reply)
        return problem and f"its reply was rejected: {problem}"


# The server's side of each kind of request: what it sends, what it accepts, and who may be missing.


# A site's accepted reply, and what reads its tensors, perhaps from disk.
Updates = dict[str, tuple[Trained, Callable[[], Tensors]]]

MAX_EXCHANGES = 100_000


class Played(NamedTuple):
    state: ServerState
    replies: dict[str, Trained]
    # The sites' weighted mean, unless noise keeps it back.
    loss: float | None


@dataclass(frozen=True)
class Scores:
    by_site: dict[str, tuple[Scored, Tensors]]
    # Where counts are hidden: their sum, and the sites that are in it.
    summed: Tallies = field(default_factory=dict)
    summed_sites: list[str] = field(default_factory=list)
    summed_subgroups: dict[Subgroup, Tensors] = field(default_factory=dict)

    def subgroups(self, sites: Sequence[str]) -> dict[Subgroup, list[Tensors]]:
        """The counts of each subgroup at these sites."""
        found = defaultdict(list)
        for header, tensors in (self.by_site[site] for site in sites if site in self.by_site):
            for position, subgroup in enumerate(header.subgroups):
                found[subgroup].append(in_group(tensors, group_name(position)))
        if set(self.summed_sites).intersection(sites):
            found.update({subgroup: [counts] for subgroup, counts in self.summed_subgroups.items()})
        return found

    def counts(self, group: str) -> Tallies:
        found = {site: in_group(tensors, group) for site, (_, tensors) in self.by_site.items()}
        return {site: counts for site, counts in found.items() if counts} | (
            self.summed if group == "own" else {}
        )


class RoundFailed(RunError):
    """`causes` holds the reason of each site that is out, or the server's own."""

    def __init__(self, what: str, causes: Mapping[str, str], diverged: bool, refused: bool = False) -> None:
        by_cause: dict[str, list[str]] = {}
        for site, cause in _by_name(causes.items()):
            by_cause.setdefault(cause, []).append(site)
        listed = " ".join(f"{', '.join(sites)}: {cause}" for cause, sites in by_cause.items())
        super().__init__(f"{what} failed. {listed}")
        self.diverged = diverged
        # Asking again would change nothing.
        self.lasting = diverged or refused


class Requester:
    """Asks the sites, and books the traffic and the absences in `ledger`."""

    def __init__(self, study: Study, ledger: Ledger, transport: Transport, folder: Path, say: Say) -> None:
        self._study = study
        self._ledger = ledger
        self._transport = transport
        self._spool = Spool(folder / ".replies")
        self._say = say
        self._fingerprint = study.fingerprint()
        self._method = study.loaded_method
        self._plan = self._method.plan()
        # By site, the frozen weights that it has stored since this process started.
        self._delivered: defaultdict[str, set[str]] = defaultdict(set)
        self._last_causes: dict[str, dict[str, str]] = {}
        # Pooled training stands for one machine, where nothing would cross a wire.
        self._is_federated = not self._plan.first_of(Kind.IMAGES)

    def prepare(self, everyone: bool) -> dict[str, Ready]:
        """A site may be offline unless `everyone` is needed, but one that refuses stops the study."""
        sites, what = self._study.site_names, "Preparing the sites"
        replies = self.inquire(Prepare, Ready, sites)
        if replies.refused or len(replies.headers) < (len(sites) if everyone else self._needed(len(sites))):
            # On resuming, a site that has just restarted may only be waiting for its disks.
            raise RoundFailed(
                what, replies.causes, diverged=False, refused=everyone and bool(replies.refused)
            )
        return {site: header for site, header in replies.headers.items() if isinstance(header, Ready)}

    def describe(self) -> dict[str, SiteCohort]:
        replies = self.inquire(Describe, Described, self._study.site_names)
        if replies.causes:
            raise RoundFailed("Describing the cohort", replies.causes, diverged=False)
        return {site: each.cohort for site, each in replies.headers.items() if isinstance(each, Described)}

    def inquire(
        self,
        kind: type[Request],
        answer: type[Reply],
        sites: Collection[str],
        tensors: Tensors | None = None,
        **keys: Any,
    ) -> Replies:
        """A request outside the rounds. All sites are heard out, so that one error lists every problem."""
        requests = {
            site: Message(kind(**self._common(site, self._ledger.round), **keys), tensors or {})
            for site in sites
        }
        return self._ask(requests, partial(_answer_problem, answer), 0, "preparation")

    def greet(self, setup: Setup) -> None:
        """Called once the sites' weights are known, before any round."""

    def train(self, current: ServerRound, state: ServerState, sites: list[str], store: bool) -> Played:
        """One round: the sites' steps, any exchanges in mid-round, and the server's step on their sum."""
        needed, requests, sent = self._needed(len(sites)), {}, {}
        for site in sites:
            common, best = self._common(site, current.number), self._ledger.best_state_ids.get(site)
            numbers, sent[site] = self._broadcast(current, state, common["state_id"], trains=True)
            header = Train(**common, best_state_id=best, store=store, numbers=numbers)
            requests[site] = Message(header, self._undelivered(site, sent[site]))
        updates: Updates = {}
        causes: dict[str, str] = {}
        for exchange in range(MAX_EXCHANGES):
            check = partial(self._training_problem, current, exchange)
            replies = self._ask(requests, check, needed - len(updates), "training")
            self._ledger.exchanges += self._is_federated
            causes |= replies.causes
            if len(updates) + len(replies.headers) < needed:
                raise RoundFailed(f"Round {current.number}", causes, replies.diverged)
            questions = {}
            for site, reply in replies.headers.items():
                if isinstance(reply, Trained):
                    updates[site] = (reply, replies.loader(site))
                else:
                    questions[site] = replies.loader(site)()
            if not questions:
                break
            assert isinstance(self._method, Exchanging)
            state, answers = self._method.answer(current, state, questions)
            # Answered questions must not pile up on disk, but a finished site's update may be waiting there.
            if not (updates and (self._plan.sharing.leaves or self._plan.sends)):
                self._spool.clear()
            requests = {
                site: Message(Answer(**self._common(site, current.number), exchange=exchange), answers[site])
                for site in questions
            }
        else:
            raise RunError(f"Round {current.number} did not end within {MAX_EXCHANGES:,} exchanges.")
        updates = {site: updates[site] for site in sites if site in updates}
        for site in updates:
            self._note_delivered(current, site, sent[site])
        state = self._method.server_step(current, state, self._total(current, updates))
        trained = {site: header for site, (header, _) in updates.items()}
        losses = [
            (current.weights[site], each.loss) for site, each in trained.items() if each.loss is not None
        ]
        mean = sum(p * loss for p, loss in losses) / sum(p for p, _ in losses) if losses else None
        return Played(state, trained, mean)

    def _total(self, current: ServerRound, updates: Updates) -> Total[Any]:
        """Added in the sites' fixed order, so that the order of their replies changes no rounding."""
        kind, present = self._method.records.up, sum(current.weights[site] for site in updates)
        terms = (
            kind.from_flat(load(), header.numbers).as_term(current.setup, site)
            for site, (header, load) in updates.items()
        )
        shares = [current.weights[site] / present for site in updates]
        return Total(
            add_up(kind, zip(shares, terms, strict=True)),
            present,
            everyone=len(updates) == len(current.weights),
        )

    def evaluate(
        self,
        current: ServerRound,
        state: ServerState,
        state_ids: Mapping[str, str],
        split: Any,
        point: OperatingPoint,
    ) -> Scores:
        """Have the sites score the model of this round. All sites take the test, to get their model."""
        return self._score(
            current,
            state_ids,
            split,
            point,
            lambda site: self._broadcast(current, state, state_ids.get(site), False),
            [site for site in self._ledger.external if self._ledger.roster[site].hides_counts],
        )

    def _score(
        self,
        current: ServerRound,
        state_ids: Mapping[str, str],
        split: Any,
        point: OperatingPoint,
        broadcast: Callable[[str], tuple[dict[str, float], Tensors]],
        holding: Collection[str],
    ) -> Scores:
        ledger, members = self._ledger, self._ledger.members
        requests, left_out = {}, self.without_a_model(current.setup, state_ids)
        for site, ready in ledger.roster.items():
            takes_part = split == "test" or (ready.size(split) and site not in ledger.external)
            if takes_part and site not in left_out:
                common = self._common(site, current.number) | {"state_id": state_ids.get(site)}
                numbers, tensors = broadcast(site)
                header = Evaluate(**common, split=split, numbers=numbers, hold=site in holding, point=point)
                requests[site] = Message(header, self._undelivered(site, tensors))
        if not requests:
            return Scores({})
        # Sites with nothing to score count as present.
        needed = self._needed(len(members)) - len(set(members) - requests.keys())
        external = 0 if self._study.federation.min_sites else len(requests.keys() & ledger.external)
        held = {requests[site].header.request_id for site in holding if site in requests}
        check = partial(_scores_problem, current.setup, self._replicates(split), held)
        replies = self._ask(requests, check, needed + external, split)
        if len(replies.headers) < needed + external or len(replies.headers.keys() & members) < needed:
            raise RoundFailed(f"The {split} of round {current.number}", replies.causes, replies.diverged)
        scored = {site: reply for site, reply in replies.headers.items() if isinstance(reply, Scored)}
        return Scores({site: (reply, replies.loader(site)()) for site, reply in scored.items()})

    def _replicates(self, split: str) -> int:
        return self._study.evaluation.replicates if split == "test" else 0

    def without_a_model(self, setup: Setup, state_ids: Mapping[str, str]) -> list[str]:
        """The sites that have not trained yet, if some weights are each site's own to train."""
        has_own_weights = not self._plan.stays(setup).isdisjoint(setup.roles.trainable)
        return [site for site in self._ledger.roster if has_own_weights and site not in state_ids]

    def release_replies(self) -> None:
        self._spool.clear()

    def _broadcast(
        self, current: ServerRound, state: ServerState, state_id: str | None, trains: bool
    ) -> tuple[dict[str, float], Tensors]:
        down = self._method.broadcast(current, state, Visit(round_of(state_id) if state_id else None, trains))
        return down.numbers(), down.flat()

    def _undelivered(self, site: str, tensors: Tensors) -> Tensors:
        return {name: each for name, each in tensors.items() if name not in self._delivered[site]}

    def _note_delivered(self, current: ServerRound, site: str, tensors: Tensors) -> None:
        self._delivered[site] |= tensors.keys() & {f"model/{name}" for name in current.setup.roles.frozen}

    def _training_problem(self, current: ServerRound, exchange: int, reply: Message) -> str | None:
        header, method = reply.header, self._method
        if (
            isinstance(header, Question)
            and isinstance(method, Exchanging)
            and self._plan.besides
            and header.exchange == exchange
        ):
            return method.question_problem(current, exchange, reply.tensors)
        if problem := self._trained_problem(current, header):
            return problem
        assert isinstance(header, Trained)
        return self._plan.update_problem(current.setup, current.number, reply.tensors, header.numbers)

    @staticmethod
    def _trained_problem(current: ServerRound, header: Request | Reply) -> str | None:
        if not isinstance(header, Trained):
            return f"it is a {header.kind} message, not an update"
        if round_of(header.state_id) != current.number:
            return f"it is stale: it comes from round {round_of(header.state_id)}"
        return None

    def _ask(self, requests: Mapping[str, Message], check: Check, needed: int, during: str) -> Replies:
        ledger, timeout = self._ledger, self._study.federation.round_timeout
        replies = Replies(requests, check, needed, self._spool)
        self._transport.ask(requests, replies, timeout)
        replies.close(timeout)
        traffic = ledger.training_bytes if during == "training" and self._is_federated else ledger.other_bytes
        traffic.up += replies.bytes
        traffic.down += sum(request.size for request in requests.values())
        number = next(iter(requests.values())).header.round
        for site, cause in _by_name(replies.causes.items()):
            ledger.note_absence(Absence(round=number, site=site, during=during, cause=cause))
        if during != "preparation" and len(replies.headers) >= needed:
            causes, before = replies.stale | replies.causes, self._last_causes.get(during, {})
            # A site may be away for thousands of rounds.
            for site, cause in _by_name(causes.items() - before.items()):
                self._say(f"Round {number}, {during}, {site}: {cause}")
            self._last_causes[during] = causes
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
            "data": self._ledger.roster[site].data if site in self._ledger.roster else None,
            "variates_since": self._ledger.variates_since,
        }


def _by_name(causes: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return sorted(causes, key=lambda each: natural_order(each[0]))


def _answer_problem(expected: type[Reply], reply: Message) -> str | None:
    if not isinstance(reply.header, expected):
        return f"it is a {reply.header.kind} message, which does not answer the request"
    if not isinstance(reply.header, Ready):
        return None
    counts = reply.header.class_counts.values()
    whole = len(counts) == 3 and all(
        len(row) == len(reply.header.classes) and min(row) >= 0 for row in counts
    )
    return None if whole else "its class counts are incomplete"


def _scores_problem(setup: Setup, replicates: int, held: Collection[str], reply: Message) -> str | None:
    if not isinstance(reply.header, Scored):
        return f"it is a {reply.header.kind} message, not scores"
    own, cross_site = (in_group(reply.tensors, group) for group in ("own", "cross_site"))
    problem = partial(setup.task.counts_problem, classes=setup.classes, replicates=replicates)
    parts = [in_group(reply.tensors, group_name(place)) for place in range(len(reply.header.subgroups))]
    parts += [own] if own or reply.header.request_id not in held else []
    return next(filter(None, map(problem, [*parts, cross_site] if cross_site else parts)), None)
