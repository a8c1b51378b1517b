"""Rows of text from a CSV, TSV or xlsx file, however it was saved."""

import codecs
import csv
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import ftfy

from silonorm.core.errors import DataError
from silonorm.data.spelling import tidy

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
