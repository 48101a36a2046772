"""The files that a finished run writes with its model: metrics, log and HTML report."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ..filesystem.files import JsonObject, read_text, write_json
from ..weights.model_directory import LOG_FILE, METRICS_FILE, REPORT_FILE
from .html_report import render_report


@dataclass(frozen=True)
class RunReport:
    metrics: JsonObject
    history: list[JsonObject]
    error_rows: Sequence[Sequence[object]] | None  # the table of misclassified examples

    def write(self, directory: Path) -> None:
        write_json(directory / METRICS_FILE, self.metrics)
        write_log(directory / LOG_FILE, self.history)
        if find_spec("matplotlib"):
            html = render_report(self.metrics, self.history, self.error_rows)
            (directory / REPORT_FILE).write_text(html, encoding="utf-8", errors="replace")


def read_log(path: Path) -> list[JsonObject]:
    try:
        return [json.loads(line) for line in read_text(path).splitlines()]
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}: the line {error.doc!r:.60} is not valid JSON") from error


def write_log(path: Path, history: list[JsonObject]) -> None:
    path.write_text("".join(json.dumps(entry) + "\n" for entry in history))
