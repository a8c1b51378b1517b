"""Finds each row's files: by their names, or by the exam, patient and side in their DICOM headers."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from silonorm.data.checks import problems
from silonorm.data.checks.problems import Findings, Kind
from silonorm.data.images.identifiers import id_digest
from silonorm.data.images.names import FileIndex, ImagePattern, shown
from silonorm.data.images.picture import Header
from silonorm.data.images.store import Listing
from silonorm.data.sheets.label_sheet import MissingColumns, Row, Sheet, read_sheets
from silonorm.data.sides import SIDE_NAMES, named_sides
from silonorm.data.site_file import Columns, SiteFile
from silonorm.data.spelling import heading_key, is_empty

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


def by_name(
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


def by_headers(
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
