"""The targets of `task: multilabel`: a column for each label, or one that lists each image's findings."""

import difflib
import re
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from silonorm.data import spelling
from silonorm.data.case import Case
from silonorm.data.check import problems
from silonorm.data.check.labels import TargetReader, listed_keys
from silonorm.data.check.rows import LabelSheet
from silonorm.data.dataset import ArrayImages
from silonorm.data.sheets import Row
from silonorm.data.spelling import Key, closest, is_blank, is_empty, listed_label_key

# For each label 1, 0, or None where it is unknown.
Answers = tuple[float | None, ...]

_YES = ("1", "+", "yes", "y", "true", "present", "positive", "pos", "ja", "oui", "wahr")
_NO = ("0", "no", "n", "false", "absent", "negative", "neg", "nein", "non", "falsch")
_NO_FINDING = {*_NO, "nofinding", "nofindings", "none", "normal"}
_UNREAD = {"unknown", "uncertain", "pending", "notread"}
# The surest first, since a finding's own name may hold the later ones.
_SEPARATORS = (r"[|\n]", ";", ",", r"(?i)&| and | \+ |(?<=\w)\+(?=\w)", "/")


class LabelColumns(TargetReader):
    label_names = ("no finding", "any finding")

    def columns(self) -> tuple[list[str], list[str]]:
        own, listed = self.site_file.columns.labels, tuple(self.site_file.classes)
        self.classes = self.classes or (listed if listed and len(own) < 2 else tuple(own))
        self._paired = _paired([*own], self.classes)
        # By class. Unless the site file says otherwise, a class's column has its name.
        self._headings = {name: name for name in self.classes}
        self._headings |= {name: own[key] for key, name in self._paired.items()}
        return [*own.values()], [*self._headings.values(), self.site_file.columns.label]

    def cases(self, sheet: LabelSheet) -> list[Case]:
        if (answers_of := self._reader(sheet)) is None:
            return []
        self._answers = {row: answers_of(row) for row in sheet.rows}
        by_answers = spelling.group_by(sheet.rows, lambda row: self._answers[row])
        for row in by_answers.pop((None,) * len(self.classes), ()):
            self.findings.add(problems.NO_LABEL, row.place)
        # Rows with the same answers get the same number.
        cases = sheet.cases({row: number for number, rows in enumerate(by_answers.values()) for row in rows})
        for name, column in zip(self.classes, zip(*by_answers, strict=True), strict=False):
            if 0 not in column:
                self.findings.add(problems.NEVER_NO if 1 in column else problems.LACKING_LABEL, repr(name))
        return [replace(case, label=int(1 in self._answers[case.row])) for case in cases]

    def shown(self, case: Case) -> Collection[int]:
        return [place for place, answer in enumerate(self._answers[case.row]) if answer == 1]

    def targets(self, cases: Sequence[Case]) -> ArrayImages:
        # None becomes NaN.
        return ArrayImages(np.array([self._answers[case.row] for case in cases], np.float32), 1)

    def _reader(self, sheet: LabelSheet) -> Callable[[Row], Answers] | None:
        """For whichever of the two layouts the sheet has."""
        columns, headings = self.site_file.columns, self._headings
        present = {column for row in sheet.rows for column in row.cells}
        strays = [name for name in columns.labels if name not in self._paired]
        # `labels: Findings` names the one column as well as `label: Findings` does.
        single = columns.labels[strays[0]] if len(strays) == len(columns.labels) == 1 else columns.label
        if not headings:
            self.findings.add(problems.NO_LABELS, None, 0)
            return None
        if present.isdisjoint(headings.values()) and single in present:
            # A list of findings may say `no`, but never `yes`.
            keys = {listed_label_key(text) for text in _texts(sheet, single) if not is_blank(text)}
            if 1 not in map(self._meanings.get, keys) or keys.intersection(map(listed_label_key, headings)):
                return self._listed_findings(sheet, single)
            if len(headings) == 1:
                return self._by_column(sheet, [single])
        for name in strays:
            self.findings.add(problems.FOREIGN_CLASS, f"{name!r} is not one of {', '.join(headings)}")
        if present.isdisjoint(headings.values()):
            self.findings.add(problems.NO_COLUMNS, ", ".join(map(repr, headings)), len(headings))
            return None
        fitting = {spelling.tidy(name): closest(name, sheet.headings) for name in headings.values()}
        for position, heading in enumerate(sheet.headings):
            if len(names := sorted(name for name in fitting if position in fitting[name])) > 1:
                self.findings.add(problems.SHARED_COLUMN, f"{heading!r} ({', '.join(names)})")
        return self._by_column(sheet, list(headings.values()))

    @cached_property
    def _meanings(self) -> dict[str, float | None]:
        """By a cell's key. What the site file says comes before the usual words."""
        meanings: dict[str, float | None] = {**dict.fromkeys(_YES, 1.0), **dict.fromkeys(_NO, 0.0)}
        own, ignored = self.site_file.answers, self.site_file.ignore
        for labels, meaning in ((own.get("yes"), 1.0), (own.get("no"), 0.0), (ignored, None)):
            meanings |= dict.fromkeys(listed_keys(labels or (), (), listed_label_key), meaning)
        return {"unknown": None} | meanings

    def _by_column(self, sheet: LabelSheet, columns: list[str]) -> Callable[[Row], Answers]:
        meanings, blank = self._meanings, self.site_file.blank.label
        has_signs = "+" in map(listed_label_key, _texts(sheet, *columns))

        def answer(row: Row, column: str) -> float | None:
            if (text := row.cells.get(column)) is None:
                return None
            if listed_label_key(text) not in meanings and has_signs and spelling.is_minus(text):
                return 0.0
            if listed_label_key(text) not in meanings and blank and is_empty(text):
                text = blank
            if (key := listed_label_key(text)) not in meanings and not is_blank(text):
                example = f"{text!r} under {column} ({row.place})"
                self.findings.add(problems.UNREADABLE_ANSWER, example, key=key)
            return meanings.get(key)

        return lambda row: tuple(answer(row, column) for column in columns)

    def _listed_findings(self, sheet: LabelSheet, column: str) -> Callable[[Row], Answers] | None:
        """A label that a cell does not list is absent."""
        classes, cells = self.classes, _texts(sheet, column)
        key_of = cache(spelling.exact_first(spelling.heading_key, classes))
        in_sheet = "|".join(map(key_of, cells))
        places: dict[str, int | None] = dict.fromkeys(_NO_FINDING)
        places |= {key_of(name): place for place, name in enumerate(classes)}
        for name, others in self.site_file.classes.items():
            if (place := places.get(key_of(name))) is None:
                self.findings.add(problems.FOREIGN_CLASS, f"{name!r} is not one of {', '.join(classes)}")
            places |= dict.fromkeys(listed_keys(others, in_sheet, key_of), place)
        labels = [key for key, place in places.items() if place is not None]
        places |= dict.fromkeys(listed_keys(self.site_file.ignore, in_sheet, key_of))

        @cache
        def fault(key: str, is_garbled: bool) -> problems.Fault:
            if is_garbled and not "".join(labels).isascii():
                return problems.GARBLED_LABEL
            # Such as `Oedema`, `Pleural effusion` or `no mass`. Taken as something else, it could be wrong.
            is_near = any(label in key or key in label for label in labels if min(len(label), len(key)) > 2)
            near = is_near or difflib.get_close_matches(key, labels, cutoff=0.82)
            return problems.SIMILAR_FINDING if near else problems.OTHER_FINDING

        def answers(row: Row) -> Answers:
            text = row.cells.get(column, "")
            text = (self.site_file.blank.label or "") if is_empty(text) else text
            if is_blank(text) or key_of(text) in _UNREAD - places.keys():
                return (None,) * len(classes)
            found = {key_of(finding): finding for finding in _parts(text, key_of, places)}
            for key, finding in found.items():
                if key not in places:
                    is_garbled = text in sheet.garbled and not finding.isascii()
                    self.findings.add(fault(key, is_garbled), f"{finding!r} ({row.place})", key=key)
            shown = set(map(places.get, found))
            return tuple(float(place in shown) for place in range(len(classes)))

        named = {key_of(finding) for text in cells for finding in _parts(text, key_of, places)}
        # Such a column tells something else, and not that every label is absent.
        if named.isdisjoint(labels) and named - places.keys():
            example = f"{', '.join(map(repr, classes))} in {column!r}"
            self.findings.add(problems.NEVER_NAMED, example, len(classes))
            return None
        return answers


def _texts(sheet: LabelSheet, *columns: str) -> set[str]:
    return {row.cells.get(column, "") for row in sheet.rows for column in columns}


def _paired(names: Sequence[str], classes: Sequence[str]) -> dict[str, str]:
    """Each name with its class, where each of the two is the other's closest."""
    fits = {name: classes[found[0]] for name in names if len(found := closest(name, classes)) == 1}
    return {name: own for name, own in fits.items() if closest(own, names) == [names.index(name)]}


def _parts(text: str, key_of: Key, known: Container[str], depth: int = 0) -> Iterator[str]:
    """The findings in `Mass|Edema` or `['Mass', 'Edema']`. A known name is never cut."""
    text = text.strip("[]{}'\" ")
    if key_of(text) in known or depth == len(_SEPARATORS):
        yield from filter(None, [text])
    else:
        for part in re.split(_SEPARATORS[depth], text):
            yield from _parts(part, key_of, known, depth + 1)
