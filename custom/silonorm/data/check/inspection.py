"""Checks all of a site's data at once, and fills the cache on the way."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from silonorm.core.errors import DataError
from silonorm.core.files import StorageError
from silonorm.core.process import Say
from silonorm.data.case import (
    AGE,
    OTHER,
    CaseSettings,
    Catalogue,
    TaskName,
    age_in_years,
    characteristic_headings,
    characteristic_tag,
    kind_of,
    standard_value,
)
from silonorm.data.check import exams, problems
from silonorm.data.check.exams import with_own_files
from silonorm.data.check.label_columns import LabelColumns
from silonorm.data.check.labels import is_a_note
from silonorm.data.check.mask_files import MaskFiles
from silonorm.data.check.problems import Findings, Kind, Problem
from silonorm.data.check.reading import CachedVolumes, ExportReader, VolumeReader, view_columns, wanted_views
from silonorm.data.check.samples import (
    LabelSheet,
    Sample,
    join_by_headers,
    join_by_name,
    read_labels_sheet,
    splits_by_class,
)
from silonorm.data.check.targets import TargetReader
from silonorm.data.images.cache import CachedImages, Entry, ImageCache
from silonorm.data.images.picture import SUBGROUP_TAGS, Header
from silonorm.data.images.settings import ImageSettings
from silonorm.data.images.store import FileIndex, ImagePattern, ImageStore
from silonorm.data.images.volume_files import VolumeStore, is_nifti
from silonorm.data.site_file import Columns, Shares, SiteFile
from silonorm.data.spelling import is_blank, is_minus
from silonorm.data.splits import SPLITS

Result = TypeVar("Result")

_TARGETS = {"classification": TargetReader, "multilabel": LabelColumns, "segmentation": MaskFiles}
_ROWS_TO_TELL = 20


@dataclass(frozen=True)
class Inspection:
    problems: list[Problem]
    classes: tuple[str, ...] = ()
    # The usable images. Sample i is row i of `images`.
    samples: Sequence[Sample] = ()
    images: CachedImages | CachedVolumes | None = None
    catalogue: Catalogue | None = None
    # By sample, where its label is not its target. The labels index `label_names`.
    targets: Any = None
    label_names: tuple[str, ...] = ()
    shown: Callable[[Sample], Collection[int]] = lambda sample: [sample.label]

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    def counts(self, split: str | None = None) -> dict[str, int]:
        """The images that show each class."""
        held = Counter(
            place for each in self.samples if split in (None, each.split) for place in self.shown(each)
        )
        return {name: held[place] for place, name in enumerate(self.classes)}

    def patients(self, split: str | None = None) -> int:
        return len({sample.patient for sample in self.samples if split in (None, sample.split)})

    def exams(self, split: str | None = None) -> int:
        """Those that a sheet or a header names."""
        chosen = (sample for sample in self.samples if sample.exam and split in (None, sample.split))
        return len({(sample.patient, sample.exam) for sample in chosen})

    def as_json(self, examples: int | None) -> dict[str, Any]:
        """`examples` is how many files or rows each message may name; None names all."""
        return {
            "ok": not self.errors,
            "images": len(self.samples),
            "patients": self.patients(),
            **({"exams": exams} if (exams := self.exams()) else {}),
            "classes": self.counts(),
            "problems": [
                {"severity": found.severity, "message": found.message(examples)} for found in self.problems
            ],
        }


def inspect_site(
    site_file: SiteFile,
    images: ImageSettings,
    classes: tuple[str, ...] | None = None,
    progress: Say | None = None,
    site_column: str | None = None,
    cases: CaseSettings | None = None,
    task: TaskName | None = None,
    record: bool = True,
) -> Inspection:
    """Never raises for a problem in the data. Each sample's row also holds a simulation's `site_column`.

    Without a `task`, the site file's columns tell which. A mere check does not `record` the splits.
    """
    cases, say, columns = cases or CaseSettings(), progress or (lambda line: None), site_file.columns
    if cases.split == "all_test" and not site_file.states_its_splits:
        site_file = site_file.model_copy(update={"shares": Shares(validation=0, test=1)})
    fatal: list[Problem] = []
    own_folders = [folder for folder in (site_file.cache, site_file.output) if folder]
    store = _attempt(lambda: ImageStore(site_file.images, own_folders), fatal)
    findings = Findings(site_file.skip_unusable)
    task = task or ("segmentation" if columns.mask else "multilabel" if columns.labels else "classification")
    targets = _TARGETS[task](site_file, classes, findings)
    required, optional = targets.columns()
    optional = [*optional, *subgroup_columns(site_file, cases), *view_columns(site_file, cases)]
    wanted = [*required, *filter(None, [site_column])], optional
    labels = _attempt(lambda: read_labels_sheet(site_file, *wanted), fatal)
    if store is None or labels is None:
        return Inspection(fatal)

    has_volumes = images.kind == "volume" or (
        images.kind == "auto" and _names_volumes(labels, columns, store)
    )
    reader = (VolumeReader if has_volumes else ExportReader)(
        ImageCache(store, site_file.cache), findings, say
    )
    spare = targets.own_files(labels.sheet, store.names)
    if labels.by_headers:
        located = join_by_headers(labels.sheet, columns, reader.all_headers(spare), findings)
        if (error := labels.lacks_image_column) and not any(found.files for found in located):
            cause = f"{error} Without file names, the patients must match DICOM Patient IDs, and none does."
            return Inspection([Problem("error", error.shareable, [cause], None)])
    else:
        located = join_by_name(labels.sheet, columns.image or "", reader.store, spare, findings)
    samples = targets.samples(
        labels.sheet, [each for each in located if each.files or not each.row.may_be_total]
    )
    classes = targets.classes or ()
    headers = reader.headers([sample.name for sample in samples])
    listed = [sample for sample in samples if sample.name in headers]
    listed = wanted_views(listed, headers, site_file, images, cases, labels.by_headers, findings)
    samples = exams.with_exams(listed, headers, columns, findings)
    settled = reader.settle(images, [headers[sample.name] for sample in listed])
    entries = reader.fill([sample.name for sample in samples], settled)
    samples = targets.completed([s for s in samples if s.name in entries], entries, settled, reader)
    if cases.split != "by_id":
        # Labels that are still to be corrected decide nothing for good.
        record = record and all(problem.severity != "error" for problem in findings.problems())
        splits = splits_by_class(samples, targets.shown, site_file, site_column, record, findings)
        listed, samples = (
            [replace(each, split=splits.get(each.patient, each.split)) for each in group]
            for group in (listed, samples)
        )
    owned = {sample.name for sample in with_own_files(listed, headers, findings)}
    samples = _without_conflicting_copies([each for each in samples if each.name in owned], entries, findings)
    catalogued = None
    if samples:
        _check_coverage(samples, classes, task == "classification", site_file, findings)
        exams.check_level(samples, cases.level, columns, labels.by_headers, findings)
        if settled.kind == "mammogram":
            exams.check_completeness(samples, headers, findings)
            exams.check_sides(samples, headers, {name: each.side for name, each in entries.items()}, findings)
        catalogued = catalogue(samples, headers, classes, site_file, cases, findings)
    found = findings.problems()
    has_a_use = {sample.split for sample in samples} == {"test"} or any(s.split == "train" for s in samples)
    if all(problem.severity != "error" for problem in found) and not has_a_use:
        found.insert(0, Problem("error", "no usable image to train on", [], "Add some, or lower `shares`."))
    cached = reader.images([entries[sample.name] for sample in samples], settled)
    return Inspection(
        found,
        classes,
        samples,
        cached,
        catalogued,
        targets.targets(samples),
        targets.label_names,
        targets.shown,
    )


def _names_volumes(labels: LabelSheet, columns: Columns, store: ImageStore) -> bool:
    """Whether the first rows name NIfTI files, or folders where no file fits."""
    rows = [] if labels.by_headers else labels.sheet.rows[:_ROWS_TO_TELL]
    wanted = list(filter(None, (ImagePattern(columns.image or "").fill(row.cells) for row in rows)))
    found = [name for each in map(FileIndex(VolumeStore(store).names, wanted).find, wanted) for name in each]
    if not found or any(map(is_nifti, found)):
        return bool(found)
    return not any(map(FileIndex(store.names, wanted).find, wanted))


def passed(inspection: Inspection) -> Inspection:
    if errors := inspection.errors:
        raise DataError(
            "\n  - ".join(
                ["The site's data did not pass the check:", *(error.message() for error in errors)]
            ),
            f"its data did not pass the check ({'; '.join(error.summary for error in errors)}); "
            "`silonorm check` at the site names the causes",
        )
    return inspection


def _attempt(action: Callable[[], Result], fatal: list[Problem]) -> Result | None:
    try:
        return action()
    except StorageError:
        raise
    except DataError as error:
        fatal.append(Problem("error", error.shareable, [str(error)], None))
        return None


def _without_conflicting_copies(
    samples: list[Sample], entries: dict[str, Entry], findings: Findings
) -> list[Sample]:
    by_pixels: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        by_pixels[entries[sample.name].stored_digest].append(sample)
    dropped: set[str] = set()
    for copies in by_pixels.values():
        if len(copies) == 1:
            continue
        names = " = ".join(copy.name for copy in copies[:4]) + (" = …" if len(copies) > 4 else "")
        if len({(copy.split, copy.label) for copy in copies}) > 1:
            findings.add(problems.CONFLICTING_PIXELS, names)
            dropped.update(copy.name for copy in copies)
        else:
            findings.add(problems.DUPLICATE_PIXELS, names)
    return [sample for sample in samples if sample.name not in dropped]


def _check_coverage(
    samples: list[Sample], classes: tuple[str, ...], needs_each: bool, site_file: SiteFile, findings: Findings
) -> None:
    if len(classes) == 1 and needs_each:
        findings.add(problems.ONE_CLASS, repr(classes[0]))
    present = {(sample.split, sample.label) for sample in samples}
    filled = [split for split in SPLITS if any(split == other for other, _ in present)]
    for index, name in enumerate(classes if needs_each else ()):
        lacking = [split for split in filled if (split, index) not in present]
        if lacking:
            where = "" if lacking == filled else f" in {' or '.join(lacking)}"
            findings.add(problems.MISSING_CLASS, f"no image{where} is {name!r}")
    if filled == ["test"]:
        if site_file.shares.test < 1:
            findings.add(problems.ONLY_TESTS, None, len(samples))
        return
    for split in ("validation", "test"):
        if split not in filled and getattr(site_file.shares, split) > 0:
            findings.add(problems.EMPTY_SPLIT, split)


# Fills a site's catalogue from its sheet and headers, with the subgroups that are fit to leave.


# More make no subgroups. In a column of names or dates, some would also be shared by chance, and leave.
MAX_VALUES = 30
MAX_VALUE_LENGTH = 60

NOT_ALLOWED = Kind("warning", "subgroup{s} that `policy.subgroups` withholds", "List each there to give it")
NOT_FOUND = Kind(
    "warning",
    "subgroup{s} that neither sheet nor headers give, left out",
    f"Add a column of that name. The tags that are read are {', '.join(SUBGROUP_TAGS)}",
)
TOO_MANY_VALUES = Kind(
    "warning", f"subgroup{{s}} with over {MAX_VALUES} values, left out", "Sort the values into a few groups"
)
UNREADABLE_VALUE = Kind(
    "warning",
    "value{s} of a subgroup that cannot be read, taken as unknown",
    "Write ages in years, densities as A to D or 1 to 4, and sides as L or R",
)


def subgroup_columns(site_file: SiteFile, cases: CaseSettings) -> list[str]:
    allowed = (name for name in cases.subgroups if _is_allowed(name, site_file))
    return [heading for name in allowed for heading in characteristic_headings(name, site_file.columns)]


def catalogue(
    samples: Sequence[Sample],
    headers: Mapping[str, Header],
    classes: tuple[str, ...],
    site_file: SiteFile,
    cases: CaseSettings,
    findings: Findings,
) -> Catalogue:
    given, ages = {}, np.full(len(samples), np.nan)
    for name in cases.subgroups:
        if not _is_allowed(name, site_file):
            findings.add(NOT_ALLOWED, repr(name))
            continue
        columns, tag = characteristic_headings(name, site_file.columns), characteristic_tag(name)
        signed = {column for column in columns if any(each.row.cells.get(column) == "+" for each in samples)}
        texts = [_text(s, columns, signed) or headers[s.name].tags.get(tag or "", "") for s in samples]
        if values := _values(name, texts, samples, cases, findings):
            given[name] = np.array(values, dtype=str)
            if kind_of(name) == AGE:
                ages = np.array(list(map(cache(age_in_years), texts)))
    names, sides = (
        np.array([getattr(sample, key) for sample in samples], dtype=str) for key in ("name", "side")
    )
    patients, exams = (
        _as_typed(samples, key, getattr(site_file.columns, key)) for key in ("patient", "exam")
    )
    return Catalogue(classes, names, patients, exams, sides, given, ages)


def _as_typed(samples: Sequence[Sample], key: str, column: str | None) -> np.ndarray:
    """Each id in the first of its spellings in the sheet."""
    typed: dict[str, str] = {}
    ids = ((getattr(sample, key), sample.row.cells) for sample in samples)
    return np.array([typed.setdefault(id_, cells.get(column or "", id_)) for id_, cells in ids], dtype=str)


def _is_allowed(name: str, site_file: SiteFile) -> bool:
    allowed = list(map(kind_of, site_file.policy.subgroups))
    return allowed == ["any"] or kind_of(name) in allowed


def _text(sample: Sample, columns: Sequence[str], signed: Container[str]) -> str:
    """In a column that holds `+`, a `-` is no blank."""
    for column in columns:
        text = sample.row.cells.get(column, "")
        if column in signed and (text == "+" or is_minus(text)):
            return "positive" if text == "+" else "negative"
        if not is_blank(text):
            return text
    return ""


def _values(
    name: str, texts: list[str], samples: Sequence[Sample], cases: CaseSettings, findings: Findings
) -> list[str] | None:
    read = partial(standard_value, name, band_starts=cases.age_bands)
    places = {text: sample.row.place for text, sample in zip(texts[::-1], samples[::-1], strict=True)}
    standard = {text: read(text) for text in dict.fromkeys(texts)}
    for text in (text for text, value in standard.items() if value is None):
        findings.add(UNREADABLE_VALUE, f"{name} {text!r} ({places[text]})")
    distinct = set(filter(None, standard.values()))
    if not 0 < len(distinct) <= MAX_VALUES:
        findings.add(TOO_MANY_VALUES if distinct else NOT_FOUND, repr(name))
        return None
    patients = {sample.patient for sample in samples}
    notes = {value for value in distinct if len(value) > MAX_VALUE_LENGTH or is_a_note(value, patients)}
    return [OTHER if standard[text] in notes else standard[text] or "" for text in texts]
