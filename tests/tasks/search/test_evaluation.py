"""`Embedder.evaluate` and `PairScorer.evaluate`, against scikit-learn and SciPy."""

import numpy as np
import pytest

from minibert import Embedder, PairScorer
from tests.support.helpers import TOY
from tests.support.search import LABELLED_PAIRS, LABELS, PAIRS, TRIPLES, write_cross_encoder

sklearn_metrics = pytest.importorskip("sklearn.metrics")
stats = pytest.importorskip("scipy.stats")


@pytest.fixture(scope="module")
def embedder():
    return Embedder.load(TOY, "cpu")


def compute_similarities(embedder, queries, passages):
    return embedder.embed(queries, normalize=True) @ embedder.embed(passages, normalize=True).T


def test_each_query_searches_all_distinct_passages_and_negatives(embedder, monkeypatch):
    monkeypatch.setattr("minibert.tasks.search.evaluation.MAX_SIMILARITY_COUNT", 100)
    queries, passages, negatives = zip(*TRIPLES[:15], strict=True)
    relevances = np.eye(15, 30)
    relevances[0, 1] = 1
    metrics = embedder.evaluate([*TRIPLES[:15], (queries[0].upper(), passages[1])])
    expected = sklearn_metrics.ndcg_score(
        relevances, compute_similarities(embedder, queries, passages + negatives), k=10
    )
    assert metrics["ndcg@10"] == pytest.approx(expected)
    assert [metrics["rows"], metrics["queries"], metrics["passages"]] == [16, 15, 30]


def test_query_does_not_retrieve_itself(embedder):
    assert embedder.evaluate([("the cat", "a dog"), ("a dog", "the cat")])["mrr"] == 1


def test_scored_pairs_of_distinct_queries_have_only_spearman(embedder):
    scores = np.random.default_rng(0).integers(0, 6, len(PAIRS))
    similarities = compute_similarities(embedder, *zip(*PAIRS, strict=True)).diagonal()
    expected = stats.spearmanr(scores, similarities).statistic
    assert embedder.evaluate(PAIRS, scores) == {"rows": len(PAIRS), "spearman": pytest.approx(expected)}


def test_reranker_ranks_the_passages_of_each_query_by_logit(tmp_path):
    scorer = PairScorer.load(write_cross_encoder(tmp_path, sbert_ce_default_activation_function="Identity"), "cpu")
    scorer.model.classifier.bias.data += 20  # the sigmoid of each logit is then 1
    logits = scorer.score(LABELLED_PAIRS)
    scorer.config.sbert_ce_default_activation_function = "Sigmoid"
    metrics = scorer.evaluate(LABELLED_PAIRS, LABELS)
    expected = sklearn_metrics.ndcg_score(np.reshape(LABELS, (-1, 2)), logits.reshape(-1, 2), k=10)
    assert metrics["ndcg@10"] == pytest.approx(expected)
    assert metrics["spearman"] == pytest.approx(stats.spearmanr(LABELS, logits).statistic)
    assert scorer.evaluate(TRIPLES) == metrics
