"""`silonorm run --kit`: a study at real sites, from its submission to its results."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from silonorm.core.errors import ConfigError
from silonorm.core.process import Say
from silonorm.flare.layout import STUDY_FILE
from silonorm.flare.supervisor import Supervisor, checked_kit
from silonorm.study import ResolvedStudy, load_study, resumed_from
from silonorm.study.preflight import check_study
from silonorm.workflows.run_checks import check_request, results_folder


def run_with_kit(
    study: Path | str | None,
    overrides: Iterable[str],
    evaluate: Path | str | None,
    kit: Path | str,
    site_configs: Path | None,
    out: Path | str | None,
    resume: bool,
    readmit: tuple[str, ...],
    max_resumes: int,
    say: Say,
) -> dict[str, Any]:
    if max_resumes < 0:
        raise ConfigError(f"--max-resumes is {max_resumes}, but it should be 0 or more.")

    def as_stored(asked: ResolvedStudy) -> ResolvedStudy:
        """The run is the server's, which has the last word. Results that were fetched save asking it."""
        stored = results_folder(asked, out) / STUDY_FILE
        return resumed_from(stored, asked, strict=False) if resume else asked

    loaded = load_study(study, overrides, check=check_study, evaluate=evaluate, settle=as_stored)
    folder = results_folder(loaded, out)
    supervisor = Supervisor(checked_kit(kit, loaded, site_configs), loaded, folder, say, max_resumes)
    check_request(loaded, folder, resume, readmit)
    try:
        return supervisor.run(resume, readmit) | {"folder": str(folder)}
    except KeyboardInterrupt:
        say("A job that was submitted goes on. Repeat the command to follow it, and to have it resumed")
        raise
