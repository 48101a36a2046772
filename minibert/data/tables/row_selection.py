"""Extract the texts and labels from the selected columns of a table."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .columns import ColumnIndices, SelectedColumns
from .table import ABSENT, BOOLEAN_VALUES, MISSING_LABEL_TEXTS, ErrorValue, Table, get_cell_text


class Row(NamedTuple):
    """The selected values of one row, with its line number and all its cells."""

    line: int
    text: str
    pair: str | None = None
    label: object = None
    cells: Sequence[object] = ()


def select_rows(table: Table, columns: SelectedColumns) -> Iterator[Row]:
    """Yield every row of `table` with the values of `columns`. An empty cell is an empty text."""
    for line, cells in table.rows:
        text = read_text(table, line, cells, columns.text)
        pair = read_text(table, line, cells, columns.pair) if columns.pair else None
        label = read_label(table, line, cells, columns.label) if columns.label else None
        yield Row(line, text, pair, label, cells)


def read_text(table: Table, line: int, cells: Sequence[object], column_indices: ColumnIndices) -> str:
    if len(column_indices) == 1 and type(cell := cells[column_indices[0]]) is str:
        return cell
    if all(cells[index] is ABSENT for index in column_indices):
        cause = _describe_short_row(table, cells) if table.is_grid else f"it has no {table.names[column_indices[0]]!r}"
        raise table.create_error(cause, line)
    for column_index in column_indices:
        if isinstance(table.read_value(cells[column_index], line), list | tuple | dict):
            remedy = "If it is a list of tokens, join them into one string, or pass `task='tagging'` to tag them"
            raise table.create_error(
                f"the text is {get_cell_text(cells[column_index]):.60}, not a string. {remedy}", line
            )
    return " ".join(filter(None, (get_cell_text(cells[index]) for index in column_indices)))


def read_label(table: Table, line: int, cells: Sequence[object], column_indices: ColumnIndices) -> object:
    if len(column_indices) == 1 and type(cell := cells[column_indices[0]]) is str:
        return cell
    if table.is_grid and cells[max(column_indices)] is ABSENT:
        raise table.create_error(_describe_short_row(table, cells), line)
    if len(column_indices) == 1:
        cell = cells[column_indices[0]]
        # None would be an empty cell, which among joined labels means that no class applies.
        return "#N/A" if isinstance(cell, ErrorValue) else table.read_value(cell, line)
    flags = {
        table.names[index].strip() or str(index + 1): get_cell_text(table.read_value(cells[index], line)).strip()
        for index in column_indices
    }
    if set(flags.values()) <= {*MISSING_LABEL_TEXTS, "-1", "-1.0"}:
        return None
    for name, flag in flags.items():
        if flag.lower() not in BOOLEAN_VALUES:
            raise table.create_error(f"each label column must contain 0 or 1, but {name!r} has {flag!r:.60}", line)
    return [name for name, flag in flags.items() if BOOLEAN_VALUES[flag.lower()]]


def _describe_short_row(table: Table, cells: Sequence[object]) -> str:
    if cells.index(ABSENT) == 1 and table.delimiter == "\t":
        return "there is no tab between the text and what follows it"
    return f"{cells.index(ABSENT)} columns where {len(cells)} are expected"
