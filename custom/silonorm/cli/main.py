"""The `silonorm` command: each subcommand's flags, named as the Python API's keywords, and what it prints.

Each imports what it needs when it runs, so that the help loads neither torch nor nvflare.
"""

import argparse
import csv
import gc
import io
import json
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import silonorm
from silonorm import api
from silonorm.core.errors import ConfigError, SilonormError
from silonorm.core.files import DISK_FULL, StorageError, as_cell
from silonorm.core.process import keep_freed_memory, print_progress, throttled
from silonorm.core.wording import counted
from silonorm.data.spelling import printable
from silonorm.flare.layout import JOB_STUDY, MAX_RESUMES

if TYPE_CHECKING:
    from silonorm.data.case import Level
    from silonorm.data.check.inspection import Inspection
    from silonorm.data.images.settings import ImageSettings

INTERRUPTED = 130
ENGINES, FORMATS = ("flare", "local"), ("onnx", "bundle")
POC_STEPS = ("prepare", "start", "submit", "follow", "fetch", "stop")
# The columns of `predict` that say what a row is about, at each level.
NAMING = {"image": ["image"], "breast": ["exam", "side", "images"], "exam": ["exam", "images"]}

Flag = tuple[str, dict[str, Any]]
# A command's function has its name. The docstring is its help, and a result its exit status.
COMMANDS: dict[str, tuple[Callable[..., int | None], Sequence[Flag]]] = {}


def _command(*flags: Flag) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        COMMANDS[function.__name__] = function, flags
        return function

    return register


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


@_command(
    _STUDY_OR_DIGITS,
    _flag("--engine", "run in FLARE's simulator or in one process", choices=ENGINES, default="flare"),
    _out("<the study's name>"),
    *_JOB,
    *_SITES,
    _number("--max-resumes N", "with --kit: how often to resume after a fault", default=MAX_RESUMES),
)
def run(**flags: Any) -> None:
    """Train a study."""
    _print_closing_table(api.run(**flags, progress=print_progress))


def _print_closing_table(summary: dict[str, Any]) -> None:
    from silonorm.reports.console import closing_table

    print(closing_table(summary, Path(summary["folder"])))


@_command(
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
)
def compare(**flags: Any) -> int:
    """Run several methods and seeds, and compare them."""
    from rich.console import Console
    from rich.progress import Progress

    from silonorm.reports.console import comparison_text

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Training", total=1)
        flags["advanced"] = lambda share: bar.update(task, completed=share)
        found = silonorm.compare(**flags, progress=print_progress)
    print(comparison_text(found))
    return 0 if found["status"] == "finished" else 1


@_command(_STUDY, _path("--out DIR", "the job folder to write", required=True), *_JOB)
def job(out: Path, **flags: Any) -> None:
    """Write a study as a FLARE job folder."""
    from silonorm.study import load_study, preflight

    silonorm.job(out=out, **flags)
    for line in preflight.opening_remarks(load_study(out / JOB_STUDY)):
        print_progress(line)
    print(out)


@_command()
def methods() -> None:
    """List the methods."""
    from silonorm.methods import METHODS

    width = max(map(len, METHODS))
    for name, method in METHODS.items():
        sends = "; ".join(sent.what for sent in method().plan().leaving) or "no part of the model"
        print(f"{name:<{width}}  Sends {sends}. Choose it {method.choose_when}.")


@_command(
    _path("site_file SITE_CONFIG", "the hospital's site file"),
    _STUDY_SETTINGS,
    _switch("--json", "print the result as JSON", dest="as_json"),
    _switch("--all", "list every case of a problem, not the first five", dest="list_all"),
)
def check(site_file: Path, study: Path | None, as_json: bool, list_all: bool) -> int:
    """Check a hospital's images and label sheet."""
    from silonorm.data.check.problems import EXAMPLES

    inspection = api.inspect(site_file, study, throttled())
    found, status = inspection.as_json(None if list_all else EXAMPLES), 1 if inspection.errors else 0
    if as_json:
        print(json.dumps(found))
        return status
    _print_counts(inspection)
    for problem in found["problems"]:
        print(f"{problem['severity']}: {problem['message']}")
    if inspection.errors:
        print("Not ready: correct the errors.")
    elif inspection.problems:
        warnings = counted(len(inspection.problems), "warning")
        print(f"No errors, but read the {warnings} above before you train.")
    else:
        print("Ready to train." if inspection.patients("train") else "Ready to test a model.")
    return status


def _print_counts(inspection: "Inspection") -> None:
    from silonorm.data.splits import SPLITS
    from silonorm.reports.figures import Table

    if not inspection.cases or (images := inspection.images) is None:
        return
    units = {"patients": inspection.patients} | ({"exams": inspection.exams} if inspection.exams() else {})
    table = Table("", ["", *units, *inspection.classes], [])
    for split in (*SPLITS, None):
        counts = [*(count(split) for count in units.values()), *inspection.counts(split).values()]
        table.rows.append([split or "all", *(f"{count:,}" for count in counts)])
    usable = f"{len(inspection.cases):,} usable images ({_describe(images.settled)})"
    print(f"{usable}, cached in {images.cache.folder}\n{table.text()}")


def _describe(settled: "ImageSettings") -> str:
    if settled.kind == "volume":
        spacing = " × ".join(f"{side:g}" for side in settled.spacing or ())
        return f"volumes at {spacing} mm, in patches of {' × '.join(map(str, settled.shape or ()))}"
    height, width = settled.shape or ("?", "?")
    return f"{settled.kind}, {height} × {width}, {'colour' if settled.channels == 3 else 'grey'}"


@_command(
    _path("source IMAGE|SITE_CONFIG", "an image or a site file (.yaml)"),
    _path("--out FILE.png", "where to write the picture", required=True),
    _STUDY_SETTINGS,
)
def preview(source: Path, out: Path, study: Path | None) -> None:
    """Show images as the model will see them."""
    from silonorm.data.check.inspection import passed
    from silonorm.data.check.preview import as_image, contact_sheet, save_png
    from silonorm.data.check.reading import remarks
    from silonorm.data.images import reader, store

    if not source.is_file():
        raise ConfigError(f"{source} is not a file. Name one image or a site file.")
    if out.suffix.lower() != ".png":
        raise ConfigError(f"--out {out} must end in .png.")
    if out.exists() and out.samefile(source):
        raise ConfigError(f"--out {out} would overwrite the image itself. Choose another name.")
    if store.is_nifti(source.name):
        raise ConfigError("To see volumes, give the site file that names them.")
    if source.suffix.lower() in (".yaml", ".yml"):
        inspection = api.inspect(source, study, throttled())
        if not inspection.cases:
            passed(inspection)
        if inspection.errors:
            print_progress("Some images are left out, or unfit for training: see `silonorm check`.")
        assert inspection.images is not None
        picture, settled = contact_sheet(inspection), inspection.images.settled
    else:
        image = reader.load_image(source, api.data_spec(study).images)
        if remark := remarks(image):
            print_progress(f"{remark[0].upper()}{remark[1:]}.")
        picture, settled = as_image(image.pixels), image.settled
    save_png(picture, out)
    print_progress(f"Prepared as {_describe(settled)}.")
    print(out)


@_command(_STUDY, *_SITES, _out("<the study's name>-cohort"), _set("evaluation.age_bands=[50,65]"))
def cohort(**flags: Any) -> None:
    """Describe the sites' patients, as a paper's first table."""
    from silonorm.reports.console import cohort_text

    print(cohort_text(silonorm.cohort(**flags, progress=print_progress)))


@_command(_STUDY, *_SITES, _out("<the study's name>-rehearsal"), _set("budget.hours=8"))
def plan(**flags: Any) -> int:
    """Show each choice that a study will make and why, what it will cost, and what the server will see."""
    from silonorm.reports.console import plan_text

    found = silonorm.rehearse(**flags, progress=print_progress)
    print(plan_text(found))
    if not flags["kit"]:
        print("The sites ran on this machine. At real ones, other machines and links may change the choices.")
    return 0 if found["ok"] else 1


@_command(_STUDY, *_SITES, _out("<the study's name>-rehearsal"), _set("method=lockstep"))
def rehearse(**flags: Any) -> int:
    """Ask the sites whether they can run a study, and how long it will take."""
    from silonorm.reports.console import rehearsal_text

    found = silonorm.rehearse(**flags, progress=print_progress)
    print(rehearsal_text(found))
    if not flags["kit"]:
        print("The sites ran on this machine, so the links and the advice say nothing of a real network.")
    print(f"Results: {found['folder']}")
    return 0 if found["ok"] else 1


@_command(
    _MODEL,
    _path("site_file SITE_CONFIG", "the site file of the labelled data"),
    _out("<the site file's name>-evaluation"),
    _flag("--split", "whom to score (default: all; with --against, test)", choices=("all", "test")),
    _path("--against MODEL_DIR", "also score this model, and give the paired difference from it"),
    _set("evaluation.level=exam"),
)
def evaluate(**flags: Any) -> None:
    """Score a trained model on a hospital's labelled data."""
    _print_closing_table(silonorm.evaluate(**flags, progress=print_progress))


@_command(
    _MODEL,
    _path("images IMAGE", "an image, a folder or a zip", nargs="+"),
    _path("--adapt IMAGES", "first re-estimate the BN statistics on this folder or zip"),
    _path("--save DIR", "with --adapt: keep the adapted model here"),
    _flag("--level", "print a row for each", type=str.lower, choices=NAMING, default="image"),
    _path("--explain DIR", "draw a saliency map on each image, and write them here"),
    _path("--out DIR", "for a segmentation: write the masks here"),
    _flag("--device", "where to compute: auto, cpu, cuda, cuda:N or mps", default="auto"),
)
def predict(
    model: Path, images: list[Path], adapt: Path | None, save: Path | None, level: "Level", **flags: Any
) -> int:
    """Score new images, breasts or exams with a trained model."""
    if save and not adapt:
        raise ConfigError("--save keeps an adapted model, so it needs --adapt.")
    from silonorm.inference import predict as inference

    loaded = inference.load_for_prediction(model, adapt, flags["device"], _remark)
    if save:
        inference.keep_model(loaded, save)
    predictions = inference.predict(loaded, images, level=level, explain=flags["explain"], out=flags["out"])
    naming, classes, has_verdict = NAMING[level], loaded.description.classes, loaded.description.threshold
    result, prefix = ("mask", "size") if flags["out"] else ("prediction", "p")
    verdict = ["above_threshold"] if has_verdict and not flags["out"] else []
    _write_row([*naming, result, *(f"{prefix}_{name}" for name in classes), *verdict])
    status = 0
    for each in predictions:
        if each.probabilities:
            results = [each.prediction or "", *(f"{p:.6f}" for p in each.probabilities.values())]
        elif each.mask:
            results = [each.mask, *map(str, each.sizes.values())]
        else:
            _remark(f"{each.image} was not scored: {each.remark}.")
            status = 1
            continue
        if has_verdict:
            results.append("yes" if each.above_threshold else "no")
        names = {column: str(getattr(each, column)) for column in naming}
        _write_row([*names.values(), *results])
        if each.remark:
            _remark(f"{' '.join(names[column] for column in naming if column != 'images')}: {each.remark}.")
    return status


def _remark(line: str) -> None:
    print_progress(printable(line))


def _write_row(cells: list[str]) -> None:
    try:
        csv.writer(sys.stdout, lineterminator="\n").writerow(as_cell(printable(cell)) for cell in cells)
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        # Left open, it would fail once more when Python exits.
        with suppress(OSError):
            sys.stdout.close()
        remedy = "The table is incomplete, so free some space or send it elsewhere, and run the command again"
        raise StorageError(f"Could not write the scores: {error.strerror}. {remedy}.") from error


@_command(
    _MODEL,
    _flag("--format", "ONNX, or a bundle for MONAI", type=str.lower, choices=FORMATS, required=True),
    _path("--out PATH", "the new ONNX file, or the bundle's folder", required=True),
)
def export(**flags: Any) -> None:
    """Write a trained model as ONNX or as a MONAI bundle."""
    print(silonorm.export(**flags))


@_command(_path("folder DIR", "the folder of a run, a comparison or a cohort"))
def report(folder: Path) -> None:
    """Write report.html for a run, a comparison or a cohort."""
    print(api.report(folder))


@_command(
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
)
def audit(compare: list[str], **flags: Any) -> None:
    """Try to rebuild a site's images from what it would send."""
    from silonorm.auditing.run import audit_text

    if compare:
        flags["compare"] = [text.split() for text in compare if text.strip() not in ("none", "")]
    print(audit_text(silonorm.audit(**flags, progress=print_progress)))


@_command(_path("site_file SITE.yaml", "your site file"))
def key(site_file: Path) -> None:
    """Print the fingerprint of a site's key for secure aggregation."""
    from silonorm.data.site_file import key_path, read_site_file
    from silonorm.privacy.masks import SiteKey, fingerprint

    path = key_path(site_file, read_site_file(site_file))
    print(f"sha256:{fingerprint(SiteKey(path).public)}")
    print(f"The key is {path}. Back it up, and keep it secret.")
    print("Give the first line to the other sites yourself, and not by way of the coordinator.")


@_command(
    _flag("step", "one step alone (default: all, in this order)", nargs="?", choices=POC_STEPS),
    _path("--study", "a study file (default: three sites of digits)"),
    _path("--site-configs DIR", "the folder of <site>.yaml files (default: digits)"),
    _path("--workspace DIR", "the folder for the kits and their logs", default=Path("poc/workspace")),
    _number("--port", "the server's port on loopback", default=8002),
    _out("<the study's name>"),
    *_JOB,
)
def poc(**flags: Any) -> None:
    """Try a study on FLARE's POC mode, with real processes on this machine."""
    from silonorm.api import studies

    if summary := studies.poc(**flags, say=print_progress):
        _print_closing_table(summary)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # An ASCII terminal must not turn a finished run into an error.
        sys.stdout.reconfigure(errors="backslashreplace")
    flags = vars(_parser().parse_args(argv))
    command, verbose = COMMANDS[flags.pop("command")][0], flags.pop("verbose", False)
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
    parser.add_argument("--version", action="version", version=f"silonorm {silonorm.__version__}")
    parsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (function, flags) in COMMANDS.items():
        purpose = function.__doc__ or ""
        command = parsers.add_parser(name, help=purpose, description=purpose, parents=[common])
        for flag, options in flags:
            command.add_argument(flag, **options)
    return parser
