"""The scikit-learn estimators."""

import pickle

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

from minibert.sklearn import BertClassifier, BertRegressor
from tests.support.helpers import TOY
from tests.support.training import LABELS, QUIET_CPU, TEXTS

OPTIONS = {"lr": 3e-3, "epochs": 6, "dropout": 0, **QUIET_CPU}
TARGETS = np.array([int(label == "pos") for label in LABELS])

# These checks never fit the estimator on data, so they receive the estimator itself.
INTERFACE_CHECKS = [
    "check_do_not_raise_errors_in_init_or_set_params",
    "check_estimator_cloneable",
    "check_estimator_repr",
    "check_estimator_tags_renamed",
    "check_estimators_unfitted",
    "check_get_params_invariance",
    "check_mixin_order",
    "check_no_attributes_set_in_init",
    "check_parameters_default_constructible",
    "check_requires_y_none",
    "check_set_params",
    "check_valid_tag_types",
]
# These checks generate numeric features, so they receive a Pipeline that converts the features to texts.
# A Pipeline would hide the estimator's attributes and return values, which have their own tests below.
PIPELINE_CHECKS = [
    "check_estimators_pickle",
    "check_fit_check_is_fitted",
    "check_fit_idempotent",
    "check_fit_score_takes_y",
    "check_methods_sample_order_invariance",
    "check_methods_subset_invariance",
    "check_pipeline_consistency",
    "check_supervised_y_2d",
]


def convert_to_texts(features):
    words = np.array(["good", "bad", "cat", "dog", "film"])
    return [" ".join(words[(abs(row) * 10).astype(int) % len(words)]) for row in np.asarray(features)]


@pytest.fixture(params=[BertClassifier, BertRegressor])
def estimator(request):
    return request.param(str(TOY), max_steps=1, device="cpu")


@pytest.mark.parametrize("check_name", INTERFACE_CHECKS)
def test_estimator_passes_sklearn_check(estimator, check_name):
    getattr(estimator_checks, check_name)(type(estimator).__name__, estimator)


@pytest.mark.parametrize("check_name", PIPELINE_CHECKS)
def test_pipeline_passes_sklearn_check(estimator, check_name):
    pipeline = make_pipeline(FunctionTransformer(convert_to_texts), estimator)
    getattr(estimator_checks, check_name)(type(estimator).__name__, pipeline)


def test_fit_returns_self_and_sets_only_fitted_attributes(estimator):
    initial_attributes = dict(vars(estimator))
    initial_parameters = pickle.dumps(estimator.get_params())
    assert estimator.fit(TEXTS[:12], TARGETS[:12]) is estimator
    assert pickle.dumps(estimator.get_params()) == initial_parameters
    for name, value in initial_attributes.items():
        assert getattr(estimator, name) is value, name
    new_names = vars(estimator).keys() - initial_attributes.keys()
    assert [name for name in new_names if not name.startswith("_") and not name.endswith("_")] == []


def test_prediction_methods_change_no_attribute(estimator):
    estimator.fit(TEXTS[:12], TARGETS[:12])
    expected = dict(vars(estimator))
    for method_name in ("predict", "predict_proba", "decision_function"):
        if hasattr(estimator, method_name):
            getattr(estimator, method_name)(TEXTS[:12])
            assert vars(estimator) == expected


def test_estimator_is_unfitted_after_failed_fit(estimator):
    estimator.fit(TEXTS[:12], TARGETS[:12])
    with pytest.raises(ValueError, match="`lr`"):
        estimator.set_params(lr=-1).fit(TEXTS[:12], TARGETS[:12])
    with pytest.raises(NotFittedError):
        estimator.predict(TEXTS)


def test_fit_raises_for_labels_that_normalize_to_same_class():
    with pytest.raises(ValueError, match=r"'1'.*'1\.0'"):
        BertClassifier(TOY, max_steps=1, **QUIET_CPU).fit(TEXTS[:12], ["1", "1.0", "2"] * 4)


def convert_to_lowercase(texts):
    return np.char.lower(texts)  # numpy 1.26 cannot pickle this function itself


@pytest.mark.slow
def test_grid_search_selects_learning_rate_and_pickles():
    pipeline = make_pipeline(FunctionTransformer(convert_to_lowercase), BertClassifier(TOY, **OPTIONS))
    search = GridSearchCV(pipeline, {"bertclassifier__lr": [1e-9, 3e-3]}, cv=2, scoring="roc_auc").fit(TEXTS, LABELS)
    assert search.best_params_ == {"bertclassifier__lr": 3e-3}
    assert search.classes_.tolist() == ["neg", "pos"]
    assert (pickle.loads(pickle.dumps(search)).predict(TEXTS) == LABELS).mean() > 0.9


def test_regressor_learns_in_cross_validation():
    assert cross_val_score(BertRegressor(TOY, **OPTIONS | {"epochs": 12}), TEXTS, 10.0 * TARGETS, cv=2).mean() > 0.5


def test_classifier_accepts_multi_label_indicator_matrix():
    indicators = np.array([[word in text for word in ("cat", "dog", "good")] for text in TEXTS], int)
    assert BertClassifier(TOY, max_steps=1, **QUIET_CPU).fit(TEXTS, indicators).predict(TEXTS).shape == indicators.shape


def test_probability_columns_follow_sklearn_order_of_numeric_strings():
    classifier = BertClassifier(TOY, **OPTIONS).fit(TEXTS, np.where(TARGETS, "10", "9"))
    assert classifier.classes_.tolist() == ["10", "9"]
    assert classifier.predict_proba(["very good"])[0, 0] > 0.5
