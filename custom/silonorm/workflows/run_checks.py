"""What `silonorm run` checks before it starts an engine."""

from pathlib import Path

from silonorm.artifacts.folders import folder_problems
from silonorm.core.errors import ConfigError, SiteFileError
from silonorm.data.site_file import read_site_file
from silonorm.federation.server.checkpoint import readmission_problems, resumable_checkpoint
from silonorm.study import Study
from silonorm.study.preflight import check_study
from silonorm.study.site_files import FOLDER_VARIABLE, find_site_file
from silonorm.training.devices import choose_device


def check_folder(study: Study, folder: Path, resume: bool, readmit: tuple[str, ...]) -> None:
    if problems := folder_problems(folder) + readmission_problems(study, resume, readmit):
        raise ConfigError(problems)
    if resume:
        resumable_checkpoint(folder, study)


def check_on_this_machine(study: Study, site_configs: Path | None) -> None:
    problems = []
    try:
        check_study(study)
    except ConfigError as error:
        problems += error.problems
    try:
        choose_device(study.device)
    except ConfigError as error:
        problems += error.problems
    for name in study.sites or ():
        path = find_site_file(name, site_configs)
        if not path.exists():
            problems.append(
                f"{name} has no site file at {path}. "
                f"Name their folder by --site-configs or {FOLDER_VARIABLE}."
            )
            continue
        try:
            read_site_file(path)
        except SiteFileError as error:
            problems.append(str(error))
    if problems:
        raise ConfigError(problems)
