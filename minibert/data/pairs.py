"""Pairs of texts for training an embedder or a reranker, with optional hard negatives or scores."""

import logging
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..options import FileOptions
from .examples import Examples
from .label_parsing import NUMBER, is_empty, is_missing, normalize_label
from .pair_columns import COLUMN_REQUEST, select_pair_columns
from .tables.reader import is_table, open_table
from .tables.row_selection import read_label, read_text
from .tables.table import BOOLEAN_VALUES, TableLike, count_filled_cells
from .text_files import FilePath, create_line_error, get_display_name

log = logging.getLogger("minibert")

PairSource = FilePath | TableLike | Examples | Iterable[Sequence[object]]
EvaluationPairs = PairSource | tuple[PairSource, Iterable[object]]  # the tuple is (pairs, scores)


class TextPair(NamedTuple):
    """Without a `score`, `passage` matches `query`, and the `negatives` do not."""

    query: str
    passage: str
    negatives: tuple[str, ...] = ()
    score: float | None = None


class _Record(NamedTuple):
    """A row before validation."""

    line: int
    texts: Sequence[object]  # the query, the passage and any negatives
    score: object
    has_score_field: bool


def read_pairs(
    source: PairSource, scores: Iterable[object] | None = None, options: FileOptions | None = None
) -> list[TextPair]:
    """Read and validate pairs. Either all the returned rows have a score, or none has.

    Args:
        source: A path, a table, `Examples`, or tuples of a query, a passage, and then negatives or a score.
        scores: A number for each row, if `source` has none.
        options: How a file is read, and which columns are selected.
    """
    options = options or FileOptions()
    path: FilePath | None = None
    unit = "line"
    if isinstance(source, Examples):
        path = source.path
        unit = source.unit
        records = _read_examples(source)
    elif isinstance(source, str | os.PathLike) or is_table(source):
        path, unit, records = _read_table(source, options)
    else:
        records = _read_tuples(source)
    if scores is not None:
        records = _attach_scores(records, scores)

    name = get_display_name(path) if path else "the data"
    pairs = []
    for record in _remove_unscored_records(records, options, name):
        try:
            pairs.append(_convert_record(record))
        except ValueError as error:
            raise create_line_error(path, record.line, str(error), unit) from None
    if not pairs:
        raise ValueError(f"{name} has no rows{' with a score' if records else ''}")
    return pairs


def read_evaluation_pairs(data: EvaluationPairs, options: FileOptions) -> list[TextPair]:
    """As `read_pairs`. `data` may also be (pairs, scores), which differs from two rows by its first element."""
    if isinstance(data, tuple | list) and len(data) == 2 and not _is_row(data[0]):
        return read_pairs(data[0], data[1], options)  # type: ignore[arg-type]
    return read_pairs(data, None, options)  # type: ignore[arg-type]


def convert_to_scored_pairs(pairs: Sequence[TextPair]) -> list[TextPair]:
    """Return `pairs` if they have scores. Otherwise each passage gets the score 1, and each negative 0."""
    if pairs[0].score is not None:
        return list(pairs)
    if not any(pair.negatives for pair in pairs):
        raise ValueError(
            "a reranker needs irrelevant pairs too: give each pair a 0/1 label or a score, or add a column of negatives"
        )
    scored_pairs = []
    for pair in pairs:
        scored_pairs.append(TextPair(pair.query, pair.passage, score=1.0))
        scored_pairs += [TextPair(pair.query, negative, score=0.0) for negative in pair.negatives]
    return scored_pairs


def _is_row(value: object) -> bool:
    return isinstance(value, tuple | list) and bool(value) and isinstance(value[0], str)


def _read_examples(examples: Examples) -> list[_Record]:
    if not examples.pairs:
        raise ValueError(f"{examples.name} has single texts, not pairs: name the second column with `pair_column`")
    rows = zip(examples.lines or range(len(examples)), examples.keys(), examples.labels, strict=True)
    return [_Record(line, texts, label, True) for line, texts, label in rows]


def _read_table(source: FilePath | TableLike, options: FileOptions) -> tuple[FilePath | None, str, list[_Record]]:
    """Return the table's path, the unit of its line numbers, and its rows."""
    table = open_table(source, options, COLUMN_REQUEST)
    if not table.sample:
        raise table.create_error("it has no rows")
    columns = select_pair_columns(table, options)
    text_columns = [columns.query, columns.passage, *[(index,) for index in columns.negatives]]
    records = []
    for line, cells in table.rows:
        if not count_filled_cells(cells) or cells == table.names:  # the header repeats in concatenated files
            continue
        texts = [read_text(table, line, cells, indices) for indices in text_columns]
        score = read_label(table, line, cells, columns.score) if columns.score else None
        records.append(_Record(line, texts, score, bool(columns.score)))
    return table.path, table.unit, records


def _read_tuples(rows: Iterable[Sequence[object]]) -> list[_Record]:
    if isinstance(rows, Mapping):
        raise TypeError("pass a list of (query, passage) tuples or a table, not a dict")
    records = []
    for index, row in enumerate(rows.tolist() if hasattr(rows, "tolist") else rows):
        if isinstance(row, TextPair):
            records.append(_Record(index, (row.query, row.passage, *row.negatives), row.score, row.score is not None))
        elif not isinstance(row, tuple | list) or len(row) < 2:
            raise ValueError(f"row {index} is {row!r:.60}, not a pair of texts")
        elif len(row) == 3 and not isinstance(row[2], str) and not is_empty(row[2]):
            records.append(_Record(index, row[:2], row[2], True))
        else:
            records.append(_Record(index, row, None, False))
    return records


def _attach_scores(records: list[_Record], scores: Iterable[object]) -> list[_Record]:
    if isinstance(scores, str | os.PathLike) or not isinstance(scores, Iterable):
        raise TypeError("the second argument is a number for each pair: pass `model` by keyword")
    if any(record.has_score_field for record in records):
        raise ValueError("the pairs include scores already: pass them only once")
    values = scores.tolist() if hasattr(scores, "tolist") else list(scores)
    if len(values) != len(records):
        raise ValueError(f"there are {len(records)} pairs and {len(values)} scores")
    return [record._replace(score=value, has_score_field=True) for record, value in zip(records, values, strict=True)]


def _remove_unscored_records(records: list[_Record], options: FileOptions, name: str) -> list[_Record]:
    """If any row has a score field, remove the rows without a value in it, and log their number."""
    if not any(record.has_score_field for record in records):
        return records
    missing_key = None if options.missing_label is None else normalize_label(options.missing_label)
    scored = [
        record for record in records if not is_missing(record.score) and normalize_label(record.score) != missing_key
    ]
    if 0 < len(scored) < len(records):
        counts = f"{len(records) - len(scored):,} of {len(records):,}"
        log.warning("In %s, %s rows have no score, and are left out.", name, counts)
    return scored


def _convert_record(record: _Record) -> TextPair:
    query, passage, *negatives = record.texts
    texts: list[str] = []
    for text in (query, passage, *[negative for negative in negatives if not is_empty(negative)]):
        if not isinstance(text, str):
            raise ValueError(f"{text!r:.60} is not text")
        if not text.strip():
            raise ValueError(f"the {'second' if texts else 'first'} text is empty")
        texts.append(text)
    if not record.has_score_field:
        return TextPair(texts[0], texts[1], tuple(texts[2:]))
    if len(texts) > 2:
        raise ValueError("it has both a score and a negative: remove one of the two columns")
    return TextPair(texts[0], texts[1], score=_parse_score(record.score))


def _parse_score(value: object) -> float:
    text = normalize_label(value)
    if text.lower() in BOOLEAN_VALUES:
        return float(BOOLEAN_VALUES[text.lower()])
    if not NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        advice = ": write it with a decimal point" if re.fullmatch(r"[-+]?\d+,\d+", text) else ""
        raise ValueError(f"the score {value!r:.60} is not a number{advice}")
    return float(text)
