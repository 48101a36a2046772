"""Times implementations in alternating rounds. Each runs in its own process, to isolate thread pools and memory."""

import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from minibert.reports.memory import get_peak_megabytes

Workload = Callable[[int], object]  # takes the round index; round 0 is the warm-up
WorkloadFactory = Callable[[], Workload]


@dataclass
class Result:
    """The measurements of one implementation."""

    warmup_seconds: float = 0.0  # includes the setup
    seconds: list[float] = field(default_factory=list)  # of each timed round
    output: Any = None  # of the warm-up round
    scores: list[float] = field(default_factory=list)  # of the timed rounds, if the workload returns a float
    peak_megabytes: float = 0.0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def _get_child_peak_megabytes() -> float:
    """Return the peak memory of child processes, for a workload that runs a command."""
    if sys.platform == "win32":
        return 0.0
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _run_worker(create_workload: WorkloadFactory, connection: Connection) -> None:
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONWARNINGS": "ignore"}
    try:
        workload = create_workload()
        while (round_index := connection.recv()) is not None:
            start_time = time.perf_counter()
            output = workload(round_index)
            seconds = time.perf_counter() - start_time
            peak_megabytes = max(get_peak_megabytes() or 0, _get_child_peak_megabytes())
            sends_output = round_index == 0 or isinstance(output, float)
            connection.send((seconds, output if sends_output else None, peak_megabytes))
    except Exception:
        connection.send(traceback.format_exc())


def measure_workloads(factories: Mapping[str, WorkloadFactory], round_count: int) -> dict[str, Result]:
    """Run the workload of each of `factories` for one warm-up round and `round_count` timed rounds."""
    context = multiprocessing.get_context("spawn")
    results = {name: Result() for name in factories}
    processes = []
    connections = {}
    try:
        for round_index in range(round_count + 1):
            for name, result in results.items():
                start_time = time.perf_counter()
                if round_index == 0:
                    connections[name], worker_connection = context.Pipe()
                    process = context.Process(target=_run_worker, args=(factories[name], worker_connection))
                    process.start()
                    processes.append(process)
                    worker_connection.close()
                connections[name].send(round_index)
                reply = connections[name].recv()
                if isinstance(reply, str):
                    raise RuntimeError(f"{name} failed:\n{reply}")
                seconds, output, result.peak_megabytes = reply
                if round_index == 0:
                    result.warmup_seconds = time.perf_counter() - start_time
                    result.output = output
                else:
                    result.seconds.append(seconds)
                    result.scores.append(output)
                time.sleep(0.1)  # lets the worker's threads stop busy-waiting
    finally:
        for process in processes:
            process.kill()
    return results


def format_duration(seconds: float) -> str:
    """Format `seconds` with three significant digits, in s or ms."""
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def format_range(result: Result, items_per_round: int = 1) -> str:
    """Format the shortest and the longest round of `result`, each divided by `items_per_round`."""
    shortest = format_duration(min(result.seconds) / items_per_round)
    longest = format_duration(max(result.seconds) / items_per_round)
    return f"{shortest} to {longest}"


def print_results(
    title: str,
    results: Mapping[str, Result],
    items_per_round: int = 1,
    lower_bound: float | None = None,
    notes: Mapping[str, str] | None = None,
) -> None:
    """Print a Markdown table.

    Args:
        title: The line above the table.
        results: The rows. Ratios are relative to the first, which is minibert.
        items_per_round: The divisor of the times, such as the number of training steps in a round.
        lower_bound: The theoretical minimum of the seconds for a round.
        notes: The last column, by the keys of `results`.
    """
    minibert_seconds = next(iter(results.values())).median
    heading = f"**{title}**"
    if lower_bound:
        heading += f"; lower bound {format_duration(lower_bound / items_per_round)}"
        heading += f", minibert at {minibert_seconds / lower_bound:.2f}x the lower bound"
    print(f"\n{heading}\n\n| | median | range | ratio | peak MB | start | |\n|---|--:|--:|--:|--:|--:|---|")
    for name, result in results.items():
        cells = [
            name,
            format_duration(result.median / items_per_round),
            format_range(result, items_per_round),
            f"{result.median / minibert_seconds:.2f}x",
            f"{result.peak_megabytes:.0f}",
            format_duration(result.warmup_seconds),
            (notes or {}).get(name, ""),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
