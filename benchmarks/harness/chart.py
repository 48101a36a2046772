"""Draw docs/speed.svg from the two runtime tables of docs/speed.md: python -m benchmarks.harness.chart"""

from pathlib import Path

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter, StrMethodFormatter

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
COLORS = {
    "minibert, student": "#1e5ab4",
    "minibert, teacher": "#7fa6dd",
    "transformers": "#e08a00",
    "ONNX Runtime": "#c23b3b",
    "OpenVINO": "#7a4fb3",
    "CTranslate2": "#3d8f52",
}
PANEL_TITLES = ("THUCNews, from BERT-base", "Banking77, from MiniLM")
MARKERS = {"fp32": "o", "int8": "D"}


def _draw_panel(axes: Axes, title: str, markdown_table: str) -> None:
    for line in markdown_table.splitlines()[2:]:
        model, runtime, precision, accuracy, speed = (cell.strip(" *") for cell in line.split("|")[1:-1])
        color = COLORS.get(runtime.partition(",")[0]) or COLORS[f"minibert, {model.lower()}"]
        axes.scatter(float(speed.replace(",", "")), float(accuracy), 45, color, marker=MARKERS[precision], alpha=0.8)
    max_accuracy = axes.get_ylim()[1]
    axes.set(title=title, xscale="log", ylim=(max_accuracy - 2.5, max_accuracy + 0.5))
    axes.set(xlabel="rows per second, on 2 CPU cores with AVX2", ylabel="test accuracy, %")
    min_speed, max_speed = axes.get_xlim()
    axes.set_xticks([tick for tick in (30, 100, 300, 1000, 3000) if min_speed <= tick <= max_speed])
    axes.xaxis.set(major_formatter=StrMethodFormatter("{x:,.0f}"), minor_formatter=NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    paragraphs = (DOCS_DIRECTORY / "speed.md").read_text(encoding="utf-8").split("\n\n")
    tables = [paragraph for paragraph in paragraphs if paragraph.startswith("| Model | Runtime |")]
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "minibert"})
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, title, table in zip(figure.subplots(1, 2), PANEL_TITLES, tables, strict=False):
        _draw_panel(axes, title, table)
    handles = {name: Line2D([], [], linewidth=6, color=color) for name, color in COLORS.items()}
    handles |= {name: Line2D([], [], linestyle="", marker=marker, color="gray") for name, marker in MARKERS.items()}
    figure.legend(handles.values(), handles, loc="outside right center", frameon=False)
    figure.savefig(DOCS_DIRECTORY / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
