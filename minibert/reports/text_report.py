"""Plain-text reports and tables, aligned by display width so that they support Chinese labels."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

from ..filesystem.files import JsonObject

MAX_MATRIX_CLASSES = 20
MAX_MATRIX_HEADER_WIDTH = 90
CLASS_TABLE_HEADER = ("class", "precision", "recall", "f1", "support")
_CONTROL_CHARACTER = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def get_display_width(text: str) -> int:
    """Return the terminal columns that `text` occupies: two for a wide character, and none for a combining one."""
    if text.isascii():
        return len(text)
    visible = (char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible)


def describe_error(error: Exception) -> str:
    """Return the message of `error`. That of an OSError starts with the file name, and has no error number."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def make_printable(text: str, limit: int | None = None) -> str:
    """Return `text` on one line, with control characters escaped, and truncated to `limit` characters.

    Zero-width joiners and soft hyphens are preserved.
    """
    if limit and len(text) > limit:
        text = text[: limit - 3] + "..."
    return _CONTROL_CHARACTER.sub(lambda match: " " if match[0].isspace() else repr(match[0])[1:-1], text)


def format_cell(value: object) -> str:
    """Format a table value: a float with four decimals, a list with commas, and None as an empty string."""
    if isinstance(value, list):
        return ", ".join(map(format_cell, value))
    if isinstance(value, float):
        return f"{value:.4f}"
    return "" if value is None else make_printable(str(value))


def format_table(header: Sequence[object], rows: Iterable[Sequence[object]], aligns_right: bool = False) -> str:
    """Format `header` and `rows` as columns. Numbers are right-aligned, or with `aligns_right`, all but column 0."""
    rows = list(rows)
    is_numeric = [all(isinstance(row[index], int | float | None) for row in rows) for index in range(len(header))]
    if aligns_right:
        is_numeric[1:] = [True] * (len(header) - 1)
    formatted_rows = [[format_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(get_display_width, column)) for column in zip(*formatted_rows, strict=True)]
    return "\n".join("  ".join(map(_pad_cell, row, widths, is_numeric)).rstrip() for row in formatted_rows)


def _pad_cell(text: str, width: int, is_right_aligned: bool) -> str:
    padding = " " * (width - get_display_width(text))
    return padding + text if is_right_aligned else text + padding


def format_headline(metrics: JsonObject) -> str:
    """Format the scalar values of `metrics` on one line."""
    return ", ".join(f"{name} {format_cell(value)}" for name, value in metrics.items() if isinstance(value, float))


def describe_rows(metrics: JsonObject) -> str:
    """Return the row count of `metrics`, and their `method` if they were not measured on the saved model."""
    description = f"{metrics['rows']:,} rows"
    return f"{description}, {metrics['method']}" if "method" in metrics else description


def describe_positive_class(class_name: str) -> str:
    """Return the sentence that states which of two classes the metric `f1` describes."""
    return f"The positive class of f1 is {make_printable(class_name)}."


def find_top_confusions(metrics: JsonObject, count: int) -> list[tuple[str, str, int]]:
    """Return the `count` most frequent misclassifications in `metrics`, as (true class, predicted class, rows)."""
    class_names = list(metrics["classes"])
    confusions = [
        (class_names[true_index], class_names[predicted_index], row_count)
        for true_index, row_counts in enumerate(metrics["confusion"])
        for predicted_index, row_count in enumerate(row_counts)
        if row_count and true_index != predicted_index
    ]
    return sorted(confusions, key=lambda confusion: -confusion[2])[:count]


def build_class_rows(metrics: JsonObject) -> list[list[object]]:
    """Return a row under `CLASS_TABLE_HEADER` for each class in `metrics`."""
    return [[name, *scores.values()] for name, scores in metrics["classes"].items()]


def build_distillation_table(comparison: JsonObject) -> tuple[list[str], list[list[object]]]:
    """Return the header and rows of a teacher and its students, from the `distillation` entry of training metrics."""
    header = ["model", f"dev {comparison['metric']}", "in int8", "agreement", "rows/s", "in int8", "MB"]
    rows = []
    for model in comparison["models"]:
        name = model["model"] + (" (chosen)" if model["model"] == comparison["chosen"] else "")
        scores = [model[key] for key in ("score", "int8_score", "agreement")]
        costs = [model[key] for key in ("rows_per_second", "int8_rows_per_second", "megabytes")]
        rounded_costs = [cost and math.ceil(cost) for cost in costs]
        rows.append([name, *scores, *rounded_costs])
    return header, rows


def format_report(metrics: JsonObject, title: str = "") -> str:
    """Format the metrics of one split as text: the scalar metrics, a row for each class, and the confusion matrix.

    Args:
        metrics: The result of `evaluate`, or one split of a predictor's `metrics`, such as `metrics["dev"]`.
        title: A prefix for the first line, such as the name of the split.
    """
    if "rows" in metrics:
        title = f"{title} ({describe_rows(metrics)})".strip()
    summary = f"{title}: {format_headline(metrics)}" if title else format_headline(metrics)
    if interval := metrics.get("accuracy_interval"):
        summary += f"\nThe 95% confidence interval of the accuracy is {interval[0]:.4f} to {interval[1]:.4f}."
    if "positive_class" in metrics:
        summary += "\n" + describe_positive_class(metrics["positive_class"])
    sections = [summary]
    if classes := metrics.get("classes"):
        sections.append(format_table(CLASS_TABLE_HEADER, build_class_rows(metrics)))
        if "confusion" in metrics and len(classes) <= MAX_MATRIX_CLASSES:
            sections.append(_format_confusion_matrix(list(classes), metrics["confusion"]))
        elif "confusion" in metrics and (confusions := find_top_confusions(metrics, 10)):
            sections.append(format_table(["true", "most often mistaken for", "rows"], confusions))
    return "\n\n".join(sections)


def _format_confusion_matrix(class_names: list[str], confusion: list[list[int]]) -> str:
    """Label the columns with the class names, or number them if the names exceed `MAX_MATRIX_HEADER_WIDTH`."""
    column_labels = class_names
    row_labels = class_names
    if sum(get_display_width(name) + 2 for name in class_names) > MAX_MATRIX_HEADER_WIDTH:
        column_labels = [str(index + 1) for index in range(len(class_names))]
        row_labels = [f"{label:>2} {name}" for label, name in zip(column_labels, class_names, strict=True)]
    rows = [[label, *counts] for label, counts in zip(row_labels, confusion, strict=True)]
    return format_table(["true \\ predicted", *column_labels], rows)
