"""The `silonorm` command: its flags, which are named as the Python API's keywords, and its exit status."""

import argparse
import gc
import io
import os
import sys
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from silonorm.cli import commands
from silonorm.core.errors import SilonormError
from silonorm.core.files import DISK_FULL
from silonorm.core.process import keep_freed_memory
from silonorm.flare.layout import MAX_RESUMES
from silonorm.version import VERSION

INTERRUPTED = 130
ENGINES, FORMATS = ("flare", "local"), ("onnx", "bundle")
POC_STEPS = ("prepare", "start", "submit", "follow", "fetch", "stop")

Flag = tuple[str, dict[str, Any]]


def _flag(usage: str, purpose: str, **options: Any) -> Flag:
    """`usage` is the flag or argument, and after a space what the help calls its value."""
    name, _, value = usage.partition(" ")
    if default := options.get("default"):
        purpose += f" (default: {default})"
    return name, options | {"help": purpose} | ({"metavar": value} if value else {})


def _names(text: str) -> list[str]:
    if not (names := [name.strip() for name in text.split(",") if name.strip()]):
        raise argparse.ArgumentTypeError("give at least one name")
    return names


_path = partial(_flag, type=Path)
_number = partial(_flag, type=int)
_switch = partial(_flag, action="store_true")
_repeated = partial(_flag, action="append", default=[])
_list = partial(_flag, type=_names, default=[])


def _set(example: str) -> Flag:
    return _repeated("--set KEY=VALUE", f"change a key of the study, as in {example}", dest="overrides")


def _out(default: str) -> Flag:
    return _path("--out DIR", f"the folder for the results (default: results/{default})")


_STUDY = _path("study", "a study file")
_STUDY_OR_DIGITS = _path("study", "a study file (default: the built-in digits)", nargs="?")
_STUDY_SETTINGS = _path("--study", "use this study's image settings, classes and subgroups")
_MODEL = _path("model MODEL_DIR", "a run's or a site's output folder")
_SITES = [
    _path("--site-configs DIR", "run the study's sites on this machine, from the <site>.yaml files in DIR"),
    _path("--kit DIR", "reach the real sites with this administrator's kit"),
]
_JOB = [
    _set("rounds=100"),
    _switch("--resume", "go on from the study's checkpoint"),
    _repeated("--readmit SITE", "with --resume: take back a site that lost its state"),
    _path("--evaluate MODEL_DIR", "train nothing: the study's sites score this finished model"),
]

# Each is a function of `commands`, whose docstring is its help.
COMMANDS: dict[str, list[Flag]] = {
    "run": [
        _STUDY_OR_DIGITS,
        _flag("--engine", "run in FLARE's simulator or in one process", choices=ENGINES, default="flare"),
        _out("<the study's name>"),
        *_JOB,
        *_SITES,
        _number("--max-resumes N", "with --kit: how often to resume after a fault", default=MAX_RESUMES),
    ],
    "compare": [
        _STUDY,
        _list(
            "--methods A,B,...",
            "the methods to run; NAME=METHOD names a variant, as in gn=fedavg "
            "(default: the study's own, and for real sites local_only too)",
        ),
        _number("--seeds N", "how many seeds to run, counting up from the study's", default=3),
        _repeated("--set [NAME:]KEY=VALUE", "change a key, for all methods or NAME alone", dest="overrides"),
        _repeated("--sweep [NAME:]KEY=A,B,...", "run each value, and give it a row", dest="sweeps"),
        _repeated("--tune [NAME:]KEY=A,B,...", "keep each method's best on validation data", dest="tunes"),
        _repeated("--tune-from [NAME:]KEY=VALUE", "start --tune here, and try only neighbours of the best"),
        _number("--tune-seeds N", "tune on the first N seeds only (default: on all)"),
        _flag(
            "--baseline NAME",
            "what differences are taken from (default: centralized, at real sites local_only, or the first)",
        ),
        _number("--workers N", "how many runs go at a time (default: one a core)"),
        _out("compare-<the study file's name>"),
        _switch("--resume", "keep the runs that the results' folder holds, and do the rest"),
        *_SITES,
    ],
    "job": [_STUDY, _path("--out DIR", "the job folder to write", required=True), *_JOB],
    "methods": [],
    "check": [
        _path("site_file SITE_CONFIG", "the hospital's site file"),
        _STUDY_SETTINGS,
        _switch("--json", "print the result as JSON", dest="as_json"),
        _switch("--all", "list every case of a problem, not the first five", dest="list_all"),
    ],
    "preview": [
        _path("source IMAGE|SITE_CONFIG", "an image or a site file (.yaml)"),
        _path("--out FILE.png", "where to write the picture", required=True),
        _STUDY_SETTINGS,
    ],
    "cohort": [_STUDY, *_SITES, _out("<the study's name>-cohort"), _set("evaluation.age_bands=[50,65]")],
    "rehearse": [_STUDY, *_SITES, _out("<the study's name>-rehearsal"), _set("method=lockstep")],
    "evaluate": [
        _MODEL,
        _path("site_file SITE_CONFIG", "the site file of the labelled data"),
        _out("<the site file's name>-evaluation"),
        _flag("--split", "whom to score (default: all; with --against, test)", choices=("all", "test")),
        _path("--against MODEL_DIR", "also score this model, and give the paired difference from it"),
        _set("evaluation.level=exam"),
    ],
    "predict": [
        _MODEL,
        _path("images IMAGE", "an image, a folder or a zip", nargs="+"),
        _path("--adapt IMAGES", "first re-estimate the BN statistics on this folder or zip"),
        _path("--save DIR", "with --adapt: keep the adapted model here"),
        _flag("--level", "print a row for each", type=str.lower, choices=commands.NAMING, default="image"),
        _path("--explain DIR", "draw a saliency map on each image, and write them here"),
        _path("--out DIR", "for a segmentation: write the masks here"),
        _flag("--device", "where to compute: auto, cpu, cuda, cuda:N or mps", default="auto"),
    ],
    "export": [
        _MODEL,
        _flag("--format", "ONNX, or a bundle for MONAI", type=str.lower, choices=FORMATS, required=True),
        _path("--out PATH", "the new ONNX file, or the bundle's folder", required=True),
    ],
    "report": [_path("folder DIR", "the folder of a run, a comparison or a cohort")],
    "audit": [
        _STUDY_OR_DIGITS,
        _out("<the study's name>-audit"),
        _set("local.batch_size=8"),
        _flag("--site NAME", "the site whose update is attacked (default: the study's first)"),
        _path("--site-file FILE", "your site file, for a study with `sites:`"),
        _path("--weights PATH", "a run's folder or a weights file to start from"),
        _repeated("--compare 'KEY=VALUE ...'", "try these settings in place of the usual others, or `none`"),
        _list("--classes A,B,...", "the classes of the round's first images"),
        _number("--iterations N", "the attack's steps from each start", default=1000),
        _number("--restarts N", "starts for each attack", default=2),
        _number("--trials N", "rounds attacked for each setting", default=1),
        _flag("--minutes M", "the time for all attacks", type=float, default=10),
        _switch("--grant-labels", "give the attack the true labels, which a server lacks"),
    ],
    "key": [_path("site_file SITE.yaml", "your site file")],
    "poc": [
        _flag("step", "one step alone (default: all, in this order)", nargs="?", choices=POC_STEPS),
        _path("--study", "a study file (default: three sites of digits)"),
        _path("--site-configs DIR", "the folder of <site>.yaml files (default: digits)"),
        _path("--workspace DIR", "the folder for the kits and their logs", default=Path("poc/workspace")),
        _number("--port", "the server's port on loopback", default=8002),
        _out("<the study's name>"),
        *_JOB,
    ],
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # An ASCII terminal must not turn a finished run into an error.
        sys.stdout.reconfigure(errors="backslashreplace")
    flags = vars(_parser().parse_args(argv))
    command, verbose = getattr(commands, flags.pop("command")), flags.pop("verbose", False)
    try:
        status = command(**flags) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        # The reader, `head` say, has had enough.
        return 1
    except Exception as error:
        if verbose:
            traceback.print_exc()
        print(f"silonorm: {_in_words(error)}", file=sys.stderr)
        return error.exit_status if isinstance(error, SilonormError) else 1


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


def _in_words(error: Exception) -> str:
    if isinstance(error, SilonormError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        where = f"{error.filename}: " if error.filename else ""
        remedy = " Free space, then resume or repeat the command." if error.errno in DISK_FULL else ""
        return f"{where}{error.strerror}.{remedy}"
    return f"unexpected {type(error).__name__}: {error} (--verbose shows where)"


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--verbose", action="store_true", default=argparse.SUPPRESS, help="show tracebacks")
    purpose = "Train BatchNorm networks across hospitals whose data differ."
    parser = argparse.ArgumentParser(prog="silonorm", description=purpose, parents=[common])
    parser.add_argument("--version", action="version", version=f"silonorm {VERSION}")
    parsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, flags in COMMANDS.items():
        purpose = getattr(commands, name).__doc__
        command = parsers.add_parser(name, help=purpose, description=purpose, parents=[common])
        for flag, options in flags:
            command.add_argument(flag, **options)
    return parser
