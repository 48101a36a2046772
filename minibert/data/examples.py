"""Texts and their labels, from a file, a table in memory or Python sequences."""

import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np

from ..options import FileOptions
from ..tokenization.tokenizer import check_texts
from .label_parsing import normalize_label
from .tables.columns import SelectedColumns, select_columns
from .tables.headers import ID_NAMES, LABEL_NAMES, PAIR_NAMES, ColumnNames, ColumnRequest, normalize_column_name
from .tables.reader import ReaderKeywords, is_table, open_table
from .tables.row_selection import select_rows
from .tables.table import Record, Table, TableLike, count_filled_cells, get_cell_text
from .text_files import FilePath, create_line_error, get_display_name, read_lines

TextOrPair = str | tuple[str, str]


@dataclass(frozen=True)
class Examples:
    """Texts, or pairs of texts, with their unparsed labels and their location in the source."""

    texts: list[str]
    labels: list[Any]  # as the user provided them: names, numbers, collections or missing values
    pairs: list[str] | None = None
    class_names: list[str] | None = None  # for labels that are indices
    classes: list[str] | None = None  # all classes in order, for labels that are names
    columns: tuple[ColumnNames, ...] = (None, None, None)  # the names of the text, pair and label columns
    path: FilePath | None = None
    lines: Sequence[int] | None = None  # the location of each row in the source
    unit: str = "line"  # the unit of `lines`

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def name(self) -> str:
        return get_display_name(self.path) if self.path else "the data"

    def create_error(self, row: int, cause: str) -> ValueError:
        """Return an error for `cause` that names the source location of the row with the index `row`."""
        return create_line_error(self.path, self.lines[row] if self.lines else row, cause, self.unit)

    def take(self, rows: Iterable[int]) -> "Examples":
        """Return the examples with the indices `rows`."""
        rows = list(rows)
        lines = self.lines or range(len(self))
        return replace(
            self,
            texts=[self.texts[row] for row in rows],
            labels=[self.labels[row] for row in rows],
            pairs=self.pairs and [self.pairs[row] for row in rows],
            lines=array("q", (lines[row] for row in rows)),
        )

    def keys(self) -> Iterable[TextOrPair]:
        """Return the input of each row, which is its text or its pair of texts."""
        return zip(self.texts, self.pairs, strict=True) if self.pairs else self.texts


def split_texts_and_pairs(texts: Iterable[object], first_row: int = 0) -> tuple[list[str], list[str] | None]:
    """Return the first texts, and the second texts or None.

    `texts` contains strings or (first, second) tuples, or is an array of one or two columns.
    Error messages number the rows from `first_row`.
    """
    if getattr(texts, "ndim", 1) == 2:
        texts = _convert_text_matrix(texts)  # type: ignore[arg-type]
    rows = texts if isinstance(texts, str | dict) else list(texts)
    if not (isinstance(rows, list) and rows and isinstance(rows[0], tuple | list)):
        return check_texts(rows, first_row), None
    first_texts = []
    second_texts = []
    for row_index, row in enumerate(rows, first_row):
        if not isinstance(row, tuple | list) or len(row) != 2:
            raise ValueError(f"row {row_index} is {row!r:.60}, not a pair of texts")
        first_texts.append(row[0])
        second_texts.append(row[1])
    return check_texts(first_texts, first_row), check_texts(second_texts, first_row)


def _convert_text_matrix(matrix: np.ndarray) -> Iterable[object]:
    column_count = matrix.shape[1]
    if column_count > 2:
        raise ValueError(f"the array has {column_count} columns: pass the text's column, or two for pairs")
    return matrix.tolist() if column_count == 2 else matrix[:, 0]


def read_table_inputs(
    frame: TableLike, options: FileOptions, column_request: ColumnRequest
) -> tuple[Iterator[TextOrPair], tuple[ColumnNames, ...]]:
    """Return the texts or pairs of a table in memory, and the names of their columns.

    A model that takes only pairs reads two columns in order unless their names give another order.
    """
    table = open_table(frame, options, column_request)
    is_unspecified = options.text_column is None and options.pair_column is None and options.label_column is None
    if is_unspecified and len(table.names) == 1:
        selected_columns = SelectedColumns((0,))
    elif (
        is_unspecified
        and column_request.pair
        and len(table.names) == 2
        and _has_unassigned_columns(table, column_request)
    ):
        selected_columns = SelectedColumns((0,), (1,))
    else:
        selected_columns = select_columns(table, options, column_request)
    return iterate_inputs(table, selected_columns), selected_columns.names(table)


def _has_unassigned_columns(table: Table, column_request: ColumnRequest) -> bool:
    """Return whether the names of two columns neither give their order nor identify an id or a label."""
    names = set(map(normalize_column_name, table.names))
    if any(names == set(pair_names) for pair_names in PAIR_NAMES) or table.names == list(column_request.names[1::-1]):
        return False
    return names.isdisjoint(ID_NAMES + LABEL_NAMES)


def iterate_inputs(table: Table, selected_columns: SelectedColumns) -> Iterator[TextOrPair]:
    """Yield the text, or the pair of texts, in the `selected_columns` of each row of `table`."""
    return (row.text if row.pair is None else (row.text, row.pair) for row in select_rows(table, selected_columns))


def convert_to_examples(
    texts: Examples | TableLike | Iterable[object],
    labels: Iterable[object] | None = None,
    options: FileOptions | None = None,
    column_request: ColumnRequest | None = None,
) -> Examples:
    """Convert data in memory to `Examples`.

    `texts` is an `Examples` object, a table, or a sequence of texts or pairs. `labels` is required unless `texts`
    includes the labels. `options` and `column_request` select the columns of a table.
    """
    options = options or FileOptions()
    column_request = column_request or ColumnRequest(labels=True)
    if isinstance(texts, Examples):
        return _replace_missing_label(texts, options)
    if isinstance(texts, str | os.PathLike):
        raise TypeError(f"pass texts and labels, or for a file, read_examples({str(texts)!r:.80})")
    if is_table(texts) and labels is None:
        return read_labelled_examples(texts, options, column_request)
    if labels is None or isinstance(labels, str):
        raise TypeError("pass a label for each text. After a table, pass `model` and `label_column` by keyword")
    input_names: tuple[ColumnNames, ...] = (_get_series_name(texts), None)
    if is_table(texts):
        texts, input_names = read_table_inputs(texts, options, column_request._replace(labels=False))
    column_names = (*input_names[:2], _get_series_name(labels))
    first_texts, second_texts = split_texts_and_pairs(texts)
    label_list, classes = _convert_labels(labels)
    if len(label_list) != len(first_texts) or not label_list:
        raise ValueError(f"there are {len(first_texts)} texts and {len(label_list)} labels")
    examples = Examples(first_texts, label_list, second_texts, classes=classes, columns=column_names)
    return _replace_missing_label(examples, options)


def _convert_labels(labels: Iterable[object]) -> tuple[list[object], list[str] | None]:
    """Return the labels as a list, and the class names if `labels` has a 0/1 column for each class."""
    if not hasattr(labels, "columns") and getattr(labels, "ndim", 1) != 2:
        return labels.tolist() if hasattr(labels, "tolist") else list(labels), None
    matrix = np.asarray(labels)
    if matrix.shape[1] <= 1:
        return matrix[:, 0].tolist(), None
    if not np.isin(matrix, (0, 1)).all():
        raise ValueError("a table of labels must contain only 0 or 1, with one column for each class")
    classes = list(map(str, getattr(labels, "columns", range(matrix.shape[1]))))
    return [[classes[index] for index in np.flatnonzero(row)] for row in matrix], classes


def _get_series_name(column: object) -> str | None:
    name = getattr(column, "name", None) if getattr(column, "ndim", 1) == 1 else None
    return name if isinstance(name, str) else None


def _replace_missing_label(examples: Examples, options: FileOptions) -> Examples:
    """Replace each label that equals `options.missing_label` by the marker for a missing label."""
    if options.missing_label is None:
        return examples
    missing_key = normalize_label(options.missing_label)
    return replace(
        examples, labels=["#N/A" if normalize_label(label) == missing_key else label for label in examples.labels]
    )


def read_examples(path: FilePath, class_names: FilePath | None = None, **options: Unpack[ReaderKeywords]) -> Examples:
    """Read texts and labels from a table file, or from a directory with a subdirectory for each class.

    Args:
        path: The file or directory.
        class_names: A file with one class name on each line, for labels that are class indices.
        **options: Fields of `FileOptions`, such as `text_column`, `label_column` or `encoding`.
    """
    return read_labelled_examples(path, FileOptions(**options), ColumnRequest(labels=True), class_names)


def read_labelled_examples(
    source: FilePath | TableLike,
    options: FileOptions,
    column_request: ColumnRequest,
    class_names: FilePath | None = None,
) -> Examples:
    """Open `source`, a path or a table in memory, and read it with `read_table_examples`."""
    return read_table_examples(open_table(source, options, column_request), options, column_request, class_names)


def read_table_examples(
    table: Table, options: FileOptions, column_request: ColumnRequest, class_names: FilePath | None
) -> Examples:
    """Read all rows of `table`, from the columns that `options` and `column_request` select.

    `class_names` is the path of a file that names the class indices.
    """
    if not table.sample:
        raise table.create_error("it has no rows")
    selected_columns = select_columns(table, options, column_request)
    table.rows = _filter_data_rows(table.rows, table, selected_columns.text[0])
    texts = []
    pairs = []
    labels = []
    lines = array("q")
    interned_labels: dict[str, str] = {}  # equal labels reference one string, to save memory
    for row in select_rows(table, selected_columns):
        texts.append(row.text)
        labels.append(interned_labels.setdefault(row.label, row.label) if isinstance(row.label, str) else row.label)
        lines.append(row.line)
        if row.pair is not None:
            pairs.append(row.pair)
    if not any(map(str.strip, texts)):
        raise table.create_error("all its texts are empty: choose their column with `text_column`")
    names = table.class_names.get(table.names[selected_columns.label[0]])
    if class_names is not None:
        names = _read_class_names(class_names, options.encoding)
    examples = Examples(
        texts, labels, pairs or None, names, None, selected_columns.names(table), table.path, lines, table.unit
    )
    return _replace_missing_label(examples, options)


def _filter_data_rows(records: Iterator[Record], table: Table, text_index: int) -> Iterator[Record]:
    """Skip blank rows, and the header where it repeats in concatenated files."""
    for record in records:
        cells = record[1]
        if (get_cell_text(cells[text_index]).strip() or count_filled_cells(cells)) and cells != table.names:
            yield record


def _read_class_names(path: FilePath, encoding: str) -> list[str]:
    names: dict[str, None] = {}
    for line_number, line in read_lines(path, encoding):
        if line.strip() in names:
            raise create_line_error(path, line_number, f"the class {line.strip()!r} is listed twice")
        if line.strip():
            names[line.strip()] = None
    return list(names)
