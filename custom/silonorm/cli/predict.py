"""Score new images, as CSV on standard output."""

import csv
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from silonorm.core.errors import ConfigError
from silonorm.core.files import StorageError
from silonorm.core.text import as_cell
from silonorm.data.spelling import printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL_DIR", help="a run's or a site's output folder")
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGE", help="an image, a folder or a zip")
    parser.add_argument(
        "--adapt",
        type=Path,
        metavar="IMAGES",
        help="first re-estimate the BN statistics on this folder or zip",
    )
    parser.add_argument("--save", type=Path, metavar="DIR", help="with --adapt: keep the adapted model here")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")


def run(arguments: Namespace) -> int:
    if arguments.save and not arguments.adapt:
        raise ConfigError("--save keeps an adapted model, so it needs --adapt.")
    from silonorm.workflows.predict import keep_model, load_for_prediction, predict

    model = load_for_prediction(arguments.model, adapt=arguments.adapt, device=arguments.device, say=_say)
    if arguments.save:
        keep_model(model, arguments.save)
    predictions = predict(model, arguments.images)
    _write_row(["image", "prediction", *(f"p_{name}" for name in model.description.classes)])
    failed = False
    for prediction in predictions:
        scores = prediction.probabilities
        if scores:
            best = max(scores, key=scores.__getitem__)
            _write_row([prediction.image, best, *(f"{p:.6f}" for p in scores.values())])
        if prediction.remark:
            _say(f"{prediction.image}{'' if scores else ' was not scored'}: {prediction.remark}.")
        failed |= not scores
    return int(failed)


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)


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
        raise StorageError(
            f"Could not write the scores: {error.strerror}. The table is incomplete, so free some space "
            "or send it elsewhere, and run the command again."
        ) from error
