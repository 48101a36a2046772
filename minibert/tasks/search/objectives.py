"""The batches of each data format, together with their loss."""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ...data.batching import Batch, InputSequences
from ...data.holdout import group_duplicates
from ...data.pairs import TextPair
from ...inference.predictor import Predictor
from ...training.trainer import Objective
from .contrastive_step import ContrastiveLoss, ContrastiveStep
from .losses import compute_in_batch_loss, compute_ranking_loss, compute_relevance_loss
from .pooling import TokenPooling, apply_steps


def create_embedding_objective(embedder: Predictor, pairs: Sequence[TextPair]) -> Objective:
    """Return the objective without dev data: the ranking loss if `pairs` have scores, or else in-batch negatives."""
    texts = list_texts(pairs)
    tokens = embedder.tokenize(texts, None)
    sequences = tokens.create_sequences(embedder.tokenizer, embedder.max_length)
    create_batch: Callable[[np.ndarray, np.random.Generator], Batch]
    if pairs[0].score is None:
        create_batch = InBatchNegatives(sequences, pairs, group_duplicates(texts)).create_batch
        compare_vectors = compute_in_batch_loss
    else:
        _, score_ranks = np.unique(get_scores(pairs), return_inverse=True)  # exact, unlike a conversion to fp32
        create_batch = partial(_create_scored_batch, sequences, score_ranks)
        compare_vectors = compute_ranking_loss
    return Objective(
        row_count=len(pairs),
        create_batch=create_batch,
        compute_loss=ContrastiveLoss(_create_encoder(embedder), compare_vectors),
        evaluate=None,
        dev_row_count=0,
        tokens=tokens,
        step_class=ContrastiveStep,
    )


def create_reranking_objective(scorer: Predictor, pairs: Sequence[TextPair]) -> Objective:
    """Return the objective without dev data. Scores outside [0, 1] are mapped linearly to that range."""
    tokens = scorer.tokenize([pair.query for pair in pairs], [pair.passage for pair in pairs])
    sequences = tokens.create_sequences(scorer.tokenizer, scorer.max_length)
    scores = get_scores(pairs)
    targets = scores if are_probabilities(scores) else (scores - scores.min()) / np.ptp(scores)

    def create_batch(rows: np.ndarray, _: np.random.Generator) -> Batch:
        weights = torch.full((len(rows),), 1 / len(rows))
        return sequences.create_batch(rows) | {"targets": torch.from_numpy(targets[rows]).float(), "weights": weights}

    return Objective(
        row_count=len(pairs),
        create_batch=create_batch,
        compute_loss=compute_relevance_loss,
        evaluate=None,
        dev_row_count=0,
        tokens=tokens,
        is_replayable=True,
    )


def list_texts(pairs: Sequence[TextPair]) -> list[str]:
    """Return the queries of `pairs`, then their passages, then their negatives."""
    negatives = [negative for pair in pairs for negative in pair.negatives]
    return [*[pair.query for pair in pairs], *[pair.passage for pair in pairs], *negatives]


def get_scores(pairs: Sequence[TextPair]) -> np.ndarray:
    return np.array([pair.score for pair in pairs], float)


def are_probabilities(scores: np.ndarray) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1)


def _create_encoder(embedder: Predictor) -> Callable[[nn.Module, Batch], Tensor]:
    """Return the function that computes what `embed` does, on the model's device. Dense layers are not trained."""
    settings = embedder.sentence_settings
    pooling = TokenPooling.from_settings(settings, embedder.tokenizer)
    steps = [
        copy.deepcopy(step).to(embedder.device) if isinstance(step, nn.Module) else step for step in settings.steps
    ]
    return lambda model, batch: apply_steps(pooling.encode_batch(model, batch), steps, settings.truncate_dim).float()


def _create_scored_batch(
    sequences: InputSequences, scores: np.ndarray, rows: np.ndarray, _: np.random.Generator
) -> Batch:
    batch = sequences.create_batch(np.concatenate([rows, len(scores) + rows]))
    return batch | {"scores": torch.from_numpy(scores[rows])}


class InBatchNegatives:
    """Builds batches in which the passages and the hard negatives of all rows are the candidates of each query.

    A candidate is not a negative of a query if it equals that query, or if any training row pairs the two texts.
    `sequences` and `text_ids` have the order of `list_texts`. Equal texts have the same id.
    """

    def __init__(self, sequences: InputSequences, pairs: Sequence[TextPair], text_ids: np.ndarray) -> None:
        self.sequences = sequences
        self.text_ids = text_ids
        self.pair_count = len(pairs)
        self.negative_bounds = 2 * len(pairs) + np.cumsum([0, *[len(pair.negatives) for pair in pairs]])
        query_ids, passage_ids = text_ids[: 2 * len(pairs)].reshape(2, -1)
        self.positive_keys = np.unique(self._combine_ids(query_ids, passage_ids))

    def _combine_ids(self, query_ids: np.ndarray, candidate_ids: np.ndarray) -> np.ndarray:
        return query_ids * len(self.text_ids) + candidate_ids

    def create_batch(self, rows: np.ndarray, _: np.random.Generator) -> Batch:
        negatives = map(np.arange, self.negative_bounds[rows], self.negative_bounds[rows + 1])
        candidates = np.concatenate([self.pair_count + rows, *negatives])
        query_ids = self.text_ids[rows, None]
        candidate_ids = self.text_ids[candidates]
        keys = self._combine_ids(query_ids, candidate_ids)
        is_positive = self.positive_keys.take(self.positive_keys.searchsorted(keys), mode="clip") == keys
        is_excluded = is_positive | (query_ids == candidate_ids)
        np.fill_diagonal(is_excluded, False)  # the query's own passage is the target
        batch = self.sequences.create_batch(np.concatenate([rows, candidates]))
        return batch | {"is_excluded": torch.from_numpy(is_excluded)}
