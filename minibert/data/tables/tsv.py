"""Read TSV records. Some programs quote cells as in CSV and others do not, so quoting is detected for each file."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice

from ..text_files import FilePath, Line, create_line_error
from .table import Record

MAX_CELL_LINES = 100_000
_OPEN_CELL = r'"(?:[^"]++|"")*+'
_CELL = rf'(?:{_OPEN_CELL}"|[^"\t\r\n]*+)'
_RECORD = re.compile(rf"(?:{_CELL}\t)*+{_CELL}[\r\n]*")
_OPEN_RECORD = re.compile(rf"(?:{_CELL}\t)*+{_OPEN_CELL}")
_NEXT_CELL = re.compile(rf"\t({_CELL})")
_QUOTED_OR_NUMERIC_CELL = rf'(?:{_OPEN_CELL}"|[-+.\deE]*+)'
_FULLY_QUOTED_RECORD = re.compile(rf"(?:{_QUOTED_OR_NUMERIC_CELL}\t)*+{_QUOTED_OR_NUMERIC_CELL}[\r\n]*")


def is_fully_quoted(line: str) -> bool:
    """Return whether every cell of `line` is quoted or numeric, as R and `csv.QUOTE_ALL` write it."""
    return '"' in line and bool(_FULLY_QUOTED_RECORD.fullmatch(line))


class TsvReader:
    """Quotes delimit cells only in a consistently quoted file. In any other file they are ordinary characters.

    `width` is the number of columns. With `prefers_rows`, ambiguous lines are separate rows and not an error.
    """

    def __init__(self, path: FilePath, width: int, prefers_rows: bool) -> None:
        self.path = path
        self.width = width
        self.prefers_rows = prefers_rows

    def read_records(self, lines: Iterable[Line], reopen: Callable[[], Iterable[Line]] | None) -> Iterator[Record]:
        """Yield the records in `lines`.

        `reopen` reads the file again from its start. It is None for a pipe, whose records are checked one by one.
        """
        source = iter(lines)
        pending = deque[Line]()
        is_file_quoted = cache(lambda: reopen is None or self._is_quoted(reopen()))

        def read_line() -> Line | None:
            return pending.popleft() if pending else next(source, None)

        while numbered_line := read_line():
            line_number, line = numbered_line
            if '"' not in line or not (line.startswith('"') or '\t"' in line):
                yield line_number, _split_line(line)
                continue
            if is_file_quoted():
                record_lines = _collect_record(numbered_line, iter(read_line, None))
                if reopen or self._is_quoted(record_lines):
                    yield line_number, _unquote_cells(_join_lines(record_lines))
                    continue
                pending.extendleft(reversed(record_lines[1:]))
            cells = _split_line(line)
            if len(cells) < self.width and re.fullmatch(_OPEN_CELL, cells[-1]):
                cause = "a quoted cell continues on the next line, but the file is not consistently quoted"
                remedy = "correct the quotes, or pass `input_format='csv'` to read them as in CSV"
                raise create_line_error(self.path, line_number, f"{cause}: {remedy}")
            yield line_number, cells

    def _is_quoted(self, lines: Iterable[Line]) -> bool:
        """Return whether every quote is where a CSV writer would put it, and at least one cell needs its quotes."""
        source = iter(lines)
        needs_quotes = False
        repeats_label = False
        ambiguous_line_number = 0
        for numbered_line in source:
            if '"' not in numbered_line[1]:
                continue
            record_lines = _collect_record(numbered_line, source)
            record = _join_lines(record_lines)
            if not _RECORD.fullmatch(record):
                return False
            cells = _unquote_cells(record)
            rows = [_split_line(line) for _, line in record_lines if line.strip()]
            if len(cells) < self.width and all(len(row) == self.width for row in rows):
                return False
            # A line that is indented with a tab, as in a stack trace, is a row only if it has the record's last cell.
            rows = [row for row in rows if len(row) >= self.width and (row[0] or row[-1] == cells[-1])]
            if len(record_lines) > 1 and len(rows) > 1:
                ambiguous_line_number = ambiguous_line_number or numbered_line[0]
                repeats_label = repeats_label or _repeats_outer_cell(rows, cells)
            elif not needs_quotes:
                needs_quotes = cells == [""] or bool(re.search(r'["\t\r\n]', "".join(cells)))
        if ambiguous_line_number and needs_quotes == repeats_label:
            if self.prefers_rows:
                return False
            cause = "a quote encloses lines that may be separate rows or one text"
            remedy = "pass `input_format='tsv'` for separate rows, or `input_format='csv'` for one text"
            raise create_line_error(self.path, ambiguous_line_number, f"{cause}: {remedy}")
        return needs_quotes


def _collect_record(first_line: Line, following_lines: Iterator[Line]) -> list[Line]:
    """Return `first_line` and, if it opens a quoted cell, the lines up to the one that balances the quotes."""
    record_lines = [first_line]
    if first_line[1].count('"') % 2 and _OPEN_RECORD.fullmatch(first_line[1]):
        for numbered_line in islice(following_lines, MAX_CELL_LINES):
            record_lines.append(numbered_line)
            if numbered_line[1].count('"') % 2:
                break
    return record_lines


def _repeats_outer_cell(rows: list[list[str]], cells: list[str]) -> bool:
    """Return whether the record's first or last cell, such as its label, recurs in that column inside the quotes."""
    return any(cells[index].strip() and [row[index] for row in rows].count(cells[index]) > 1 for index in (0, -1))


def _join_lines(lines: list[Line]) -> str:
    return "".join([line for _, line in lines])


def _split_line(line: str) -> list[str]:
    content = line.rstrip("\r\n")
    return content.split("\t") if content else []


def _unquote_cells(record: str) -> list[str]:
    # The leading tab lets one pattern match every cell, including an empty first one.
    return [cell[1:-1].replace('""', '"') if cell[:1] == '"' else cell for cell in _NEXT_CELL.findall("\t" + record)]
