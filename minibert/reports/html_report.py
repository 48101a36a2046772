"""The report of a training run, as one self-contained HTML page. Plots require matplotlib, from the `plot` extra."""

import io
import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

from .text_report import (
    CLASS_TABLE_HEADER,
    JsonObject,
    build_class_rows,
    build_distillation_table,
    describe_positive_class,
    describe_rows,
    find_top_confusions,
    format_cell,
    format_headline,
    make_printable,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_MATRIX_CLASSES = 150
MAX_SUMMARY_CLASSES = 30
MAX_LABEL_LENGTH = 40
_UNPLOTTED_METRICS = ("smoothed_loss", "calibration_error", "rmse", "mae")  # they would distort the score axis
_HEAD = '<meta charset=utf-8><meta name=viewport content="width=device-width">'
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.2rem; font-size: 1.2rem } svg { max-width: 100%; height: auto } .note { color: #556070 }
table { border-collapse: collapse } th, td { padding: .2rem .7rem; text-align: left; border-bottom: 1px solid #e3e7ec }
td.number, th.number { text-align: right; font-variant-numeric: tabular-nums } td { overflow-wrap: anywhere }
td:not(:last-child) { overflow-wrap: normal } .scroll { overflow-x: auto }
.matrix td { white-space: nowrap; text-align: center; border: 1px solid #eef1f4; min-width: 2.5rem; height: 2rem }
.matrix th { font-weight: 400; border: 0; white-space: nowrap; text-align: right }
.matrix thead th { text-align: center; vertical-align: bottom }
.matrix.many thead span { writing-mode: vertical-rl }
.matrix.dense { font-size: 9px; line-height: 11px } .matrix.dense td { min-width: 11px; height: 11px; padding: 0 }
.matrix.dense th { padding: 0 3px } .matrix.dense thead th { padding: 3px 0 }
"""


def _render_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rows = list(rows)
    if not rows:
        return "<p>None.</p>"
    attributes = [" class=number" if isinstance(value, int | float) else "" for value in rows[0]]
    # The rows may omit the last column of the header.
    html_rows = [[f"<th{attribute}>{escape(name)}</th>" for name, attribute in zip(header, attributes, strict=False)]]
    for row in rows:
        cells = zip(row, attributes, strict=True)
        html_rows.append([f"<td{attribute}>{escape(format_cell(value))}</td>" for value, attribute in cells])
    body = "".join(f"<tr>{''.join(html_cells)}</tr>" for html_cells in html_rows)
    return f"<table>{body}</table>"


def _render_learning_curves(history: Sequence[JsonObject], best_step: int) -> str:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    loss_axes, score_axes = figure.subplots(1, 2)
    training_entries = [entry for entry in history if "loss" in entry]
    training_steps = [entry["step"] for entry in training_entries]
    loss_axes.plot(training_steps, [entry["loss"] for entry in training_entries], label="training loss")
    dev_entries = [entry for entry in history if "dev" in entry]
    dev_steps = [entry["step"] for entry in dev_entries]
    for name in dev_entries[0]["dev"] if dev_entries else ():
        values = [entry["dev"].get(name, math.nan) for entry in dev_entries]  # a tagger's metrics depend on its output
        if name == "loss":
            loss_axes.plot(dev_steps, values, ".-", color="C1", label="dev loss")
        elif name not in _UNPLOTTED_METRICS:
            score_axes.plot(dev_steps, values, ".-", label=f"dev {name}")
    for axes, title in ((loss_axes, "Loss"), (score_axes, "Dev scores")):
        axes.axvline(best_step, color="gray", linestyle=":", label="saved model")
        axes.set(title=title, xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    return render_svg(figure)


def _render_reliability_diagram(bins: Sequence[Sequence[float]]) -> str:
    from matplotlib.figure import Figure

    row_counts, scores, accuracies = zip(*bins, strict=True)
    marker_sizes = [8 + 300 * count / sum(row_counts) for count in row_counts]
    figure = Figure(figsize=(4.2, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="gray", linestyle=":", label="perfect calibration")
    axes.scatter(scores, accuracies, marker_sizes, label="score bins")
    axes.set(xlabel="score", ylabel="accuracy")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, markerscale=0.5)
    return render_svg(figure)


def render_svg(figure: "Figure") -> str:
    """Return `figure` as an SVG element for an HTML page."""
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    document = buffer.getvalue()
    return document[document.index("<svg") :]


def render_label(label: object) -> str:
    """Return `label` as HTML text, truncated to `MAX_LABEL_LENGTH` characters."""
    return escape(make_printable(str(label), MAX_LABEL_LENGTH))


def _render_confusion_matrix(class_names: Sequence[str], confusion: Sequence[Sequence[int]]) -> str:
    """Render an HTML table, so that the browser's fonts display labels in any language."""
    labels = [render_label(name) for name in class_names]
    rows = []
    for true_index, counts in enumerate(confusion):
        cells = []
        for predicted_index, count in enumerate(counts):
            if not count:
                cells.append("<td></td>")
                continue
            opacity = (count / sum(counts)) ** 0.5  # the square root makes small counts visible
            background = "30 90 180" if true_index == predicted_index else "200 50 30"
            foreground = "#fff" if opacity > 0.6 else "#000"
            style = f"background:rgb({background} / {opacity:.2f});color:{foreground}"
            cells.append(f'<td style="{style}" title="{labels[true_index]} as {labels[predicted_index]}">{count}</td>')
        rows.append(f"<tr><th>{labels[true_index]}</th>{''.join(cells)}</tr>")
    header = "".join(f"<th><span>{label}</span></th>" for label in labels)
    css_classes = "matrix"
    if len(labels) > 6:
        css_classes += " many"
    if len(labels) > 20:
        css_classes += " dense"
    table = f'<table class="{css_classes}"><thead><tr><th></th>{header}</tr></thead>{"".join(rows)}</table>'
    return f"<div class=scroll>{table}</div>"


def _render_headlines(metrics: JsonObject) -> list[str]:
    paragraphs = []
    for split in ("dev_before", "dev", "test_before", "test"):
        if split not in metrics:
            continue
        text = f"<b>{split}</b> ({describe_rows(metrics[split])}): {format_headline(metrics[split])}"
        if interval := metrics[split].get("accuracy_interval"):
            text += f"<br>The 95% confidence interval of the accuracy is {interval[0]:.1%} to {interval[1]:.1%}."
        if "positive_class" in metrics[split]:
            text += f"<br>{escape(describe_positive_class(metrics[split]['positive_class']))}"
        paragraphs.append(f"<p>{text}</p>")
    return paragraphs


def _render_coverage(split_metrics: JsonObject) -> str:
    return _render_table(["min_score", "coverage", "accuracy"], split_metrics["coverage"])


def render_summary(title: str, classes: Sequence[object], metrics: JsonObject) -> str:
    """Render a classifier for display in a notebook. This does not require matplotlib.

    Args:
        title: The first line of the summary.
        classes: The class labels.
        metrics: The metrics of `fit` by split. It may be empty.
    """
    labels = [render_label(name) for name in classes[:MAX_SUMMARY_CLASSES]]
    if len(classes) > MAX_SUMMARY_CLASSES:
        labels.append("...")
    sections = [f"<p><b>{escape(title)}</b><br>{', '.join(labels)}</p>", *_render_headlines(metrics)]
    split_metrics = metrics.get("test") or metrics.get("dev", {})
    if "coverage" in split_metrics:
        sections.append(_render_coverage(split_metrics))
    return f"<div>{''.join(sections)}</div>"


def render_report(
    metrics: JsonObject, history: Sequence[JsonObject], misclassified_examples: Sequence[Sequence[object]] | None
) -> str:
    """Render report.html. Its details describe the test split if there is one, and otherwise the dev split.

    Args:
        metrics: The contents of metrics.json.
        history: The entries of log.jsonl.
        misclassified_examples: Rows of (line number, true label, predicted label, score or error), each optionally
            followed by its text. None omits that section.
    """
    training = metrics["training"]
    notes = "<br>".join(escape(make_printable(note)) for note in training["notes"])
    sections = [
        f"<h1>{escape(make_printable(str(training['model'])))}: {escape(training['task'])}</h1>",
        *_render_headlines(metrics),
        f"<p class=note>{notes}</p>",
    ]
    if "distillation" in training:
        sections.append("<h2>Teacher and students</h2>")
        sections.append(_render_table(*build_distillation_table(training["distillation"])))
    sections.append("<h2>Learning curves</h2>")
    sections.append(_render_learning_curves(history, training["best_step"]))
    split = "test" if "test" in metrics else "dev"
    if split in metrics:
        sections += _render_split_details(metrics, split, misclassified_examples)
    return render_page("minibert report", sections)


def render_page(title: str, sections: Iterable[str], extra_style: str = "") -> str:
    """Render a complete document from the HTML of its `title` and `sections`, and the CSS rules in `extra_style`."""
    head = f"{_HEAD}<title>{title}</title><style>{_STYLE}{extra_style}</style>"
    return f"<!doctype html><html lang=en><head>{head}</head><body>{''.join(sections)}</body></html>"


def _render_split_details(
    metrics: JsonObject, split: str, misclassified_examples: Sequence[Sequence[object]] | None
) -> list[str]:
    split_metrics = metrics[split]
    classes = split_metrics.get("classes", {})
    sections = []
    if "reliability" in split_metrics:
        sections += [
            f"<h2>Calibration ({split})</h2>",
            _render_reliability_diagram(split_metrics["reliability"]),
            "<p class=note>Coverage is the fraction of rows that reach min_score. Accuracy is measured on them.</p>",
            _render_coverage(split_metrics),
        ]
    if "confusion" in split_metrics:
        if len(classes) <= MAX_MATRIX_CLASSES:
            sections.append(f"<h2>Confusion matrix ({split})</h2>")
            sections.append("<p class=note>Rows are true classes, and columns are predicted classes.</p>")
            sections.append(_render_confusion_matrix(list(classes), split_metrics["confusion"]))
        if len(classes) > 6:
            sections.append("<h2>Most frequent confusions</h2>")
            sections.append(_render_table(["true", "predicted", "rows"], find_top_confusions(split_metrics, 10)))
    if misclassified_examples is not None:
        title = "Most confident misclassifications" if classes else "Largest errors"
        header = ["line or row", "true", "predicted", "score" if classes else "error", "text"]
        sections.append(f"<h2>{title} ({split})</h2>")
        sections.append(_render_table(header, misclassified_examples))
        if not metrics["training"]["settings"].get("report_texts"):
            sections.append("<p class=note>To show the texts of these rows, train with --report-texts.</p>")
    if classes:
        sections.append(f"<h2>Classes ({split})</h2>")
        sections.append(_render_table(CLASS_TABLE_HEADER, build_class_rows(split_metrics)))
    return sections
