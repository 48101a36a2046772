"""Select the query, passage, hard negative and score columns of a table. An ambiguous table raises ValueError."""

import logging
import re
from typing import NamedTuple

from ..options import FileOptions
from .tables.columns import ColumnIndices, create_selection_error, find_named_columns, get_sample_values
from .tables.headers import (
    ID_NAMES,
    LABEL_NAMES,
    NUMBERS,
    PAIR_NAMES,
    ColumnRequest,
    has_last_word,
    normalize_column_name,
)
from .tables.table import BOOLEAN_VALUES, MISSING_LABEL_TEXTS, Table
from .text_files import get_display_name

log = logging.getLogger("minibert")

QUERY_NAMES = ("query", "anchor", "question")
PASSAGE_NAMES = ("positive", "pos", "passage", "document", "answer", "context")
SCORE_NAMES = ("score", "label", "similarity", "relevance", "relevant", "isduplicate", "quality", "target", "rating")
COLUMN_REQUEST = ColumnRequest(labels=False, pair=True, names=(QUERY_NAMES, PASSAGE_NAMES, None))
_NAME_PAIRS = [*PAIR_NAMES, *[(query, passage) for query in QUERY_NAMES for passage in PASSAGE_NAMES]]
_NEGATIVE_NAME = re.compile(r"(hard)?neg(ative)?s?\d*")


class PairColumns(NamedTuple):
    """The column indices of each role. Several query or passage columns are joined."""

    query: ColumnIndices
    passage: ColumnIndices
    negatives: ColumnIndices
    score: ColumnIndices  # at most one


def select_pair_columns(table: Table, options: FileOptions) -> PairColumns:
    """Return the columns that `options` names, and select the others by name or by position."""
    query = find_named_columns(table, options.text_column, "text")
    passage = find_named_columns(table, options.pair_column, "pair")
    score = find_named_columns(table, options.label_column, "label")
    if len({*query, *passage, *score}) < len(query + passage + score) or len(score) > 1:
        raise table.create_error("the two texts and the score must be different columns, and the score only one")
    explicit_columns = PairColumns(query, passage, (), score)
    if any(table.names):
        return _select_by_name(table, explicit_columns)
    return _select_by_position(table, explicit_columns)


def _select_by_name(table: Table, explicit_columns: PairColumns) -> PairColumns:
    query, passage, _, score = explicit_columns
    keys = list(map(normalize_column_name, table.names))
    remaining = [
        index
        for index, key in enumerate(keys)
        if index not in query + passage + score
        and key not in ("", "qid", "pid", "docid", *ID_NAMES)
        and not has_last_word(table.names[index], ["id"])
    ]
    negatives = tuple(index for index in remaining if _NEGATIVE_NAME.fullmatch(keys[index]))
    score = score or tuple(index for index in remaining if keys[index] in SCORE_NAMES)
    if len(score) > 1:
        raise create_selection_error(table, "several columns may be the score: choose with `label_column`")
    remaining = [index for index in remaining if index not in negatives + score and keys[index] not in LABEL_NAMES]

    indices_by_key = {keys[index]: index for index in remaining}
    for query_key, passage_key in _NAME_PAIRS:
        if not query and not passage and {query_key, passage_key} <= indices_by_key.keys():
            query = (indices_by_key[query_key],)
            passage = (indices_by_key[passage_key],)
    query = query or tuple(index for index in remaining if keys[index] in QUERY_NAMES)[:1]
    passage = passage or tuple(index for index in remaining if keys[index] in PASSAGE_NAMES)[:1]
    remaining = [index for index in remaining if index not in query + passage]

    missing_count = (not query) + (not passage)
    if missing_count and (len(remaining) != missing_count or any(_is_numeric(table, index) for index in remaining)):
        cause = "cannot determine which columns contain the two texts: name them with `text_column` and `pair_column`"
        raise create_selection_error(table, cause)
    query = query or (remaining.pop(0),)
    passage = passage or (remaining.pop(0),)
    if negatives or score or not remaining or (explicit_columns.query and explicit_columns.passage):
        return PairColumns(query, passage, negatives, score)

    if numeric_names := [table.names[index] for index in remaining if _is_numeric(table, index)]:
        remedy = "if so, name it with `label_column`; if not, name the two texts with `text_column` and `pair_column`"
        raise create_selection_error(table, f"column {numeric_names[0]!r} may be the score: {remedy}")
    if len(remaining) > 1:
        return PairColumns(query, passage, (), ())
    table_name = get_display_name(table.path) if table.path else "The table"
    remedy = "To ignore it, name the two texts with `text_column` and `pair_column`"
    log.warning("%s: the hard negatives are column %r. %s.", table_name, table.names[remaining[0]], remedy)
    return PairColumns(query, passage, (remaining[0],), ())


def _select_by_position(table: Table, explicit_columns: PairColumns) -> PairColumns:
    """Without a header, the order is the query, the passage, and then either the negatives or the score."""
    query, passage, _, score = explicit_columns
    if query and passage:
        return explicit_columns
    remaining = [
        index
        for index in range(len(table.names))
        if index not in query + passage + score and any(get_sample_values(table, index))
    ]
    if not score and len(remaining) == 1 + (not query) + (not passage) and _is_numeric(table, remaining[-1]):
        score = (remaining.pop(),)
    if len(remaining) < (not query) + (not passage):
        raise create_selection_error(table, "there is no tab, comma or other `delimiter` between two texts")
    if any(_is_numeric(table, index) for index in remaining):
        cause = "it has no header: set `text_column`, `pair_column` and, for scores, `label_column` to numbers from 1"
        raise create_selection_error(table, cause)
    query = query or (remaining.pop(0),)
    passage = passage or (remaining.pop(0),)
    return PairColumns(query, passage, tuple(remaining), score)


def _is_numeric(table: Table, index: int) -> bool:
    """Return whether most values of the column are numbers. The others then raise an error that names their line."""
    values = [value for value in get_sample_values(table, index) if value not in MISSING_LABEL_TEXTS]
    number_count = sum(bool(NUMBERS.fullmatch(value)) or value.lower() in BOOLEAN_VALUES for value in values)
    return 2 * number_count > len(values)
