"""Whom a site masks with, which sums it agrees to, and what it remembers of them.

The records are on disk, because a site's process may end between any two requests.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel

from silonorm.core.errors import RunError
from silonorm.core.files import read_json, write_json, writing
from silonorm.core.tensors import Tensors, as_group
from silonorm.federation.messages import (
    MASKED,
    Answer,
    Cohort,
    Collect,
    Offer,
    Subgroup,
    Train,
    as_summand,
    origin_of,
    summable,
)
from silonorm.federation.site.store import RunSecret
from silonorm.federation.site.train import AskServer, DPSGDWorkbench, Kept, SiteStep
from silonorm.methods.plan import Broadcast
from silonorm.privacy import fixed_point, masks
from silonorm.privacy.fixed_point import Grid
from silonorm.privacy.masks import Endorser, SiteKey, fingerprint
from silonorm.privacy.policy import SecurePolicy
from silonorm.study import Study

RECORD_FORMAT = 2
REPEATS_FORMAT = 1
# An honest server repeats a round once for each site that fails in it, and now and then for a wider grid.
SPARE_REPEATS = 8
# Weights stay as in round 1 when a site's data change, so a share may be somewhat below its due.
_LEAST_OF_ITS_DUE = 0.5


class _Record(BaseModel):
    # The site's own, and those of its peers that it has checked.
    offers: dict[str, Offer] = {}
    # The last request that it has masked for under its present offer.
    number: int = 0
    # Each site's weight as it was first named, which holds for the run.
    weights: dict[str, float] = {}
    # The latest round that it has trained, and how many answers it has had in its last attempt at a round.
    round: int = 0
    answers: int = 0
    # By split, the one cohort with which it adds up its counts in this run.
    counted_with: dict[str, list[str]] = {}


@dataclass
class Keyring:
    study: Study
    site: str
    folder: Path
    key_file: Path
    policy: SecurePolicy
    endorser: Endorser | None

    def __post_init__(self) -> None:
        self._secrets: dict[str, bytes] = {}
        self._record = _Record()

    def offer(self, **about: Any) -> Offer:
        """A new salt gives new masks, so the requests' numbers may start again."""
        public = self.key.public
        endorsement = self.endorser.endorse(_statement(self.site, public)) if self.endorser else {}
        own = Offer(key=public, salt=secrets.token_hex(16), endorsement=endorsement, **about)
        with self._recording() as record:
            record.offers, record.number = {self.site: own.model_copy(update={"endorsement": {}})}, 0
        return own

    @contextmanager
    def serving(self, request: Train | Answer | Collect, inputs: str) -> Iterator[None]:
        """Around a request whose reply is masked. Its number is on disk as used before that reply leaves.

        `inputs` is what the site would offer now under that name.
        """
        cohort = request.cohort
        assert cohort
        with self._recording() as record:
            if cohort.number <= record.number:
                raise RunError("it was asked to use a mask twice.")
            for peer, offer in cohort.offers.items():
                if peer != self.site:
                    self._require_authentic(peer, offer)
                    record.offers[peer] = offer.model_copy(update={"endorsement": {}})
            if problem := self._cohort_problem(cohort, inputs) or self._request_problem(request, cohort):
                raise RunError(problem)
            record.number = cohort.number
            if isinstance(request, Collect):
                record.counted_with[request.split] = sorted(cohort.weights)
            else:
                record.weights |= cohort.weights
                record.answers = request.exchange + 1 if isinstance(request, Answer) else 0
            yield

    def count_attempt(self, round_number: int, request: str) -> None:
        """`request` is a digest of what the sum depends on. The same request again tells nothing new."""
        if round_number > self._record.round:
            self._record.round = round_number
            return
        path = self.folder / "repeats.json"
        by_round = read_json(path, REPEATS_FORMAT)["rounds"] if path.exists() else {}
        repeats = by_round.setdefault(str(round_number), [])
        if request[:16] in repeats:
            return
        if len(repeats) >= SPARE_REPEATS + self.study.sites_per_round:
            raise RunError(
                f"it has repeated round {round_number} in {len(repeats)} different ways, and gives no more "
                "sums of it. If failures caused them, its staff can delete repeats.json in its folder."
            )
        repeats.append(request[:16])
        write_json(path, {"format": REPEATS_FORMAT, "rounds": by_round})

    def counted_with(self, split: str) -> list[str]:
        return self._read().counted_with.get(split, [])

    def offers(self, cohort: Cohort) -> dict[str, Offer]:
        """For the request that is being served. They go into the masks, so no sum comes of a forged one."""
        return {site: self._record.offers[site] for site in cohort.weights}

    def summed_subgroups(self, cohort: Cohort) -> list[Subgroup]:
        return summable([offer.subgroups for offer in self.offers(cohort).values()])

    def secrets_and_context(self, cohort: Cohort, told: str) -> tuple[dict[str, bytes], str]:
        """For the request that is being served."""
        offers = self.offers(cohort)
        keys = {peer: offer.key for peer, offer in offers.items() if peer != self.site}
        self._secrets |= {key: self.key.secret_with(key) for key in set(keys.values()) - self._secrets.keys()}
        facts = [self._record.number, told, {site: offer.model_dump() for site, offer in offers.items()}]
        return {peer: self._secrets[key] for peer, key in keys.items()}, masks.digest(facts)

    @cached_property
    def key(self) -> SiteKey:
        return SiteKey(self.key_file)

    def _require_authentic(self, peer: str, offer: Offer) -> None:
        if self.policy.peers is not None and self.policy.peers.get(peer) != fingerprint(offer.key):
            raise RunError(
                f"the key that it was given for {peer} is not the pinned one (policy.secure.peers)."
            )
        statement = _statement(peer, offer.key)
        if self.endorser and not self.endorser.is_endorsed(peer, statement, offer.endorsement):
            raise RunError(f"the key that it was given for {peer} is not signed by that site's certificate.")

    def _cohort_problem(self, cohort: Cohort, inputs: str) -> str | None:
        known, sites = self._record.offers.keys(), set(cohort.weights)
        if self.site not in sites or not sites <= known & set(self.study.training_sites):
            return "it was named a cohort whose keys it does not have."
        offers, holders = self.offers(cohort), dict[str, str]()
        if offers[self.site].inputs != inputs:
            return "its data have changed since its peers last heard of them. Stop the job, and resume it."
        for site in sorted(sites):
            if (first := holders.setdefault(offers[site].key, site)) != site:
                return f"{first} and {site} have the same key. One of them must delete its copied key file."
        return None

    def _request_problem(self, request: Train | Answer | Collect, cohort: Cohort) -> str | None:
        sites, fewest = sorted(cohort.weights), self.policy.min_sites
        split = request.split if isinstance(request, Collect) else "train"
        images = {site: offer.images[split] for site, offer in self.offers(cohort).items()}
        if (count := sum(map(bool, images.values()))) < fewest:
            return f"the sum would hold {count} sites' {split} images, and it requires {fewest}."
        if isinstance(request, Collect):
            earlier = self._record.counted_with.get(split, sites)
            return (
                None if earlier == sites else f"it adds up its {split} counts only with {', '.join(earlier)}."
            )
        if isinstance(request, Answer):
            is_next = request.exchange == self._record.answers
            return None if is_next else "it was sent an answer out of turn."
        if cohort.states.get(self.site) != origin_of(request.state_id):
            return "it was named another state than its peers were told."
        return self._round_problem(request.round, cohort, images)

    def _round_problem(self, number: int, cohort: Cohort, images: dict[str, int]) -> str | None:
        study, offers, fewest = self.study, self.offers(cohort), self.policy.min_sites
        if not (1 <= number <= study.rounds and set(offers) <= set(study.planned_sites(number))):
            return f"the study has no round {number} with these sites, so its policy was not checked for it."
        part = offers[self.site].part
        if (count := sum(offer.part == part for offer in offers.values())) < fewest:
            return f"only {count} of the sites would train {part}, and it requires {fewest} in any sum."
        if any(self._record.weights.get(site, weight) != weight for site, weight in cohort.weights.items()):
            return "the sites' weights are not those that it was first given, which hold for the whole run."
        by_samples = study.federation.weights == "samples"
        due = images[self.site] / sum(images.values()) if by_samples else 1 / len(offers)
        if cohort.share(self.site) < _LEAST_OF_ITS_DUE * due:
            return "it was given under half of its due weight, which would expose the other sites."
        return None

    @property
    def _path(self) -> Path:
        return self.folder / "cohorts.json"

    def _read(self) -> _Record:
        return _Record.model_validate(read_json(self._path, RECORD_FORMAT) if self._path.exists() else {})

    @contextmanager
    def _recording(self) -> Iterator[_Record]:
        with locked(self._path):
            self._record = self._read()
            yield self._record
            write_json(self._path, {"format": RECORD_FORMAT} | self._record.model_dump(mode="json"))


def _statement(site: str, key: str) -> str:
    return f"silonorm: {site} masks with the X25519 key {key}"


@contextmanager
def locked(path: Path) -> Iterator[None]:
    with writing(path):
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire()
    with lock:
        yield


# A site's round under `privacy.secure`: what it trains on, and the masks under which everything leaves.
#
# The invariant: no two sums that a server can obtain share their inputs at all sites but one. A site draws its
# images by a secret of the run, together with everything that could differ at one site alone: the cohort, its
# weights, and each site's data, secret and state. So if anything changes at one site, all sites draw anew.


# All else in a request goes into the masks. These differ from site to site. The cohort's `states` stand for
# `state_id`, and its offers for `data`; `best_state_id` only says which file to keep.
UNBOUND = {"request_id", "state_id", "best_state_id", "data"}
# These go into the masks, and differ between a round and its repetition after a crash.
_PASSING = {"run_id", "version", "store"}


class Masker:
    """Its masks depend on all that it has been told so far."""

    def __init__(self, keyring: Keyring, request: Train | Collect, facts: object) -> None:
        assert request.cohort
        self._keyring, self._cohort = keyring, request.cohort
        self._told = masks.digest([_told(request, UNBOUND), facts])

    def masked(self, tensors: Tensors, grids: dict[str, Grid] | None = None) -> Tensors:
        site = self._keyring.site
        coded = fixed_point.encode(tensors, self._cohort.share(site), grids or {})
        masks.add_masks(coded, site, *self._keyring.secrets_and_context(self._cohort, self._told))
        return as_group(coded, MASKED)


class MaskedRound(Masker):
    def __init__(self, keyring: Keyring, request: Train, down: Broadcast, kept: Kept) -> None:
        """`kept` is then what the round starts from."""
        assert request.cohort
        cohort, self._request = request.cohort, request
        self._sites = sorted(cohort.weights)
        if not cohort.in_step:
            # Residuals of an earlier cohort would add up to those of the sites that have left it.
            kept = Kept(kept.state, {})
        if not (kept.lineage[1:] == tuple(self._sites) if cohort.in_step else down.stands_alone):
            raise RunError("it was asked to build on a round that it did not take with this cohort.")
        self.kept = kept
        received = masks.digest(kept.lineage, down.flat())
        super().__init__(keyring, request, received)
        self._inputs = {site: (offer.inputs, offer.part) for site, offer in keyring.offers(cohort).items()}
        self._made_from = masks.digest([_told(request, UNBOUND | _PASSING), received, self._inputs])
        keyring.count_attempt(request.round, self._made_from)

    def secret_seed(self, secret: RunSecret) -> str | None:
        """What the site draws its images by. None: by the study's seed."""
        request, cohort = self._request, self._cohort
        as_planned = self._sites == sorted(self._keyring.study.planned_sites(request.round))
        if secret.began_seeded and request.state_id and as_planned and not cohort.changes:
            return None
        # Sites in step have all their states from one sum. Without those the seed lasts, and so do epochs.
        states = {} if cohort.in_step else cohort.states
        told = [request.fingerprint, request.variates_since, cohort.changes, cohort.weights, states]
        return masks.digest([secret.value, told, self._inputs])

    def asking(self, ask_server: AskServer | None) -> AskServer | None:
        def ask(question: Tensors) -> Tensors:
            assert ask_server
            answer = ask_server(self.masked(question))
            answered = masks.digest([], answer)
            self._told, self._made_from = (
                masks.digest([old, answered]) for old in (self._told, self._made_from)
            )
            return answer

        return ask_server and ask

    def update(self, step: SiteStep, loss: float | None) -> Tensors:
        assert step.outgoing
        update, bench = step.method.records.up.from_flat(step.outgoing.wire, step.numbers), step.bench
        summand = as_summand(update, bench.setup, bench.name, loss)
        named = (Grid(*grid) for grid in self._cohort.grids)
        grids = dict(zip(fixed_point.adaptive(summand), named, strict=True))
        if isinstance(bench, DPSGDWorkbench) and bench.share and bench.deviation_of_gradient:
            fixed_point.require_fine_grids(
                summand, self._cohort.share(bench.name), grids, bench.deviation_of_gradient
            )
        return self.masked(summand, grids)

    @property
    def lineage(self) -> tuple[str, ...]:
        """A digest of all that the round's result was made from, and then the round's sites."""
        return (self._made_from, *self._sites)


def _told(request: Train | Collect, without: set[str]) -> dict[str, Any]:
    """The masks take the cohort's number and offers from the keyring, since offers are sent only once."""
    return request.model_dump(exclude=dict.fromkeys(without, True) | {"cohort": {"number", "offers"}})
