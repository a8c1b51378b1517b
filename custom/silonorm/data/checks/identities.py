"""Compares the sheet's patients with the Patient ID in each DICOM header.

Anonymisers give one id to everybody, a new one to each image, or the same numbers to each batch. So a
disagreement is an error only where the rest of the export shows that the headers do tell patients apart.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from silonorm.data.checks.problems import Findings, Kind
from silonorm.data.checks.samples import Sample
from silonorm.data.images.identifiers import id_digest
from silonorm.data.images.picture import Header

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
