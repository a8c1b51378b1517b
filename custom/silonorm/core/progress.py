"""Progress lines for people who wait."""

import sys
import time
from collections.abc import Callable

Say = Callable[[str], None]


def print_progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def throttled(say: Say = print_progress, seconds: float = 5) -> Say:
    """`say`, without the lines that come within `seconds` of the start or of the last one shown."""
    last_shown = time.monotonic()

    def sometimes(line: str) -> None:
        nonlocal last_shown
        if time.monotonic() - last_shown > seconds:
            last_shown = time.monotonic()
            say(line)

    return sometimes
