"""Classifier as scikit-learn's estimators, for Pipeline, cross_val_score and GridSearchCV."""

import copy
from dataclasses import fields
from inspect import Parameter, Signature, signature
from typing import Self

import numpy as np

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import Tags
    from sklearn.utils.multiclass import type_of_target
    from sklearn.utils.validation import check_is_fitted, column_or_1d
except ImportError as error:
    raise ImportError('minibert.sklearn needs scikit-learn: run pip install "minibert[sklearn]"') from error


from .data.label_parsing import is_missing, normalize_label
from .data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from .inference.predictor import Inputs
from .options import BaselineOptions, ClassifierOptions, TrainingOptions
from .tasks.classification.classifier import Classifier
from .training.model_setup import StartingModel
from .weights.source import HUB_OPTIONS

_DEFAULTS = {
    spec.name: spec.default
    for options_class in (TrainingOptions, ClassifierOptions, BaselineOptions)
    for spec in fields(options_class)
}
_DEFAULTS |= dict.fromkeys([*HUB_OPTIONS, "hidden_act", "tokenizer", "loss", "text_column", "pair_column"])
_DEFAULTS |= {"callbacks": (), "quiet": True}


class _Estimator(BaseEstimator):
    def __init__(self, model: StartingModel = None, **settings: object) -> None:
        if unknown := settings.keys() - _DEFAULTS.keys():
            raise TypeError(f"there is no setting {min(unknown)!r}. The settings are {', '.join(_DEFAULTS)}")
        for name, value in {"model": model, **_DEFAULTS, **settings}.items():
            setattr(self, name, value)

    # scikit-learn reads an estimator's parameters from this signature.
    __init__.__signature__ = Signature(  # type: ignore[attr-defined]
        [*signature(__init__).parameters.values()][:2]
        + [Parameter(name, Parameter.KEYWORD_ONLY, default=default) for name, default in _DEFAULTS.items()]
    )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = False
        return tags

    def _reset(self) -> None:
        """A fit that fails must leave the estimator unfitted."""
        for name in ("classifier_", "classes_", "columns_"):
            self.__dict__.pop(name, None)

    def _fit(self, texts: Inputs, labels: np.ndarray, task: str) -> None:
        settings = {name: value for name, value in self.get_params(deep=False).items() if value is not None}
        # An explicit dev_share would request a dev split even in few-shot training.
        if settings.get("dev_share") == TrainingOptions.dev_share:
            del settings["dev_share"]
        model = copy.deepcopy(settings.pop("model", None))  # a module would be trained in place
        self.classifier_ = Classifier.fit(texts, labels, model, task=task, **settings)

    def _compute_logits(self, texts: Inputs) -> np.ndarray:
        check_is_fitted(self)
        return self.classifier_.decision_function(texts)


def _convert_targets(y: object) -> np.ndarray:
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None")
    return y.toarray() if hasattr(y, "toarray") else np.asarray(y)


def _check_classes(classes: np.ndarray) -> None:
    """Each of scikit-learn's classes must be exactly one output of the model."""
    names: dict[str, object] = {}
    for name in classes.tolist():
        if is_missing(name):
            raise ValueError(f"the label {name!r} stands for no label: leave its rows out")
        if (other := names.setdefault(normalize_label(name), name)) != name:
            raise ValueError(f"the labels {other!r} and {name!r} are the same class: write them identically")


class BertClassifier(ClassifierMixin, _Estimator):
    """`settings` are the keywords of `Classifier.fit`. `y` holds labels, or a 0/1 column for each class."""

    def fit(self, X: Inputs, y: object) -> Self:
        self._reset()
        targets = _convert_targets(y)
        target_type = type_of_target(targets, raise_unknown=True)
        if target_type == "multilabel-indicator":
            classes = np.arange(targets.shape[1])
        elif target_type in ("binary", "multiclass"):
            targets = column_or_1d(targets, warn=True)
            classes = np.unique(targets)
            _check_classes(classes)
        else:
            raise ValueError(f"Unknown label type: {target_type}. For amounts, use BertRegressor")
        self._fit(X, targets, MULTI_LABEL if target_type == "multilabel-indicator" else SINGLE_LABEL)
        indices = {normalize_label(name): index for index, name in enumerate(self.classifier_.labels.classes)}
        self.classes_ = classes
        self.columns_ = [indices[normalize_label(name)] for name in classes]  # of the model's outputs
        return self

    def decision_function(self, X: Inputs) -> np.ndarray:
        """As in scikit-learn, one number for each text if there are two classes."""
        logits = self._compute_logits(X)[:, self.columns_]
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 and not self._is_multi_label else logits

    def predict_proba(self, X: Inputs) -> np.ndarray:
        logits = self._compute_logits(X)[:, self.columns_]
        return self.classifier_.problem_type.compute_probabilities(logits.astype(np.float64))

    def predict(self, X: Inputs) -> np.ndarray:
        scores = self.predict_proba(X)
        if self._is_multi_label:
            return (scores >= self.classifier_.thresholds[self.columns_]).astype(int)
        return self.classes_[scores.argmax(1)]

    @property
    def _is_multi_label(self) -> bool:
        return self.classifier_.labels.task == MULTI_LABEL

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class BertRegressor(RegressorMixin, _Estimator):
    """`settings` are the keywords of `Classifier.fit`."""

    def fit(self, X: Inputs, y: object) -> Self:
        self._reset()
        self._fit(X, column_or_1d(_convert_targets(y), warn=True), REGRESSION)
        return self

    def predict(self, X: Inputs) -> np.ndarray:
        return self._compute_logits(X)[:, 0].astype(np.float64)
