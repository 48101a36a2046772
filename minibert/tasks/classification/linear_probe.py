"""Logistic regression on fixed vectors, and its predictions for rows that it has not seen."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.holdout import group_duplicates

FOLDS = 5

Head = tuple[Tensor, Tensor]  # weight [classes, features] and bias [classes]


@torch.enable_grad()
def fit_head(
    features: Tensor,
    targets: Tensor,
    start: Head,
    free: Tensor | None = None,
    class_weights: Tensor | None = None,
    inverse_penalty: float = 10.0,
) -> Head:
    """As scikit-learn's LogisticRegression with C=`inverse_penalty`, for the features centred and of length 1.

    The penalty is on the distance from `start`. With `free`, only those classes move.
    """
    center = features.mean(0)
    length = (features - center).square().sum(1).mean().sqrt().clamp(min=1e-6)
    inputs = (features - center) / length
    initial_logits = F.linear(features, *start)
    moves = torch.ones(len(start[1])) if free is None else free.float()
    weight, bias = (torch.zeros_like(part, requires_grad=True) for part in start)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=60, history_size=10, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = initial_logits + F.linear(inputs, weight, bias) * moves
        penalty = (weight.square().sum() + 0.01 * bias.square().sum()) / (2 * inverse_penalty)
        total = (F.cross_entropy(logits, targets, class_weights, reduction="sum") + penalty) / len(targets)
        total.backward()
        return total

    optimizer.step(compute_loss)
    change = weight.detach() / length
    return start[0] + change, start[1] + bias.detach() - change @ center


def create_zero_head(classes: int, features: int) -> Head:
    return torch.zeros(classes, features), torch.zeros(classes)


def assign_folds(texts: Iterable[str], targets: np.ndarray, seed: int) -> np.ndarray:
    """Each class is spread evenly over the folds. Duplicate texts share a fold."""
    order = np.random.default_rng(seed).permutation(len(targets))
    folds = np.empty(len(targets), int)
    folds[order[np.argsort(targets[order], kind="stable")]] = np.arange(len(targets)) % FOLDS
    groups = group_duplicates(texts)
    _, first_rows = np.unique(groups, return_index=True)
    return folds[first_rows[groups]]


def predict_out_of_fold(features: Tensor, folds: np.ndarray, classes: int, fit: Callable[[Tensor], Head]) -> np.ndarray:
    """Each row's logits from the head that `fit` makes of the other folds' rows. Fold -1 is never held out."""
    logits = torch.zeros(len(features), classes)
    for fold in range(FOLDS):
        is_held_out = torch.from_numpy(folds == fold)
        if is_held_out.any() and not is_held_out.all():
            logits[is_held_out] = F.linear(features[is_held_out], *fit(~is_held_out))
    return logits.numpy()
