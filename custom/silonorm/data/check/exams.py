"""Sorts images into exams and breasts, and finds exams that are incomplete and sides that look wrong."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from silonorm.data.case import Level
from silonorm.data.check.problems import Findings, Kind
from silonorm.data.check.samples import UNKNOWN_SIDE, Sample
from silonorm.data.images.picture import Header, id_digest
from silonorm.data.site_file import Columns
from silonorm.data.spelling import SIDE_NAMES, SIDES, fold, is_blank_id, named_sides, without_leading_zeros

_VIEWS = ("CC", "MLO")
# Some systems store every breast facing one way. It takes this many images, and this share, to tell so.
_FEWEST_MIRRORED = 4
_SHARE_MIRRORED = 0.9

OTHER_SIDE = Kind("error", "row{s} whose side is not that of the file's header", "Correct the rows", True)
NO_EXAM = Kind("error", "row{s} without an exam", "Fill in the numbers", True)
INCOMPLETE = Kind(
    "warning", "incomplete exam{s}", "They are used as they are. Check that no file or row is missing"
)
CONTRADICTED_SIDE = Kind(
    "warning",
    "image{s} whose pixels show the other side",
    "A right breast has its chest wall on the right. Look at them: a wrong side gives the wrong label",
)
SEVERAL_EXAMS = Kind(
    "warning",
    "patient{s} with several exams under one row",
    "All get that label, those from before the finding too. To label each exam, give `columns.exam`",
)
SIDELESS = Kind(
    "error",
    "image{s} of no known side, where the study scores breasts",
    "Give `columns.side`, or export DICOM files with their laterality",
)
LABELS_NOT_BY_BREAST = Kind(
    "error", "image{s} labelled without their side, where the study scores breasts", "Give `columns.side`"
)
UNGROUPED = Kind(
    "error",
    "image{s} of no known patient, where the study scores breasts or exams",
    "Give `columns.patient` or `columns.exam`",
)


def with_exams(
    samples: Sequence[Sample], headers: Mapping[str, Header], columns: Columns, findings: Findings
) -> list[Sample]:
    """The samples with their exam and side, without those for which sheet and header disagree."""
    kept = []
    for sample in samples:
        header, cells, place = headers[sample.name], sample.row.cells, f"{sample.name} ({sample.row.place})"
        sides = named_sides(cells[columns.side]) if columns.side else SIDES
        exam = without_leading_zeros(fold(cells[columns.exam])) if columns.exam else header.exam or ""
        if not sides:
            findings.add(UNKNOWN_SIDE, place)
        elif header.side and header.side not in sides:
            findings.add(OTHER_SIDE, place)
        elif columns.exam and is_blank_id(exam):
            findings.add(NO_EXAM, place)
        else:
            kept.append(replace(sample, exam=exam, side=sides[0] if len(sides) == 1 else header.side or ""))
    return kept


def check_level(
    samples: Sequence[Sample], level: Level, columns: Columns, by_headers: bool, findings: Findings
) -> None:
    if by_headers and not columns.exam:
        for patient, count in Counter(patient for patient, _ in _exams(samples)).items():
            if count > 1:
                findings.add(SEVERAL_EXAMS, patient)
    if level != "image" and not (columns.patient or columns.exam):
        findings.add(UNGROUPED, None, len(samples))
    elif level == "breast" and by_headers and not columns.side:
        findings.add(LABELS_NOT_BY_BREAST, None, len(samples))
    elif level == "breast":
        for sample in samples:
            if not sample.side:
                findings.add(SIDELESS, sample.name)


def check_completeness(samples: Sequence[Sample], headers: Mapping[str, Header], findings: Findings) -> None:
    for (_, exam), members in _exams(samples).items():
        if exam and (
            lacking := lacking_views([(sample.side, headers[sample.name].view) for sample in members])
        ):
            first = members[0]
            findings.add(
                INCOMPLETE, f"that of {first.name} ({first.row.place}) lacks {' and '.join(lacking)}"
            )


def lacking_views(taken: Sequence[tuple[str, str | None]]) -> list[str]:
    """A screening exam has both views of both breasts. Where no view is named, both breasts must do."""
    lacking = []
    for side in SIDES if all(side for side, _ in taken) else ():
        views = {view for each, view in taken if each == side}
        if not views:
            lacking.append(f"the {SIDE_NAMES[side]} breast")
        elif None not in views:
            lacking += [f"{SIDE_NAMES[side]} {view}" for view in _VIEWS if view not in views]
    return lacking


def check_sides(
    samples: Sequence[Sample],
    headers: Mapping[str, Header],
    seen: Mapping[str, str | None],
    findings: Findings,
) -> None:
    """`seen` is the side that each image's pixels show."""
    by_system: dict[tuple[str | None, ...], list[Sample]] = defaultdict(list)
    for sample in samples:
        if sample.side and seen[sample.name]:
            tags = headers[sample.name].tags
            by_system[tags.get("Manufacturer"), tags.get("ManufacturerModelName")].append(sample)
    for members in by_system.values():
        wrong = [sample for sample in members if seen[sample.name] != sample.side]
        images, mirrored = (Counter(sample.side for sample in group) for group in (members, wrong))
        turned = [
            side for side in SIDES if mirrored[side] >= max(_SHARE_MIRRORED * images[side], _FEWEST_MIRRORED)
        ]
        for sample in wrong:
            if turned != [sample.side]:
                findings.add(CONTRADICTED_SIDE, f"{sample.name} is said to be {SIDE_NAMES[sample.side]}")


def _exams(samples: Sequence[Sample]) -> dict[tuple[str, str], list[Sample]]:
    exams = defaultdict(list)
    for sample in samples:
        exams[sample.patient, sample.exam].append(sample)
    return exams


# Compares the sheet's patients with the Patient ID in each DICOM header.
#
# Anonymisers give one id to everybody, a new one to each image, or the same numbers to each batch. So a
# disagreement is an error only where the rest of the export shows that the headers do tell patients apart.


# An id under more of the sheet's patients than this may stand for a whole batch.
_MOST_EXAMINATIONS = 25

FOREIGN_FILE = Kind(
    "error", "row{s} whose file has another patient's DICOM Patient ID", "Correct the rows", True
)
SPLIT_PATIENT = Kind(
    "error",
    "DICOM Patient ID{s} in more than one split, under several of the sheet's patients",
    "Correct the rows, or `columns.patient` if it names the examination and not the patient",
    True,
)
OTHER_ID = Kind(
    "warning",
    "row{s} whose patient is not the file's DICOM Patient ID",
    "Check that each names the right file",
)
SHARED_ID = Kind(
    "warning",
    "DICOM Patient ID{s} under several of the sheet's patients",
    "If each is one person, correct the rows or `columns.patient`, or one patient can be in two splits",
)


def with_own_files(samples: list[Sample], headers: Mapping[str, Header], findings: Findings) -> list[Sample]:
    """The samples, without those that the headers show to be wrong."""
    by_id: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        if stated := headers[sample.name].patient:
            by_id[stated].append(sample)
    patients = {id_digest(sample.patient) for sample in samples}
    # An id that covers most of the sheet's patients is a placeholder.
    by_id = {stated: same for stated, same in by_id.items() if 2 * _patients(same) <= max(len(patients), 2)}

    wrong = set(_foreign(by_id, patients, findings))
    groups = [[sample for sample in same if sample.name not in wrong] for same in by_id.values()]
    by_examination = _most([id_digest(s.patient) in headers[s.name].examination for g in groups for s in g])
    reliable = by_examination or _most([_patients(group) == 1 for group in groups if len(group) > 1])
    for group in groups:
        if _patients(group) > 1:
            one_person = reliable and _patients(group) <= _MOST_EXAMINATIONS
            leaks = one_person and len({sample.split for sample in group}) > 1
            places = {sample.patient: f"{_place(sample)} in {sample.split}" for sample in group}
            findings.add(SPLIT_PATIENT if leaks else SHARED_ID, " = ".join(list(places.values())[:4]))
            wrong.update(sample.name for sample in group if leaks)
    return [sample for sample in samples if sample.name not in wrong]


def _foreign(by_id: dict[str, list[Sample]], patients: set[str | None], findings: Findings) -> Iterator[str]:
    """Where sheet and headers use the same ids, the files that belong to another of the sheet's patients."""
    pairs = [(sample, stated) for stated, same in by_id.items() for sample in same]
    same_ids = _most([id_digest(sample.patient) == stated for sample, stated in pairs])
    for sample, stated in pairs:
        if id_digest(sample.patient) == stated:
            continue
        if same_ids and stated in patients:
            findings.add(FOREIGN_FILE, _place(sample))
            yield sample.name
        elif same_ids or stated in patients:
            findings.add(OTHER_ID, _place(sample))


def _patients(samples: list[Sample]) -> int:
    return len({sample.patient for sample in samples})


def _most(facts: list[bool]) -> bool:
    return 2 * sum(facts) > len(facts)


def _place(sample: Sample) -> str:
    return f"{sample.name} ({sample.row.place})"
