"""What an administrator does with a running FLARE system, through FLARE's own API."""

import io
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from nvflare.fuel.flare_api.api_spec import (
    AuthenticationError,
    InternalError,
    InvalidJobDefinition,
    JobNotDone,
    JobNotFound,
    NoConnection,
)
from nvflare.fuel.flare_api.flare_api import Session, new_secure_session

from silonorm.artifacts.folders import Kind, claim
from silonorm.core.errors import RunError
from silonorm.core.files import copy_file, writing
from silonorm.flare.layout import OUTCOME, RESULTS
from silonorm.flare.outcome import summary_or_raise


class Administrator:
    def __init__(self, session: Session) -> None:
        self.session = session

    def online_sites(self) -> set[str]:
        return {client.name for client in self.session.get_system_info().client_info}

    def submit(self, job: Path) -> str:
        return str(self.session.submit_job(str(job.absolute())))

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
        record = self.session.get_job_meta(job_id)
        with redirect_stdout(io.StringIO()):
            download = Path(self.session.download_job_result(job_id))
        try:
            workspace = download / "workspace"
            if (workspace / RESULTS).is_dir():
                with claim(folder, False, say, kind), writing(folder):
                    shutil.copytree(workspace / RESULTS, folder, copy_function=copy_file, dirs_exist_ok=True)
            if (workspace / OUTCOME).exists():
                return summary_or_raise(workspace / OUTCOME)
        finally:
            shutil.rmtree(download, ignore_errors=True)
        details = "; ".join(record.get("job_deploy_detail") or ["see the server's log"])
        raise RunError(f"The job ended as {record['status']} before the study did: {details}.")


@contextmanager
def administer(kit: Path, timeout: float = 30) -> Iterator[Administrator]:
    """Log in with an administrator's kit, which provisioning names after its owner."""
    try:
        with redirect_stdout(io.StringIO()):
            session = new_secure_session(kit.name, str(kit), timeout=timeout, command_timeout=timeout)
        try:
            yield Administrator(session)
        finally:
            session.close()
    except NoConnection as error:
        raise RunError(f"The FLARE server does not answer ({error}). Is it started?") from error
    except JobNotDone as error:
        raise RunError("The job is still running. Wait for it to end.") from error
    except (AuthenticationError, InternalError, InvalidJobDefinition, JobNotFound) as error:
        raise RunError(f"The FLARE server refused: {error}") from error
