"""Carries out a planned comparison, and writes its tables and report."""

import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock, Timeout

from silonorm.artifacts.run import RunFolder
from silonorm.comparing.plan import Plan, PlannedRun
from silonorm.comparing.workers import run_jobs
from silonorm.core.errors import ConfigError
from silonorm.core.files import move_aside, read_json, write_failure, write_json
from silonorm.reports.comparison import (
    FILE_NAME,
    FORMAT,
    Arm,
    Record,
    best_arms,
    compare_arms,
    describe_run,
)
from silonorm.reports.comparison_tables import write_csv
from silonorm.reports.report import write_report
from silonorm.study import load_study
from silonorm.training.devices import available_cores

_RESULTS = ("finished", "diverged")
_TABLES = (FILE_NAME, "comparison.csv", "runs.csv", "report.html")
_FREE_ON_RESUMING = ("name", "device", "compute.threads", "simulate.checkpoint_seconds")


class Progress(Protocol):
    """Hears how a comparison goes."""

    def note(self, text: str) -> None: ...

    def advanced(self, share: float) -> None: ...

    def ended(self, label: str, run: Record, done: int, total: int) -> None: ...


class _Silent(Progress):
    def note(self, text: str) -> None:
        pass

    def advanced(self, share: float) -> None:
        pass

    def ended(self, label: str, run: Record, done: int, total: int) -> None:
        pass


def run_comparison(
    plan: Plan,
    folder: Path,
    *,
    resume: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Record:
    """Returns the content of comparison.json. A run that diverges or fails is recorded there, not raised."""
    if workers is not None and workers < 1:
        raise ConfigError(f"--workers is {workers}, but it should be at least 1.")
    workers = workers or max(1, available_cores() // max(run.study.compute.threads or 1 for run in plan.runs))
    progress = progress or _Silent()
    folder = folder.resolve()
    with _alone_in(folder):
        _prepare_folder(plan, folder, resume, progress)
        errors: dict[str, str | None] = {}
        wanted = _wanted_runs(plan, folder, errors)
        total, waiting = len(wanted), _waiting(wanted, folder, errors)
        if done := total - len(waiting):
            progress.note(f"{done} of {total} runs were already done.")
        if not (folder / FILE_NAME).exists():
            _write_results(plan, folder, errors)
        try:
            first = [run for run in waiting if run.study.seed in plan.tuning_seeds]
            _run(first, done, total, folder, workers, progress, errors)
            waiting = _waiting(_wanted_runs(plan, folder, errors), folder, errors)
            _run(waiting, total - len(waiting), total, folder, workers, progress, errors)
        finally:
            comparison = _write_results(plan, folder, errors)
    return comparison


def _wanted_runs(plan: Plan, folder: Path, errors: Mapping[str, str | None]) -> list[PlannedRun]:
    """The tuning seeds of every arm, and the other seeds of the arms that lead on those so far."""
    tuning = [run for run in plan.runs if run.study.seed in plan.tuning_seeds]
    best = best_arms(_outcomes_by_arm(plan, tuning, folder, errors), plan.metric)
    return [run for run in plan.runs if run.study.seed in plan.tuning_seeds or run.arm in best]


def _waiting(runs: list[PlannedRun], folder: Path, errors: Mapping[str, str | None]) -> list[PlannedRun]:
    return [
        run
        for run in runs
        if run.folder not in errors and _outcome(folder, run, None)["status"] not in _RESULTS
    ]


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """The lock lies beside the folder, since the folder may be moved aside."""
    if folder.exists() and not (folder / FILE_NAME).is_file() and (folder.is_file() or any(folder.iterdir())):
        raise ConfigError(f"{folder} holds something other than a comparison. Give --out another folder.")
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout as error:
        raise ConfigError(
            f"Another comparison is writing to {folder}. Wait, or give another --out."
        ) from error
    except OSError as error:
        raise write_failure(folder, error) from error
    try:
        yield
    finally:
        lock.release()


def _prepare_folder(plan: Plan, folder: Path, resume: bool, progress: Progress) -> None:
    if not resume:
        if moved := move_aside(folder):
            progress.note(f"The earlier comparison is now in {moved}.")
    elif (folder / FILE_NAME).exists():
        _refuse_changed_studies(plan, folder)
        _keep_tables_of_dropped_runs(plan, folder, progress)


def _refuse_changed_studies(plan: Plan, folder: Path) -> None:
    for run in plan.runs:
        stored = folder / run.folder / "study.yaml"
        if not stored.exists():
            continue
        for key, before, now in _changes(load_study(stored).model_dump(), run.study.model_dump()):
            if key not in _FREE_ON_RESUMING:
                raise ConfigError(
                    f"Cannot resume: {run.arm.label} was run with {key} = {before}, and now has {now}. "
                    "Restore it, give the changed method a new name, or leave out --resume."
                )


def _changes(
    before: Mapping[str, Any], now: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    for key, value in now.items():
        if isinstance(value, dict) and isinstance(before.get(key), dict):
            yield from _changes(before[key], value, f"{prefix}{key}.")
        elif before.get(key) != value:
            yield prefix + key, before.get(key), value


def _keep_tables_of_dropped_runs(plan: Plan, folder: Path, progress: Progress) -> None:
    earlier = {run["folder"] for arm in read_json(folder / FILE_NAME, FORMAT)["arms"] for run in arm["runs"]}
    if earlier <= {run.folder for run in plan.runs}:
        return
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for path in (folder / name for name in _TABLES if (folder / name).exists()):
        try:
            shutil.copy2(path, path.with_stem(f"{path.stem}.{stamp}"))
        except OSError as error:
            raise write_failure(path, error) from error
    progress.note(f"Some earlier runs are left out now. Their tables are kept as {folder}/*.{stamp}.*")


def _run(
    waiting: list[PlannedRun],
    done: int,
    total: int,
    folder: Path,
    workers: int,
    progress: Progress,
    errors: dict[str, str | None],
) -> None:
    """Fills `errors` as the runs end, so that an interruption loses none."""

    def tick() -> None:
        running = [run for run in waiting if run.folder not in errors][:workers]
        partly = sum(RunFolder(folder / run.folder).rounds_logged / run.study.rounds for run in running)
        progress.advanced((done + partly) / total)

    jobs = [(run.study, folder / run.folder) for run in waiting]
    with closing(run_jobs(jobs, workers, tick)) as endings:
        for index, error in endings:
            run = waiting[index]
            errors[run.folder] = error
            done += 1
            progress.ended(run.arm.label, _outcome(folder, run, error), done, total)


def _outcome(folder: Path, run: PlannedRun, error: str | None) -> Record:
    return describe_run(folder, run.folder, run.study.seed, error)


def _outcomes_by_arm(
    plan: Plan, runs: list[PlannedRun], folder: Path, errors: Mapping[str, str | None]
) -> list[tuple[Arm, list[Record]]]:
    return [
        (arm, [_outcome(folder, run, errors.get(run.folder)) for run in runs if run.arm is arm])
        for arm in plan.arms
    ]


def _write_results(plan: Plan, folder: Path, errors: Mapping[str, str | None]) -> Record:
    runs = _outcomes_by_arm(plan, _wanted_runs(plan, folder, errors), folder, errors)
    statuses = {run["status"] for _, outcomes in runs for run in outcomes}
    comparison = {
        "format": FORMAT,
        "name": plan.name,
        "status": "unfinished" if "pending" in statuses else "failed" if "failed" in statuses else "finished",
        "metric": plan.metric,
        "baseline": plan.baseline,
        "seeds": plan.seeds,
        "tuning_seeds": plan.tuning_seeds,
        "arms": compare_arms(folder, runs, plan.metric, plan.baseline),
    }
    write_json(folder / FILE_NAME, comparison)
    write_csv(folder, comparison)
    write_report(folder)
    return comparison
