"""Whom a site masks with, and what it must remember so that no two sums betray it.

The run's record is on disk, because a site's process may end between any two requests.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from silonorm.core.errors import RunError
from silonorm.core.files import read_json, write_json, writing
from silonorm.federation.protocol.messages import Cohort, Offer
from silonorm.federation.protocol.subgroups import Subgroup, summable
from silonorm.privacy.keys import Endorser, SiteKey, fingerprint
from silonorm.privacy.policy import SecurePolicy
from silonorm.study import Study
from silonorm.uplink import masks

RECORD_FORMAT = 1
SEEDS_FORMAT = 1
# Weights stay as in round 1 when a site's data change, so a share may be somewhat below its due.
_LEAST_OF_ITS_DUE = 0.5


class _Record(BaseModel):
    format: int = RECORD_FORMAT
    # The site's own, and those of its peers that it has checked.
    offers: dict[str, Offer] = {}
    # The last request that it has masked for under its present offer.
    number: int = 0
    # By split, the one cohort with which it adds up its counts in this run.
    counted_with: dict[str, list[str]] = {}


@dataclass
class Keyring:
    study: Study
    site: str
    folder: Path
    key_file: Path
    # Outlasts the run.
    seeds_file: Path
    policy: SecurePolicy
    endorser: Endorser | None

    def __post_init__(self) -> None:
        self._secrets: dict[str, bytes] = {}
        self._record = _Record()

    def offer(self, images: dict[str, int], part: str, subgroups: list[Subgroup]) -> Offer:
        """A new salt gives new masks, so the requests' numbers may start again."""
        public = self._key.public
        endorsement = self.endorser.endorse(_statement(self.site, public)) if self.endorser else {}
        own = Offer(
            key=public,
            salt=secrets.token_hex(16),
            images=images,
            part=part,
            subgroups=subgroups,
            endorsement=endorsement,
        )
        with self._recording() as record:
            record.offers, record.number = {self.site: own.model_copy(update={"endorsement": {}})}, 0
        return own

    @contextmanager
    def serving(self, cohort: Cohort, split: str) -> Iterator[None]:
        """Around a request whose reply is masked. Its number is on disk as used before that reply leaves."""
        with self._recording() as record:
            if cohort.number <= record.number:
                raise RunError("it was asked to use a mask twice.")
            for peer, offer in cohort.offers.items():
                if peer != self.site:
                    self._require_authentic(peer, offer)
                    record.offers[peer] = offer.model_copy(update={"endorsement": {}})
            if problem := self._cohort_problem(cohort, split):
                raise RunError(problem)
            if split != "train":
                record.counted_with[split] = sorted(cohort.weights)
            record.number = cohort.number
            yield

    def counted_with(self, split: str) -> list[str]:
        return self._read().counted_with.get(split, [])

    def summed_subgroups(self, cohort: Cohort) -> list[Subgroup]:
        """For the request that is being served. The peers' offers go into the masks, so they hold."""
        return summable([self._record.offers[site].subgroups for site in cohort.weights])

    def secrets_and_context(self, cohort: Cohort, told: str) -> tuple[dict[str, bytes], str]:
        """For the request that is being served."""
        offers = {site: self._record.offers[site] for site in cohort.weights}
        keys = {peer: offer.key for peer, offer in offers.items() if peer != self.site}
        self._secrets |= {
            key: self._key.secret_with(key) for key in set(keys.values()) - self._secrets.keys()
        }
        facts = [self._record.number, told, {site: offer.model_dump() for site, offer in offers.items()}]
        return {peer: self._secrets[key] for peer, key in keys.items()}, masks.digest(facts)

    @cached_property
    def seed_has_served_other_sites(self) -> bool:
        """Two studies with one seed start from the same weights and batches, whichever sites they have."""
        path, seed = self.seeds_file, f"{self.study.model.name} {self.study.seed}"
        sites = [sorted(self.study.training_sites), self.study.sites_per_round]
        with _locked(path):
            known = read_json(path, SEEDS_FORMAT)["sites"] if path.exists() else {}
            if seed not in known:
                write_json(path, {"format": SEEDS_FORMAT, "sites": known | {seed: sites}})
        return bool(known.get(seed, sites) != sites)

    def _require_authentic(self, peer: str, offer: Offer) -> None:
        if self.policy.peers is not None and self.policy.peers.get(peer) != fingerprint(offer.key):
            raise RunError(
                f"the key that it was given for {peer} is not the pinned one (policy.secure.peers)."
            )
        statement = _statement(peer, offer.key)
        if self.endorser and not self.endorser.is_endorsed(peer, statement, offer.endorsement):
            raise RunError(f"the key that it was given for {peer} is not signed by that site's certificate.")

    def _cohort_problem(self, cohort: Cohort, split: str) -> str | None:
        offers, sites, fewest = self._record.offers, sorted(cohort.weights), self.policy.min_sites
        if self.site not in sites or not set(sites) <= offers.keys() & set(self.study.training_sites):
            return "it was named a cohort whose keys it does not have."
        images = {site: offers[site].images[split] for site in sites}
        if (count := sum(map(bool, images.values()))) < fewest:
            return f"the sum would hold {count} sites' {split} images, and it requires {fewest}."
        if split != "train":
            earlier = self._record.counted_with.get(split, sites)
            return (
                None if earlier == sites else f"it adds up its {split} counts only with {', '.join(earlier)}."
            )
        part = offers[self.site].part
        if (count := sum(offers[site].part == part for site in sites)) < fewest:
            return f"only {count} of the sites would train {part}, and it requires {fewest} in any sum."
        by_samples = self.study.federation.weights == "samples"
        due = images[self.site] / sum(images.values()) if by_samples else 1 / len(sites)
        if cohort.share(self.site) < _LEAST_OF_ITS_DUE * due:
            return "it was given under half of its due weight, which would expose the other sites."
        return None

    @cached_property
    def _key(self) -> SiteKey:
        return SiteKey(self.key_file)

    @property
    def _path(self) -> Path:
        return self.folder / "cohorts.json"

    def _read(self) -> _Record:
        return _Record.model_validate(read_json(self._path, RECORD_FORMAT) if self._path.exists() else {})

    @contextmanager
    def _recording(self) -> Iterator[_Record]:
        with _locked(self._path):
            self._record = self._read()
            yield self._record
            write_json(self._path, self._record.model_dump(mode="json"))


def _statement(site: str, key: str) -> str:
    return f"silonorm: {site} masks with the X25519 key {key}"


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with writing(path):
        lock = FileLock(path.with_name(f".{path.name}.lock")).acquire()
    with lock:
        yield
