"""Scores a classifier on labelled rows, for checkpoint selection and for the final report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from ...data.examples import Examples
from ...data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelSpace
from ...filesystem.files import JsonObject
from ...inference.activations import sigmoid
from ...reports.metrics import find_best_thresholds
from ...reports.text_report import make_printable
from ...training.context import TrainingContext
from ...training.pipeline import resolve_metric
from .base import BaseClassifier
from .problem_types import PROBLEM_CLASSES, ProblemType, ScoredChunks, Targets

MAX_CACHED_LOGITS = 2**24
MAX_ERROR_ROWS = 25
PROBE_METHOD = "cross-validation of the linear probe, before fine-tuning"

MetricFunction = Callable[[np.ndarray, np.ndarray], float]  # from targets and logits to a score to maximize
ErrorRow = tuple[object, ...]  # the line or index, the expected and predicted labels, the score, and perhaps the text


@dataclass(frozen=True)
class Split:
    examples: Examples
    targets: Targets
    cached_chunks: Sequence[tuple[np.ndarray, np.ndarray]] = ()  # the logits of the current model, and the targets

    def cache_logits(self, classifier: BaseClassifier, is_required: bool = False) -> "Split":
        """Returns the split with `cached_chunks`, unless they are too large and not required."""
        is_too_large = len(self.examples) * len(classifier.labels.classes) > MAX_CACHED_LOGITS
        if self.cached_chunks or (is_too_large and not is_required):
            return self
        return replace(self, cached_chunks=list(self.iterate_chunks(classifier)))

    def iterate_chunks(self, classifier: BaseClassifier) -> ScoredChunks:
        return self.cached_chunks or classifier.iterate_scored_chunks(self.examples, self.targets)

    def concatenate_cached_logits(self) -> np.ndarray:
        return np.concatenate([logits for logits, _ in self.cached_chunks])


class Report(NamedTuple):
    metrics: JsonObject
    error_sizes: np.ndarray  # for each row; see ProblemType.compute_error_sizes


def encode_splits(splits: Mapping[str, Examples], label_space: LabelSpace) -> dict[str, Split]:
    return {name: Split(examples, label_space.encode(examples)) for name, examples in splits.items()}


def compute_report(problem: ProblemType, chunks: ScoredChunks, smoothing: float = 0.0) -> Report:
    """Reads the chunks once."""
    loss_sums = dict.fromkeys([0.0, smoothing], 0.0)
    error_sizes = []

    def record_chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for logits, targets in chunks:
            tensors = torch.from_numpy(logits).double(), torch.tensor(targets)
            for amount in loss_sums:
                loss_sums[amount] += problem.compute_row_losses(*tensors, amount).sum().item()
            error_sizes.append(problem.compute_error_sizes(logits, targets))
            yield logits, targets

    metrics = problem.compute_metrics(record_chunks())
    row_count = sum(map(len, error_sizes))
    metrics = {"rows": row_count, **metrics, "loss": loss_sums[0.0] / row_count}
    if smoothing:  # the plain loss rises again as a model approaches its smoothed targets
        metrics["smoothed_loss"] = loss_sums[smoothing] / row_count
    return Report(metrics, np.concatenate(error_sizes))


def evaluate_split(
    classifier: BaseClassifier,
    split: Split,
    metric: MetricFunction | None = None,
    *,
    tunes_thresholds: bool,
    smoothing: float = 0.0,
) -> Report:
    """The score of the `metric` function gets the name "metric"."""
    label_space = classifier.labels
    split = split.cache_logits(classifier, is_required=metric is not None)
    if tunes_thresholds and label_space.task == MULTI_LABEL:
        chunks = split.iterate_chunks(classifier)
        thresholds = find_best_thresholds((targets, sigmoid(logits)) for logits, targets in chunks)
        classifier.update_metadata(thresholds=thresholds)
    report = compute_report(classifier.problem_type, split.iterate_chunks(classifier), smoothing)
    if metric:
        logits = split.concatenate_cached_logits()
        report.metrics["metric"] = float(
            metric(split.targets[:], logits[:, 0] if label_space.task == REGRESSION else logits)
        )
    return report


class DevEvaluator:
    """Scores `dev` during training. It keeps the best checkpoint's logits, for calibration and for the final report."""

    def __init__(self, classifier: BaseClassifier, dev: Split, metric: MetricFunction | None, smoothing: float) -> None:
        self.classifier = classifier
        self.dev = dev
        self.metric = metric
        self.smoothing = smoothing
        self.latest_split = dev
        self.best_split = dev

    def evaluate(self) -> JsonObject:
        self.latest_split = self.dev.cache_logits(self.classifier)
        report = evaluate_split(
            self.classifier, self.latest_split, self.metric, tunes_thresholds=True, smoothing=self.smoothing
        )
        return report.metrics

    def retain_latest(self) -> None:
        self.best_split = self.latest_split

    def get_best_split(self) -> Split:
        """The classifier must have the best weights, because a resumed run may have to compute their logits."""
        return self.best_split.cache_logits(self.classifier)


def select_metric(context: TrainingContext, label_space: LabelSpace, targets: Targets) -> str:
    """Returns the name of the dev metric that selects the checkpoint."""
    problem = PROBLEM_CLASSES[label_space.task](label_space.classes, np.array(0.5))
    report = compute_report(problem, [(np.zeros((1, len(label_space.classes))), targets[:1])])
    valid_names = [name for name, value in report.metrics.items() if isinstance(value, float)]
    default = context.legacy_rules.get_metric(label_space.task) if context.legacy_rules else problem.default_metric
    return resolve_metric(context.options, default, valid_names)


def compute_final_scores(
    context: TrainingContext,
    classifier: BaseClassifier,
    splits: Mapping[str, Split],
    metric: MetricFunction | None = None,
    probe_logits: np.ndarray | None = None,
) -> tuple[JsonObject, list[ErrorRow]]:
    """Returns the metrics of each scored split, and the worst errors of the last one.

    `probe_logits` are out-of-fold logits of the training rows, which replace a dev split.
    """
    reports = {}
    if probe_logits is not None:
        reports["train"] = compute_report(classifier.problem_type, [(probe_logits, splits["train"].targets[:])])
        reports["train"].metrics["method"] = PROBE_METHOD
    for name in filter(splits.__contains__, ("dev", "test")):
        reports[name] = evaluate_split(classifier, splits[name], metric, tunes_thresholds=name == "dev")
    if not reports:
        return {}, []
    scores = {"dev" if name == "train" else name: report.metrics for name, report in reports.items()}
    for name, metrics in scores.items():
        if classifier.labels.task == SINGLE_LABEL and (label := _find_only_predicted_class(metrics)):
            advice = "try more epochs or another lr"
            context.logger.log_note(f"The model predicts one class only, {label!r}, on {name}: {advice}.")
    name, report = reports.popitem()
    logits = probe_logits if name == "train" else None
    return scores, _list_errors(classifier, splits[name], report.error_sizes, logits, context.options.report_texts)


def _find_only_predicted_class(metrics: JsonObject) -> str | None:
    """Returns the class that was predicted for every row, if the rows have several classes."""
    for name, scores in metrics["classes"].items():
        if scores["recall"] == 1 and 1 > scores["precision"] == scores["support"] / metrics["rows"]:
            return name
    return None


def _list_errors(
    classifier: BaseClassifier, split: Split, error_sizes: np.ndarray, logits: np.ndarray | None, includes_texts: bool
) -> list[ErrorRow]:
    indices = np.argsort(-error_sizes)[:MAX_ERROR_ROWS]
    indices = indices[error_sizes[indices] > 0]
    examples = split.examples.take(indices.tolist())
    targets = split.targets[indices]
    logits = classifier.decision_function(examples.keys()) if logits is None else logits[indices]
    problem = classifier.problem_type
    error_rows: list[ErrorRow] = []
    for row, prediction in enumerate(problem.create_predictions(logits)):
        location = examples.lines[row] if examples.lines else row
        cells = location, problem.decode_target(targets[row]), prediction.label, float(error_sizes[indices[row]])
        text = examples.texts[row] + (" | " + examples.pairs[row] if examples.pairs else "")
        error_rows.append((*cells, make_printable(text, 400)) if includes_texts else cells)
    return error_rows
