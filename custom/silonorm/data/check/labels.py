"""How a task reads its targets. A label is never guessed: it is a class's name, or the site maps it."""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations
from typing import Any

from silonorm.data import spelling
from silonorm.data.case import Case
from silonorm.data.check import problems
from silonorm.data.check.rows import LabelSheet, fill_blanks
from silonorm.data.sheets import Row
from silonorm.data.site_file import SiteFile
from silonorm.data.spelling import Key, group_by, heading_key, is_blank, label_key

_GRADE = re.compile(r"[0-6]|4[abc]")
# With two classes the second counts as positive, so these sort first.
_NEGATIVE = ("-", "benign", "false", "healthy", "negative", "no", "normal")
_FEW_CLASSES = 20
# A class's name goes to the server. So where no file lists it, this many patients must share the label.
_MIN_PATIENTS = 5
_VIEWS = 4
# However few patients have one of these, it says nothing of who they are.
_COMMON = re.compile(
    r"[-+a-z0-9]|-1|4[abc]|benign|malignant|(ab)?normal|healthy|(no_|non-?)?cancer|neg(ative)?|pos(itive)?|"
    r"yes|no|true|false"
)


@dataclass
class TargetReader:
    """Each task has one. The check calls its methods in this order."""

    site_file: SiteFile
    # The study's, if it lists any, until `cases` has settled them.
    classes: tuple[str, ...]
    findings: problems.Findings

    def columns(self) -> tuple[list[str], list[str]]:
        """Those that the sheet must have, and those that it may."""
        return [self.site_file.columns.label], []

    def own_files(self, sheet: LabelSheet, names: Sequence[str]) -> Collection[str]:
        """Those among a site's files that hold targets, and are no images without a row."""
        return ()

    def cases(self, sheet: LabelSheet) -> list[Case]:
        """One for each image whose row gives a target."""
        raise NotImplementedError

    def completed(self, cases: list[Case], entries: Any, settled: Any, reader: Any) -> list[Case]:
        """Those whose target fits their image, each with its index in `label_names` as its label."""
        return cases

    def shown(self, case: Case) -> Collection[int]:
        """The places of the classes that its image shows."""
        return [case.label]

    def check_coverage(self, cases: Sequence[Case], splits: list[str]) -> None:
        """Notes what the `splits` that have cases lack."""

    @property
    def label_names(self) -> tuple[str, ...]:
        return self.classes

    def targets(self, cases: Sequence[Case]) -> Any:
        """`dataset.Images` with a row for each case, or None where the labels are the targets."""
        return None


class ClassLabels(TargetReader):
    def cases(self, sheet: LabelSheet) -> list[Case]:
        site_file, column = self.site_file, self.site_file.columns.label
        is_listed = bool(self.classes or site_file.classes)
        if site_file.blank.label:
            # A `-` or an `NA` that is listed has a meaning of its own.
            listed = set(map(label_key, chain(self.classes, site_file.ignore, *site_file.classes.values())))
            unlisted = (row for row in sheet.rows if label_key(row.cells[column]) not in listed)
            fill_blanks(unlisted, column, site_file.blank.label)
        classes, labels = self._read(sheet.rows, is_listed)
        if len(classes) > problems.MAX_CLASSES:
            self.findings.add(problems.TOO_MANY_CLASSES, None, len(classes))
            classes, labels = (), {}
        unused = {row for row in sheet.rows if row not in labels and not is_blank(row.cells[column])}
        cases = sheet.cases(labels, unused)
        if is_listed:
            self.classes = classes
            return cases
        # The sheet's own labels make the classes, so a row that is left out must not add one.
        kept = sorted(self._fit_to_send(cases, sheet.garbled))
        self.classes = tuple(classes[label] for label in kept)
        places = {label: place for place, label in enumerate(kept)}
        return [replace(case, label=places[case.label]) for case in cases if case.label in places]

    def _read(self, rows: list[Row], is_listed: bool) -> tuple[tuple[str, ...], dict[Row, int]]:
        """The classes, in the study's order if it gives one, and the class of each row that has one."""
        column, findings = self.site_file.columns.label, self.findings
        key_of = spelling.exact_first(spelling.listed_label_key, self.classes) if is_listed else label_key
        by_key = group_by(rows, lambda row: key_of(row.cells[column]))
        mapping = {name: listed_keys(own, by_key, key_of) for name, own in self.site_file.classes.items()}
        ignored = listed_keys(self.site_file.ignore, by_key, key_of)
        for key, count in sorted(Counter(chain(ignored, *mapping.values())).items()):
            if count > 1 and key in by_key:
                findings.add(problems.LABEL_MAPPED_TWICE, repr(key))
        has_signs = "+" in by_key and not is_listed
        first = {key: same[0].cells[column] for key, same in by_key.items() if key not in ignored}
        typed = {k: t for k, t in first.items() if not is_blank(t) or (has_signs and spelling.is_minus(t))}

        classes = self.classes or tuple(mapping) or _in_order(typed)
        if not mapping and _are_grades(column, typed) and set(typed) - set(map(key_of, self.classes)):
            findings.add(problems.UNMAPPED_GRADES, ", ".join(sorted(typed)[:_FEW_CLASSES]), len(typed))
            # Go on with the grades as classes, so that the other checks still see these rows.
            classes = _in_order(typed)
        elif not is_listed and len(classes) <= _FEW_CLASSES:
            for pair in combinations(classes, 2):
                is_graded = re.search(r"[\d+]", "".join(pair))
                if not is_graded and difflib.SequenceMatcher(None, *pair).ratio() > 0.87:
                    findings.add(problems.SIMILAR_CLASSES, " and ".join(map(repr, pair)))

        places = self._places(classes, mapping, key_of)
        for key, label in typed.items():
            if key not in places:
                more = f" and {len(by_key[key]) - 1:,} more" if by_key[key][1:] else ""
                findings.add(problems.UNMAPPED_LABEL, f"{label!r} ({by_key[key][0].place}{more})")
        for row in rows:
            if is_blank(label := row.cells[column]) and (key := key_of(label)) in first and key not in places:
                findings.add(problems.NO_LABEL, row.place)
        return classes, {row: places[key] for key in first if key in places for row in by_key[key]}

    def _places(self, classes: tuple[str, ...], mapping: dict[str, set[str]], key_of: Key) -> dict[str, int]:
        """Of each label's class, by the label's key."""
        by_name = {key_of(name): place for place, name in enumerate(classes)}
        if not mapping:
            return by_name
        # A class's own name needs no mapping, unless it could be a grade: class `0` is not BI-RADS 0.
        places = {k: by_name[k] for k in map(key_of, mapping) if k in by_name and not _GRADE.fullmatch(k)}
        for name, keys in mapping.items():
            if key_of(name) in by_name:
                places |= dict.fromkeys(keys or [key_of(name)], by_name[key_of(name)])
            else:
                self.findings.add(problems.FOREIGN_CLASS, f"{name!r} is not one of {', '.join(classes)}")
        return places

    def _fit_to_send(self, cases: list[Case], garbled: Container[str]) -> Iterable[int]:
        """The labels that many patients share. Each other label is an error."""
        patients, needed = {case.patient for case in cases}, _MIN_PATIENTS
        if len(patients) == len(cases):
            # The ids may be those of images, and then one patient's views count several times.
            needed = max(needed, min(_MIN_PATIENTS * _VIEWS, len(patients) // 4 + 1))
        for label, same in group_by(cases, lambda case: case.label).items():
            text = same[0].row.cells[self.site_file.columns.label]
            is_shared = len({case.patient for case in same}) >= needed
            if text in garbled:
                self.findings.add(problems.GARBLED_LABEL, f"{text!r} ({same[0].row.place})")
            elif _COMMON.fullmatch(label_key(text)) or (is_shared and not spelling.is_a_note(text, patients)):
                yield label
            else:
                self.findings.add(problems.PERSONAL_LABEL, f"{text!r} ({same[0].row.place})")

    def check_coverage(self, cases: Sequence[Case], splits: list[str]) -> None:
        if len(self.classes) == 1:
            self.findings.add(problems.ONE_CLASS, repr(self.classes[0]))
        present = {(case.split, case.label) for case in cases}
        for label, name in enumerate(self.classes):
            if lacking := [split for split in splits if (split, label) not in present]:
                where = "" if lacking == splits else f" in {' or '.join(lacking)}"
                self.findings.add(problems.MISSING_CLASS, f"no image{where} is {name!r}")


def listed_keys(labels: tuple[str, ...], in_sheet: Container[str], key_of: Key) -> set[str]:
    """To YAML `benign: 1, 2` is one label. Unless the sheet has that label, a list was meant."""
    is_list = len(labels) == 1 and labels[0] and key_of(labels[0]) not in in_sheet
    return set(map(key_of, re.findall("[^,;]+", labels[0]) if is_list else labels))


def _are_grades(column: str, typed: dict[str, str]) -> bool:
    if re.search("birads|assessment", heading_key(column)):
        return any(_GRADE.fullmatch(key) for key in typed)
    if any(key in ("4a", "4b", "4c") or "birads" in heading_key(label) for key, label in typed.items()):
        return True
    return all(_GRADE.fullmatch(key) for key in typed) and any(key >= "4" for key in typed)


def _in_order(keys: Iterable[str]) -> tuple[str, ...]:
    """The same at every site, however each sorts or spells its sheet."""
    return tuple(sorted(keys, key=lambda k: (k not in _NEGATIVE, int(k) if k.isdecimal() else -1, k)))
