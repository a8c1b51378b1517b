"""What `silonorm run` checks before it starts an engine."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from silonorm.artifacts.folders import check_folder
from silonorm.core.errors import ConfigError, SiteFileError
from silonorm.data.site_file import read_site_file
from silonorm.federation.server.checkpoint import readmission_problems, resumable_checkpoint
from silonorm.study import Study
from silonorm.study.preflight import check_study
from silonorm.study.site_files import FOLDER_VARIABLE, find_site_file
from silonorm.training.devices import choose_device


def check_start(study: Study, folder: Path, resume: bool, readmit: tuple[str, ...]) -> None:
    if problems := readmission_problems(study, resume, readmit):
        raise ConfigError(problems)
    check_folder(folder, "run", resume)
    if resume:
        resumable_checkpoint(folder, study)


def check_on_this_machine(study: Study, site_configs: Path | None) -> None:
    checks: list[Callable[[], object]] = [partial(check_study, study), partial(choose_device, study.device)]
    checks += [partial(_check_site_file, name, site_configs) for name in study.sites or ()]
    problems: list[str] = []
    for check in checks:
        try:
            check()
        except (ConfigError, SiteFileError) as error:
            problems += getattr(error, "problems", [str(error)])
    if problems:
        raise ConfigError(problems)


def _check_site_file(name: str, site_configs: Path | None) -> None:
    if not (path := find_site_file(name, site_configs)).exists():
        remedy = f"Name their folder by --site-configs or {FOLDER_VARIABLE}."
        raise ConfigError(f"{name} has no site file at {path}. {remedy}")
    read_site_file(path)
