"""A site's round under `privacy.secure`: what it trains on, and the masks under which everything leaves.

The invariant: no two sums that a server can obtain share their inputs at all sites but one. A site draws its
images by a secret of the run, together with everything that could differ at one site alone: the cohort, its
weights, and each site's data, secret and state. So if anything changes at one site, all sites draw anew.
"""

from typing import Any

from silonorm.core.errors import RunError
from silonorm.core.tensors import Tensors, as_group
from silonorm.federation.protocol.messages import Collect, Train
from silonorm.federation.protocol.sums import MASKED, as_summand
from silonorm.federation.site.keyring import Keyring
from silonorm.federation.site.protection import DPSGDWorkbench
from silonorm.federation.site.step import AskServer, Kept, SiteStep
from silonorm.federation.site.store import RunSecret
from silonorm.methods.records import Broadcast
from silonorm.uplink import fixed_point, masks
from silonorm.uplink.fixed_point import Grid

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
