"""A few-shot classifier's mean pooling: a module in memory, and one more layer in its saved files."""

import json
from functools import cache

import pytest
import torch

import minibert
from minibert import BertForSequenceClassification, BertModel, BertTokenizer, Classifier, Tagger
from tests.support.helpers import FIXTURES, TOY, assert_close, generate_reviews
from tests.support.training import QUIET_CPU

TEXTS, LABELS = generate_reviews(16)
CHECKPOINTS = {"bert": TOY} | {name: FIXTURES / "families" / name for name in ("distilbert", "roberta", "electra")}


@pytest.fixture(scope="module")
def train_classifier(tmp_path_factory):
    @cache
    def train_family(family):
        directory = tmp_path_factory.mktemp(family)
        return Classifier.fit(TEXTS, LABELS, CHECKPOINTS[family], out=directory, **QUIET_CPU), directory

    return train_family


def encode_texts(directory):
    inputs = BertTokenizer.from_pretrained(directory)(TEXTS, padding=True, return_tensors="pt")
    return {name: inputs[name] for name in ("input_ids", "attention_mask")}


@pytest.mark.parametrize("family", CHECKPOINTS)
def test_mean_pooling_logits_match_transformers(family, train_classifier):
    transformers = pytest.importorskip("transformers")
    classifier, directory = train_classifier(family)
    inputs = encode_texts(directory)
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(directory)(**inputs).logits
    model = BertForSequenceClassification.from_pretrained(directory)
    assert model.config.num_hidden_layers == minibert.BertConfig.from_pretrained(CHECKPOINTS[family]).num_hidden_layers
    assert_close(classifier.decision_function(TEXTS), expected, 1e-4)
    for options in ({}, {"layout": "padded"}, {"output_attentions": True}):
        assert_close(model(**inputs, **options).logits, expected, 1e-4)


@pytest.mark.parametrize("class_name", ["BertModel", "BertForTokenClassification", "BertForQuestionAnswering"])
def test_other_model_classes_drop_pooling_layer(class_name, train_classifier, tmp_path):
    classifier, directory = train_classifier("bert")
    inputs = encode_texts(directory)
    model = getattr(minibert, class_name).from_pretrained(directory)
    expected = classifier.snapshot().model.bert(**inputs).last_hidden_state
    assert_close(model.base_model(**inputs).last_hidden_state, expected)
    assert torch.cosine_similarity(expected[0, :1], expected[0, 1:4]).min() < 0.99
    model.save_pretrained(tmp_path)
    assert "pooling_layer" not in (tmp_path / "config.json").read_text()
    assert BertModel.from_pretrained(tmp_path).config.num_hidden_layers == 2


def test_stale_pooling_layer_key_removes_no_layer(train_classifier, tmp_path):
    classifier, _ = train_classifier("bert")
    BertModel.from_pretrained(TOY).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"minibert": {"pooling_layer": True}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    sentences = [(["a", "cat"], ["O", "B-X"])]
    tagger = Tagger.fit(sentences, tmp_path, tokenizer=classifier.tokenizer, max_steps=1, **QUIET_CPU)
    assert tagger.config.num_hidden_layers == 2


def test_pooling_layer_modified_by_transformers_keeps_logits(train_classifier, tmp_path):
    transformers = pytest.importorskip("transformers")
    _, directory = train_classifier("bert")
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    reference.bert.encoder.layer[-1].output.dense.bias.data += torch.rand(32) / 10
    reference.save_pretrained(tmp_path)
    inputs = encode_texts(directory)
    assert_close(
        BertForSequenceClassification.from_pretrained(tmp_path)(**inputs).logits, reference(**inputs).logits, 1e-4
    )
    assert BertModel.from_pretrained(tmp_path).config.num_hidden_layers == 2


@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_saved_weights_load_into_model_instance(family, train_classifier):
    classifier, directory = train_classifier(family)
    model = BertForSequenceClassification.from_pretrained(directory)
    assert_close(
        Classifier.load(directory, "cpu", model=model).decision_function(TEXTS), classifier.decision_function(TEXTS)
    )


@pytest.mark.slow
def test_onnx_export_preserves_mean_pooling_and_calibration_status(train_classifier, tmp_path, caplog):
    pytest.importorskip("onnxscript")
    classifier, directory = train_classifier("bert")
    minibert.export_onnx(directory, tmp_path / "model.onnx")
    exported = Classifier.load(tmp_path / "model.onnx")
    assert_close(exported.decision_function(TEXTS), classifier.decision_function(TEXTS), 1e-4)
    exported.predict(TEXTS, min_score=0.5)
    assert "min_score" in caplog.text
