"""The default checkpoint and the default hyperparameters."""

import pytest

from minibert import BertConfig, Classifier
from minibert.options import TrainingOptions
from minibert.training import hyperparameters
from minibert.training.context import TrainingContext
from tests.support.helpers import CHINESE, MINILM, MULTILINGUAL, UNCASED, generate_reviews


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("NBA今天的比赛很精彩", CHINESE),
        ("Where is my new card?", UNCASED),
        ("Wo ist meine neue Karte?", MULTILINGUAL),
        ("今日の試合は面白い", MULTILINGUAL),
        ("Где моя карта?", MULTILINGUAL),
    ],
)
def test_default_model_depends_on_language(text, expected):
    assert hyperparameters.select_default_model([text], print) == expected


@pytest.mark.parametrize(("few_rows", "expected"), [(True, MINILM), (False, UNCASED)])
def test_default_english_model_is_sentence_encoder_for_few_shot(few_rows, expected, monkeypatch):
    def raise_model_name(context, name):
        raise LookupError(name)

    monkeypatch.setattr(TrainingContext, "open_source", raise_model_name)
    with pytest.raises(LookupError, match=expected):
        Classifier.fit(*generate_reviews(20), few_rows=few_rows, quiet=True)


@pytest.mark.parametrize(
    ("layer_count", "hidden_size", "row_count", "class_count", "expected"),
    [
        (12, 768, 40_000, 2, (2.5e-5, 5e-4, 3, 32)),
        (12, 768, 10_000, 77, (5e-5, 1e-3, 8, 32)),  # 30 steps for each class are 7.4 epochs
        (3, 384, 800, 2, (2e-4, 4e-3, 4, 16)),  # 200 steps
        (2, 64, 50, 2, (1e-3, 1e-2, 20, 16)),  # both learning rates and the epochs are at their maximum
    ],
)
def test_default_hyperparameters_follow_documented_rules(layer_count, hidden_size, row_count, class_count, expected):
    config = BertConfig(num_hidden_layers=layer_count, hidden_size=hidden_size, num_attention_heads=2)
    defaults = hyperparameters.get_fine_tuning_defaults(config, row_count, class_count, TrainingOptions())
    assert defaults == pytest.approx(hyperparameters.Hyperparameters(*expected))


@pytest.mark.parametrize(("row_count", "expected_epochs"), [(100, 30), (1800, 7), (9000, 5), (500_000, 3)])
def test_binary_baseline_epochs_follow_documented_rule(row_count, expected_epochs):
    assert hyperparameters.get_binary_baseline_defaults(row_count, TrainingOptions()).epochs == expected_epochs


@pytest.mark.parametrize(("class_count", "expected_rate"), [(2, 2e-3), (3, 4e-3)])
def test_baseline_learning_rate_depends_on_class_count(class_count, expected_rate):
    texts, _ = generate_reviews(12)
    labels = [index % class_count for index in range(12)]
    classifier = Classifier.fit(texts, labels, arch="textcnn", max_steps=1, quiet=True)
    assert classifier.metrics["training"]["settings"]["lr"] == expected_rate
