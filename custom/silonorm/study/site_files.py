"""Where a run on one machine finds the site files of a study that names real sites."""

import os
from pathlib import Path

FOLDER_VARIABLE = "SILONORM_SITE_CONFIGS"
DEFAULT_FOLDER = "site_configs"


def site_configs_folder(given: Path | None = None) -> Path:
    return (given or Path(os.environ.get(FOLDER_VARIABLE) or DEFAULT_FOLDER)).absolute()


def find_site_file(name: str, folder: Path | None = None) -> Path:
    """`<folder>/<name>.yaml`, whether or not it exists: reading it gives the error."""
    folder = site_configs_folder(folder)
    short = folder / f"{name}.yml"
    return short if short.is_file() else folder / f"{name}.yaml"
