"""The targets of `task: multilabel`: a column for each label, in which a blank is unknown."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from silonorm.data.checks import problems
from silonorm.data.checks.joining import Located
from silonorm.data.checks.problems import Kind
from silonorm.data.checks.reading import ExportReader
from silonorm.data.checks.samples import Sample, samples_of
from silonorm.data.checks.targets import TargetReader
from silonorm.data.images.settings import ImageSettings
from silonorm.data.sheets.label_sheet import Row, Sheet
from silonorm.data.spelling import heading_key, is_blank, label_key

_ANSWERS = dict.fromkeys(["1", "yes", "y", "true", "present", "positive", "pos", "ja", "oui", "wahr"], 1.0)
_ANSWERS |= dict.fromkeys(
    ["0", "no", "n", "false", "absent", "negative", "neg", "nein", "non", "falsch"], 0.0
)

NO_LABELS = Kind(
    "error", "labels at all", "Name their columns under `columns.labels`, or list them as the study's classes"
)
UNREADABLE_ANSWER = Kind(
    "error",
    "value{s} that is neither yes nor no",
    "Write 1, 0 or a blank, or list it under `ignore` to take it as unknown",
)
LACKING_LABEL = Kind(
    "warning",
    "label{s} that no row gives",
    "This site takes part without it. If the sheet has it, name it under `columns.labels`",
)
ONE_ANSWER = Kind("warning", "label{s} that is never 0", "A blank is unknown. If it means no, write 0")


class LabelColumns(TargetReader):
    def columns(self) -> tuple[list[str], list[str]]:
        return [*self.site_file.columns.labels.values()], [*self._headings.values()]

    @property
    def _headings(self) -> dict[str, str]:
        """By class. Unless the site file says otherwise, a class's column has its name."""
        own = self.site_file.columns.labels
        by_key = {heading_key(name): heading for name, heading in own.items()}
        return {name: by_key.get(heading_key(name), name) for name in self.classes or own}

    def samples(self, sheet: Sheet, located: list[Located]) -> list[Sample]:
        headings, ignored = self._headings, set(map(label_key, self.site_file.ignore))
        self.classes = tuple(headings)
        for name in self.site_file.columns.labels:
            if heading_key(name) not in map(heading_key, headings):
                self.findings.add(problems.FOREIGN_CLASS, f"{name!r} is not one of {', '.join(headings)}")
        numbers: dict[tuple[float | None, ...], int] = {}

        def answer(row: Row, heading: str) -> float | None:
            text = row.cells.get(heading, "")
            if label_key(text) in ignored or is_blank(text) or label_key(text) == "unknown":
                return None
            if label_key(text) not in _ANSWERS:
                self.findings.add_once(
                    UNREADABLE_ANSWER, f"{text!r} under {heading} ({row.place})", label_key(text)
                )
            return _ANSWERS.get(label_key(text))

        def number_of(row: Row) -> int | None:
            """Rows with the same answers get the same number."""
            answers = tuple(answer(row, heading) for heading in headings.values())
            if all(each is None for each in answers):
                self.findings.add_once(problems.NO_LABEL, row.place)
                return None
            return numbers.setdefault(answers, len(numbers))

        samples = samples_of(self.site_file, sheet, located, number_of, self.findings)
        distinct = [[math.nan if each is None else each for each in answers] for answers in numbers]
        self._answers = {sample.name: distinct[sample.label] for sample in samples}
        if not distinct:
            self.findings.add(NO_LABELS, None, 0)
        for name, column in zip(headings, zip(*numbers, strict=True), strict=False):
            if 0 not in column:
                self.findings.add(ONE_ANSWER if 1 in column else LACKING_LABEL, repr(name))
        return samples

    def completed(
        self, samples: list[Sample], entries: Mapping[str, Any], settled: ImageSettings, reader: ExportReader
    ) -> list[Sample]:
        return [replace(sample, label=int(1 in self._answers[sample.name])) for sample in samples]

    def shown(self, sample: Sample) -> Collection[int]:
        return [place for place, answer in enumerate(self._answers[sample.name]) if answer == 1]

    @property
    def label_names(self) -> tuple[str, ...]:
        return "no finding", "any finding"

    def targets(self, samples: Sequence[Sample]) -> Any:
        from silonorm.data.dataset import ArrayImages

        return ArrayImages(np.array([self._answers[sample.name] for sample in samples], np.float32), 1)
