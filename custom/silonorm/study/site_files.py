"""Where a run on one machine finds the site files of a study that names real sites."""

import os
from pathlib import Path

from silonorm.core.errors import ConfigError, SiteFileError
from silonorm.data.site_file import read_site_file
from silonorm.study.schema import Study

FOLDER_VARIABLE = "SILONORM_SITE_CONFIGS"
DEFAULT_FOLDER = "site_configs"


def site_configs_folder(given: Path | None = None) -> Path:
    return (given or Path(os.environ.get(FOLDER_VARIABLE) or DEFAULT_FOLDER)).absolute()


def find_site_file(name: str, folder: Path | None = None) -> Path:
    """`<folder>/<name>.yaml`, whether or not it exists: reading it gives the error."""
    folder = site_configs_folder(folder)
    short = folder / f"{name}.yml"
    return short if short.is_file() else folder / f"{name}.yaml"


def require_site_files(study: Study, folder: Path | None, otherwise: str = "") -> None:
    problems = []
    for name in () if study.simulate else study.site_names:
        if not (path := find_site_file(name, folder)).exists():
            remedy = f"Name their folder by --site-configs or {FOLDER_VARIABLE}. {otherwise}".strip()
            problems.append(f"{name} has no site file at {path}. {remedy}")
            continue
        try:
            read_site_file(path)
        except SiteFileError as error:
            problems.append(str(error))
    if problems:
        raise ConfigError(problems)
