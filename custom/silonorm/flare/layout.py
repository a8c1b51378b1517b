"""Where things are in a job folder and in a participant's kit."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from silonorm.core.errors import ConfigError, RunError
from silonorm.core.files import read_json, write_json

TEMPLATES = Path(__file__).parent / "templates"

# The classes that a job names. They are text here so that provisioning imports no torch.
CONTROLLER = "silonorm.flare.controller.StudyController"
AGGREGATOR = "silonorm.flare.aggregator.ReplyAggregator"
EXECUTOR = "silonorm.flare.executor.SiteExecutor"

# In a job folder.
CONFIG = Path("app/config")
STUDY_FILE = "study.yaml"
LAUNCH_FILE = "launch.json"

# In a job's workspace on the server, which is what an administrator downloads.
RESULTS = "results"
PROGRESS = "progress.txt"
OUTCOME = "outcome.json"
# The study of the run that the job was to resume, if the job's differs from it.
STORED_STUDY = "stored_study.yaml"

# In a hospital's kit.
SITE_FILE = Path("local/site.yaml")

# How often `silonorm run --kit` resumes a study by itself.
MAX_RESUMES = 50

# FLARE joins paths into command lines and splits them again, which these characters do not survive.
UNSAFE_IN_COMMANDS = " \t'\"\\"


def kept_folder(kit: Path, study_name: str = "") -> Path:
    """Results and checkpoints live beside the jobs' workspaces, which FLARE deletes."""
    return kit / "silonorm" / study_name


def site_file(kit: Path, dataset: str | None = None) -> Path:
    """A site's file for one data set if it has one, else its only file. Links are followed."""
    for_dataset = kit / "local" / "datasets" / f"{dataset}.yaml"
    return (for_dataset if dataset and for_dataset.exists() else kit / SITE_FILE).resolve()


def deployed_study(app_root: str) -> Path:
    return Path(app_root) / CONFIG.name / STUDY_FILE


# How a job ended. FLARE passes on only a status, so the server leaves this for whoever started the job.


OUTCOME_FORMAT = 1


def record_success(path: Path, summary: dict[str, Any]) -> None:
    write_json(path, {"format": OUTCOME_FORMAT, "summary": summary})


def record_failure(path: Path, cause: str, exit_status: int, lasting: bool) -> None:
    """A `lasting` failure would only come again if the study were resumed as it is."""
    write_json(
        path, {"format": OUTCOME_FORMAT, "error": cause, "exit_status": exit_status, "lasting": lasting}
    )


def has_succeeded(path: Path) -> bool:
    return path.exists() and "summary" in read_json(path, OUTCOME_FORMAT)


def passing_cause(path: Path) -> str | None:
    """The cause of a failure that resuming may cure."""
    outcome = read_json(path, OUTCOME_FORMAT)
    return None if outcome.get("lasting") else outcome.get("error")


def summary_or_raise(path: Path) -> dict[str, Any]:
    outcome = read_json(path, OUTCOME_FORMAT)
    if "error" in outcome:
        kind = ConfigError if outcome["exit_status"] == ConfigError.exit_status else RunError
        raise kind(outcome["error"])
    return dict(outcome["summary"])


# What a running job tells the administrator. It travels in FLARE's `show_stats`, which any kit may call.


GROUP = "silonorm"
KEPT_LINES = 50


class Bulletin(BaseModel):
    # The newest progress lines, and how many there have been.
    lines: list[str] = []
    lines_said: int = 0
    round: int = 0
    # By site. Empty until the run has a checkpoint.
    devices: dict[str, str] = {}
    # For each site that owes a reply, the seconds since it was asked without answering.
    awaited: dict[str, float] = {}
    is_over: bool = False

    def add(self, line: str) -> None:
        self.lines, self.lines_said = [*self.lines, line][-KEPT_LINES:], self.lines_said + 1

    def lines_after(self, count: int) -> list[str]:
        return self.lines[max(len(self.lines) - (self.lines_said - count), 0) :]
