"""From the scores of single files to those of breasts and exams, grouped by their DICOM headers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from silonorm.artifacts.model import ModelDescription
from silonorm.data.cases import Level
from silonorm.data.checks.exams import lacking_views
from silonorm.data.checks.joining import standard_images
from silonorm.data.checks.problems import Findings
from silonorm.data.images.picture import Header
from silonorm.tasks.levels import case_scores


@dataclass(frozen=True)
class Prediction:
    # Of a breast or an exam, the first of its images.
    image: str
    # By class. Empty if the image could not be used.
    probabilities: dict[str, float]
    # Why it could not be used, or why its score deserves less trust.
    remark: str | None = None
    # The accession number, or else the Study Instance UID.
    exam: str | None = None
    side: str | None = None
    images: int = 1
    # None unless the model has a threshold.
    above_threshold: bool | None = None
    # Of a segmentation, in place of the probabilities: the mask's file, and its pixels or voxels by class.
    mask: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    # The class that the model's threshold decides on, or else the likeliest. Labels are joined by "; ".
    prediction: str | None = None


class ScoredFile(NamedTuple):
    prediction: Prediction
    header: Header | None


def by_case(files: Sequence[ScoredFile], description: ModelDescription, level: Level) -> Iterator[Prediction]:
    """First the files that belong to no case, and then the cases."""
    headers, scores = {}, {}
    for prediction, header in files:
        if not (header and prediction.probabilities):
            yield prediction
        elif not header.exam or (level == "breast" and not header.side):
            yield Prediction(prediction.image, {}, f"its header names no {'side' if header.exam else 'exam'}")
        else:
            headers[prediction.image], scores[prediction.image] = header, prediction
    usable = standard_images(headers, headers, Findings(skip_unusable=False))
    cases = defaultdict(list)
    for name, header in headers.items():
        cases[header.patient, header.exam, header.side if level == "breast" else None].append(name)
    for (*_, side), members in cases.items():
        remarks = [
            f"{name} is left out, being raw or of another modality" for name in members if name not in usable
        ]
        if not (names := [name for name in members if name in usable]):
            yield Prediction(members[0], {}, "its modality is not MG")
            continue
        remarks += [f"{name}: {scores[name].remark}" for name in names if scores[name].remark]
        if level == "exam" and description.images.kind == "mammogram":
            lacking = lacking_views([(headers[name].side or "", headers[name].view) for name in names])
            remarks += [f"it lacks {', '.join(lacking)}"] * bool(lacking)
        probabilities = np.array([[*scores[name].probabilities.values()] for name in names])
        breasts = np.array([headers[name].side or name for name in names])
        [found] = case_scores(
            probabilities, breasts, np.zeros(len(names)), description.positive_index() or 0
        ).tolist()
        by_class = dict(zip(description.classes, found, strict=True))
        yield Prediction(
            names[0], by_class, "; ".join(remarks) or None, scores[names[0]].exam, side, len(names)
        )
