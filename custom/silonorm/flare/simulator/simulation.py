"""What the components need to know when they run in FLARE's simulator, and how they set it up.

Paths in a job are honoured only here, on the researcher's own machine.
"""

import logging
import os
import shlex
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

import psutil
from nvflare.fuel.f3.mpm import MainProcessMonitor
from nvflare.fuel.utils.log_utils import LogMode
from nvflare.private.fed.app.simulator.simulator_runner import SimulatorRunner
from nvflare.private.fed.utils.fed_utils import split_gpus
from pydantic import BaseModel

from silonorm.flare.layout import CONFIG, LAUNCH_FILE, STUDY_FILE, UNSAFE_IN_COMMANDS
from silonorm.study.site_files import DEFAULT_FOLDER, FOLDER_VARIABLE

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
    """Set up the simulator that is building the caller, if one is.

    The runner is taken from the call stack because no event comes early enough: by START_RUN, another
    thread may already be starting the sites.
    """
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    runner = next((caller for caller in callers if isinstance(caller, SimulatorRunner)), None)
    if runner is None:
        return None
    arguments, sites = runner.args, len(runner.client_names)
    gpu_groups = len(split_gpus(arguments.gpu)) if arguments.gpu else 1
    if runner.threads is None and gpu_groups == 1:
        # With FLARE's default of one thread, each task starts a process and imports torch anew.
        arguments.threads = sites
    if runner.log_config == LogMode.CONCISE:
        # FLARE's default prints a line for each task of each site. `-l full` brings everything back.
        arguments.log_config = "WARNING"
        logging.getLogger().setLevel(logging.WARNING)
    _survive_spaces(runner)

    # The source folder, not the deployed copy, since the study's paths are relative to its file.
    config = Path(arguments.job_folder) / CONFIG
    launch_file = config / LAUNCH_FILE
    launch = Launch.model_validate_json(launch_file.read_bytes()) if launch_file.exists() else None
    simulation = Simulation(
        study_file=config / STUDY_FILE,
        # This process has moved into the workspace, and $PWD is right only if a shell started it.
        start=Path(psutil.Process(os.getppid()).cwd()),
        launch=launch,
        sites_stay_up=arguments.threads * gpu_groups == sites,
        owner_pid=launch.owner_pid if launch else os.getppid(),
    )
    os.environ[_VARIABLE] = simulation.model_dump_json()
    return simulation


def running_sites() -> set[str]:
    """The sites that have a process. The simulator tells the server nothing when one dies."""
    names = set()
    for child in psutil.Process().children():
        with suppress(psutil.Error, ValueError):
            words = child.cmdline()
            names.add(words[words.index("--client") + 1])
    return names


def _survive_spaces(runner: SimulatorRunner) -> None:
    """The simulator joins a site's command line with spaces and splits it again."""
    sys.executable = shlex.quote(sys.executable)
    workspace = runner.args.workspace
    if any(mark in workspace for mark in UNSAFE_IN_COMMANDS):
        scratch = tempfile.TemporaryDirectory()
        MainProcessMonitor.add_cleanup_cb(scratch.cleanup)
        link = Path(scratch.name) / "workspace"
        link.symlink_to(workspace)
        runner.args.workspace = str(link)
