"""Carry out jobs at real sites, with an administrator's kit: submit, wait, and fetch the results."""

import tempfile
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

from silonorm.core.errors import ConfigError, RunError
from silonorm.core.files import read_json, write_json
from silonorm.core.progress import Say
from silonorm.federation.server.results import read_summary
from silonorm.flare.deploy.admin import Administrator, administer
from silonorm.flare.deploy.job import write_job
from silonorm.study import Study

SUBMISSION_FORMAT = 1


def require_kit(kit: Path, study: Study) -> None:
    if study.simulate:
        raise ConfigError("--kit reaches real sites, so the study needs `sites:` and not `simulate:`.")
    if not (kit / "startup" / "fed_admin.json").is_file():
        raise ConfigError(f"--kit: {kit} is not an administrator's kit, which holds startup/fed_admin.json.")


def survey_sites(kit: Path, study: Study, folder: Path, say: Say) -> dict[str, Any]:
    with administer(kit.resolve()) as admin:
        job_id = _submit(admin, study, len(study.site_names), cohort=True)
        say(f"Submitted job {job_id}. A site that has not checked its data yet does so first")
        admin.wait(job_id)
        return admin.fetch(job_id, folder, say, "cohort")


def run_at_sites(
    kit: Path, say: Say, jobs: Sequence[tuple[Study, Path]], tick: Callable[[], None]
) -> Generator[tuple[int, str | None], None, None]:
    """One job after another. Yields each one's index and error as it ends."""
    for index, (study, folder) in enumerate(jobs):
        # The job goes on if this command is stopped, so the next call must find it again.
        record, error = folder.with_name(f"{folder.name}.job.json"), None
        with administer(kit.resolve()) as admin:
            if not record.exists():
                resume = (folder / "summary.json").exists() and bool(read_summary(folder)["rounds_completed"])
                job_id = _submit(
                    admin, study, study.federation.min_sites or len(study.site_names), resume=resume
                )
                write_json(record, {"format": SUBMISSION_FORMAT, "job": job_id})
            job_id = read_json(record, SUBMISSION_FORMAT)["job"]
            say(f"Waiting for job {job_id}, the study {study.name}")
            admin.wait(job_id, tick)
            try:
                admin.fetch(job_id, folder, say)
            except (ConfigError, RunError) as failure:
                error = str(failure)
        record.unlink()
        yield index, error


def _submit(admin: Administrator, study: Study, needed: int, **options: bool) -> str:
    """FLARE would keep a job waiting for its sites, without a word."""
    offline = sorted(set(study.site_names) - admin.online_sites())
    if len(study.site_names) - len(offline) < needed:
        raise RunError(
            f"Not connected to the server: {', '.join(offline)}. Repeat the command when they are."
        )
    with tempfile.TemporaryDirectory(prefix="silonorm-") as scratch:
        write_job(study, Path(scratch) / "job", readmit=(), **options)
        return admin.submit(Path(scratch) / "job")
