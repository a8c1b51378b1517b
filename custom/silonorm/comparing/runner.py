"""Carries out a planned comparison, and writes its tables and report."""

import shutil
import time
from contextlib import closing
from pathlib import Path
from typing import Protocol

from silonorm.artifacts.folders import claim
from silonorm.artifacts.run import RunFolder
from silonorm.comparing.plan import Plan, PlannedRun
from silonorm.comparing.workers import run_jobs
from silonorm.core.cores import available_cores
from silonorm.core.errors import ConfigError
from silonorm.core.files import atomic_path, read_json, write_json
from silonorm.reports.comparison import FILE_NAME, FORMAT, Arm, Record, best_arms, compare_arms, describe_run
from silonorm.reports.comparison_tables import write_csv
from silonorm.reports.report import write_report
from silonorm.study import load_study

_RESULTS = ("finished", "diverged")
_TABLES = (FILE_NAME, "comparison.csv", "runs.csv", "report.html")


class Progress(Protocol):
    """Hears how a comparison goes."""

    def note(self, text: str) -> None: ...

    def advanced(self, share: float) -> None: ...

    def ended(self, label: str, run: Record, done: int, total: int) -> None: ...


class _Silent:
    note = advanced = ended = staticmethod(lambda *arguments: None)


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
    folder, progress = folder.resolve(), progress or _Silent()
    with claim(folder, resume, progress.note, "comparison"):
        return _Comparison(plan, folder, workers, progress).carry_out()


class _Comparison:
    def __init__(self, plan: Plan, folder: Path, workers: int, progress: Progress) -> None:
        self._plan, self._folder, self._workers, self._progress = plan, folder, workers, progress
        self._tuning = [run for run in plan.runs if run.study.seed in plan.tuning_seeds]
        # By run's folder, filled as the runs end, so that an interruption loses none.
        self._errors: dict[str, str | None] = {}

    def carry_out(self) -> Record:
        if (self._folder / FILE_NAME).exists():
            self._refuse_changed_studies()
            self._keep_tables_of_dropped_runs()
        else:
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

    def _refuse_changed_studies(self) -> None:
        for run in self._plan.runs:
            if not (stored := self._folder / run.folder / "study.yaml").exists():
                continue
            before, now = (
                each.identity() | {"rounds": each.rounds} for each in (load_study(stored), run.study)
            )
            if changed := [key for key in now | before if before.get(key) != now.get(key)]:
                key = changed[0]
                raise ConfigError(
                    f"Cannot resume: {run.arm.label} was run with {key} = {before.get(key)}, and now has "
                    f"{now.get(key)}. Restore it, give the changed method a new name, or leave out --resume."
                )

    def _keep_tables_of_dropped_runs(self) -> None:
        folder, stamp = self._folder, time.strftime("%Y%m%d-%H%M%S")
        earlier = {
            run["folder"] for arm in read_json(folder / FILE_NAME, FORMAT)["arms"] for run in arm["runs"]
        }
        if earlier <= {run.folder for run in self._plan.runs}:
            return
        for path in (folder / name for name in _TABLES if (folder / name).exists()):
            with atomic_path(path.with_stem(f"{path.stem}.{stamp}")) as scratch:
                shutil.copy2(path, scratch)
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
        with closing(run_jobs(jobs, self._workers, tick)) as endings:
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
            "arms": compare_arms(folder, runs, plan.metric, plan.baseline),
        }
        write_json(folder / FILE_NAME, comparison)
        write_csv(folder, comparison)
        write_report(folder)
        return comparison
