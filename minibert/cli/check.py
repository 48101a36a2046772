"""The `check` command: run the diagnostic suite on a device, and print its errors and timings."""

import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from .. import __version__
from ..devices import FAST_CUDA_VARIABLE, select_device
from ..diagnostics import suite
from ..diagnostics.suite import SuiteResult
from ..reports.text_report import format_table

CHILD_COMMAND = [sys.executable, "-m", suite.__name__]
CHILD_TIMEOUT_SECONDS = 900


def run_check(arguments: dict[str, str]) -> None:
    """Run the suite on --device, on CUDA once for each execution path. Raise ValueError if a check fails."""
    device = select_device(arguments.get("device", "auto"))
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    versions = f"minibert {__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    print(f"{versions}, {platform.platform()}")
    print(f"Device: {device} ({hardware}), {torch.get_num_threads()} CPU threads\n", flush=True)

    if device.type == "cuda":
        results = {f"{path} path": _run_in_child_process(device, path) for path in ("default", "fast")}
    else:
        results = {str(device): suite.run_suite(device)}
    print(f"Milliseconds for BERT-base with seeded weights:\n\n{_format_durations(results)}\n")
    failures = [f"{path}, {failure}" for path, result in results.items() for failure in result.failures]
    print("\n".join(failures) or "All checks passed.")
    if device.type == "cuda":
        print(_format_verdict(results["fast path"]))
    if failures:
        raise ValueError(f"{len(failures)} of the checks failed on {device}: please send us this output")


def _run_in_child_process(device: torch.device, path: str) -> SuiteResult:
    """Run the suite in a child process, because a kernel fault ends a process or makes its device unusable."""
    variable_value = "1" if path == "fast" else "0"
    print(f"== The {path} path ({FAST_CUDA_VARIABLE}={variable_value}) ==\n", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        result_path = Path(directory, "result.json")
        command = [*CHILD_COMMAND, str(device), str(result_path)]
        environment = os.environ | {FAST_CUDA_VARIABLE: variable_value}
        try:
            subprocess.run(command, env=environment, timeout=CHILD_TIMEOUT_SECONDS, check=True)
        except subprocess.CalledProcessError as error:
            return SuiteResult([f"its process ended with exit status {error.returncode}"])
        except subprocess.TimeoutExpired:
            return SuiteResult([f"its process did not finish in {CHILD_TIMEOUT_SECONDS} seconds"])
        return SuiteResult(**json.loads(result_path.read_text()))


def _format_durations(results: dict[str, SuiteResult]) -> str:
    workloads = {workload: None for result in results.values() for workload in result.durations}
    rows = []
    for workload in workloads:
        durations = [result.durations.get(workload) for result in results.values()]
        rows.append([workload, *(f"{1000 * seconds:,.1f}" if seconds else "failed" for seconds in durations)])
    return format_table(["workload", *results], rows)


def _format_verdict(fast_result: SuiteResult) -> str:
    if fast_result.failures:
        return f"{FAST_CUDA_VARIABLE}=1 is not safe to set on this machine."
    if not fast_result.fast_features:
        return f"{FAST_CUDA_VARIABLE}=1 has no effect on this machine."
    return f"{FAST_CUDA_VARIABLE}=1 is safe to set on this machine. It enables: {'; '.join(fast_result.fast_features)}."
