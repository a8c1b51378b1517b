"""The process in which `silonorm run` starts FLARE's simulator.

It is started before the study is read, so that it imports torch while the command does. It then takes its
orders from standard input, one line of JSON each, and ends if that closes first.
"""

import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

_POLL_SECONDS = 0.05


class Launcher:
    def __init__(self) -> None:
        # In a session of its own, so that Ctrl-C reaches only the command, which stops the server in order.
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )

    def preload(self, module: str) -> None:
        self._order({"import": module})

    def simulate(self, options: dict[str, str], scratch: Path, is_finished: Callable[[], bool]) -> None:
        """Run a `SimulatorRunner` until the study is finished. `close` cuts short its slow shutting down."""
        self._order({"options": options, "scratch": str(scratch)})
        while self._process.poll() is None and not is_finished():
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_POLL_SECONDS)

    def close(self) -> None:
        if self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                # Parents come first, so none is left to report the end of its children.
                root = psutil.Process(self._process.pid)
                for process in (root, *root.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        self._process.communicate()

    def _order(self, order: dict[str, object]) -> None:
        assert self._process.stdin
        # A process that has died is reported by the lack of an outcome.
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{json.dumps(order)}\n".encode())


def _serve() -> int:
    # Searching torch's many new objects for garbage would only slow the import.
    gc.disable()
    from nvflare import SimulatorRunner

    importlib.import_module("silonorm.flare.controller")
    for line in sys.stdin:
        order = json.loads(line)
        if "import" in order:
            importlib.import_module(order["import"])
            continue
        gc.freeze()
        gc.enable()
        # The command removes this folder, and with it what FLARE has no time to.
        os.environ["TMPDIR"] = order["scratch"]
        tempfile.tempdir = None
        return int(SimulatorRunner(**order["options"]).run() or 0)
    return 0


if __name__ == "__main__":
    sys.exit(_serve())
