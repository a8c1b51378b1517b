"""A site's round under `privacy.secure`: what it trains on, and the masks under which everything leaves."""

from silonorm.core.errors import RunError
from silonorm.core.seeds import random_stream
from silonorm.core.tensors import Tensors, as_group
from silonorm.federation.protocol.messages import Cohort, Train
from silonorm.federation.protocol.sums import MASKED, as_summand
from silonorm.federation.site.keyring import Keyring
from silonorm.federation.site.step import AskServer, Kept, SiteStep
from silonorm.methods.records import Broadcast
from silonorm.methods.workbench import Workbench
from silonorm.uplink import fixed_point, masks
from silonorm.uplink.fixed_point import Grid


class Masker:
    """Its masks depend on all that it has been told so far."""

    def __init__(self, keyring: Keyring, cohort: Cohort, facts: object, tensors: Tensors) -> None:
        self._keyring, self._cohort = keyring, cohort
        agreed = cohort.model_dump(exclude={"offers", "number"})
        self._told = masks.digest([keyring.study.fingerprint(), agreed, facts], tensors)

    def masked(self, tensors: Tensors, grids: dict[str, Grid] | None = None) -> Tensors:
        site = self._keyring.site
        coded = fixed_point.encode(tensors, self._cohort.share(site), grids or {})
        masks.add_masks(coded, site, *self._keyring.secrets_and_context(self._cohort, self._told))
        return as_group(coded, MASKED)


class MaskedRound(Masker):
    def __init__(self, keyring: Keyring, request: Train, down: Broadcast, kept: Kept) -> None:
        """`kept` is then what the round starts from."""
        assert request.cohort
        self._sites = sorted(request.cohort.weights)
        if not request.cohort.in_step:
            # Residuals of an earlier cohort would add up to those of the sites that have left it.
            kept = Kept(kept.state, {})
        if not (kept.lineage[1:] == tuple(self._sites) if request.cohort.in_step else down.stands_alone):
            raise RunError("it was asked to build on a round that it did not take with this cohort.")
        self.kept = kept
        facts = [request.run_id, request.round, down.numbers(), kept.lineage]
        super().__init__(keyring, request.cohort, facts, down.flat())

    def vary_batches(self, bench: Workbench) -> None:
        """Two cohorts' sums over the same batches would differ by exactly the missing site's update.

        So any but the planned cohort trains on a resample of its own, which also varies full batches.
        """
        study, changes = self._keyring.study, self._cohort.changes
        as_planned = self._sites == sorted(study.planned_sites(bench.round)) and not changes
        if not self._keyring.seed_has_served_other_sites and as_planned:
            return
        # DP-SGD draws secret samples anyway, and an image that came twice would break its bound.
        if study.noise and study.noise.is_dp_sgd and study.noise.noise_multiplier:
            return
        random = random_stream(study.seed, "resample", bench.name, bench.round, changes, *self._sites)
        bench.training_split, bench.validation_split = (
            split.subset(random.choice(len(split), len(split))) if len(split) else split
            for split in (bench.training_split, bench.validation_split)
        )

    def asking(self, ask_server: AskServer | None) -> AskServer | None:
        def ask(question: Tensors) -> Tensors:
            assert ask_server
            answer = ask_server(self.masked(question))
            self._told = masks.digest(self._told, answer)
            return answer

        return ask_server and ask

    def update(self, step: SiteStep, loss: float | None) -> Tensors:
        assert step.outgoing
        update = step.method.records.up.from_flat(step.outgoing.wire, step.numbers)
        summand = as_summand(update, step.bench.setup, step.bench.name, loss)
        grids = (Grid(*grid) for grid in self._cohort.grids)
        return self.masked(summand, dict(zip(fixed_point.adaptive(summand), grids, strict=True)))

    @property
    def lineage(self) -> tuple[str, ...]:
        return (self._told, *self._sites)
