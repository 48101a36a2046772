"""Calibration: of the predictions with a score of 0.9, nine in ten should be correct."""

import math
from dataclasses import replace
from functools import cache

import numpy as np

from ...data.labels import MULTI_LABEL
from ...inference.activations import sigmoid
from .base import BaseClassifier
from .evaluation import Split
from .linear_probe import FOLDS
from .output_transform import fold_output_transform

MIN_CALIBRATION_ROWS = 100  # that were held out. With fewer, the scale is fitted but is not recorded as a calibration
MAX_CALIBRATION_LOGITS = 2**22


def calibrate(classifier: BaseClassifier, dev: Split) -> Split:
    """Returns `dev`, with its cached logits calibrated too."""
    row_count = len(dev.examples)
    stride = math.ceil(row_count * len(classifier.labels.classes) / MAX_CALIBRATION_LOGITS)
    indices = np.arange(0, row_count, stride)
    if dev.cached_chunks:
        logits = dev.concatenate_cached_logits()[indices]
    else:
        logits = classifier.decision_function(dev.examples.take(indices.tolist()).keys())
    if classifier.labels.task == MULTI_LABEL:
        scale, shift = fit_scale_and_shift(logits, dev.targets[indices])
    else:
        scale = fit_logit_scale(logits, dev.targets[indices])
        shift = 0.0
    classifier.update_metadata(output_scale=[shift, scale], calibrated=row_count >= MIN_CALIBRATION_ROWS)
    chunks = [(classifier.apply_output_scale(logits), targets) for logits, targets in dev.cached_chunks]
    fold_output_transform(classifier)
    return replace(dev, cached_chunks=chunks)


def calibrate_without_dev(
    classifier: BaseClassifier, train: Split, held_out_logits: np.ndarray, seen_logits: np.ndarray
) -> np.ndarray:
    """Calibrates from the cross-validation of a linear probe, and returns its calibrated `held_out_logits`."""
    scale = fit_logit_scale(held_out_logits, train.targets[:])
    growth = _compute_margin(classifier.decision_function(train.examples.texts)) / _compute_margin(seen_logits)
    is_calibrated = len(train.examples) >= max(MIN_CALIBRATION_ROWS, FOLDS * len(classifier.labels.classes))
    # Fine-tuning widens the margins. Those of unseen rows grow by about the square root of the training rows' growth.
    classifier.update_metadata(output_scale=[0.0, scale / growth**0.5], calibrated=is_calibrated)
    fold_output_transform(classifier)
    return held_out_logits * np.float32(scale)


def _compute_margin(logits: np.ndarray) -> float:
    second, best = np.sort(logits)[:, -2:].T
    return max(float((best - second).mean()), 1e-6)


def fit_logit_scale(logits: np.ndarray, targets: np.ndarray) -> float:
    """Temperature scaling (Guo et al., 2017), fitted to whether the best class is correct, which is what a score says.

    It changes no prediction. As in Platt's method, the targets are less than certain, so few rows cannot prove much.
    """
    soft_targets = _smooth_targets(logits.argmax(1) == targets)
    gaps = logits.astype(float) - logits.max(1, keepdims=True)

    @cache
    def compute_loss(log_scale: float) -> float:
        return _compute_log_loss(
            1 / np.exp(gaps * math.exp(log_scale)).sum(1), soft_targets
        )  # of the best class's score

    best = min(np.linspace(-3, 3, 19), key=compute_loss)
    step = 1 / 3
    while (step := step / 2) > 1e-6:  # so fine that a rounding error in the logits cannot make the scores jump
        best = min((best, best - step, best + step), key=compute_loss)
    return math.exp(best)


def fit_scale_and_shift(logits: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """For multi-label: Platt scaling, shared by all labels, by Newton's method."""
    inputs = np.stack([logits.ravel().astype(float), np.ones(logits.size)])
    soft_targets = _smooth_targets(targets.ravel())
    start = np.array([1.0, 0.0])

    def compute_loss(values: np.ndarray) -> float:
        return _compute_log_loss(sigmoid(values @ inputs), soft_targets) + float(np.sum((values - start) ** 2)) / 2

    values = start
    for _ in range(10):
        scores = sigmoid(values @ inputs)
        gradient = inputs @ (scores - soft_targets) + values - start
        step = np.linalg.solve((inputs * (scores * (1 - scores))) @ inputs.T + np.eye(2), gradient)
        values = min((values - size * step for size in (1, 0.25, 0) if values[0] > size * step[0]), key=compute_loss)
    return float(values[0]), float(values[1])


def _smooth_targets(outcomes: np.ndarray) -> np.ndarray:
    positives = outcomes.sum()
    return np.where(outcomes, (positives + 1) / (positives + 2), 1 / (len(outcomes) - positives + 2))


def _compute_log_loss(scores: np.ndarray, soft_targets: np.ndarray) -> float:
    scores = scores.astype(float).clip(1e-7, 1 - 1e-7)
    return float(-(soft_targets * np.log(scores) + (1 - soft_targets) * np.log1p(-scores)).sum())
