"""Read tagged sentences from a table with a word in each row, a sentence in each row, or character spans."""

import ast
import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from ...data.label_parsing import is_list
from ...data.tables.columns import MissingLabelsError, find_named_columns, select_columns
from ...data.tables.headers import ColumnRequest, normalize_column_name
from ...data.tables.reader import open_table
from ...data.tables.row_selection import select_rows
from ...data.tables.table import (
    ABSENT,
    MISSING_LABEL_TEXTS,
    ErrorValue,
    Record,
    Table,
    TableLike,
    count_filled_cells,
    get_cell_text,
    get_cell_value,
)
from ...data.tables.writer import escape_spreadsheet_text
from ...data.text_files import FilePath
from ...options import FileOptions
from .spans import AnnotatedText, convert_spans_to_sentences
from .tag_schemes import Sentence

log = logging.getLogger("minibert")

WORD_NAMES = ("tokens", "words", "token", "word", "form", "chars", "char", "text")
TAG_NAMES = ("nertags", "nerlabels", "tags", "labels", "ner", "nertag", "tag", "label", "upos", "postags", "pos")
SPAN_NAMES = ("entities", "spans", "ents", "predictedentities")
_GROUP_NAME = re.compile(r"(sentence|sent|document|doc)(id|idx|index|no|num|number)?")
_STRING_LITERAL = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|-?\d+""")


class _TaggedRow(NamedTuple):
    words: Sequence[str]
    tags: Sequence[object]


def open_tagged_table(source: FilePath | TableLike, options: FileOptions) -> Table:
    """Open `source`, recognizing the standard names of word, tag and span columns in its header."""
    return open_table(source, options, ColumnRequest(labels=True, names=(WORD_NAMES, None, TAG_NAMES + SPAN_NAMES)))


def read_tagged_table(table: Table, options: FileOptions) -> list[Sentence]:
    """Read the sentences of `table` from the columns in `options`. The tag column's values select the layout."""
    if not table.sample:
        raise table.create_error("it has no rows")
    word_index = _find_column(table, options.text_column, "text", WORD_NAMES)
    tag_index = _find_column(table, options.label_column, "label", TAG_NAMES)
    span_index = None if options.label_column else _find_column(table, None, "label", SPAN_NAMES)
    sample_tags = [] if tag_index is None else [get_cell_value(cells[tag_index]) for cells in table.sample]
    if any(map(_contains_spans, sample_tags)) and (
        span_index is None or normalize_column_name(table.names[span_index]) != "entities"
    ):
        span_index = tag_index
    has_tag_lists = any(is_list(tags) and len(tags) and not _contains_spans(tags) for tags in sample_tags)
    has_word_lists = word_index is not None and any(
        is_list(get_cell_value(cells[word_index])) for cells in table.sample
    )
    table.rows = (record for record in table.rows if record[1] != table.names)
    if span_index is not None and not (has_tag_lists and has_word_lists):
        _log_column_choice(table, span_index, SPAN_NAMES, options)
        return _read_span_rows(table, span_index, options)
    if word_index is None or tag_index is None:
        expected = "columns called tokens and tags, or text and entities"
        cause = f"it needs {expected}, not {', '.join(table.names):.300}. Choose with `text_column` and `label_column`"
        error_class = ValueError if word_index is None else MissingLabelsError
        raise error_class(table.create_error(cause))
    _log_column_choice(table, tag_index, TAG_NAMES, options)
    is_sentence_row = [
        is_list(tags) or bool(re.match(r"\[|\S+\s+\S", get_cell_text(tags).strip())) for tags in sample_tags
    ]
    if has_word_lists or 2 * sum(is_sentence_row) > len(is_sentence_row):
        rows = list(_read_sentence_rows(table, word_index, tag_index))
    else:
        rows = list(_read_word_rows(table, word_index, tag_index))
    if rows and not any(word.strip() for row in rows for word in row.words):
        raise MissingLabelsError(
            table.create_error("it has no words with tags: choose their column with `text_column`")
        )
    class_names = table.class_names.get(table.names[tag_index])
    sentences = [
        Sentence(words, [class_names[int(str(tag))] if class_names else str(tag).strip() for tag in tags])
        for words, tags in rows
        if not any(_is_missing_tag(tag) for tag in tags)
    ]
    return _report_missing_tags(table, sentences, len(rows))


def _find_column(table: Table, explicit_name: object, role: str, score_header: Sequence[str]) -> int | None:
    if explicit_name is not None:
        return find_named_columns(table, explicit_name, role)[0]
    names = list(map(normalize_column_name, table.names))
    return next((names.index(name) for name in score_header if name in names), None)


def _log_column_choice(table: Table, index: int, score_header: Sequence[str], options: FileOptions) -> None:
    other_names = [
        name for name in table.names if normalize_column_name(name) in score_header and name != table.names[index]
    ]
    if other_names and options.label_column is None:
        log.warning("The tags are column %r, not %s.", table.names[index], " or ".join(map(repr, other_names)))


def _contains_spans(cell: object) -> bool:
    if isinstance(cell, str):
        return bool(re.match(r"\s*(\{\s*['\"]|\[\s*[\[({])", cell))
    return isinstance(cell, dict) or (
        isinstance(cell, list) and any(isinstance(item, list | tuple | dict) for item in cell)
    )


def _is_missing_tag(tag: object) -> bool:
    if isinstance(tag, str):
        return tag.strip() in MISSING_LABEL_TEXTS
    return tag is None or tag < 0  # type: ignore[operator]


def _report_missing_tags(table: Table, sentences: list[Sentence], row_count: int) -> list[Sentence]:
    if not sentences:
        raise MissingLabelsError(table.create_error("it has no tagged sentences"))
    if missing_count := row_count - len(sentences):
        counts = f"{missing_count:,} of {row_count:,}"
        log.warning("%s sentences have words with no tag, and are left out.", counts)
    return sentences


def _read_span_rows(table: Table, span_index: int, options: FileOptions) -> list[Sentence]:
    is_prediction = normalize_column_name(table.names[span_index]).startswith("predicted")
    # In a CSV or TSV file, `minibert tag` writes an apostrophe before a text such as "@home". Offsets do not count it.
    has_formula_guards = is_prediction and table.is_grid and table.sheet is None
    text_names = ["" if index == span_index else name for index, name in enumerate(table.names)]
    columns = select_columns(
        replace(table, names=text_names), replace(options, label_column=None), ColumnRequest(False, pair=False)
    )
    table.rows = (record for record in table.rows if count_filled_cells(record[1]))
    annotated_texts = []
    row_count = 0
    for row in select_rows(table, columns):
        text = row.text
        if has_formula_guards and text.startswith("'") and text == escape_spreadsheet_text(text[1:]):
            text = text[1:]
        cell = row.cells[span_index]
        if cell is ABSENT and table.is_grid:
            raise table.create_error(f"the row ends before the column {table.names[span_index]!r}", row.line)
        entities = table.read_value(cell, row.line)
        is_empty = entities is None or (isinstance(entities, str) and not entities.strip())
        if not text.strip() and (is_empty or get_cell_text(entities) == "[]"):
            continue
        row_count += 1
        is_error = isinstance(cell, ErrorValue) or (
            isinstance(entities, str) and not is_empty and entities in MISSING_LABEL_TEXTS
        )
        if not is_error and (entities is not None or table.is_grid):  # in a sheet, an empty cell means no entities
            annotated_texts.append(AnnotatedText(row.line, text, [] if is_empty else entities))
    return _report_missing_tags(table, convert_spans_to_sentences(annotated_texts, table.create_error), row_count)


def _read_sentence_rows(table: Table, word_index: int, tag_index: int) -> Iterator[_TaggedRow]:
    for line_number, cells in table.rows:
        if table.is_grid and not count_filled_cells(cells):
            continue
        tag_cell = table.read_value(cells[tag_index], line_number)
        word_cell = table.read_value(cells[word_index], line_number)
        tags = _parse_list(tag_cell)
        words = _parse_list(word_cell)
        if tag_cell is None or (isinstance(tag_cell, str) and tag_cell.strip() in MISSING_LABEL_TEXTS):
            yield _TaggedRow([], [None])
        elif words is None or tags is None or len(words) != len(tags):
            cause = f"{table.names[word_index]} and {table.names[tag_index]} must be lists of one length"
            raise table.create_error(cause, line_number)
        else:
            yield _TaggedRow(list(map(get_cell_text, words)), tags)


def _parse_list(cell: object) -> list[object] | None:
    """Accept a list, its text as JSON, Python or NumPy writes it, or items that are separated by spaces."""
    if not isinstance(cell, str):
        return list(cell) if is_list(cell) else None
    if not re.fullmatch(r"\[[\s,]*\]", _STRING_LITERAL.sub("", cell.strip())):
        return list(cell.split())
    try:
        return json.loads(cell)
    except ValueError:
        try:
            return list(map(ast.literal_eval, _STRING_LITERAL.findall(cell)))
        except (ValueError, SyntaxError):
            return None


def _read_word_rows(table: Table, word_index: int, tag_index: int) -> Iterator[_TaggedRow]:
    records = [record for record in table.rows if not _is_comment(record[1], word_index, tag_index)]
    words: list[str] = []
    tags: list[object] = []
    starts = _find_sentence_starts(table, records, (word_index, tag_index))
    for (line_number, cells), is_start in zip(records, starts, strict=True):
        if is_start and words:
            yield _TaggedRow(words, tags)
            words = []
            tags = []
        if not count_filled_cells(cells):
            continue
        if cells[word_index] is ABSENT or cells[tag_index] is ABSENT:
            raise table.create_error(
                f"it needs both {table.names[word_index]!r} and {table.names[tag_index]!r}", line_number
            )
        words.append(get_cell_text(table.read_value(cells[word_index], line_number)))
        tags.append(get_cell_text(table.read_value(cells[tag_index], line_number)))
    if words:
        yield _TaggedRow(words, tags)


def _is_comment(cells: Sequence[object], word_index: int, tag_index: int) -> bool:
    return cells[word_index] == "-DOCSTART-" or (cells[tag_index] is ABSENT and get_cell_text(cells[0]).startswith("#"))


def _find_sentence_starts(table: Table, records: list[Record], used_indices: tuple[int, int]) -> list[bool]:
    """Use the sentence and document ids, else the blank rows, else a first column that numbers sentences or words."""
    names = {index: normalize_column_name(name) for index, name in enumerate(table.names) if index not in used_indices}
    id_indices = [index for index, name in names.items() if _GROUP_NAME.fullmatch(name)]
    is_blank = [not count_filled_cells(cells) for _, cells in records]
    has_sentence_ids = any(names[index].startswith("sent") for index in id_indices)
    starts = [False] * len(records) if has_sentence_ids else is_blank
    if not has_sentence_ids and not any(is_blank) and 0 in names and 0 not in id_indices:
        row_ids = [get_cell_text(cells[0]).strip() for _, cells in records]
        runs = [row_id for row_id, _ in groupby(row_ids)]
        if len(runs) == len(set(runs)) < len(row_ids):  # each value is in one run of rows, as a sentence id is
            id_indices.append(0)
        else:
            starts = [row_id == row_ids[0] and row_id in ("0", "1") for row_id in row_ids]
    for index in id_indices:
        current_id = ""
        for row_index, (_, cells) in enumerate(records):
            row_id = get_cell_text(cells[index]).strip() or current_id  # an id can be on the sentence's first row only
            starts[row_index] |= row_id != current_id
            current_id = row_id
    return starts
