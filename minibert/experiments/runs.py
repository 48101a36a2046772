"""One run of an experiment: its directory, its training, and the measurement of its costs."""

import math
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..data.examples import Examples
from ..filesystem.files import JsonObject, read_json, write_atomically, write_json
from ..migrations import COMPARISON_VERSION
from ..reports.comparison import RunResult
from ..reports.memory import get_peak_megabytes
from ..reports.run_report import read_log
from ..reports.text_report import make_printable
from ..tasks.classification.classifier import Classifier
from ..training.model_setup import hide_directories
from ..weights.model_directory import LOG_FILE, METRICS_FILE, stage_directory_update

FINGERPRINT_FILE = "recipe.json"
COSTS_FILE = "result.json"  # written last, so it marks a finished run
MAX_TIMED_ROWS = 2000
_UNRECORDED_KEYWORDS = ("quiet", "resume", "overwrite", "token")


@dataclass(frozen=True)
class Run:
    """One setting with one seed."""

    name: str
    directory: Path
    keywords: JsonObject  # for `Classifier.fit`
    data_hash: str
    measures_speed: bool
    resumes: bool = False

    @property
    def fingerprint(self) -> dict[str, str]:
        """What must be unchanged for the files in `directory` to belong to this run."""
        names = [name for name in self.keywords if name not in _UNRECORDED_KEYWORDS]
        return {"data": self.data_hash} | {name: hide_directories(str(self.keywords[name])) for name in names}

    @property
    def has_result(self) -> bool:
        return (self.directory / COSTS_FILE).exists()

    def check_directory(self) -> "Run":
        """Return this run with `resumes` set. Raise FileExistsError if `directory` has files of anything else."""
        path = self.directory / FINGERPRINT_FILE
        is_same_run = path.exists() and read_json(path) == self.fingerprint
        if self.keywords.get("overwrite"):
            return replace(self, resumes=is_same_run and bool(self.keywords.get("resume")))
        if path.exists() and not is_same_run:
            advice = "choose another `out`, or pass `overwrite=True`"
            raise FileExistsError(f"{self.directory} has other data or settings: {advice}")
        if self.directory.exists() and not is_same_run:
            raise FileExistsError(f"{self.directory} exists, and is not a run of this comparison: choose another `out`")
        return replace(self, resumes=is_same_run)

    def print_title(self, suffix: str = "") -> None:
        if not self.keywords.get("quiet"):
            print(make_printable(f"== {self.name}{suffix}"), file=sys.stderr)

    def train(self, splits: Mapping[str, Examples]) -> None:
        """Train, and save the costs. The peak memory is that of the process, so each run needs a new process."""
        with stage_directory_update(self.directory, [COSTS_FILE], timeout=0) as staging_directory:
            write_json(staging_directory / FINGERPRINT_FILE, self.fingerprint)
        keywords: JsonObject = self.keywords | {"resume": self.resumes, "overwrite": True}
        keywords.pop("dev_share", None)  # the dev split is already in `splits`
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        classifier = Classifier.fit(
            splits["train"], dev=splits["dev"], test=splits.get("test"), out=self.directory, **keywords
        )
        costs = {
            "CPU %": round(100 * (time.process_time() - cpu_start) / (time.perf_counter() - wall_start)),
            "peak MB": get_peak_megabytes(),
            "size MB": math.ceil((self.directory / "model.safetensors").stat().st_size / 2**20),
        }
        if classifier.device.type == "cuda":
            costs["GPU MB"] = torch.cuda.max_memory_allocated(classifier.device) // 2**20
        if self.measures_speed:
            costs["rows/s"] = _measure_prediction_speed(classifier, splits["dev"])
        with write_atomically(self.directory / COSTS_FILE) as path:
            write_json(path, {"format_version": COMPARISON_VERSION, **costs})

    def read_result(self) -> RunResult:
        metrics = read_json(self.directory / METRICS_FILE)
        costs = read_json(self.directory / COSTS_FILE) | {"train s": metrics["training"]["seconds"]}
        return RunResult(self.directory.name, metrics, costs, read_log(self.directory / LOG_FILE))


def _measure_prediction_speed(classifier: Classifier, examples: Examples) -> int:
    """Return the rows per second, after a warm-up call."""
    inputs = list(examples.keys())[:MAX_TIMED_ROWS]
    classifier.predict(inputs[: MAX_TIMED_ROWS // 10])
    start_time = time.perf_counter()
    classifier.predict(inputs)
    return round(len(inputs) / (time.perf_counter() - start_time))
