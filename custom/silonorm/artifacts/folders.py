"""Claim a run's folder without losing what is in it."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from silonorm.core.errors import ConfigError
from silonorm.core.files import atomic_path, move_aside

# It also marks a folder as a run's.
LOCK_FILE = ".silonorm-run"
_FINISHED_FILES = (
    "summary.json",
    "model.safetensors",
    "model.json",
    "test_counts.safetensors",
    "report.html",
)


def folder_problems(folder: Path) -> list[str]:
    if folder.exists() and not folder.is_dir():
        return [f"{folder} is a file. Give a folder for the results."]
    if folder.is_dir() and any(folder.iterdir()) and not _is_a_run(folder):
        return [f"{folder} holds files that are not a run's. Give a new or empty folder for the results."]
    return []


def _is_a_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (LOCK_FILE, "summary.json", "rounds.jsonl"))


@contextmanager
def claim(folder: Path, resume: bool, say: Callable[[str], None]) -> Iterator[None]:
    """Hold the folder against other runs. For a new run, an earlier one's folder is first moved aside."""
    if problems := folder_problems(folder):
        raise ConfigError(problems)
    if not resume and _is_a_run(folder):
        with _locked(folder):
            say(f"Moved the earlier results to {move_aside(folder)}")
    with _locked(folder):
        yield


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / f"{LOCK_FILE}.lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / LOCK_FILE).touch()
        lock.acquire()
    except Timeout as error:
        raise ConfigError(f"Another run is using {folder}. Wait for it, or give another folder.") from error
    except OSError as error:
        raise ConfigError(f"Cannot write results to {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


def keep_finished_results(folder: Path, rounds: int) -> None:
    """Before a finished study goes on, set its results and the sites' models aside under earlier/."""
    with suppress(OSError, ValueError):
        if json.loads((folder / "summary.json").read_text(encoding="utf-8")).get("status") != "finished":
            return
    for path in [*(folder / name for name in _FINISHED_FILES), *folder.glob("sites/*/model.*")]:
        if path.exists():
            with atomic_path(folder / "earlier" / f"round-{rounds}" / path.relative_to(folder)) as scratch:
                shutil.copyfile(path, scratch)
