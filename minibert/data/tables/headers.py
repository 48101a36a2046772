"""The recognized column names, and the detection of a table's header row."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ...options import FileOptions
from .delimited import MAX_TITLE_ROWS, get_most_common_width
from .table import MISSING_LABEL_TEXTS, Table, count_filled_cells, get_cell_text

TEXT_NAMES = ("text", "texts", "sentence", "content", "review", "comment", "commenttext", "message", "utterance",
              "tweet", "body", "document", "query", "question", "title", "headline", "文本", "内容", "句子", "评论",
              "标题")  # fmt: skip
LABEL_NAMES = ("label", "labels", "class", "category", "target", "intent", "sentiment", "score", "quality", "tag",
               "tags", "topic", "rating", "goldlabel", "isduplicate", "标签", "类别", "分类")  # fmt: skip
PAIR_NAMES = (("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb"), ("sentencea", "sentenceb"),
              ("text", "textpair"), ("text", "pair"), ("1string", "2string"), ("question1", "question2"),
              ("premise", "hypothesis"), ("question", "sentence"), ("question", "context"),
              ("query", "passage"))  # fmt: skip
ID_NAMES = ("id", "idx", "index", "unnamed0", "indexlevel0", "编号", "序号")
# If no column has a name from the lists above, a name that ends in one of these words is used, such as "Review text".
FALLBACK_TEXT_NAMES = (*TEXT_NAMES, "description", "feedback", "summary", "subject", "abstract",
                       "comments", "reviews", "描述", "正文", "摘要")  # fmt: skip
FALLBACK_LABEL_NAMES = (*LABEL_NAMES, "stars", "polarity", "emotion", "情感", "类型")
_NAME_QUALIFIERS = ("customer", "user", "product", "ticket", "email", "news", "客户", "用户", "商品", "新闻")
_RECOGNIZED_NAMES = {*TEXT_NAMES, *LABEL_NAMES, *ID_NAMES, *(name for pair in PAIR_NAMES for name in pair)}
# A name may consist of these words: "Customer feedback" is a name, and "No comment" is not.
_NAME_WORDS = {*FALLBACK_TEXT_NAMES, *FALLBACK_LABEL_NAMES, *_NAME_QUALIFIERS}
NUMBERS = re.compile(r"(?=\D*+\d)[-+\d.,eE ]++")
_NAME = re.compile(r"[\w#.:/()-]{0,30}( [\w#.:/()-]{1,20}){0,2}|[^\s,;|]{1,6}", re.ASCII)

ColumnNames = str | Sequence[str] | None  # the name of one column, or the names of several


class ColumnRequest(NamedTuple):
    """The columns that a caller needs. With `pair=None`, a second text is read if the table has one."""

    labels: bool
    pair: bool | None = None
    names: Sequence[ColumnNames] = (None, None, None)  # the text, pair and label columns that a model was trained on


def normalize_column_name(name: str) -> str:
    """Return `name` in lowercase, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold()) or name.strip()


def split_names(names: object) -> list[str]:
    """Return `names`, which is a sequence or a comma-separated string, as a list."""
    if isinstance(names, list | tuple):
        return list(map(str, names))
    return ("" if names is None else str(names)).split(",")


def _split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`. Chinese is split into pairs of characters, its usual word length."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+|[^\0-\x7f]{1,2}", name) if _NAME.fullmatch(name.strip()) else []
    return [word.lower() for word in words]


def has_last_word(name: str, endings: Sequence[str]) -> bool:
    """Return whether `name` ends in one of the words in `endings`, unless it starts with "predicted" or "label"."""
    words = _split_words(name)
    return bool(words) and words[-1] in endings and words[0] not in ("predicted", "label")


def score_header(cells: Sequence[str], options: FileOptions, column_request: ColumnRequest) -> int:
    """Count the recognized column names in `cells`. A name from `options` or `column_request` counts twice."""
    requested_columns = (options.text_column, options.pair_column, options.label_column, *column_request.names)
    requested_names = {
        normalize_column_name(name)
        for names in requested_columns
        for name in (str(names or ""), *split_names(names))
        if not name.isdecimal()
    }
    score = 0
    for cell in cells:
        if not 0 < len(cell.strip()) < 500:
            continue
        name = normalize_column_name(cell)
        if name in requested_names:
            score += 2
        elif name in _RECOGNIZED_NAMES or set() < set(_split_words(cell)) <= _NAME_WORDS:
            score += 1
    return score


def are_column_names(cells: Sequence[str]) -> bool:
    """Return whether all `cells` are short and not numeric, as column names are."""
    return all(_NAME.fullmatch(cell.strip()) and not NUMBERS.fullmatch(cell) for cell in cells)


def find_header(rows: list[list[str]], options: FileOptions, column_request: ColumnRequest) -> int | None:
    """Return the index of the header in `rows`, none of which is blank, or None. The rows above it are titles."""
    if options.header is False or not rows:
        return None
    width = get_most_common_width(map(count_filled_cells, rows))
    first_rows = rows[:MAX_TITLE_ROWS]
    is_title = [count_filled_cells(cells) < width or cells[0].rstrip().endswith((":", "：")) for cells in first_rows]
    table_start = is_title.index(False) if False in is_title else 0
    scores = [score_header(cells, options, column_request) for cells in first_rows[: table_start + 4]]

    def differs_from_data(index: int) -> bool:
        names = rows[index]
        later_rows = (cells for cells in rows[index + 1 :] if cells != rows[index])
        recurs = any(
            name.strip() and name == cell for cells in later_rows for name, cell in zip(names, cells, strict=False)
        )
        return not recurs and are_column_names(
            [name for name in names if not score_header([name], options, column_request)]
        )

    if (max_score := max(scores[: table_start + 1])) > 1:
        header_index = max(index for index in range(table_start + 1) if scores[index] == max_score)
        # Group titles, such as merged cells above the column names, leave gaps that the next row fills.
        has_gaps = not all(map(str.strip, first_rows[header_index][1:width]))
        next_index = header_index + 1
        has_subheader = has_gaps and next_index < len(scores) and scores[next_index] >= max_score
        return next_index if has_subheader and are_column_names(rows[next_index]) else header_index
    if options.header:
        return table_start
    for index in range(table_start + 1, len(scores)):  # a title may be as wide as the table
        name_count = sum(bool(score_header([cell], options, column_request)) for cell in rows[index])
        if scores[index] > 1 and name_count >= min(width, 2) and differs_from_data(index):
            return index
    return table_start if scores[table_start] and differs_from_data(table_start) else None


def may_be_header(table: Table, non_text_columns: list[list[str]]) -> bool:
    """Return whether the first row may be a header with unrecognized names.

    `non_text_columns` has the sample values of the label and id columns of `table`.
    """
    first_row = [text for cell in table.sample[0] if (text := get_cell_text(cell).strip())] if table.sample else []
    if len(first_row) == 1 and not non_text_columns:  # a sentence is not a column name
        return len(first_row[0]) <= 60 and not first_row[0].endswith((".", "!", "。", "！"))
    if len(first_row) > 1 and first_row == list(map(str, range(len(first_row)))):  # pandas' default column names
        return True
    min_rows_per_value = 2 if are_column_names(first_row) else 20
    for name, *values in non_text_columns:
        lacks_digit = name and not re.search(r"\d", name) and all(re.search(r"\d", value) for value in values)
        is_outlier = name not in values and len(set(values)) <= len(values) / min_rows_per_value
        if values and (lacks_digit or is_outlier):
            return name not in MISSING_LABEL_TEXTS
    return bool(first_row) and not non_text_columns and are_column_names(first_row) and " " not in first_row[0]
