"""The `silonorm` command."""

import argparse
import gc
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence

from silonorm.core.errors import SilonormError
from silonorm.core.files import DISK_FULL
from silonorm.core.process import keep_freed_memory
from silonorm.version import VERSION

# Each is a module of this package, with `add_arguments(parser)` and `run(arguments)`.
COMMANDS = {
    "run": "train a study",
    "compare": "run several methods and seeds, and compare them",
    "job": "write a study as a FLARE job folder",
    "methods": "list the methods",
    "check": "check a hospital's images and label sheet",
    "preview": "show images as the model will see them",
    "cohort": "describe the sites' patients, as a paper's first table",
    "rehearse": "ask the sites whether they can run a study, and how long it will take",
    "evaluate": "score a trained model on a hospital's labelled data",
    "predict": "score new images, breasts or exams with a trained model",
    "export": "write a trained model as ONNX or as a MONAI bundle",
    "report": "write report.html for a run, a comparison or a cohort",
    "audit": "try to rebuild a site's images from what it would send",
    "key": "print the fingerprint of a site's key for secure aggregation",
    "poc": "try a study on FLARE's POC mode, with real processes on this machine",
}
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # An ASCII terminal must not turn a finished run into an error.
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = _parser(words).parse_args(words)
    try:
        status = int(arguments.run_command(arguments))
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        # The reader, `head` say, has had enough.
        return 1
    except Exception as error:
        if getattr(arguments, "verbose", False):
            traceback.print_exc()
        print(f"silonorm: {_in_words(error)}", file=sys.stderr)
        return error.exit_status if isinstance(error, SilonormError) else 1


def _in_words(error: Exception) -> str:
    if isinstance(error, SilonormError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        where = f"{error.filename}: " if error.filename else ""
        remedy = " Free space, then resume or repeat the command." if error.errno in DISK_FULL else ""
        return f"{where}{error.strerror}.{remedy}"
    return f"unexpected {type(error).__name__}: {error} (--verbose shows where)"


def console() -> int:
    keep_freed_memory()
    status = main()
    try:
        sys.stdout.flush()
    except OSError:
        # `main` has dealt with it; keep Python from complaining again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    # Python's last search for garbage among torch's objects would take a second.
    gc.freeze()
    return status


def _parser(words: list[str]) -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--verbose", action="store_true", default=argparse.SUPPRESS, help="show tracebacks")
    parser = argparse.ArgumentParser(
        prog="silonorm",
        description="Train BatchNorm networks across hospitals whose data differ.",
        parents=[common],
    )
    parser.add_argument("--version", action="version", version=f"silonorm {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    chosen = next((word for word in words if not word.startswith("-")), None)
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", parents=[common]
        )
        if name == chosen:
            module = importlib.import_module(f"silonorm.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    return parser
