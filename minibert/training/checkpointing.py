"""A run's output directory: its lock, the state that makes it resumable, and the final model."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data.labels import MultiLabelTargets
from ..filesystem.files import JsonObject, write_atomically
from ..migrations import STATE_VERSION, LegacyRules, upgrade_training_state
from ..options import TrainingOptions
from ..reports.run_report import RunReport
from ..weights.model_directory import (
    METRICS_FILE,
    REPORT_FILES,
    STATE_FILE,
    UNFINISHED_RUN_DIRECTORY,
    check_no_model,
    find_model_file,
    lock_for_writing,
    stage_model_update,
)
from ..weights.pytorch import load_pickle_safely
from ..weights.source import CheckpointSource
from .distributed import DistributedContext

State = dict[str, Any]  # the contents of training_state.pt
Fingerprint = dict[str, str]  # what must be unchanged for a run to resume

_CHANGEABLE_OPTIONS = ("resume", "overwrite", "quiet", "report_texts", "device", "precision", "distributed")


class RunDirectory:
    """Only rank 0 reads and writes the directory. Without an `output_directory`, nothing is written."""

    def __init__(
        self,
        output_directory: Path | None,
        options: TrainingOptions,
        distributed: DistributedContext,
        cleanup: ExitStack,
    ) -> None:
        """Checks the directory before any work is done, and locks it until `cleanup` closes."""
        if output_directory is None and options.resume:
            raise ValueError("`resume` needs the directory of the interrupted run as `out`")
        self.output_directory = output_directory
        self.distributed = distributed

        def open_directory() -> tuple[Path | None, State]:
            if output_directory is None:
                return None, {}
            cleanup.enter_context(lock_for_writing(output_directory))
            directory, is_resumed = _select_working_directory(output_directory, options)
            path = directory / STATE_FILE
            return directory, upgrade_training_state(load_pickle_safely(path), path) if is_resumed else {}

        # The working directory holds the state, the log and the best model so far.
        self.working_directory, self.resume_state = distributed.run_on_rank_zero(open_directory)
        self.is_resumed = bool(self.resume_state)
        self.writable_directory = self.working_directory if distributed.rank == 0 else None
        self.resumed_config: JsonObject = {}  # of the best model so far
        if self.is_resumed and (directory := self.working_directory):
            self.resumed_config = distributed.run_on_rank_zero(
                lambda: CheckpointSource(directory).read_config(required=False)
            )
        rules = self.resume_state.get("legacy_rules")
        self.legacy_rules = LegacyRules(**rules) if rules else None

    def pop_resume_state(self) -> State:
        """Returns the state once, since it is large. It is empty if there is nothing to resume."""
        state = self.resume_state
        self.resume_state = {}
        return state

    def check_fingerprint(self, saved: Fingerprint, current: Fingerprint) -> None:
        for name, value in saved.items():
            if current.get(name) != value:
                is_hash = name in ("data", "starting checkpoint", "text", "dev")
                change = "differs" if is_hash else f"was {value} and is now {current.get(name)}"
                raise ValueError(f"cannot resume the run in {self.working_directory}: its {name} {change}")

    def save_state(self, state: State) -> None:
        if not self.writable_directory:
            return
        rules = asdict(self.legacy_rules) if self.legacy_rules else None
        with write_atomically(self.writable_directory / STATE_FILE) as path, path.open("wb") as file:
            try:
                torch.save({"format_version": STATE_VERSION, "legacy_rules": rules, **state}, file)
            except RuntimeError as error:  # torch wraps the error of a full disk
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def commit_result(self, save_model: Callable[[Path], None], report: RunReport) -> None:
        """In one update, replaces the old model and reports by the final ones, and deletes the resumable state."""
        if self.writable_directory and self.output_directory:
            with stage_model_update(self.output_directory, overwrite=True, ends_run=True) as staging_directory:
                save_model(staging_directory)
                report.write(staging_directory)
        self.distributed.broadcast_from_rank_zero(None)  # no process may exit while another still needs it


def _select_working_directory(output_directory: Path, options: TrainingOptions) -> tuple[Path, bool]:
    """Returns the directory to work in, and whether it has a run to resume."""
    candidates = output_directory / UNFINISHED_RUN_DIRECTORY, output_directory
    interrupted = [directory for directory in candidates if (directory / STATE_FILE).exists()]
    if interrupted and options.resume:
        return interrupted[0], True
    if options.overwrite:
        is_occupied = interrupted or find_model_file(output_directory, *REPORT_FILES)
        return candidates[0] if is_occupied else output_directory, False
    if interrupted:
        raise FileExistsError(f"{output_directory} holds an interrupted run: pass `resume=True`, or `overwrite=True`")
    if options.resume and (output_directory / METRICS_FILE).exists():
        raise FileExistsError(f"the run in {output_directory} has finished: there is nothing to resume")
    check_no_model(output_directory, *REPORT_FILES)
    return output_directory, False


def compute_run_fingerprint(
    options: TrainingOptions, data: Iterable[object], task_options: Mapping[str, object]
) -> Fingerprint:
    digest = hashlib.sha256()
    for part in data:
        if isinstance(part, MultiLabelTargets):
            for start in range(0, len(part), 256):
                digest.update(part[start : start + 256].data)
        else:
            digest.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else ascii(part).encode())
    fixed_options = {name: value for name, value in asdict(options).items() if name not in _CHANGEABLE_OPTIONS}
    values = {name: str(value) for name, value in {**fixed_options, **task_options}.items()}
    return {"data": digest.hexdigest(), **values}
