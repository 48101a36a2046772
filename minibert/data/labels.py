"""The label space of a classifier, and the encoding of labels as targets for a loss."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from .examples import Examples
from .label_parsing import (
    NUMBER,
    is_empty,
    is_list,
    is_missing,
    is_serialized_list,
    normalize_label,
    parse_multi_hot,
    split_label_list,
)
from .task_inference import MULTI_LABEL, REGRESSION, SINGLE_LABEL, get_multi_hot_width, infer_task

log = logging.getLogger("minibert")

TASKS = (SINGLE_LABEL, MULTI_LABEL, REGRESSION)
PROBLEM_TYPES = {
    SINGLE_LABEL: "single_label_classification",
    MULTI_LABEL: "multi_label_classification",
    REGRESSION: "regression",
}
MAX_CLASSES = 50_000


class MultiLabelTargets:
    """The class indices of each row. Indexing returns a dense [rows, classes] bool array of those rows only."""

    def __init__(self, rows: list[list[int]], class_count: int) -> None:
        self.rows = rows
        self.classes = class_count
        self.counts = np.bincount(np.fromiter(chain.from_iterable(rows), np.int64), minlength=class_count)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: slice | np.ndarray | list[int]) -> np.ndarray:
        rows = self.rows[indices] if isinstance(indices, slice) else [self.rows[index] for index in indices]
        multi_hot = np.zeros((len(rows), self.classes), bool)
        for row_index, class_indices in enumerate(rows):
            multi_hot[row_index, class_indices] = True
        return multi_hot


@dataclass(frozen=True)
class LabelSpace:
    """A task and its classes, in the order of the model's outputs. If `indexed`, a label may be a class index."""

    task: str
    classes: list[Any]  # strings or numbers, as in the user's data
    indexed: bool = False

    @classmethod
    def from_examples(cls, examples: Examples, task: str | None = None) -> "LabelSpace":
        """Collect the classes of the training `examples`. If `task` is None, infer it from the labels."""
        if task not in (None, *TASKS):
            raise ValueError(f"`task` must be one of {', '.join(TASKS)}, not {task!r}")
        examples = _drop_unlabelled(examples, is_minus_one_missing=bool(examples.class_names))
        if not examples:
            raise ValueError(f"{examples.name} has no labels")
        task = task or infer_task(examples)
        if task == REGRESSION:
            _check_total_row(examples)
            return cls(task, ["value"])
        width = get_multi_hot_width(examples) if task == MULTI_LABEL else 0
        classes = list(examples.class_names or examples.classes or range(width)) or _collect_classes(examples, task)
        if not 2 <= len(classes) <= MAX_CLASSES:
            description = f"{len(classes):,} classes" if len(classes) != 1 else f"one class, {classes[0]!r}"
            raise ValueError(f"{examples.name} has {description}; from 2 to {MAX_CLASSES:,} are needed")
        return cls(task, classes, indexed=bool(examples.class_names))

    def select_labelled(self, examples: Examples) -> Examples:
        """Return the `examples` that have a label, and log the number of the others."""
        if self.task == REGRESSION:  # -1 is an ordinary value, unless it is the only one
            is_minus_one_missing = all(normalize_label(label) == "-1" for label in examples.labels)
        else:
            is_minus_one_missing = "-1" not in map(normalize_label, self.classes)
        labelled = _drop_unlabelled(examples, is_minus_one_missing)
        if self.task == MULTI_LABEL and labelled and not get_multi_hot_width(labelled):
            # Among labels that are joined by a separator, an empty cell means that no class applies.
            are_joined = not all(is_list(label) or is_serialized_list(label) for label in labelled.labels)
            labelled = _drop_unlabelled(examples, is_minus_one_missing, keep_empty=are_joined)
        if dropped_count := len(examples) - len(labelled):
            summary = f"{dropped_count:,} of {len(examples):,} rows have no label, and are left out"
            log.warning(
                "In %s, %s.", examples.name, summary if labelled else "no row has a label, so there is no score"
            )
        return labelled

    def encode(self, examples: Examples) -> Any:
        """Return the targets of `examples`, all of which must have a label.

        The type depends on `task`: an array of class indices, an array of values, or `MultiLabelTargets`.
        """
        for row_index, label in enumerate(examples.labels):
            if isinstance(label, dict) or (self.task != MULTI_LABEL and is_list(label)):
                raise examples.create_error(row_index, f"the label is {label!r:.60}, but the task is {self.task}")
        if self.task == REGRESSION:
            return np.array([_parse_value(examples, row_index) for row_index in range(len(examples))])
        if self.task == MULTI_LABEL:
            return self._encode_multi_label(examples)
        rows = [(normalize_label(label),) for label in examples.labels]
        class_indices = self._resolve_labels(examples, rows)
        return np.array([class_indices[label] for (label,) in rows])

    def compute_strata(self, targets: np.ndarray | MultiLabelTargets) -> np.ndarray:
        """Return the stratum of each row of `targets`: its class, its rarest class, or the decile of its value."""
        if isinstance(targets, MultiLabelTargets):
            frequency_ranks = np.argsort(targets.counts, kind="stable").argsort().tolist()
            return np.array([min((frequency_ranks[index] for index in row), default=0) for row in targets.rows])
        if self.task == SINGLE_LABEL:
            return targets
        return np.searchsorted(np.quantile(targets, np.linspace(0.1, 0.9, 9)), targets)

    def _encode_multi_label(self, examples: Examples) -> MultiLabelTargets:
        width = get_multi_hot_width(examples)
        class_count = len(self.classes)
        if width and width == class_count:
            index_rows = [np.flatnonzero(parse_multi_hot(label) or ()).tolist() for label in examples.labels]
            return MultiLabelTargets(index_rows, class_count)
        if width > 2:
            raise examples.create_error(0, f"the label has {width} zeros and ones for {class_count} classes")
        rows = [list(map(normalize_label, split_label_list(label))) for label in examples.labels]
        class_indices = self._resolve_labels(examples, rows)
        return MultiLabelTargets([list({class_indices[label] for label in labels}) for labels in rows], class_count)

    def _resolve_labels(self, examples: Examples, rows: Sequence[Sequence[str]]) -> dict[str, int]:
        """Map the normalized labels in `rows` to class indices. Raise ValueError for an unknown label."""
        class_indices = self._create_label_mapping(examples, set(chain.from_iterable(rows)))
        for row_index, labels in enumerate(rows):
            for label in labels:
                if label not in class_indices:
                    raise examples.create_error(row_index, self._describe_unknown_label(label, examples, rows))
        return class_indices

    def _create_label_mapping(self, examples: Examples, labels: set[str]) -> dict[str, int]:
        """Return the class indices by name or by index. One set of examples uses only one of the two notations."""
        by_name = {normalize_label(name): index for index, name in enumerate(self.classes)}
        indexed_names = examples.class_names or (self.classes if self.indexed else [])
        by_index = {
            str(index): by_name[name]
            for index, name in enumerate(map(normalize_label, indexed_names))
            if name in by_name
        }
        if examples.classes or len(labels & by_name.keys()) > len(labels & by_index.keys()):
            return by_name
        has_conflict = any(by_name.get(label, index) != index for label, index in by_index.items() if label in labels)
        if not examples.class_names and has_conflict and labels <= by_name.keys():
            raise examples.create_error(0, "the labels may be class names or class indices: pass `class_names`")
        return by_index or by_name

    def _describe_unknown_label(self, label: str, examples: Examples, rows: Sequence[Sequence[str]]) -> str:
        """List the classes of both the model and the data."""
        model_classes = _format_classes(self.classes)
        model_classes += f", numbered 0 to {len(self.classes) - 1}" if self.indexed else ""
        data_classes = examples.class_names or sorted(set(chain.from_iterable(rows)))
        names_by_index = {str(index): name for index, name in enumerate(examples.class_names or ())}
        name = names_by_index.get(label, label)
        return (
            f"the label {name!r:.60} is not among the training classes ({model_classes}). "
            f"The classes of the data are ({_format_classes(data_classes)}). "
            f"Rename the label, or pass `missing_label={label!r:.60}` if it means no label"
        )


def _drop_unlabelled(examples: Examples, is_minus_one_missing: bool, keep_empty: bool = False) -> Examples:
    def is_labelled(label: object) -> bool:
        if is_missing(label):
            return keep_empty and is_empty(label)
        return not (is_minus_one_missing and "-" in str(label) and normalize_label(label) == "-1")

    row_indices = [index for index, label in enumerate(examples.labels) if is_labelled(label)]
    return examples if len(row_indices) == len(examples) else examples.take(row_indices)


def _collect_classes(examples: Examples, task: str) -> list[str | float]:
    """Return the first spelling of each class, sorted numerically if all are numbers, and otherwise as text."""
    spellings: dict[str, object] = {}
    for label in examples.labels:
        for item in split_label_list(label) if task == MULTI_LABEL else [label]:
            spellings.setdefault(normalize_label(item), item)
    is_numeric = all(map(NUMBER.fullmatch, spellings))
    keys = sorted(spellings, key=lambda key: (float(key) if is_numeric else 0, key))
    return [_convert_to_builtin(spellings[key]) for key in keys]


def _convert_to_builtin(label: object) -> str | float:
    value = label.item() if isinstance(label, np.generic) else label
    return value if isinstance(value, int | float) else str(value).strip()


def _format_classes(classes: Sequence[object]) -> str:
    return ", ".join(f"{name!s:.60}" for name in classes[:20]) + (", ..." if len(classes) > 20 else "")


def _check_total_row(examples: Examples) -> None:
    """Raise ValueError if the last label is the sum of the others, as in the last row of a spreadsheet."""
    *values, last = (_parse_value(examples, row_index) for row_index in range(len(examples)))
    if len(values) > 5 and last > 2 * max(map(abs, values)) and math.isclose(sum(values), last, rel_tol=1e-4):
        raise examples.create_error(
            len(values), f"the label {last:g} is the sum of all the others: remove the row of totals"
        )


def _parse_value(examples: Examples, row_index: int) -> float:
    label = normalize_label(examples.labels[row_index])
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", label):
        cause = f"the comma in {label!r} may mark decimals or thousands: use a decimal point, or no separator"
        raise examples.create_error(row_index, cause)
    text = label.replace(",", ".")
    if not NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        raise examples.create_error(row_index, f"the label {label!r:.60} is not a number, which regression needs")
    return float(text)
