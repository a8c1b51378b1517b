"""The line that tells how far a study is, and how long the rest will take."""

import statistics
import time
from collections import deque
from typing import Any

from silonorm.core.progress import Say
from silonorm.reports.console import round_line
from silonorm.study import Study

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
