"""Select the text, pair and label columns of a table. An ambiguous table raises ValueError."""

import logging
import re
from collections.abc import Sequence
from typing import NamedTuple

from ...options import FileOptions
from ..text_files import get_display_name
from . import headers
from .headers import (
    ID_NAMES,
    LABEL_NAMES,
    NUMBERS,
    TEXT_NAMES,
    ColumnNames,
    ColumnRequest,
    normalize_column_name,
    split_names,
)
from .table import BOOLEAN_VALUES, MISSING_LABEL_TEXTS, Table, get_cell_text

log = logging.getLogger("minibert")


ColumnIndices = tuple[int, ...]


class SelectedColumns(NamedTuple):
    """The column indices of each role. Several text columns are joined; several label columns are multi-hot."""

    text: ColumnIndices
    pair: ColumnIndices = ()
    label: ColumnIndices = ()

    def names(self, table: Table) -> tuple[ColumnNames, ...]:
        """Return the names of these columns in `table`, in the form of `ColumnRequest.names`."""
        names_by_role = ([table.names[index].strip() for index in indices] for indices in self)
        return tuple(None if not any(names) else names[0] if len(names) == 1 else names for names in names_by_role)


class MissingLabelsError(ValueError):
    """The table has texts, but not the label column that the training data had."""


def describe_columns(names: Sequence[ColumnNames]) -> str:
    """Format the `names` of the text, pair and label columns for a log message."""
    roles = zip(("text", "pair", "label"), names, strict=True)
    return ", ".join(f"{role} {name if isinstance(name, str) else ','.join(name)!r}" for role, name in roles if name)


def select_columns(table: Table, options: FileOptions, column_request: ColumnRequest) -> SelectedColumns:
    """Return the columns that `options` names, and infer the others that `column_request` needs."""
    explicit_columns = SelectedColumns(
        find_named_columns(table, options.text_column, "text"),
        find_named_columns(table, options.pair_column, "pair"),
        find_named_columns(table, options.label_column if column_request.labels else None, "label"),
    )
    indices = [*explicit_columns.text, *explicit_columns.pair, *explicit_columns.label]
    if len(set(indices)) < len(indices):
        raise table.create_error("the text, the pair and the label must be different columns")
    if any(table.names):
        return _NameSelector(table, column_request).select_columns(explicit_columns)
    return _select_by_content(table, explicit_columns, options, column_request)


def _find_columns_by_name(table: Table, name: str) -> list[int]:
    """Return the indices of the columns called exactly `name`, or else of those with the same normalized name."""
    exact_matches = [index for index, other in enumerate(table.names) if other.strip() == name.strip()]
    return exact_matches or [
        index for index, other in enumerate(table.names) if normalize_column_name(other) == normalize_column_name(name)
    ]


def find_named_columns(table: Table, names: object, role: str) -> ColumnIndices:
    """Return the indices of the columns that the option `{role}_column` names."""
    if names is None or names is False:
        return ()
    indices = []
    is_single_name = isinstance(names, str) and names.strip() in map(str.strip, table.names)
    for name in [str(names)] if is_single_name else split_names(names):
        matches = _find_columns_by_name(table, name)
        if len(matches) > 1:
            raise table.create_error(
                f"{len(matches)} columns are called {name!r}: set `{role}_column` to a number from 1"
            )
        if not matches and not (name.strip().isdecimal() and 1 <= int(name) <= len(table.names)):
            raise create_selection_error(table, f"`{role}_column` {name!r} is not among its columns", role == "label")
        indices.append(matches[0] if matches else int(name) - 1)
    return tuple(indices)


def create_selection_error(table: Table, cause: str, lacks_labels: bool = False) -> ValueError:
    if any(table.names):
        description = f"Its columns are {', '.join(table.names):.500}"
    else:
        first_row = ", ".join(get_cell_text(cell)[:40] for cell in table.sample[0]) if table.sample else ""
        description = f"Its first row is {first_row:.300}"
    error = table.create_error(f"{cause}. {description}")
    return MissingLabelsError(str(error)) if lacks_labels else error


def get_sample_values(table: Table, index: int) -> list[str]:
    return [get_cell_text(cells[index]).strip() if index < len(cells) else "" for cells in table.sample]


class _NameSelector:
    """Assign the columns of a table with a header to roles. Each column is assigned at most once."""

    def __init__(self, table: Table, column_request: ColumnRequest) -> None:
        self.table = table
        self.request = column_request
        self.keys = [normalize_column_name(name) for name in table.names]
        self.assigned_indices: set[int] = set()
        self.warnings: list[str] = []

    def select_columns(self, explicit_columns: SelectedColumns) -> SelectedColumns:
        """Try the explicit columns, the training data's names, the standard names, then the only remaining column."""
        table = self.table
        request = self.request
        text, pair, label = explicit_columns
        self._assign_columns([*text, *pair, *label])
        text = text or self._assign_by_training_names(request.names[0])
        is_text_inferred = not text
        if request.pair is not False:
            pair = pair or self._assign_by_training_names(request.names[1])
        if not pair and (request.pair or (request.pair is None and not text)):
            text, pair = self._assign_by_pair_names(text)
        text = text or self._assign_by_standard_names("text", TEXT_NAMES, headers.FALLBACK_TEXT_NAMES)
        if request.labels:
            label = label or self._assign_by_training_names(request.names[2])
            label = label or self._assign_columns(_find_multi_hot_columns(table, self._find_unassigned(*ID_NAMES)))
            label = label or self._assign_by_standard_names("label", LABEL_NAMES, headers.FALLBACK_LABEL_NAMES)
        if not text:
            candidates = [index for index in self._find_unassigned(*ID_NAMES, *LABEL_NAMES) if _has_words(table, index)]
            text = self._assign_only_candidate("text", candidates)
        if request.pair:
            pair = pair or self._assign_only_candidate("pair", self._find_unassigned(*ID_NAMES, *LABEL_NAMES))
        if request.labels:
            label = label or self._assign_only_candidate("label", self._find_unassigned(*ID_NAMES, *TEXT_NAMES))
        if request.names[0] and is_text_inferred and not self.warnings:
            self.warnings.append(
                f"there is no column {request.names[0]!r}, so the text is column {table.names[text[0]]!r}"
            )
        for warning in self.warnings:
            log.warning("%s: %s.", get_display_name(table.path) if table.path else "The table", warning)
        return SelectedColumns(text, pair, label)

    def _find_unassigned(self, *excluded_keys: str) -> list[int]:
        return [
            index
            for index, key in enumerate(self.keys)
            if key and index not in self.assigned_indices and key not in excluded_keys
        ]

    def _assign_columns(self, indices: Sequence[int]) -> ColumnIndices:
        self.assigned_indices.update(indices)
        return tuple(indices)

    def _assign_by_training_names(self, names: ColumnNames) -> ColumnIndices:
        is_single_name = isinstance(names, str) and normalize_column_name(names) in self.keys
        matches = [
            _find_columns_by_name(self.table, name) for name in ([str(names)] if is_single_name else split_names(names))
        ]
        if names and all(len(indices) == 1 and indices[0] not in self.assigned_indices for indices in matches):
            return self._assign_columns([indices[0] for indices in matches])
        return ()

    def _assign_by_pair_names(self, text: ColumnIndices) -> tuple[ColumnIndices, ColumnIndices]:
        """Return the text and pair columns of the first standard pair of names that is consistent with `text`."""
        keys = self.keys
        for first, second in headers.PAIR_NAMES:
            if first in keys and second in keys and text in ((), (keys.index(first),)):
                return self._assign_columns([keys.index(first)]), self._assign_columns([keys.index(second)])
        return text, ()

    def _assign_by_standard_names(
        self, role: str, standard_names: Sequence[str], fallback_names: Sequence[str]
    ) -> ColumnIndices:
        names = self.table.names
        unassigned = self._find_unassigned()
        standard = [index for index in unassigned if self.keys[index] in standard_names]
        candidates = [
            index for index in unassigned if index in standard or headers.has_last_word(names[index], fallback_names)
        ]
        matches = [index for index in standard if self.keys[index] == standard_names[0]] or standard or candidates
        if len(matches) > 1:
            listing = " and ".join(repr(names[index]) for index in matches)
            raise create_selection_error(self.table, f"columns {listing} both match: choose with `{role}_column`")
        if others := " or ".join(repr(names[index]) for index in candidates if index not in matches):
            self.warnings.append(
                f"the {role} is column {names[matches[0]]!r}, not {others}. Choose with `{role}_column`"
            )
        return self._assign_columns(matches)

    def _assign_only_candidate(self, role: str, candidates: list[int]) -> ColumnIndices:
        if len(candidates) != 1 or (role == "label" and self.request.names[2] and len(self.keys) > 2):
            cause = f"cannot determine which column contains the {role}: name it with `{role}_column`"
            raise create_selection_error(self.table, cause, role == "label")
        return self._assign_columns(candidates)


def _has_words(table: Table, index: int) -> bool:
    """Return whether the column contains anything other than numbers and dates."""
    return not table.sample or any(re.search(r"[^\W\d_TZ]", value) for value in get_sample_values(table, index))


def _find_multi_hot_columns(table: Table, candidates: list[int]) -> list[int]:
    """Return the 0/1 columns among `candidates` as classes, if no other candidate can be the label."""
    values = {index: get_sample_values(table, index) for index in candidates}
    distinct_values = {
        index: set(map(str.lower, set(values[index]) - MISSING_LABEL_TEXTS)) - {"-1", "-1.0"} for index in candidates
    }
    binary_indices = [
        index for index in candidates if distinct_values[index] and distinct_values[index] <= BOOLEAN_VALUES.keys()
    ]
    others_are_unique = all(
        len(set(values[index])) == len(table.sample) for index in candidates if index not in binary_indices
    )
    label_indices = [index for index in candidates if normalize_column_name(table.names[index]) in LABEL_NAMES]
    is_label_binary = len(label_indices) == 1 and label_indices[0] in binary_indices
    if len(binary_indices) > 2 and is_label_binary and normalize_column_name(table.names[label_indices[0]]) != "label":
        listing = ",".join(table.names[index] for index in binary_indices)
        raise create_selection_error(
            table, f"the label may be {table.names[label_indices[0]]!r} or all of {listing}: set `label_column`"
        )
    return binary_indices if len(binary_indices) > 1 and others_are_unique and not label_indices else []


def _select_by_content(
    table: Table, explicit_columns: SelectedColumns, options: FileOptions, column_request: ColumnRequest
) -> SelectedColumns:
    """Select the columns of a table without a header. The texts are the most varied columns, except numbers and ids."""
    text, pair, label = explicit_columns
    values = {index: get_sample_values(table, index) for index in range(len(table.names))}
    candidates = [
        index for index in values if index not in (*text, *pair, *label) and (any(values[index]) or not index)
    ]

    def score_text_column(index: int) -> tuple[bool, int, bool, int]:
        is_code = _are_ids(values[index]) or all(NUMBERS.fullmatch(value) for value in values[index] if value)
        return not is_code, len(set(values[index])), " " in "".join(values[index]), -index

    missing_text_count = (not text) + bool(column_request.pair and not pair)
    if len(candidates) < missing_text_count + (column_request.labels and not label):
        cause = "there is no tab, comma or other `delimiter` between the text and a label or second text"
        remedy = "If the labels are in another file, join the two into one table. CoNLL is for `task='tagging'`"
        raise create_selection_error(table, f"{cause}. {remedy}", len(candidates) == missing_text_count)
    text_indices = sorted(sorted(candidates, key=score_text_column, reverse=True)[:missing_text_count])
    others = [index for index in candidates if index not in text_indices]
    is_header_undecided = options.header is None and table.is_grid
    if is_header_undecided and headers.may_be_header(table, [values[index] for index in (*label, *others)]):
        advice = (
            "name its columns with `text_column` and `label_column`" if column_request.labels else "pass `header=True`"
        )
        raise create_selection_error(
            table, f"its first row may be a header: if so, {advice}; if not, pass `header=False`"
        )
    text = text or (text_indices.pop(0),)
    if column_request.labels and not label:
        label = tuple(index for index in others if len(others) == 1 or not _are_ids(values[index]))
        if len(label) != 1:
            raise create_selection_error(
                table, "it has no header: set `text_column` and `label_column` to numbers from 1"
            )
    elif missing_text_count and not all(_are_labels(values[index]) or _are_ids(values[index]) for index in others):
        advice = "pass `header=True`, a `text_column` from 1, or `input_format='lines'` if each line is a text"
        raise create_selection_error(table, f"it has several columns and no recognized header: {advice}")
    return SelectedColumns(text, pair or tuple(text_indices), label)


def _are_ids(values: list[str]) -> bool:
    is_unique = len(set(values)) == len(values) and any(map(str.isdigit, "".join(values)))
    return is_unique and all(re.fullmatch(r"[\w-]+", value, re.ASCII) for value in values)


def _are_labels(values: list[str]) -> bool:
    return all(map(NUMBERS.fullmatch, values)) or len(set(values)) <= len(values) / 2
