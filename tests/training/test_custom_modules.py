"""Training with a user-defined module or loss function."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from minibert import BertForSequenceClassification, Classifier
from tests.support.helpers import TOY, assert_close
from tests.support.training import (
    LABELS,
    TEXTS,
    UNSEEN,
    UNSEEN_TEXTS,
    MeanPoolingClassifier,
    fit_classifier,
    read_metadata,
    read_metrics,
)

REGRESSION_TARGETS = [1000.5 + 100 * (label == "pos") + index / 100 for index, label in enumerate(LABELS)]


class BagOfWords(nn.Module):
    """A classifier without a BERT encoder."""

    def __init__(self, vocab_size):
        super().__init__()
        self.embeddings = nn.EmbeddingBag(vocab_size, 2, padding_idx=0)

    def forward(self, input_ids):
        return self.embeddings(input_ids)


class HalvedOutput(MeanPoolingClassifier):
    """A module whose output is not that of a linear layer."""

    def forward(self, ids, mask):
        return super().forward(ids, mask) / 2


class ClampedOutput(MeanPoolingClassifier):
    def forward(self, ids, mask):
        return super().forward(ids, mask).clamp(-10, 10)


@pytest.mark.slow
def test_module_is_trained_in_place_and_reloads(tmp_path):
    model = MeanPoolingClassifier()
    embeddings = model.encoder.embeddings.requires_grad_(False)
    initial_weight = embeddings.word_embeddings.weight.clone()
    classifier = fit_classifier(model=model, out=tmp_path, test=UNSEEN, freeze_layers=1, lr=None, epochs=25)
    assert classifier.model is model
    assert read_metrics(tmp_path)["test"]["accuracy"] > 0.9
    assert torch.equal(embeddings.word_embeddings.weight, initial_weight)
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad == ("embeddings" not in name), name

    inputs = classifier.tokenizer(UNSEEN_TEXTS, padding=True, return_tensors="pt")
    loaded = Classifier.load(tmp_path, "cpu", model=MeanPoolingClassifier())
    _, calibration_scale = read_metadata(tmp_path)["output_scale"]
    expected = calibration_scale * model(inputs.input_ids, inputs.attention_mask)
    assert_close(loaded.decision_function(UNSEEN_TEXTS), expected)
    assert loaded.classes_.tolist() == ["neg", "pos"]
    with pytest.raises(ValueError, match=r"MeanPoolingClassifier.*model="):
        Classifier.load(tmp_path)
    with pytest.raises(ValueError, match=r"out\.bias.*\[2\].*\[3\]"):
        Classifier.load(tmp_path, model=MeanPoolingClassifier(3))


def test_module_without_bert_requires_tokenizer(tokenizer, tmp_path):
    with pytest.raises(TypeError, match="tokenizer"):
        fit_classifier(model=BagOfWords(len(tokenizer)))
    fit_classifier(model=BagOfWords(len(tokenizer)), tokenizer=tokenizer, lr=0.3).save(tmp_path)
    assert Classifier.load(tmp_path, model=BagOfWords(len(tokenizer))).score(*UNSEEN) > 0.9


@pytest.mark.slow
def test_transformers_model_trains_like_builtin_model(tokenizer):
    transformers = pytest.importorskip("transformers")

    def train_and_predict(model_class):
        # In transformers 4, this probability is no Dropout module, so the `dropout` option cannot set it.
        model = model_class.from_pretrained(TOY, attention_probs_dropout_prob=0.0)
        classifier = fit_classifier(TEXTS, [0, 1, 2, 1] * 50, model, tokenizer=tokenizer, max_steps=5)
        return classifier.decision_function(TEXTS)

    expected = train_and_predict(BertForSequenceClassification)
    assert_close(train_and_predict(transformers.BertForSequenceClassification), expected, 1e-4)


def test_fit_raises_if_logit_count_differs_from_class_count():
    with pytest.raises(ValueError, match=r"\b5\b.*\b2 classes"):
        fit_classifier(model=MeanPoolingClassifier(5))


@pytest.mark.slow
def test_custom_regression_loss_receives_targets_in_label_units(tmp_path):
    values = [1000.5 + 500 * (label == "pos") + index / 10 for index, label in enumerate(LABELS)]
    minimum_targets = []

    def compute_loss(predictions, targets):
        minimum_targets.append(targets.min())
        return F.l1_loss(predictions, targets)

    fit_classifier(TEXTS, values, MeanPoolingClassifier(1), out=tmp_path, loss=compute_loss, epochs=12, metric="mae")
    assert Classifier.load(tmp_path, model=MeanPoolingClassifier(1)).score(TEXTS, values) > 0.9
    assert min(minimum_targets) > 999


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_custom_loss_replaces_default_loss(reduction):
    def compute_loss(logits, targets):
        return F.cross_entropy(logits, targets, label_smoothing=0.4, reduction=reduction)

    actual = fit_classifier(max_steps=9, loss=compute_loss).decision_function(TEXTS)
    assert_close(actual, fit_classifier(max_steps=9, label_smoothing=0.4).decision_function(TEXTS), 1e-4)
    assert abs(actual - fit_classifier(max_steps=9).decision_function(TEXTS)).max() > 1e-3


def test_fit_raises_for_custom_loss_with_class_weights():
    with pytest.raises(ValueError, match="class_weights"):
        fit_classifier(loss=F.cross_entropy, class_weights="balanced")


@pytest.mark.parametrize("module_class", [MeanPoolingClassifier, HalvedOutput, ClampedOutput])
def test_classifier_converts_module_z_scores_to_label_units(module_class):
    classifier = fit_classifier(TEXTS, REGRESSION_TARGETS, module_class(1))
    assert classifier.score(TEXTS, REGRESSION_TARGETS) > 0.9
    inputs = classifier.tokenizer(TEXTS, padding=True, return_tensors="pt")
    z_scores = classifier.model(inputs.input_ids, inputs.attention_mask)
    assert z_scores.abs().max() < 3
    continued = fit_classifier(TEXTS, REGRESSION_TARGETS, classifier.model, lr=1e-9, max_steps=1)
    assert continued.score(TEXTS, REGRESSION_TARGETS) > 0.9


def test_interrupted_regression_leaves_model_in_label_units(tokenizer):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    model = fit_classifier(labels=REGRESSION_TARGETS).model
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    expected = model(**inputs).logits
    with pytest.raises(KeyboardInterrupt):
        fit_classifier(TEXTS, REGRESSION_TARGETS, model, lr=1e-9, callbacks=[raise_interrupt])
    assert_close(model(**inputs).logits, expected, 1e-2)


def test_merged_peft_model_keeps_labels(tokenizer):
    peft = pytest.importorskip("peft")
    lora_config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"])
    model = peft.get_peft_model(BertForSequenceClassification.from_pretrained(TOY, num_labels=2), lora_config)
    classifier = fit_classifier(model=model, epochs=2)
    expected = [prediction.label for prediction in classifier.predict(TEXTS)]
    assert Classifier(classifier.model.merge_and_unload(), tokenizer, "cpu").predict(TEXTS) == expected


def test_compiled_module_is_saved_as_original_module(tokenizer, tmp_path):
    classifier = Classifier(torch.compile(BagOfWords(len(tokenizer)), backend="eager"), tokenizer, "cpu")
    classifier.save(tmp_path)
    loaded = Classifier.load(tmp_path, model=BagOfWords(len(tokenizer)))
    assert_close(loaded.decision_function(TEXTS), classifier.decision_function(TEXTS))
