"""What the coordinator's command keeps of a study that is under way, so that it can be started again."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from silonorm.core.errors import ConfigError
from silonorm.core.files import read_json, write_json, writing

SUBMISSION_FORMAT = 2


class Job(BaseModel):
    # Chosen before the job is submitted, and so before it has an id.
    token: str | None = None
    id: str | None = None
    # When the server that was last seen to hold the job had started.
    server_start: float | None = None
    # Why the command itself gave the job up.
    given_up: str | None = None


class Submission(BaseModel):
    format: int = SUBMISSION_FORMAT
    name: str
    # Of the keys that the user stated. Format 1 has that of all keys, as its release filled them in.
    fingerprint: str
    # With every key, as it runs. Format 1 has none.
    study: dict[str, Any] | None = None
    # None stands for whichever run of that name the server holds.
    run_id: str | None
    # For the next job. The server starts the run of that id if it has nothing of it to resume.
    resume: bool
    # For the next job only, since each readmission restarts the control variates.
    readmit: list[str] = []
    job: Job | None = None
    # Whether the server has a checkpoint, from which fewer than all sites can go on.
    has_begun: bool = False
    furthest_round: int = 0
    resumptions: int = 0
    # The jobs that have ended since the study last got further.
    fruitless: int = 0


class SubmissionFile:
    """It lies beside the results' folder, which is made anew when the results arrive."""

    def __init__(self, folder: Path) -> None:
        self.path = folder.with_name(f"{folder.name}.job.json")

    def read(self) -> Submission | None:
        return (
            Submission.model_validate(read_json(self.path, SUBMISSION_FORMAT)) if self.path.exists() else None
        )

    def write(self, submission: Submission) -> None:
        write_json(self.path, submission.model_dump())

    @contextmanager
    def held(self) -> Iterator[None]:
        lock = FileLock(self.path.with_name(f".{self.path.name}.lock"), timeout=0)
        with writing(self.path):
            try:
                lock.acquire()
            except Timeout as error:
                raise ConfigError(
                    f"Another command is already following the study in {self.path}."
                ) from error
        try:
            yield
        finally:
            lock.release()
