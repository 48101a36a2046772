"""The table of examples/glue.py, compared with transformers' Trainer with the same settings and seeds.

Each time starts with a new process, and includes its imports and the reading of the files.
"""

import argparse
import multiprocessing
import runpy
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from ..harness.workloads import get_data_directory
from .transformers_trainer import MODEL, Features, describe_scores, train_with_trainer

if TYPE_CHECKING:
    from transformers.trainer_utils import PredictionOutput

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "glue.py"
CASES = ("glue",)
SAMPLING_STRATEGIES = ("random", "group_by_length")  # Trainer's. minibert's batches are always random

Scores = dict[tuple[str, str], list[float]]  # for each task and metric, the score of each seed


def _compute_reference_metrics(output: "PredictionOutput") -> dict[str, float]:
    """Use the labels of `output`, because `group_by_length` also reorders the rows in prediction."""
    from scipy.stats import pearsonr, spearmanr
    from sklearn.metrics import accuracy_score, f1_score

    logits = output.predictions
    labels = output.label_ids
    if logits.shape[1] == 1:
        return {"pearson": pearsonr(logits[:, 0], labels)[0], "spearman": spearmanr(logits[:, 0], labels)[0]}
    return {"accuracy": accuracy_score(labels, logits.argmax(1)), "f1": f1_score(labels, logits.argmax(1))}


def _run_trainer(seed_count: int, sampling_strategy: str) -> Scores:
    """As in the example, each run's scores are those of its best epoch. No model or report is written."""
    from transformers import AutoTokenizer

    from minibert import read_examples

    example = runpy.run_path(str(EXAMPLE_PATH))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def encode_file(path: Path, label_type: type) -> list[Features]:
        rows = read_examples(path)
        columns = tokenizer(rows.texts, rows.pairs, truncation=True, max_length=example["OPTIONS"]["max_length"]).data
        columns["labels"] = list(map(label_type, rows.labels))
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def train_seed(task: str, train: list[Features], dev: list[Features], seed: int) -> dict[str, float]:
        epoch_metrics = []
        train_with_trainer(
            "BertForSequenceClassification",
            train,
            seed,
            example["OPTIONS"] | {"epochs": example["EPOCHS"][task]},
            {"num_labels": 1 if task == "STS-B" else 2},
            lambda trainer: epoch_metrics.append(_compute_reference_metrics(trainer.predict(dev))),
            train_sampling_strategy=sampling_strategy,
        )
        return max(epoch_metrics, key=lambda metrics: metrics[example["METRICS"][task][0]])

    scores = {}
    for task, metrics in example["METRICS"].items():
        directory = example["find_task_directory"](get_data_directory(), task)
        label_type = float if task == "STS-B" else int
        train = encode_file(directory / "train.tsv", label_type)
        dev = encode_file(directory / "dev.tsv", label_type)
        runs = [train_seed(task, train, dev, seed) for seed in range(seed_count)]
        scores |= {(task, metric): [run[metric] for run in runs] for metric in metrics}
    return scores


def _read_example_scores(arguments: argparse.Namespace) -> Scores:
    """The runs have finished, so `run_task` only reads their results."""
    example = runpy.run_path(str(EXAMPLE_PATH))
    scores = {}
    for task, metrics in example["METRICS"].items():
        (result,) = example["run_task"](task, arguments).settings
        scores |= {(task, metric): result.get_values(f"dev {metric}") for metric in metrics}
    return scores


def _print_row(title: str, scores: Scores, time_cell: str, has_header: bool = False) -> None:
    if has_header:
        print(f"\n| | {' | '.join(map(' '.join, scores))} | Time |\n{'|---' * (len(scores) + 2)}|")
    print(f"| {title} | {' | '.join(map(describe_scores, scores.values()))} | {time_cell} |", flush=True)


def run_case(name: str, round_count: int) -> None:
    """Make the table with `round_count` seeds in each library."""
    with tempfile.TemporaryDirectory() as directory:
        arguments = argparse.Namespace(data=get_data_directory(), out=Path(directory), model=MODEL, seeds=round_count)
        flags = [f"--{flag}={value}" for flag, value in vars(arguments).items()]
        start_time = time.perf_counter()
        subprocess.run([sys.executable, EXAMPLE_PATH, *flags], check=True, capture_output=True)
        seconds = time.perf_counter() - start_time
        scores = _read_example_scores(arguments)
    _print_row("minibert", scores, f"{seconds:.0f} s", has_header=True)

    for sampling_strategy in SAMPLING_STRATEGIES:
        start_time = time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            scores = executor.submit(_run_trainer, round_count, sampling_strategy).result()
            reference_seconds = time.perf_counter() - start_time
        time_cell = f"{reference_seconds:.0f} s ({reference_seconds / seconds:.2f}x)"
        _print_row(f"Trainer, {sampling_strategy}", scores, time_cell)
