"""Rows of text from a CSV, TSV or xlsx file, however it was saved."""

import codecs
import csv
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from silonorm.core.errors import DataError
from silonorm.data.spelling import decode_text, tidy

MAX_BYTES = 256 << 20
MAX_ROWS = 2_000_000
MAX_COLUMNS = 1000

_DELIMITERS = ",;\t|"
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
# Two ways in which people keep a spreadsheet from dropping leading zeros: ="007" and '007.
_KEPT_AS_TEXT = re.compile(r"""="(.*)"|'(\d[^']*)""")
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')

# The number that an editor shows beside a row, and its cells.
Line = tuple[int, list[str]]


class SheetError(DataError):
    def __init__(self, message: str) -> None:
        super().__init__(message, "its label sheet could not be read")


@dataclass(frozen=True)
class Reading:
    """One way to read a file: with one delimiter, or one worksheet. The header decides which is right."""

    lines: Callable[[], Iterator[Line]]
    worksheet: str | None = None


def readings(path: Path) -> list[Reading]:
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
    text = _decode(content).rstrip("\x1a\0")
    if text.count("\0") > 1 + len(text) // 1000:
        raise SheetError(f"{path} is not a CSV, TSV or xlsx file.")
    return [Reading(partial(_text_lines, path, text, delimiter)) for delimiter in _DELIMITERS]


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    if content[1:8:2] == bytes(4):
        return content.decode("utf-16-le", errors="replace")
    return decode_text(content.removeprefix(codecs.BOM_UTF8))


def _text_lines(path: Path, text: str, delimiter: str) -> Iterator[Line]:
    ended = False

    def source() -> Iterator[str]:
        nonlocal ended
        yield from io.StringIO(text, newline=None)
        ended = True

    # Strict mode would also refuse a space after a closing quote, so an open quote is caught by hand.
    reader = csv.reader(source(), delimiter=delimiter, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            if ended or (reader.line_num > number and _swallowed_rows(cells, delimiter)):
                raise csv.Error("a quote opens here and does not close")
            if number > MAX_ROWS:
                raise _too_long(path)
            yield number, [_cell(cell) for cell in cells]
            number = reader.line_num + 1
    except csv.Error as error:
        raise SheetError(f"{path}, row {number}: {error}. Check the quotes in that row.") from error


def _swallowed_rows(cells: list[str], delimiter: str) -> bool:
    """Two stray quotes turn the rows between them into one cell, with a row's delimiters on a line."""
    inner_lines = (line for cell in cells for line in cell.split("\n")[1:])
    return any(
        line.count(delimiter) - line.count(delimiter + " ") >= len(cells) - 1 > 0 for line in inner_lines
    )


def _cell(text: str) -> str:
    text = tidy(text)
    match = _KEPT_AS_TEXT.fullmatch(text)
    return match[1] or match[2] or "" if match else text


def _too_long(path: Path) -> SheetError:
    return SheetError(f"{path} has more than the limit of {MAX_ROWS:,} rows.")


def _worksheets(path: Path, content: bytes) -> list[Reading]:
    import openpyxl

    try:
        if (
            sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist())
            > 2 * MAX_BYTES
        ):
            raise SheetError(f"{path} unpacks to more than {2 * MAX_BYTES >> 20} MiB. Save it as CSV.")
        warnings.filterwarnings("ignore", module="openpyxl")
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    except SheetError:
        raise
    except Exception as error:
        raise _not_xlsx(path) from error
    return [Reading(partial(_worksheet_lines, path, sheet), sheet.title) for sheet in book.worksheets]


def _not_xlsx(path: Path) -> SheetError:
    return SheetError(f"{path} is damaged, or is not an xlsx file. Save it as xlsx or CSV.")


def _worksheet_lines(path: Path, sheet: Any) -> Iterator[Line]:
    # Some programs state a wrong extent, and openpyxl would silently stop there.
    sheet.reset_dimensions()
    try:
        merged = _merged_downwards(sheet)
        carried: dict[int, tuple[int, str]] = {}
        for number, row in enumerate(sheet.iter_rows(), 1):
            if number > MAX_ROWS:
                raise _too_long(path)
            cells = [_worksheet_cell(cell) for cell in islice(row, MAX_COLUMNS)]
            for column, last_row in merged.get(number, ()):
                carried[column] = (last_row, cells[column] if column < len(cells) else "")
            for column, (last_row, text) in carried.items():
                if number <= last_row and any(cells):
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = text
            yield number, cells
    except SheetError:
        raise
    except Exception as error:
        raise _not_xlsx(path) from error


def _merged_downwards(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By first row, the column and last row of cells such as one patient id beside four images.

    openpyxl reports merged cells only when it holds the whole workbook in memory.
    """
    from openpyxl.utils import range_boundaries

    merged: dict[int, list[tuple[int, int]]] = {}
    with sheet._get_source() as source:
        for reference in _MERGED.findall(source.read()):
            left, top, _, bottom = range_boundaries(reference.decode())
            if bottom > top and left <= MAX_COLUMNS:
                merged.setdefault(top, []).append((left - 1, bottom))
    return merged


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
