"""The GPU tests, `minibert check` and the GPU benchmarks, offline: python -m benchmarks.gpu --data DIR --tiny DIR"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

# In order of importance.
COMMAND_PARTS = ("check", "example", "tests", "sanitizer")
BENCHMARK_PARTS = ("step", "one-text", "bulk", "other-steps", "tasks", "runs")
PARTS = COMMAND_PARTS + BENCHMARK_PARTS


def build_command(part: str, data_directory: Path, tiny_model: str, device: str) -> list[str]:
    """Return the command line for `part`, which is one of `COMMAND_PARTS`."""
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "gpu"]
    workers = ["-n", str(min(os.cpu_count() or 1, 8))] if find_spec("xdist") else []
    example = [sys.executable, "examples/classify.py", "--data", str(data_directory / "sst2"), "--model", tiny_model]
    return {
        "check": [sys.executable, "-m", "minibert", "check", "--device", device],
        "example": [*example, "--device", device, "--epochs", "1" if device == "cuda" else "0.01", "--lr", "2e-4"],
        "tests": [
            *pytest,
            "-rfP",
            "--show-capture=stdout",
            *workers,
            "tests/acceleration",
            "tests/model",
            "tests/training",
        ],
        "sanitizer": [
            "compute-sanitizer",
            "--error-exitcode=1",
            *pytest,
            "-k",
            "float64",
            "tests/acceleration/test_kernels.py",
        ],
    }[part]


def run_command(part: str, command: list[str], deadline: float) -> bool:
    """Run the `command` of `part`, and return whether it succeeded before `deadline`."""
    environment = os.environ | {"MINIBERT_FAST_CUDA": "1"} if part == "example" else dict(os.environ)
    if part == "sanitizer":  # otherwise an out-of-bounds access can remain inside a cached block
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    try:
        return subprocess.run(command, env=environment, timeout=deadline - time.monotonic()).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def run_benchmarks(parts: list[str], finished_count: Synchronized, tiny_model: str, device: str) -> None:
    """Run `parts` until one fails, because after a device fault only a new process can use the device."""
    from .comparisons import GpuBenchmarks

    with tempfile.TemporaryDirectory() as scratch_directory:
        benchmarks = GpuBenchmarks(Path(scratch_directory), tiny_model, device)
        for part in parts:
            getattr(benchmarks, "measure_" + part.replace("-", "_"))()
            if benchmarks.has_failed:
                sys.exit(1)
            finished_count.value += 1


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description="See docs/gpu.md.")
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"from {', '.join(PARTS)}")
    parser.add_argument("--data", required=True, type=Path, help="the directory, named data, with the data sets")
    parser.add_argument("--tiny", required=True, help="a local directory of BERT-Tiny")
    parser.add_argument("--seconds", type=float, default=570, help="the time limit for all parts (default: 570)")
    parser.add_argument("--rehearse", action="store_true", help="check this script on a CPU, with a small model")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    deadline = time.monotonic() + arguments.seconds
    device = "cpu" if arguments.rehearse else "cuda"
    os.environ |= {"MINIBERT_DATA": str(arguments.data), "MINIBERT_SHARED": str(arguments.data.resolve().parent)}
    os.environ |= {"MINIBERT_TINY": arguments.tiny, "MINIBERT_DEVICE": device, "HF_HUB_OFFLINE": "1"}
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

    outcomes = dict.fromkeys(arguments.parts, "not finished within the time limit")

    def record_outcome(part: str, has_passed: bool) -> None:
        if has_passed or time.monotonic() < deadline:
            outcomes[part] = "passed" if has_passed else "FAILED"

    for part in filter(COMMAND_PARTS.__contains__, arguments.parts):
        command = build_command(part, arguments.data, arguments.tiny, device)
        if part == "sanitizer" and (arguments.rehearse or not shutil.which(command[0])):
            outcomes[part] = "skipped, since it needs CUDA and compute-sanitizer"
        elif time.monotonic() < deadline:
            record_outcome(part, run_command(part, command, deadline))

    pending = [part for part in arguments.parts if part in BENCHMARK_PARTS]
    context = multiprocessing.get_context("spawn")
    while pending and time.monotonic() < deadline:
        finished_count = context.Value("i", 0)
        process = context.Process(target=run_benchmarks, args=(pending, finished_count, arguments.tiny, device))
        process.start()
        process.join(deadline - time.monotonic())
        process.kill()
        for index, part in enumerate(pending[: finished_count.value + 1]):
            record_outcome(part, index < finished_count.value)
        pending = pending[finished_count.value + 1 :]

    print("\n" + "\n".join(f"{part}: {outcome}" for part, outcome in outcomes.items()))
    return int("FAILED" in outcomes.values())
