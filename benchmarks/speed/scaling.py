"""The time and peak memory of the commands with BERT-Tiny, for large tables and many classes."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from ..harness.reference_runtimes import save_seeded_classifier
from ..harness.workloads import TINY, load_dataset

_MEASUREMENT_SCRIPT = """
import sys
from minibert.cli import main
from minibert.reports.memory import get_peak_megabytes
status = main()
print(get_peak_megabytes(), file=sys.stderr)
sys.exit(status)
"""


def _measure_command(title: str, arguments: list[str | Path]) -> None:
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, "-c", _MEASUREMENT_SCRIPT, *arguments], check=True, capture_output=True)
    seconds = time.perf_counter() - start_time
    peak_megabytes = int(process.stderr.split()[-1])
    print(f"{title}: {seconds:.1f} s, {peak_megabytes} MB", flush=True)


def _sample_row_indices(population_size: int, row_count: int) -> list[int]:
    """Repeat a seeded permutation of `population_size` indices until there are `row_count`."""
    return list(islice(cycle(np.random.default_rng(0).permutation(population_size)), row_count))


def _measure_row_counts() -> None:
    """Run `predict` and `train` on increasing numbers of SST-2 rows."""
    texts, labels = load_dataset("sst2", "train")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rows.tsv")
        predict = ["predict", save_seeded_classifier(TINY), path]
        train = ["train", "--train", path, "--model", TINY, "--max-steps", "20", "--out", Path(directory, "run")]
        for row_count, command in ((30_000, predict), (300_000, predict), (1_000_000, train)):
            lines = [f"{texts[row]}\t{labels[row]}\n" for row in _sample_row_indices(len(texts), row_count)]
            path.write_text("text\tlabel\n" + "".join(lines), encoding="utf-8")
            _measure_command(f"{command[0]}, {row_count:,} rows", command)


def _measure_table_formats() -> None:
    """Run `predict --out` on SST-2 rows, with the same format for input and output."""
    import pandas as pd

    texts, labels = load_dataset("sst2", "train")
    row_indices = _sample_row_indices(len(texts), 300_000)
    table = pd.DataFrame({"text": texts, "label": labels}).iloc[row_indices].reset_index(names="id")
    with tempfile.TemporaryDirectory() as directory:
        writers = {"csv": table.to_csv, "parquet": table.to_parquet, "xlsx": table.to_excel}
        for suffix, write_table in writers.items():
            write_table(Path(directory, f"in.{suffix}"), index=False)
        command = ["predict", save_seeded_classifier(TINY)]
        _measure_command("300,000 rows, csv to standard output", [*command, Path(directory, "in.csv")])
        for suffix in writers:
            file_arguments = [Path(directory, f"in.{suffix}"), "--out", Path(directory, f"out.{suffix}")]
            _measure_command(f"300,000 rows, {suffix} to {suffix}", command + file_arguments)


def _measure_class_counts() -> None:
    """Run `train` and `evaluate` on synthetic rows with thousands of classes."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rows.tsv")
        run_directory = Path(directory, "run")
        train = ["train", "--train", path, "--model", TINY, "--max-steps", "2", "--out", run_directory, "--overwrite"]
        train_multi_label = [*train, "--task", "multi-label"]
        for title, row_count, class_count, label_suffix, command in (
            ("train, 5,000 labels", 30_000, 5000, ",t0", train_multi_label),
            ("evaluate, 5,000 labels", 30_000, 5000, ",t0", ["evaluate", run_directory, path]),
            ("train, 50,000 classes", 150_000, 50_000, "", [*train, "--task", "classification"]),
            ("train, 50,000 labels", 150_000, 50_000, ",t0", train_multi_label),
        ):
            lines = [f"text {row}\tt{row % class_count}{label_suffix}\n" for row in range(row_count)]
            path.write_text("text\tlabel\n" + "".join(lines))
            _measure_command(f"{title}, {row_count:,} rows", command)


def _run_workers(command: list[str | Path], should_kill: Callable[[], bool]) -> list[int]:
    """Run torchrun's `command`, and return the resident MB of its largest worker after each second."""
    import psutil

    megabytes = []
    process = psutil.Popen(command, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            workers = process.children()
            if should_kill():
                for target in [*workers, process]:
                    target.kill()
            else:
                megabytes.append(max((worker.memory_info().rss for worker in workers), default=0) // 2**20)
        time.sleep(1)
    return megabytes


def _measure_directory(file_count: int = 20, rows_per_file: int = 100_000) -> None:
    """Predict Parquet files in two processes. Kill them after a third of the files, and repeat the command."""
    import pandas as pd

    texts, _ = load_dataset("sst2", "train")
    row_count = file_count * rows_per_file
    table = pd.DataFrame({"text": texts}).iloc[_sample_row_indices(len(texts), row_count)].reset_index(drop=True)
    table["id"] = table.index
    with tempfile.TemporaryDirectory() as input_directory, tempfile.TemporaryDirectory() as output_directory:
        for file_index, rows in table.groupby(table.index // rows_per_file):
            rows.to_parquet(Path(input_directory, f"part-{file_index:02}.parquet"), index=False)
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
        command = [*launcher, "-m", "minibert", "predict", save_seeded_classifier(TINY), input_directory]
        command += ["--out", output_directory]

        def count_output_files() -> int:
            return len(list(Path(output_directory).glob("*.parquet")))

        for should_kill in (lambda: count_output_files() > file_count // 3, lambda: False):
            start_time = time.perf_counter()
            megabytes = _run_workers(command, should_kill)
            quarters = ", ".join(str(part.max()) for part in np.array_split(np.array(megabytes), 4))
            seconds = time.perf_counter() - start_time
            print(f"{count_output_files()} files after {seconds:.0f} s; peak MB of a worker by quarter: {quarters}")
        results = pd.read_parquet(output_directory)
    assert results[["text", "id"]].equals(table)
    assert results["predicted_label"].notna().all()
    print(f"Each of the {row_count:,} rows has one result.")


CASES = {
    "growth": _measure_row_counts,
    "tables": _measure_table_formats,
    "classes": _measure_class_counts,
    "directory": _measure_directory,
}


def run_case(name: str, round_count: int) -> None:
    """Run each command of the case `name` once, regardless of `round_count`."""
    CASES[name]()
