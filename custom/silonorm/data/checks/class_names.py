"""Which labels may become classes where no file lists any, since a class's name goes to the server."""

import re
from collections import defaultdict
from collections.abc import Sequence

from silonorm.data.checks import problems
from silonorm.data.checks.problems import Findings
from silonorm.data.sheets.label_sheet import Row
from silonorm.data.spelling import fold, label_key

MIN_PATIENTS = 5
_VIEWS = 4
_MAX_WORDS = 5
# Shorter ids turn up in labels by chance.
_MIN_ID_LENGTH = 4
# However few patients have one of these, it says nothing of who they are.
_COMMON = re.compile(
    r"[-+a-z0-9]|-1|4[abc]|benign|malignant|(ab)?normal|healthy|(no_|non-?)?cancer|neg(ative)?|pos(itive)?|"
    r"yes|no|true|false"
)


def fit_to_send(patients_and_rows: Sequence[tuple[str, Row]], column: str, findings: Findings) -> set[str]:
    """The keys of the labels in `column` that many patients share. Each other label is an error."""
    holders: dict[str, set[str]] = defaultdict(set)
    first_rows: dict[str, Row] = {}
    for patient, row in patients_and_rows:
        key = label_key(row.cells[column])
        holders[key].add(patient)
        first_rows.setdefault(key, row)
    patients = {patient for patient, _ in patients_and_rows}
    needed = MIN_PATIENTS
    if len(patients) == len(patients_and_rows):
        # The ids may be those of images, and then one patient's views count several times.
        needed = max(needed, min(MIN_PATIENTS * _VIEWS, len(patients) // 4 + 1))

    fit = set()
    for key, row in first_rows.items():
        label = row.cells[column]
        if label in row.doubtful and not _looks_western(label):
            findings.add(problems.GARBLED_LABEL, f"{label!r} ({row.place})")
        elif _COMMON.fullmatch(key) or (len(holders[key]) >= needed and not is_a_note(label, patients)):
            fit.add(key)
        else:
            findings.add(problems.PERSONAL_LABEL, f"{label!r} ({row.place})")
    return fit


def is_a_note(label: str, patients: set[str]) -> bool:
    text = fold(label)
    return len(text.split()) > _MAX_WORDS or any(
        len(id_) >= _MIN_ID_LENGTH and id_ in text for id_ in patients
    )


def _looks_western(label: str) -> bool:
    """`bénin` does. Other scripts read as Windows-1252, such as `íîðìà` or `z³oœliwy`, do not."""
    accented = [character for character in label if not character.isascii()]
    return 2 * len(accented) <= len(label) and all(c.isalpha() or c in "’–°\xa0" for c in accented)
