"""Run a study in FLARE's simulator."""

import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel

from silonorm.core.errors import ConfigError, RunError
from silonorm.core.files import write_json, write_text
from silonorm.flare.internals import adjust_calling_simulator
from silonorm.flare.job import write_job
from silonorm.flare.launcher import Launcher
from silonorm.flare.layout import CONFIG, LAUNCH_FILE, STUDY_FILE, has_succeeded, summary_or_raise
from silonorm.study import ResolvedStudy
from silonorm.study.preflight import DEFAULT_FOLDER, FOLDER_VARIABLE

# What the components need to know when they run in FLARE's simulator.
#
# Paths in a job are honoured only here, on the researcher's own machine.


# Carries the server's `Simulation` to the sites, whose processes it starts.
_VARIABLE = "SILONORM_SIMULATION"


class Launch(BaseModel):
    """What `silonorm run` adds to the job that it starts."""

    results: Path
    site_configs: Path | None
    # The server writes how the run ended here.
    outcome: Path
    # It stops, with its checkpoint and summary in order, once this file exists.
    interruption: Path
    owner_pid: int


class Simulation(BaseModel):
    study_file: Path
    # Where the user started the simulator.
    start: Path
    launch: Launch | None
    # Each site has a thread, and so one process for the whole job.
    sites_stay_up: bool
    owner_pid: int

    @classmethod
    def inherited(cls) -> "Simulation":
        return cls.model_validate_json(os.environ[_VARIABLE])

    def results(self, study_name: str) -> Path:
        return self.launch.results if self.launch else self.start / "results" / study_name

    @property
    def site_configs(self) -> Path:
        chosen = self.launch.site_configs if self.launch else None
        return self.start / (chosen or os.environ.get(FOLDER_VARIABLE) or DEFAULT_FOLDER)

    def is_interrupted(self) -> bool:
        return self._is_orphaned() or bool(self.launch and self.launch.interruption.exists())

    def _is_orphaned(self) -> bool:
        """Whether the command that the user started was killed. FLARE's processes would train on."""
        try:
            return bool(psutil.Process(self.owner_pid).status() == psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return True


def join_simulator() -> Simulation | None:
    """Set up the simulator that is building the caller, if one is."""
    if (simulator := adjust_calling_simulator()) is None:
        return None
    job_folder, sites_stay_up = simulator
    # The source folder, not the deployed copy, since the study's paths are relative to its file.
    config = job_folder / CONFIG
    launch_file = config / LAUNCH_FILE
    launch = Launch.model_validate_json(launch_file.read_bytes()) if launch_file.exists() else None
    simulation = Simulation(
        study_file=config / STUDY_FILE,
        # This process has moved into the workspace, and $PWD is right only if a shell started it.
        start=Path(psutil.Process(os.getppid()).cwd()),
        launch=launch,
        sites_stay_up=sites_stay_up,
        owner_pid=launch.owner_pid if launch else os.getppid(),
    )
    os.environ[_VARIABLE] = simulation.model_dump_json()
    return simulation


# Run a study in FLARE's simulator.


# FLARE's own limit. Each site is a process.
MAX_SITES = 100
_LOG = "log.txt"
# Starts each record of the log.
_RECORD = "\x1e"
_LOG_CONFIG = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": f"{_RECORD}%(levelname)s %(message)s"}},
    "handlers": {"file": {"class": "logging.FileHandler", "filename": _LOG, "formatter": "plain"}},
    "root": {"level": "WARNING", "handlers": ["file"]},
}


def run_in_simulator(
    study: ResolvedStudy,
    folder: Path,
    *,
    resume: bool = False,
    readmit: Sequence[str] = (),
    site_configs: Path | None = None,
    launcher: Launcher | None = None,
) -> dict[str, Any]:
    """Train with a process for each site, and return the run's summary. Progress goes to standard error."""
    sites = study.site_names
    if len(sites) > MAX_SITES:
        raise ConfigError(
            f"The study has {len(sites)} sites, and FLARE's simulator takes {MAX_SITES}. Use --engine local."
        )
    with tempfile.TemporaryDirectory(prefix="silonorm-") as name, closing(launcher or Launcher()) as launcher:
        scratch = Path(name)
        launch = Launch(
            results=folder.absolute(),
            site_configs=site_configs,
            outcome=scratch / "outcome.json",
            interruption=scratch / "interruption",
            owner_pid=os.getpid(),
        )
        job, workspace, logs = scratch / "study", scratch / "workspace", scratch / "log_config.json"
        # The run's study.yaml must name the user's weights, not a copy that is deleted with this job.
        write_job(study, job, resume=resume, readmit=readmit, portable=False)
        write_text(job / CONFIG / LAUNCH_FILE, launch.model_dump_json())
        write_json(logs, _LOG_CONFIG)
        options = {"job_folder": str(job), "workspace": str(workspace), "log_config": str(logs)}
        with _noting_ctrl_c(launch.interruption):
            launcher.simulate(options, scratch, partial(has_succeeded, launch.outcome))
        if launch.interruption.exists():
            raise KeyboardInterrupt
        if not launch.outcome.exists():
            raise RunError(f"FLARE's simulator ended before the study did.{_first_error(workspace)}")
        return summary_or_raise(launch.outcome)


@contextmanager
def _noting_ctrl_c(note: Path) -> Iterator[None]:
    """The first Ctrl-C lets the server end in order. At a second, the processes are killed."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def first(number: int, frame: object) -> None:
        note.touch()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, first)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _first_error(workspace: Path) -> str:
    """The first error that FLARE logged, the server's before the sites'. A traceback ends with its cause."""
    for log in (workspace / "server" / _LOG, *sorted(workspace.glob(f"*/{_LOG}"))):
        text = log.read_text(errors="replace") if log.exists() else ""
        for record in text.split(_RECORD):
            if record.startswith("ERROR "):
                return f" It said: {record.removeprefix('ERROR ').strip().splitlines()[-1]}"
    return ""
