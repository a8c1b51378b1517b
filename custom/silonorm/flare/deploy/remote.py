"""Carry out work at real sites, with an administrator's kit."""

from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

from silonorm.core.errors import ConfigError, RunError
from silonorm.core.progress import Say
from silonorm.federation.server.results import read_summary
from silonorm.flare.deploy.admin import ServerAway, administer
from silonorm.flare.deploy.job import Inquiry, fewest_sites
from silonorm.flare.deploy.site_watch import SitesAway, require_sites
from silonorm.flare.deploy.supervisor import Supervisor
from silonorm.study import Study


def checked_kit(kit: Path | str, study: Study, site_configs: Path | str | None) -> Path:
    if site_configs:
        raise ConfigError("Give --kit for real sites, or --site-configs for site files here, not both.")
    if study.simulate:
        raise ConfigError("--kit reaches real sites, so the study needs `sites:` and not `simulate:`.")
    if not (Path(kit) / "startup" / "fed_admin.json").is_file():
        raise ConfigError(f"--kit: {kit} is not an administrator's kit, which holds startup/fed_admin.json.")
    return Path(kit).resolve()


def inquire(kit: Path, study: Study, inquiry: Inquiry, folder: Path, say: Say) -> dict[str, Any]:
    with administer(kit) as admin:
        require_sites(admin, study, fewest_sites(study, inquiry))
        job_id = admin.submit_study(study, inquiry=inquiry)
        say(f"Submitted job {job_id}. A site that has not checked its data yet does so first")
        admin.wait(job_id)
        return admin.fetch(job_id, folder, say, inquiry)


def run_at_sites(
    kit: Path, say: Say, jobs: Sequence[tuple[Study, Path]], tick: Callable[[], None]
) -> Generator[tuple[int, str | None], None, None]:
    """One study after another. Yields each one's index and error as it ends."""
    for index, (study, folder) in enumerate(jobs):
        say(f"Running {study.name}")
        resume = (folder / "summary.json").exists() and bool(read_summary(folder)["rounds_completed"])
        try:
            Supervisor(kit, study, folder, say, tick=tick).run(resume, patient=index > 0)
        except (ServerAway, SitesAway):
            raise
        except (ConfigError, RunError) as failure:
            yield index, str(failure)
        else:
            yield index, None
