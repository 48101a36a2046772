"""Write one sheet of an Excel workbook, within Excel's limits."""

import datetime
import errno
import math
import os
import re
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

from ..text_files import FilePath
from .excel import MAX_ROWS
from .table import ErrorValue, FormattedValue, get_cell_text, get_cell_value

MAX_COLUMNS = 16_384
MAX_CELL_LENGTH = 32_767  # in UTF-16 code units
# A workbook escapes the characters that XML cannot contain, as in _x001B_.
_UNWRITABLE = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def check_row_limits(cells: Sequence[object], row_number: int, output_path: FilePath, added_count: int = 0) -> None:
    """Raise ValueError if Excel cannot store this row with `added_count` more columns."""
    if row_number > MAX_ROWS or len(cells) + added_count > MAX_COLUMNS:
        raise ValueError(f"{output_path}: Excel supports {MAX_ROWS:,} rows of {MAX_COLUMNS:,} columns. Write CSV")
    for text in map(get_cell_text, cells):
        if len(text) * len("_x0000_") > MAX_CELL_LENGTH:
            length = len(_escape_text(text).encode("utf-16-le")) // 2
            if length > MAX_CELL_LENGTH:
                cause = f"a text has {length:,} characters in UTF-16, and Excel supports {MAX_CELL_LENGTH:,} in a cell"
                raise ValueError(f"{output_path}, row {row_number}: {cause}. Write CSV or Parquet")


def write_sheet(path: Path, title: str | None, rows: Iterable[Sequence[object]], output_path: FilePath) -> None:
    """Write `rows` to `path`, with no text stored as a formula. Error messages name `output_path`."""
    from lxml.etree import SerialisationError
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.writer.excel import ExcelWriter

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet(title)

    def convert_cell(cell: object) -> object:
        if isinstance(cell, FormattedValue):
            formatted = WriteOnlyCell(sheet, cell.value)
            formatted.number_format = cell.number_format
            return formatted
        if isinstance(cell, ErrorValue):
            error_cell = WriteOnlyCell(sheet, cell.code)
            error_cell.data_type = "e"
            return error_cell
        value = get_cell_value(cell)
        if _is_native(value):
            return value
        text = _escape_text(get_cell_text(value))
        if not text.startswith(("=", "#")):
            return text or None
        literal = WriteOnlyCell(sheet, text)
        literal.data_type = "s"
        literal.quotePrefix = True
        return literal

    try:
        for row_number, cells in enumerate(rows, 1):
            check_row_limits(cells, row_number, output_path)
            sheet.append(list(map(convert_cell, cells)))
        sheet.close()
    except SerialisationError as error:  # lxml reports a failed write by name, such as IO_ENOSPC
        error_number = getattr(errno, str(error).removeprefix("IO_"), errno.EIO)
        cause = f"{os.strerror(error_number)} (while writing the sheet in the temporary directory)"
        raise OSError(error_number, cause, os.fspath(output_path)) from error
    finally:
        with suppress(Exception):  # after a failure, closing can fail too, and must not replace the first error
            sheet.close()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:  # Workbook.save leaves it open after a failure
        ExcelWriter(workbook, archive).save()


def _escape_text(text: str) -> str:
    return _UNWRITABLE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _is_native(value: object) -> bool:
    """Return whether Excel stores `value` exactly. It has 15 digits, no time zones, and no dates before 1900."""
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, int | Decimal):
        return len(str(value).strip("-")) <= 15
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900
    return value is None
