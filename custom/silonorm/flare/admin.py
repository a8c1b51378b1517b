"""What an administrator does with a running FLARE system, through FLARE's own API."""

import io
import logging
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from nvflare.apis.fl_exception import FLCommunicationError
from nvflare.fuel.flare_api import api_spec
from nvflare.fuel.flare_api.flare_api import Session, new_secure_session

from silonorm.core.errors import RunError
from silonorm.core.files import copy_file, writing
from silonorm.flare.job import write_job
from silonorm.flare.layout import GROUP, OUTCOME, RESULTS, Bulletin, summary_or_raise
from silonorm.results.folders import Kind, claim
from silonorm.study import ResolvedStudy

# How long a site may take to say which jobs it runs.
SITE_SECONDS = 8.0

# FLARE reports a command that timed out in several ways.
_NO_ANSWER = (
    api_spec.NoConnection,
    api_spec.NoReply,
    api_spec.InternalError,
    api_spec.SessionClosed,
    FLCommunicationError,
    RuntimeError,
)
_REFUSALS = (api_spec.AuthorizationError, api_spec.InvalidJobDefinition, api_spec.JobNotFound)

# With no handler, Python would print FLARE's note of every message that cannot be sent.
logging.getLogger("nvflare").addHandler(logging.NullHandler())


class ServerAway(RunError):
    """A new session may fare better."""


class Administrator:
    def __init__(self, session: Session, timeout: float) -> None:
        self.session, self._timeout = session, timeout

    def online_sites(self) -> set[str]:
        """FLARE goes on listing a site for ten minutes after its last heartbeat."""
        return {client.name for client in self.session.get_system_info().client_info}

    def jobs_at(self, site: str) -> set[str] | None:
        """None if the site does not answer."""
        self.session.set_timeout(SITE_SECONDS)
        try:
            rows = self.session.get_client_job_status([site])
        except (*_NO_ANSWER, api_spec.InvalidTarget, api_spec.NoClientsAvailable):
            rows = None
        self.session.set_timeout(self._timeout)
        if not rows or rows[0]["status"] == "no_reply":
            return None
        if rows[0]["status"] == "error":
            raise RunError(f"{site} does not show its jobs. Its authorization.json must allow `view`.")
        return {row["job_id"] for row in rows if "job_id" in row}

    def submit(self, job: Path, token: str | None = None) -> str:
        """With a `token`, `submitted_with` finds the job even if this call is cut short."""
        return str(self.session.submit_job(str(job.absolute()), token))

    def submit_study(self, study: ResolvedStudy, token: str | None = None, **options: Any) -> str:
        with tempfile.TemporaryDirectory(prefix="silonorm-") as scratch:
            write_job(study, Path(scratch) / "job", **options)
            return self.submit(Path(scratch) / "job", token)

    def submitted_with(self, token: str) -> str | None:
        with suppress(api_spec.SubmitTokenJobDeleted):
            return next((job["job_id"] for job in self.session.list_jobs(submit_token=token)), None)
        return None

    def running_job(self, name: str) -> str | None:
        running = (job.job_id for job in self.session.get_system_info().job_info)
        return next((job_id for job_id in running if self.record(job_id).get("name") == name), None)

    def record(self, job_id: str) -> dict[str, Any]:
        """FLARE's own, with the job's `status`."""
        try:
            return dict(self.session.get_job_meta(job_id))
        except api_spec.JobNotFound:
            return {"status": "DELETED"}

    def bulletin(self, job_id: str) -> Bulletin | None:
        """None while the job's process starts or ends."""
        with suppress(api_spec.JobNotRunning, api_spec.JobNotFound, api_spec.InternalError, RuntimeError):
            if content := (self.session.show_stats(job_id, "server").get("server") or {}).get(GROUP):
                return Bulletin.model_validate(content)
        return None

    def abort(self, job_id: str) -> None:
        # The job may have ended meanwhile.
        with suppress(api_spec.InternalError, api_spec.JobNotRunning, api_spec.JobNotFound):
            self.session.abort_job(job_id)

    def wait(self, job_id: str, meanwhile: Callable[[], None] = lambda: None) -> str:
        """FLARE's status of the job, once it has ended."""
        while True:
            status = str(self.session.get_job_meta(job_id)["status"])
            meanwhile()
            if status.startswith("FINISHED"):
                return status
            time.sleep(0.5)

    def fetch(
        self, job_id: str, folder: Path, say: Callable[[str], None], kind: Kind = "run"
    ) -> dict[str, Any]:
        """Download an ended job's results into `folder`. Returns the summary, or raises why it failed."""
        with self.workspace(job_id) as workspace:
            keep_results(workspace, folder, say, kind)
            if (workspace / OUTCOME).exists():
                return summary_or_raise(workspace / OUTCOME)
        raise RunError(early_end(self.record(job_id)))

    @contextmanager
    def workspace(self, job_id: str) -> Iterator[Path]:
        """A download of what an ended job left on the server."""
        with redirect_stdout(io.StringIO()):
            download = Path(self.session.download_job_result(job_id))
        try:
            yield download / "workspace"
        finally:
            shutil.rmtree(download, ignore_errors=True)


def keep_results(workspace: Path, folder: Path, say: Callable[[str], None], kind: Kind = "run") -> None:
    if (workspace / RESULTS).is_dir():
        with claim(folder, False, say, kind), writing(folder):
            shutil.copytree(workspace / RESULTS, folder, copy_function=copy_file, dirs_exist_ok=True)


def early_end(record: dict[str, Any]) -> str:
    """Why a job left no outcome, as far as FLARE tells."""
    faults = [line for line in record.get("job_deploy_detail") or () if not line.endswith(": OK")]
    details = "; ".join(faults) or "see the server's log"
    return f"The job ended as {record['status']} before the study did: {details}."


@contextmanager
def administer(kit: Path, timeout: float = 30) -> Iterator[Administrator]:
    """Log in with an administrator's kit, which provisioning names after its owner."""
    try:
        with redirect_stdout(io.StringIO()):
            session = new_secure_session(kit.name, str(kit), timeout=timeout, command_timeout=timeout)
        try:
            yield Administrator(session, timeout)
        finally:
            # Logging out of a server that is gone would wait for the whole timeout.
            session.api.set_command_timeout(2.0)
            session.close()
    except api_spec.JobNotDone as error:
        raise RunError("The job is still running. Wait for it to end.") from error
    except _REFUSALS as error:
        raise RunError(f"The FLARE server refused: {error}") from error
    # A server that has started again no longer knows the session.
    except api_spec.AuthenticationError as error:
        raise ServerAway(f"The FLARE server refused: {error}.") from error
    except _NO_ANSWER as error:
        raise ServerAway(f"The FLARE server does not answer ({error}). Is it started?") from error


# Which sites answer the administrator, and which jobs they run.


# A site that has owed a reply for this long is shown as working on it.
BUSY_SECONDS = 20.0


class SitesAway(RunError):
    pass


class SiteWatch:
    def __init__(self) -> None:
        # Each silent site's last heartbeat. Asking it again is slow, and of no use before the next.
        self._silent: dict[str, float] = {}

    def jobs(self, admin: Administrator, sites: Collection[str]) -> dict[str, set[str]]:
        """By site, for those that answer."""
        found = {}
        for client in admin.session.get_system_info().client_info:
            if client.name in sites and self._silent.get(client.name) != client.last_connect_time:
                if (jobs := admin.jobs_at(client.name)) is None:
                    self._silent[client.name] = client.last_connect_time
                else:
                    found[client.name] = jobs
        return found


def require_sites(admin: Administrator, study: ResolvedStudy, needed: int) -> None:
    """FLARE would keep a job waiting for its sites, without a word."""
    online = SiteWatch().jobs(admin, study.site_names)
    if len(online) < needed:
        offline = ", ".join(site for site in study.site_names if site not in online)
        raise SitesAway(f"Not connected to the server: {offline}. Repeat the command when they are.")


def sites_line(
    sites: Iterable[str], bulletin: Bulletin, offline: Collection[str], left_out: Collection[str]
) -> str:
    """Sites that are alike stand together."""
    alike = defaultdict(list)
    for site in sites:
        state = "working" if bulletin.awaited.get(site, 0) > BUSY_SECONDS else "ready"
        state = "offline" if site in offline else "online, but not in this job" if site in left_out else state
        alike[f"{state} ({bulletin.devices[site]})" if site in bulletin.devices else state].append(site)
    return "; ".join(f"{', '.join(names)}: {state}" for state, names in alike.items())
