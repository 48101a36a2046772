"""The table type that every reader returns, and the conversion of its cells to values and text."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import chain, islice
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from ..text_files import FilePath, create_line_error, get_display_name

if TYPE_CHECKING:
    import pyarrow as pa

SAMPLE_ROWS = 2000  # the number of leading rows from which a table's layout is inferred
ABSENT = ...  # the cell for a key that a JSON object lacks
BOOLEAN_VALUES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
# Excel writes its error values to CSV files as these texts.
_ERROR_CODES = ("#N/A", "#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#GETTING_DATA", "#SPILL!",
                "#CALC!", "#FIELD!", "#BLOCKED!", "#CONNECT!", "#BUSY!", "#UNKNOWN!", "#PYTHON!",
                "#ERROR!")  # fmt: skip
MISSING_LABEL_TEXTS = frozenset(("", *_ERROR_CODES))

Record = tuple[int, Sequence[object]]  # the number of the line at which a row starts, and its cells
RowType = TypeVar("RowType")


class DataFrameLike(Protocol):
    """A pandas or Polars DataFrame."""

    @property
    def columns(self) -> Iterable[object]: ...


class DatasetLike(Protocol):
    """An Arrow table, or a Dataset of the `datasets` library."""

    @property
    def column_names(self) -> Iterable[str] | None: ...


TableLike = DataFrameLike | DatasetLike


class FormattedValue(NamedTuple):
    """A number or a date from Excel, with the format that it is shown in."""

    value: object
    number_format: str


@dataclass(frozen=True, slots=True)
class ErrorValue:
    """An Excel error such as #REF!. It is a missing value, and keeps its `code` when the table is written again."""

    code: str


@dataclass(frozen=True, slots=True)
class UncachedFormula:
    """An Excel formula that was saved without a result. Reading it as a text or a label is an error."""

    source: str
    coordinate: str

    def describe_error(self) -> str:
        cause = f"cell {self.coordinate} has the formula {self.source!r:.60}, which was saved without a result"
        return f"{cause}: open and save the workbook in Excel or LibreOffice, or store the cell as text"


class ValueSource(Protocol):
    @property
    def values(self) -> Sequence[object]: ...


@dataclass(slots=True)
class DeferredCell:
    """A cell of a column that is converted to Python objects when one of its values is first read."""

    column: ValueSource
    index: int


@dataclass
class Table:
    """A stream of rows with a cell for each name. `rows` can be iterated only once."""

    path: FilePath | None  # None for a table in memory
    names: list[str]  # all empty if there is no header
    rows: Iterator[Record]
    sample: Sequence[Sequence[object]]  # the first rows that are not blank
    unit: str = "line"  # the unit of a record's number in error messages
    is_grid: bool = False  # CSV, TSV or Excel, where a row may be blank, or repeat the header
    may_widen: bool = False  # JSON, where a later object may add names, and earlier rows are then shorter
    class_names: dict[str, list[str]] = field(default_factory=dict)  # for columns that contain class indices
    # The following fields let the writer reproduce the table.
    titles: list[Sequence[object]] = field(default_factory=list)  # the rows above the header
    header: Sequence[object] | None = None  # the original header cells, which can be numbers in Excel
    delimiter: str = ","
    sheet: str | None = None
    schema: "pa.Schema | None" = None

    def create_error(self, cause: str, line: int | None = None) -> ValueError:
        """Return an error for `cause` that names the source and, if it is not None, the `line`."""
        if line is None:
            return ValueError(f"{get_display_name(self.path) if self.path else 'the table'}: {cause}")
        return create_line_error(self.path, line, cause, self.unit)

    def read_value(self, cell: object, line: int) -> object:
        """Return the value of a cell that a model will use. Raise ValueError for a formula without a result."""
        if isinstance(cell, UncachedFormula):
            raise self.create_error(cell.describe_error(), line)
        return get_cell_value(cell)


def peek_sample(rows: Iterable[Record], count: int = SAMPLE_ROWS) -> tuple[Iterator[Record], list[Sequence[object]]]:
    """Return an iterator over all `rows`, and the cells of the first `count` rows."""
    remaining_rows = iter(rows)
    first_rows = list(islice(remaining_rows, count))
    return chain(first_rows, remaining_rows), [cells for _, cells in first_rows]


def get_cell_value(cell: object) -> object:
    """Return the Python value of `cell`, or None for an absent cell, NaN or an Excel error."""
    if type(cell) is str:
        return cell
    if isinstance(cell, DeferredCell):
        cell = cell.column.values[cell.index]
    elif isinstance(cell, ErrorValue):
        return None
    elif isinstance(cell, UncachedFormula):
        return cell.source
    elif isinstance(cell, FormattedValue):
        is_padded = type(cell.value) is int and len(cell.number_format) > 1 and not cell.number_format.strip("0")
        return str(cell.value).zfill(len(cell.number_format)) if is_padded else cell.value  # 7 that is shown as 007
    return None if cell is ABSENT or (isinstance(cell, float) and cell != cell) else cell


def get_cell_text(cell: object) -> str:
    """Return `cell` as text. A collection becomes JSON, and a missing value becomes an empty string."""
    if type(cell) is str:
        return cell
    value = get_cell_value(cell)
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=get_cell_text)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


def count_filled_cells(cells: Sequence[object]) -> int:
    """Return the number of `cells` up to and including the last one that is not blank."""
    width = len(cells)
    while width and not get_cell_text(cells[width - 1]).strip():
        width -= 1
    return width


def strip_trailing_rows(rows: Iterable[RowType], is_blank: Callable[[RowType], bool]) -> Iterator[RowType]:
    """Yield `rows` without the trailing rows for which `is_blank` is true."""
    pending_rows = []
    for row in rows:
        pending_rows.append(row)
        if not is_blank(row):
            yield from pending_rows
            pending_rows = []


def import_extra(module: str, extra: str, path: FilePath) -> ModuleType:
    """Import `module`, or raise ValueError with the command that installs the `extra` that `path` requires."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ValueError(f'{path} needs {module.partition(".")[0]}: run pip install "minibert[{extra}]"') from error
