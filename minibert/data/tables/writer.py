"""Write a table with added result columns, in the format that the suffix of the output path specifies."""

import csv
import json
import logging
import os
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, count, islice
from pathlib import Path
from typing import IO, Generic, TypeVar

from ...filesystem.files import add_path_to_errors, write_atomically
from ...options import FILE_FORMATS
from ..text_files import STDIN, FilePath
from . import arrow, excel, excel_writer
from .table import ABSENT, SAMPLE_ROWS, ErrorValue, Record, Table, get_cell_text, get_cell_value, import_extra

log = logging.getLogger("minibert")

SUFFIXES = tuple(f".{name}" for name in FILE_FORMATS)
_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = r"[-+]?+[.,]?+\d++([.,]\d++)*+([eE][-+]?\d++)?+%?+"
_LITERAL_VALUE = re.compile(rf"\s*+(-++|{_NUMBER}(, {_NUMBER})*+)\s*+")  # dashes, a number or a vector

Block = Sequence[tuple[Sequence[object], Sequence[object]]]  # consecutive rows, each as (cells, results)
Item = TypeVar("Item")


def check_output_path(path: FilePath, source: FilePath | None, overwrite: bool) -> None:
    """Raise an error, before any prediction, if `write_table` cannot or must not write to `path`.

    `path` must not be the input file `source`, and may exist only with `overwrite`.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{path}: the name must end in one of {', '.join(SUFFIXES)}")
    if os.path.exists(path):
        if not os.path.isfile(path):
            raise ValueError(f"{path} is not a file")
        if source not in (None, STDIN) and os.path.exists(str(source)) and os.path.samefile(path, str(source)):
            raise ValueError(f"{path} is the input: choose another name for `out`")
        if not overwrite:
            raise FileExistsError(f"{path} exists: pass `overwrite=True` to replace it")
    if suffix == ".xlsx":
        excel.load_openpyxl(path)
    if suffix == ".parquet":
        import_extra("pyarrow", "parquet", path)


@contextmanager
def check_sheet_limits(path: FilePath | None, table: Table, added_count: int) -> Iterator[None]:
    """If `path` is a workbook, check that all rows fit in it. Inside the block, `table.rows` can be read again."""
    if path is None or Path(path).suffix.lower() != ".xlsx":
        yield
        return

    def check_rows() -> Iterator[Record]:
        for row_number, record in enumerate(table.rows, len(table.titles) + 2):
            excel_writer.check_row_limits(record[1], row_number, path, added_count)
            yield record

    records = check_rows()
    with add_path_to_errors(Path(path)), tempfile.TemporaryFile() as file:
        blocks: Iterator[list[Record]] = iter(lambda: list(islice(records, SAMPLE_ROWS)), [])
        table.rows = chain.from_iterable(_Spool(file, blocks))
        yield


def write_table(
    path: FilePath,
    table: Table,
    result_names: list[str],
    blocks: Iterable[Block],
    example_results: Iterable[Sequence[object]] = (),
) -> None:
    """Write `blocks` to `path` atomically, under the columns of `table` followed by `result_names`.

    `example_results` determine the types of Parquet columns, also if the rows have no such values.
    """
    suffix = Path(path).suffix.lower()
    with write_atomically(Path(path).resolve()) as temporary_path, ExitStack() as stack:
        if table.may_widen or suffix == ".parquet":  # the columns, or their types, are known only at the end
            blocks = _Spool(stack.enter_context(tempfile.TemporaryFile(dir=temporary_path.parent)), blocks)
        width = len(table.names)
        names = _deduplicate_names([*table.names, *result_names])
        header = [*(table.header or table.names), *names[width:]]  # in a sheet, names may be empty or equal

        def iterate_padded_blocks() -> Iterator[list[list[object]]]:
            for block in blocks:
                yield [[*cells, *[ABSENT] * (width - len(cells)), *results] for cells, results in block]

        rows = chain.from_iterable(iterate_padded_blocks())
        if suffix == ".parquet":
            example_block = [[*[None] * width, *results] for results in example_results]
            return arrow.write_parquet(temporary_path, names, iterate_padded_blocks, table.schema, example_block)
        if suffix == ".jsonl":
            return _write_json_lines(temporary_path, names, rows)
        flat_rows = ([*cells[:width], *map(_flatten_result, cells[width:])] for cells in rows)
        sheet_rows: Iterable[Sequence[object]] = chain(table.titles, [header], flat_rows)
        if suffix == ".xlsx":
            return excel_writer.write_sheet(temporary_path, table.sheet, sheet_rows, path)
        delimiter = ";" if table.delimiter == ";" else ","  # Excel expects the delimiter of its locale
        return _write_delimited(temporary_path, sheet_rows, "\t" if suffix == ".tsv" else delimiter)


def _deduplicate_names(names: list[str]) -> list[str]:
    """Name each empty column by its position, and add a numeric suffix to each repeated name."""
    unique_names: dict[str, None] = {}
    for column_number, name in enumerate(names, 1):
        stem = name or f"column_{column_number}"
        others = (other for suffix in count(2) if (other := f"{stem}_{suffix}") not in names)
        unique_names[next(choice for choice in chain([stem], others) if choice not in unique_names)] = None
    return list(unique_names)


def _flatten_result(result: object) -> object:
    """Join a list of labels or a vector with commas. A nested result is unchanged, and is written as JSON."""
    if isinstance(result, list) and not any(isinstance(part, list | dict) for part in result):
        return ", ".join(str(_flatten_result(part)) for part in result)
    return float(f"{result:.7g}") if isinstance(result, float) else result


def escape_spreadsheet_text(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return "'" + text if _FORMULA.match(text) and not _LITERAL_VALUE.fullmatch(text) else text


def _write_delimited(path: Path, rows: Iterable[Sequence[object]], delimiter: str) -> None:
    escaped_count = 0
    # Without a byte-order mark, Excel does not read a file as UTF-8.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        for cells in rows:
            texts = [cell.code if type(cell) is ErrorValue else get_cell_text(cell) for cell in cells]
            if any(map(_FORMULA.match, texts)):
                escaped_texts = list(map(escape_spreadsheet_text, texts))
                escaped_count += sum(map(str.__ne__, texts, escaped_texts))
                texts = escaped_texts
            writer.writerow(texts)
    if escaped_count:
        cause = "so that a spreadsheet does not run them as formulas. The other formats need none"
        log.warning(
            "Cells that start with =, +, - or @ got an apostrophe (%s in all), %s.", f"{escaped_count:,}", cause
        )


def _write_json_lines(path: Path, names: list[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for cells in rows:
            record = {name: get_cell_value(cell) for name, cell in zip(names, cells, strict=True) if cell is not ABSENT}
            file.write(format_json_line(record))


def format_json_line(record: object) -> str:
    """Return `record` as a line of JSON, with control characters and Unicode line separators escaped."""
    line = json.dumps(record, ensure_ascii=False, default=get_cell_text)
    if "NaN" in line or "Infinity" in line:  # these are not valid JSON numbers
        line = json.dumps(
            json.loads(line, parse_constant=lambda name: None if name == "NaN" else name), ensure_ascii=False
        )
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", line) + "\n"


class _Spool(Generic[Item]):
    """Items that are buffered in a private temporary file, and can be iterated several times."""

    def __init__(self, file: IO[bytes], items: Iterable[Item]) -> None:
        self.file = file
        self.length = 0
        for item in items:
            pickle.dump(item, file)
            self.length += 1

    def __iter__(self) -> Iterator[Item]:
        self.file.seek(0)
        return (pickle.load(self.file) for _ in range(self.length))
