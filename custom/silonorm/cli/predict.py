"""Score new images, as CSV on standard output."""

import csv
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from silonorm.core.errors import ConfigError
from silonorm.core.files import StorageError, as_cell
from silonorm.data.spelling import printable

if TYPE_CHECKING:
    from silonorm.data.case import Level
    from silonorm.inference.predict import Prediction

_NAMING = {"image": ["image"], "breast": ["exam", "side", "images"], "exam": ["exam", "images"]}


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
    parser.add_argument(
        "--level",
        type=str.lower,
        choices=("image", "breast", "exam"),
        help="a row for each of these",
    )
    parser.add_argument("--explain", type=Path, metavar="DIR", help="draw a saliency map on each image, here")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for a segmentation: write the masks here")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")


def run(arguments: Namespace) -> int:
    if arguments.save and not arguments.adapt:
        raise ConfigError("--save keeps an adapted model, so it needs --adapt.")
    from silonorm.inference.predict import keep_model, load_for_prediction, predict

    model = load_for_prediction(arguments.model, adapt=arguments.adapt, device=arguments.device, say=_say)
    if arguments.save:
        keep_model(model, arguments.save)
    level: Level = arguments.level or "image"
    threshold = model.description.threshold
    predictions = predict(model, arguments.images, level, arguments.explain, arguments.out)
    # Without --level the columns are those of every release.
    has_verdict = bool(arguments.level and threshold)
    names, classes = _NAMING[level], model.description.classes
    if arguments.out:
        _write_row([*names, "mask", *(f"size_{name}" for name in classes)])
    else:
        _write_row(
            [*names, "prediction", *(f"p_{name}" for name in classes), *["above_threshold"] * has_verdict]
        )
    failed = False
    for prediction in predictions:
        subject, results = prediction.image, _results(prediction)
        if results:
            cells = [str(getattr(prediction, name)) for name in names]
            _write_row(cells + results + ["yes" if prediction.above_threshold else "no"] * has_verdict)
            subject = " ".join(cells[: max(len(names) - 1, 1)])
        if prediction.remark:
            _say(f"{subject}{'' if results else ' was not scored'}: {prediction.remark}.")
        failed |= not results
    return int(failed)


def _results(prediction: "Prediction") -> list[str]:
    if not (scores := prediction.probabilities):
        return [prediction.mask, *map(str, prediction.sizes.values())] if prediction.mask else []
    return [prediction.prediction or "", *(f"{p:.6f}" for p in scores.values())]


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
