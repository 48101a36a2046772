"""A run's messages, its log.jsonl and its callbacks. Only rank 0 prints, writes or calls them."""

import copy
import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from ..filesystem.files import JsonObject, add_path_to_errors, write_atomically
from ..reports.run_report import write_log
from ..reports.text_report import make_printable
from ..weights.model_directory import LOG_FILE

Callback = Callable[[JsonObject], object]  # gets each entry of the log
Item = TypeVar("Item")

log = logging.getLogger("minibert")


class ThroughputMeter:
    """The speed of this process's part of a run, with the time of its evaluations and saves."""

    def __init__(self) -> None:
        self.start_time = time.perf_counter()
        self.step_count = 0
        self.token_count = 0

    def add_step(self, token_count: int) -> None:
        self.step_count += 1
        self.token_count += token_count

    @property
    def tokens_per_second(self) -> int:
        return round(self.token_count / (time.perf_counter() - self.start_time))

    def estimate_seconds(self, step_count: int) -> int:
        """Returns the time that `step_count` more steps will take at the speed so far."""
        return round((time.perf_counter() - self.start_time) * step_count / self.step_count)


class RunLogger:
    def __init__(self, directory: Path | None, callbacks: Sequence[Callback], shows_progress: bool) -> None:
        self.log_path = directory / LOG_FILE if directory else None
        self.callbacks = callbacks
        self.shows_progress = shows_progress
        self.notes: list[str] = []
        self.history: list[JsonObject] = []

    def log_note(self, message: str) -> None:
        """Prints the message, and records it for metrics.json and the report. It must hold no absolute path."""
        self.notes.append(message)
        self.print_progress(message)

    def log_warning(self, message: str) -> None:
        """As `log_note`, but the message is also shown in a quiet run."""
        self.notes.append(message)
        log.warning(message)

    def track_progress(self, items: Iterable[Item], description: str, unit: str) -> Iterable[Item]:
        """Counts `items` in a progress bar."""
        return tqdm(items, description, unit=unit, leave=False, disable=self._hides_bars)

    def create_progress_bar(self, unit: str, total: int, initial: int) -> tqdm:
        return tqdm(total=total, initial=initial, unit=unit, leave=False, disable=self._hides_bars)

    @property
    def _hides_bars(self) -> bool:
        return not (self.shows_progress and sys.stderr.isatty())

    def print_progress(self, message: str) -> None:
        if self.shows_progress:
            tqdm.write(make_printable(message), file=sys.stderr)

    def reset_history(self, history: list[JsonObject]) -> None:
        self.history = history
        if self.log_path:
            with write_atomically(self.log_path) as path:
                write_log(path, history)

    def log_entry(self, **entry: object) -> None:
        self.history.append(entry)
        if self.log_path:
            with add_path_to_errors(self.log_path), self.log_path.open("a") as file:
                file.write(json.dumps(entry) + "\n")
        for callback in self.callbacks:
            callback(copy.deepcopy(entry))
