"""One number for a pair of texts: how well they match, or whether one follows the other."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Self, Unpack

import numpy as np

from ..data.pairs import EvaluationPairs, PairSource, TextPair, convert_to_scored_pairs, read_pairs
from ..filesystem.files import JsonObject
from ..heads import BertForNextSentencePrediction, BertForSequenceClassification
from ..inference.activations import sigmoid, softmax
from ..inference.backend import compute_per_sequence
from ..inference.metadata import ClassifierMetadata
from ..inference.model_adapter import compute_class_logits
from ..inference.onnx_backend import RERANKER_SETTINGS
from ..inference.predictor import Inputs, Predictor, TextChunk, concatenate_results
from ..options import FileOptions
from ..tokenization import BertTokenizer
from ..training.context import open_training_context
from ..training.keywords import FileKeywords, PairKeywords
from ..training.model_setup import StartingModel
from ..training.pipeline import class_only_method
from ..training.run_logger import Callback
from ..weights.source import PathLike
from .search.evaluation import evaluate_predictions
from .search.finetuning import SearchPredictor, fit_reranker, read_pair_splits


class _PairPredictor(Predictor):
    takes_pairs = True

    def score(self, pairs: Inputs) -> np.ndarray:
        """A number for each (first, second)."""
        return self.predict(pairs)

    def _compute_logits(self, chunk: TextChunk, width: int) -> np.ndarray:
        sequences = chunk.tokens.create_sequences(self.tokenizer, self.max_length)
        function = partial(compute_class_logits, class_count=width)
        return compute_per_sequence(self._backend, sequences, function, width, "logits")


class NextSentenceScorer(_PairPredictor):
    """Gives the probability that the second text follows the first."""

    model_class = BertForNextSentencePrediction

    def _predict_chunk(self, chunk: TextChunk) -> np.ndarray:
        return softmax(self._compute_logits(chunk, 2))[:, 0]


class PairScorer(_PairPredictor, SearchPredictor):
    """For cross-encoders. As in CrossEncoder, the logit goes through a sigmoid unless the config says otherwise."""

    model_class = BertForSequenceClassification
    metadata_class = ClassifierMetadata
    sentence_class_name = "CrossEncoder"
    onnx_settings_name = RERANKER_SETTINGS
    metadata: ClassifierMetadata

    @class_only_method
    def fit(
        cls,
        pairs: PairSource,
        labels: Iterable[object] | None = None,
        model: StartingModel = None,
        *,
        tokenizer: BertTokenizer | None = None,
        dev: EvaluationPairs | None = None,
        test: EvaluationPairs | None = None,
        out: PathLike | None = None,
        callbacks: Sequence[Callback] = (),
        **settings: Unpack[PairKeywords],
    ) -> Self:
        """Fine-tunes a reranker. The result is the starting model if no checkpoint does as well on dev.

        Args:
            pairs: (query, passage) tuples, or a table or a file of them.
            labels: 0 or 1, or a score, for each pair. They may be omitted if `pairs` includes labels or negatives.
            model: A checkpoint, whose head is kept if it has one output, or a module to train in place.
            tokenizer: Needed for a module that did not come from a checkpoint.
            dev: Data in the form of `pairs`, or (pairs, labels). By default, a part of the training rows.
            test: The same. It is scored before and after training.
            out: The directory for the best model, the log, the metrics and the state for resuming.
            callbacks: Each gets each entry of the log.
            **settings: Such as `epochs` or `lr`, which docs/training.md lists, and the options for reading a table.
        """
        splits = read_pair_splits(pairs, labels, dev, test, settings)
        with open_training_context(out, settings, callbacks, [FileOptions]) as context:
            return fit_reranker(cls, context, splits, model, tokenizer)

    def evaluate(
        self, pairs: PairSource, labels: Iterable[object] | None = None, **columns: Unpack[FileKeywords]
    ) -> JsonObject:
        """Returns the Spearman correlation, and nDCG@10, MRR and recall@k if the queries have several passages.

        Args:
            pairs: As in `fit`. Each query ranks its own passages.
            labels: 0 or 1, or a score, for each pair, unless `pairs` includes labels or negatives.
            **columns: The options for reading a table, such as `text_column`.
        """
        return self._evaluate_pairs(convert_to_scored_pairs(read_pairs(pairs, labels, FileOptions(**columns))))

    def _evaluate_pairs(self, pairs: Sequence[TextPair]) -> JsonObject:
        """Ranks by logit, because a sigmoid rounds large logits to the same score."""
        inputs = [(pair.query, pair.passage) for pair in pairs]
        return evaluate_predictions(concatenate_results(self.map_chunks(self._compute_scaled_logits, inputs)), pairs)

    def _predict_chunk(self, chunk: TextChunk) -> np.ndarray:
        logits = self._compute_scaled_logits(chunk)
        activation = get_activation_name(self)
        if activation not in ("Identity", "Sigmoid"):
            raise ValueError(f"the model's config asks for the activation {activation}, which is not implemented")
        return sigmoid(logits) if activation == "Sigmoid" else logits

    def _compute_scaled_logits(self, chunk: TextChunk) -> np.ndarray:
        if (class_count := len(self.config.id2label)) != 1:
            raise ValueError(
                f"the model has {class_count} classes, not one score: use it as a classifier, or train a reranker with "
                "minibert train --task reranking (PairScorer.fit)"
            )
        mean, deviation = self.metadata.output_scale or (0, 1)
        return self._compute_logits(chunk, 1)[:, 0] * deviation + mean


def get_activation_name(predictor: Predictor) -> str:
    """Return the name of the torch module that turns the logit of the cross-encoder `predictor` into its score."""
    config = predictor.config
    activation = predictor.sentence_settings.activation
    activation = activation or getattr(config, "sentence_transformers", {}).get("activation_fn")
    activation = activation or getattr(config, "sbert_ce_default_activation_function", None)
    default = "Identity" if predictor.metadata.task == "regression" else "Sigmoid"
    return (activation or default).rpartition(".")[2]
