"""The result of `compare`: the mean and standard deviation of each setting, the best setting, and their tables."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ..filesystem.files import JsonObject
from ..migrations import COMPARISON_VERSION
from .markup_tables import escape_markdown, format_latex_table, format_markdown_table
from .significance import SIGNIFICANCE_LEVEL, compute_p_value
from .text_report import describe_positive_class, format_table, make_printable

# A table has those of these metrics that its task has, and the selection metric.
TABLE_METRICS = ("accuracy", "f1", "micro_f1", "macro_f1", "mcc", "pearson", "spearman", "rmse")
COST_COLUMNS = ("train s", "peak MB", "GPU MB", "rows/s", "CPU %", "size MB")
_PAPER_COST_COLUMNS = ("train s", "peak MB", "GPU MB")


@dataclass(frozen=True)
class RunResult:
    directory_name: str
    metrics: JsonObject  # the contents of metrics.json
    costs: JsonObject  # by the names in `COST_COLUMNS`
    history: list[JsonObject]  # the entries of log.jsonl

    def get_value(self, column: str) -> float | None:
        """Return the value of a cost, or of a column such as "dev accuracy". It is None if it was not measured."""
        if column in COST_COLUMNS:
            return self.costs.get(column)
        split, metric = column.split()
        return self.metrics.get(split, {}).get(metric)


@dataclass(frozen=True)
class SettingResult:
    name: str
    runs: Sequence[RunResult]  # one for each seed

    def get_values(self, column: str) -> list[float]:
        return [value for run in self.runs if (value := run.get_value(column)) is not None]

    def compute_mean(self, column: str) -> float | None:
        values = self.get_values(column)
        return statistics.fmean(values) if values else None

    def compute_deviation(self, column: str) -> float | None:
        """Return the sample standard deviation, or None for a single value."""
        values = self.get_values(column)
        return statistics.stdev(values) if len(values) > 1 else None

    def format_cell(self, column: str) -> str:
        """Format the mean of a cost, or the mean ± the standard deviation of a metric."""
        mean = self.compute_mean(column)
        if mean is None:
            return ""
        if column in COST_COLUMNS:
            return f"{mean:.1f}" if column == "train s" else f"{mean:.0f}"
        deviation = self.compute_deviation(column)
        return f"{mean:.4f}" if deviation is None else f"{mean:.4f} ± {deviation:.4f}"


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """The results of an experiment. `print` shows its tables, and `to_dict` returns its numbers."""

    settings: Sequence[SettingResult]
    seeds: Sequence[int]
    metric: str
    is_lower_better: bool = False
    diverged_names: Sequence[str] = ()

    @property
    def winner(self) -> str:
        """The name of the setting with the best mean of the dev metric."""
        return self._get_best_setting().name

    def _get_best_setting(self) -> SettingResult:
        select = min if self.is_lower_better else max
        return select(self.settings, key=lambda setting: statistics.fmean(self._get_dev_scores(setting)))

    def _get_dev_scores(self, setting: SettingResult) -> list[float]:
        return setting.get_values(f"dev {self.metric}")

    def compute_p_values(self) -> dict[str, float]:
        """Return the p-value of the winner's lead over each other setting. The result is empty for one seed."""
        best = self._get_best_setting()
        others = [setting for setting in self.settings if setting is not best and len(self.seeds) > 1]
        best_scores = self._get_dev_scores(best)
        return {setting.name: compute_p_value(best_scores, self._get_dev_scores(setting)) for setting in others}

    def find_settings_within_noise(self) -> list[str]:
        """Return the names of the settings over which the winner's lead is not significant."""
        return [name for name, p_value in self.compute_p_values().items() if p_value >= SIGNIFICANCE_LEVEL]

    def group_columns(self) -> dict[str, list[str]]:
        """Return the columns that have values, under the keys "dev", "test" and "cost"."""
        metrics = dict.fromkeys([*TABLE_METRICS, self.metric])
        groups = {split: [f"{split} {metric}" for metric in metrics] for split in ("dev", "test")}
        groups["cost"] = list(COST_COLUMNS)
        return {name: used for name, columns in groups.items() if (used := list(filter(self._has_values, columns)))}

    def _has_values(self, column: str) -> bool:
        return any(setting.get_values(column) for setting in self.settings)

    def _list_columns(self) -> list[str]:
        return [column for columns in self.group_columns().values() for column in columns]

    def list_notes(self) -> list[str]:
        """Return the sentences that accompany the table, starting with the winner."""
        has_seeds = len(self.seeds) > 1
        notes = [f"Best by {'mean ' if has_seeds else ''}dev {self.metric}: {self.winner}"]
        if len(self.settings) > 1:
            notes.append(self._describe_lead())
        if has_seeds:
            notes.append(f"Scores are the mean ± the standard deviation of {len(self.seeds)} seeds.")
        if positive_class := self.settings[0].runs[0].metrics["dev"].get("positive_class"):
            notes.append(describe_positive_class(positive_class))
        if self.diverged_names:
            notes.append(f"Left out, because a run diverged: {'; '.join(self.diverged_names)}")
        return list(map(make_printable, notes))

    def _describe_lead(self) -> str:
        if len(self.seeds) == 1:
            return "With one seed, the lead may be noise. Use several seeds to test it."
        if names := self.find_settings_within_noise():
            return f"The lead is within the noise (t-test, p >= {SIGNIFICANCE_LEVEL}) over: {'; '.join(names)}"
        return f"The lead over every other setting exceeds the noise (t-test, p < {SIGNIFICANCE_LEVEL})."

    def _build_table(self, columns: Sequence[str]) -> tuple[list[str], list[list[str]]]:
        rows = [[setting.name, *map(setting.format_cell, columns)] for setting in self.settings]
        return ["setting", *columns], rows

    def _build_paper_table(self) -> tuple[list[str], list[list[str]], int]:
        """Return the header, the rows and the winner's index. Of the costs, it has only time and memory."""
        columns = [name for name in self._list_columns() if name not in COST_COLUMNS or name in _PAPER_COST_COLUMNS]
        return *self._build_table(columns), [setting.name for setting in self.settings].index(self.winner)

    def __repr__(self) -> str:
        """The dev scores, the test scores and the costs are separate tables, so that they fit in a terminal."""
        tables = [self._build_table(columns) for columns in self.group_columns().values()]
        sections = [format_table(header, rows, aligns_right=True) for header, rows in tables]
        return "\n\n".join([*sections, "\n".join(self.list_notes())])

    def to_markdown(self) -> str:
        """Return the scores, time and memory as a Markdown table, followed by the notes."""
        table = format_markdown_table(*self._build_paper_table())
        return "\n\n".join([table, *map(escape_markdown, self.list_notes())])

    def to_latex(self) -> str:
        """Return the scores, time and memory as a LaTeX tabular environment, preceded by the notes as comments."""
        return "\n".join([*(f"% {note}" for note in self.list_notes()), format_latex_table(*self._build_paper_table())])

    def to_dict(self) -> JsonObject:
        """Return the contents of compare.json. `runs` has the mean of each column for each setting."""
        columns = self._list_columns()
        return {
            "format_version": COMPARISON_VERSION,
            "winner": self.winner,
            "metric": self.metric,
            "seeds": list(self.seeds),
            "within_noise": self.find_settings_within_noise() if len(self.seeds) > 1 else None,
            "p_values": self.compute_p_values(),
            "diverged": list(self.diverged_names),
            "runs": {each.name: {name: each.compute_mean(name) for name in columns} for each in self.settings},
            "standard_deviations": {
                each.name: {name: each.compute_deviation(name) for name in columns} for each in self.settings
            },
            "values": {each.name: {name: each.get_values(name) for name in columns} for each in self.settings},
            "directories": {each.name: [run.directory_name for run in each.runs] for each in self.settings},
        }
