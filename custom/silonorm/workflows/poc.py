"""A study in POC mode, step by step or all at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from silonorm.flare.job import write_job
from silonorm.flare.layout import CONFIG, STUDY_FILE, kept_folder
from silonorm.flare.poc import DEMO_STUDY, SERVER, Poc
from silonorm.results.folders import check_folder
from silonorm.study import ResolvedStudy, load_study, resumed_from
from silonorm.study.preflight import check_study, site_configs_folder


@dataclass(kw_only=True)
class PocRun:
    system: Poc
    port: int
    study: Path | None
    overrides: Sequence[str]
    site_configs: Path | None
    out: Path | None
    resume: bool
    readmit: Sequence[str]
    evaluate: Path | None

    def carry_out(self, step: str | None) -> dict[str, Any] | None:
        """One step, or all. Starting, following and stopping need no study, and are the system's own."""
        action = getattr(self if hasattr(self, step) else self.system, step) if step else self.all_steps
        return action()

    def all_steps(self) -> dict[str, Any]:
        self._results_folder(self._study)
        self.prepare()
        self._write_job()
        self.system.start()
        try:
            self.system.submit(self._study.site_names)
            self.system.follow()
            return self.fetch()
        finally:
            self.system.stop()

    def prepare(self) -> None:
        # Digits stand in only for the demonstration, never for the data of a user's study.
        has_own_data = self.site_configs or (self.study and self._study.sites)
        site_configs = site_configs_folder(self.site_configs) if has_own_data else None
        self.system.prepare(self._study.site_names, self.port, site_configs)

    def submit(self) -> None:
        self.system.require_running()
        self._write_job()
        self.system.submit(self._study.site_names)

    def fetch(self) -> dict[str, Any]:
        self.system.job_id()
        folder = self._results_folder(load_study(self.system.job_folder / CONFIG / STUDY_FILE))
        return self.system.fetch(folder) | {"folder": str(folder)}

    @cached_property
    def _study(self) -> ResolvedStudy:
        path = self.study or DEMO_STUDY
        return load_study(
            path, self.overrides, check=check_study, evaluate=self.evaluate, settle=self._as_stored
        )

    def _as_stored(self, asked: ResolvedStudy) -> ResolvedStudy:
        stored = kept_folder(self.system.kits / SERVER, asked.name) / STUDY_FILE
        return resumed_from(stored, asked) if self.resume else asked

    def _write_job(self) -> None:
        write_job(self._study, self.system.job_folder, resume=self.resume, readmit=self.readmit)

    def _results_folder(self, study: ResolvedStudy) -> Path:
        folder = (self.out or Path("results") / study.name).resolve()
        check_folder(folder)
        return folder
