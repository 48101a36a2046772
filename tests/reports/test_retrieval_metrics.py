"""nDCG, MRR and recall, against scikit-learn and SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minibert.reports.retrieval_metrics import compute_retrieval_metrics

sklearn_metrics = pytest.importorskip("sklearn.metrics")
stats = pytest.importorskip("scipy.stats")

SEEDS = st.integers(0, 2**32)
PASSAGE_COUNTS = st.integers(2, 30)
SCORE_COUNTS = st.sampled_from([1, 4, 10**9])  # the number of possible scores; a small one gives ties


def generate_rankings(seed, passage_count, score_count):
    """Return scores and graded relevances of shape [4, passages]. Each query has a relevant passage."""
    generator = np.random.default_rng(seed)
    relevances = generator.choice([0, 0, 0, 0.5, 1, 3], (4, passage_count))
    relevances[:, 0] = 1
    return generator.integers(score_count, size=relevances.shape).astype(float), relevances


@settings(max_examples=40)
@given(SEEDS, PASSAGE_COUNTS, SCORE_COUNTS)
def test_ndcg_equals_scikit_learn(seed, passage_count, score_count):
    scores, relevances = generate_rankings(seed, passage_count, score_count)
    actual = compute_retrieval_metrics(zip(scores, relevances, strict=True))["ndcg@10"]
    assert actual == pytest.approx(sklearn_metrics.ndcg_score(relevances, scores, k=10))


@settings(max_examples=20)
@given(SEEDS, PASSAGE_COUNTS, SCORE_COUNTS)
def test_mrr_of_one_relevant_passage_equals_label_ranking_precision(seed, passage_count, score_count):
    scores, _ = generate_rankings(seed, passage_count, score_count)
    relevances = np.eye(passage_count)[[0, 1, 0, 1]]
    actual = compute_retrieval_metrics(zip(scores, relevances, strict=True))["mrr"]
    assert actual == pytest.approx(sklearn_metrics.label_ranking_average_precision_score(relevances, scores))


@settings(max_examples=20)
@given(SEEDS, PASSAGE_COUNTS, SCORE_COUNTS)
def test_recall_and_mrr_follow_scipy_ranks(seed, passage_count, score_count):
    scores, relevances = generate_rankings(seed, passage_count, score_count)
    ranks = stats.rankdata(-scores, "max", axis=1)
    metrics = compute_retrieval_metrics(zip(scores, relevances, strict=True))
    assert metrics["mrr"] == pytest.approx(np.where(relevances > 0, 1 / ranks, 0).max(1).mean())
    for cutoff in (1, 5, 10):
        expected = sklearn_metrics.recall_score(relevances > 0, ranks <= cutoff, average="samples")
        assert metrics[f"recall@{cutoff}"] == pytest.approx(expected)
