"""What differs between single-label, multi-label and regression: predictions, losses and metrics."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from ...data.label_parsing import normalize_label
from ...data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelSpace, MultiLabelTargets
from ...filesystem.files import JsonObject
from ...inference.activations import sigmoid, softmax
from ...inference.metadata import Label
from ...reports import metrics

Targets = np.ndarray | MultiLabelTargets
ScoredChunks = Iterable[tuple[np.ndarray, np.ndarray]]  # the logits and the targets of consecutive rows
ClassWeights = str | Sequence[float] | Mapping[object, float] | None


@dataclass(frozen=True, slots=True, eq=False)
class Prediction:
    """A class and its probability; for multi-label, a list of each; for regression, the value as both.

    `top` holds the `top_k` most probable (class, probability), if they were requested. It is equal to its label.
    """

    label: Any
    score: Any
    top: tuple[tuple[Label, float], ...] = ()

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Prediction):
            return (self.label, self.score, self.top) == (other.label, other.score, other.top)
        return self.label == other

    def __hash__(self) -> int:
        return hash(tuple(self.label) if isinstance(self.label, list) else self.label)

    def to_dict(self) -> JsonObject:
        """Return `label` and `score` in JSON's types, and `top` if it was requested, as `minibert predict` does."""
        fields = {"label": self.label, "score": self.score}
        if self.top:
            fields["top"] = [{"label": label, "score": score} for label, score in self.top]
        return fields


@dataclass(frozen=True)
class ProblemType(ABC):
    classes: Sequence[Label]
    thresholds: np.ndarray  # only multi-label uses them

    default_metric: ClassVar[str] = "macro_f1"

    @staticmethod
    @abstractmethod
    def compute_row_losses(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor: ...

    @abstractmethod
    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def create_predictions(self, logits: np.ndarray, top_k: int = 0, min_score: float = 0) -> list[Prediction]: ...

    @abstractmethod
    def compute_metrics(self, chunks: ScoredChunks) -> JsonObject: ...

    @abstractmethod
    def compute_error_sizes(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Returns how confident or how large each row's error is, or 0 for a correct row."""

    @abstractmethod
    def decode_target(self, target: np.ndarray) -> Label | list[Label]: ...

    def _list_top_classes(self, scores: np.ndarray, order: np.ndarray) -> tuple[tuple[Label, float], ...]:
        return tuple((self.classes[index], float(scores[index])) for index in order)


class SingleLabel(ProblemType):
    @staticmethod
    def compute_row_losses(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(logits)

    def create_predictions(self, logits: np.ndarray, top_k: int = 0, min_score: float = 0) -> list[Prediction]:
        _check_prediction_options(top_k, min_score)
        scores = softmax(logits)
        best_scores = scores.max(1).tolist()
        best = zip(scores.argmax(1).tolist(), best_scores, strict=True)
        labels = [self.classes[index] if score >= min_score else None for index, score in best]
        if not top_k:
            return list(map(Prediction, labels, best_scores))
        tops = map(self._list_top_classes, scores, np.argsort(-scores, kind="stable")[:, :top_k])
        return list(map(Prediction, labels, best_scores, tops))

    def compute_metrics(self, chunks: ScoredChunks) -> JsonObject:
        columns = ((targets, logits.argmax(1), softmax(logits).max(1)) for logits, targets in chunks)
        expected, predicted, confidences = map(np.concatenate, zip(*columns, strict=True))
        report = metrics.compute_classification_metrics(expected, predicted, self.classes)
        return report | metrics.compute_confidence_metrics(confidences, expected == predicted)

    def compute_error_sizes(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return softmax(logits).max(1) * (logits.argmax(1) != targets)

    def decode_target(self, target: np.ndarray) -> Label:
        return self.classes[int(target)]


class MultiLabel(ProblemType):
    @staticmethod
    def compute_row_losses(
        logits: Tensor, targets: Tensor, smoothing: float = 0.0, positive_weights: Tensor | None = None
    ) -> Tensor:
        targets = targets.to(logits.dtype) * (1 - smoothing) + smoothing / 2
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none", pos_weight=positive_weights)
        return losses.mean(1)

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return sigmoid(logits)

    def create_predictions(self, logits: np.ndarray, top_k: int = 0, min_score: float = 0) -> list[Prediction]:
        _check_prediction_options(top_k, min_score)
        scores = sigmoid(logits)
        predictions = []
        for row_scores, order in zip(scores, np.argsort(-scores, kind="stable"), strict=True):
            selected = order[row_scores[order] >= np.maximum(self.thresholds[order], min_score)]
            labels = [self.classes[index] for index in selected]
            top = self._list_top_classes(row_scores, order[:top_k])
            predictions.append(Prediction(labels, row_scores[selected].tolist(), top))
        return predictions

    def compute_metrics(self, chunks: ScoredChunks) -> JsonObject:
        decisions = ((targets, sigmoid(logits) >= self.thresholds) for logits, targets in chunks)
        return metrics.compute_multi_label_metrics(decisions, self.classes)

    def compute_error_sizes(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        scores = sigmoid(logits)
        return (abs(scores - targets) * ((scores >= self.thresholds) != targets)).max(1)

    def decode_target(self, target: np.ndarray) -> list[Label]:
        return [self.classes[index] for index in np.flatnonzero(target).tolist()]


class Regression(ProblemType):
    default_metric = "r2"

    @staticmethod
    def compute_row_losses(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        return (logits[:, 0] - targets) ** 2

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        raise ValueError("a regression model has no probabilities: use predict")

    def create_predictions(self, logits: np.ndarray, top_k: int = 0, min_score: float = 0) -> list[Prediction]:
        if top_k or min_score:
            raise ValueError(f"`{'top_k' if top_k else 'min_score'}` does not apply to regression")
        return [Prediction(value, value) for value in logits[:, 0].tolist()]

    def compute_metrics(self, chunks: ScoredChunks) -> JsonObject:
        columns = ((targets, logits[:, 0].astype(np.float64)) for logits, targets in chunks)
        expected, predicted = map(np.concatenate, zip(*columns, strict=True))
        return metrics.compute_regression_metrics(expected, predicted)

    def compute_error_sizes(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return abs(logits[:, 0].astype(np.float64) - targets)

    def decode_target(self, target: np.ndarray) -> float:
        return float(target)


PROBLEM_CLASSES: dict[str, type[ProblemType]] = {
    SINGLE_LABEL: SingleLabel,
    MULTI_LABEL: MultiLabel,
    REGRESSION: Regression,
}


def _check_prediction_options(top_k: int, min_score: float) -> None:
    if not 0 <= min_score <= 1:
        raise ValueError(f"`min_score` must be from 0 to 1, not {min_score}")
    if top_k < 0:
        raise ValueError(f"`top_k` cannot be {top_k}")


def count_class_rows(targets: Targets, class_count: int) -> np.ndarray:
    return targets.counts if isinstance(targets, MultiLabelTargets) else np.bincount(targets, minlength=class_count)


def compute_class_weights(option: ClassWeights, label_space: LabelSpace, targets: Targets) -> np.ndarray | None:
    """For multi-label, each weight applies to the positive rows of its class."""
    if option is None:
        return None
    if label_space.task == REGRESSION:
        raise ValueError("`class_weights` do not apply to regression")
    class_count = len(label_space.classes)
    if isinstance(option, str) and option == "balanced":
        counts = np.maximum(count_class_rows(targets, class_count), 1)
        if label_space.task == MULTI_LABEL:
            return np.maximum(len(targets) - counts, 1) / counts
        return len(targets) / class_count / counts
    if isinstance(option, Mapping):
        weights_by_key = {normalize_label(label): weight for label, weight in option.items()}
        option = [weights_by_key.pop(normalize_label(label), 1.0) for label in label_space.classes]
        if weights_by_key:
            raise ValueError(f"`class_weights` names {min(weights_by_key)!r}, which is not a class")
    try:
        weights = np.array(option.split(",") if isinstance(option, str) else option, float)
    except ValueError:
        weights = np.empty(0)
    if weights.shape != (class_count,) or not ((weights > 0) & np.isfinite(weights)).all():
        expected = f"'balanced', or a positive number for each of the {class_count} classes"
        raise ValueError(f"`class_weights` must be {expected}")
    return weights
