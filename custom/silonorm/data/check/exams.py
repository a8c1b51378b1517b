"""Each case's exam, side, patient and subgroups: what sheet and headers say, and where they disagree."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from silonorm.data import case as subgroups
from silonorm.data import spelling
from silonorm.data.case import Case, CaseSettings, Catalogue, Level, grouped, missing_views
from silonorm.data.check import problems
from silonorm.data.check.problems import Findings
from silonorm.data.images.picture import Header, id_digest
from silonorm.data.site_file import Columns, SiteFile
from silonorm.data.spelling import SIDE_NAMES, SIDES

# Some systems store every breast facing one way. It takes this many images, and this share, to tell so.
_FEWEST_MIRRORED = 4
_SHARE_MIRRORED = 0.9
# An id under more of the sheet's patients than this may stand for a whole batch.
_MOST_EXAMINATIONS = 25
_MAX_VALUE_LENGTH = 60


def subgroup_columns(site_file: SiteFile, settings: CaseSettings) -> dict[str, Sequence[str]]:
    """For each subgroup that the site's policy allows, the columns that may hold it."""
    allowed = list(map(subgroups.kind_of, site_file.policy.subgroups))
    names = (name for name in settings.subgroups if allowed == ["any"] or subgroups.kind_of(name) in allowed)
    return {name: subgroups.headings_of(name, site_file.columns) for name in names}


def described(
    cases: Sequence[Case],
    headers: Mapping[str, Header],
    columns: Columns,
    variables: Mapping[str, Sequence[str]],
    findings: Findings,
) -> list[Case]:
    """The cases with their views, exam, side and variables, but for those that their header contradicts."""
    signed = {column for case in cases for column, text in case.row.cells.items() if text == "+"}
    tags, kept = {name: subgroups.tag_of(name) for name in variables}, []
    for case in cases:
        header, cells = headers[case.name], case.row.cells
        sides = spelling.named_sides(cells[columns.side]) if columns.side else SIDES
        exam = header.exam or ""
        if columns.exam:
            exam = spelling.without_leading_zeros(spelling.fold(cells[columns.exam]))
        if not sides:
            findings.add(problems.UNKNOWN_SIDE, case.place)
        elif header.side and header.side not in sides:
            findings.add(problems.OTHER_SIDE, case.place)
        elif columns.exam and spelling.is_blank_id(exam):
            findings.add(problems.NO_EXAM, case.place)
        else:
            side = sides[0] if len(sides) == 1 else header.side or ""
            texts = {
                name: _first_value(cells, headings, signed) or header.tags.get(tags[name], "")
                for name, headings in variables.items()
            }
            kept.append(replace(case, views=(header.view,), exam=exam, side=side, variables=texts))
    return kept


def _first_value(cells: Mapping[str, str], columns: Sequence[str], signed: Container[str]) -> str:
    """In a column that holds `+`, a `-` is no blank."""
    for column in columns:
        text = cells.get(column, "")
        if column in signed and (text == "+" or spelling.is_minus(text)):
            return "positive" if text == "+" else "negative"
        if not spelling.is_blank(text):
            return text
    return ""


def check_level(
    cases: Sequence[Case], level: Level, columns: Columns, by_headers: bool, findings: Findings
) -> None:
    if by_headers and not columns.exam:
        for patient, count in Counter(exam[0].patient for exam in grouped(cases, "exam")).items():
            if count > 1:
                findings.add(problems.SEVERAL_EXAMS, patient)
    if level != "image" and not (columns.patient or columns.exam):
        findings.add(problems.PATIENTLESS, None, len(cases))
    elif level == "breast" and by_headers and not columns.side:
        findings.add(problems.LABELS_NOT_BY_BREAST, None, len(cases))
    elif level == "breast":
        for case in cases:
            if not case.side:
                findings.add(problems.SIDELESS, case.name)


def check_mammograms(
    cases: Sequence[Case], headers: Mapping[str, Header], seen: Mapping[str, str | None], findings: Findings
) -> None:
    """For incomplete exams and wrong sides. `seen` is the side that each image's pixels show."""
    for exam in grouped(cases, "exam"):
        if exam[0].exam and (missing := missing_views(exam)):
            findings.add(problems.INCOMPLETE, f"that of {exam[0].place} lacks {' and '.join(missing)}")
    by_system: dict[tuple[str | None, ...], list[Case]] = defaultdict(list)
    for case in cases:
        if case.side and seen[case.name]:
            tags = headers[case.name].tags
            by_system[tags.get("Manufacturer"), tags.get("ManufacturerModelName")].append(case)
    for members in by_system.values():
        wrong = [case for case in members if seen[case.name] != case.side]
        images, mirrored = (Counter(case.side for case in group) for group in (members, wrong))
        turned = [s for s in SIDES if mirrored[s] >= max(_SHARE_MIRRORED * images[s], _FEWEST_MIRRORED)]
        for case in wrong:
            if turned != [case.side]:
                findings.add(problems.CONTRADICTED_SIDE, f"{case.name} is said to be {SIDE_NAMES[case.side]}")


def misattributed(cases: list[Case], headers: Mapping[str, Header], findings: Findings) -> set[str]:
    """The files whose DICOM Patient ID shows the sheet's patient to be wrong.

    Anonymisers give one id to everybody, a new one to each image, or the same numbers to each batch. So a
    disagreement is an error only where the rest of the export shows that the headers do tell patients apart.
    """
    by_id: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        if stated := headers[case.name].patient:
            by_id[stated].append(case)
    patients = {id_digest(case.patient) for case in cases}
    # An id that covers most of the sheet's patients is a placeholder.
    by_id = {stated: same for stated, same in by_id.items() if 2 * _patients(same) <= max(len(patients), 2)}

    wrong = set(_foreign(by_id, patients, findings))
    groups = [[case for case in same if case.name not in wrong] for same in by_id.values()]
    by_examination = _most([id_digest(c.patient) in headers[c.name].examination for g in groups for c in g])
    reliable = by_examination or _most([_patients(group) == 1 for group in groups if len(group) > 1])
    for group in groups:
        if _patients(group) > 1:
            one_person = reliable and _patients(group) <= _MOST_EXAMINATIONS
            leaks = one_person and len({case.split for case in group}) > 1
            places = list({case.patient: f"{case.place} in {case.split}" for case in group}.values())
            findings.add(problems.LEAKED_ID if leaks else problems.SHARED_ID, " = ".join(places[:4]))
            wrong.update(case.name for case in group if leaks)
    return wrong


def _foreign(by_id: dict[str, list[Case]], patients: set[str | None], findings: Findings) -> Iterator[str]:
    """Where sheet and headers use the same ids, the files that belong to another of the sheet's patients."""
    pairs = [(case, stated) for stated, same in by_id.items() for case in same]
    differing = [(case, stated) for case, stated in pairs if id_digest(case.patient) != stated]
    same_ids = 2 * len(differing) < len(pairs)
    for case, stated in differing:
        if same_ids and stated in patients:
            findings.add(problems.FOREIGN_FILE, case.place)
            yield case.name
        elif same_ids or stated in patients:
            findings.add(problems.OTHER_ID, case.place)


def _patients(cases: list[Case]) -> int:
    return len({case.patient for case in cases})


def _most(facts: list[bool]) -> bool:
    return 2 * sum(facts) > len(facts)


def catalogue(
    cases: Sequence[Case],
    classes: tuple[str, ...],
    columns: Columns,
    settings: CaseSettings,
    findings: Findings,
) -> Catalogue:
    """With those of the study's subgroups that are fit to leave the site."""
    given, ages = {}, np.full(len(cases), np.nan)
    for name in settings.subgroups:
        if name not in cases[0].variables:
            findings.add(problems.WITHHELD_SUBGROUP, repr(name))
        elif values := _subgroup_values(name, cases, settings, findings):
            given[name] = np.array(values, dtype=str)
            if subgroups.kind_of(name) == subgroups.AGE:
                ages = np.array(list(map(cache(subgroups.years), (case.variables[name] for case in cases))))

    def as_typed(ids: list[str], column: str | None) -> np.ndarray:
        """Each id in the first of its spellings in the sheet."""
        typed: dict[str, str] = {}
        pairs = zip(ids, cases, strict=True)
        return np.array([typed.setdefault(id_, c.row.cells.get(column or "", id_)) for id_, c in pairs], str)

    names, sides = np.array([case.name for case in cases], str), np.array([case.side for case in cases], str)
    patients = as_typed([case.patient for case in cases], columns.patient)
    exams = as_typed([case.exam for case in cases], columns.exam)
    return Catalogue(classes, names, patients, exams, sides, given, ages)


def _subgroup_values(
    name: str, cases: Sequence[Case], settings: CaseSettings, findings: Findings
) -> list[str] | None:
    standard: dict[str, str] = {}
    for case in cases:
        if (text := case.variables[name]) not in standard:
            if (value := subgroups.standard_value(name, text, settings.age_bands)) is None:
                findings.add(problems.UNREADABLE_VALUE, f"{name} {text!r} ({case.row.place})")
            standard[text] = value or ""
    distinct = set(standard.values()) - {""}
    if not 0 < len(distinct) <= problems.MAX_VALUES:
        findings.add(problems.TOO_MANY_VALUES if distinct else problems.NO_SUBGROUP, repr(name))
        return None
    patients = {case.patient for case in cases}
    notes = {each for each in distinct if len(each) > _MAX_VALUE_LENGTH or spelling.is_a_note(each, patients)}
    values = (standard[case.variables[name]] for case in cases)
    return [subgroups.OTHER if value in notes else value for value in values]
