"""Each case's exam, side, patient and subgroups: what sheet and headers say, and where they disagree."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from silonorm.data import case as subgroups
from silonorm.data import spelling
from silonorm.data.case import Case, CaseSettings, Catalogue, grouped, missing_views
from silonorm.data.check import problems
from silonorm.data.images.picture import Header, id_digest
from silonorm.data.site_file import Columns, SiteFile
from silonorm.data.spelling import SIDE_NAMES, SIDES, group_by

# Some systems store every breast facing one way. It takes this many images, and this share, to tell so.
_FEWEST_MIRRORED = 4
_SHARE_MIRRORED = 0.9
_SYSTEM = ("Manufacturer", "ManufacturerModelName")
# An id under more of the sheet's patients than this may stand for a whole batch.
_MOST_EXAMINATIONS = 25
_MAX_LENGTH = 60


def subgroup_columns(site_file: SiteFile, settings: CaseSettings) -> dict[str, Sequence[str]]:
    """For each subgroup that the site's policy allows, the columns that may hold it."""
    allowed = list(map(subgroups.kind_of, site_file.policy.subgroups))
    names = (name for name in settings.subgroups if allowed == ["any"] or subgroups.kind_of(name) in allowed)
    return {name: subgroups.headings_of(name, site_file.columns) for name in names}


@dataclass
class ExamCheck:
    columns: Columns
    settings: CaseSettings
    headers: Mapping[str, Header]
    findings: problems.Findings

    def described(self, cases: list[Case], variables: Mapping[str, Sequence[str]]) -> list[Case]:
        """With their views, exam, side and variables, but for those that their header contradicts."""
        signed = {column for case in cases for column, text in case.row.cells.items() if text == "+"}
        tags = {name: subgroups.TAGS.get(subgroups.kind_of(name), "") for name in variables}
        columns, kept = self.columns, []
        for case in cases:
            header, cells = self.headers[case.name], case.row.cells
            sides = spelling.named_sides(cells[columns.side]) if columns.side else SIDES
            exam = header.exam or ""
            if columns.exam:
                exam = spelling.without_leading_zeros(spelling.fold(cells[columns.exam]))
            if not sides:
                self.findings.add(problems.UNKNOWN_SIDE, case.place)
            elif header.side and header.side not in sides:
                self.findings.add(problems.OTHER_SIDE, case.place)
            elif columns.exam and spelling.is_blank_id(exam):
                self.findings.add(problems.NO_EXAM, case.place)
            else:
                side = sides[0] if len(sides) == 1 else header.side or ""
                typed = {name: _first_value(cells, headings, signed) for name, headings in variables.items()}
                texts = {name: text or header.tags.get(tags[name], "") for name, text in typed.items()}
                kept.append(replace(case, views=(header.view,), exam=exam, side=side, variables=texts))
        return kept

    def check_level(self, cases: list[Case], by_headers: bool) -> None:
        columns, level = self.columns, self.settings.level
        if by_headers and not columns.exam:
            for patient, count in Counter(exam[0].patient for exam in grouped(cases, "exam")).items():
                if count > 1:
                    self.findings.add(problems.SEVERAL_EXAMS, patient)
        if level != "image" and not (columns.patient or columns.exam):
            self.findings.add(problems.PATIENTLESS, None, len(cases))
        elif level == "breast" and by_headers and not columns.side:
            self.findings.add(problems.LABELS_NOT_BY_BREAST, None, len(cases))
        elif level == "breast":
            for name in (case.name for case in cases if not case.side):
                self.findings.add(problems.SIDELESS, name)

    def check_mammograms(self, cases: list[Case], seen: Mapping[str, str | None]) -> None:
        """For incomplete exams and wrong sides. `seen` is the side that each image's pixels show."""
        findings, sided = self.findings, [case for case in cases if case.side and seen[case.name]]
        for exam in grouped(cases, "exam"):
            if exam[0].exam and (missing := missing_views(exam)):
                findings.add(problems.INCOMPLETE, f"that of {exam[0].place} lacks {' and '.join(missing)}")
        for members in group_by(sided, lambda c: tuple(map(self.headers[c.name].tags.get, _SYSTEM))).values():
            wrong = [case for case in members if seen[case.name] != case.side]
            images, mirrored = (Counter(case.side for case in group) for group in (members, wrong))
            turned = [s for s in SIDES if mirrored[s] >= max(_SHARE_MIRRORED * images[s], _FEWEST_MIRRORED)]
            for case in (case for case in wrong if turned != [case.side]):
                findings.add(problems.CONTRADICTED_SIDE, f"{case.name} is said to be {SIDE_NAMES[case.side]}")

    def misattributed(self, cases: list[Case]) -> set[str]:
        """The files whose DICOM Patient ID shows the sheet's patient to be wrong.

        Anonymisers give one id to everybody, a new one to each image, or the same numbers to each batch. So a
        disagreement is an error only where the rest of the export shows that the headers tell patients apart.
        """
        headers, patients = self.headers, {id_digest(case.patient) for case in cases}
        # An id that covers most of the sheet's patients is a placeholder.
        by_id, most = group_by(cases, lambda case: headers[case.name].patient), max(len(patients) / 2, 1)
        by_id = {stated: same for stated, same in by_id.items() if stated and _patients(same) <= most}

        # Where sheet and headers use the same ids, a file can belong to another of the sheet's patients.
        differing = [(c, stated) for stated in by_id for c in by_id[stated] if id_digest(c.patient) != stated]
        same_ids, wrong = 2 * len(differing) < sum(map(len, by_id.values())), set()
        for case, stated in differing:
            if same_ids and stated in patients:
                self.findings.add(problems.FOREIGN_FILE, case.place)
                wrong.add(case.name)
            elif same_ids or stated in patients:
                self.findings.add(problems.OTHER_ID, case.place)

        groups = [[case for case in same if case.name not in wrong] for same in by_id.values()]
        by_examination = [id_digest(c.patient) in headers[c.name].examination for g in groups for c in g]
        reliable = _most(by_examination) or _most([_patients(g) == 1 for g in groups if len(g) > 1])
        for group in groups:
            if _patients(group) > 1:
                one_person = reliable and _patients(group) <= _MOST_EXAMINATIONS
                leaks = one_person and len({case.split for case in group}) > 1
                places = list({case.patient: f"{case.place} in {case.split}" for case in group}.values())
                self.findings.add(problems.LEAKED_ID if leaks else problems.SHARED_ID, " = ".join(places[:4]))
                wrong.update(case.name for case in group if leaks)
        return wrong

    def catalogue(self, cases: list[Case], classes: tuple[str, ...]) -> Catalogue:
        """With those of the study's subgroups that are fit to leave the site."""
        given, ages = {}, np.full(len(cases), np.nan)
        for name in self.settings.subgroups:
            if name not in cases[0].variables:
                self.findings.add(problems.WITHHELD_SUBGROUP, repr(name))
            elif values := self._subgroup_values(name, cases):
                given[name] = np.array(values, dtype=str)
                if subgroups.kind_of(name) == subgroups.AGE:
                    ages = np.array(list(map(cache(subgroups.years), (c.variables[name] for c in cases))))
        names, sides = np.array([c.name for c in cases], str), np.array([c.side for c in cases], str)
        patients = _as_typed([case.patient for case in cases], cases, self.columns.patient)
        exams = _as_typed([case.exam for case in cases], cases, self.columns.exam)
        return Catalogue(classes, names, patients, exams, sides, given, ages)

    def _subgroup_values(self, name: str, cases: list[Case]) -> list[str] | None:
        standard: dict[str, str] = {}
        for text, same in group_by(cases, lambda case: case.variables[name]).items():
            if (value := subgroups.standard_value(name, text, self.settings.age_bands)) is None:
                self.findings.add(problems.UNREADABLE_VALUE, f"{name} {text!r} ({same[0].row.place})")
            standard[text] = value or ""
        distinct, patients = set(standard.values()) - {""}, {case.patient for case in cases}
        if not 0 < len(distinct) <= problems.MAX_VALUES:
            self.findings.add(problems.TOO_MANY_VALUES if distinct else problems.NO_SUBGROUP, repr(name))
            return None
        notes = {text for text in distinct if len(text) > _MAX_LENGTH or spelling.is_a_note(text, patients)}
        values = (standard[case.variables[name]] for case in cases)
        return [subgroups.OTHER if value in notes else value for value in values]


def _first_value(cells: Mapping[str, str], columns: Sequence[str], signed: Container[str]) -> str:
    """In a column that holds `+`, a `-` is no blank."""
    for column in columns:
        text = cells.get(column, "")
        if column in signed and (text == "+" or spelling.is_minus(text)):
            return "positive" if text == "+" else "negative"
        if not spelling.is_blank(text):
            return text
    return ""


def _patients(cases: list[Case]) -> int:
    return len({case.patient for case in cases})


def _most(facts: list[bool]) -> bool:
    return 2 * sum(facts) > len(facts)


def _as_typed(ids: list[str], cases: list[Case], column: str | None) -> np.ndarray:
    """Each id in the first of its spellings in the sheet."""
    typed: dict[str, str] = {}
    texts = (case.row.cells.get(column or "", id_) for id_, case in zip(ids, cases, strict=True))
    return np.array(list(map(typed.setdefault, ids, texts)), str)
