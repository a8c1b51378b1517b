"""Score new images, as CSV on standard output."""

import csv
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from silonorm.core.errors import ConfigError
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
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["image", "prediction", *(_text(f"p_{name}") for name in model.description.classes)])
    failed = False
    for prediction in predictions:
        scores = prediction.probabilities
        if scores:
            best = max(scores, key=scores.__getitem__)
            table.writerow([_text(prediction.image), _text(best), *(f"{p:.6f}" for p in scores.values())])
        if prediction.remark:
            _say(f"{prediction.image}{'' if scores else ' was not scored'}: {prediction.remark}.")
        failed |= not scores
    return int(failed)


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr)


def _text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return ("'" if name.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(name)
