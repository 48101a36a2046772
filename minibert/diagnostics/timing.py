"""Timings of `Classifier` with a BERT-base model that has seeded weights."""

import statistics
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from ..devices import select_training_precision
from ..heads import BertForSequenceClassification
from ..tasks.classification.classifier import Classifier
from . import task_cases

BATCH_SIZE = 16


def measure_durations(device: torch.device, scratch_directory: Path) -> dict[str, float]:
    """Return the seconds of each workload on `device`. The model is written to `scratch_directory`."""
    checkpoint = task_cases.write_checkpoint(scratch_directory / "base", BertForSequenceClassification, num_labels=3)
    step_count = {"cpu": 3, "cuda": 200}.get(device.type, 30)
    bulk_size = {"cpu": 48, "cuda": 2000}.get(device.type, 400)
    single_count = 60 if device.type == "cuda" else 9
    texts = task_cases.generate_texts(max(3 * bulk_size, BATCH_SIZE * step_count))
    bulk_inputs = [texts[start : start + bulk_size] for start in range(0, 3 * bulk_size, bulk_size)]
    classifier = Classifier.load(checkpoint, device)
    precision = select_training_precision("auto", device, classifier.config.hidden_size)
    return {
        "one text, fp32": _time_predictions(classifier, texts[:single_count]),
        f"{bulk_size:,} texts, fp32": _time_predictions(classifier, bulk_inputs),
        f"a training step of {BATCH_SIZE} texts, {precision}": _time_step(checkpoint, device, texts, step_count),
    }


def _time_predictions(classifier: Classifier, inputs: Iterable[str | list[str]]) -> float:
    """Return the median seconds of `predict` over `inputs`, excluding the first call."""
    durations = []
    for texts in inputs:
        start_time = time.perf_counter()
        classifier.predict(texts)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[1:])


def _time_step(checkpoint: Path, device: torch.device, texts: list[str], step_count: int) -> float:
    """Return the median seconds of a training step, from the intervals between log entries."""
    log_times: dict[int, float] = {}
    Classifier.fit(
        texts,
        np.arange(len(texts)) % 3,
        checkpoint,
        device=str(device),
        max_steps=step_count,
        eval_every=step_count,
        batch_size=BATCH_SIZE,
        dev_share=0,
        quiet=True,
        callbacks=[lambda entry: log_times.setdefault(entry["step"], time.perf_counter())],
    )
    return float(np.median(np.diff(list(log_times.values())) / np.diff(list(log_times))))
