"""How a job ended. FLARE passes on only a status, so the server leaves this for whoever started the job."""

from pathlib import Path
from typing import Any

from silonorm.core.errors import ConfigError, RunError
from silonorm.core.files import read_json, write_json

OUTCOME_FORMAT = 1


def record_success(path: Path, summary: dict[str, Any]) -> None:
    write_json(path, {"format": OUTCOME_FORMAT, "summary": summary})


def record_failure(path: Path, cause: str, exit_status: int, lasting: bool) -> None:
    """A `lasting` failure would only come again if the study were resumed as it is."""
    write_json(
        path, {"format": OUTCOME_FORMAT, "error": cause, "exit_status": exit_status, "lasting": lasting}
    )


def has_succeeded(path: Path) -> bool:
    return path.exists() and "summary" in read_json(path, OUTCOME_FORMAT)


def passing_cause(path: Path) -> str | None:
    """The cause of a failure that resuming may cure."""
    outcome = read_json(path, OUTCOME_FORMAT)
    return None if outcome.get("lasting") else outcome.get("error")


def summary_or_raise(path: Path) -> dict[str, Any]:
    outcome = read_json(path, OUTCOME_FORMAT)
    if "error" in outcome:
        kind = ConfigError if outcome["exit_status"] == ConfigError.exit_status else RunError
        raise kind(outcome["error"])
    return dict(outcome["summary"])
