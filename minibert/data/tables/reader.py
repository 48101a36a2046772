"""Open a text file, a workbook, a Parquet file, a DataFrame or a Dataset as a `Table`."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, TypedDict

from ...options import FileOptions
from ..text_files import (
    STDIN,
    FilePath,
    Line,
    create_line_error,
    enumerate_lines,
    get_display_name,
    get_suffix,
    open_text,
    parse_json,
    parse_json_document,
)
from . import arrow, delimited, excel, headers, tsv
from .class_directories import read_class_directories
from .headers import ColumnRequest
from .table import (
    ABSENT,
    SAMPLE_ROWS,
    Record,
    Table,
    TableLike,
    count_filled_cells,
    get_cell_text,
    peek_sample,
    strip_trailing_rows,
)

if TYPE_CHECKING:
    import pandas as pd
    from typing_extensions import TypeIs

SAMPLE_CHARACTERS = 2_000_000
MAX_KEYS = 1000
FORMATS = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl",
           ".xlsx": "excel", ".xlsm": "excel", ".parquet": "parquet", ".pq": "parquet"}  # fmt: skip
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")


class ReaderKeywords(TypedDict, total=False):
    """The fields of `FileOptions`, as keyword arguments."""

    text_column: str | int | Sequence[str | int] | None
    pair_column: str | int | Sequence[str | int] | None
    label_column: str | int | Sequence[str | int] | None
    missing_label: str | float | None
    header: bool | None
    delimiter: str | None
    sheet: str | int | None
    input_format: str | None
    encoding: str


def is_table(source: object) -> "TypeIs[TableLike]":
    """Return whether `source` is a pandas or Polars DataFrame, an Arrow table or a Dataset."""
    return hasattr(source, "columns") or hasattr(source, "column_names")


def is_pipe(path: FilePath) -> bool:
    """Return whether `path`, which may denote standard input, is anything other than a regular file."""
    return not os.path.isfile(sys.stdin.fileno() if path == STDIN else path)


def get_input_format(path: FilePath, options: FileOptions) -> str | None:
    """Return the format that `options` or the suffix of `path` specifies, or None."""
    return options.input_format or FORMATS.get(get_suffix(path)) or ("csv" if options.delimiter else None)


def open_table(source: FilePath | TableLike, options: FileOptions, column_request: ColumnRequest) -> Table:
    """Open `source`, a path or a table in memory. The names in `options` and `column_request` identify its header."""
    if is_table(source):
        return _read_memory_table(source)
    if column_request.labels and os.path.isdir(source):
        return read_class_directories(source, options.encoding)
    input_format = get_input_format(source, options)
    if options.sheet is not None and input_format != "excel":
        raise ValueError(f"`sheet` does not apply to {get_display_name(source)}, which is not an Excel workbook")
    if input_format is None and get_suffix(source) in (".xls", ".xlsb", ".ods", ".numbers", ".zip"):
        raise ValueError(f"{source}: {get_suffix(source)} files are not supported. Save the table as .xlsx or .csv")
    if input_format == "parquet":
        return arrow.read_parquet(source)
    if input_format == "excel":
        score_header = partial(headers.score_header, options=options, column_request=column_request)
        title, records = excel.read_sheet(source, options.sheet, score_header)
        return _apply_header(Table(source, [], records, [], "row", sheet=title), SAMPLE_ROWS, options, column_request)
    return _read_text_table(source, input_format, options, column_request)


def _read_memory_table(frame: TableLike) -> Table:
    if isinstance(frame, dict):
        raise TypeError(f"pass one split of the dataset, such as dataset[{next(iter(frame), 'train')!r}]")
    return _read_pandas_frame(frame) if hasattr(frame, "iloc") else arrow.read_arrow_table(frame)


def _read_pandas_frame(frame: "pd.DataFrame") -> Table:
    blocks = (
        frame.iloc[first_records : first_records + SAMPLE_ROWS] for first_records in range(0, len(frame), SAMPLE_ROWS)
    )
    rows = (cells for block in blocks for cells in block.astype(object).where(block.notna(), None).to_numpy().tolist())
    return Table(None, list(map(str, frame.columns)), *peek_sample(enumerate(rows)))


def _read_text_table(
    path: FilePath, input_format: str | None, options: FileOptions, column_request: ColumnRequest
) -> Table:
    file = open_text(path, options.encoding, newline="")
    max_sample_lines = SAMPLE_ROWS
    if is_pipe(path) and not column_request.labels:  # predict the available lines without waiting for more
        available_count = file.buffer.peek().count(b"\n")  # type: ignore[attr-defined]
        max_sample_lines = min(max(available_count, 1), SAMPLE_ROWS)
    remaining_lines = enumerate_lines(file, path)
    first_lines: list[Line] = []
    character_count = 0
    for line in islice(remaining_lines, max_sample_lines):
        first_lines.append(line)
        character_count += len(line[1])
        if character_count >= SAMPLE_CHARACTERS:
            break
    lines = chain(first_lines, remaining_lines)
    sample = [text for _, text in first_lines]
    nonblank_sample = [text for text in sample if text.strip()]
    input_format = input_format or _infer_format(nonblank_sample, path, options, column_request)
    if input_format == "jsonl":
        return _read_json_table(lines, nonblank_sample, path)
    if input_format == "fasttext":
        return Table(path, ["label", "text"], *peek_sample(map(_parse_fasttext_line, lines), len(sample)), is_grid=True)
    if input_format == "lines":
        records = ((line_number, [text.rstrip("\r\n")]) for line_number, text in lines)
        return Table(path, [""], *peek_sample(records, len(sample)))
    return _read_delimited_table(lines, sample, input_format, path, options, column_request)


def _infer_format(sample: list[str], path: FilePath, options: FileOptions, column_request: ColumnRequest) -> str:
    """Infer the format of standard input, or of a file with a name such as data.txt, from its first lines."""
    if not sample:
        return "lines"
    if re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', "".join(sample[:3])):
        return "jsonl"
    if sum(bool(_FASTTEXT_LABEL.search(line)) for line in sample) > len(sample) / 2:
        return "fasttext"
    if sum("\t" in line.strip() for line in sample) > len(sample) / 2:
        return "tsv"
    for delimiter in ",;":
        first_cells = delimited.parse_sample(sample[:1], delimiter)[0]
        has_quotes = f'{delimiter}"' in sample[0] and sample[0].rstrip().endswith('"')
        has_names = f"{delimiter} " not in sample[0] and sample[0].isascii() and headers.are_column_names(first_cells)
        has_header = headers.score_header(first_cells, options, column_request) > (0 if column_request.labels else 1)
        if len(first_cells) > 1 and (has_header or (path == STDIN and (has_quotes or has_names))):
            return "csv"
    if path == STDIN and sample[0].strip() in ("text", column_request.names[0]):
        return "csv"
    return "tsv" if column_request.labels or column_request.pair or options.text_column or options.header else "lines"


def _parse_fasttext_line(line: Line) -> Record:
    line_number, text = line
    labels = _FASTTEXT_LABEL.findall(text)
    return line_number, [labels if len(labels) > 1 else "".join(labels), _FASTTEXT_LABEL.sub("", text).strip()]


def _read_json_table(lines: Iterable[Line], sample: list[str], path: FilePath) -> Table:
    """Read a JSON array of objects, or one object on each line."""
    objects: Iterable[tuple[int, object]]
    first_line = "".join(sample[:1]).strip()
    if first_line.startswith("[") or (first_line.startswith("{") and not first_line.endswith("}")):
        content = parse_json_document(lines, path)
        objects = enumerate(content if isinstance(content, list) else [content], 1)
        unit = "record"
        sample_size = SAMPLE_ROWS
    else:
        objects = ((line_number, parse_json(line, path, line_number)) for line_number, line in lines if line.strip())
        unit = "line"
        sample_size = len(sample) or 1
    names: list[str] = []

    def read_records() -> Iterator[tuple[int, list[object]]]:
        for line_number, record in objects:
            if not isinstance(record, dict):
                raise create_line_error(
                    path, line_number, 'each row must be a JSON object, such as {"text": "..."}', unit
                )
            if list(record) == names:
                yield line_number, list(record.values())
            else:
                names[:] = dict.fromkeys([*names, *record])
                if len(names) > MAX_KEYS:
                    raise create_line_error(
                        path, line_number, f"the objects have over {MAX_KEYS:,} keys in total", unit
                    )
                yield line_number, [record.get(name, ABSENT) for name in names]

    remaining_records = read_records()
    first_records = list(islice(remaining_records, sample_size))
    for _, cells in first_records:
        cells += [ABSENT] * (len(names) - len(cells))
    return Table(
        path,
        names or [""],
        chain(first_records, remaining_records),
        [cells for _, cells in first_records],
        unit,
        may_widen=True,
    )


def _read_delimited_table(
    lines: Iterable[Line],
    sample: list[str],
    input_format: str,
    path: FilePath,
    options: FileOptions,
    column_request: ColumnRequest,
) -> Table:
    explicit_delimiter = options.delimiter and options.delimiter.replace("\\t", "\t")
    if explicit_delimiter and len(explicit_delimiter) != 1:
        raise ValueError(f"`delimiter` must be one character, not {explicit_delimiter!r}")
    declaration = re.fullmatch(r"sep=(.)\s*", "".join(sample[:1]))  # Excel's delimiter declaration
    first_cells = re.split("[,;]", "".join(sample[:1]).strip())
    has_csv_header = (
        len(first_cells) > 1
        and "\t" not in sample[0]
        and headers.score_header(first_cells, options, column_request) > 1
    )
    candidates = (
        explicit_delimiter
        or (declaration and declaration[1])
        or (",;\t|" if input_format == "csv" or has_csv_header else "\t")
    )
    score_header = partial(headers.score_header, options=options, column_request=column_request)
    delimiter = delimited.select_delimiter(sample, candidates, score_header, path)
    sample_rows = delimited.parse_sample(sample, delimiter)
    header = max(sample_rows[: delimited.MAX_TITLE_ROWS], key=score_header, default=[])
    width = len(header) if score_header(header) > 1 else delimited.get_most_common_width(map(len, sample_rows))
    first_row = next((line for line in sample if line.count(delimiter) >= width - 1 and line.strip()), "")
    is_stream = path == STDIN or is_pipe(path)
    is_tsv = delimiter == "\t" and options.input_format != "csv" and not tsv.is_fully_quoted(first_row)
    if is_tsv:
        reader = tsv.TsvReader(path, width, prefers_rows=options.input_format == "tsv")
        records = reader.read_records(lines, None if is_stream else partial(_reopen_lines, path, options.encoding))
    else:
        header_line = next(
            (line for line in sample if delimited.parse_sample([line], delimiter) == [header]), first_row
        )
        skips_spaces = 0 < header_line.count(delimiter) == header_line.count(delimiter + " ")
        records = delimited.read_csv_records(lines, delimiter, path, skips_spaces)
    records = strip_trailing_rows(islice(records, bool(declaration), None), lambda record: not record[1])
    table = Table(path, [], records, [], delimiter=delimiter)
    # An unmatched quote merges rows of `sample_rows`, so a TSV file counts its lines.
    sample_size = len(sample) if is_tsv and not is_stream else len(sample_rows)
    table = _apply_header(table, max(sample_size - bool(declaration), 1), options, column_request)
    if not is_tsv and options.input_format != "csv":
        table.rows = delimited.check_enclosed_rows(table.rows, table)
    return table


def _reopen_lines(path: FilePath, encoding: str) -> Iterator[Line]:
    return enumerate_lines(open_text(path, encoding, newline=""), path)


def _apply_header(table: Table, sample_size: int, options: FileOptions, column_request: ColumnRequest) -> Table:
    """Find the header among the first `sample_size` rows that are not empty, and give all rows its width."""
    first_records: list[Record] = []
    remaining_records = table.rows
    while sample_size and (record := next(remaining_records, None)):
        first_records.append(record)
        sample_size -= bool(record[1])
    nonblank_indices = [index for index, (_, cells) in enumerate(first_records) if count_filled_cells(cells)]
    header_index = headers.find_header(
        [list(map(get_cell_text, first_records[index][1])) for index in nonblank_indices], options, column_request
    )
    if header_index is None:
        table.names = [""] * delimited.get_most_common_width(len(first_records[index][1]) for index in nonblank_indices)
        if nonblank_indices and len(first_records[nonblank_indices[0]][1]) < len(table.names):
            line_number, cells = first_records[nonblank_indices[0]]
            cause = f"{len(cells)} columns where {len(table.names)} are expected, and no recognized header follows"
            raise table.create_error(f"{cause}: remove a title, or name a column with `text_column`", line_number)
    else:
        table.titles = [cells for _, cells in first_records[: nonblank_indices[header_index]]]
        table.header = first_records[nonblank_indices[header_index]][1]
        table.names = list(map(get_cell_text, table.header))
        first_records = first_records[nonblank_indices[header_index] + 1 :]
    width = len(table.names)
    keys = list(map(headers.normalize_column_name, table.names))
    is_text_first = keys[0] not in headers.LABEL_NAMES and set(keys).isdisjoint(headers.ID_NAMES)

    def adjust_width(record: Record) -> Record:
        line, cells = record
        if len(cells) == width:
            return record
        cell_count = max(count_filled_cells(cells), min(len(cells), width))
        if cell_count > width and table.delimiter == "\t" and width <= 2 and is_text_first and not column_request.pair:
            text_end = cell_count - width + 1  # the label follows the last tab
            return line, ["\t".join(map(str, cells[:text_end])), *cells[text_end:cell_count]]
        if cell_count > width:
            advice = f"a text that contains {table.delimiter!r} needs quotes around it"
            raise table.create_error(f"{cell_count} columns where {width} are expected; {advice}", line)
        padding = ABSENT if count_filled_cells(cells) else ""
        return line, [*cells[:width], *[padding] * (width - len(cells))]

    first_records = list(map(adjust_width, first_records))
    table.rows = chain(first_records, map(adjust_width, remaining_records))
    table.is_grid = True
    table.sample = [cells for _, cells in first_records if count_filled_cells(cells) and cells != table.names]
    return table
