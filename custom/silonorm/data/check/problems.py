"""What a check can find. A finding has words for the site, with names, and for the server, with a count."""

from dataclasses import dataclass, field
from typing import Literal

from silonorm.data.sheets import NAME_THE_ENCODING
from silonorm.data.spelling import printable

Severity = Literal["error", "warning"]
EXAMPLES = 5
MAX_CLASSES = 1000


@dataclass(frozen=True)
class Kind:
    severity: Severity
    # Follows the count. `{s}` marks the plural ending.
    what: str
    remedy: str
    # Whether `skip_unusable` may leave the images out and go on.
    skippable: bool = False


Fault = Kind


def error(what: str, remedy: str) -> Fault:
    return Fault("error", what, remedy)


def unusable(what: str, remedy: str) -> Fault:
    return Fault("error", what, remedy, skippable=True)


def warning(what: str, remedy: str) -> Fault:
    return Fault("warning", what, remedy)


NO_FILE = Kind("error", "row{s} without a file", "Add the files or correct `columns.image`", True)
AMBIGUOUS_FILE = Kind("error", "row{s} matching several files", "Give the folder or extension too", True)
NO_PATIENT = Kind("error", "row{s} without a patient", "Fill in the ids", True)
CONFLICTING_ROWS = Kind(
    "error",
    "image{s} with duplicate rows that disagree",
    "Keep one row for each, or tell them apart by `columns.exam` and `columns.side`",
    True,
)
UNREADABLE = Kind("error", "unreadable image{s}", "Export them again", True)
NOT_AN_IMAGE = Kind(
    "warning",
    "file{s} without a readable 2-D image, left out",
    "Reports and tomosynthesis are usual in an export",
)
MISSING_SLICE = Kind("error", "series with a missing slice", "Export them again", True)
CONSTANT = Kind("error", "constant image{s}", "Export them again", True)
CONFLICTING_PIXELS = Kind(
    "error",
    "set{s} of duplicate images (identical pixels) across splits or classes",
    "Keep one of each",
    True,
)
SWALLOWED_ROW = Kind("error", "row{s} inside a quoted cell", "Remove the stray quote")
GUESSED_ENCODING = Kind("warning", "value{s} that may be garbled by a wrong encoding", NAME_THE_ENCODING)
GARBLED_LABEL = Kind("error", "label{s} garbled by a wrong encoding", NAME_THE_ENCODING)
UNMAPPED_LABEL = Kind(
    "error", "label{s} without a class", "List each under `classes` or `ignore`, in brackets as in [4a, 4b]"
)
LABEL_MAPPED_TWICE = Kind("error", "label{s} listed twice under `classes` or `ignore`", "Keep one")
PERSONAL_LABEL = Kind(
    "error",
    "label{s} too rare or too like a note to become a class name, which the server would see",
    "Correct the cells or `columns.label`, or list the classes under `classes`",
)
TOO_MANY_CLASSES = Kind(
    "error", f"classes, more than the limit of {MAX_CLASSES:,}", "Check that `columns.label` names the labels"
)
UNMAPPED_GRADES = Kind(
    "error",
    "label{s} in the form of BI-RADS grades, with no mapping",
    "Say under `classes` which grades make each class, and list the others under `ignore`",
)
FOREIGN_CLASS = Kind(
    "error", "class name{s} that the study does not have", "Use the study's names under `classes`"
)
UNKNOWN_SPLIT = Kind("error", "row{s} with an unknown split", "Write train, validation or test")
LEAKED_PATIENT = Kind(
    "error", "patient{s} in more than one split", "Move each to one split, or drop `columns.split`"
)
ONE_PATIENT = Kind(
    "error",
    "image{s} under one patient id, so the patient column groups everybody",
    "Name a column that tells patients apart, or set `columns.patient: null`",
)
UNGROUPED = Kind(
    "warning",
    "image{s} with a patient each, so the patient column groups nobody",
    "If patients have several images, name the column that they share, or they will cross the splits",
)
SIMILAR_PATIENTS = Kind(
    "warning", "set{s} of patient ids that differ only in leading zeros", "Spell each patient's id in one way"
)
DUPLICATE_ROW = Kind("warning", "duplicate row{s}, counted once", "Remove the repeats")
DUPLICATE_PIXELS = Kind("warning", "set{s} of duplicate images (identical pixels)", "Keep one of each")
NO_ROW = Kind("warning", "file{s} without a row, left out", "Add rows to use them")
NO_LABEL = Kind(
    "warning",
    "row{s} with a blank label, left out",
    "Fill in the labels, or say what a blank means with `blank.label`",
)
SIMILAR_CLASSES = Kind("warning", "pair{s} of classes with nearly one name", "Correct any typing mistake")
MISSING_CLASS = Kind(
    "warning", "missing class name{s}", "This site can take part, but its own AUC may be undefined"
)
ONE_CLASS = Kind(
    "warning", "class only, so another is missing", "List all of the study's classes under `classes`"
)
ONLY_TESTS = Kind(
    "warning",
    "test image{s} and none to train on",
    "This site can validate a model, but not help to train it",
)
UNRECORDED = Kind(
    "warning",
    "patient{s} split without regard to class, as no record of their splits can be kept",
    "Make the site file's folder writable, or name one that is as `output`",
)
EMPTY_SPLIT = Kind("warning", "empty split{s}", "Raise `shares`, or add patients")
UNUSED_SPLIT = Kind(
    "warning", "column{s} that may give the split, unused", "Name it as `columns.split` to follow it"
)
OTHER_MODALITY = Kind(
    "warning",
    "image{s} whose modality is not MG, treated as mammograms",
    "Remove the rows of any that are not",
)
UNCROPPED = Kind(
    "warning",
    "mammogram{s} treated as plain, with no crop",
    "Unless they are patches, set `images.kind: mammogram`",
)
NO_BREAST = Kind(
    "warning", "image{s} with no clear breast, used whole", "Look at them with `silonorm preview`"
)
FOR_PROCESSING = Kind("warning", "raw image{s} (FOR PROCESSING)", "Export the FOR PRESENTATION images")


@dataclass(frozen=True)
class Problem:
    severity: Severity
    # Holds a count and fixed words only, so it may leave the site.
    summary: str
    cases: list[str]
    # None where the one case is a whole message, with its own remedy.
    remedy: str | None

    def message(self, most: int | None = EXAMPLES) -> str:
        listed = self.cases[:most]
        more = f"; and {len(self.cases) - len(listed):,} more" if len(listed) < len(self.cases) else ""
        text = f"{self.summary}{': ' if listed else ''}{'; '.join(listed)}{more}. {self.remedy}"
        if self.remedy is None:
            text = self.cases[0]
        return printable(text)


@dataclass
class Findings:
    skip_unusable: bool
    _cases: dict[Kind, list[str]] = field(default_factory=dict)
    _counts: dict[Kind, int] = field(default_factory=dict)
    _met: set[tuple[Kind, str]] = field(default_factory=set)

    def add(self, kind: Kind, case: str | None, count: int = 1) -> None:
        self._cases.setdefault(kind, []).extend([] if case is None else [case])
        self._counts[kind] = self._counts.get(kind, 0) + count

    def add_once(self, kind: Kind, case: str, key: str | None = None) -> None:
        """For a fault of a row, which each of its images meets."""
        if (kind, key or case) not in self._met:
            self._met.add((kind, key or case))
            self.add(kind, case)

    def problems(self) -> list[Problem]:
        return sorted(map(self._problem, self._cases), key=lambda problem: problem.severity)

    def _problem(self, kind: Kind) -> Problem:
        count = self._counts[kind]
        summary = f"{count:,} {kind.what.format(s='' if count == 1 else 's')}"
        if kind.skippable and self.skip_unusable:
            return Problem("warning", f"{summary}, left out", self._cases[kind], f"{kind.remedy}.")
        skip = ", or leave them out with `skip_unusable: true`" if kind.skippable else ""
        return Problem(kind.severity, summary, self._cases[kind], f"{kind.remedy}{skip}.")
