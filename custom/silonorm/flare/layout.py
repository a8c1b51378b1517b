"""Where things are in a job folder and in a participant's kit."""

from pathlib import Path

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
