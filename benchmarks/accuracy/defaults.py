"""The default schedules of `Classifier.fit` against other schedules, in time and accuracy.

`head-first` compares MiniLM's default on Banking77 with standard fine-tuning. A case such as `textcnn-sst2-2000`
compares the default of a baseline model with a grid of schedules, on that many training rows. GoEmotions has two
classes here: neutral or not.
"""

import random
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

from ..harness.workloads import MINILM, get_data_directory

if TYPE_CHECKING:
    from minibert import Examples

ARCHITECTURES = ("textcnn", "lstm-attention", "gru-attention")
DATASETS = ("sst2", "goemotions", "banking77", "thucnews")
ROW_COUNTS = (2000, 10_000)
GOEMOTIONS_NEUTRAL_LABEL = "27"
MAX_SCORED_ROWS = 4000
GRID = [{"lr": learning_rate, "epochs": epochs} for learning_rate, epochs in product((1e-3, 4e-3), (5, 15))]


def _sample_rows(examples: "Examples", max_count: int) -> "Examples":
    if len(examples) <= max_count:
        return examples
    return examples.take(random.Random(0).sample(range(len(examples)), max_count))


def _convert_to_two_classes(examples: "Examples") -> "Examples":
    labels = [str(label == GOEMOTIONS_NEUTRAL_LABEL) for label in examples.labels]
    return replace(examples, labels=labels, class_names=None)


def measure_fit(dataset: str, row_count: int, **settings: object) -> None:
    """Train on `row_count` rows of `dataset`. Print the seconds of `fit`, and each split's accuracy (macro F1).

    `fit` holds out rows of its own to select the checkpoint, so it reads neither the dev file nor the test file.
    """
    from minibert import Classifier, read_splits

    splits = read_splits(get_data_directory() / dataset)
    if dataset == "goemotions":
        splits = {name: _convert_to_two_classes(examples) for name, examples in splits.items()}
    train = _sample_rows(splits.pop("train"), row_count)
    start_time = time.perf_counter()
    classifier = Classifier.fit(train, device="cpu", quiet=True, **settings)
    seconds = time.perf_counter() - start_time
    metrics = {"held out": classifier.metrics["dev"]}
    metrics |= {name: classifier.evaluate(_sample_rows(rows, MAX_SCORED_ROWS)) for name, rows in splits.items()}
    summary = ", ".join(f"{name} {each['accuracy']:.4f} ({each['macro_f1']:.4f})" for name, each in metrics.items())
    print(f"{dataset}, {len(train):,} rows, {settings}: {seconds:.0f} s, {summary}", flush=True)


def _compare_head_first(seed_count: int) -> None:
    for seed, few_rows in product(range(seed_count), (None, False)):
        measure_fit("banking77", sys.maxsize, model=MINILM, few_rows=few_rows, seed=seed)


def _compare_with_grid(arch: str, dataset: str, row_count: int, seed_count: int) -> None:
    for seed, schedule in product(range(seed_count), [{}, *GRID]):
        measure_fit(dataset, row_count, arch=arch, seed=seed, **schedule)


CASES = {
    "head-first": _compare_head_first,
    **{
        f"{arch}-{dataset}-{row_count}": partial(_compare_with_grid, arch, dataset, row_count)
        for arch, dataset, row_count in product(ARCHITECTURES, DATASETS, ROW_COUNTS)
    },
}


def run_case(name: str, round_count: int) -> None:
    """Run the case `name` with `round_count` seeds."""
    CASES[name](round_count)
