"""The metrics of an embedder or a reranker on pairs of texts."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...data.holdout import group_duplicates
from ...data.pairs import TextPair
from ...filesystem.files import JsonObject
from ...reports.metrics import compute_spearman
from ...reports.retrieval_metrics import compute_retrieval_metrics
from .objectives import get_scores, list_texts

MAX_SIMILARITY_COUNT = 2**22  # of one matrix product, which bounds the memory


def evaluate_embeddings(embed: Callable[[list[str]], np.ndarray], pairs: Sequence[TextPair]) -> JsonObject:
    """Return the metrics of `pairs` by cosine similarity. `embed` returns a vector of length 1 for each text."""
    texts = list_texts(pairs)
    text_ids = group_duplicates(texts)
    if pairs[0].score is not None:
        first_vectors, second_vectors = np.split(embed(texts), 2)
        return evaluate_predictions((first_vectors * second_vectors).sum(1), pairs)
    _, first_indices = np.unique(text_ids, return_index=True)
    vectors = embed([texts[index] for index in first_indices])
    query_ids = text_ids[: len(pairs)]
    passage_ids, positions = np.unique(text_ids[len(pairs) :], return_inverse=True)
    rows_by_query = _group_rows(query_ids)
    rankings = _rank_passages(
        vectors,
        np.array([query_ids[rows[0]] for rows in rows_by_query]),
        passage_ids,
        [positions[rows] for rows in rows_by_query],
    )
    counts = {"rows": len(pairs), "queries": len(rows_by_query), "passages": len(passage_ids)}
    return {**counts, **compute_retrieval_metrics(rankings)}


def evaluate_predictions(predictions: np.ndarray, pairs: Sequence[TextPair]) -> JsonObject:
    """Return the Spearman correlation of `predictions` with the scores of `pairs`.

    The retrieval metrics are added if at least half of the rows belong to queries that have both a relevant passage,
    with a score above 0, and an irrelevant one. Each such query ranks its own passages.
    """
    scores = get_scores(pairs)
    metrics: JsonObject = {"rows": len(pairs)}
    rows_by_query = _group_rows(group_duplicates(pair.query for pair in pairs))
    rows_by_query = [rows for rows in rows_by_query if scores[rows].min() <= 0 < scores[rows].max()]
    if 2 * sum(map(len, rows_by_query)) >= len(pairs):
        metrics["queries"] = len(rows_by_query)
        metrics |= compute_retrieval_metrics((predictions[rows], scores[rows]) for rows in rows_by_query)
    return metrics | {"spearman": compute_spearman(scores, predictions)}


def _group_rows(ids: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each distinct value in `ids`."""
    order = ids.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(ids[order])) + 1)


def _rank_passages(
    vectors: np.ndarray, query_ids: np.ndarray, passage_ids: np.ndarray, relevant_indices: Sequence[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each query's similarities and relevances. An irrelevant passage that equals the query is omitted.

    The ids are indices into `vectors`. `relevant_indices` has, for each query, indices into `passage_ids`.
    """
    passage_vectors = vectors[passage_ids]
    chunk_size = max(MAX_SIMILARITY_COUNT // len(passage_ids), 1)
    for start in range(0, len(query_ids), chunk_size):
        chunk = slice(start, start + chunk_size)
        similarities = vectors[query_ids[chunk]] @ passage_vectors.T
        for query_id, scores, indices in zip(query_ids[chunk], similarities, relevant_indices[chunk], strict=True):
            relevances = np.zeros(len(passage_ids), np.float32)
            relevances[indices] = 1
            is_candidate = (passage_ids != query_id) | (relevances > 0)
            yield scores[is_candidate], relevances[is_candidate]
