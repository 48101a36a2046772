"""Infer the task from the values of the labels, never from their dtype. Ambiguous labels raise ValueError."""

import re
from collections import Counter

from .examples import Examples
from .label_parsing import (
    NUMBER,
    SEPARATOR,
    is_list,
    is_serialized_list,
    normalize_label,
    parse_multi_hot,
    split_label_list,
)

SINGLE_LABEL = "classification"
MULTI_LABEL = "multi-label"
REGRESSION = "regression"
_PLACEHOLDER = re.compile(r"[-–—_?.]+|n/a|nan|null", re.IGNORECASE)  # common spellings of "no label"
_CLASS_CODE = re.compile(r"\d+(\.[1-9]\d?)?")  # a section number, such as 1.2 or 1.10


def infer_task(examples: Examples) -> str:
    """Return SINGLE_LABEL, MULTI_LABEL or REGRESSION for `examples`, all of which must have a label."""
    for row_index, label in enumerate(examples.labels):
        if not isinstance(label, str | int | float) and _is_nested(label):
            remedy = "if it lists entities, pass `task='tagging'`"
            raise examples.create_error(
                row_index, f"the label is {label!r:.60}, not a class or a list of classes; {remedy}"
            )
    if any(map(is_list, examples.labels)):
        return MULTI_LABEL
    counts = Counter(map(normalize_label, examples.labels))
    if _has_label_lists(examples, counts):
        return MULTI_LABEL
    numeric_labels = [label for label in counts if NUMBER.fullmatch(label)]
    if suspicious := _find_suspicious_label(counts, numeric_labels):
        label, reason = suspicious
        row_index = list(map(normalize_label, examples.labels)).index(label)
        raise examples.create_error(
            row_index, f"the label {label!r} {reason}; if it is a class, pass `task={SINGLE_LABEL!r}`"
        )
    return REGRESSION if _has_continuous_labels(examples, counts, numeric_labels) else SINGLE_LABEL


def get_multi_hot_width(examples: Examples) -> int:
    """Return the length of the labels of `examples` if all are multi-hot vectors such as [0, 1, 0], and otherwise 0."""
    if examples.classes:
        return 0
    widths = []
    has_repeated_values = False  # a list of class indices would contain each index once
    for label in examples.labels:
        vector = parse_multi_hot(label)
        if vector is None:
            return 0
        widths.append(len(vector))
        has_repeated_values |= len(set(vector)) < len(vector)
    common_width = Counter(widths).most_common(1)[0][0]
    irregular_rows = [row_index for row_index, width in enumerate(widths) if width != common_width]
    if irregular_rows and has_repeated_values:
        cause = f"the label has {widths[irregular_rows[0]]} zeros and ones, where most rows have {common_width}"
        raise examples.create_error(irregular_rows[0], cause)
    return common_width if common_width > 1 and not irregular_rows else 0


def _is_nested(label: object) -> bool:
    if isinstance(label, list | tuple):
        return any(isinstance(item, list | tuple | dict) for item in label)
    return isinstance(label, dict)


def _has_label_lists(examples: Examples, counts: Counter[str]) -> bool:
    """Return whether the labels are lists in text form: serialized, multi-hot, or joined by a separator."""
    joined_labels = [label for label in counts if SEPARATOR.search(label)]
    if joined_labels and all(re.fullmatch(r"-?\d+(,\d+)?", label) for label in counts):
        cause = f"a label such as {joined_labels[0]!r} may be two classes or a decimal"
        raise _create_ambiguity_error(examples, cause, MULTI_LABEL, REGRESSION)
    if all(map(is_serialized_list, counts)) and any(re.search(r"[,'\"\d]", label) for label in counts):
        return True
    if get_multi_hot_width(examples):
        return True
    if not joined_labels:
        return False
    item_counts = Counter(item for label in counts for item in set(split_label_list(label)))
    joined_items = [item for label in joined_labels for item in split_label_list(label)]
    recurring_count = sum(item_counts[item] > 1 for item in joined_items)
    if any(item in counts for item in joined_items) and recurring_count >= 0.9 * len(joined_items):
        return True
    if recurring_count:
        cause = f"a label such as {joined_labels[0]!r} may be one class or several"
        raise _create_ambiguity_error(examples, cause, SINGLE_LABEL, MULTI_LABEL)
    return False


def _find_suspicious_label(counts: Counter[str], numeric_labels: list[str]) -> tuple[str, str] | None:
    """Return a label that is probably a typing error or a marker for a missing label, and the reason."""
    text_labels = counts.keys() - numeric_labels
    if len(text_labels) == 1 and len(numeric_labels) > 1:
        (label,) = text_labels
        if counts[label] == 1 or label.lower() in ("nan", "na", "n/a", "null", "none"):
            return label, f"is the only one that is not a number; if it means no label, pass `missing_label={label!r}`"
    rare_count = counts.total() / 20
    is_index_range = counts.keys() == set(map(str, range(-1, len(counts) - 1)))
    if is_index_range and len(counts) > 2 and counts["-1"] < rare_count:
        return "-1", "is rare; if it means no label, pass `missing_label=-1`"
    for label in filter(_PLACEHOLDER.fullmatch, counts):
        if counts[label] < rare_count or counts[label] == 1 < len(counts) - 1:
            return label, f"is rare; if it means no label, pass `missing_label={label!r}`"
    common_spellings: dict[str, str] = {}
    for label, _ in counts.most_common():
        common_spelling = common_spellings.setdefault(label.casefold().rstrip(".。"), label)
        if common_spelling != label:
            return label, f"looks like {common_spelling!r}"
    return None


def _has_continuous_labels(examples: Examples, counts: Counter[str], numeric_labels: list[str]) -> bool:
    """Return whether the labels are regression targets and not classes."""
    if all(map(_CLASS_CODE.fullmatch, numeric_labels)):
        for code in numeric_labels:
            if "." in code and code + "0" in counts:
                cause = f"the labels {code!r} and {code + '0'!r} may be two classes or one number"
                raise _create_ambiguity_error(examples, cause, SINGLE_LABEL, REGRESSION)
    has_decimals = any(float(label) % 1 for label in numeric_labels)
    if has_decimals and len(numeric_labels) > max(10, 0.9 * len(counts)):
        return True
    if has_decimals and len(numeric_labels) == len(counts):
        cause = f"the labels are {len(counts)} different numbers, some with decimals"
        raise _create_ambiguity_error(examples, cause, SINGLE_LABEL, REGRESSION)
    if len(counts) > max(20, len(examples) / 2):
        cause = f"{len(examples)} rows have {len(counts)} different labels. If `label_column` is correct"
        raise _create_ambiguity_error(examples, cause, SINGLE_LABEL, REGRESSION)
    return False


def _create_ambiguity_error(examples: Examples, cause: str, *tasks: str) -> ValueError:
    choices = " or ".join(f"`task={task!r}`" for task in tasks)
    return ValueError(f"{examples.name}: {cause}: specify the task with {choices}")
