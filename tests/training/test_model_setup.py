"""How `fit` prepares the tokenizer and the model, and what it changes in a model instance."""

import pytest
import torch

from minibert import BertConfig, BertForSequenceClassification, BertForTokenClassification, BertTokenizer, Tagger
from tests.support.helpers import TOY, copy_checkpoint, load_weights
from tests.support.training import LABELS, TEXTS, fit_classifier


def test_fit_enables_lower_casing_for_uncased_vocabulary(tmp_path):
    checkpoint = copy_checkpoint(TOY, tmp_path / "model")
    (checkpoint / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert BertTokenizer.from_pretrained(checkpoint).tokenize("GOOD") == ["[UNK]"]
    classifier = fit_classifier(model=checkpoint, out=tmp_path / "run", max_steps=1)
    assert classifier.tokenizer.tokenize("GOOD") == ["good"]
    assert BertTokenizer.from_pretrained(tmp_path / "run").tokenize("GOOD") == ["good"]


def test_freeze_layers_preserves_embeddings_and_lower_layers():
    before = load_weights(TOY)
    after = fit_classifier(freeze_layers=1, epochs=1).model.state_dict()
    for name in after.keys() - {"classifier.weight", "classifier.bias"}:
        is_frozen = "embeddings" in name or "layer.0" in name
        assert torch.equal(after[name], before[name]) == is_frozen, name


def test_dropout_option_applies_only_during_fit():
    model = BertForSequenceClassification.from_pretrained(TOY, num_labels=2)
    probabilities = set()
    fit_classifier(model=model, dropout=0.4, max_steps=1, callbacks=[lambda _: probabilities.add(model.dropout.p)])
    assert probabilities == {0.4}
    assert model.dropout.p == model.config.hidden_dropout_prob


def test_labels_survive_fit_of_model_with_shared_config_and_failed_fit(tokenizer):
    config = BertConfig.from_pretrained(TOY, num_labels=2)
    classifier = fit_classifier(TEXTS, LABELS, BertForSequenceClassification(config), tokenizer=tokenizer, max_steps=1)
    fit_classifier(
        TEXTS, ["ham", "spam"] * 100, BertForSequenceClassification(config), tokenizer=tokenizer, max_steps=1
    )
    with pytest.raises(ValueError, match=r"\b2\b.*\b4 classes"):
        fit_classifier(TEXTS, [0, 1, 2, 3] * 50, classifier.model, tokenizer=tokenizer)
    assert classifier.config.id2label == {0: "neg", 1: "pos"}
    assert classifier.model.bert.config is classifier.config


def test_tagger_fit_raises_if_head_size_differs_from_tag_count():
    with pytest.raises(ValueError, match=r"\b3\b.*\b2\b"):
        Tagger.fit([(["a", "cat"], ["O", "B-X"])], BertForTokenClassification.from_pretrained(TOY))
