"""Parse the lines of a CSV file into records. An empty line is a record with no cells."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.util import find_spec, module_from_spec
from typing import Any

from ..text_files import MAX_LINE_LENGTH, FilePath, Line, create_line_error, get_display_name
from .table import Record, Table

MAX_TITLE_ROWS = 20

# The field size limit is module state. A private instance of the module leaves the process's limit unchanged.
_csv: Any = module_from_spec(find_spec("_csv"))  # type: ignore[arg-type]
_csv.__spec__.loader.exec_module(_csv)
_csv.field_size_limit(MAX_LINE_LENGTH)


def get_most_common_width(widths: Iterable[int]) -> int:
    """Return the most common nonzero value in `widths`. A tie prefers 2, then the larger width."""
    counts = Counter(filter(None, widths))
    return max(counts, key=lambda width: (counts[width], width == 2, width), default=1)


def parse_sample(sample: Sequence[str], delimiter: str) -> list[list[str]]:
    """Parse the lines in `sample` with `delimiter`, tolerating invalid quotes and omitting empty rows."""
    return [cells for cells in _csv.reader(sample, delimiter=delimiter, skipinitialspace=True) if cells]


def select_delimiter(
    sample: Sequence[str], candidates: str, score_header: Callable[[list[str]], int], path: FilePath
) -> str:
    """Return the character in `candidates` that gives `sample` the best header, then the most rows of equal width.

    Raise ValueError, naming `path`, if there is no header and two delimiters are equally plausible.
    """

    def score_delimiter(delimiter: str) -> tuple[int, bool, float]:
        rows = parse_sample(sample, delimiter) or [[]]
        header = max(rows[:MAX_TITLE_ROWS], key=score_header)
        width = len(header) if score_header(header) else get_most_common_width(map(len, rows))
        rows = rows[rows.index(header) :]
        regular_fraction = sum(len(cells) == width for cells in rows) / len(rows)
        return score_header(header), width > 1 and regular_fraction > 0.8, regular_fraction

    scores = {delimiter: score_delimiter(delimiter) for delimiter in candidates}
    best, *tied = [delimiter for delimiter in scores if scores[delimiter] == max(scores.values())]
    if tied and scores[best][:2] == (0, True) and best != "\t":
        cause = f"its columns may be separated by {best!r} or by {tied[0]!r}: choose with `delimiter`"
        raise ValueError(f"{get_display_name(path)}: {cause}")
    return best


def read_csv_records(lines: Iterable[Line], delimiter: str, path: FilePath, skips_spaces: bool) -> Iterator[Record]:
    """Yield the records in `lines` of `path`. With `skips_spaces`, the spaces after a `delimiter` are removed."""
    previous_line = ""
    current_line = ""

    def read_texts() -> Iterator[str]:
        nonlocal previous_line, current_line
        for _, line in lines:
            previous_line = current_line
            current_line = line
            yield line

    reader = _csv.reader(read_texts(), delimiter=delimiter, strict=True, skipinitialspace=skips_spaces)
    line_number = 1
    try:
        for cells in reader:
            # On Windows, a csv.writer whose file was opened without newline="" ends each row in \r\r\n.
            if cells or not (previous_line.endswith("\r") and current_line == "\r\n"):
                yield line_number, cells
            line_number = reader.line_num + 1
    except _csv.Error as error:
        cause = f'a quote is not closed, or one inside a quoted text is not doubled as "" ({error})'
        raise create_line_error(path, line_number, cause) from None


def check_enclosed_rows(records: Iterator[Record], table: Table) -> Iterator[Record]:
    """Yield `records`, and raise ValueError for a quoted cell that encloses rows, as two stray quotes do.

    An enclosed line is a row if it ends with a value of the last column, or starts with a value of the first column.
    A cell encloses rows if most of its lines are rows.
    In the first column, all integers count as one value, because row ids do not repeat.
    """
    delimiter = table.delimiter
    first_values = {_normalize_id(cells[0]) for cells in table.sample if isinstance(cells[0], str)} - {""}
    last_values = {cells[-1].strip() for cells in table.sample if isinstance(cells[-1], str)} - {""}
    blank_characters = delimiter + " "

    def encloses_rows(cell: str, column_index: int) -> bool:
        lines = cell.replace("\r", "\n").split("\n")
        if column_index < len(table.names) - 1:
            ends = [line.rpartition(delimiter) for line in lines[:-1] if line.strip(blank_characters)]
            if 2 * len([end for _, separator, end in ends if separator and end.strip() in last_values]) > len(ends):
                return True
        if column_index == 0:
            return False
        starts = [line.split(delimiter, column_index) for line in lines[1:] if line.strip(blank_characters)]
        row_count = sum(len(cells) > column_index and _normalize_id(cells[0]) in first_values for cells in starts)
        return 2 * row_count > len(starts)

    for record in records:
        for cell in record[1]:
            if type(cell) is not str or ("\n" not in cell and "\r" not in cell):
                continue
            if delimiter in cell and encloses_rows(cell, record[1].index(cell)):
                cause = f"a quote makes one text of {len(cell.splitlines())} lines that look like rows"
                raise table.create_error(
                    f"{cause}: double the quote, or pass `input_format='csv'` if it is meant", record[0]
                )
        yield record


def _normalize_id(value: str) -> str:
    return "0" if value.isdecimal() else value.strip()
