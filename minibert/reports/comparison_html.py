"""compare.html: the table, all learning curves on shared axes, and the F1 of each class, as one self-contained page.

The legend is HTML, so that the browser's fonts display names in any language.
"""

import statistics
from collections.abc import Sequence
from html import escape
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import quote

import numpy as np

from ..weights.model_directory import REPORT_FILE
from .comparison import Comparison, RunResult, SettingResult
from .html_report import MAX_MATRIX_CLASSES, render_label, render_page, render_svg
from .text_report import make_printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Each cycle through the colours uses the next dash pattern, so 24 settings have different lines.
_COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#17becf", "#222222")
_DASH_PATTERNS = ((), (4, 2), (1, 1.5))
_MAX_LOSS_POINTS = 25
_MAX_LINEAR_RATIO = 5  # of the longest curve to the shortest; above it, the horizontal axis is logarithmic
_STYLE = """
.settings td, .settings th { white-space: nowrap; padding: .2rem .45rem; font-size: 14px }
.settings td:first-child { white-space: normal; overflow-wrap: anywhere; min-width: 17rem }
.settings th[colspan] { text-align: center; border-left: 1px solid #e3e7ec } .best { font-weight: 600 }
.legend { columns: 24rem; overflow-wrap: anywhere; margin-bottom: .6rem; font-size: 14px }
.legend span { display: block; break-inside: avoid; padding-left: 2.3rem; text-indent: -2.3rem }
.key { margin-right: .4rem; vertical-align: middle } body:has(.legend span:hover) [id^=curve] { opacity: .12 }
body { max-width: 96rem }
"""


def render_comparison(comparison: Comparison) -> str:
    """Render the page. Without matplotlib, it has no learning curves."""
    winner_note, *notes = map(escape, comparison.list_notes())
    sections = [
        "<h1>Comparison</h1>",
        f"<p><b>{winner_note}</b>{''.join(f'<br>{note}' for note in notes)}</p>",
        _render_results(comparison),
        "<h2>Learning curves</h2>",
    ]
    if find_spec("matplotlib"):
        sections += [_render_legend(comparison.settings), _render_curves(comparison)]
    else:
        sections.append("<p class=note>To see the learning curves, install matplotlib and repeat the command.</p>")
    sections += _render_class_scores(comparison.settings)
    if find_spec("matplotlib"):
        sections += ["<h2>Report of each run</h2>", _render_report_links(comparison)]
    highlight_rules = [
        f"body:has(#key-{index}:hover) [id^=curve-{index}-] {{ opacity: 1 !important }}"
        for index in range(len(comparison.settings))
    ]
    return render_page("minibert comparison", sections, _STYLE + "\n".join(highlight_rules))


def _get_line_style(index: int) -> tuple[str, tuple[float, ...]]:
    """Return the colour and the dash pattern of the setting at `index`."""
    cycle_index, colour_index = divmod(index, len(_COLOURS))
    return _COLOURS[colour_index], _DASH_PATTERNS[cycle_index % len(_DASH_PATTERNS)]


def _render_name(index: int, setting: SettingResult) -> str:
    """Render a sample of the setting's line, and its name."""
    colour, dashes = _get_line_style(index)
    dash_array = " ".join(str(2 * length) for length in dashes) or "none"
    line = f'<path d="M0 4H30" stroke="{colour}" stroke-width="3" stroke-dasharray="{dash_array}"/>'
    return f'<svg class=key width="30" height="8">{line}</svg>{escape(make_printable(setting.name))}'


def _render_settings_table(
    header: str, settings: Sequence[SettingResult], rows: Sequence[Sequence[str]], winner: str | None = None
) -> str:
    """`header` and the cells of `rows` are HTML. Each row starts with the name of its setting."""
    html_rows = []
    for index, (setting, row) in enumerate(zip(settings, rows, strict=True)):
        cells = "".join(f"<td class=number>{cell}</td>" for cell in row)
        attribute = " class=best" if setting.name == winner else ""
        html_rows.append(f"<tr{attribute}><td>{_render_name(index, setting)}</td>{cells}</tr>")
    return f"<div class=scroll><table class=settings>{header}{''.join(html_rows)}</table></div>"


def _render_header(labels: Sequence[str]) -> str:
    return f"<tr><th>setting</th>{''.join(f'<th class=number>{render_label(label)}</th>' for label in labels)}</tr>"


def _render_results(comparison: Comparison) -> str:
    groups = comparison.group_columns()
    group_cells = "".join(f"<th colspan={len(columns)}>{name}</th>" for name, columns in groups.items())
    labels = [column.removeprefix(f"{name} ") for name, columns in groups.items() for column in columns]
    header = f"<tr><th></th>{group_cells}</tr>{_render_header(labels)}"
    rows = [
        [setting.format_cell(column).replace(" ± ", "<br>± ") for columns in groups.values() for column in columns]
        for setting in comparison.settings
    ]
    return _render_settings_table(header, comparison.settings, rows, comparison.winner)


def _render_class_scores(settings: Sequence[SettingResult]) -> list[str]:
    metrics = settings[0].runs[0].metrics
    split = "test" if "test" in metrics else "dev"
    class_names = list(metrics[split].get("classes", ()))
    if not 0 < len(class_names) <= MAX_MATRIX_CLASSES:
        return []
    rows = [
        [
            f"{statistics.fmean(run.metrics[split]['classes'][name]['f1'] for run in setting.runs):.4f}"
            for name in class_names
        ]
        for setting in settings
    ]
    table = _render_settings_table(_render_header(class_names), settings, rows)
    return [f"<h2>Mean F1 of each class ({split})</h2>", table]


def _render_report_links(comparison: Comparison) -> str:
    rows = [
        [f'<a href="./{quote(run.directory_name)}/{REPORT_FILE}">report</a>' for run in setting.runs]
        for setting in comparison.settings
    ]
    return _render_settings_table(
        _render_header([f"seed {seed}" for seed in comparison.seeds]), comparison.settings, rows
    )


def _render_legend(settings: Sequence[SettingResult]) -> str:
    keys = [f"<span id=key-{index}>{_render_name(index, setting)}</span>" for index, setting in enumerate(settings)]
    note = "Point at a name to highlight its curves."
    if len(settings[0].runs) > 1:
        note = f"A thick line is the mean of the seeds, and a thin line is one seed. {note}"
    return f"<p class=note>{note}</p><div class=legend>{''.join(keys)}</div>"


def _get_loss_curve(run: RunResult) -> np.ndarray:
    """Return rows of (epoch, training loss). Each averages consecutive log entries, which are too noisy to overlay."""
    points = np.array([(entry["epoch"], entry["loss"]) for entry in run.history if "loss" in entry])
    return np.array([chunk.mean(0) for chunk in np.array_split(points, min(len(points), _MAX_LOSS_POINTS))])


def _get_dev_curve(run: RunResult, x_name: str, metric: str) -> np.ndarray:
    """Return rows of (epoch or seconds, dev metric)."""
    return np.array([(entry[x_name], entry["dev"][metric]) for entry in run.history if "dev" in entry])


def _render_curves(comparison: Comparison) -> str:
    from matplotlib.figure import Figure

    metric = comparison.metric
    figure = Figure(figsize=(13, 8), layout="constrained")
    (score_axes, time_axes), (loss_axes, dev_loss_axes) = figure.subplots(2, 2)
    for index, setting in enumerate(comparison.settings):
        _plot_setting(score_axes, index, [_get_dev_curve(run, "epoch", metric) for run in setting.runs])
        _plot_setting(time_axes, index, [_get_dev_curve(run, "seconds", metric) for run in setting.runs])
        _plot_setting(loss_axes, index, [_get_loss_curve(run) for run in setting.runs])
        _plot_setting(dev_loss_axes, index, [_get_dev_curve(run, "epoch", "loss") for run in setting.runs])
    score_axes.set(title=f"Dev {metric}", xlabel="epoch")
    time_axes.set(title=f"Dev {metric} by training time", xlabel="seconds")
    loss_axes.set(title="Training loss", xlabel="epoch")
    dev_loss_axes.set(title="Dev loss", xlabel="epoch")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#eef1f4")
        _select_horizontal_scale(axes)
    return render_svg(figure)


def _select_horizontal_scale(axes: "Axes") -> None:
    """A baseline model trains for many more epochs than BERT, and for far fewer seconds."""
    from matplotlib.ticker import LogLocator, NullFormatter

    curve_ends = [np.max(line.get_xdata()) for line in axes.get_lines()]
    if 0 < _MAX_LINEAR_RATIO * min(curve_ends) < max(curve_ends):
        axes.set_xscale("log", nonpositive="mask")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_xlabel(f"{axes.get_xlabel()} (logarithmic)")


def _plot_setting(axes: "Axes", index: int, curves: Sequence[np.ndarray]) -> None:
    """Plot each seed, and their mean over the range that all seeds reach. Early stopping may shorten a curve."""
    colour, dashes = _get_line_style(index)
    style = (0, dashes) if dashes else "solid"
    shortest = min(curves, key=len)
    end = min(curve[-1, 0] for curve in curves)
    x = np.unique(np.minimum(shortest[:, 0], end))
    mean = np.mean([np.interp(x, *curve.T) for curve in curves], axis=0)
    marker = "o" if len(x) == 1 else ""
    lines = axes.plot(x, mean, color=colour, linestyle=style, linewidth=1.8, marker=marker, zorder=3)
    for curve in curves if len(curves) > 1 else ():
        lines += axes.plot(*curve.T, color=colour, linestyle=style, linewidth=0.6, alpha=0.35)
    for line_index, line in enumerate(lines):
        line.set_gid(f"curve-{index}-{axes.figure.axes.index(axes)}-{line_index}")
