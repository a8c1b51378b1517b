"""The server's side of a study, from the first request to the results.

A round counts once its checkpoint is on disk. The sites hear which of their states go with it only in the
next round's requests, so after a crash at any moment server and sites can agree on the last checkpoint.
"""

import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from silonorm.core.errors import ConfigError, RunError, SilonormError
from silonorm.core.process import Say
from silonorm.core.tensors import Tensors, first_non_finite
from silonorm.federation.messages import Ready, Transport
from silonorm.federation.server.checkpoint import (
    Checkpoint,
    Ledger,
    Tallies,
    holds_run,
    load_checkpoint,
    readmission_problems,
    resumable_checkpoint,
    save_checkpoint,
)
from silonorm.federation.server.progress import Pace, RoundLog, round_record
from silonorm.federation.server.secure import CountsWithheld, SecureRequester
from silonorm.federation.server.sites import Requester, RoundFailed
from silonorm.federation.server.summary import (
    add_test_results,
    at_least_as_good,
    base_summary,
    can_choose,
    classes_of,
    pooled_metrics,
    training_sets,
    write_summary,
)
from silonorm.methods.plan import ServerState
from silonorm.methods.setup import Setup
from silonorm.methods.workbench import ServerRound, ServerTrainer
from silonorm.nn.roles import BN_STATISTICS, copy_tensors
from silonorm.privacy.policy import SMALLEST_COHORT
from silonorm.reports.console import budget_warnings, roster_warnings
from silonorm.reports.figures import counted
from silonorm.reports.pages import write_report
from silonorm.results.folders import claim, keep_finished_results
from silonorm.results.model import ModelDescription, write_model
from silonorm.study import Study, write_study
from silonorm.study.evaluation_only import evaluated_model
from silonorm.study.networks import initial_network, new_network
from silonorm.study.preflight import idle_settings, prior_problems, settings_problems, size_problems
from silonorm.tasks.operating_point import OperatingPoint
from silonorm.training.device import choose_device
from silonorm.training.optimizers import ServerOptimizer

# Between checkpoints, where not every round has one.
CHECKPOINT_SECONDS = 10
# A simulation waits a second for this much of its sites' models, which keeps saving near 1% of its time.
SAVED_BYTES_A_SECOND = 2e6
# Simulated sites that go without a checkpoint hold their states in memory, of up to two models each.
MAX_HELD_MODEL_BYTES = 1 << 30


class Coordinator:
    def __init__(
        self,
        study: Study,
        folder: Path,
        transport: Transport,
        *,
        resume: bool = False,
        readmit: Iterable[str] = (),
        run_id: str | None = None,
        progress: Say | None = None,
    ) -> None:
        """`readmit` names sites to take back without their state; all control variates then restart.

        With a `run_id`, only that run is resumed, and it is started if the folder does not hold it.
        """
        self._study = study
        self._method = study.loaded_method
        self._folder = folder.absolute()
        self._transport = transport
        self._resume = resume and (run_id is None or holds_run(folder, run_id))
        self._run_id = run_id or secrets.token_hex(8)
        self._readmit = tuple(readmit)
        self._say = progress or (lambda line: None)
        self._pace = Pace(study, self._say)
        self._last_saved = self._clock = time.monotonic()
        self._unsaved: set[str] = set()
        # For whoever watches from another thread.
        self.rounds_saved = 0
        self.devices: dict[str, str] = {}

    def run(self) -> dict[str, Any]:
        """Returns the summary. A failure leaves `status: failed` and the last checkpoint, and is raised."""
        if problems := readmission_problems(self._study, self._resume, self._readmit):
            raise ConfigError(problems)
        with claim(self._folder, self._resume, self._say):
            checkpoint = resumable_checkpoint(self._folder, self._study) if self._resume else None
            stored = self._study.model_dump(mode="json")
            self._ledger = checkpoint.ledger if checkpoint else Ledger(run_id=self._run_id, study=stored)
            self.rounds_saved = self._ledger.round
            requester = SecureRequester if self._study.secure else Requester
            self._sites = requester(self._study, self._ledger, self._transport, self._folder, self._say)
            if checkpoint:
                # A resumption that is refused leaves the folder as it was.
                self._rejoin(checkpoint)
                keep_finished_results(self._folder, self._ledger.round)
            try:
                summary = self._run(checkpoint)
            except BaseException as error:
                with suppress(SilonormError):
                    self._publish(self._failure(error))
                raise
            finally:
                self._sites.release_replies()
            return self._publish(summary)

    def _run(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        write_study(self._study, self._folder / "study.yaml")
        if problems := settings_problems(self._study):
            raise ConfigError(problems)
        for line in idle_settings(self._study):
            self._say(line)
        checkpoint = checkpoint or self._start()
        setup = self._setup
        self._sites.greet(setup)
        self.devices = {name: site.device for name, site in self._ledger.roster.items() if site.device}
        for line in [*roster_warnings(self._ledger), *budget_warnings(self._study, self._ledger)]:
            self._say(line)
        optimizer = ServerOptimizer(self._study.server, setup.roles, checkpoint.optimizer)
        trainer = ServerTrainer(setup, lambda: self._study.machine(choose_device(self._study.device)))
        self._round = partial(
            ServerRound, setup, weights=self._ledger.weights, optimizer=optimizer, trainer=trainer
        )
        self._last_saved = time.monotonic()
        if not self._study.rounds:
            return self._evaluate_only(checkpoint)
        with closing(RoundLog(self._folder, self._ledger.round, self._say)) as log:
            while self._ledger.round < self._study.rounds:
                self._play_round(checkpoint, log)
        return self._finish(checkpoint, setup)

    def _start(self) -> Checkpoint:
        study, ledger = self._study, self._ledger
        work = f"for {study.rounds} rounds of {study.method.name}" if study.rounds else "to score the model"
        self._say(f"Preparing {counted(len(study.site_names), 'site')} {work}")
        ledger.roster = self._sites.prepare(everyone=True)
        require_agreement(ledger.roster)
        ledger.external = external_sites(study, ledger.roster)
        ledger.weights = site_weights(study, ledger.roster, ledger.external)
        name, first = next(iter(ledger.roster.items()))
        study.evaluation.positive_index(first.classes)
        shape = len(first.classes), tuple(first.image_shape)
        network, setup, ledger.pretrained = initial_network(study, *shape, first.classes)
        self._setup = setup
        if setup.roles.layout_digest != first.model_layout:
            raise ConfigError(
                f"{name} and the server differ in their model's tensor shapes. Install the same code."
            )
        checkpoint = Checkpoint(ledger, self._method.init(setup, copy_tensors(network)))
        if study.rounds:
            save_checkpoint(self._folder, checkpoint)
        return checkpoint

    def _rejoin(self, checkpoint: Checkpoint) -> None:
        study, ledger = self._study, self._ledger
        self._say(f"Resuming after round {ledger.round} of {study.rounds}")
        for site in self._readmit:
            ledger.state_ids.pop(site, None)
            ledger.best_state_ids.pop(site, None)
        present = self._sites.prepare(everyone=False)
        before = next(iter(ledger.roster.values()))
        require_agreement({"the checkpoint": before} | present)
        if changed := changed_sites(ledger.roster, present):
            self._accept_changed_data(checkpoint, changed)
        ledger.roster |= present
        if problems := size_problems({site: ledger.roster[site].size("train") for site in ledger.members}):
            raise ConfigError(problems)
        ledger.note_privacy_spent(present)
        self._setup = new_network(study, len(before.classes), tuple(before.image_shape))[1]
        if self._readmit:
            self._restart_variates(checkpoint)
        if changed or self._readmit:
            save_checkpoint(self._folder, checkpoint)

    def _accept_changed_data(self, checkpoint: Checkpoint, sites: list[str]) -> None:
        if not self._study.federation.allow_changed_data:
            raise ConfigError(
                f"Cannot resume: the images, labels or splits of {', '.join(sites)} have changed, so "
                "test images may have been trained on. Restore them, or start a new run. To go on all the "
                "same, set federation.allow_changed_data=true, and the results will say so."
            )
        self._ledger.data_changes += [(self._ledger.round, site) for site in sites]
        # Scores on other validation data cannot be compared.
        checkpoint.validation = {}
        checkpoint.forget_best_round()
        self._say(
            f"The data of {', '.join(sites)} have changed; the sites' weights stay as they were in round 1"
        )

    def _restart_variates(self, checkpoint: Checkpoint) -> None:
        """The server does not know a lost c_i, so c = Σ p_i·c_i is restored by zeroing every term."""
        ledger, setup = self._ledger, self._setup
        if self._method.plan().has_variates:
            checkpoint.state = self._method.init(setup, checkpoint.state.model)
        ledger.variates_since = ledger.round
        ledger.readmissions += [(ledger.round, site) for site in self._readmit]
        if self._method.plan().is_personal(setup):
            # The readmitted site's model of the best round is gone.
            checkpoint.forget_best_round()
        self._say(f"Readmitted {', '.join(self._readmit)}; any control variates restart from zero")

    def _play_round(self, checkpoint: Checkpoint, log: RoundLog) -> None:
        study, ledger = self._study, self._ledger
        number = ledger.round + 1
        before = ledger.model_copy(update={"training_bytes": ledger.training_bytes.model_copy()})
        asked = [site for site in study.planned_sites(number) if site in ledger.weights]
        every = study.evaluation.every
        validates = bool(every) and (number % every == 0 or number == study.rounds)
        saves = validates or number == study.rounds or not self._may_skip_checkpoint(checkpoint)
        samples = sum(ledger.roster[site].size("train") for site in asked)
        played = self._sites.train(self._round(number, samples=samples), checkpoint.state, asked, saves)
        state, replies, _ = played
        self._sites.release_replies()
        if name := first_non_finite(state.flat()):
            raise RoundFailed(f"Round {number}", {"server": f"training diverged ({name} overflowed)."}, True)
        checkpoint.state, checkpoint.validation = state, {}
        ledger.round = number
        ledger.state_ids |= {site: reply.state_id for site, reply in replies.items()}
        # A checkpoint must name no state that an absent site holds only in memory.
        for site in self._unsaved - replies.keys():
            del ledger.state_ids[site]
        self._unsaved = set() if saves else set(replies)
        ledger.note_privacy_spent(replies)
        if validates:
            checkpoint.validation = self._validate(checkpoint)
            # An off-schedule last round competes only at the end, so extending a study changes no choice.
            competes = number % every == 0 and can_choose(study, ledger, checkpoint.validation)
            if competes and self._improves(checkpoint):
                ledger.best_round, ledger.best_state_ids = number, dict(ledger.state_ids)
                checkpoint.best_validation = checkpoint.validation
        self._count_time()
        record = round_record(study, ledger, before, asked, played, checkpoint.validation)
        log.add(record)
        if saves:
            save_checkpoint(self._folder, checkpoint)
            self.rounds_saved, self._last_saved = number, time.monotonic()
        self._pace.add(record)

    def _may_skip_checkpoint(self, checkpoint: Checkpoint) -> bool:
        """Only where repeating a round is free, and a site that misses the saved one loses nothing."""
        study, sites = self._study, len(self._study.trainers)
        needs_all = min(study.sites_per_round, study.federation.min_sites or sites) >= sites
        held = (
            sites * sum(tensor.nbytes for tensor in checkpoint.state.model.values()) if study.simulate else 0
        )
        seconds = study.simulate.checkpoint_seconds if study.simulate else None
        if seconds is None:
            seconds = max(CHECKPOINT_SECONDS, held / SAVED_BYTES_A_SECOND)
        return bool(
            (self._method.plan().one_step or (study.simulate and needs_all))
            and time.monotonic() - self._last_saved < seconds
            and self._transport.sites_stay_up
            and not study.noise
            and held <= MAX_HELD_MODEL_BYTES
        )

    def _validate(self, checkpoint: Checkpoint) -> Tallies:
        current, state_ids = self._round(self._ledger.round), self._ledger.state_ids
        scores = self._sites.evaluate(current, checkpoint.state, state_ids, "validation", OperatingPoint())
        return scores.counts("own")

    def _improves(self, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.validation) and at_least_as_good(
            self._study, self._ledger, checkpoint.validation, checkpoint.best_validation
        )

    def _finish(self, checkpoint: Checkpoint, setup: Setup) -> dict[str, Any]:
        study, ledger = self._study, self._ledger
        state_ids = ledger.state_ids
        if study.evaluation.every and not checkpoint.validation:
            # A resumed study can end on a round that was not due for validation.
            checkpoint.validation = self._validate(checkpoint)
        # Hidden counts can cease early, when a site leaves. The best round until then says little.
        has_rival = ledger.best_round not in (None, ledger.round) and bool(
            checkpoint.validation or not study.secure
        )
        if has_rival and not self._improves(checkpoint):
            checkpoint, state_ids = (
                load_checkpoint(self._folder, self._method, ledger.best_round),
                ledger.best_state_ids,
            )
        state, number = checkpoint.state, checkpoint.ledger.round
        point = self._calibrate(checkpoint, state_ids)
        self._say(f"Testing the model of round {number}")
        try:
            summary = self._test(state, state_ids, number, point)
        except CountsWithheld:
            # Unlike other failures, this one may never pass.
            self._export(state.model, setup, number, point)
            raise
        self._export(state.model, setup, number, point)
        return summary | {
            "selected_round": number,
            "kept": "last" if ledger.best_round is None else "best",
            "validation": pooled_metrics(study, ledger, checkpoint.validation.values()),
            "details": self._method.details(setup, state),
        }

    def _calibrate(self, kept: Checkpoint, state_ids: dict[str, str]) -> OperatingPoint:
        """The kept round's calibration and thresholds. Most studies need only the counts that chose it."""
        study, ledger, task = self._study, self._ledger, self._study.loaded_task

        def total(tallies: Tallies) -> Tensors | None:
            return task.total(tallies.values()) if tallies else None

        def recount(point: OperatingPoint) -> Tensors | None:
            current = self._round(kept.ledger.round)
            return total(
                self._sites.evaluate(current, kept.state, state_ids, "validation", point).counts("own")
            )

        classes, trained_on = classes_of(ledger), training_sets(study, ledger)
        return task.fix_point(total(kept.validation), classes, study.local.balance, trained_on, recount)

    def _evaluate_only(self, checkpoint: Checkpoint) -> dict[str, Any]:
        _, model, weights = evaluated_model(self._study)
        self._say("Testing the model")
        summary = self._test(checkpoint.state, {}, 0, model.point)
        about = model.model_dump(mode="json", include={"site", "lacks", "threshold"}) | {
            "sha256": weights.sha256
        }
        return summary | {"method": model.method, "selected_round": model.round, "evaluated": about}

    def _test(
        self, state: ServerState, state_ids: dict[str, str], number: int, point: OperatingPoint
    ) -> dict[str, Any]:
        study, ledger, setup = self._study, self._ledger, self._setup
        scores = self._sites.evaluate(self._round(number), state, state_ids, "test", point)
        scored = {site: header for site, (header, _) in scores.by_site.items()}
        ledger.note_privacy_spent(scored)
        self._count_time()
        summary, personal = (
            base_summary(study, ledger, "finished"),
            self._method.plan().is_personal(setup),
        )
        add_test_results(summary, study, ledger, self._folder, scores, point, personal=personal)
        for site in self._sites.without_a_model(setup, state_ids):
            summary["sites"][site]["untrained"] = True
        for site, header in scored.items():
            summary["sites"][site]["bn_drift"] = header.drift
        return summary

    def _export(self, model: Tensors, setup: Setup, number: int, point: OperatingPoint) -> None:
        first, stays = next(iter(self._ledger.roster.values())), self._method.plan().stays(setup)
        if not setup.model.has_batch_statistics:
            stays -= setup.roles.names(*BN_STATISTICS)
        lacks = "bn_statistics" if stays <= setup.roles.names(*BN_STATISTICS) else "weights"
        (network := setup.new_network()).load_state_dict(model)
        setup.finalise(network)
        own = first.model_dump(include={"classes", "image_shape", "images"})
        about: dict[str, Any] = {
            "method": self._method.name,
            "round": number,
            "lacks": lacks if stays else None,
            "task": self._study.task,
            "evaluation": self._study.evaluation,
            "calibration": point.calibration,
            **self._study.loaded_task.at(point).stored_thresholds(),
        }
        write_model(
            self._folder,
            copy_tensors(network),
            ModelDescription(model=setup.model, pretrained=self._ledger.pretrained, **own, **about),
        )

    def _failure(self, error: BaseException) -> dict[str, Any]:
        self._count_time()
        cause = str(error) if isinstance(error, SilonormError) else f"{type(error).__name__}: {error}"
        return base_summary(self._study, self._ledger, "failed") | {
            "rounds_completed": self.rounds_saved,
            "error": "Interrupted." if isinstance(error, KeyboardInterrupt) else cause,
            "exit_status": getattr(error, "exit_status", RunError.exit_status),
            "diverged": isinstance(error, RoundFailed) and error.diverged,
        }

    def _publish(self, summary: dict[str, Any]) -> dict[str, Any]:
        stored = write_summary(self._folder, summary)
        write_report(self._folder)
        return stored

    def _count_time(self) -> None:
        now = time.monotonic()
        self._ledger.seconds += now - self._clock
        self._clock = now


# What the sites said of themselves before round 1: whether they agree, and how much each one counts.


_MUST_AGREE: dict[str, tuple[Callable[[Ready], object], str]] = {
    "classes": (
        lambda site: site.classes,
        "List the classes in the study, and map to them in each site file.",
    ),
    "preprocessing": (
        lambda site: (site.images.model_dump(mode="json"), site.image_shape),
        "Set images.kind, images.size and images.channels in the study, and for volumes images.window.",
    ),
    "model's tensor shapes": (lambda site: site.model_layout, "Install the same model code at every site."),
}


def require_agreement(roster: Mapping[str, Ready]) -> None:
    (first_name, first), *others = roster.items()
    problems = []
    for subject, (value_of, remedy) in _MUST_AGREE.items():
        problems += [
            f"{name} and {first_name} differ in their {subject}: "
            f"{value_of(site)} against {value_of(first)}. {remedy}"
            for name, site in others
            if value_of(site) != value_of(first)
        ]
        if problems:
            # The later subjects follow from the earlier ones.
            break
    if problems:
        raise ConfigError(problems)


def external_sites(study: Study, roster: Mapping[str, Ready]) -> list[str]:
    """Those that only test: the study says so, or they hold nothing else. The others must have enough."""
    sizes = {name: site.size("train") for name, site in roster.items()}
    unlisted = [] if study.simulate else [name for name in study.training_sites if sizes.get(name) == 0]
    external = [name for name in roster if name in (*study.test_sites, *unlisted)]
    # With nobody to set them apart from, they are the study.
    external = [] if len(external) == len(roster) else external
    if not study.rounds:
        return external
    problems = size_problems({name: size for name, size in sizes.items() if name not in external})
    members = [site for name, site in roster.items() if name not in external]
    problems = problems or prior_problems(
        study, [site.class_counts["train"] for site in members], members[0].classes
    )
    too_few = study.secure and len(members) < SMALLEST_COHORT
    if external and unlisted and (too_few or study.federation.participation < 1):
        problems.append(
            f"{', '.join(unlisted)} holds only test data, which leaves fewer sites to a round than the study "
            "was planned for. List it under test_sites."
        )
    if problems:
        raise ConfigError(problems)
    return external


def changed_sites(before: Mapping[str, Ready], now: Mapping[str, Ready]) -> list[str]:
    """A checkpoint of format 1 has only the class counts to tell by."""
    return [
        site
        for site, ready in now.items()
        if ready.class_counts != before[site].class_counts or before[site].data not in (None, ready.data)
    ]


def site_weights(study: Study, roster: Mapping[str, Ready], external: Sequence[str]) -> dict[str, float]:
    """p_i"""
    by_samples = study.federation.weights == "samples" and study.rounds
    names = [name for name in study.trainers if name not in external]
    sizes = {name: roster[name].size("train") if by_samples else 1 for name in names}
    total = sum(sizes.values())
    return {name: size / total for name, size in sizes.items()}
