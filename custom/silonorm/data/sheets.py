"""Label sheets, as people save them."""

import codecs
import csv
import datetime
import difflib
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import ftfy

from silonorm.core.errors import DataError
from silonorm.data.spelling import fold, heading_key, tidy

# Rows of text from a CSV, TSV or xlsx file, however it was saved.


MAX_BYTES = 256 << 20
MAX_ROWS = 2_000_000
MAX_COLUMNS = 1000
NAME_THE_ENCODING = (
    "Save the sheet as UTF-8, or give its `encoding:` in the site file, as in utf-8, cp1251 or gbk"
)

_DELIMITERS = ",;\t|"
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
# Two ways in which people keep a spreadsheet from dropping leading zeros: ="007" and '007.
_KEPT_AS_TEXT = re.compile(r"""="(.*)"|'(\d[^']*)""")

# The number that an editor shows beside a row, its cells, and any further lines inside its quotes.
Line = tuple[int, list[str], list[list[str]]]


class SheetError(DataError):
    def __init__(self, message: str) -> None:
        super().__init__(message, "its label sheet could not be read")


@dataclass(frozen=True)
class Reading:
    """One way to read a file: with one delimiter, or one worksheet. The header decides which is right."""

    lines: Callable[[], Iterator[Line]]
    worksheet: str | None = None
    # Neither the file nor the site file states the encoding, so only its ASCII is certain.
    guessed: bool = False


def readings(path: Path, encoding: str | None = None) -> list[Reading]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SheetError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB for a label sheet.")
        content = path.read_bytes()
    except OSError as error:
        raise SheetError(f"labels: cannot read {path}: {error.strerror}.") from error
    if content.startswith(_OLD_EXCEL):
        raise SheetError(f"{path} is an old or password-protected Excel file. Save it as xlsx or CSV.")
    if content.startswith(b"PK\x03\x04"):
        return _worksheets(path, content)
    content = content.removeprefix(codecs.BOM_UTF8)
    unreadable = SheetError(f"{path} is not a CSV, TSV or xlsx file, or is misread. {NAME_THE_ENCODING}.")
    try:
        text, guess = (content.decode(encoding, "replace"), None) if encoding else ftfy.guess_bytes(content)
    except UnicodeError as error:
        raise unreadable from error
    text = text.removeprefix("\ufeff").rstrip("\x1a\0")
    if text.count("\0") > 1 + len(text) // 1000:
        raise unreadable
    # The csv module's strict mode would refuse a space after a quote. A last line of NUL shows an open one.
    lines = io.StringIO(text + "\n\0", newline=None).readlines()
    guessed = bool(guess and not guess.startswith("utf"))
    return [Reading(partial(_text_lines, path, lines, mark), guessed=guessed) for mark in _DELIMITERS]


def _text_lines(path: Path, lines: list[str], delimiter: str) -> Iterator[Line]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            if cells and cells[-1].endswith("\n\0"):
                raise csv.Error("a quote opens here and does not close")
            if number > MAX_ROWS + 2:
                raise _too_long(path)
            inside = [line.replace('"', "").split(delimiter) for line in lines[number : reader.line_num]]
            yield number, list(map(_cell, cells)), [list(map(_cell, line)) for line in inside]
            number = reader.line_num + 1
    except csv.Error as error:
        raise SheetError(f"{path}, row {number}: {error}. Check the quotes in that row.") from error


def _cell(text: str) -> str:
    text = tidy(text)
    match = _KEPT_AS_TEXT.fullmatch(text)
    return match[1] or match[2] or "" if match else text


def _too_long(path: Path) -> SheetError:
    return SheetError(f"{path} has more than the limit of {MAX_ROWS:,} rows.")


def _worksheets(path: Path, content: bytes) -> list[Reading]:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")
    with _as_xlsx(path):
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist()) > 2 * MAX_BYTES:
            raise SheetError(f"{path} unpacks to more than {2 * MAX_BYTES >> 20} MiB. Save it as CSV.")
        load = partial(openpyxl.load_workbook, io.BytesIO(content), data_only=True)
        # Only a whole workbook knows its merged cells, and only a streamed one skips the empty ones.
        merged = {sheet.title: _merged_downwards(sheet) for sheet in load().worksheets}
        sheets = load(read_only=True).worksheets
    return [Reading(partial(_worksheet_lines, path, s, merged[s.title]), s.title) for s in sheets]


@contextmanager
def _as_xlsx(path: Path) -> Iterator[None]:
    try:
        yield
    except SheetError:
        raise
    except Exception as error:
        raise SheetError(f"{path} is damaged, or is not an xlsx file. Save it as xlsx or CSV.") from error


def _merged_downwards(sheet: Any) -> dict[int, dict[int, str]]:
    """By row and column, the text that a cell takes from above, as of one patient id beside four images."""
    merged: dict[int, dict[int, str]] = {}
    for area in sheet.merged_cells.ranges:
        for row in range(area.min_row + 1, area.max_row + 1):
            merged.setdefault(row, {})[area.min_col - 1] = _worksheet_cell(area.start_cell)
    return merged


def _worksheet_lines(path: Path, sheet: Any, merged: dict[int, dict[int, str]]) -> Iterator[Line]:
    # Some programs state a wrong extent, and openpyxl would silently stop there.
    sheet.reset_dimensions()
    with _as_xlsx(path):
        for number, row in enumerate(sheet.iter_rows(), 1):
            if number > MAX_ROWS:
                raise _too_long(path)
            cells = [_worksheet_cell(cell) for cell in islice(row, MAX_COLUMNS)]
            for column, text in merged.get(number, {}).items() if any(cells) else ():
                cells += [""] * (column + 1 - len(cells))
                cells[column] = text
            yield number, cells, []


def _worksheet_cell(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if type(value) in (int, float) and float(value).is_integer():
        # Excel keeps 15 digits. The rest of a longer id is lost, and this form says so.
        if abs(value) >= 1e15:
            return f"{value:.14E}"
        # The format 0000 shows 7 as 0007.
        shown = cell.number_format or ""
        return str(int(value)).zfill(len(shown) if set(shown) == {"0"} else 0)
    return _cell(str(value))


# Finds the header in a label sheet, and reads the wanted columns below it.


# Titles and notes may fill this many rows above the header.
_HEADER_DEPTH = 100
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+(?!00)\d\d", re.IGNORECASE)
# Unlike an id, it has several words or none.
_PROSE = re.compile(r"\s|^\W+$")
_TOTAL = re.compile(
    r"(grand |sub-?)?(total\w*|sum|summe|gesamt\w*|count|итого|合計|合计|总计)\b", re.IGNORECASE
)


class MissingColumns(SheetError):
    def __init__(self, message: str, names: list[str]) -> None:
        super().__init__(message)
        self.names = names


@dataclass(frozen=True, slots=True)
class Row:
    # Where to look, such as `row 12`.
    place: str
    cells: dict[str, str]
    # The cells whose text may come from a wrong encoding.
    doubtful: tuple[str, ...] = ()
    # The further lines of a quoted cell, read as rows. They are rows if the quote is a stray one.
    inside: tuple[dict[str, str], ...] = ()
    # It starts with a word such as Total, or is a line of text such as a footnote.
    may_be_total: bool = False


@dataclass(frozen=True)
class Sheet:
    rows: list[Row]
    headings: list[str]


@dataclass(frozen=True)
class _Header:
    reading: Reading
    number: int
    headings: list[str]
    missing: list[str]


def read_sheets(
    paths: Sequence[Path],
    worksheet: str | None,
    required: Sequence[str],
    optional: Sequence[str] = (),
    encoding: str | None = None,
) -> Sheet:
    """Each row's cells go by the names given here, however the sheet spells them."""
    rows: list[Row] = []
    headings: list[str] = []
    for path in paths:
        header = _find_header(path, readings(path, encoding), worksheet, required)
        rows += _rows(path, header, [*required, *optional], f"{path.name} row" if len(paths) > 1 else "row")
        headings += header.headings
    if not rows:
        raise SheetError(f"{paths[0]} has no rows below its header.")
    return Sheet(rows, headings)


def _find_header(
    path: Path, candidates: list[Reading], worksheet: str | None, required: Sequence[str]
) -> _Header:
    names = [reading.worksheet for reading in candidates if reading.worksheet]
    if worksheet and names:
        candidates = [reading for reading in candidates if fold(reading.worksheet or "") == fold(worksheet)]
        if not candidates:
            raise SheetError(f"{path} has no worksheet {worksheet!r}. It has: {', '.join(names)}.")
    headers, failure = [], None
    for reading in candidates:
        try:
            headers += _best_header(reading, required)
        except SheetError as error:
            failure = failure or error
    complete = [header for header in headers if not header.missing]
    if names and len(complete) > 1:
        choices = ", ".join(str(header.reading.worksheet) for header in complete)
        raise SheetError(
            f"{path} has the columns in several worksheets: {choices}. Name one with `worksheet`."
        )
    if complete:
        return max(complete, key=lambda header: len(header.headings))
    if failure or not headers:
        raise failure or SheetError(f"{path} is empty.")
    raise _missing_columns(path, min(headers, key=_shortfall))


def _best_header(reading: Reading, required: Sequence[str]) -> list[_Header]:
    headers = []
    for number, cells, _ in islice(reading.lines(), _HEADER_DEPTH):
        header = _Header(reading, number, cells, [name for name in required if not closest(name, cells)])
        if not header.missing:
            return [header]
        if any(cells):
            headers.append(header)
    return sorted(headers, key=_shortfall)[:1]


def closest(name: str, headings: Sequence[str]) -> list[int]:
    """The headings closest to `name` in spelling, so that `Image` is not taken for `Image #` beside it."""
    key, keys = heading_key(name), list(map(heading_key, headings))
    alike = [position for position, other in enumerate(keys) if other == key]
    for spelling in (tidy, _without_spacing):
        if same := [position for position in alike if spelling(headings[position]) == spelling(name)]:
            return same
    if alike or f"{key}-" in keys:
        return alike
    # `HER2` and `HER2+` ask the same question. `HER2-` asks the opposite.
    return [position for position, other in enumerate(keys) if key == f"{other}+" or other == f"{key}+"]


def _without_spacing(heading: str) -> str:
    return re.sub(r"[ _]|-(?=\w)", "", fold(heading))


def _shortfall(header: _Header) -> tuple[int, int]:
    return len(header.missing), -sum(map(bool, header.headings))


def _missing_columns(path: Path, header: _Header) -> MissingColumns:
    found = [heading[:60] for heading in header.headings if heading][:40]
    by_key = {heading_key(heading): heading for heading in found}
    wanted = []
    for name in header.missing:
        close = difflib.get_close_matches(heading_key(name), by_key, n=1, cutoff=0.7)
        wanted.append(repr(name) + (f" (did you mean {by_key[close[0]]!r}?)" if close else ""))
    listed = ", ".join(map(repr, found))
    return MissingColumns(
        f"{path} has no column {' or '.join(wanted)}; row {header.number} holds {listed}. "
        "Name them under `columns` in the site file, with `patient: null` if none identifies the patient."
        + (f" If these look garbled: {NAME_THE_ENCODING}." if header.reading.guessed else ""),
        header.missing,
    )


def _rows(path: Path, header: _Header, names: Sequence[str], place: str) -> Iterator[Row]:
    keys = [heading_key(heading) for heading in header.headings]
    positions = {name: found for name in names if (found := closest(name, header.headings))}
    for number, cells, inside in header.reading.lines():
        filled = [cell for cell in cells if cell]
        if number <= header.number or not filled or (len(filled) == 1 and filled[0].startswith("#")):
            continue
        where = f"{path}, row {number}"
        # Joined exports repeat the header, and not always in the same order.
        if len(filled) >= len(positions) and heading_key(filled[0]) in keys:
            repeated = {name: closest(name, cells) for name in positions}
            if all(repeated.values()):
                positions = repeated
                continue
        if header.reading.worksheet is None and any(cells[len(keys) :]):
            raise SheetError(
                f"{where} has {len(cells)} cells under a header of {len(keys)}. "
                "Put quotes around any value that holds the delimiter."
            )
        cells += [""] * (len(keys) - len(cells))
        values = {name: _value(where, name, cells, at) for name, at in positions.items()}
        guessed = header.reading.guessed
        doubtful = [text for text in values.values() if "\ufffd" in text or (guessed and not text.isascii())]
        quoted = [{name: "".join(line[at[0] :][:1]) for name, at in positions.items()} for line in inside]
        is_a_line = len(positions) > 2 and filled == cells[:1] and _PROSE.search(filled[0])
        may_be_total = bool(is_a_line or _TOTAL.match(filled[0]))
        yield Row(f"{place} {number}", values, tuple(doubtful), tuple(quoted), may_be_total)


def _value(where: str, name: str, cells: list[str], positions: list[int]) -> str:
    value, *others = (cells[position] for position in positions)
    if any(fold(other) != fold(value) for other in others):
        raise SheetError(
            f"{where}: several columns are called {name!r}, or nearly, and they differ. "
            "Spell the right one's heading exactly under `columns`, or rename the others."
        )
    if _ROUNDED.fullmatch(value):
        raise SheetError(
            f"{where}: {name} is {value}, a number that a spreadsheet has rounded. Export it as text."
        )
    return value
