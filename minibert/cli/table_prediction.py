"""Predict the rows of one table in chunks, and write them to a file with the result columns added."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from ..data.streaming import iterate_available_chunks, iterate_chunks
from ..data.tables.columns import SelectedColumns, select_columns
from ..data.tables.headers import ID_NAMES, LABEL_NAMES, normalize_column_name
from ..data.tables.reader import is_pipe, open_table
from ..data.tables.row_selection import Row, select_rows
from ..data.tables.table import Table
from ..data.tables.writer import Block, check_sheet_limits, write_table
from ..data.text_files import FilePath, get_display_name
from ..inference.backend import InvalidInputError
from ..inference.predictor import Predictor
from ..options import FileOptions
from ..reports.text_report import make_printable
from ..tasks.fill_mask import MaskFiller
from ..training.distributed import is_launched_by_torchrun
from .example_results import create_example_results
from .output import print_columns
from .parser import Arguments

SECONDS_BETWEEN_PROGRESS_LINES = 30

FieldGetters = dict[str, Callable[[Any], object]]  # for each output field, the function that reads it from a result
PredictedChunk = tuple[list[Row], list[list[object]]]  # input rows, and the field values of each


@dataclass(frozen=True)
class TablePredictor:
    """A predictor, with the options of a prediction command."""

    predictor: Predictor
    fields: FieldGetters
    predict_options: Arguments
    file_options: FileOptions

    def open_table(self, path: FilePath) -> tuple[Table, SelectedColumns]:
        """Open `path` and select its input columns. Print the selection if other columns could also contain text."""
        table = open_table(path, self.file_options, self.predictor.column_request)
        selected_columns = select_columns(table, self.file_options, self.predictor.column_request)
        names = map(normalize_column_name, filter(None, table.names))
        candidate_count = sum(name not in ID_NAMES + LABEL_NAMES for name in names)
        if candidate_count > len(selected_columns.text + selected_columns.pair):
            print_columns(selected_columns.names(table))
        return table, selected_columns

    def predict_chunks(
        self, table: Table, selected_columns: SelectedColumns, writes_file: bool
    ) -> Iterator[PredictedChunk]:
        """Yield each chunk of rows with its results. In an output file, a row without text gets empty cells."""
        skips_blank_rows = writes_file or isinstance(self.predictor, MaskFiller)
        is_interactive = not writes_file and table.path != "--text" and is_pipe(str(table.path))
        split_into_chunks = iterate_available_chunks if is_interactive else iterate_chunks
        rows = select_rows(table, selected_columns)
        for chunk in split_into_chunks(rows, lambda row: len(row.text) + len(row.pair or "")):
            row_indices = [index for index, row in enumerate(chunk) if not skips_blank_rows or _has_text(row)]
            input_rows = [chunk[index] for index in row_indices]
            inputs = [row.text if row.pair is None else (row.text, row.pair) for row in input_rows]
            try:
                predictions = self.predictor.predict(inputs, **self.predict_options)
            except InvalidInputError as error:
                raise table.create_error(error.cause, input_rows[error.row].line) from None
            results: list[list[object]] = [[None] * len(self.fields)] * len(chunk)
            for index, prediction in zip(row_indices, predictions, strict=True):
                results[index] = self._get_field_values(prediction)
            yield chunk, results

    def _get_field_values(self, prediction: object) -> list[object]:
        return [get_field(prediction) for get_field in self.fields.values()]

    def write_file(self, table: Table, selected_columns: SelectedColumns, output_path: FilePath) -> int:
        """Write `table` with its results to `output_path`, and return the row count."""
        if not any(table.names):
            roles = {"text": selected_columns.text, "pair": selected_columns.pair}
            names_by_index = {indices[0]: role for role, indices in roles.items() if len(indices) == 1}
            table.names[:] = [names_by_index.get(index, f"column_{index + 1}") for index in range(len(table.names))]
        progress = _Progress(get_display_name(str(table.path)))
        with check_sheet_limits(output_path, table, len(self.fields)):
            chunks = self.predict_chunks(table, selected_columns, writes_file=True)
            blocks = progress.count_rows(map(_create_block, chunks))
            example_results = map(self._get_field_values, create_example_results(self.predictor))
            write_table(output_path, table, [f"predicted_{name}" for name in self.fields], blocks, example_results)
        print_status(f"Wrote {progress.row_count:,} rows to {output_path}.")
        return progress.row_count


def print_status(message: str) -> None:
    """Print `message` to standard error in one write, so that the lines of several processes do not interleave."""
    sys.stderr.write(make_printable(message) + "\n")


def _has_text(row: Row) -> bool:
    return bool(row.text.strip() or (row.pair or "").strip())


def _create_block(chunk: PredictedChunk) -> Block:
    return [(row.cells, values) for row, values in zip(*chunk, strict=True)]


@dataclass
class _Progress:
    """Shows a bar in a terminal, and prints lines in a log or if several processes share the terminal."""

    input_name: str
    row_count: int = 0

    def count_rows(self, blocks: Iterable[Block]) -> Iterator[Block]:
        shows_bar = sys.stderr.isatty() and not is_launched_by_torchrun()
        start_time = time.perf_counter()
        last_line_time = start_time
        with tqdm(unit=" rows", leave=False, disable=not shows_bar) as bar:
            for block in blocks:
                yield block
                self.row_count += len(block)
                bar.update(len(block))
                now = time.perf_counter()
                if not shows_bar and now - last_line_time >= SECONDS_BETWEEN_PROGRESS_LINES:
                    rows_per_second = self.row_count / (now - start_time)
                    print_status(f"{self.input_name}: {self.row_count:,} rows, {rows_per_second:,.0f} rows/s")
                    last_line_time = now
