"""Checks all of a site's data at once, and fills the cache on the way. What passes is what training takes."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from silonorm.core.errors import DataError
from silonorm.core.files import StorageError
from silonorm.core.process import Say
from silonorm.data.case import Case, Catalogue, DataSpec
from silonorm.data.check import exams, problems, rows
from silonorm.data.check.label_columns import LabelColumns
from silonorm.data.check.labels import ClassLabels, TargetReader
from silonorm.data.check.mask_files import MaskFiles
from silonorm.data.check.problems import Findings, Problem
from silonorm.data.check.reading import ExportReader, view_columns, wanted_views
from silonorm.data.dataset import SiteData, Split
from silonorm.data.images.reader import READERS, VOLUMES, CachedImages, Entry, Listing
from silonorm.data.images.store import FileIndex, ImagePattern, ImageStore, is_nifti
from silonorm.data.site_file import Columns, Shares, SiteFile
from silonorm.data.splits import SPLITS, SplitRecord
from silonorm.nn.inputs import InputSpec

Result = TypeVar("Result")

_TARGET_READERS = {"classification": ClassLabels, "multilabel": LabelColumns, "segmentation": MaskFiles}
_ROWS_TO_TELL = 20


@dataclass(frozen=True)
class Inspection:
    problems: list[Problem]
    classes: tuple[str, ...] = ()
    # The usable ones. Case i is row i of `images`.
    cases: Sequence[Case] = ()
    images: CachedImages | None = None
    catalogue: Catalogue | None = None
    # By case, where its label is not its target. The labels index `label_names`.
    targets: Any = None
    label_names: tuple[str, ...] = ()
    shown: Callable[[Case], Collection[int]] = lambda case: [case.label]

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    def counts(self, split: str | None = None) -> dict[str, int]:
        """The images that show each class."""
        held = Counter(place for case in self._in(split) for place in self.shown(case))
        return {name: held[place] for place, name in enumerate(self.classes)}

    def patients(self, split: str | None = None) -> int:
        return len({case.patient for case in self._in(split)})

    def exams(self, split: str | None = None) -> int:
        """Those that a sheet or a header names."""
        return len({(case.patient, case.exam) for case in self._in(split) if case.exam})

    def _in(self, split: str | None) -> list[Case]:
        return [case for case in self.cases if split in (None, case.split)]

    def as_json(self, examples: int | None) -> dict[str, Any]:
        """`examples` is how many files or rows each message may name; None names all."""
        return {
            "ok": not self.errors,
            "images": len(self.cases),
            "patients": self.patients(),
            **({"exams": exams} if (exams := self.exams()) else {}),
            "classes": self.counts(),
            "problems": [{"severity": p.severity, "message": p.message(examples)} for p in self.problems],
        }


def check_site(
    site_file: SiteFile, spec: DataSpec, progress: Say | None = None, record: bool = True
) -> Inspection:
    """Never raises for a problem in the data. A mere check does not `record` the splits."""
    settings, columns, findings = spec.evaluation, site_file.columns, Findings(site_file.skip_unusable)
    if settings.split == "all_test" and not site_file.states_its_splits:
        site_file = site_file.model_copy(update={"shares": Shares(validation=0, test=1)})
    targets = _target_reader(spec, columns)(site_file, spec.classes, findings)
    variables = exams.subgroup_columns(site_file, settings)
    required, optional = targets.columns()
    required += filter(None, [spec.site_column])
    optional += chain(*variables.values(), view_columns(site_file, settings))

    fatal: list[Problem] = []
    own_folders = [folder for folder in (site_file.cache, site_file.output) if folder]
    store = _attempt(lambda: ImageStore(site_file.images, own_folders), fatal)
    labels = _attempt(lambda: rows.read_label_sheet(site_file, required, optional), fatal)
    if store is None or labels is None:
        return Inspection(fatal)
    sheet, by_headers, lacking = labels
    for text in sheet.garbled:
        findings.add_once(problems.GARBLED, repr(text))

    # From rows to cases.
    has_volumes = spec.images.kind == "auto" and _names_volumes(labels, columns, store)
    form = VOLUMES if has_volumes else READERS[spec.images.kind]
    reader = ExportReader(store, site_file.cache, form, findings, progress or (lambda line: None))
    spare = targets.own_files(sheet, store.names)
    if by_headers:
        located = rows.join_by_headers(sheet, columns, reader.all_headers(spare), findings)
    else:
        located = rows.join_by_name(sheet, columns.image or "", reader.listing, spare, findings)
    if lacking and not any(found.files for found in located):
        cause = f"{lacking} Without file names, the patients must match DICOM Patient IDs, and none does."
        return Inspection([Problem("error", lacking.shareable, [cause])])
    listed = targets.cases(sheet, [found for found in located if found.files or not found.row.may_be_total])

    # Their headers, pixels and targets.
    headers = reader.headers([case.name for case in listed])
    listed = [case for case in listed if case.name in headers]
    listed = wanted_views(listed, headers, site_file, spec.images, settings, by_headers, findings)
    cases = exams.described(listed, headers, columns, variables, findings)
    settled = reader.settle(spec.images, [headers[case.name] for case in listed])
    entries = reader.fill([case.name for case in cases], settled)
    cases = targets.completed([case for case in cases if case.name in entries], entries, settled, reader)

    # Their splits, and what would leak across them.
    if settings.split != "by_id":
        splits = _splits_by_class(cases, targets, spec, record)
        listed, cases = (
            [replace(case, split=splits.get(case.patient, case.split)) for case in group]
            for group in (listed, cases)
        )
    wrong = exams.misattributed(listed, headers, findings)
    cases = _without_conflicting_copies([c for c in cases if c.name not in wrong], entries, findings)

    classes, catalogue = targets.classes or (), None
    filled = [split for split in SPLITS if any(case.split == split for case in cases)]
    if cases:
        targets.check_coverage(cases, filled)
        _check_splits(filled, len(cases), site_file.shares, findings)
        exams.check_level(cases, settings.level, columns, by_headers, findings)
        if settled.kind == "mammogram":
            exams.check_mammograms(cases, headers, {name: e.side for name, e in entries.items()}, findings)
        catalogue = exams.catalogue(cases, classes, columns, settings, findings)
    found = findings.problems()
    if "train" not in filled and filled != ["test"] and not findings.has_errors():
        found.insert(0, Problem("error", "no usable image to train on", [], "Add some, or lower `shares`."))
    images = reader.images([entries[case.name] for case in cases], settled)
    return Inspection(
        found, classes, cases, images, catalogue, targets.targets(cases), targets.label_names, targets.shown
    )


def passed(inspection: Inspection) -> Inspection:
    if errors := inspection.errors:
        raise DataError(
            "\n  - ".join(["The site's data did not pass the check:", *map(Problem.message, errors)]),
            f"its data did not pass the check ({'; '.join(error.summary for error in errors)}); "
            "`silonorm check` at the site names the causes",
        )
    return inspection


def load_site_data(site_file: SiteFile, spec: DataSpec, progress: Say | None = None) -> SiteData:
    """Raises `DataError` if the check finds an error."""
    found = passed(check_site(site_file, spec, progress))
    cases, images, classes, names = found.cases, found.images, found.classes, found.label_names
    assert images is not None
    for problem in found.problems:
        if problems.GARBLED.remedy in (problem.remedy or ""):
            # The log may be forwarded, so it gets the count and none of the values.
            logging.getLogger(__name__).warning("The label sheet has %s. %s", problem.summary, problem.remedy)
    if len(names) < 2:
        raise DataError(
            f"The label sheet has one class only, {classes[0]!r}. List all under `classes`.",
            "its label sheet has one class only, and the study lists no classes",
        )
    labels = np.array([case.label for case in cases], np.int64)
    patients = np.unique([case.patient for case in cases], return_inverse=True)[1]
    patches = images.patches(found.targets)
    whole = Split(images, np.arange(len(cases)), labels, patients, found.catalogue, found.targets, patches)
    train, validation, test = (whole.subset(np.flatnonzero([c.split == s for c in cases])) for s in SPLITS)
    shape, sites = InputSpec.of(images.shape), np.array(list(map(spec.site_of, cases)))
    return SiteData(train, validation, test, classes, shape, images.settled, names, sites)


def _target_reader(spec: DataSpec, columns: Columns) -> type[TargetReader]:
    if spec.task:
        return _TARGET_READERS[spec.task]
    if columns.mask:
        return MaskFiles
    return LabelColumns if columns.labels else ClassLabels


def _attempt(action: Callable[[], Result], fatal: list[Problem]) -> Result | None:
    try:
        return action()
    except StorageError:
        raise
    except DataError as error:
        fatal.append(Problem("error", error.shareable, [str(error)]))
        return None


def _names_volumes(labels: rows.LabelSheet, columns: Columns, store: ImageStore) -> bool:
    """Whether the first rows name NIfTI files, or folders where no file fits."""
    first = [] if labels.by_headers else labels.sheet.rows[:_ROWS_TO_TELL]
    wanted = list(filter(None, (ImagePattern(columns.image or "").fill(row.cells) for row in first)))
    volumes = FileIndex(Listing(store, VOLUMES).names, wanted)
    found = [name for each in wanted for name in volumes.find(each)]
    if not found or any(map(is_nifti, found)):
        return bool(found)
    return not any(map(FileIndex(store.names, wanted).find, wanted))


def _splits_by_class(
    cases: list[Case], targets: TargetReader, spec: DataSpec, record: bool
) -> dict[str, str]:
    """Of the patients whose split the sheet leaves open. Each counts for the rarest class that she shows."""
    free = [case for case in cases if case.shares]
    shares = free[0].shares if free else None
    if shares is None or shares.test == 1 or shares.test == shares.validation == 0:
        return {}
    classes: dict[str, set[tuple[str, int]]] = defaultdict(set)
    for case in free:
        classes[case.patient].update((spec.site_of(case), place) for place in targets.shown(case) or [-1])
    sizes = Counter(name for own in classes.values() for name in own)
    rarest = {patient: min(own, key=lambda name: (sizes[name], name)) for patient, own in classes.items()}
    book = SplitRecord(targets.site_file)
    if book.path is None:
        targets.findings.add(problems.UNRECORDED, None, len(rarest))
    # Labels that are still to be corrected decide nothing for good.
    return book.deal(rarest, shares, record and not targets.findings.has_errors())


def _without_conflicting_copies(
    cases: list[Case], entries: Mapping[str, Entry], findings: Findings
) -> list[Case]:
    by_pixels: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        by_pixels[entries[case.name].stored_digest].append(case)
    dropped: set[str] = set()
    for copies in by_pixels.values():
        names = " = ".join(copy.name for copy in copies[:4]) + (" = …" if len(copies) > 4 else "")
        if len({(copy.split, copy.label) for copy in copies}) > 1:
            findings.add(problems.CONFLICTING_PIXELS, names)
            dropped.update(copy.name for copy in copies)
        elif len(copies) > 1:
            findings.add(problems.DUPLICATE_PIXELS, names)
    return [case for case in cases if case.name not in dropped]


def _check_splits(filled: list[str], images: int, shares: Shares, findings: Findings) -> None:
    if filled != ["test"]:
        for split in ("validation", "test"):
            if split not in filled and getattr(shares, split) > 0:
                findings.add(problems.EMPTY_SPLIT, split)
    elif shares.test < 1:
        findings.add(problems.ONLY_TESTS, None, images)
