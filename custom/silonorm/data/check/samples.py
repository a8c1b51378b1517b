"""Joins a site's label sheet to its files: one sample for each image that has a usable row."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from silonorm.data.check import problems
from silonorm.data.check.labels import fit_to_send, read_labels
from silonorm.data.check.problems import Findings, Kind
from silonorm.data.images.picture import Header, id_digest
from silonorm.data.images.store import FileIndex, ImagePattern, Listing, patient_in_name, shown
from silonorm.data.sheets import MissingColumns, Row, Sheet, read_sheets
from silonorm.data.site_file import Columns, Shares, SiteFile
from silonorm.data.spelling import (
    SIDE_NAMES,
    fold,
    heading_key,
    is_blank,
    is_blank_id,
    is_empty,
    label_key,
    named_sides,
    without_leading_zeros,
)
from silonorm.data.splits import SplitRecord, named_split, split_of

# Finds each row's files: by their names, or by the exam, patient and side in their DICOM headers.


_EXPECTED = "That is usual in a whole export"
NO_MATCH = Kind(
    "error",
    "row{s} that no DICOM header matches",
    "Add the files, or check that `columns.exam` holds the Accession Number or Study Instance UID, and "
    "`columns.patient` the Patient ID",
    True,
)
UNKNOWN_SIDE = Kind(
    "error",
    "row{s} without a side that can be read",
    "Write L, R or both, or say what a blank means, as in `blank: {side: both}`",
    True,
)
SHARED_EXAM = Kind(
    "error",
    "row{s} whose exam number is in the files of several patients",
    "Give `columns.exam` the Study Instance UID, or `columns.patient` the DICOM Patient ID",
    True,
)
NO_LATERALITY = Kind(
    "error", "image{s} whose header names no side", "Export them with Image Laterality or Laterality", True
)
OTHER_MODALITY = Kind("warning", "image{s} of another modality in a mammography exam, left out", _EXPECTED)
RAW_TWIN = Kind("warning", "raw image{s} (FOR PROCESSING) beside processed ones, left out", _EXPECTED)
UNUSED_COLUMN = Kind(
    "warning",
    "column{s} that may give the side or the exam, unused",
    "Name it as `columns.side` or `columns.exam`, or a row's label goes to all of its images",
)
_HEADINGS = {
    "side": ("side", "laterality", "breast", "breastside", "leftorrightbreast"),
    "exam": ("exam", "examid", "accession", "accessionnumber", "accessionno", "studyuid", "studyinstanceuid"),
}


class Located(NamedTuple):
    """A row, and the files that fit one image of it. A row of several images comes once for each."""

    row: Row
    wanted: str
    files: list[str]
    # What it means if there is no file.
    fault: Kind = problems.NO_FILE
    # From the header, where the sheet has no such column.
    patient: str | None = None


@dataclass(frozen=True)
class LabelSheet:
    sheet: Sheet
    by_headers: bool
    # The site file does not say how to join, so this is the likelier mistake if no header matches.
    lacks_image_column: MissingColumns | None = None


def read_labels_sheet(site_file: SiteFile, required: Sequence[str], optional: Sequence[str]) -> LabelSheet:
    """With these further columns. Rows are joined by name if the sheet has the files' names."""
    columns, stated = site_file.columns, site_file.columns.model_fields_set

    def read(in_name: Sequence[str], patient_is_optional: bool) -> Sheet:
        names = [*in_name, columns.patient, *required, columns.split, columns.exam, columns.side]
        names += [columns.view, columns.age, columns.density, columns.vendor]
        spare = [columns.patient] if columns.patient and patient_is_optional else []
        needed = [name for name in dict.fromkeys(names) if name and name not in spare]
        sheet = read_sheets(
            site_file.labels, site_file.worksheet, needed, [*spare, *optional], site_file.encoding
        )
        if columns.side and site_file.blank.side:
            fill_blanks(sheet.rows, columns.side, site_file.blank.side)
        return sheet

    missing = None
    if columns.image:
        in_name = ImagePattern(columns.image).columns
        try:
            # A patient who is part of the files' names need not be in the sheet.
            return LabelSheet(
                read(in_name, columns.patient in in_name and len(in_name) > 1), by_headers=False
            )
        except MissingColumns as error:
            if "image" in stated or columns.image not in error.names or not (columns.exam or columns.patient):
                raise
            if not (columns.exam or columns.side):
                if error.names != [columns.image]:
                    raise
                missing = error
    return LabelSheet(read((), bool(columns.exam) and "patient" not in stated), True, missing)


def fill_blanks(rows: Iterable[Row], column: str, meaning: str) -> None:
    for row in rows:
        if is_empty(row.cells[column]):
            row.cells[column] = meaning


def join_by_name(
    sheet: Sheet, image: str, store: Listing, spare: Collection[str], findings: Findings
) -> list[Located]:
    """`spare` files need no row."""
    pattern = ImagePattern(image)
    requests = [pattern.fill(row.cells) for row in sheet.rows]
    quoted = {pattern.fill(cells): row for row in sheet.rows for cells in row.inside}
    index = FileIndex(store.names, [*requests, *quoted])
    located = [
        Located(row, wanted, index.find(wanted) if wanted else [])
        for row, wanted in zip(sheet.rows, requests, strict=True)
    ]
    listed = {name for found in located for name in found.files}
    for wanted, row in quoted.items():
        if wanted and set(index.find(wanted)) - listed:
            findings.add(problems.SWALLOWED_ROW, f"{shown(wanted)} (the quote opens in {row.place})")
    for name in store.names:
        if name not in listed and name not in spare and store.holds_image(name):
            findings.add(problems.NO_ROW, name)
    return located


def join_by_headers(
    sheet: Sheet, columns: Columns, headers: Mapping[str, Header], findings: Findings
) -> list[Located]:
    column = columns.exam or columns.patient
    assert column
    index: dict[str | None, list[str]] = defaultdict(list)
    for name, header in headers.items():
        for key in set(header.exam_ids if columns.exam else [header.patient]) - {None}:
            index[key].append(name)

    def files_of(cells: Mapping[str, str]) -> list[str]:
        return index.get(id_digest(cells[column]), [])

    asked = dict.fromkeys(name for row in sheet.rows for name in files_of(row.cells))
    usable = standard_images(asked, headers, findings)
    located: list[Located] = []
    for row in sheet.rows:
        located += _images_of(row, [name for name in files_of(row.cells) if name in usable], columns, headers)
    listed = {name for found in located for name in found.files}
    for name, header in headers.items():
        if columns.side and name in usable and not header.side:
            findings.add(NO_LATERALITY, name)
        elif name not in listed and (name in usable or name not in asked):
            findings.add(problems.NO_ROW, name)
    for row in sheet.rows:
        for cells in row.inside:
            if set(files_of(cells)) - listed:
                findings.add(problems.SWALLOWED_ROW, f"{cells[column]} (the quote opens in {row.place})")
    for heading in sheet.headings:
        if any(
            not getattr(columns, key) and heading_key(heading) in known for key, known in _HEADINGS.items()
        ):
            findings.add(UNUSED_COLUMN, repr(heading))
    return located


def standard_images(names: Collection[str], headers: Mapping[str, Header], findings: Findings) -> set[str]:
    """An export holds all that a visit produced, and no row can leave a part of it out."""
    is_mammography = 2 * len({headers[name].exam for name in names if headers[name].is_mammogram}) > len(
        {headers[name].exam for name in names}
    )
    processed = {
        (headers[name].exam, headers[name].side) for name in names if not headers[name].for_processing
    }
    usable = set()
    for name in names:
        header = headers[name]
        if is_mammography and header.other_modality:
            findings.add(OTHER_MODALITY, name)
        elif header.for_processing and (header.exam, header.side) in processed:
            findings.add(RAW_TWIN, name)
        else:
            usable.add(name)
    return usable


def _images_of(
    row: Row, files: list[str], columns: Columns, headers: Mapping[str, Header]
) -> Iterator[Located]:
    wanted, fault = row.cells[columns.exam or columns.patient or ""], NO_MATCH
    typed_patient = row.cells.get(columns.patient or "")
    if len(patients := {headers[name].patient for name in files} - {None}) > 1:
        own = id_digest(typed_patient or "")
        files, fault = (
            [name for name in files if own in patients and headers[name].patient == own],
            SHARED_EXAM,
        )
    if columns.side:
        sides = named_sides(row.cells[columns.side])
        fault = UNKNOWN_SIDE if not sides else NO_MATCH if files else fault
        files = [name for name in files if headers[name].side in sides]
        wanted += f", {SIDE_NAMES[sides[0]] if len(sides) == 1 else repr(row.cells[columns.side])}"
    if not files:
        yield Located(row, wanted, [], fault)
    for name in files:
        from_header = columns.patient and typed_patient is None
        yield Located(row, wanted, [name], patient=headers[name].patient or "" if from_header else None)


# Joins a site's label sheet to its files: one sample for each image that has a usable row.


@dataclass(frozen=True, slots=True)
class Sample:
    name: str
    patient: str
    label: int
    split: str
    row: Row = field(compare=False)
    # Empty where they are not known.
    exam: str = ""
    side: str = ""
    # Where the sheet does not say the split, the shares that decide it. Until `splits_by_class`, the id does.
    shares: Shares | None = field(default=None, compare=False)


def find_samples(
    site_file: SiteFile,
    sheet: Sheet,
    located: list[Located],
    classes: tuple[str, ...] | None,
    findings: Findings,
) -> tuple[list[Sample], tuple[str, ...]]:
    """The samples in the order of their files' names, and the classes that their labels index."""
    columns = site_file.columns
    rows = {id(found.row): found.row for found in located}
    if site_file.blank.label:
        # A `-` or an `NA` that is listed has a meaning of its own.
        listed = set(
            map(label_key, chain(classes or (), site_file.ignore, *(site_file.classes or {}).values()))
        )
        unlisted = (row for row in rows.values() if label_key(row.cells[columns.label]) not in listed)
        fill_blanks(unlisted, columns.label, site_file.blank.label)
    labelling = read_labels(list(rows.values()), site_file, classes, findings)
    if len(labelling.classes) > problems.MAX_CLASSES:
        findings.add(problems.TOO_MANY_CLASSES, None, len(labelling.classes))
        return [], ()

    def label_of(row: Row) -> int | None:
        return labelling.index(row.cells[columns.label])

    ignored = (found for found in located if label_of(found.row) is None and len(found.files) == 1)
    unused = {found.files[0]: found.row for found in ignored if not is_blank(found.row.cells[columns.label])}
    samples = samples_of(site_file, sheet, located, label_of, findings, unused)
    is_listed = bool(classes or site_file.classes)
    _check_encoding(located, [s.row.cells[columns.label] for s in samples if is_listed], findings)
    if is_listed:
        return samples, labelling.classes

    # The sheet's own labels make the classes, so a row that is left out must not add one.
    fit = fit_to_send([(sample.patient, sample.row) for sample in samples], columns.label, findings)
    kept = {old: new for new, old in enumerate(i for i, name in enumerate(labelling.classes) if name in fit)}
    samples = [replace(sample, label=kept[sample.label]) for sample in samples if sample.label in kept]
    return samples, tuple(labelling.classes[old] for old in kept)


def samples_of(
    site_file: SiteFile,
    sheet: Sheet,
    located: list[Located],
    label_of: Callable[[Row], int | None],
    findings: Findings,
    unused: Mapping[str, Row] | None = None,
) -> list[Sample]:
    """Rows without a label are passed over. `unused` holds those that contradict their file's others."""
    by_file: dict[str, list[Sample]] = defaultdict(list)
    for found in located:
        row, wanted, files = found[:3]
        if (label := label_of(row)) is None:
            continue
        if not files:
            findings.add(found.fault, f"{shown(wanted) or 'no name'} ({row.place})")
        elif len(files) > 1:
            case = f"{shown(wanted)} ({row.place}) fits {files[0]} and {files[1]}"
            findings.add(problems.AMBIGUOUS_FILE, case)
        elif sample := _sample(site_file, found, label, findings):
            by_file[sample.name].append(sample)

    if site_file.columns.split is None and "split" in map(heading_key, sheet.headings):
        findings.add(problems.UNUSED_SPLIT, "'split'")
    _check_patients([sample for samples in by_file.values() for sample in samples], site_file, findings)
    agreed = (
        same[0] for name, same in sorted(by_file.items()) if _agree(same, (unused or {}).get(name), findings)
    )
    return _with_validation(list(agreed), site_file)


def _check_encoding(located: list[Located], matched_labels: list[str], findings: Findings) -> None:
    """A row's guessed encoding is proven where text outside ASCII matches a file's name or a listed class."""
    proven = {label for label in matched_labels if not label.isascii()}
    unproven = (
        row
        for row, wanted, files, *_ in located
        if proven.isdisjoint(row.doubtful) and (wanted.isascii() or not files)
    )
    for text in dict.fromkeys(text for row in unproven for text in row.doubtful):
        findings.add(problems.GUESSED_ENCODING, repr(text))


def _sample(site_file: SiteFile, found: Located, label: int, findings: Findings) -> Sample | None:
    columns, (row, wanted, [name], *_) = site_file.columns, found
    if found.patient is not None:
        patient = found.patient
    elif columns.patient is None:
        patient = fold(row.cells[columns.exam]) if columns.exam else name
    elif columns.patient in row.cells:
        patient = fold(row.cells[columns.patient])
    else:
        patient = patient_in_name(wanted, name)
    if is_blank_id(patient):
        findings.add_once(problems.NO_PATIENT, row.place)
        return None
    if columns.split is None:
        return Sample(name, patient, label, split_of(patient, site_file.shares), row, shares=site_file.shares)
    if split := named_split(row.cells[columns.split]):
        return Sample(name, patient, label, split, row)
    findings.add_once(problems.UNKNOWN_SPLIT, f"{row.cells[columns.split]!r} ({row.place})")
    return None


def _agree(same_file: list[Sample], unused: Row | None, findings: Findings) -> bool:
    """`unused` is a further row for this file whose label is ignored or unknown."""
    first, *repeats = same_file
    if unused or any(repeat != first for repeat in repeats):
        rows = [sample.row for sample in same_file[:4]] + ([unused] if unused else [])
        findings.add(problems.CONFLICTING_ROWS, f"{first.name} ({', '.join(row.place for row in rows)})")
        return False
    for repeat in repeats:
        case = f"{first.name} ({repeat.row.place} repeats {first.row.place})"
        findings.add_once(problems.DUPLICATE_ROW, case, repeat.row.place)
    return True


def _check_patients(samples: list[Sample], site_file: SiteFile, findings: Findings) -> None:
    splits: dict[str, dict[str, Row]] = defaultdict(dict)
    spellings: dict[str, set[str]] = defaultdict(set)
    for sample in samples:
        splits[sample.patient].setdefault(sample.split, sample.row)
        spellings[without_leading_zeros(sample.patient)].add(sample.patient)

    def typed(patient: str) -> str:
        return next(iter(splits[patient].values())).cells.get(site_file.columns.patient or "", patient)

    images = len({sample.name for sample in samples})
    if images > 1 and len(splits) == 1:
        findings.add(problems.ONE_PATIENT, repr(typed(samples[0].patient)), images)
        return
    if images > 1 and len(splits) >= images:
        findings.add(problems.UNGROUPED, None, images)
    for patient, rows in splits.items():
        if len(rows) > 1:
            places = ", ".join(f"{split} in {row.place}" for split, row in rows.items())
            findings.add(problems.LEAKED_PATIENT, f"{typed(patient)} ({places})")
    for ids in spellings.values():
        if len(ids) > 1:
            findings.add(problems.SIMILAR_PATIENTS, " and ".join(sorted(ids)))


def _with_validation(samples: list[Sample], site_file: SiteFile) -> list[Sample]:
    """A sheet that names only training and test patients gives some of the former."""
    if site_file.columns.split is None or any(sample.split == "validation" for sample in samples):
        return samples
    shares = Shares(validation=site_file.shares.validation, test=0)
    return [
        replace(sample, split=split_of(sample.patient, shares), shares=shares)
        if sample.split == "train"
        else sample
        for sample in samples
    ]


def splits_by_class(
    samples: list[Sample],
    shown: Callable[[Sample], Collection[int]],
    site_file: SiteFile,
    site_column: str | None,
    record: bool,
    findings: Findings,
) -> dict[str, str]:
    """Of the patients whose split the sheet leaves open. Each counts for the rarest class that she shows."""
    free = [sample for sample in samples if sample.shares]
    shares = free[0].shares if free else None
    if shares is None or shares.test == 1 or shares.test == shares.validation == 0:
        return {}
    classes: dict[str, set[tuple[str, int]]] = defaultdict(set)
    for sample in free:
        site = fold(sample.row.cells[site_column]) if site_column else ""
        classes[sample.patient].update((site, place) for place in shown(sample) or [-1])
    sizes = Counter(name for own in classes.values() for name in own)
    rarest = {patient: min(own, key=lambda name: (sizes[name], name)) for patient, own in classes.items()}
    book = SplitRecord(site_file)
    if book.path is None:
        findings.add(problems.UNRECORDED, None, len(rarest))
    return book.deal(rarest, shares, record)
