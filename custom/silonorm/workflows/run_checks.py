"""What `silonorm run` checks before it starts an engine."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from silonorm.core.errors import ConfigError
from silonorm.federation.server.checkpoint import readmission_problems, resumable_checkpoint
from silonorm.results.folders import check_folder
from silonorm.study import ResolvedStudy
from silonorm.study.preflight import check_study, require_site_files
from silonorm.training.device import choose_device


def results_folder(study: ResolvedStudy, out: Path | str | None) -> Path:
    return Path(out or Path("results") / study.name).resolve()


def check_start(study: ResolvedStudy, folder: Path, resume: bool, readmit: tuple[str, ...]) -> None:
    check_request(study, folder, resume, readmit)
    if resume:
        resumable_checkpoint(folder, study)


def check_request(study: ResolvedStudy, folder: Path, resume: bool, readmit: tuple[str, ...]) -> None:
    """All that does not need the checkpoint, which for real sites is on their server."""
    if problems := readmission_problems(study, resume, readmit):
        raise ConfigError(problems)
    if not study.rounds and Path(study.model.pretrained or "").is_relative_to(folder):
        raise ConfigError(f"{folder} holds the model that is to be scored. Give --out another folder.")
    check_folder(folder, "run", resume)


def check_on_this_machine(study: ResolvedStudy, site_configs: Path | None) -> None:
    checks: list[Callable[[], object]] = [partial(check_study, study), partial(choose_device, study.device)]
    checks.append(partial(require_site_files, study, site_configs))
    problems: list[str] = []
    for check in checks:
        try:
            check()
        except ConfigError as error:
            problems += error.problems
    if problems:
        raise ConfigError(problems)
