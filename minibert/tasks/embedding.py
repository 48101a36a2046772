"""A vector for each text."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Self, Unpack

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from .. import loading
from ..data.pairs import EvaluationPairs, PairSource, TextPair, read_pairs
from ..filesystem.files import JsonObject
from ..inference.backend import compute_per_sequence
from ..inference.onnx_backend import EMBEDDER_SETTINGS, OnnxModel
from ..inference.predictor import TextChunk
from ..modules import BertModel
from ..options import FileOptions
from ..pretrained import BertPreTrainedModel
from ..tokenization import BertTokenizer
from ..training.context import open_training_context
from ..training.keywords import FileKeywords, PairKeywords
from ..training.model_setup import StartingModel
from ..training.pipeline import class_only_method
from ..training.run_logger import Callback
from ..weights.families import get_declared_heads, get_max_tokens
from ..weights.source import CheckpointSource, PathLike
from .search.evaluation import evaluate_embeddings
from .search.finetuning import SearchPredictor, fit_embedder, read_pair_splits
from .search.pooling import TokenPooling, apply_steps

log = logging.getLogger("minibert")

_FINE_TUNED_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForMultipleChoice", "ForQuestionAnswering")


class Embedder(SearchPredictor):
    """Follows a sentence-transformers directory's modules and settings. Other models get the mean of their tokens."""

    sentence_class_name = "SentenceTransformer"
    onnx_settings_name = EMBEDDER_SETTINGS
    prediction_options = ("pooling", "normalize")

    @class_only_method
    def fit(
        cls,
        pairs: PairSource,
        scores: Iterable[object] | None = None,
        model: StartingModel = None,
        *,
        tokenizer: BertTokenizer | None = None,
        dev: EvaluationPairs | None = None,
        test: EvaluationPairs | None = None,
        out: PathLike | None = None,
        callbacks: Sequence[Callback] = (),
        **settings: Unpack[PairKeywords],
    ) -> Self:
        """Fine-tunes an embedder. The result is the starting model if no checkpoint does as well on dev.

        Args:
            pairs: (query, passage) tuples, optionally followed by hard negatives; or a table or a file of them.
            scores: A similarity for each pair, unless `pairs` includes it. With scores, the loss is a ranking loss.
                Without them, every pair is a match, and the other passages of a batch are its negatives.
            model: A checkpoint, whose pooling, prompts and normalization are kept, or a BertModel to train in place.
            tokenizer: Needed for a module that did not come from a checkpoint.
            dev: Data in the form of `pairs`, or (pairs, scores). By default, a part of the training rows.
            test: The same. It is scored before and after training.
            out: The directory for the best model, the log, the metrics and the state for resuming.
            callbacks: Each gets each entry of the log.
            **settings: Such as `epochs` or `lr`, which docs/training.md lists, and the options for reading a table.
        """
        splits = read_pair_splits(pairs, scores, dev, test, settings)
        with open_training_context(out, settings, callbacks, [FileOptions]) as context:
            return fit_embedder(cls, context, splits, model, tokenizer)

    @classmethod
    def _load_model(
        cls, source: CheckpointSource, model_class: type[BertPreTrainedModel] | None, options: JsonObject
    ) -> nn.Module:
        if model_class is not None:
            return super()._load_model(source, model_class, options)
        config = source.read_config(required=False)
        if set(_FINE_TUNED_HEADS).intersection(get_declared_heads(config)):
            log.warning(
                "%s is a %s, which was not trained for embeddings, so its vectors may compare texts poorly. To train "
                "an embedder, use minibert train --task embedding (Embedder.fit).",
                source.name,
                config["architectures"][0],
            )
        return loading.load_model(BertModel, source, add_pooling_layer=False, **options)

    def _read_sentence_settings(self, source: CheckpointSource) -> None:
        self.max_length = min(self.tokenizer.model_max_length, get_max_tokens(self.config))
        super()._read_sentence_settings(source)

    def embed(
        self, texts: str | Iterable[str], pooling: str | None = None, normalize: bool | None = None
    ) -> np.ndarray:
        """[size] for one text, and [texts, size] for many. `pooling` is mean, cls or max."""
        return self.predict(texts, pooling=pooling, normalize=normalize)

    def evaluate(
        self, pairs: PairSource, scores: Iterable[object] | None = None, **columns: Unpack[FileKeywords]
    ) -> JsonObject:
        """Returns the Spearman correlation for pairs with scores, and nDCG@10, MRR and recall@k for retrieval.

        Args:
            pairs: As in `fit`. Without scores, each query searches all passages and negatives of `pairs`.
            scores: A similarity for each pair, unless `pairs` includes it.
            **columns: The options for reading a table, such as `text_column`.
        """
        return self._evaluate_pairs(read_pairs(pairs, scores, FileOptions(**columns)))

    def _evaluate_pairs(self, pairs: Sequence[TextPair]) -> JsonObject:
        return evaluate_embeddings(partial(self.embed, normalize=True), pairs)

    def _predict_chunk(self, chunk: TextChunk, pooling: str | None = None, normalize: bool | None = None) -> np.ndarray:
        settings = self.sentence_settings
        width = self.config.hidden_size
        if isinstance(model := self._backend.model, OnnxModel):
            if pooling or normalize is False:
                raise ValueError("an ONNX file has a fixed `pooling` and normalization: load the model's directory")
            width = model.get_output_size(model.output_name)
        token_pooling = TokenPooling.from_settings(settings, self.tokenizer, pooling)
        sequences = chunk.tokens.create_sequences(self.tokenizer, self.max_length)
        pooled = compute_per_sequence(self._backend, sequences, token_pooling.encode_batch, width, token_pooling)
        steps = [step for step in settings.steps if step is not F.normalize or normalize is not False]
        vectors = apply_steps(torch.from_numpy(pooled), steps, settings.truncate_dim)
        return (F.normalize(vectors) if normalize else vectors.contiguous()).numpy()
