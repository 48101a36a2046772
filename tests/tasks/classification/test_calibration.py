"""Calibration of a classifier's scores, and the metrics that measure it."""

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve

from minibert import Classifier
from minibert.inference.activations import sigmoid, softmax
from minibert.reports.metrics import compute_confidence_metrics
from minibert.tasks.classification import calibration
from tests.support.helpers import TOY, assert_close, generate_reviews
from tests.support.training import QUIET_CPU, fit_classifier, read_metadata


def generate_calibrated_logits(generator, shape):
    """Generate logits, and targets that are sampled from their softmax by the Gumbel-max method."""
    logits = generator.normal(0, 2, shape).astype(np.float32)
    return logits, (logits + generator.gumbel(size=shape)).argmax(1)


def test_calibration_recovers_true_scale_and_shift():
    generator = np.random.default_rng(0)
    logits, targets = generate_calibrated_logits(generator, (20_000, 4))
    assert calibration.fit_logit_scale(logits / 3, targets) == pytest.approx(3, rel=0.05)
    multi_label_targets = generator.random(logits.shape) < sigmoid(logits)
    assert calibration.fit_scale_and_shift(2 * logits + 1, multi_label_targets) == pytest.approx((0.5, -0.5), abs=0.03)


def test_ten_correct_rows_give_limited_confidence():
    logits, _ = generate_calibrated_logits(np.random.default_rng(0), (10, 4))
    scale = calibration.fit_logit_scale(logits, logits.argmax(1))
    assert softmax(logits * scale).max(1).mean() < 0.97


def test_logit_scale_is_continuous_in_logits():
    """Otherwise a rounding difference, such as that of distributed training, would change every score."""
    logits, targets = generate_calibrated_logits(np.random.default_rng(0), (40, 3))
    scales = [calibration.fit_logit_scale(logits * factor, targets) * factor for factor in (1, 1.001, 1.002, 1.003)]
    assert scales == pytest.approx([scales[0]] * 4, rel=1e-5)


def test_confidence_metrics_match_sklearn_and_scipy():
    generator = np.random.default_rng(0)
    scores = generator.uniform(0.3, 1, 500)
    is_correct = generator.random(500) < scores**2
    actual = compute_confidence_metrics(scores, is_correct)
    accuracies, mean_scores = calibration_curve(is_correct, scores, n_bins=15)
    counts, *curve = np.transpose(actual["reliability"])
    assert_close(np.array(curve), np.array([mean_scores, accuracies]), 1e-9)
    assert actual["calibration_error"] == pytest.approx(np.average(abs(mean_scores - accuracies), weights=counts))
    assert actual["accuracy_interval"] == pytest.approx(binomtest(is_correct.sum(), 500).proportion_ci(method="wilson"))
    assert actual["coverage"][4] == [0.9, (scores >= 0.9).mean(), is_correct[scores >= 0.9].mean()]


@pytest.mark.slow
@pytest.mark.parametrize("is_multi_label", [False, True])
def test_calibration_is_saved_in_head_and_preserves_ranking(is_multi_label, tmp_path):
    transformers = pytest.importorskip("transformers")
    texts, labels = generate_reviews(300)
    if is_multi_label:
        labels = [[word for word in ("cat", "dog") if word in text] for text in texts]
    uncalibrated = fit_classifier(texts, labels, calibrate=False, label_smoothing=0.3, epochs=6)
    calibrated = fit_classifier(texts, labels, out=tmp_path, label_smoothing=0.3, epochs=6)
    assert calibrated.metrics["dev"]["loss"] < uncalibrated.metrics["dev"]["loss"] - 0.05
    logits = calibrated.decision_function(texts[:60])
    assert np.corrcoef(logits.ravel(), uncalibrated.decision_function(texts[:60]).ravel())[0, 1] > 0.99999
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts[:60], padding=True, return_tensors="pt")
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert_close(logits, reference(**inputs).logits, 1e-4)


@pytest.mark.parametrize(
    ("row_count", "options", "is_calibrated"),
    [
        (4, {}, False),
        (120, {}, True),
        pytest.param(120, {"calibrate": False}, False, marks=pytest.mark.slow),
        (120, {"max_steps": 2}, False),  # 12 dev rows
        (40, {"max_steps": 2, "dev": generate_reviews(150, seed=1)}, True),
    ],
)
def test_min_score_warns_once_if_model_is_uncalibrated(row_count, options, is_calibrated, tmp_path, caplog):
    Classifier.fit(*generate_reviews(row_count), TOY, out=tmp_path, **options, **QUIET_CPU)
    assert read_metadata(tmp_path)["calibrated"] is is_calibrated
    classifier = Classifier.load(tmp_path)
    caplog.clear()
    classifier.predict("a good film")
    assert not caplog.records
    for _ in range(2):
        classifier.predict("a good film", min_score=0.9)
    assert sum("min_score" in message for message in caplog.messages) == (0 if is_calibrated else 1)


@pytest.mark.parametrize("task", ["classification", "multi-label", "regression"])
def test_final_dev_scores_reuse_logits_of_best_checkpoint(task, monkeypatch):
    texts, names = generate_reviews(90)
    labels = {
        "classification": names,
        "multi-label": [[name, "long"] if len(text) > 25 else [name] for text, name in zip(texts, names, strict=True)],
        "regression": [float(len(text)) for text in texts],
    }[task]
    dev = (["was " + text for text in texts[50:]], labels[50:])
    row_counts = []
    compute_text_logits = Classifier.compute_text_logits

    def count_rows(classifier, tokens):
        row_counts.append(len(tokens.lengths))
        return compute_text_logits(classifier, tokens)

    monkeypatch.setattr(Classifier, "compute_text_logits", count_rows)
    scores = iter([0, 1, 0, 0])
    options = {"lr": 3e-3, "max_steps": 6, "eval_every": 2, "metric": lambda *_: next(scores), **QUIET_CPU}
    classifier = Classifier.fit(texts[:50], labels[:50], TOY, dev=dev, task=task, **options)
    assert classifier.metrics["training"]["best_step"] == 4
    assert row_counts.count(40) == 3  # once for each evaluation in training
    assert classifier.metrics["dev"]["loss"] == pytest.approx(classifier.evaluate(*dev)["loss"], rel=1e-5)
