"""Claim a folder for results without losing what is in it."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from silonorm.core import files, process
from silonorm.core.errors import ConfigError

Contents = Literal["run", "comparison", "audit", "cohort", "rehearsal"]
COMPARISON_TABLES = ("comparison.json", "comparison.csv", "runs.csv", "report.html")
_RUN_RESULTS = ("summary.json", "model.*", "test_counts.safetensors", "report.html")
_SITE_RESULTS = ("sites/*/model.*", "sites/*/scores.csv")


@contextmanager
def claim(folder: Path, resume: bool, say: process.Say, kind: Contents = "run") -> Iterator[None]:
    """Hold the folder against others. Unless `resume`, earlier results are first moved aside."""
    check_folder(folder, kind, resume)
    if not resume and _is_ours(folder, kind):
        with _held(folder, kind):
            say(f"Moved the earlier results to {files.move_aside(folder)}")
    with _held(folder, kind):
        yield


def check_folder(folder: Path, kind: Contents = "run", resume: bool = False) -> None:
    try:
        if folder.exists() and not folder.is_dir():
            raise ConfigError(f"{folder} is a file. Give a folder for the results.")
        # A copy of a run may lack the hidden marker. Resuming it moves nothing.
        is_resumable = resume and kind == "run" and any(folder.glob("checkpoint/round-*.safetensors"))
        if _names(folder) and not _is_ours(folder, kind) and not is_resumable:
            owner = "an audit" if kind == "audit" else f"a {kind}"
            raise ConfigError(f"{folder} holds files that are not {owner}'s. Give a new or empty folder.")
    except OSError as error:
        raise ConfigError(f"Cannot write results to {folder}: {error.strerror}.") from error


def keep_finished_results(folder: Path, rounds: int) -> None:
    """Before a finished study goes on, set its results and the sites' models aside under earlier/."""
    with suppress(OSError, ValueError):
        if json.loads((folder / "summary.json").read_text(encoding="utf-8")).get("status") != "finished":
            return
    for path in [path for pattern in _RUN_RESULTS + _SITE_RESULTS for path in folder.glob(pattern)]:
        files.copy_file(path, folder / "earlier" / f"round-{rounds}" / path.relative_to(folder))


def _names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()} - {files.LOST_AND_FOUND} if folder.exists() else set()


def _is_ours(folder: Path, kind: Contents) -> bool:
    """By its marker. A file such as summary.json may be anyone's, or a copy among the user's own files."""
    names = _names(folder)
    if f".silonorm-{kind}" in names:
        return True
    # Version 0.1 marked runs only.
    if kind == "comparison" and "comparison.json" in names:
        return names == set(COMPARISON_TABLES) or any(folder.glob("runs/*/seed-*/.silonorm-run"))
    only_an_audit = kind == "audit" and names == {"audit.json", "report.html"}
    return only_an_audit and b'"silonorm"' in (folder / "audit.json").read_bytes()


def _held(folder: Path, kind: Contents) -> ExitStack:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if kind == "audit":
            # Its report shows patients' images.
            folder.chmod(0o700)
        (folder / f".silonorm-{kind}").touch()
        return files.locked(folder / f"silonorm-{kind}", wait=False)
    except files.InUse as error:
        remedy = "Wait for it, or give another folder."
        raise ConfigError(f"Another {kind} is using {folder}. {remedy}") from error
    except OSError as error:
        raise ConfigError(f"Cannot write results to {folder}: {error.strerror}.") from error
