"""Text classification and regression in a few calls: fit, save, load, predict."""

import copy
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, Unpack

import numpy as np
from torch import nn

from ... import baselines
from ...data.examples import Examples, convert_to_examples
from ...data.labels import REGRESSION
from ...data.splits import EvaluationData, convert_to_splits
from ...filesystem.files import JsonObject
from ...inference.onnx_backend import CLASSIFIER_SETTINGS
from ...inference.predictor import Inputs, TextChunk
from ...options import (
    BASELINE_ARCHITECTURES,
    BaselineOptions,
    ClassifierOptions,
    FileOptions,
    check_option_names,
    select_options,
)
from ...pretrained import BertPreTrainedModel
from ...reports import html_report
from ...tokenization import BertTokenizer
from ...training.context import open_training_context
from ...training.keywords import ClassifierKeywords, FileKeywords
from ...training.model_setup import StartingModel
from ...training.pipeline import class_only_method
from ...training.run_logger import Callback
from ...weights.source import CheckpointSource, PathLike
from .base import BaseClassifier
from .evaluation import MetricFunction, compute_report
from .finetuning import fit_classifier
from .initialization import ClassifierSettings
from .objective import CustomLoss
from .output_transform import fold_output_transform, get_output_layer
from .problem_types import Prediction

log = logging.getLogger("minibert")


class Classifier(BaseClassifier):
    """Takes texts in any sequence, (first, second) tuples, or a whole DataFrame or Dataset with its columns."""

    onnx_settings_name = CLASSIFIER_SETTINGS
    prediction_options = ("top_k", "min_score")

    _has_warned_of_scores = False

    @class_only_method
    def fit(
        cls,
        texts: Examples | Inputs,
        labels: Iterable[object] | None = None,
        model: StartingModel = None,
        *,
        tokenizer: BertTokenizer | None = None,
        dev: EvaluationData | None = None,
        test: EvaluationData | None = None,
        task: str | None = None,
        out: PathLike | None = None,
        loss: CustomLoss | None = None,
        metric: str | MetricFunction | None = None,
        callbacks: Sequence[Callback] = (),
        **settings: Unpack[ClassifierKeywords],
    ) -> Self:
        """Trains a new classifier.

        Args:
            texts: Texts, (first, second) tuples, a table or Examples.
            labels: One for each text, unless `texts` includes them.
            model: A checkpoint, or any module that returns logits, which is then trained in place.
            tokenizer: Needed for a module that did not come from a checkpoint.
            dev: (texts, labels), a table or Examples. By default, a part of the training rows.
            test: The same. It is scored once, at the end.
            task: "classification", "multi-label" or "regression". By default, it is inferred from the labels.
            out: The directory for the best model, the log, the metrics and the state for resuming.
            loss: A function from logits and targets to a mean loss, or to a loss for each row.
            metric: Selects the saved model: a name, or a function from targets and logits to a score to maximize.
            callbacks: Each gets each entry of the log.
            **settings: Such as `epochs` or `lr`. docs/training.md lists them.
        """
        splits = convert_to_splits(texts, labels, dev, test, select_options(FileOptions, settings))
        keywords = {**settings, "metric": "metric" if callable(metric) else metric}
        with open_training_context(
            out, keywords, callbacks, [ClassifierOptions, BaselineOptions, FileOptions]
        ) as context:
            classifier_settings = ClassifierSettings(
                options=select_options(ClassifierOptions, settings),
                baseline_options=select_options(BaselineOptions, settings),
                loss=loss,
                metric=metric if callable(metric) else None,
            )
            return fit_classifier(cls, context, classifier_settings, splits, model, tokenizer, task)

    @classmethod
    def _load_model(
        cls, source: CheckpointSource, model_class: type[BertPreTrainedModel] | None, options: JsonObject
    ) -> nn.Module:
        if source.read_config().get("model_type") not in BASELINE_ARCHITECTURES:
            return super()._load_model(source, model_class, options)
        if options or model_class:
            raise ValueError(f"`{min(options, default='model_class')}` does not apply to a baseline model")
        return baselines.load_baseline(source)

    @property
    def classes_(self) -> np.ndarray:
        """The classes, in the order of `predict_proba`'s columns."""
        label_types = {type(label) for label in self.labels.classes}
        return np.array(self.labels.classes, dtype=object if len(label_types) > 1 or str in label_types else None)

    def predict(self, texts: Inputs, top_k: int = 0, min_score: float = 0, **columns: object) -> Any:  # type: ignore[override]
        """Returns a Prediction for each text, in order. One string gives one Prediction.

        Args:
            texts: A text, an iterable of texts or of (first, second) tuples, or a table.
            top_k: The number of classes in each `Prediction.top`.
            min_score: Below this score, the label is None.
            **columns: For a table, `text_column` and `pair_column`.
        """
        return super().predict(texts, top_k=top_k, min_score=min_score, **columns)

    def stream(self, texts: Inputs, top_k: int = 0, min_score: float = 0, **columns: object) -> Iterator[Prediction]:  # type: ignore[override]
        """Yields the results of `predict` for an iterable of any length, in bounded memory."""
        return super().stream(texts, top_k=top_k, min_score=min_score, **columns)

    def _predict_chunk(self, chunk: TextChunk, top_k: int = 0, min_score: float = 0) -> list[Prediction]:
        if min_score and self.metadata.calibrated is False and not self._has_warned_of_scores:
            log.warning("This model's scores are not calibrated, so `min_score` does not bound its error rate.")
            self._has_warned_of_scores = True
        return self.problem_type.create_predictions(self.compute_text_logits(chunk.tokens), top_k, min_score)

    def predict_proba(self, texts: Inputs, **columns: object) -> np.ndarray:
        """Returns the probabilities, [texts, classes]."""
        return self.problem_type.compute_probabilities(self.decision_function(texts, **columns))

    def evaluate(
        self, texts: Examples | Inputs, labels: Iterable[object] | None = None, **columns: Unpack[FileKeywords]
    ) -> JsonObject:
        """Returns the metrics, as in metrics.json. `minibert.format_report` turns them into tables."""
        check_option_names(columns, [FileOptions])
        request = self.column_request._replace(labels=True)
        examples = convert_to_examples(texts, labels, select_options(FileOptions, columns), request)
        labelled = self.labels.select_labelled(examples)
        if not labelled:
            raise ValueError(f"{examples.name} has no labels to score against")
        chunks = self.iterate_scored_chunks(labelled, self.labels.encode(labelled))
        return compute_report(self.problem_type, chunks).metrics

    def score(
        self, texts: Examples | Inputs, labels: Iterable[object] | None = None, **columns: Unpack[FileKeywords]
    ) -> float:
        """As in scikit-learn: accuracy, or R² for regression."""
        return self.evaluate(texts, labels, **columns)["r2" if self.labels.task == REGRESSION else "accuracy"]

    def __repr__(self) -> str:
        classes = "" if self.labels.task == REGRESSION else f", {len(self.labels.classes):,} classes"
        return f"<{type(self).__name__}: {self.labels.task}{classes}, on {self.device} in {self.precision}>"

    def _repr_html_(self) -> str:
        """For notebooks."""
        return html_report.render_summary(repr(self).strip("<>"), self.labels.classes, self.metrics)

    def save(self, folder: PathLike, overwrite: bool = False) -> None:
        model = self._backend.model
        head = get_output_layer(model)
        if not self.metadata.output_scale or head is None:
            return super().save(folder, overwrite)
        # A regression in training, which continues with z-scores. The copy shares every weight but the head's.
        shared_weights = set(model.parameters()) - set(head.parameters())
        duplicate = copy.deepcopy(self, {id(each): each for each in (*shared_weights, self.tokenizer)})
        fold_output_transform(duplicate)
        duplicate.save(folder, overwrite)
