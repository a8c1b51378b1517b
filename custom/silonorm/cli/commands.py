"""What each command prints. A docstring here is the command's help, and a result its exit status.

Each imports what it needs when it runs, so that the help loads neither torch nor nvflare.
"""

import csv
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import silonorm
from silonorm import api
from silonorm.core.errors import ConfigError
from silonorm.core.files import StorageError, as_cell
from silonorm.core.process import print_progress, throttled
from silonorm.core.wording import counted
from silonorm.data.spelling import printable
from silonorm.flare.layout import JOB_STUDY

if TYPE_CHECKING:
    from silonorm.data.case import Level
    from silonorm.data.check.inspection import Inspection
    from silonorm.data.images.settings import ImageSettings

# The columns of `predict` that say what a row is about, at each level.
NAMING = {"image": ["image"], "breast": ["exam", "side", "images"], "exam": ["exam", "images"]}


def run(**flags: Any) -> None:
    """Train a study."""
    _print_closing_table(api.run(**flags, progress=print_progress))


def evaluate(**flags: Any) -> None:
    """Score a trained model on a hospital's labelled data."""
    _print_closing_table(api.evaluate(**flags, progress=print_progress))


def poc(**flags: Any) -> None:
    """Try a study on FLARE's POC mode, with real processes on this machine."""
    if summary := api.poc(**flags, say=print_progress):
        _print_closing_table(summary)


def _print_closing_table(summary: dict[str, Any]) -> None:
    from silonorm.reports.console import closing_table

    print(closing_table(summary, Path(summary["folder"])))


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


def job(out: Path, **flags: Any) -> None:
    """Write a study as a FLARE job folder."""
    from silonorm.study import load_study, preflight

    api.job(out=out, **flags)
    for line in preflight.opening_remarks(load_study(out / JOB_STUDY)):
        print_progress(line)
    print(out)


def methods() -> None:
    """List the methods."""
    from silonorm.methods import METHODS

    width = max(map(len, METHODS))
    for name, method in METHODS.items():
        sends = "; ".join(sent.what for sent in method().plan().leaving) or "no part of the model"
        print(f"{name:<{width}}  Sends {sends}. Choose it {method.choose_when}.")


def cohort(**flags: Any) -> None:
    """Describe the sites' patients, as a paper's first table."""
    from silonorm.reports.console import cohort_text

    print(cohort_text(api.cohort(**flags, progress=print_progress)))


def rehearse(**flags: Any) -> int:
    """Ask the sites whether they can run a study, and how long it will take."""
    from silonorm.reports.console import rehearsal_text

    found = api.rehearse(**flags, progress=print_progress)
    print(rehearsal_text(found))
    if not flags["kit"]:
        print("The sites ran on this machine, so the links and the advice say nothing of a real network.")
    print(f"Results: {found['folder']}")
    return 0 if found["ok"] else 1


def export(**flags: Any) -> None:
    """Write a trained model as ONNX or as a MONAI bundle."""
    print(silonorm.export(**flags))


def report(folder: Path) -> None:
    """Write report.html for a run, a comparison or a cohort."""
    print(api.report(folder))


def audit(compare: list[str], **flags: Any) -> None:
    """Try to rebuild a site's images from what it would send."""
    from silonorm.auditing.report import audit_text

    if compare:
        flags["compare"] = [text.split() for text in compare if text.strip() not in ("none", "")]
    print(audit_text(silonorm.audit(**flags, progress=print_progress)))


def key(site_file: Path) -> None:
    """Print the fingerprint of a site's key for secure aggregation."""
    from silonorm.data.site_file import key_path, read_site_file
    from silonorm.privacy.masks import SiteKey, fingerprint

    path = key_path(site_file, read_site_file(site_file))
    print(f"sha256:{fingerprint(SiteKey(path).public)}")
    print(f"The key is {path}. Back it up, and keep it secret.")
    print("Give the first line to the other sites yourself, and not by way of the coordinator.")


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


def predict(
    model: Path, images: list[Path], adapt: Path | None, save: Path | None, level: "Level", **flags: Any
) -> int:
    """Score new images, breasts or exams with a trained model."""
    if save and not adapt:
        raise ConfigError("--save keeps an adapted model, so it needs --adapt.")
    from silonorm.inference import predict as inference

    loaded = inference.load_for_prediction(model, adapt=adapt, device=flags["device"], say=_remark)
    if save:
        inference.keep_model(loaded, save)
    predictions = inference.predict(loaded, images, level, flags["explain"], flags["out"])
    naming, classes, has_verdict = NAMING[level], loaded.description.classes, loaded.description.threshold
    if flags["out"]:
        _write_row([*naming, "mask", *(f"size_{name}" for name in classes)])
    else:
        verdict = ["above_threshold"] if has_verdict else []
        _write_row([*naming, "prediction", *(f"p_{name}" for name in classes), *verdict])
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
