"""Read tagged sentences from CoNLL columns, from tables, or from Python sequences."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice

from ...data.label_parsing import is_list
from ...data.tables.columns import MissingLabelsError
from ...data.tables.delimited import MAX_TITLE_ROWS
from ...data.tables.headers import ColumnRequest, normalize_column_name
from ...data.tables.reader import get_input_format, is_table, open_table
from ...data.tables.table import TableLike, count_filled_cells, get_cell_text
from ...data.text_files import STDIN, FilePath, create_line_error, get_display_name, read_lines
from ...options import FileOptions
from .spans import AnnotatedText, convert_spans_to_sentences
from .tag_schemes import Sentence, TagScheme, looks_like_tag
from .tagged_tables import SPAN_NAMES, TAG_NAMES, WORD_NAMES, open_tagged_table, read_tagged_table

CONLL_SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2", ".bioes", ".bmes")
_CONLLU_WIDTH = 10
_CONLLU_TAG_INDEX = 3  # the UPOS column

NumberedRow = tuple[int, list[str]]  # the line number and the columns


def convert_to_sentences(source: TableLike | Iterable[Sequence[object]]) -> list[Sentence]:
    """Convert `source`, which is a table, (words, tags) pairs or (text, entities) pairs, to sentences."""
    if is_table(source):
        return read_tagged_table(open_tagged_table(source, FileOptions()), FileOptions())
    rows = [Sentence(*row) for row in source]  # type: ignore[arg-type]
    has_tags = any(is_list(tags) and any(isinstance(tag, str) for tag in tags) for _, tags in rows)
    if has_tags or not all(isinstance(words, str) for words, _ in rows):
        return rows
    annotated_texts = [AnnotatedText(index, str(text), entities) for index, (text, entities) in enumerate(rows)]
    return convert_spans_to_sentences(annotated_texts, lambda cause, index: create_line_error(None, index, cause))


def read_conll(path: FilePath, encoding: str = "utf-8", **options: str | int | None) -> list[Sentence]:
    """Read tagged sentences from CoNLL columns, or from a table of tagged words or entity spans.

    Args:
        path: The file. docs/tasks.md lists the layouts.
        encoding: The encoding of a text file.
        **options: For a table, `text_column`, `label_column`, `input_format`, `delimiter` and `sheet`.
    """
    file_options = FileOptions(encoding=encoding, **options)  # type: ignore[arg-type]
    input_format = get_input_format(path, file_options)
    has_options = any(value is not None for value in options.values())
    if has_options or input_format in ("jsonl", "parquet", "excel"):
        return _read_table(path, file_options)
    if path != STDIN and os.path.isfile(path):
        first_lines = list(islice((line for _, line in read_lines(path, encoding) if line.strip()), MAX_TITLE_ROWS))
        if _is_table_file(first_lines, input_format):
            return _read_table(path, file_options)
    return _parse_blocks(_remove_comments(list(_read_blocks(path, encoding))), path)


def _is_table_file(first_lines: list[str], input_format: str | None) -> bool:
    """Return whether the file is a table. The suffix is not sufficient: CoNLL is often saved as .tsv or .csv."""
    if re.match(r'\s*(\[\s*)?\{\s*"\w+"\s*:', "".join(first_lines[:3])):
        return True
    for line in first_lines:
        names = {normalize_column_name(name) for name in re.split("[\t,;|]", line)}
        if len(names) > 1 and "predictedentities" in names:
            return True
        if input_format and not names.isdisjoint(WORD_NAMES) and not names.isdisjoint(TAG_NAMES + SPAN_NAMES):
            return True
    return input_format == "csv" and 2 * sum(bool(re.search("[,;|]", line)) for line in first_lines) > len(first_lines)


def _read_table(path: FilePath, options: FileOptions) -> list[Sentence]:
    table = open_tagged_table(path, options)
    names = set(map(normalize_column_name, table.names))
    has_named_columns = options.text_column or options.label_column or not names.isdisjoint(TAG_NAMES + SPAN_NAMES)
    if has_named_columns or not table.is_grid:
        return read_tagged_table(table, options)
    if not names.isdisjoint(WORD_NAMES) and not any(map(looks_like_tag, table.names)):
        return read_tagged_table(table, options)  # its error lists the columns
    if any(table.names):  # the first word is a common column name
        table = open_table(path, replace(options, header=False), ColumnRequest(labels=True))
    lines = [
        (
            line_number,
            [get_cell_text(table.read_value(cell, line_number)) for cell in cells[: count_filled_cells(cells)]],
        )
        for line_number, cells in table.rows
    ]
    blocks = [list(block) for is_filled, block in groupby(lines, lambda line: bool(line[1])) if is_filled]
    if blocks and not looks_like_tag(blocks[0][0][1][-1]) and _contains_tags([blocks[0][1:], *blocks[1:]], -1):
        cause = f"its first row may be a header with unknown names ({', '.join(blocks[0][0][1]):.300})"
        raise table.create_error(f"{cause}: name its columns with `text_column` and `label_column`")
    return _parse_blocks(blocks, path)


def _parse_blocks(blocks: list[list[NumberedRow]], path: FilePath) -> list[Sentence]:
    """Convert each block to a sentence. Each line of a block has a word and a tag."""
    names = [normalize_column_name(cell) for cell in blocks[0][0][1]] if blocks else []
    has_header = not set(names).isdisjoint(WORD_NAMES) and not set(names).isdisjoint(TAG_NAMES) and len(set(names)) > 1
    blocks = list(filter(None, [blocks[0][1:], *blocks[1:]])) if has_header else blocks
    width = _validate_width(blocks, path)
    word_index = 0
    tag_index = width - 1
    if width > 2 and all(block[0][1][0] in ("0", "1") or block[0][1][0].startswith("1-") for block in blocks):
        blocks = _regroup_numbered_lines(blocks)
        word_index = 1
        if width == _CONLLU_WIDTH:
            tag_index = _CONLLU_TAG_INDEX
        else:
            tag_index = next((index for index in range(2, width) if _contains_tags(blocks, index)), tag_index)
    elif _contains_tags(blocks, 0) and not _contains_tags(blocks, tag_index):
        word_index = width - 1
        tag_index = 0
    if has_header and len(names) == width:
        word_index = next(names.index(name) for name in WORD_NAMES if name in names)
        tag_index = next(names.index(name) for name in TAG_NAMES if name in names)
    sentences = [
        Sentence([cells[word_index] for _, cells in block], [cells[tag_index].strip() for _, cells in block])
        for block in blocks
    ]
    if all(word.isdecimal() for sentence in sentences for word in sentence.words):
        raise ValueError(f"{get_display_name(path)}: its first column contains numbers, where words are expected")
    if all(("/" in tag and not looks_like_tag(tag)) or tag[-1:] in "]}" for _, tags in sentences for tag in tags):
        raise ValueError(
            f"{get_display_name(path)} is not in CoNLL columns, which have one word and its tag on each line"
        )
    return sentences


def _validate_width(blocks: list[list[NumberedRow]], path: FilePath) -> int:
    """Return the number of columns, which must be at least 2, and the same on every line."""
    name = get_display_name(path)
    if not blocks:
        raise ValueError(f"{name} has no sentences")
    if all(len(cells) == 1 for block in blocks for _, cells in block):
        remedy = "If it is a CSV file, pass `input_format='csv'`"
        raise MissingLabelsError(f"{name} has one column, where a word and its tag are needed. {remedy}")
    width = max(len(blocks[0][0][1]), 2)
    for line_number, cells in (line for block in blocks for line in block):
        if len(cells) != width:
            cause = f"expected {width} columns, from the word to its tag, not {len(cells)}"
            raise create_line_error(path, line_number, cause)
    return width


def _regroup_numbered_lines(blocks: list[list[NumberedRow]]) -> list[list[NumberedRow]]:
    """Drop CoNLL-U's ranges (1-2) and empty nodes (1.1). If the first column numbers the sentences, split by it."""
    blocks = [[line for line in block if line[1][0].isdecimal()] for block in blocks]
    if len(blocks) == 1 and len({cells[0] for _, cells in blocks[0]}) < len(blocks[0]):
        return [list(lines) for _, lines in groupby(blocks[0], lambda line: line[1][0])]
    return blocks


def find_entity_spans(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Return (entity type, start, exclusive end) for each entity in the `tags` of one sentence."""
    return TagScheme.from_tags({"O", *tags}).find_spans(tags)


def _read_blocks(path: FilePath, encoding: str) -> Iterator[list[NumberedRow]]:
    block: list[NumberedRow] = []
    for line_number, line in read_lines(path, encoding):
        line = line.rstrip()
        if line and not line.startswith("-DOCSTART-"):
            cells = line.split("\t") if "\t" in line else list(filter(None, line.split(" ")))
            is_space = len(cells) == 1 and line.startswith(" ")  # in data that has a line for each character
            block.append((line_number, [" ", *cells] if is_space else cells))
        elif block:
            yield block
            block = []
    if block:
        yield block


def _remove_comments(blocks: list[list[NumberedRow]]) -> list[list[NumberedRow]]:
    """Remove each line that starts with #, unless it has a word's columns and follows a word or ends in a tag."""
    word_rows = [cells for block in blocks for _, cells in block if not cells[0].startswith("#")]
    tags = {cells[-1] for cells in word_rows}
    width = len(word_rows[-1]) if word_rows else 0
    filtered_blocks = []
    for block in blocks:
        lines: list[NumberedRow] = []
        for line_number, cells in block:
            is_tagged = lines or cells[-1] in tags or cells[-1] == "#" or looks_like_tag(cells[-1])
            if not cells[0].startswith("#") or (len(cells) == width and is_tagged):
                lines.append((line_number, cells))
        if lines:
            filtered_blocks.append(lines)
    return filtered_blocks


def _contains_tags(blocks: list[list[NumberedRow]], column_index: int) -> bool:
    tags = {cells[column_index].strip() for block in blocks for _, cells in block}
    return len(tags) > 1 and all(map(looks_like_tag, tags - {"0"}))
