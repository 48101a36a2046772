"""The losses of embedders and rerankers."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.batching import Batch
from ...inference.model_adapter import compute_class_logits

SIMILARITY_SCALE = 20.0  # the inverse of the softmax temperature


def compute_in_batch_loss(vectors: Tensor, batch: Batch) -> Tensor:
    """Return the cross-entropy of selecting each query's own passage among all candidates (Henderson et al., 2017).

    Args:
        vectors: Those of the queries, then of their passages in the same order, then of the hard negatives.
        batch: Its `is_excluded` is [queries, candidates], and marks the candidates that are not negatives of a query.
    """
    is_excluded = batch["is_excluded"]
    queries, candidates = F.normalize(vectors).split_with_sizes(is_excluded.shape)
    logits = (SIMILARITY_SCALE * queries @ candidates.T).masked_fill(is_excluded, -torch.inf)
    return F.cross_entropy(logits, torch.arange(len(queries), device=logits.device))


def compute_ranking_loss(vectors: Tensor, batch: Batch) -> Tensor:
    """Return the CoSENT loss, which is low if the cosine similarities of the pairs have the order of their scores.

    Args:
        vectors: Those of the first texts, then of the second texts in the same order.
        batch: Its `scores` has a value for each pair.
    """
    scores = batch["scores"]
    first_vectors, second_vectors = F.normalize(vectors).chunk(2)
    similarities = SIMILARITY_SCALE * (first_vectors * second_vectors).sum(1)
    differences = similarities[:, None] - similarities
    violations = differences.masked_fill(scores[:, None] >= scores, -torch.inf)
    return F.pad(violations.flatten(), (0, 1)).logsumexp(0)  # log(1 + sum(exp(violations)))


def compute_relevance_loss(model: nn.Module, batch: Batch) -> Tensor:
    """Return the binary cross-entropy of a cross-encoder. `batch` has `targets` from 0 to 1, and row `weights`."""
    logits = compute_class_logits(model, batch, 1)[:, 0]
    return F.binary_cross_entropy_with_logits(logits, batch["targets"], batch["weights"], reduction="sum")
