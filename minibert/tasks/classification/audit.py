"""The rows whose labels are most likely wrong."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...data.examples import Examples, convert_to_examples
from ...data.holdout import group_duplicates
from ...data.labels import SINGLE_LABEL, LabelSpace
from ...inference.activations import softmax
from ...inference.metadata import Label
from ...inference.predictor import Inputs
from ...options import FileOptions, pop_options
from ...training import hyperparameters
from ...weights.source import PathLike
from ..embedding import Embedder
from . import calibration
from .few_shot import MAX_CLASSES
from .linear_probe import Head, assign_folds, create_zero_head, fit_head, predict_out_of_fold

log = logging.getLogger("minibert")


@dataclass(frozen=True, slots=True)
class Doubt:
    """`row` is the row's index in the input from 0, or its line in a file. The scores are out of fold."""

    row: int
    text: str
    label: Label
    label_score: float
    suggested_label: Label
    suggested_score: float
    conflicting_labels: tuple[Label, ...]  # that other rows with the same text have


def audit(
    texts: Examples | Inputs, labels: Iterable[object] | None = None, model: PathLike | None = None, **options: Any
) -> list[Doubt]:
    """Every labelled row, the most doubtful first. It takes data as `Classifier.fit` does, and `load`'s options.

    The predictions are out of fold, from logistic regression on the model's frozen sentence vectors.
    """
    examples = convert_to_examples(texts, labels, pop_options(FileOptions, options))
    label_space = LabelSpace.from_examples(examples, options.pop("task", None))
    if label_space.task != SINGLE_LABEL or examples.pairs or len(label_space.classes) > MAX_CLASSES:
        raise ValueError(f"an audit needs one label for each single text, among at most {MAX_CLASSES:,} classes")
    examples = label_space.select_labelled(examples)
    classes = label_space.classes
    targets = label_space.encode(examples)[:]
    model = model or hyperparameters.select_default_model(examples.texts, log.info, hyperparameters.ENGLISH_SENTENCES)
    vectors = torch.from_numpy(Embedder.load(model, **options).embed(examples.texts))
    scores = _compute_held_out_scores(vectors, targets, examples.texts, len(classes))
    groups = group_duplicates(examples.texts).tolist()
    targets_by_group = defaultdict(set)
    for group, target in zip(groups, targets.tolist(), strict=True):
        targets_by_group[group].add(target)

    label_scores = scores[np.arange(len(targets)), targets]
    best_classes = scores.argmax(1)
    return [
        Doubt(
            row=examples.lines[row] if examples.lines else row,
            text=examples.texts[row],
            label=classes[targets[row]],
            label_score=float(label_scores[row]),
            suggested_label=classes[best_classes[row]],
            suggested_score=float(scores[row, best_classes[row]]),
            conflicting_labels=tuple(
                classes[other] for other in sorted(targets_by_group[groups[row]] - {targets[row]})
            ),
        )
        for row in np.argsort(label_scores, kind="stable").tolist()
    ]


def _compute_held_out_scores(
    vectors: torch.Tensor, targets: np.ndarray, texts: list[str], class_count: int
) -> np.ndarray:
    """Wrong labels mislead the first round, so the second learns without the rows that the first finds least likely."""
    folds = assign_folds(texts, targets, 0)
    zero_head = create_zero_head(class_count, vectors.shape[1])
    is_trusted = torch.ones(len(targets), dtype=torch.bool)

    def fit_rows(rows: torch.Tensor) -> Head:
        rows = rows & is_trusted if (rows & is_trusted).any() else rows
        return fit_head(vectors[rows], torch.from_numpy(targets)[rows], zero_head)

    first_scores = softmax(predict_out_of_fold(vectors, folds, class_count, fit_rows))
    is_trusted = torch.from_numpy(first_scores[np.arange(len(targets)), targets] > 0.05 * first_scores.max(1))
    logits = predict_out_of_fold(vectors, folds, class_count, fit_rows)
    scale = calibration.fit_logit_scale(logits[is_trusted.numpy()], targets[is_trusted.numpy()])
    return softmax(logits * np.float32(scale))
