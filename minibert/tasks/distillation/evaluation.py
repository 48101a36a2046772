"""Compares a teacher and its students by score, agreement, speed and size."""

import copy
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from ...data.batching import InputSequences
from ...data.labels import REGRESSION
from ...filesystem.files import JsonObject
from ...reports import metrics
from ..classification.classifier import Classifier
from ..classification.evaluation import Split, compute_report

AGREEMENT_SAMPLE_ROWS = 256
MIN_AGREEMENT = 0.99
MIN_TIMED_SECONDS = 1.5


def evaluate_model(
    name: str, classifier: Classifier, dev: Split, metric: str, teacher_labels: list[object] | None = None
) -> tuple[JsonObject, list[object]]:
    """Returns the model's row of the comparison, and its labels for dev. Speeds are the CPU's, where int8 runs."""
    inputs = list(dev.examples.keys())
    report, labels = _compute_scores(classifier, dev)
    cpu_copy = copy.deepcopy(classifier)
    cpu_copy._backend.model.cpu()
    cpu_copy._backend.enable_optimization("fp32")
    int8_copy = _try_int8(cpu_copy)
    uncached_dev = Split(dev.examples, dev.targets)  # any cached logits are those of `classifier`
    result = {
        "model": name,
        "score": report[metric],
        "loss": report["loss"],
        "int8_score": _compute_scores(int8_copy, uncached_dev)[0][metric] if int8_copy and teacher_labels else None,
        "agreement": _compute_agreement(classifier.labels.task, labels, teacher_labels) if teacher_labels else None,
        "rows_per_second": measure_rows_per_second(cpu_copy, inputs),
        "int8_rows_per_second": int8_copy and measure_rows_per_second(int8_copy, inputs),
        "megabytes": sum(weight.nbytes for weight in classifier._backend.model.parameters()) / 1e6,
    }
    return result, labels


def select_labeller(
    teacher: Classifier, sequences: InputSequences, precision_option: str, training_precision: str
) -> Classifier:
    """Returns a copy of the teacher in a faster precision if that agrees with fp32 on a sample of the `sequences`."""
    if precision_option != "auto":
        return teacher.snapshot(training_precision)
    exact = teacher.snapshot("fp32")
    faster = _try_int8(teacher) if teacher.device.type == "cpu" else teacher.snapshot(training_precision)
    if faster is None:
        return exact
    sample = sequences.take(slice(0, None, math.ceil(len(sequences) / AGREEMENT_SAMPLE_ROWS)))
    faster_labels = _predict_labels(teacher, faster.compute_sequence_logits(sample))
    exact_labels = _predict_labels(teacher, exact.compute_sequence_logits(sample))
    return faster if _compute_agreement(teacher.labels.task, faster_labels, exact_labels) >= MIN_AGREEMENT else exact


def _predict_labels(classifier: Classifier, logits: np.ndarray) -> list[object]:
    return [prediction.label for prediction in classifier.problem_type.create_predictions(logits)]


def _try_int8(classifier: Classifier) -> Classifier | None:
    with suppress(ValueError):  # the model is modified, or this CPU has no kernel
        int8_copy = classifier.snapshot("int8")
        int8_copy.decision_function([("a", "a") if classifier.takes_pairs else "a"])
        return int8_copy
    return None


def _compute_scores(classifier: Classifier, dev: Split) -> tuple[JsonObject, list[object]]:
    labels: list[object] = []

    def record_chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for logits, targets in dev.iterate_chunks(classifier):
            labels.extend(_predict_labels(classifier, logits))
            yield logits, targets

    return compute_report(classifier.problem_type, record_chunks()).metrics, labels


def _compute_agreement(task: str, labels: list[object], reference_labels: list[object]) -> float:
    """Returns the fraction of rows with the same prediction. For regression, it is Pearson's correlation."""
    if task == REGRESSION:
        return metrics.compute_regression_metrics(np.array(reference_labels), np.array(labels))["pearson"]
    pairs = zip(map(_ignore_order, labels), map(_ignore_order, reference_labels), strict=True)
    return float(np.mean([label == reference for label, reference in pairs]))


def _ignore_order(label: object) -> object:
    return set(label) if isinstance(label, list) else label


def measure_rows_per_second(classifier: Classifier, inputs: Sequence[object]) -> float:
    """Times text to logits, on an evenly spaced sample that grows until it takes long enough to time."""
    classifier.decision_function(inputs[:2])
    stride = max(len(inputs) // 8, 1)
    while True:
        start_time = time.perf_counter()
        row_count = len(classifier.decision_function(inputs[::stride]))
        seconds = time.perf_counter() - start_time
        if stride == 1 or seconds > MIN_TIMED_SECONDS:
            return row_count / seconds
        stride = max(stride // 4, 1)
