"""Sorts images into exams and breasts, and finds exams that are incomplete and sides that look wrong."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from silonorm.data.cases import Level
from silonorm.data.checks.joining import UNKNOWN_SIDE
from silonorm.data.checks.problems import Findings, Kind
from silonorm.data.checks.samples import Sample
from silonorm.data.images.picture import Header
from silonorm.data.sides import SIDE_NAMES, SIDES, named_sides
from silonorm.data.site_file import Columns
from silonorm.data.spelling import fold, is_blank_id, without_leading_zeros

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
