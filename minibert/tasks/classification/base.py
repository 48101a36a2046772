"""The part of Classifier that training builds on: its label space, and the logits of its model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...data.batching import InputSequences, TokenizedTexts
from ...data.examples import Examples
from ...data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelSpace
from ...data.tables.headers import ColumnRequest
from ...heads import BertForSequenceClassification
from ...inference.backend import compute_per_sequence
from ...inference.metadata import ClassifierMetadata
from ...inference.model_adapter import compute_class_logits
from ...inference.predictor import Inputs, Predictor, TextChunk, concatenate_results
from .problem_types import PROBLEM_CLASSES, ProblemType, Targets


class BaseClassifier(Predictor):
    model_class = BertForSequenceClassification
    metadata_class = ClassifierMetadata
    sentence_class_name = "CrossEncoder"
    metadata: ClassifierMetadata

    def _read_config(self) -> None:
        super()._read_config()
        config = self.config
        names = list(config.id2label.values())
        if config.problem_type == "multi_label_classification":
            task = MULTI_LABEL
        elif len(names) == 1:
            task = REGRESSION
        elif config.problem_type == "regression":
            raise ValueError("the model predicts several numbers for each text: call it directly for their values")
        else:
            task = SINGLE_LABEL
        if list(map(str, self.metadata.classes)) == names:
            self.labels = LabelSpace(task, list(self.metadata.classes), self.metadata.indexed)
        else:  # minibert did not train this head
            self.labels = LabelSpace(task, list(names), True)
        self.long_texts = self.metadata.long_texts
        self.takes_pairs = self.metadata.pairs

    def update_metadata(self, **changes: Any) -> None:
        self.set_metadata(replace(self.metadata, **changes))

    @property
    def thresholds(self) -> np.ndarray:
        """For multi-label: the probability from which each class is predicted."""
        saved = self.metadata.thresholds or ()
        class_count = len(self.labels.classes)
        return np.array(saved) if len(saved) == class_count else np.full(class_count, 0.5)

    @property
    def problem_type(self) -> ProblemType:
        return PROBLEM_CLASSES[self.labels.task](self.labels.classes, self.thresholds)

    @property
    def column_request(self) -> ColumnRequest:
        """A classifier selects the columns that it was trained on."""
        return super().column_request._replace(names=self.metadata.columns or (None, None, None))

    def decision_function(self, texts: Inputs, **columns: object) -> np.ndarray:
        """Returns the logits, [texts, classes]."""
        return concatenate_results(self.map_chunks(self._compute_chunk_logits, texts, columns))

    def iterate_scored_chunks(self, examples: Examples, targets: Targets) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields (logits, targets) in chunks, since all rows times all classes may not fit in memory."""
        start = 0
        for logits in self.map_chunks(self._compute_chunk_logits, examples.keys()):
            yield logits, targets[start : start + len(logits)]
            start += len(logits)

    def create_sequences(self, tokens: TokenizedTexts) -> InputSequences:
        return tokens.create_sequences(self.tokenizer, self.max_length, self.long_texts)

    def _compute_chunk_logits(self, chunk: TextChunk) -> np.ndarray:
        return self.compute_text_logits(chunk.tokens)

    def compute_text_logits(self, tokens: TokenizedTexts) -> np.ndarray:
        sequences = self.create_sequences(tokens)
        return sequences.average_per_text(self.compute_sequence_logits(sequences))

    def compute_sequence_logits(self, sequences: InputSequences) -> np.ndarray:
        class_count = len(self.labels.classes)
        function = partial(compute_class_logits, class_count=class_count)
        return self.apply_output_scale(compute_per_sequence(self._backend, sequences, function, class_count, "classes"))

    def apply_output_scale(self, logits: np.ndarray) -> np.ndarray:
        if not self.metadata.output_scale:
            return logits
        shift, scale = self.metadata.output_scale
        return logits * scale + shift
