"""Check a study and run it on either engine."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from silonorm.data.site_file import read_site_file
from silonorm.errors import ConfigError, SiteFileError
from silonorm.federation.checkpoint import resumable_checkpoint
from silonorm.federation.devices import choose_device
from silonorm.federation.local_engine import run_locally
from silonorm.federation.preflight import check_study
from silonorm.federation.run_folder import folder_problems
from silonorm.federation.site_files import FOLDER_VARIABLE, find_site_file
from silonorm.study import Study, load_study


def run(
    study: Path | str | None = None,
    *,
    overrides: Iterable[str] = (),
    engine: Literal["flare", "local"] = "flare",
    out: Path | str | None = None,
    resume: bool = False,
    readmit: Iterable[str] = (),
    site_configs: Path | str | None = None,
    progress: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Run a study file, as `silonorm run` does. Returns summary.json's content, and the results' `folder`."""
    if engine not in ("flare", "local"):
        raise ConfigError(f"engine is {engine!r}; choose flare or local.")
    configs = None if site_configs is None else Path(site_configs)
    loaded = load_study(study, overrides, check=lambda candidate: _check(candidate, configs))
    folder = Path(out or Path("results") / loaded.name).resolve()
    readmit = tuple(readmit)
    if problems := folder_problems(folder):
        raise ConfigError(problems)
    if resume:
        resumable_checkpoint(folder, loaded, readmit)
    elif readmit:
        raise ConfigError("--readmit goes with --resume.")
    if engine == "local":
        summary = run_locally(
            loaded, folder, resume=resume, readmit=readmit, site_configs=configs, progress=progress
        )
    else:
        from silonorm.flare.simulator import run_in_simulator

        summary = run_in_simulator(loaded, folder, resume=resume, readmit=readmit, site_configs=configs)
    return summary | {"folder": str(folder)}


def _check(study: Study, site_configs: Path | None) -> None:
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
