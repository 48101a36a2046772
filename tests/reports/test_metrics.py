"""The metrics, compared with scikit-learn and SciPy."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pytest import approx

from minibert.reports import metrics
from minibert.tasks.tagging.conll import find_entity_spans

sklearn = pytest.importorskip("sklearn.metrics")
stats = pytest.importorskip("scipy.stats")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_class_scores(report, targets, predictions, class_count):
    expected = sklearn.precision_recall_fscore_support(targets, predictions, labels=range(class_count), zero_division=0)
    assert approx(np.array(expected)) == np.array([list(scores.values()) for scores in report["classes"].values()]).T
    assert report["accuracy"] == approx(sklearn.accuracy_score(targets, predictions))
    for average in ("macro", "weighted"):
        assert report[f"{average}_f1"] == approx(
            sklearn.f1_score(targets, predictions, average=average, zero_division=0)
        )


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_classification_metrics_match_sklearn(rows):
    targets, predictions = np.array(rows).T
    report = metrics.compute_classification_metrics(targets, predictions, "abcde")
    assert_class_scores(report, targets, predictions, 5)
    assert report["confusion"] == sklearn.confusion_matrix(targets, predictions, labels=range(5)).tolist()


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1))
def test_matthews_correlation_matches_sklearn(rows):
    targets, predictions = np.array(rows).T
    report = metrics.compute_classification_metrics(targets, predictions, "abcd")
    assert report["mcc"] == approx(sklearn.matthews_corrcoef(targets, predictions))


def test_matthews_correlation_does_not_overflow_on_many_rows():
    targets = np.arange(200_000) % 2
    assert metrics.compute_classification_metrics(targets, 1 - targets, "ab")["mcc"] == approx(-1)


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1)), min_size=1))
def test_f1_of_two_classes_is_that_of_second_class(rows):
    targets, predictions = np.array(rows).T
    report = metrics.compute_classification_metrics(targets, predictions, ["no", "yes"])
    assert report["f1"] == approx(sklearn.f1_score(targets, predictions, pos_label=1, zero_division=0))
    assert report["positive_class"] == "yes"


def test_three_classes_have_no_positive_class_f1():
    assert "f1" not in metrics.compute_classification_metrics(np.arange(3), np.arange(3), "abc")


@given(st.integers(0, 1000))
def test_multi_label_metrics_match_sklearn(seed):
    targets, predictions = np.random.default_rng(seed).random((2, 40, 4)) < 0.3
    report = metrics.compute_multi_label_metrics(
        [(targets[:1], predictions[:1]), (targets[1:], predictions[1:])], "abcd"
    )
    assert_class_scores(report, targets, predictions, 4)
    assert report["micro_f1"] == approx(sklearn.f1_score(targets, predictions, average="micro"))


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(-50, 50)), min_size=3))
def test_regression_metrics_match_sklearn_and_scipy(rows):
    targets, predictions = np.array(rows).T / 4
    assume(np.ptp(targets) and np.ptp(predictions))
    expected = {
        "pearson": stats.pearsonr(targets, predictions)[0],
        "spearman": stats.spearmanr(targets, predictions)[0],
        "rmse": sklearn.root_mean_squared_error(targets, predictions),
        "mae": sklearn.mean_absolute_error(targets, predictions),
        "r2": sklearn.r2_score(targets, predictions),
    }
    assert metrics.compute_regression_metrics(targets, predictions) == approx(expected, abs=1e-9)


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(-9, 9)), min_size=1))
def test_spearman_matches_scipy_and_is_zero_for_constant_values(rows):
    x, y = zip(*rows, strict=True)
    expected = stats.spearmanr(x, y)[0] if len(set(x)) > 1 and len(set(y)) > 1 else 0
    assert metrics.compute_spearman(x, y) == approx(expected, abs=1e-9)


def test_best_thresholds_separate_separable_classes():
    targets = np.arange(40)[:, None] % [2, 4] == 0
    probabilities = np.where(targets, [0.21, 0.95], [0.11, 0.85])
    thresholds = metrics.find_best_thresholds([(targets, probabilities)])
    assert ((probabilities >= thresholds) == targets).all()


def test_find_entity_spans_accepts_mixed_tag_schemes():
    assert find_entity_spans(["I-A", "I-A", "B-A", "I-B", "O", "S-A", "B-A", "E-A", "I-A"]) == [
        ("A", 0, 2), ("A", 2, 3), ("B", 3, 4), ("A", 5, 6), ("A", 6, 8), ("A", 8, 9),
    ]  # fmt: skip


def test_entity_metrics_require_exact_spans():
    report = metrics.compute_entity_metrics([("A", 0, 2), ("B", 3, 4)], [("A", 0, 2), ("B", 3, 5), ("A", 7, 8)])
    assert report["precision"] == approx(1 / 3)
    assert report["recall"] == approx(1 / 2)
    assert report["f1"] == approx(0.4)


def test_answer_metrics_use_closest_normalized_answer():
    report = metrics.compute_answer_metrics([["The Cat!"], ["x", "big red dog"], []], ["cat", "a red dog ran", ""])
    assert report == approx({"exact_match": 2 / 3, "f1": (1 + 2 / 3 + 1) / 3})
