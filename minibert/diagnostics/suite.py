"""All checks for one device. Run with the arguments `DEVICE RESULT_FILE`, it is the child process for a CUDA path."""

import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from ..acceleration.cuda.triton_loader import get_triton_kernels
from ..acceleration.cuda.varlen import can_attend
from ..devices import HALF_DTYPES, select_device, select_training_precision
from ..heads import BertForSequenceClassification
from ..reports.text_report import format_table
from ..training.process_state import use_seed
from . import model_checks, task_cases, timing

Value = TypeVar("Value")

# The largest errors that pass. bf16 has 8 significant bits, and fp16 and TF32 have 11.
FP32_LIMIT = 1e-3
TF32_LIMIT = 0.02
HALF_OUTPUT_LIMIT = 0.1
HALF_GRADIENT_LIMIT = 0.05
KERNEL_LIMITS = {"fp16": 2e-3, "bf16": 1.6e-2}
ADAMW_LIMIT = 1e-4
ERROR_RATE_LIMIT = 0.1
LENGTHS = {"short rows": [31, 2, 17, 9, 32], "medium rows": [64, 33, 5], "long rows": [510, 130, 65, 3]}


@dataclass
class SuiteResult:
    """The failure messages and timings of one run of the suite."""

    failures: list[str] = field(default_factory=list)
    durations: dict[str, float] = field(default_factory=dict)  # in seconds
    fast_features: list[str] = field(default_factory=list)  # the parts of the CUDA fast path that were in use


class _Suite:
    """Runs checks and records their failures in `result`. A failure does not stop the other checks."""

    def __init__(self, device: torch.device, scratch_directory: Path) -> None:
        self.device = device
        self.scratch_directory = scratch_directory
        self.result = SuiteResult()
        self.default_precision = select_training_precision("auto", device)
        self.half_precision = "bf16" if device.type == "cpu" or self.default_precision == "bf16" else "fp16"
        self.initial_checkpoint = task_cases.write_checkpoint(scratch_directory / "initial", **task_cases.SMALL_CONFIG)

    def try_call(self, title: str, function: Callable[[], Value]) -> Value | None:
        """Return the result of `function`. If it raises, record a failure under `title` and return None."""
        try:
            return function()
        except Exception as error:
            self.result.failures.append(f"{title}: {type(error).__name__}: {error!s:.300}")
            return None

    def check_error(self, title: str, measure_error: Callable[[], float], limit: float) -> str:
        """Record a failure under `title` if `measure_error` exceeds `limit`. Return the error as a table cell."""
        with use_seed(0, self.device):
            error = self.try_call(title, measure_error)
        if error is not None and not error <= limit:
            self.result.failures.append(f"{title}: the error is {error:.1e}, over the limit of {limit:g}")
        return "failed" if error is None else f"{error:.1e}"

    def check_kernels(self) -> str:
        """Return a table of each Triton kernel's error in each half precision."""
        from . import kernel_checks as checks

        cases: dict[str, Callable[[torch.device, torch.dtype], float]] = {
            "LayerNorm": partial(checks.measure_layer_norm_error, row_count=37, size=768, dropout_probability=0.25),
            "attention": partial(
                checks.measure_attention_error, lengths=[5, 64, 33], head_size=64, dropout_probability=0.25
            ),
            "AdamW": checks.measure_adamw_error,
        }
        rows = []
        for name, measure_error in cases.items():
            row = [name]
            for precision, limit in KERNEL_LIMITS.items():
                measure = partial(measure_error, self.device, HALF_DTYPES[precision])
                title = f"{name} kernel in {precision}"
                row.append(self.check_error(title, measure, ADAMW_LIMIT if name == "AdamW" else limit))
            rows.append(row)
        return format_table(["kernel", *KERNEL_LIMITS], rows)

    def check_lengths(self) -> str:
        """Return a table of the prediction and gradient errors for each entry of `LENGTHS`."""
        checkpoint = self.scratch_directory / "classifier"
        class_count = model_checks.CLASS_COUNT
        task_cases.write_checkpoint(
            checkpoint, BertForSequenceClassification, **task_cases.SMALL_CONFIG, num_labels=class_count
        )
        cases = [
            ("repeated prediction", model_checks.measure_replay_error, self.half_precision, HALF_OUTPUT_LIMIT),
            ("gradients in fit", model_checks.measure_step_error, self.default_precision, HALF_GRADIENT_LIMIT),
            ("gradients of modules", model_checks.measure_backward_error, self.default_precision, HALF_GRADIENT_LIMIT),
        ]
        rows = []
        for name, measure_error, half_precision, half_limit in cases:
            for precision, limit in {half_precision: half_limit, "fp32": FP32_LIMIT}.items():
                row = [f"{name}, {precision}"]
                for description, lengths in LENGTHS.items():
                    measure = partial(measure_error, checkpoint, self.device, precision, lengths)
                    row.append(self.check_error(f"{row[0]}, {description}", measure, limit))
                rows.append(row)
        return format_table(["check", *LENGTHS], rows)

    def check_tasks(self) -> str:
        """Return a table of each task's error in prediction and after training."""
        runs = [("predict", "fp32"), ("predict", self.half_precision), ("train", "fp32")]
        if self.default_precision != "fp32":
            runs.append(("train", self.default_precision))
        rows = []
        for task in task_cases.TASK_CASES:
            cells = self.try_call(task, partial(self._check_task, task, runs)) or ["failed"]
            rows.append([task, *cells, *[""] * (len(runs) - len(cells))])
        return format_table(["task", *(f"{action}, {precision}" for action, precision in runs)], rows)

    def _check_task(self, task: str, runs: list[tuple[str, str]]) -> list[str]:
        case = task_cases.TASK_CASES[task]
        (self.scratch_directory / "cpu").mkdir(exist_ok=True)
        checkpoint, expected = task_cases.compute_reference(
            case, self.initial_checkpoint, self.scratch_directory / "cpu"
        )

        def measure_error(action: str, precision: str) -> float:
            actual: np.ndarray
            if action == "train":
                trained = task_cases.train_task(
                    case, self.initial_checkpoint, self.scratch_directory, self.device, precision=precision
                )
                actual = task_cases.predict_task(case, trained, "cpu")
            else:
                actual = task_cases.predict_task(case, checkpoint, self.device, precision)
            return task_cases.compute_relative_error(actual, expected)

        # cuDNN's recurrent layers multiply in TF32.
        fp32_limit = TF32_LIMIT if self.device.type == "cuda" and task.endswith("-attention") else FP32_LIMIT
        cells = []
        for action, precision in runs if case.fit else runs[:2]:
            limit = fp32_limit if precision == "fp32" else HALF_OUTPUT_LIMIT
            title = f"{task}, {action} in {precision}"
            cells.append(self.check_error(title, partial(measure_error, action, precision), limit))
        return cells


def list_fast_features(device: torch.device) -> list[str]:
    """Return the parts of the CUDA fast path that are enabled and supported on `device`."""
    features = {
        "variable-length attention and graphs in prediction": can_attend(device, torch.float32, 64, trains=False),
        "variable-length attention and graphs in training": can_attend(device, torch.bfloat16, 64, trains=True),
        "Triton kernels": get_triton_kernels(device) is not None,
    }
    return [name for name, is_used in features.items() if is_used]


def run_suite(device: torch.device) -> SuiteResult:
    """Run all checks and timings on `device`. Print each table of errors when it is complete."""
    with tempfile.TemporaryDirectory() as directory:
        suite = _Suite(device, Path(directory))
        suite.result.fast_features = list_fast_features(device)
        if get_triton_kernels(device):
            print(f"Relative error of each kernel against float64:\n\n{suite.check_kernels()}\n", flush=True)
        print(f"Largest relative error against plain fp32 on the CPU:\n\n{suite.check_lengths()}\n", flush=True)
        print(f"{suite.check_tasks()}\n", flush=True)
        measure_error_rate = partial(
            model_checks.measure_training_error_rate, suite.initial_checkpoint, suite.scratch_directory, device
        )
        suite.check_error("training with dropout", measure_error_rate, ERROR_RATE_LIMIT)
        measure_durations = partial(timing.measure_durations, device, suite.scratch_directory)
        suite.result.durations = suite.try_call("timing", measure_durations) or {}
    return suite.result


def main() -> None:
    """Run the suite on the device in `sys.argv[1]`, and write its result as JSON to the path in `sys.argv[2]`."""
    device_name, result_path = sys.argv[1:]
    result = run_suite(select_device(device_name))
    Path(result_path).write_text(json.dumps(asdict(result)))


if __name__ == "__main__":
    main()
