"""Few-shot training: a linear probe on the frozen encoder, followed by fine-tuning."""

import json

import numpy as np
import pytest

from minibert import Classifier, distill, format_report
from tests.support.helpers import MINILM, TOY, assert_close, copy_checkpoint, download_model, generate_reviews
from tests.support.training import QUIET_CPU, TOPICS, count_training_rows, generate_imbalanced_rows, generate_topic_rows

TEXTS, LABELS = generate_reviews(60)
TRAIN = generate_topic_rows(12)
TEST_TEXTS, TEST_LABELS = generate_topic_rows(20, seed=1)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("few_shot")


@pytest.fixture(scope="module")
def classifier(output_directory):
    return Classifier.fit(*TRAIN, TOY, out=output_directory, **QUIET_CPU)


def test_few_shot_trains_on_all_rows_and_cross_validates(classifier):
    assert count_training_rows(*TRAIN) in (48, 48 + len(TOPICS))  # the class names may be added as rows
    assert "linear probe" in classifier.metrics["dev"]["method"]
    assert classifier.metrics["dev"]["rows"] == 48
    assert classifier.score(TEST_TEXTS, TEST_LABELS) > 0.8


@pytest.mark.usefixtures("classifier")
def test_transformers_loads_few_shot_classifier_with_same_logits(output_directory):
    transformers = pytest.importorskip("transformers")
    inputs = transformers.AutoTokenizer.from_pretrained(output_directory)(TEST_TEXTS, padding=True, return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(output_directory)(**inputs).logits
    assert_close(Classifier.load(output_directory).decision_function(TEST_TEXTS), expected, 1e-4)


@pytest.mark.usefixtures("classifier")
def test_fit_with_disjoint_classes_replaces_head_and_keeps_mean_pooling(output_directory):
    retrained = Classifier.fit(TEXTS, LABELS, output_directory, **QUIET_CPU)
    assert retrained.classes_.tolist() == ["neg", "pos"]
    assert retrained.model.mean_pooling is not None


@pytest.mark.parametrize("options", [{"few_rows": False}, {"max_steps": 1}])
def test_explicit_options_select_standard_fine_tuning(options):
    dev_metrics = Classifier.fit(TEXTS[:8], LABELS[:8], TOY, **options, **QUIET_CPU).metrics["dev"]
    assert "method" not in dev_metrics
    assert dev_metrics["rows"] == 1
    assert count_training_rows(TEXTS[:8], LABELS[:8], **options) == 7


def test_few_shot_raises_for_regression():
    with pytest.raises(ValueError, match="`few_rows`"):
        Classifier.fit(TEXTS, np.arange(60) / 7, TOY, few_rows=True, **QUIET_CPU)


def write_sentence_encoder(directory, pooling_key):
    modules = [
        {"type": "sentence_transformers.models.Transformer", "path": ""},
        {"type": "sentence_transformers.models.Pooling", "path": "pool"},
    ]
    copy_checkpoint(TOY, directory)
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "pool").mkdir()
    (directory / "pool" / "config.json").write_text(json.dumps({pooling_key: True}))


def test_few_shot_keeps_cls_pooling_of_sentence_encoder(tmp_path):
    write_sentence_encoder(tmp_path, "pooling_mode_cls_token")
    assert Classifier.fit(TEXTS[:8], LABELS[:8], tmp_path, **QUIET_CPU).model.mean_pooling is None


def generate_many_class_rows(rows_per_class):
    """Generate distinct texts in 8 classes, so that 130 rows for each class exceed the limit of few-shot training."""
    texts, labels = generate_topic_rows(rows_per_class, [*TOPICS, "good", "bad", "great", "awful"])
    return [f"{index} {text}" for index, text in enumerate(texts)], labels


def test_sentence_encoder_with_many_classes_fits_head_first_and_holds_out_dev(tmp_path):
    write_sentence_encoder(tmp_path / "encoder", "pooling_mode_mean_tokens")
    train = generate_many_class_rows(130)
    classifier = Classifier.fit(*train, tmp_path / "encoder", out=tmp_path / "teacher", **QUIET_CPU)
    assert classifier.model.mean_pooling is not None
    assert classifier.metrics["dev"]["rows"] == 104
    assert "method" not in classifier.metrics["dev"]
    assert classifier.metrics["dev"]["accuracy"] > 0.9
    assert classifier.metrics["training"]["settings"]["epochs"] == 3

    student = distill(tmp_path / "teacher", *train, arch="textcnn", copies=0, max_steps=1, **QUIET_CPU)
    assert student.metrics["dev"]["rows"] == 104  # the teacher's dev rows


@pytest.mark.parametrize(
    ("is_sentence_encoder", "rows_per_class", "options"),
    [(False, 130, {}), (True, 250, {}), (True, 130, {"few_rows": False}), (True, 130, {"epochs": 1})],
)
def test_other_runs_above_few_shot_limit_use_standard_fine_tuning(
    is_sentence_encoder, rows_per_class, options, tmp_path
):
    write_sentence_encoder(tmp_path, "pooling_mode_mean_tokens")
    model = tmp_path if is_sentence_encoder else TOY
    classifier = Classifier.fit(*generate_many_class_rows(rows_per_class), model, patience=1, **options, **QUIET_CPU)
    assert classifier.model.mean_pooling is None


@pytest.mark.live
def test_class_names_become_training_rows_only_if_descriptive():
    texts_by_class = {
        "football": ["goal", "the referee", "a penalty", "offside"],
        "cooking": ["a recipe", "the oven", "fry onions", "bake bread"],
        "money": ["a loan", "the bank", "pay cash", "my salary"],
    }
    texts = [text for class_texts in texts_by_class.values() for text in class_texts]
    labels = [name for name in texts_by_class for _ in range(4)]
    checkpoint = download_model(MINILM)
    assert count_training_rows(texts, labels, checkpoint) == 15
    assert count_training_rows(texts, [index // 4 for index in range(12)], checkpoint) == 12
    classifier = Classifier.fit(texts, labels, checkpoint, **QUIET_CPU)
    assert classifier.predict(["the striker scored", "boil the pasta", "interest rates"]) == list(texts_by_class)


def test_fit_from_classifier_extends_label_set(classifier, output_directory):
    old_texts, old_labels = generate_topic_rows(5)
    new_texts, new_labels = generate_topic_rows(20, ["bad"])
    train = (old_texts + new_texts, old_labels + new_labels)
    saved_logits = classifier.decision_function(TEST_TEXTS)
    options = {"lr": 1e-12, "max_steps": 1} | QUIET_CPU
    extended = Classifier.fit(*train, output_directory, **options)
    assert extended.classes_.tolist() == ["bad", *TOPICS]
    assert_close(extended.decision_function(TEST_TEXTS)[:, 1:], saved_logits, 1e-4)
    assert extended.score(TEST_TEXTS, TEST_LABELS) == classifier.score(TEST_TEXTS, TEST_LABELS)
    for is_few_shot in (False, True):
        replaced = Classifier.fit(*train, output_directory, new_head=True, few_rows=is_few_shot, **options)
        assert abs(replaced.decision_function(TEST_TEXTS)[:, 1:] - saved_logits).max() > 1


@pytest.mark.usefixtures("classifier")
def test_few_shot_refits_saved_head_that_contradicts_labels(output_directory):
    texts, labels = TRAIN
    rotated_labels = labels[1:] + labels[:1]
    assert Classifier.fit(texts, rotated_labels, output_directory, **QUIET_CPU).score(texts, rotated_labels) > 0.8


def test_cross_validation_excludes_single_row_classes():
    assert "dev" not in Classifier.fit(TEXTS[:4], [0, 1, 2, 3], TOY, **QUIET_CPU).metrics
    assert Classifier.fit(TEXTS[:9], [0, 1] * 4 + [2], TOY, **QUIET_CPU).metrics["dev"]["rows"] == 8


def test_dev_share_replaces_cross_validation():
    dev_metrics = Classifier.fit(TEXTS[:20], LABELS[:20], TOY, dev_share=0.1, **QUIET_CPU).metrics["dev"]
    assert "method" not in dev_metrics
    assert dev_metrics["rows"] == 2
    assert count_training_rows(TEXTS[:20], LABELS[:20], dev_share=0.1) == 18


@pytest.mark.slow
def test_cross_validation_uses_class_weights_and_reports_name_linear_probe(tmp_path):
    train = generate_imbalanced_rows(250, 0)
    unweighted = Classifier.fit(*train, TOY, **QUIET_CPU).metrics["dev"]
    balanced = Classifier.fit(*train, TOY, class_weights="balanced", out=tmp_path, **QUIET_CPU).metrics["dev"]
    assert balanced["classes"]["rare"]["recall"] > unweighted["classes"]["rare"]["recall"] + 0.3
    assert "linear probe" in format_report(balanced, "dev").splitlines()[0]
    assert "linear probe" in (tmp_path / "report.html").read_text(encoding="utf-8")
