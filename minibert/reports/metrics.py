"""Accuracy, precision, recall, F1 and correlations, as scikit-learn and SciPy define them. 0/0 is defined as 0."""

import math
import re
import string
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..data.segmentation import UNSPACED_CHARACTER
from .text_report import JsonObject

MAX_CONFUSION_CLASSES = 1000
COVERAGE_THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_Z_95 = 1.959964  # the standard normal quantile of a two-sided 95% interval
_REMOVE_PUNCTUATION = str.maketrans("", "", string.punctuation + "，。、：；！？“”《》（）「」『』")

EntityKey = tuple[str, *tuple[Hashable, ...]]  # the entity type, then the values that identify its position


def _divide_counts(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.maximum(denominator, 1)


def _compute_class_metrics(
    true_positives: np.ndarray, predicted_counts: np.ndarray, true_counts: np.ndarray, class_names: Sequence[object]
) -> JsonObject:
    f1 = _divide_counts(2 * true_positives, predicted_counts + true_counts)
    columns = {
        "precision": _divide_counts(true_positives, predicted_counts),
        "recall": _divide_counts(true_positives, true_counts),
        "f1": f1,
        "support": true_counts,
    }
    is_present = predicted_counts + true_counts > 0
    return {
        "macro_f1": float(f1[is_present].mean()) if is_present.any() else 0.0,
        "micro_f1": float(_divide_counts(2 * true_positives.sum(), predicted_counts.sum() + true_counts.sum())),
        "weighted_f1": float(_divide_counts(f1 @ true_counts, true_counts.sum())),
        "classes": {
            str(class_name): {metric: values[index].item() for metric, values in columns.items()}
            for index, class_name in enumerate(class_names)
        },
    }


def compute_classification_metrics(
    targets: np.ndarray, predictions: np.ndarray, class_names: Sequence[object]
) -> JsonObject:
    """Compute the accuracy, F1, Matthews correlation, per-class metrics and confusion matrix of single-label rows.

    With two classes, `f1` is the F1 of the second class, and `positive_class` is the name of that class.

    Args:
        targets: The true class index of each row.
        predictions: The predicted class index of each row.
        class_names: All classes. Macro F1 averages only those that occur in `targets` or `predictions`.
    """
    class_count = len(class_names)
    is_correct = targets == predictions
    true_positives = np.bincount(targets[is_correct], minlength=class_count)
    predicted_counts = np.bincount(predictions, minlength=class_count)
    true_counts = np.bincount(targets, minlength=class_count)
    metrics: JsonObject = {"accuracy": float(is_correct.mean())}
    metrics |= _compute_class_metrics(true_positives, predicted_counts, true_counts, class_names)
    del metrics["micro_f1"]  # equal to the accuracy
    if class_count == 2:
        positive_class = str(class_names[1])
        metrics["f1"] = metrics["classes"][positive_class]["f1"]
        metrics["positive_class"] = positive_class
    metrics["mcc"] = _compute_matthews_correlation(true_positives, predicted_counts, true_counts)
    if class_count <= MAX_CONFUSION_CLASSES:
        pair_counts = np.bincount(targets * class_count + predictions, minlength=class_count**2)
        metrics["confusion"] = pair_counts.reshape(class_count, class_count).tolist()
    return metrics


def _compute_matthews_correlation(
    true_positives: np.ndarray, predicted_counts: np.ndarray, true_counts: np.ndarray
) -> float:
    """Correlate the one-hot targets with the one-hot predictions. Python integers cannot overflow."""
    row_count = int(true_counts.sum())
    covariance = int(true_positives.sum()) * row_count - int(predicted_counts @ true_counts)
    prediction_variance = row_count**2 - int(predicted_counts @ predicted_counts)
    target_variance = row_count**2 - int(true_counts @ true_counts)
    return covariance / math.sqrt(prediction_variance * target_variance) if covariance else 0.0


def compute_confidence_metrics(scores: np.ndarray, is_correct: np.ndarray, bin_count: int = 15) -> JsonObject:
    """Compute the expected calibration error, and the 95% Wilson interval of the accuracy.

    In the result, `reliability` has [row count, mean score, accuracy] for each nonempty bin, and `coverage` has
    [threshold, fraction of rows, accuracy] for each threshold that a score reaches.

    Args:
        scores: The probability of each row's predicted class.
        is_correct: Whether each row's prediction is correct.
        bin_count: The number of score bins, which have equal widths.
    """
    row_count = len(is_correct)
    bin_indices = np.minimum((scores * bin_count).astype(int), bin_count - 1)
    bin_sizes = np.bincount(bin_indices, minlength=bin_count)
    score_sums = np.bincount(bin_indices, scores, bin_count)
    correct_counts = np.bincount(bin_indices, is_correct, bin_count)
    reliability = [
        [int(size), float(score_sum / size), float(correct_count / size)]
        for size, score_sum, correct_count in zip(bin_sizes, score_sums, correct_counts, strict=True)
        if size
    ]
    coverage = []
    for threshold in COVERAGE_THRESHOLDS:
        outcomes = is_correct[scores >= threshold]
        if len(outcomes):
            coverage.append([threshold, len(outcomes) / row_count, float(outcomes.mean())])
    return {
        "calibration_error": float(abs(score_sums - correct_counts).sum() / row_count),
        "accuracy_interval": _compute_wilson_interval(is_correct),
        "reliability": reliability,
        "coverage": coverage,
    }


def _compute_wilson_interval(is_correct: np.ndarray) -> list[float]:
    center = is_correct.sum() + _Z_95**2 / 2
    half_width = _Z_95 * np.sqrt(is_correct.sum() * (1 - is_correct.mean()) + _Z_95**2 / 4)
    denominator = len(is_correct) + _Z_95**2
    return [float((center - half_width) / denominator), float((center + half_width) / denominator)]


def compute_multi_label_metrics(
    chunks: Iterable[tuple[np.ndarray, np.ndarray]], class_names: Sequence[object]
) -> JsonObject:
    """Compute F1 averages, per-class metrics, and the fraction of rows in which every class is correct.

    Args:
        chunks: Pairs of (targets, predictions), each a boolean array of shape [rows, classes].
        class_names: The class of each column.
    """
    true_positives = np.zeros(len(class_names), np.int64)
    predicted_counts = np.zeros_like(true_positives)
    true_counts = np.zeros_like(true_positives)
    correct_count = 0
    row_count = 0
    for targets, predictions in chunks:
        true_positives += (targets & predictions).sum(0)
        predicted_counts += predictions.sum(0)
        true_counts += targets.sum(0)
        correct_count += int((targets == predictions).all(1).sum())
        row_count += len(targets)
    class_metrics = _compute_class_metrics(true_positives, predicted_counts, true_counts, class_names)
    return {"accuracy": correct_count / row_count, **class_metrics}


def find_best_thresholds(chunks: Iterable[tuple[np.ndarray, np.ndarray]], min_positives: int = 10) -> list[float]:
    """Return the decision threshold that maximizes each class's F1.

    Args:
        chunks: Pairs of (boolean targets, probabilities), each of shape [rows, classes].
        min_positives: A class with fewer positive rows gets the threshold that maximizes micro F1.
    """
    thresholds = np.arange(1, 50) / 50
    thresholds = thresholds[np.argsort(abs(thresholds - 0.5), kind="stable")]  # a tie selects the nearest to 0.5
    true_positives = np.zeros(1, np.int64)  # these two broadcast to [thresholds, classes]
    predicted_counts = np.zeros(1, np.int64)
    true_counts = np.zeros(1, np.int64)
    for targets, probabilities in chunks:
        class_count = targets.shape[1]
        positive_classes = targets.nonzero()[1]
        positive_scores = probabilities[targets]
        true_counts = true_counts + targets.sum(0)
        true_positives = true_positives + np.array(
            [np.bincount(positive_classes[positive_scores >= value], minlength=class_count) for value in thresholds]
        )
        predicted_counts = predicted_counts + np.array(
            [np.count_nonzero(probabilities >= value, 0) for value in thresholds]
        )
    denominators = predicted_counts + true_counts
    global_threshold = thresholds[_divide_counts(true_positives.sum(1), denominators.sum(1)).argmax()]
    class_thresholds = thresholds[_divide_counts(true_positives, denominators).argmax(0)]
    return np.where(true_counts >= min_positives, class_thresholds, global_threshold).tolist()


def compute_regression_metrics(targets: np.ndarray, predictions: np.ndarray) -> JsonObject:
    """Compute the correlations, RMSE, MAE and R² of `predictions` against `targets`, which have one value per row."""
    errors = predictions - targets
    mean_squared_error = (errors**2).mean()
    return {
        "pearson": _compute_correlation(targets, predictions),
        "spearman": compute_spearman(targets, predictions),
        "rmse": float(np.sqrt(mean_squared_error)),
        "mae": float(abs(errors).mean()),
        "r2": float(1 - mean_squared_error / targets.var()) if np.ptp(targets) else 0.0,
    }


def compute_spearman(x: ArrayLike, y: ArrayLike) -> float:
    """Compute Spearman's rank correlation. It is 0 if `x` or `y` is constant.

    Args:
        x: One value for each row. Equal values get the mean of their ranks.
        y: The second value of each row.
    """
    return _compute_correlation(_compute_ranks(np.asarray(x)), _compute_ranks(np.asarray(y)))


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Rank `values` from 1. Equal values get the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]


def compute_entity_metrics(targets: Iterable[EntityKey], predictions: Iterable[EntityKey]) -> JsonObject:
    """Compute entity precision, recall and F1. Only an exact match is correct, as in the CoNLL evaluation.

    Args:
        targets: The true entities. Each is a tuple that starts with the entity type.
        predictions: The predicted entities, in the same format.
    """
    true_entities = set(targets)
    predicted_entities = set(predictions)
    entity_types = sorted({entity[0] for entity in true_entities | predicted_entities})

    def count_by_type(entities: set[EntityKey]) -> np.ndarray:
        counts = Counter(entity[0] for entity in entities)
        return np.array([counts[entity_type] for entity_type in entity_types], int)

    true_positives = count_by_type(true_entities & predicted_entities)
    predicted_counts = count_by_type(predicted_entities)
    true_counts = count_by_type(true_entities)
    class_metrics = _compute_class_metrics(true_positives, predicted_counts, true_counts, entity_types)
    return {
        "f1": class_metrics["micro_f1"],
        "precision": float(_divide_counts(true_positives.sum(), predicted_counts.sum())),
        "recall": float(_divide_counts(true_positives.sum(), true_counts.sum())),
        "classes": class_metrics["classes"],
    }


def compute_answer_metrics(targets: Sequence[Sequence[str]], predictions: Sequence[str]) -> JsonObject:
    """Compute SQuAD's exact match and word F1. Chinese, Japanese, Korean and Thai are compared by character.

    Args:
        targets: The accepted answers of each question. A prediction is scored against the closest one.
        predictions: The predicted answer of each question.
    """
    f1_scores = []
    exact_matches = []
    for answers, prediction in zip(targets, predictions, strict=True):
        references = [_split_answer(answer) for answer in answers or [""]]
        predicted_words = _split_answer(prediction)
        f1_scores.append(max(_compute_word_f1(reference, predicted_words) for reference in references))
        exact_matches.append(predicted_words in references)
    return {"f1": float(np.mean(f1_scores)), "exact_match": float(np.mean(exact_matches))}


def _split_answer(text: str) -> list[str]:
    """Return the lowercase words of `text`, without punctuation and English articles."""
    text = re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_REMOVE_PUNCTUATION))
    return UNSPACED_CHARACTER.sub(r" \g<0> ", text).split()


def _compute_word_f1(reference: list[str], prediction: list[str]) -> float:
    if not reference and not prediction:
        return 1.0
    overlap = Counter(reference) & Counter(prediction)
    return 2 * overlap.total() / (len(reference) + len(prediction))
