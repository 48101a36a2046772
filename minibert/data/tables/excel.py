"""Read one sheet of an Excel workbook."""

import logging
import warnings
import zipfile
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO, TYPE_CHECKING

from ..text_files import FilePath
from .delimited import MAX_TITLE_ROWS
from .table import Record, get_cell_text, import_extra

if TYPE_CHECKING:
    from .worksheet_parser import CellParser

log = logging.getLogger("minibert")

MAX_UNPACKED_BYTES = 256 * 2**20
MAX_CELLS = 20_000_000
MAX_ROWS = 1_048_576  # Excel's limit
_COMPOUND_FILE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # of .xls files, and of encrypted .xlsx files

HeaderScorer = Callable[[list[str]], int]  # counts the recognized column names in a row


class _InvalidWorkbookError(ValueError):
    """A problem with the workbook. `read_sheet` adds the path to the message."""


def load_openpyxl(path: FilePath) -> None:
    """Import the Excel libraries, or raise ValueError that names `path` and the extra to install."""
    import_extra("lxml", "excel", path)  # without it, openpyxl loses carriage returns
    import_extra("openpyxl", "excel", path)


def read_sheet(path: FilePath, sheet: str | int | None, score_header: HeaderScorer) -> tuple[str, Iterator[Record]]:
    """Return the sheet's title and its rows, all equally wide. A formula gives its cached result."""
    load_openpyxl(path)
    with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):  # about styles and extensions
        try:
            _check_archive(file)
            parser = _select_sheet(file, sheet, score_header, path)
            rows = _read_rows(parser)
        except _InvalidWorkbookError as error:
            raise ValueError(f"{path}: {error}") from None
        except Exception as error:  # a damaged part can raise nearly anything
            raise ValueError(f"{path}: not an .xlsx workbook, or one that is damaged ({error})") from error
    width = max(map(len, rows), default=0)
    if width * len(rows) > MAX_CELLS:
        raise ValueError(f"{path}: its {len(rows):,} rows of {width:,} columns are over {MAX_CELLS:,} cells")
    records = ((row_number, cells + [None] * (width - len(cells))) for row_number, cells in enumerate(rows, 1))
    return parser.sheet.title, records


def _check_archive(file: IO[bytes]) -> None:
    signature = file.read(4)
    if signature == _COMPOUND_FILE_SIGNATURE:
        raise _InvalidWorkbookError("it has a password, or is an .xls workbook. Save it as .xlsx with no password")
    if not signature.startswith(b"PK"):
        remedy = "If it is a CSV file with the wrong suffix, rename it or pass `input_format='csv'`"
        raise _InvalidWorkbookError(f"not an .xlsx workbook, because it is not a ZIP archive. {remedy}")
    if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MAX_UNPACKED_BYTES:
        raise _InvalidWorkbookError(f"it unpacks to over {MAX_UNPACKED_BYTES >> 20} MB. Save the sheet as CSV")


def _select_sheet(file: IO[bytes], name: str | int | None, score_header: HeaderScorer, path: FilePath) -> "CellParser":
    """Select the sheet `name`, else the first visible sheet with a header, else the first that is not empty."""
    from .worksheet_parser import CellParser, open_workbook

    sheets, is_uncalculated = open_workbook(file)
    titles = [sheet.title for sheet in sheets]
    if name is not None:
        choices = titles + [str(sheet_number) for sheet_number in range(1, len(sheets) + 1)]
        if str(name) not in choices:
            raise _InvalidWorkbookError(f"`sheet` {name!r} is not among its sheets ({', '.join(titles)})")
        return CellParser(sheets[choices.index(str(name)) % len(sheets)], is_uncalculated)
    has_header = {}
    for sheet in sheets:
        if sheet.sheet_state == "visible":
            first_rows = list(islice(CellParser(sheet, is_uncalculated).read_rows(), MAX_TITLE_ROWS))
            if first_rows:
                has_header[sheet] = any(score_header(list(map(get_cell_text, cells))) for _, cells in first_rows)
    selected, *others = sorted(has_header, key=lambda sheet: not has_header[sheet]) or sheets[:1]
    if others:
        other_titles = " or ".join(repr(sheet.title) for sheet in others)
        log.warning("%s: reading sheet %r, not %s. Choose with `sheet`.", path, selected.title, other_titles)
    return CellParser(selected, is_uncalculated)


def _read_rows(parser: "CellParser") -> list[list[object]]:
    """Return the rows without their trailing empty cells. Each row of a merged range gets the range's value."""
    rows: list[list[object]] = []
    cell_count = 0
    for row_number, cells in parser.read_rows():
        cell_count += len(cells)
        _check_size(cell_count, row_number)
        while len(rows) < row_number - 1:
            rows.append([])
        rows.append(cells)
    for column, first_row, last_row in parser.get_merged_ranges():
        if first_row > len(rows) or column > len(rows[first_row - 1]):
            continue
        for cells in rows[first_row:last_row]:
            cell_count += max(column - len(cells), 1)
            _check_size(cell_count, len(rows))
            if cells:  # a row with no other value stays blank
                cells.extend([None] * (column - len(cells)))
                cells[column - 1] = rows[first_row - 1][column - 1]
    return rows


def _check_size(cell_count: int, row_count: int) -> None:
    if cell_count > MAX_CELLS or row_count > MAX_ROWS:
        raise _InvalidWorkbookError(f"it has over {MAX_CELLS:,} cells or {MAX_ROWS:,} rows. Save the sheet as CSV")
