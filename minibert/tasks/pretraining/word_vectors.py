"""Token vectors from co-occurrence counts: a truncated SVD of the positive pointwise mutual information (PMI)."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

CONTEXT_SMOOTHING = 0.75  # the exponent of a context's count, since a rare context has a high PMI by chance


def compute_word_vectors(ids: np.ndarray, token_counts: np.ndarray, width: int) -> Tensor:
    """Return [vocabulary, `width`] with a mean square of 1 in each row. A token with no context has zeros.

    Args:
        ids: The text, as int64.
        token_counts: A positive count for each token of the vocabulary.
        width: The number of dimensions.
    """
    matrix = _compute_positive_pmi(ids, token_counts)
    rank = min(width, len(token_counts))
    left_vectors, singular_values, _ = torch.svd_lowrank(matrix, rank)
    token_ids = matrix.indices()[0].unique()
    directions = F.normalize(left_vectors[token_ids] * singular_values.sqrt(), eps=1e-6)
    directions = F.normalize(directions - directions.mean(0), eps=1e-6)
    rotation = torch.linalg.qr(torch.randn(width, rank))[0].T  # gives all dimensions a similar variance
    vectors = torch.zeros(len(token_counts), width)
    vectors[token_ids] = math.sqrt(width) * directions.to(vectors.dtype) @ rotation
    return vectors


def _compute_positive_pmi(ids: np.ndarray, token_counts: np.ndarray) -> Tensor:
    """Return a sparse [vocabulary, contexts] matrix. It is in float64, since the SVD amplifies rounding errors."""
    vocab_size = len(token_counts)
    context_weights = token_counts**CONTEXT_SMOOTHING
    context_probabilities = context_weights / context_weights.sum()
    pair_keys, pair_counts = np.unique(ids[:-1] * vocab_size + ids[1:], return_counts=True)
    left_ids, right_ids = np.divmod(pair_keys, vocab_size)
    blocks = []
    for token_ids, context_ids in ((left_ids, right_ids), (right_ids, left_ids)):  # each side is a separate context
        pmi = np.log(pair_counts / token_counts[token_ids] / context_probabilities[context_ids])
        indices = torch.from_numpy(np.stack([token_ids, context_ids])[:, pmi > 0])
        values = torch.from_numpy(pmi[pmi > 0])
        blocks.append(torch.sparse_coo_tensor(indices, values, (vocab_size, vocab_size), check_invariants=True))
    return torch.cat(blocks, 1).coalesce()
