"""rounds.jsonl and the TensorBoard events, written as the rounds go."""

import statistics
import time
from collections import deque
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from silonorm.core.files import append_json_line, write_text, writing
from silonorm.core.process import Say
from silonorm.federation.server.checkpoint import Ledger, Tallies
from silonorm.federation.server.sites import Played
from silonorm.federation.server.summary import metric_values
from silonorm.reports.console import round_line
from silonorm.study import Study
from silonorm.training.loop import learning_rate

ROUNDS_FORMAT = 1


class RoundLog:
    def __init__(self, folder: Path, rounds_done: int, say: Say) -> None:
        """Drops what a crash left behind of rounds after `rounds_done`."""
        self._path = folder / "rounds.jsonl"
        lines = (
            self._path.read_text(encoding="utf-8").splitlines(keepends=True) if self._path.exists() else []
        )
        write_text(self._path, "".join(lines[:rounds_done]))
        self._board = folder / "tensorboard"
        self._events = None
        if not find_spec("tensorboard"):
            say("No TensorBoard events are written, for want of silonorm's `coordinator` extra")
            return
        from torch.utils.tensorboard import SummaryWriter

        with writing(self._board):
            self._events = SummaryWriter(self._board, purge_step=rounds_done + 1)

    def add(self, record: dict[str, Any]) -> None:
        append_json_line(self._path, {"format": ROUNDS_FORMAT, **record})
        if not self._events:
            return
        scalars = {
            "train/loss": record["loss"],
            "train/lr": record["lr"],
            "train/sites": len(record["sites"]),
        }
        scalars |= {f"validation/{name}": value for name, value in record.get("validation", {}).items()}
        for site, values in record["by_site"].items():
            scalars |= {f"{name}/{site}": value for name, value in values.items()}
        with writing(self._board):
            for tag, value in scalars.items():
                if value is not None:
                    self._events.add_scalar(tag, value, record["round"])
            self._events.flush()

    def close(self) -> None:
        # After a failed write, which `add` has reported, the writer raises its error again.
        with suppress(OSError):
            if self._events:
                self._events.close()


def round_record(
    study: Study,
    ledger: Ledger,
    before: Ledger,
    asked: list[str],
    played: Played,
    validation: Tallies,
) -> dict[str, Any]:
    """The line for the round that took the ledger from `before` to `ledger`."""
    replies = played.replies
    by_site: dict[str, Any] = {
        site: {"steps": reply.steps, "loss": reply.loss} for site, reply in replies.items()
    }
    for site in filter(ledger.roster.__contains__, validation):
        values = metric_values(study, ledger, [validation[site]])
        by_site.setdefault(site, {}).update({f"validation_{name}": value for name, value in values.items()})
    record = {
        "round": ledger.round,
        "lr": learning_rate(study.local, study.rounds, ledger.round),
        "loss": played.loss,
        "sites": list(replies),
        "absent": [site for site in asked if site not in replies],
        "bytes": {
            "up": ledger.training_bytes.up - before.training_bytes.up,
            "down": ledger.training_bytes.down - before.training_bytes.down,
        },
        "exchanges": ledger.exchanges - before.exchanges,
        "seconds": round(ledger.seconds - before.seconds, 3),
        "by_site": by_site,
    }
    if validation:
        record["validation"] = metric_values(study, ledger, validation.values())
    return record


# The line that tells how far a study is, and how long the rest will take.


# Between lines, at the start of a study and once it has run for long.
SHORTEST_PAUSE, LONGEST_PAUSE = 3.0, 60.0


class Pace:
    def __init__(self, study: Study, say: Say) -> None:
        self._study, self._say = study, say
        self._began = self._last_said = time.monotonic()
        # The seconds of recent rounds, without validation and with it.
        self._recent: tuple[deque[float], deque[float]] = deque(maxlen=101), deque(maxlen=5)
        self._validated: dict[str, Any] | None = None
        self._is_first = True

    def add(self, record: dict[str, Any]) -> None:
        """`record` is the round's line in rounds.jsonl."""
        validates, now = "validation" in record, time.monotonic()
        if validates:
            self._validated = record
        # The first round's time includes the sites' start.
        if not self._is_first:
            self._recent[validates].append(record["seconds"])
        pause = min(max(SHORTEST_PAUSE, (now - self._began) / 20), LONGEST_PAUSE)
        if validates or self._is_first or now - self._last_said > pause:
            self._say(round_line(record, self._study, self._validated, self.seconds_left(record["round"])))
            self._last_said = now
        self._is_first = False

    def seconds_left(self, done: int) -> float | None:
        """From medians, which a round that sat out an outage does not move."""
        if not any(self._recent):
            return None
        rounds, every = self._study.rounds, self._study.evaluation.every
        validations = -(-rounds // every) - done // every if every and done < rounds else 0
        plain, validated = self._recent
        return (rounds - done - validations) * statistics.median(
            plain or validated
        ) + validations * statistics.median(validated or plain)
