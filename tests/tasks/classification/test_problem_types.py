"""Regression, multi-label classification and class weights."""

import pytest

from minibert import BertForSequenceClassification, Classifier
from tests.support.helpers import assert_close
from tests.support.training import LABELS, TEXTS, UNSEEN_TEXTS, fit_classifier, read_metadata, update_metadata


@pytest.mark.slow
def test_regression_predicts_in_label_units(tmp_path):
    values = [1000 + 500 * (label == "pos") + index / 10 for index, label in enumerate(LABELS)]
    classifier = fit_classifier(labels=values, out=tmp_path, epochs=12)
    inputs = classifier.tokenizer(TEXTS, padding=True, return_tensors="pt")
    expected = BertForSequenceClassification.from_pretrained(tmp_path)(**inputs).logits[:, 0]
    assert_close([prediction.label for prediction in classifier.predict(TEXTS)], expected, 1e-2)
    assert classifier.metrics["dev"]["rmse"] < 60
    assert classifier.score(TEXTS, values) > 0.9
    continued = fit_classifier(labels=values, model=tmp_path, lr=1e-6, max_steps=2)
    assert continued.evaluate(TEXTS, values)["rmse"] < 60
    bf16_predictions = Classifier.load(tmp_path, "cpu", "bf16").decision_function(TEXTS)
    assert (bf16_predictions % 4).any()  # in this range, bf16 represents only multiples of 4


@pytest.mark.slow
def test_multi_label_classifier_saves_and_applies_thresholds(tmp_path):
    def create_labels(texts):
        return [[word for word in ("cat", "dog", "good") if word in text.split()] for text in texts]

    fit_classifier(labels=create_labels(TEXTS), epochs=25, lr=5e-3, out=tmp_path)
    assert Classifier.load(tmp_path).evaluate(UNSEEN_TEXTS, create_labels(UNSEEN_TEXTS))["micro_f1"] > 0.9
    assert len(read_metadata(tmp_path)["thresholds"]) == 3
    update_metadata(tmp_path, thresholds=[0.0, 1.1, 1.1])
    assert Classifier.load(tmp_path).predict("a dog").label == ["cat"]


@pytest.mark.parametrize(("class_weights", "expected"), [(None, 0.2), ("balanced", 0.5), ({"rare": 16}, 0.8)])
def test_class_weights_shift_predicted_probability(class_weights, expected):
    labels = ["rare"] * 40 + ["usual"] * 160
    options = {"dev_share": 0, "batch_size": 200, "epochs": 60, "label_smoothing": 0}
    classifier = fit_classifier(["the film"] * 200, labels, class_weights=class_weights, **options)
    assert classifier.predict_proba(["the film"])[0, 0] == pytest.approx(expected, abs=0.05)
