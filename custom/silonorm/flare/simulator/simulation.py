"""What the components need to know when they run in FLARE's simulator.

Paths in a job are honoured only here, on the researcher's own machine.
"""

import os
from pathlib import Path

import psutil
from pydantic import BaseModel

from silonorm.flare.internals import adjust_calling_simulator
from silonorm.flare.layout import CONFIG, LAUNCH_FILE, STUDY_FILE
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
