"""Carries out a planned comparison, and writes its tables and report."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Protocol

from silonorm.comparing.plan import Inputs, Plan, PlannedRun
from silonorm.core.errors import ConfigError, RunError, SilonormError
from silonorm.core.files import copy_file, read_json, write_json
from silonorm.core.process import available_cores, keep_freed_memory
from silonorm.federation.local import run_locally
from silonorm.federation.server.checkpoint import has_checkpoint
from silonorm.reports.comparison import (
    FILE_NAME,
    FORMAT,
    Arm,
    Record,
    best_arms,
    compare_arms,
    describe_run,
    joining,
)
from silonorm.reports.comparison_page import write_tables
from silonorm.reports.pages import write_report
from silonorm.results.folders import claim
from silonorm.results.schema import RunFolder
from silonorm.study import ChangedStudy, ResolvedStudy, load_study, resumed
from silonorm.study.preflight import opening_remarks

# Runs a comparison's studies side by side, in processes that each import torch once.


Job = tuple[ResolvedStudy, Path]
Ending = tuple[int, str | None]
RunJobs = Callable[[Sequence[Job], Callable[[], None]], Generator[Ending, None, None]]
_SECONDS_BETWEEN_TICKS = 1.0


def run_jobs(
    jobs: Sequence[Job], tick: Callable[[], None], workers: int, site_configs: Path | None
) -> Generator[Ending, None, None]:
    """Start the jobs in order, and yield each one's index and error as it ends. Meanwhile, call `tick`."""
    if min(workers, len(jobs)) > 1:
        yield from _in_processes(jobs, min(workers, len(jobs)), tick, site_configs)
    else:
        for index, job in enumerate(jobs):
            yield index, _attempt(job, site_configs, lambda line: tick())


def _attempt(
    job: Job, site_configs: Path | None, progress: Callable[[str], None] | None = None
) -> str | None:
    study, folder = job
    try:
        run_locally(
            study, folder, resume=has_checkpoint(folder), site_configs=site_configs, progress=progress
        )
    except SilonormError as error:
        return str(error)
    # A user's own model can raise anything, and the other runs should still go ahead.
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _in_processes(
    jobs: Sequence[Job], workers: int, tick: Callable[[], None], site_configs: Path | None
) -> Iterator[Ending]:
    # Forking a process that has used torch's threads, or CUDA, can hang.
    context = multiprocessing.get_context("spawn")
    lifeline, our_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (lifeline,))
    try:
        waiting = {pool.submit(_attempt, job, site_configs): index for index, job in enumerate(jobs)}
        while waiting:
            ended, _ = wait(waiting, _SECONDS_BETWEEN_TICKS, FIRST_COMPLETED)
            tick()
            for future in ended:
                yield waiting.pop(future), future.result()
        pool.shutdown()
    except BrokenProcessPool as error:
        raise RunError(
            "A worker process died, perhaps for lack of memory. Finished runs are kept: "
            "repeat the command with --resume and fewer --workers."
        ) from error
    finally:
        our_end.close()
        pool.shutdown()
        lifeline.close()


def _start_worker(lifeline: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    keep_freed_memory()
    threading.Thread(target=_end_with_the_parent, args=(lifeline,), daemon=True).start()


def _end_with_the_parent(lifeline: Connection) -> None:
    """The pipe closes when the parent is interrupted or killed. Checkpoints are atomic, so stop at once."""
    lifeline.poll(None)
    os._exit(1)


# Carries out a planned comparison, and writes its tables and report.


_RESULTS = ("finished", "diverged")
_TABLES = (FILE_NAME, "comparison.csv", "runs.csv", "report.html")
# Their defaults differ between releases. A row that is added later must be like the stored ones in these.
_OF_ALL_ROWS = (
    "evaluation.select_by",
    "evaluation.split",
    "evaluation.special_views",
    "images.version",
    "local.clip",
)


class Progress(Protocol):
    """Hears how a comparison goes."""

    def note(self, text: str) -> None: ...

    def advanced(self, share: float) -> None: ...

    def ended(self, label: str, run: Record, done: int, total: int) -> None: ...


class Silent:
    note = advanced = ended = staticmethod(lambda *arguments: None)


def run_comparison(
    plan: Plan,
    folder: Path,
    *,
    resume: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
    site_configs: Path | None = None,
    remote: RunJobs | None = None,
) -> Record:
    """Returns the content of comparison.json. A run that diverges or fails is recorded there, not raised.

    With `remote`, the runs take place at real sites, and otherwise here.
    """
    if workers is not None and workers < 1:
        raise ConfigError(f"--workers is {workers}, but it should be at least 1.")
    workers = workers or max(1, available_cores() // max(run.study.threads for run in plan.runs))
    folder, progress = folder.resolve(), progress or Silent()
    for line in dict.fromkeys(
        f"{run.arm.name}: {line}" for run in plan.runs for line in opening_remarks(run.study)
    ):
        progress.note(line)
    with claim(folder, resume, progress.note, "comparison"):
        plan = _as_stored(plan, folder)
        engine = remote or partial(run_jobs, workers=workers, site_configs=site_configs)
        inputs = Inputs(site_configs, remote=bool(remote))
        return _Comparison(plan, folder, workers, progress, engine, inputs).carry_out()


class _Comparison:
    def __init__(
        self, plan: Plan, folder: Path, workers: int, progress: Progress, engine: RunJobs, inputs: Inputs
    ) -> None:
        self._plan, self._folder, self._workers, self._progress = plan, folder, workers, progress
        self._tuning = [run for run in plan.runs if run.study.seed in plan.tuning_seeds]
        # By run's folder, filled as the runs end, so that an interruption loses none.
        self._errors: dict[str, str | None] = {}
        self._engine, self._inputs = engine, inputs
        # By run's folder, a digest of the data and weights that it reads.
        self._digests = {run.folder: self._inputs.digest(run.study) for run in plan.runs}

    def carry_out(self) -> Record:
        if (self._folder / FILE_NAME).exists():
            self._go_on_from(read_json(self._folder / FILE_NAME, FORMAT))
        self._write_results()
        wanted = self._wanted()
        if done := len(wanted) - len(self._waiting(wanted)):
            self._progress.note(f"{done} of {len(wanted)} runs were already done.")
        try:
            self._run(self._waiting(self._tuning), done, len(wanted))
            rest = self._waiting(self._wanted())
            self._run(rest, len(wanted) - len(rest), len(wanted))
        finally:
            comparison = self._write_results()
        return comparison

    def _wanted(self) -> list[PlannedRun]:
        """The tuning seeds of every arm, and the other seeds of the arms that lead on those so far."""
        best = best_arms(self._outcomes_by_arm(self._tuning), self._plan.metric)
        return [
            run for run in self._plan.runs if run.study.seed in self._plan.tuning_seeds or run.arm in best
        ]

    def _waiting(self, runs: list[PlannedRun]) -> list[PlannedRun]:
        untried = (run for run in runs if run.folder not in self._errors)
        return [run for run in untried if self._outcome(run)["status"] not in _RESULTS]

    def _go_on_from(self, earlier: Record) -> None:
        recorded, unrecorded = earlier.get("inputs", {}), 0
        for run in self._plan.runs:
            if not (path := self._folder / run.folder / "study.yaml").exists():
                continue
            stored = load_study(path)
            unrecorded += run.folder not in recorded
            before = recorded.get(run.folder) or self._digest_today(stored)
            if before not in (None, self._digests[run.folder]):
                raise ConfigError(
                    f"Cannot resume: {run.arm.label} was run on other data, splits or pretrained weights "
                    "than the study's files now hold. Restore them, or leave out --resume."
                )
        if unrecorded:
            self._progress.note(
                f"{unrecorded} earlier runs recorded no digest. Their data are taken as unchanged."
            )
        # A run that is left out now may be asked for again.
        self._digests = recorded | self._digests
        folders = {run["folder"] for arm in earlier["arms"] for run in arm["runs"]}
        if folders - {run.folder for run in self._plan.runs}:
            self._keep_tables()

    def _digest_today(self, stored: ResolvedStudy) -> str | None:
        """For a run without a digest: that of the files which it names, if they are still there."""
        with suppress(SilonormError, OSError):
            return self._inputs.digest(stored)
        return None

    def _keep_tables(self) -> None:
        folder, stamp = self._folder, time.strftime("%Y%m%d-%H%M%S")
        for path in (folder / name for name in _TABLES if (folder / name).exists()):
            copy_file(path, path.with_stem(f"{path.stem}.{stamp}"))
        self._progress.note(
            f"Some earlier runs are left out now. Their tables are kept as {folder}/*.{stamp}.*"
        )

    def _run(self, runs: list[PlannedRun], done: int, total: int) -> None:
        def tick() -> None:
            running = [run for run in runs if run.folder not in self._errors][: self._workers]
            partly = sum(
                RunFolder(self._folder / run.folder).rounds_logged / run.study.rounds for run in running
            )
            self._progress.advanced((done + partly) / total)

        jobs = [(run.study, self._folder / run.folder) for run in runs]
        with closing(self._engine(jobs, tick)) as endings:
            for index, error in endings:
                self._errors[runs[index].folder] = error
                done += 1
                self._progress.ended(runs[index].arm.label, self._outcome(runs[index]), done, total)

    def _outcome(self, run: PlannedRun) -> Record:
        return describe_run(self._folder, run.folder, run.study.seed, self._errors.get(run.folder))

    def _outcomes_by_arm(self, runs: list[PlannedRun]) -> list[tuple[Arm, list[Record]]]:
        return [(arm, [self._outcome(run) for run in runs if run.arm is arm]) for arm in self._plan.arms]

    def _write_results(self) -> Record:
        plan, folder, runs = self._plan, self._folder, self._outcomes_by_arm(self._wanted())
        statuses = {run["status"] for _, outcomes in runs for run in outcomes}
        arms = compare_arms(folder, runs, plan.metric, plan.baseline)
        comparison = {
            "format": FORMAT,
            "name": plan.name,
            "status": "unfinished"
            if "pending" in statuses
            else "failed"
            if "failed" in statuses
            else "finished",
            "metric": plan.metric,
            "baseline": plan.baseline,
            "seeds": plan.seeds,
            "tuning_seeds": plan.tuning_seeds,
            "inputs": self._digests,
            "arms": arms,
            "joining": joining(folder, arms),
        }
        write_json(folder / FILE_NAME, comparison)
        write_tables(folder, comparison)
        write_report(folder)
        return comparison


def _as_stored(plan: Plan, folder: Path) -> Plan:
    """Each row goes on with the values that it stored, in its further seeds too."""
    paths = {run.folder: folder / run.folder / "study.yaml" for run in plan.runs}
    stored = {name: load_study(path) for name, path in paths.items() if path.exists()}
    started = [run for run in plan.runs if run.folder in stored]
    if not started:
        return plan
    by_row = {run.arm.label: _resumed(run, stored[run.folder]) for run in started}
    runs = []
    for run in plan.runs:
        if sibling := stored.get(run.folder) or by_row.get(run.arm.label):
            study = _resumed(run, sibling.model_copy(update={"seed": run.study.seed}))
        else:
            study = _like_the_others(run.study, [*by_row.values()])
        runs.append(replace(run, study=study))
    return replace(plan, runs=runs, metric=runs[0].study.evaluation.select_by)


def _resumed(run: PlannedRun, stored: ResolvedStudy) -> ResolvedStudy:
    try:
        study = resumed(run.study, stored)
        if study.rounds != stored.rounds:
            raise ChangedStudy({"rounds": (stored.rounds, study.rounds)})
    except ChangedStudy as error:
        raise ConfigError(
            f"Cannot resume: {run.arm.label} was run with {key} = {before}, and now has {now}. "
            "Restore it, give the changed method a new name, or leave out --resume."
            for key, (before, now) in sorted(error.differences.items())
        ) from error
    return study


def _like_the_others(study: ResolvedStudy, others: list[ResolvedStudy]) -> ResolvedStudy:
    for path in _OF_ALL_ROWS:
        section, key = path.split(".")
        source = next((other for other in others if path not in other.stated), None)
        if source and path not in study.stated:
            values = getattr(study, section).model_copy(update={key: getattr(getattr(source, section), key)})
            study = study.model_copy(update={section: values})
    return study
