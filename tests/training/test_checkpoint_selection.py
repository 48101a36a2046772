"""Selection of the best checkpoint by a dev metric, and early stopping."""

import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from minibert import Classifier
from tests.support.helpers import TOY, run_cli, write_reviews
from tests.support.training import (
    QUIET_CPU,
    UNSEEN,
    UNSEEN_LABELS,
    UNSEEN_TEXTS,
    fit_classifier,
    generate_imbalanced_rows,
    read_log,
    read_metrics,
)


def read_dev_scores(directory, metric):
    """Map each evaluated step to its value of `metric`."""
    return {entry["step"]: entry["dev"][metric] for entry in read_log(directory) if "dev" in entry}


@pytest.mark.slow
def test_default_metric_selects_checkpoint_that_predicts_rare_class():
    def compute_rare_recall(**options):
        options |= {"lr": 3e-3, "max_steps": 120, "eval_every": 10, "class_weights": {"rare": 4}}
        train = generate_imbalanced_rows(500, 0)
        classifier = Classifier.fit(*train, TOY, dev=generate_imbalanced_rows(200, 1), **options, **QUIET_CPU)
        return classifier.metrics["dev"]["classes"]["rare"]["recall"]

    default_recall = compute_rare_recall()
    assert default_recall > 0.5
    assert compute_rare_recall(metric="accuracy") < default_recall


def test_train_command_prints_and_validates_metric(tmp_path, capsys):
    arguments = ["train", "--train", write_reviews(tmp_path / "a.tsv", 40), "--model", TOY, "--max-steps", 2]
    _, _, messages = run_cli(capsys, *arguments, "--out", tmp_path / "default")
    assert "dev macro_f1" in messages
    _, _, messages = run_cli(capsys, *arguments, "--out", tmp_path / "loss", "--metric", "loss")
    assert "dev macro_f1" not in messages
    assert "dev loss" in messages
    assert read_metrics(tmp_path / "loss")["training"]["settings"]["metric"] == "loss"
    status, _, error = run_cli(capsys, *arguments, "--out", tmp_path / "invalid", "--metric", "pearson")
    assert status == 1
    assert "--metric" in error
    assert "accuracy, macro_f1" in error


def test_metric_function_selects_checkpoint_and_callbacks_receive_log(tmp_path):
    def compute_negative_auc(targets, logits):
        return -roc_auc_score(targets, logits[:, 1] - logits[:, 0])

    entries = []
    classifier = fit_classifier(
        dev=UNSEEN, out=tmp_path, metric=compute_negative_auc, eval_every=8, callbacks=[entries.append]
    )
    assert entries == read_log(tmp_path)
    scores = list(read_dev_scores(tmp_path, "metric").values())
    assert classifier.metrics["dev"]["metric"] == pytest.approx(max(scores))
    assert max(scores) > scores[-1]


def test_metric_name_selects_checkpoint():
    entries = []
    classifier = fit_classifier(dev=UNSEEN, metric="macro_f1", eval_every=4, epochs=3, callbacks=[entries.append])
    predicted_labels = [prediction.label for prediction in classifier.predict(UNSEEN_TEXTS)]
    expected = max(entry["dev"]["macro_f1"] for entry in entries if "dev" in entry)
    assert f1_score(UNSEEN_LABELS, predicted_labels, average="macro") == pytest.approx(expected)


def test_early_stopping_restores_best_checkpoint(tmp_path):
    inverted_dev = (UNSEEN_TEXTS, ["neg" if label == "pos" else "pos" for label in UNSEEN_LABELS])
    classifier = fit_classifier(dev=inverted_dev, epochs=30, eval_every=5, patience=20, out=tmp_path)
    summary = classifier.metrics["training"]
    assert summary["steps"] == summary["best_step"] + 20
    accuracies = list(read_dev_scores(tmp_path, "accuracy").values())
    assert max(accuracies) > accuracies[-1]
    assert classifier.score(*inverted_dev) == max(accuracies)
    assert Classifier.load(tmp_path).score(*inverted_dev) == max(accuracies)


def test_smoothed_loss_breaks_ties(tmp_path):
    """With label smoothing, the unsmoothed loss is lowest at an intermediate step, when the model is overconfident."""
    classifier = fit_classifier(dev=UNSEEN, out=tmp_path, eval_every=10, label_smoothing=0.5, calibrate=False)
    best_accuracy = classifier.metrics["dev"]["accuracy"]
    tied_steps = [step for step, accuracy in read_dev_scores(tmp_path, "accuracy").items() if accuracy == best_accuracy]
    smoothed_losses = read_dev_scores(tmp_path, "smoothed_loss")
    best_step = classifier.metrics["training"]["best_step"]
    assert best_step == min(tied_steps, key=smoothed_losses.get)
    assert best_step != min(tied_steps, key=read_dev_scores(tmp_path, "loss").get)
    log_probabilities = np.log(classifier.predict_proba(UNSEEN_TEXTS))
    expected = -(0.5 * log_probabilities[np.arange(60), np.arange(60) % 2] + 0.5 * log_probabilities.mean(1)).mean()
    assert smoothed_losses[best_step] == pytest.approx(expected, abs=1e-5)
