"""From a sheet's labels to classes. Nothing is guessed: a label is a class's name, or the site maps it."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations

from silonorm.data.check import problems
from silonorm.data.check.problems import Findings
from silonorm.data.sheets import Row
from silonorm.data.site_file import SiteFile
from silonorm.data.spelling import (
    exact_first,
    fold,
    heading_key,
    is_blank,
    is_minus,
    label_key,
    listed_label_key,
)

_GRADE = re.compile(r"[0-6]|4[abc]")
# With two classes the second counts as positive, so these sort first.
_NEGATIVE = ("-", "benign", "false", "healthy", "negative", "no", "normal")
_FEW_CLASSES = 20

Key = Callable[[str], str]


@dataclass(frozen=True)
class Labelling:
    classes: tuple[str, ...]
    indices: dict[str, int]
    key: Key

    def index(self, label: str) -> int | None:
        """None for a row that is not used."""
        return self.indices.get(self.key(label))


def read_labels(
    rows: Sequence[Row], site_file: SiteFile, classes: tuple[str, ...] | None, findings: Findings
) -> Labelling:
    """`classes` are the study's, and fix the order."""
    column, is_listed = site_file.columns.label, bool(classes or site_file.classes)
    key_of = exact_first(listed_label_key, classes or ()) if is_listed else label_key
    in_sheet = {key_of(row.cells[column]) for row in rows}
    mapping, ignored = _entries(site_file, in_sheet, key_of, findings)
    first_rows: dict[str, Row] = {}
    counts: Counter[str] = Counter()
    for row in rows:
        key = key_of(row.cells[column])
        if key not in ignored:
            first_rows.setdefault(key, row)
            counts[key] += 1
    labels = {key: row.cells[column] for key, row in first_rows.items()}
    has_signs = "+" in in_sheet and not is_listed
    typed = {
        key: label for key, label in labels.items() if not is_blank(label) or (has_signs and is_minus(label))
    }

    if mapping:
        labelling = _mapped(mapping, _named(classes or tuple(mapping), key_of), findings)
    elif _are_grades(column, typed) and not set(typed) <= set(map(key_of, classes or ())):
        findings.add(problems.UNMAPPED_GRADES, ", ".join(sorted(typed)[:_FEW_CLASSES]), len(typed))
        # Go on with the grades as classes, so that the other checks still see these rows.
        labelling = _named(_in_order(typed), key_of)
    else:
        labelling = _named(classes or _in_order(typed), key_of)
        for pair in combinations(labelling.classes if not classes and len(typed) <= _FEW_CLASSES else (), 2):
            is_graded = re.search(r"[\d+]", "".join(pair))
            if not is_graded and difflib.SequenceMatcher(None, *pair).ratio() > 0.87:
                findings.add(problems.SIMILAR_CLASSES, " and ".join(map(repr, pair)))
    labelling = replace(labelling, indices={k: i for k, i in labelling.indices.items() if k not in ignored})

    for key, label in typed.items():
        if labelling.index(label) is None:
            more = f" and {counts[key] - 1:,} more" if counts[key] > 1 else ""
            findings.add(problems.UNMAPPED_LABEL, f"{label!r} ({first_rows[key].place}{more})")
    for row in rows:
        label = row.cells[column]
        if is_blank(label) and key_of(label) not in ignored and labelling.index(label) is None:
            findings.add(problems.NO_LABEL, row.place)
    return labelling


def listed_keys(labels: tuple[str, ...], in_sheet: Container[str], key_of: Key) -> set[str]:
    """To YAML `benign: 1, 2` is one label. Unless the sheet has that label, a list was meant."""
    is_list = len(labels) == 1 and labels[0] and key_of(labels[0]) not in in_sheet
    return set(map(key_of, re.findall("[^,;]+", labels[0]) if is_list else labels))


def _entries(
    site_file: SiteFile, in_sheet: set[str], key_of: Key, findings: Findings
) -> tuple[dict[str, set[str]], set[str]]:
    """The keys of each class's labels, and of the ignored ones."""
    mapping = {
        name: listed_keys(labels, in_sheet, key_of) for name, labels in (site_file.classes or {}).items()
    }
    ignored = listed_keys(site_file.ignore, in_sheet, key_of)
    for key, count in sorted(Counter(chain(ignored, *mapping.values())).items()):
        if count > 1 and key in in_sheet:
            findings.add(problems.LABEL_MAPPED_TWICE, repr(key))
    return mapping, ignored


def _named(classes: tuple[str, ...], key_of: Key) -> Labelling:
    return Labelling(classes, {key_of(name): index for index, name in enumerate(classes)}, key_of)


def _mapped(mapping: dict[str, set[str]], by_name: Labelling, findings: Findings) -> Labelling:
    # A class's own name needs no mapping, unless it could be a grade: class `0` is not BI-RADS 0.
    indices = {by_name.key(name): index for name in mapping if (index := by_name.index(name)) is not None}
    indices = {key: index for key, index in indices.items() if not _GRADE.fullmatch(key)}
    for name, keys in mapping.items():
        index = by_name.index(name)
        if index is None:
            findings.add(problems.FOREIGN_CLASS, f"{name!r} is not one of {', '.join(by_name.classes)}")
        else:
            indices |= dict.fromkeys(keys or [by_name.key(name)], index)
    return replace(by_name, indices=indices)


def _are_grades(column: str, typed: dict[str, str]) -> bool:
    if re.search("birads|assessment", heading_key(column)):
        return any(_GRADE.fullmatch(key) for key in typed)
    if any(key in ("4a", "4b", "4c") or "birads" in heading_key(label) for key, label in typed.items()):
        return True
    return all(_GRADE.fullmatch(key) for key in typed) and any(key >= "4" for key in typed)


def _in_order(keys: Iterable[str]) -> tuple[str, ...]:
    """The same at every site, however each sorts or spells its sheet."""
    return tuple(
        sorted(keys, key=lambda key: (key not in _NEGATIVE, int(key) if key.isdecimal() else -1, key))
    )


# Which labels may become classes where no file lists any, since a class's name goes to the server.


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
