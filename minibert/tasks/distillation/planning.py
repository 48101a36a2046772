"""Which students are worth training, and how long a search may take."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ...config import BertConfig
from ...options import TrainingOptions
from ...training.hyperparameters import complete_options, count_steps, get_distillation_defaults
from ..classification.classifier import Classifier
from .students import Candidate, get_teacher_shape

# A training step has three times the multiplications of a prediction. A small model computes them less efficiently.
TRAINING_COST_RATIO = 4.5


def should_skip_candidate(
    candidate: Candidate, candidates: Sequence[Candidate], drops: Mapping[str, float], max_drop: float
) -> bool:
    """Returns whether the students of the same depth show that a wider one will not be within `max_drop`.

    The last two of their `drops` are extrapolated linearly in the logarithm of the multiplication count. The largest
    of `candidates` is never skipped, since it has the best chance.
    """
    same_depth = [other for other in candidates if other.layers == candidate.layers and other.name in drops]
    if len(same_depth) < 2 or candidate == candidates[-1]:
        return False
    smaller, larger = same_depth[-2:]
    gain = max(drops[smaller.name] - drops[larger.name], 0)
    tested_growth = math.log(larger.multiplication_count / smaller.multiplication_count)
    next_growth = math.log(candidate.multiplication_count / larger.multiplication_count)
    remaining_gap = min(drops[smaller.name], drops[larger.name]) - max_drop
    return gain * next_growth < remaining_gap * tested_growth


def estimate_training_seconds(
    candidate: Candidate, teacher: Classifier, lengths: np.ndarray, options: TrainingOptions, teacher_seconds: float
) -> float:
    """For a BERT student and sequences of these `lengths`, which the teacher predicts in `teacher_seconds`."""
    defaults = get_distillation_defaults(BertConfig(), lengths, options)  # the shape only affects the learning rate
    steps_per_epoch, step_count = count_steps(len(lengths), complete_options(options, len(lengths), 0, defaults))
    epochs = step_count / steps_per_epoch
    size_ratio = candidate.multiplication_count / get_teacher_shape(teacher).multiplication_count
    return teacher_seconds * size_ratio * epochs * TRAINING_COST_RATIO
