"""Terminal output of the commands: prediction records as JSON Lines, TSV or a table, and the selected columns."""

import csv
import sys
from collections.abc import Callable, Sequence

from ..data.tables.columns import describe_columns
from ..data.tables.headers import ColumnNames
from ..data.tables.writer import escape_spreadsheet_text, format_json_line
from ..reports.text_report import format_cell, format_table, make_printable

MAX_CELL_LENGTH = 100

Record = dict[str, object]


class RecordWriter:
    """Writes chunks of prediction records to standard output, with one header before the first chunk."""

    def __init__(self, output_format: str | None) -> None:
        """Select `output_format`: jsonl, tsv or table. None selects table for a terminal, and otherwise jsonl."""
        self.output_format = output_format or ("table" if sys.stdout.isatty() else "jsonl")
        self.is_first_chunk = True

    def write(self, records: list[Record]) -> None:
        """Write and flush `records`, which must all have the same keys."""
        if self.output_format == "jsonl":
            sys.stdout.write("".join(map(format_json_line, records)))
        elif self.output_format == "tsv":
            self._write_tsv(records)
        else:
            self._write_table(records)
        sys.stdout.flush()
        self.is_first_chunk = False

    def _write_tsv(self, records: list[Record]) -> None:
        writer = csv.writer(sys.stdout, delimiter="\t", lineterminator="\n")
        if self.is_first_chunk:
            writer.writerow(records[0])
        writer.writerows(map(_format_spreadsheet_cell, record.values()) for record in records)

    def _write_table(self, records: list[Record]) -> None:
        rows = [list(map(_format_terminal_cell, record.values())) for record in records]
        table = format_table(list(records[0]), rows)
        print(table if self.is_first_chunk else table.partition("\n")[2])


def print_columns(column_names: Sequence[ColumnNames]) -> None:
    """Print `column_names`, the selected text, pair and label columns, to standard error."""
    print(make_printable(f"Columns: {describe_columns(column_names)}."), file=sys.stderr)


def _flatten_value(value: object, format_float: Callable[[float], str]) -> str:
    if isinstance(value, dict):
        return " ".join(_flatten_value(item, format_float) for item in value.values())
    if isinstance(value, list):
        separator = " | " if value and isinstance(value[0], list) else ", "
        return separator.join(_flatten_value(item, format_float) for item in value)
    if isinstance(value, float):
        return format_float(value)
    return "" if value is None else str(value)


def _format_terminal_cell(value: object) -> object:
    if isinstance(value, int | float):
        return value  # `format_table` right-aligns numeric values
    return make_printable(_flatten_value(value, format_cell), MAX_CELL_LENGTH)


def _format_spreadsheet_cell(value: object) -> str:
    return escape_spreadsheet_text(make_printable(_flatten_value(value, "{:.7g}".format)))
