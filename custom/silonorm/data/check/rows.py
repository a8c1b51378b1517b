"""From the rows of a site's label sheet to its cases: one for each image that has a usable row.

A row finds its files by their names, or else by the exam, patient and side in their DICOM headers.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from silonorm.data import spelling
from silonorm.data.case import Case
from silonorm.data.check import problems
from silonorm.data.check.problems import Fault, Findings
from silonorm.data.images.picture import Header, id_digest
from silonorm.data.images.reader import Listing
from silonorm.data.images.store import FileIndex, ImagePattern, patient_in_name, shown
from silonorm.data.sheets import Row, Sheet, SheetError, read_sheets
from silonorm.data.site_file import Columns, Shares, SiteFile
from silonorm.data.spelling import fold, heading_key
from silonorm.data.splits import named_split, split_of

_HEADINGS = {
    "side": ("side", "laterality", "breast", "breastside", "leftorrightbreast"),
    "exam": ("exam", "examid", "accession", "accessionnumber", "accessionno", "studyuid", "studyinstanceuid"),
}


class LabelSheet(NamedTuple):
    sheet: Sheet
    by_headers: bool
    # The site file does not say how to join, so this is the likelier mistake if no header matches.
    lacks_image_column: SheetError | None = None


class Located(NamedTuple):
    """A row, and the files that fit one image of it. A row of several images comes once for each."""

    row: Row
    wanted: str
    files: list[str]
    # What it means if there is no file.
    fault: Fault = problems.NO_FILE
    # From the header, where the sheet has no such column.
    patient: str | None = None


def read_label_sheet(site_file: SiteFile, required: Sequence[str], optional: Sequence[str]) -> LabelSheet:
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

    lacking = None
    if columns.image:
        in_name = ImagePattern(columns.image).columns
        try:
            # A patient who is part of the files' names need not be in the sheet.
            return LabelSheet(read(in_name, columns.patient in in_name and len(in_name) > 1), False)
        except SheetError as error:
            lacking = None if columns.exam or columns.side else error
            missing = error.missing_columns
            could_use_headers = "image" not in stated and (columns.exam or columns.patient)
            if not could_use_headers or columns.image not in missing or (lacking and len(missing) > 1):
                raise
    return LabelSheet(read((), bool(columns.exam) and "patient" not in stated), True, lacking)


def fill_blanks(rows: Iterable[Row], column: str, meaning: str) -> None:
    for row in rows:
        if spelling.is_empty(row.cells[column]):
            row.cells[column] = meaning


def join_by_name(
    sheet: Sheet, image: str, listing: Listing, spare: Collection[str], findings: Findings
) -> list[Located]:
    """`spare` files need no row."""
    pattern = ImagePattern(image)
    requests = {row: pattern.fill(row.cells) for row in sheet.rows}
    quoted = {pattern.fill(cells): row for row in sheet.rows for cells in row.inside}
    index = FileIndex(listing.names, [*requests.values(), *quoted])
    located = [Located(row, wanted, index.find(wanted) if wanted else []) for row, wanted in requests.items()]
    listed = {name for found in located for name in found.files}
    for wanted, row in quoted.items():
        if wanted and set(index.find(wanted)) - listed:
            findings.add(problems.SWALLOWED_ROW, f"{shown(wanted)} (the quote opens in {row.place})")
    for name in listing.names:
        if name not in listed and name not in spare and listing.holds_image(name):
            findings.add(problems.NO_ROW, name)
    return located


def join_by_headers(
    sheet: Sheet, columns: Columns, headers: Mapping[str, Header], findings: Findings
) -> list[Located]:
    column = columns.exam or columns.patient or ""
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
        files = [name for name in files_of(row.cells) if name in usable]
        located += _images_of(Located(row, row.cells[column], files, problems.NO_MATCH), columns, headers)
    listed = {name for found in located for name in found.files}
    for name, header in headers.items():
        if columns.side and name in usable and not header.side:
            findings.add(problems.NO_LATERALITY, name)
        elif name not in listed and (name in usable or name not in asked):
            findings.add(problems.NO_ROW, name)
    for row in sheet.rows:
        for cells in row.inside:
            if set(files_of(cells)) - listed:
                findings.add(problems.SWALLOWED_ROW, f"{cells[column]} (the quote opens in {row.place})")
    unused = {heading for key, known in _HEADINGS.items() if not getattr(columns, key) for heading in known}
    for heading in sheet.headings:
        if heading_key(heading) in unused:
            findings.add(problems.UNUSED_COLUMN, repr(heading))
    return located


def standard_images(names: Collection[str], headers: Mapping[str, Header], findings: Findings) -> set[str]:
    """An export holds all that a visit produced, and no row can leave a part of it out."""
    own = {name: headers[name] for name in names}
    with_mammograms = {header.exam for header in own.values() if header.is_mammogram}
    is_mammography = 2 * len(with_mammograms) > len({header.exam for header in own.values()})
    processed = {(header.exam, header.side) for header in own.values() if not header.for_processing}
    usable = set()
    for name, header in own.items():
        if is_mammography and header.other_modality:
            findings.add(problems.BESIDE_MAMMOGRAMS, name)
        elif header.for_processing and (header.exam, header.side) in processed:
            findings.add(problems.RAW_TWIN, name)
        else:
            usable.add(name)
    return usable


def _images_of(exam: Located, columns: Columns, headers: Mapping[str, Header]) -> Iterator[Located]:
    """Those of an exam's files that are of the row's patient and side."""
    row, wanted, files, fault, _ = exam
    typed_patient = row.cells.get(columns.patient or "")
    if len({headers[name].patient for name in files} - {None}) > 1:
        own, fault = id_digest(typed_patient or ""), problems.SHARED_EXAM
        files = [name for name in files if own and headers[name].patient == own]
    if columns.side:
        sides = spelling.named_sides(row.cells[columns.side])
        if files or not sides:
            fault = problems.NO_MATCH if sides else problems.UNKNOWN_SIDE
        files = [name for name in files if headers[name].side in sides]
        wanted += f", {spelling.SIDE_NAMES[sides[0]] if len(sides) == 1 else repr(row.cells[columns.side])}"
    if not files:
        yield Located(row, wanted, [], fault)
    from_header = columns.patient and typed_patient is None
    for name in files:
        yield Located(row, wanted, [name], patient=(headers[name].patient or "") if from_header else None)


def cases_of(
    site_file: SiteFile,
    sheet: Sheet,
    located: list[Located],
    label_of: Callable[[Row], int | None],
    findings: Findings,
    unused: Mapping[str, Row] | None = None,
) -> list[Case]:
    """In the order of their files' names. Rows without a label are passed over.

    `unused` holds, by file, a row whose label is ignored or unknown. It contradicts the file's other rows.
    """
    by_file: dict[str, list[Case]] = defaultdict(list)
    for found in located:
        row, wanted, files = found[:3]
        if (label := label_of(row)) is None:
            continue
        if not files:
            findings.add(found.fault, f"{shown(wanted) or 'no name'} ({row.place})")
        elif len(files) > 1:
            example = f"{shown(wanted)} ({row.place}) fits {files[0]} and {files[1]}"
            findings.add(problems.AMBIGUOUS_FILE, example)
        elif case := _case(site_file, found, label, findings):
            by_file[case.name].append(case)

    columns, unused = site_file.columns, unused or {}
    if columns.split is None and "split" in map(heading_key, sheet.headings):
        findings.add(problems.UNUSED_SPLIT, "'split'")
    _check_patients([case for same in by_file.values() for case in same], columns, findings)
    cases = [same[0] for name, same in sorted(by_file.items()) if _agree(same, unused.get(name), findings)]
    if columns.split is None or any(case.split == "validation" for case in cases):
        return cases
    # A sheet that names only training and test patients gives some of the former to validation.
    shares = Shares(validation=site_file.shares.validation, test=0)
    return [
        replace(case, split=split_of(case.patient, shares), shares=shares) if case.split == "train" else case
        for case in cases
    ]


def _case(site_file: SiteFile, found: Located, label: int, findings: Findings) -> Case | None:
    columns, (row, wanted, [name], *_) = site_file.columns, found
    if found.patient is not None:
        patient = found.patient
    elif columns.patient is None:
        patient = fold(row.cells[columns.exam]) if columns.exam else name
    elif columns.patient in row.cells:
        patient = fold(row.cells[columns.patient])
    else:
        patient = patient_in_name(wanted, name)
    if spelling.is_blank_id(patient):
        findings.add_once(problems.NO_PATIENT, row.place)
        return None
    split = named_split(row.cells[columns.split]) if columns.split else split_of(patient, site_file.shares)
    if split is None:
        findings.add_once(problems.UNKNOWN_SPLIT, f"{row.cells[columns.split or '']!r} ({row.place})")
        return None
    shares = None if columns.split else site_file.shares
    return Case((name,), patient=patient, label=label, split=split, row=row, shares=shares)


def _agree(same_file: list[Case], unused: Row | None, findings: Findings) -> bool:
    first, *repeats = same_file
    if unused or any(repeat != first for repeat in repeats):
        rows = [case.row for case in same_file[:4]] + ([unused] if unused else [])
        findings.add(problems.CONFLICTING_ROWS, f"{first.name} ({', '.join(row.place for row in rows)})")
        return False
    for repeat in repeats:
        example = f"{first.name} ({repeat.row.place} repeats {first.row.place})"
        findings.add_once(problems.DUPLICATE_ROW, example, repeat.row.place)
    return True


def _check_patients(cases: list[Case], columns: Columns, findings: Findings) -> None:
    splits: dict[str, dict[str, Row]] = defaultdict(dict)
    spellings: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        splits[case.patient].setdefault(case.split, case.row)
        spellings[spelling.without_leading_zeros(case.patient)].add(case.patient)

    def typed(patient: str) -> str:
        return next(iter(splits[patient].values())).cells.get(columns.patient or "", patient)

    images = len({case.name for case in cases})
    if images > 1 and len(splits) == 1:
        findings.add(problems.ONE_PATIENT, repr(typed(cases[0].patient)), images)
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
