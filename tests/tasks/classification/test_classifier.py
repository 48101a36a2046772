"""Training, saving and calling a single-label Classifier."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest

from minibert import Classifier, Prediction
from tests.support.helpers import TOY, assert_close, copy_checkpoint, load_weights, parse_json_lines, run_cli
from tests.support.training import (
    LABELS,
    TEXTS,
    UNSEEN,
    UNSEEN_LABELS,
    UNSEEN_TEXTS,
    fit_classifier,
    read_log,
    read_metrics,
)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="module")
def classifier(output_directory):
    return fit_classifier(out=output_directory, test=UNSEEN)


def test_fit_learns_and_writes_output_directory(classifier, output_directory):
    metrics = read_metrics(output_directory)
    assert metrics["test"]["accuracy"] > 0.95
    assert metrics["test"]["accuracy"] == classifier.score(*UNSEEN)
    assert metrics["dev"]["rows"] == 20
    log = read_log(output_directory)
    assert log[0]["loss"] > log[-2]["loss"]
    assert "accuracy" in log[-1]["dev"]
    assert not (output_directory / "training_state.pt").exists()
    loaded = Classifier.load(output_directory, "cpu")
    assert_close(loaded.predict_proba(UNSEEN_TEXTS), classifier.predict_proba(UNSEEN_TEXTS), 1e-6)


def test_transformers_loads_output_directory_with_same_logits(classifier, output_directory):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(output_directory)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(output_directory)
    expected = model(**tokenizer(UNSEEN_TEXTS, padding=True, return_tensors="pt")).logits
    assert_close(classifier.decision_function(UNSEEN_TEXTS), expected)
    assert model.config.id2label == {0: "neg", 1: "pos"}


def test_predict_agrees_with_predict_proba(classifier):
    predictions = classifier.predict(UNSEEN_TEXTS, top_k=5)
    probabilities = classifier.predict_proba(UNSEEN_TEXTS)
    assert classifier.classes_[probabilities.argmax(1)].tolist() == [prediction.label for prediction in predictions]
    assert_close([prediction.score for prediction in predictions], probabilities.max(1))
    assert predictions[0].top[0] == (predictions[0].label, predictions[0].score)
    assert len(predictions[0].top) == 2


@pytest.mark.parametrize(
    "convert",
    [np.array, lambda texts: pd.Series(texts, index=range(60, 0, -1)), lambda texts: pd.DataFrame({"t": texts}), iter],
    ids=["array", "series", "data-frame", "iterator"],
)
def test_predict_accepts_any_iterable(classifier, convert):
    assert classifier.predict(convert(UNSEEN_TEXTS)) == classifier.predict(UNSEEN_TEXTS)


def test_predict_accepts_empty_inputs(classifier):
    assert classifier.predict([]) == []
    assert classifier.predict("") == classifier.predict([""])[0]


def test_predict_raises_for_invalid_inputs(classifier):
    with pytest.raises(ValueError, match=r"row 5000\b.*None"):
        classifier.predict(["a"] * 5000 + [None])
    with pytest.raises(ValueError, match="single"):
        classifier.predict([("a", "b")])


def test_pickled_classifier_gives_same_predictions(classifier):
    assert pickle.loads(pickle.dumps(classifier)).predict(UNSEEN_TEXTS) == classifier.predict(UNSEEN_TEXTS)


def test_stream_consumes_input_lazily(classifier):
    counter = itertools.count()
    assert next(classifier.stream("good" for _ in counter)).label == "pos"
    assert next(counter) <= 4096


def test_load_raises_for_newer_format_version(tmp_path):
    with pytest.raises(ValueError, match=r"version\W+3"):
        Classifier.load(copy_checkpoint(TOY, tmp_path, minibert={"format_version": 3}))


@pytest.mark.parametrize(
    "class_names",
    [(-1, 1), pytest.param(("坏", "好"), marks=pytest.mark.slow), pytest.param((False, True), marks=pytest.mark.slow)],
)
def test_saved_classifier_preserves_label_type(class_names, tmp_path):
    fit_classifier(labels=[class_names[label == "pos"] for label in LABELS]).save(tmp_path)
    predictions = Classifier.load(tmp_path).predict(["the film was bad", "the film was good"])
    assert [prediction.label for prediction in predictions] == list(class_names)
    assert type(predictions[0].label) is type(class_names[0])


@pytest.mark.parametrize("class_names", [("neg", "pos"), (0, 1)])
def test_predictions_compare_elementwise_with_labels(class_names):
    labels = [class_names[label == "pos"] for label in LABELS]
    classifier = fit_classifier(labels=labels, max_steps=15)
    accuracy = classifier.score(TEXTS, labels)
    assert accuracy > 0
    for container in (np.array(labels), pd.Series(labels), pd.Series(labels, dtype=object)):
        assert (container == classifier.predict(TEXTS)).mean() == accuracy


def test_multi_label_prediction_is_hashable():
    assert len({Prediction(["a", "b"], [0.9, 0.8]), Prediction(["a", "b"], [0.9, 0.8])}) == 1


@pytest.mark.parametrize("top_k", [0, 2])
def test_label_is_none_below_min_score(top_k):
    classifier = Classifier.load(TOY)
    predictions = classifier.predict(TEXTS[:60])
    min_score = float(np.median([prediction.score for prediction in predictions]))
    labels = [prediction.label for prediction in classifier.predict(TEXTS[:60], top_k, min_score=min_score)]
    assert labels == [prediction.label if prediction.score >= min_score else None for prediction in predictions]
    assert None in labels


def test_predict_command_applies_and_validates_min_score(capsys):
    _, output, _ = run_cli(capsys, "predict", TOY, "--text", "a", "--min-score", 1)
    assert parse_json_lines(output)[0]["label"] is None
    status, _, error = run_cli(capsys, "predict", TOY, "--text", "a", "--min-score", 90)
    assert status != 0
    assert "--min-score" in error


def test_fit_learns_text_pairs():
    classifier = fit_classifier([("a film", text) for text in TEXTS])
    pairs = pd.DataFrame({"a": "a film", "b": UNSEEN_TEXTS})
    assert classifier.score(pairs, UNSEEN_LABELS) > 0.9


@pytest.mark.parametrize(
    ("long_texts", "expected_segments"),
    [("head", ["abcdefgh"]), ("head-tail", ["abijklmn"]), ("windows", ["abcdefgh", "ghijklmn"])],
)
def test_long_texts_option_selects_tokens(long_texts, expected_segments):
    classifier = fit_classifier(max_length=10, long_texts=long_texts, max_steps=2)
    segment_logits = classifier.decision_function([" ".join(segment) for segment in expected_segments])
    assert_close(classifier.decision_function(["ok", " ".join("abcdefghijklmn"), "ok"])[1], segment_logits.mean(0))


def test_dev_metrics_cover_all_rows_and_training_classes():
    dev = (UNSEEN_TEXTS[:7], ["a", "c"] * 3 + ["a"])
    metrics = fit_classifier(labels=["a", "b", "c", "d"] * 50, dev=dev, max_steps=2).metrics["dev"]
    assert metrics["rows"] == 7
    assert np.sum(metrics["confusion"]) == 7
    assert list(metrics["classes"]) == ["a", "b", "c", "d"]


def test_fit_raises_for_unknown_dev_label():
    with pytest.raises(ValueError, match=r"row 1\b.*'e'"):
        fit_classifier(labels=["a", "b", "c", "d"] * 50, dev=(["x", "y"], ["a", "e"]))


def test_fit_reuses_head_only_for_same_classes(classifier, output_directory):
    saved_head = load_weights(output_directory)["classifier.weight"]
    options = {"model": output_directory, "calibrate": False, "lr": 1e-9, "max_steps": 1}
    assert_close(fit_classifier(**options).model.classifier.weight, saved_head, 1e-6)
    new_head = fit_classifier(labels=["x", "y"] * 100, **options).model.classifier.weight
    assert new_head.abs().max() <= 0.0401  # initial weights are truncated at 2 standard deviations of 0.02
    assert saved_head.abs().max() > 0.0401
