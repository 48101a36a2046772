"""nDCG, mean reciprocal rank and recall of ranked passages."""

from collections.abc import Iterable

import numpy as np

NDCG_CUTOFF = 10
RECALL_CUTOFFS = (1, 5, 10)
NDCG_NAME = f"ndcg@{NDCG_CUTOFF}"
METRIC_NAMES = (NDCG_NAME, "mrr", *[f"recall@{cutoff}" for cutoff in RECALL_CUTOFFS])
_DISCOUNTS = 1 / np.log2(np.arange(NDCG_CUTOFF) + 2)
_DISCOUNT_SUMS = np.append(0, _DISCOUNTS.cumsum())  # by the number of ranks


def compute_retrieval_metrics(rankings: Iterable[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    """Compute the mean of each of `METRIC_NAMES` over the queries.

    The order of the passages never changes a result. For nDCG, passages with equal scores share their discounts, as in
    scikit-learn. For the other metrics, each of them has the last of their ranks.

    Args:
        rankings: For each query, the score and the relevance of each passage. A passage is relevant if its relevance
            is above 0, and each query must have one.
    """
    means = np.mean([_compute_query_metrics(scores, relevances) for scores, relevances in rankings], 0)
    return dict(zip(METRIC_NAMES, means.tolist(), strict=True))


def _compute_query_metrics(scores: np.ndarray, relevances: np.ndarray) -> list[float]:
    is_relevant = relevances > 0
    gains = relevances[is_relevant]
    sorted_scores = np.sort(scores)
    higher_counts = len(scores) - sorted_scores.searchsorted(scores[is_relevant], "right")
    last_ranks = len(scores) - sorted_scores.searchsorted(scores[is_relevant], "left")

    discount_sums = _DISCOUNT_SUMS.take(last_ranks, mode="clip") - _DISCOUNT_SUMS.take(higher_counts, mode="clip")
    discounts = discount_sums / (last_ranks - higher_counts)
    ideal_gains = np.sort(gains)[::-1][:NDCG_CUTOFF]
    ndcg = gains @ discounts / (ideal_gains @ _DISCOUNTS[: len(ideal_gains)])
    recalls = [np.count_nonzero(last_ranks <= cutoff) / len(gains) for cutoff in RECALL_CUTOFFS]
    return [ndcg, 1 / last_ranks.min(), *recalls]
