"""scores.csv: each of a site's images with its split and score. It names patients, and never leaves."""

import csv
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from silonorm.core.files import write_csv
from silonorm.core.text import as_cell
from silonorm.data.dataset import SiteData, Split
from silonorm.data.spelling import printable
from silonorm.data.splits import SPLITS
from silonorm.tasks.task import Task

FILE_NAME = "scores.csv"
FORMAT = 1


def write_own_scores(
    folder: Path,
    task: Task,
    data: SiteData,
    predictions: Mapping[str, np.ndarray],
    subgroups: Mapping[str, np.ndarray],
) -> None:
    """`predictions` are by split, and `subgroups` holds each characteristic's value by row."""
    names = task.prediction_names(data.classes)
    cells = {name: task.scores(each).tolist() for name, each in predictions.items()}
    if not task.is_dense:
        names.append("prediction")
        for name, each in predictions.items():
            for row, verdict in zip(cells[name], task.verdicts(task.scores(each), data.classes), strict=True):
                row.append(verdict)
    header = ["image", "patient", "exam", "side", "split", "label", *names]
    lines: list[list[object]] = [[*header, *(f"subgroup_{name}" for name in subgroups), "format"]]
    for name in SPLITS:
        split = getattr(data, name)
        found = cells.get(name, [[""] * len(names)] * len(split))
        for row, who, label, score in zip(
            split.rows, _identities(split), task.label_texts(split, data.classes), found, strict=True
        ):
            groups = (printable(values[row]) for values in subgroups.values())
            lines.append([*who, name, label, *score, *groups, FORMAT])
    write_csv(folder / FILE_NAME, lines, mode=0o600)


def trained_on(path: Path) -> set[tuple[str, str]]:
    """The name and patient of each image that trained the model or chose its round."""
    with path.open(encoding="utf-8", newline="") as file:
        return {(row["image"], row["patient"]) for row in csv.DictReader(file) if row["split"] != "test"}


def seen_images(split: Split, seen: set[tuple[str, str]]) -> int:
    return sum((as_cell(name), as_cell(patient)) in seen for name, patient, *_ in _identities(split))


def _identities(split: Split) -> Iterator[list[str]]:
    """A data set from another package has only positions."""
    for row, patient in zip(split.rows.tolist(), split.patients.tolist(), strict=True):
        if known := split.catalogue:
            yield [
                printable(column[row]) for column in (known.names, known.patients, known.exams, known.sides)
            ]
        else:
            yield [str(row), str(patient), "", ""]
