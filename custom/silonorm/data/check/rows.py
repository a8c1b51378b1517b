"""From a label sheet's rows to cases. A row finds its files by name, or else by their DICOM headers."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from silonorm.data import spelling
from silonorm.data.case import Case
from silonorm.data.check import problems
from silonorm.data.check.problems import Fault, Findings
from silonorm.data.images.picture import Header, id_digest
from silonorm.data.images.reader import Listing
from silonorm.data.images.store import FileIndex, ImagePattern, patient_in_name, shown
from silonorm.data.sheets import Row, Sheet, SheetError, read_sheets
from silonorm.data.site_file import SiteFile
from silonorm.data.spelling import fold, group_by, heading_key
from silonorm.data.splits import named_split

Headers = Mapping[str, Header]
Names = Sequence[str]

_HEADINGS = {
    "side": ("side", "laterality", "breast", "breastside", "leftorrightbreast"),
    "exam": ("exam", "examid", "accession", "accessionnumber", "accessionno", "studyuid", "studyinstanceuid"),
}
# What the Latin code pages of Windows agree on, so that `bénin` is no guess. Other scripts have no a to z.
_ACCENTS = "[áäçéëíîóôöúüß]+"
_UNAMBIGUOUS = re.compile(f"(?i)(?<=[a-z]){_ACCENTS}|{_ACCENTS}(?=[a-z])|[’–°\xa0]")


class Located(NamedTuple):
    """A row, and the files that fit one image of it. A row of several images comes once for each."""

    row: Row
    wanted: str
    files: list[str]
    # What it means if there is no file.
    fault: Fault = problems.NO_FILE
    # From the header, where the sheet has no such column.
    patient: str | None = None


class LabelSheet:
    """A join sets `located`, from which `cases` makes one case for each image that has a usable row."""

    def __init__(self, site_file: SiteFile, required: Names, optional: Names, findings: Findings) -> None:
        columns, stated = site_file.columns, site_file.columns.model_fields_set
        self._columns, self._findings = columns, findings

        def read(in_name: Names, patient_is_optional: bool) -> Sheet:
            names = [*in_name, columns.patient, *required, columns.split, columns.exam, columns.side]
            names += [columns.view, columns.age, columns.density, columns.vendor]
            spare = [columns.patient] if columns.patient and patient_is_optional else []
            needed = [name for name in dict.fromkeys(names) if name and name not in spare]
            return read_sheets(site_file, needed, [*spare, *optional])

        # Where the site file does not say how to join, this is the likelier mistake if no header matches.
        self.lacks_image_column: SheetError | None = None
        by_name = None
        if columns.image:
            in_name = ImagePattern(columns.image).columns
            try:
                # A patient who is part of the files' names need not be in the sheet.
                by_name = read(in_name, columns.patient in in_name and len(in_name) > 1)
            except SheetError as error:
                self.lacks_image_column = lacking = None if columns.exam or columns.side else error
                missing = error.missing_columns
                could_use_headers = "image" not in stated and (columns.exam or columns.patient)
                if not could_use_headers or columns.image not in missing or (lacking and len(missing) > 1):
                    raise
        self.by_headers = by_name is None
        patient_in_headers = bool(columns.exam) and "patient" not in stated
        self.rows, self.headings, garbled = by_name or read((), patient_in_headers)
        for text in garbled:
            findings.add(problems.GARBLED, repr(text))
        # These must not name a class.
        self.garbled = {text for text in garbled if not _UNAMBIGUOUS.sub("", text).isascii()}
        if columns.side and site_file.blank.side:
            fill_blanks(self.rows, columns.side, site_file.blank.side)

    def join_by_name(self, listing: Listing, spare: Collection[str]) -> None:
        """`spare` files need no row."""
        pattern = ImagePattern(self._columns.image or "")
        requests = {row: pattern.fill(row.cells) for row in self.rows}
        quoted = {pattern.fill(cells): row for row in self.rows for cells in row.inside}
        index = FileIndex(listing.names, [*requests.values(), *quoted])
        located = [Located(row, name, index.find(name) if name else []) for row, name in requests.items()]
        listed = self._joined(located, quoted, index.find)
        for name in listing.names:
            if name not in listed and name not in spare and listing.holds_image(name):
                self._findings.add(problems.NO_ROW, name)

    def join_by_headers(self, headers: Headers) -> None:
        columns, findings = self._columns, self._findings
        column = columns.exam or columns.patient or ""
        index: dict[str | None, list[str]] = defaultdict(list)
        for name, header in headers.items():
            for key in set(header.exam_ids if columns.exam else [header.patient]) - {None}:
                index[key].append(name)
        asked = dict.fromkeys(name for row in self.rows for name in index[id_digest(row.cells[column])])
        usable = standard_images(asked, headers, findings)
        located: list[Located] = []
        for row in self.rows:
            files = [name for name in index[id_digest(row.cells[column])] if name in usable]
            located += self._images_of(row, row.cells[column], files, headers)
        quoted = {cells[column]: row for row in self.rows for cells in row.inside}
        listed = self._joined(located, quoted, lambda wanted: index[id_digest(wanted)])
        for name, header in headers.items():
            if columns.side and name in usable and not header.side:
                findings.add(problems.NO_LATERALITY, name)
            elif name not in listed and (name in usable or name not in asked):
                findings.add(problems.NO_ROW, name)
        unused = {heading for key in _HEADINGS if not getattr(columns, key) for heading in _HEADINGS[key]}
        for heading in self.headings:
            if heading_key(heading) in unused:
                findings.add(problems.UNUSED_COLUMN, repr(heading))

    def _joined(self, located: list[Located], quoted: dict[str, Row], find: Callable) -> set[str]:
        """The files that have a row. What seems a total, and has no file, is no row from here on."""
        self.located = [found for found in located if found.files or not found.row.may_be_total]
        self.rows = list(dict.fromkeys(found.row for found in self.located))
        listed = {name for found in located for name in found.files}
        for name, row in quoted.items():
            if name and set(find(name)) - listed:
                self._findings.add(problems.SWALLOWED_ROW, f"{shown(name)} (the quote opens in {row.place})")
        return listed

    def _images_of(self, row: Row, wanted: str, files: list[str], headers: Headers) -> Iterator[Located]:
        """Those of an exam's files that are of the row's patient and side."""
        columns, fault = self._columns, problems.NO_MATCH
        typed_patient = row.cells.get(columns.patient or "")
        if len({headers[name].patient for name in files} - {None}) > 1:
            own, fault = id_digest(typed_patient or ""), problems.SHARED_EXAM
            files = [name for name in files if own and headers[name].patient == own]
        if columns.side:
            sides = spelling.named_sides(typed_side := row.cells[columns.side])
            if files or not sides:
                fault = problems.NO_MATCH if sides else problems.UNKNOWN_SIDE
            files = [name for name in files if headers[name].side in sides]
            wanted += f", {spelling.SIDE_NAMES[sides[0]] if len(sides) == 1 else repr(typed_side)}"
        if not files:
            yield Located(row, wanted, [], fault)
        from_header = columns.patient and typed_patient is None
        for name in files:
            yield Located(row, wanted, [name], patient=(headers[name].patient or "") if from_header else None)

    def cases(self, labels: Mapping[Row, int], unused: Container[Row] = ()) -> list[Case]:
        """In the order of their files. An `unused` row's label is ignored or unknown, which is a conflict."""
        labelled = (self._case(found, labels[found.row]) for found in self.located if found.row in labels)
        by_file = group_by(filter(None, labelled), lambda case: case.name)
        if self._columns.split is None and "split" in map(heading_key, self.headings):
            self._findings.add(problems.UNUSED_SPLIT, "'split'")
        self._check_patients([case for same in by_file.values() for case in same], len(by_file))
        against = {files[0]: row for row, _, files, *_ in self.located if row in unused and len(files) == 1}
        return [same[0] for name, same in sorted(by_file.items()) if self._agree(same, against.get(name))]

    def _case(self, found: Located, label: int) -> Case | None:
        columns, (row, wanted, files, fault, _) = self._columns, found
        split = named_split(row.cells[columns.split]) if columns.split else "train"
        if not files:
            self._findings.add(fault, f"{shown(wanted) or 'no name'} ({row.place})")
        elif len(files) > 1:
            example = f"{shown(wanted)} ({row.place}) fits {files[0]} and {files[1]}"
            self._findings.add(problems.AMBIGUOUS_FILE, example)
        elif spelling.is_blank_id(patient := self._patient(found)):
            self._findings.add(problems.NO_PATIENT, row.place)
        elif split is None:
            self._findings.add(problems.UNKNOWN_SPLIT, f"{row.cells[columns.split or '']!r} ({row.place})")
        else:
            return Case((files[0],), patient=patient, label=label, split=split, row=row)
        return None

    def _patient(self, found: Located) -> str:
        column, cells, [name] = self._columns.patient or self._columns.exam, found.row.cells, found.files
        if found.patient is not None:
            return found.patient
        if column is None:
            return name
        return fold(cells[column]) if column in cells else patient_in_name(found.wanted, name)

    def _agree(self, same_file: list[Case], unused: Row | None) -> bool:
        first, *repeats = same_file
        if unused or any(repeat != first for repeat in repeats):
            places = [case.row.place for case in same_file[:4]] + ([unused.place] if unused else [])
            self._findings.add(problems.CONFLICTING_ROWS, f"{first.name} ({', '.join(places)})")
            return False
        for repeat in repeats:
            example = f"{first.name} ({repeat.row.place} repeats {first.row.place})"
            self._findings.add(problems.DUPLICATE_ROW, example, key=repeat.row.place)
        return True

    def _check_patients(self, cases: list[Case], images: int) -> None:
        findings, by_patient = self._findings, group_by(cases, lambda case: case.patient)
        if images > 1 and len(by_patient) >= images:
            findings.add(problems.UNGROUPED, None, images)
        for patient, own in by_patient.items():
            typed = own[0].row.cells.get(self._columns.patient or "", patient)
            if images > 1 and len(by_patient) == 1:
                findings.add(problems.ONE_PATIENT, repr(typed), images)
            elif len(splits := group_by(own, lambda case: case.split)) > 1:
                places = ", ".join(f"{split} in {same[0].row.place}" for split, same in splits.items())
                findings.add(problems.LEAKED_PATIENT, f"{typed} ({places})")
        for ids in group_by(by_patient, spelling.without_leading_zeros).values():
            if len(ids) > 1:
                findings.add(problems.SIMILAR_PATIENTS, " and ".join(sorted(ids)))


def fill_blanks(rows: Iterable[Row], column: str, meaning: str) -> None:
    for row in rows:
        if spelling.is_empty(row.cells[column]):
            row.cells[column] = meaning


def standard_images(names: Collection[str], headers: Headers, findings: Findings) -> set[str]:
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
