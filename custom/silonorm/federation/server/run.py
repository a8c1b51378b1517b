"""The server's side of a study: gather the sites, take the model through the phases, and store the results.

A round counts once its checkpoint is on disk. The sites hear which of their states go with it only in the
next round's requests, so after a crash at any moment server and sites can agree on the last checkpoint.
"""

import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from silonorm.core.errors import ConfigError, RunError, SilonormError
from silonorm.core.process import Say
from silonorm.core.wording import counted
from silonorm.federation.messages import Prepare, Ready, Transport
from silonorm.federation.server import checkpoint as stored
from silonorm.federation.server.checkpoint import Checkpoint, RunRecord
from silonorm.federation.server.phases import PHASES, Federation, Model
from silonorm.federation.server.progress import budget_warnings, site_warnings
from silonorm.federation.server.queries import require_room_for_hidden_counts
from silonorm.federation.server.secure import MaskedSites
from silonorm.federation.server.sites import RoundFailed, Sites
from silonorm.federation.server.summary import results_of
from silonorm.methods.plan import Setup
from silonorm.nn.roles import copy_tensors
from silonorm.results.folders import claim, keep_finished_results
from silonorm.results.schema import Results, write_summary
from silonorm.study import ResolvedStudy, preflight, resolve, write_study
from silonorm.study.networks import initial_network, new_network

_SITES: dict[str, type[Sites]] = {"plain": Sites, "masked": MaskedSites}


class Run:
    def __init__(
        self,
        study: ResolvedStudy,
        folder: Path,
        transport: Transport,
        *,
        resume: bool = False,
        readmit: Iterable[str] = (),
        run_id: str | None = None,
        progress: Say | None = None,
        report: Callable[[Path], object] | None = None,
    ) -> None:
        """`readmit` names sites to take back without their state; all control variates then restart.

        With a `run_id`, only that run is resumed, and it is started if the folder does not hold it.
        `report` gets the folder once the summary is in it, after a failure too.
        """
        self._study, self._folder, self._transport = study, folder.absolute(), transport
        self._resume = resume and (run_id is None or stored.holds_run(folder, run_id))
        self._readmit, self._report = tuple(readmit), report
        self._say = progress or (lambda line: None)
        # Whoever watches from another thread may read this.
        self.record = RunRecord(run_id=run_id or secrets.token_hex(8), study=study.model_dump(mode="json"))

    def run(self) -> dict[str, Any]:
        """Returns the summary. A failure leaves `status: failed` and the last checkpoint, and is raised."""
        study, folder = self._study, self._folder
        if problems := stored.readmission_problems(study, self._resume, self._readmit):
            raise ConfigError(problems)
        with claim(folder, self._resume, self._say):
            checkpoint = stored.resumable_checkpoint(folder, study) if self._resume else None
            self.record = checkpoint.record if checkpoint else self.record
            self._sites = _SITES[study.sums](study, self.record, self._transport, folder, self._say)
            # A resumption that is refused leaves the folder as it was.
            resumed = self._rejoin(checkpoint) if checkpoint else None
            try:
                results = self._take_through_phases(resumed)
            except BaseException as error:
                with suppress(SilonormError):
                    self._store(self._failure(error))
                raise
            finally:
                self._sites.release_replies()
            return self._store(results)

    def _take_through_phases(self, resumed: tuple[Setup, Model] | None) -> Results:
        write_study(self._study, self._folder / "study.yaml")
        if problems := preflight.settings_problems(self._study):
            raise ConfigError(problems)
        for line in preflight.opening_remarks(self._study):
            self._say(line)
        setup, model = resumed or self._start()
        self._begin(setup)
        study, phases = self._study, self._study.phases
        stay_up = self._transport.sites_stay_up
        federation = Federation(study, setup, self.record, self._sites, self._folder, self._say, stay_up)
        for phase in phases[phases.index(self.record.phase or phases[0]) :]:
            model = PHASES[phase](federation, model)
        assert model.results, "the last phase is the test"
        return model.results

    def _start(self) -> tuple[Setup, Model]:
        study, record = self._study, self.record
        work = f"for {study.rounds} rounds of {study.method.name}"
        work = work if study.makes_a_model else "to score the model"
        self._say(f"Preparing {counted(len(study.site_names), 'site')} {work}")
        record.sites = self._prepare(everyone=True)
        preflight.require_agreement(record.sites)
        self._study = study = resolve(study, record.sites)
        if problems := preflight.facts_problems(study, record.sites):
            raise ConfigError(problems)
        record.weights, record.external = study.weights, study.external
        write_study(study, self._folder / "study.yaml")
        name, first = next(iter(record.sites.items()))
        start = initial_network(study, len(first.classes), first.input_spec, first.classes)
        if start.setup.roles.layout_digest != first.model_layout:
            raise ConfigError(
                f"{name} and the server differ in their model's tensor shapes. Install the same code."
            )
        record.pretrained = start.pretrained
        state = study.loaded_method.init(start.setup, copy_tensors(start.network))
        return start.setup, Model.at_the_start(Checkpoint(record, state), start)

    def _begin(self, setup: Setup) -> None:
        study, record, sites = self._study, self.record, self._sites
        sites.begin()
        if sites.hides_counts:
            subgroups = sites.summable_subgroups(record.members)
            require_room_for_hidden_counts(setup, study.evaluation.replicates, len(subgroups))
        for line in [*site_warnings(record), *budget_warnings(study, record)]:
            self._say(line)

    def _prepare(self, everyone: bool) -> dict[str, Ready]:
        """A site may be offline unless `everyone` is needed, but one that refuses stops the study."""
        names = self._study.site_names
        replies = self._sites.inquire(Prepare, Ready, names)
        needed = len(names) if everyone else self._sites.needed(len(names))
        if replies.refused or len(replies.accepted) < needed:
            # On resuming, a site that has just restarted may only be waiting for its disks.
            raise RoundFailed(
                "Preparing the sites", replies.causes, refused=everyone and bool(replies.refused)
            )
        return replies.headers

    def _rejoin(self, checkpoint: Checkpoint) -> tuple[Setup, Model]:
        study, record = self._study, self.record
        self._say(f"Resuming after round {record.round} of {study.rounds}")
        for site in self._readmit:
            record.state_ids.pop(site, None)
            record.best_state_ids.pop(site, None)
        present, before = self._prepare(everyone=False), next(iter(record.sites.values()))
        preflight.require_agreement({"the checkpoint": before} | present)
        if changed := _changed_sites(record.sites, present):
            self._accept_changed_data(checkpoint, changed)
        record.sites |= present
        if problems := preflight.size_problems(
            {site: record.sites[site].sizes["train"] for site in record.members}
        ):
            raise ConfigError(problems)
        record.note_privacy_spent(present)
        # The sites' weights stay those in the record.
        self._study = resolve(study, record.sites)
        setup = new_network(study, len(before.classes), before.input_spec)[1]
        if self._readmit:
            self._restart_variates(checkpoint, setup)
        if changed or self._readmit:
            stored.save_checkpoint(self._folder, checkpoint)
        keep_finished_results(self._folder, record.round)
        return setup, Model(checkpoint)

    def _accept_changed_data(self, checkpoint: Checkpoint, sites: list[str]) -> None:
        if not self._study.federation.allow_changed_data:
            raise ConfigError(
                f"Cannot resume: the images, labels or splits of {', '.join(sites)} have changed, so "
                "test images may have been trained on. Restore them, or start a new run. To go on all the "
                "same, set federation.allow_changed_data=true, and the results will say so."
            )
        self.record.data_changes += [(self.record.round, site) for site in sites]
        # Scores on other validation data cannot be compared.
        checkpoint.validation = {}
        checkpoint.forget_best_round()
        self._say(
            f"The data of {', '.join(sites)} have changed; the sites' weights stay as they were in round 1"
        )

    def _restart_variates(self, checkpoint: Checkpoint, setup: Setup) -> None:
        """The server does not know a lost c_i, so c = Σ p_i·c_i is restored by zeroing every term."""
        record, method = self.record, self._study.loaded_method
        if method.plan().has_variates:
            checkpoint.state = method.init(setup, checkpoint.state.model)
        record.variates_since = record.round
        record.readmissions += [(record.round, site) for site in self._readmit]
        if method.plan().is_personal(setup):
            # The readmitted site's model of the best round is gone.
            checkpoint.forget_best_round()
        self._say(f"Readmitted {', '.join(self._readmit)}; any control variates restart from zero")

    def _failure(self, error: BaseException) -> Results:
        cause = str(error) if isinstance(error, SilonormError) else f"{type(error).__name__}: {error}"
        return results_of(
            self._study,
            self.record,
            status="failed",
            error="Interrupted." if isinstance(error, KeyboardInterrupt) else cause,
            exit_status=getattr(error, "exit_status", RunError.exit_status),
            diverged=isinstance(error, RoundFailed) and error.diverged,
        )

    def _store(self, results: Results) -> dict[str, Any]:
        results.secure = self._sites.secure_sums()
        summary = write_summary(self._folder, results)
        if self._report:
            self._report(self._folder)
        return summary


def _changed_sites(before: Mapping[str, Ready], now: Mapping[str, Ready]) -> list[str]:
    """A run of the first release has only the class counts to tell by."""
    return [
        site
        for site, ready in now.items()
        if ready.class_counts != before[site].class_counts or before[site].data not in (None, ready.data)
    ]
