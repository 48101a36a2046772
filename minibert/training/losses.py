"""The loss of the tasks that have a label for each token."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..acceleration.packing import select_positions
from ..config import IGNORE_INDEX
from ..data.batching import Batch


def create_weighted_labels(labels: np.ndarray) -> Batch:
    """[rows, seq] labels, and the weights that make a mean over those that count."""
    has_label = labels != IGNORE_INDEX
    return {
        "labels": torch.from_numpy(labels),
        "weights": torch.from_numpy(has_label / max(has_label.sum(), 1)).float(),
    }


def compute_token_loss(logits: Tensor, batch: Batch, positions: Tensor | None) -> Tensor:
    """Without `positions`, there are logits for every position."""
    labels, weights = (select_positions(batch[name], positions).flatten() for name in ("labels", "weights"))
    return (F.cross_entropy(logits.flatten(0, -2).float(), labels, reduction="none") * weights).sum()
