"""Saving and loading subclasses and modified models."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import minibert
from minibert import BertForSequenceClassification, BertModel, Classifier
from tests.support.helpers import (
    TOY,
    assert_close,
    copy_checkpoint,
    generate_reviews,
    load_reference,
    load_weights,
    parse_json_lines,
    run_cli,
)
from tests.support.model_changes import CHANGES, get_layer

TEXTS = generate_reviews(40)[0] * 8

INPUTS = load_reference("inputs")


class Gated(minibert.BertPreTrainedModel):
    def __init__(self, config, width=4):
        super().__init__(config)
        self.bert = BertModel(config)
        get_layer(self).gate = nn.Linear(config.hidden_size, width)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.constant_(module.weight, 0.25)

    def forward(self, input_ids, attention_mask):
        return self.classifier(self.bert(input_ids, attention_mask).last_hidden_state[:, 1])


def test_subclass_initializes_and_logs_new_parameters(caplog):
    model = Gated.from_pretrained(TOY, width=7, num_labels=5)
    assert get_layer(model).gate.weight.shape == (7, 32)
    assert model.classifier.weight.shape == (5, 32)
    assert (get_layer(model).gate.weight == 0.25).all()
    assert (model.classifier.weight == 0.25).all()
    assert len(caplog.records) == 1
    assert "bert.encoder.layer.0.gate, classifier" in caplog.text
    model.post_init()
    assert_close(model.bert(**INPUTS)[0], load_reference("BertModel/out")["last_hidden_state"])
    assert (Gated(model.config).bert.pooler.dense.weight == 0.25).all()
    with pytest.raises(TypeError, match="widht"):
        Gated.from_pretrained(TOY, widht=7)


def test_load_raises_for_custom_class_without_model_class(tmp_path, capsys):
    model = Gated.from_pretrained(TOY, width=7)
    model.save_pretrained(copy_checkpoint(TOY, tmp_path))
    with pytest.raises(ValueError, match=r"saved by the class Gated.*model_class="):
        Classifier.load(tmp_path)
    assert "Gated" in run_cli(capsys, "convert", tmp_path, "--out", tmp_path / "converted")[2]
    classifier = Classifier.load(tmp_path, "cpu", model_class=Gated)
    inputs = classifier.tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert_close(classifier.decision_function(TEXTS), model(inputs.input_ids, inputs.attention_mask))


@pytest.mark.parametrize("change", ["an attention subclass", "another activation"])
def test_load_raises_for_replaced_module_without_model(tmp_path, change):
    changed = Classifier.load(TOY, "cpu")
    CHANGES[change](changed.model)
    changed.save(tmp_path)
    for attempt in (
        Classifier.load,
        BertModel.from_pretrained,
        lambda directory: Classifier.fit(*generate_reviews(20), directory, quiet=True),
    ):
        with pytest.raises(ValueError, match=r"saved with (ScaledAttention|ReLU) as bert"):
            attempt(tmp_path)
    model = BertForSequenceClassification.from_pretrained(tmp_path, ignore_custom_modules=True)
    CHANGES[change](model)
    assert_close(
        Classifier.load(tmp_path, "cpu", model=model).decision_function(TEXTS), changed.decision_function(TEXTS)
    )


def test_load_raises_for_unused_encoder_tensor_unless_dropped_explicitly(tmp_path):
    extra = {"bert.embeddings.task_type_embeddings.weight": torch.ones(3, 32)}
    save_file(load_weights(TOY) | extra, copy_checkpoint(TOY, tmp_path / "ernie") / "model.safetensors")
    with pytest.raises(ValueError, match=r"no parameter for bert\.embeddings\.task_type_embeddings\.weight"):
        BertModel.from_pretrained(tmp_path / "ernie")
    with pytest.raises(ValueError, match=r"no parameter for bert\.encoder\.layer\.1\."):
        BertModel.from_pretrained(copy_checkpoint(TOY, tmp_path / "short", num_hidden_layers=1))
    config = minibert.BertConfig.from_pretrained(TOY, num_hidden_layers=1)
    for options in ({"num_hidden_layers": 1}, {"config": config}):
        assert_close(
            BertModel.from_pretrained(TOY, **options)(**INPUTS)[0], load_reference("BertModel/out")["hidden_states"][1]
        )

    class WithoutTasks(BertModel):
        _keys_to_ignore_on_load_unexpected = ("task_type",)

    assert_close(
        WithoutTasks.from_pretrained(tmp_path / "ernie")(**INPUTS)[0], BertModel.from_pretrained(TOY)(**INPUTS)[0]
    )


def test_model_with_removed_layers_reloads(tmp_path):
    model = BertModel.from_pretrained(TOY)
    model.encoder.layer = model.encoder.layer[:1]
    model.save_pretrained(tmp_path)
    assert_close(BertModel.from_pretrained(tmp_path)(**INPUTS)[0], load_reference("BertModel/out")["hidden_states"][1])


def test_checkpoint_with_fc_head_loads_as_classifier(tmp_path, capsys):
    bert = BertModel.from_pretrained(TOY)
    head = nn.Linear(32, 10)
    directory = copy_checkpoint(TOY, tmp_path, ["model.safetensors"])
    (directory / "config.json").write_text(
        bert.config.to_json_string().replace("id2label", "unused").replace("label2id", "unused_too")
    )
    torch.save(nn.ModuleDict({"bert": bert, "fc": head}).state_dict(), directory / "bert.ckpt")
    classifier = Classifier.load(directory / "bert.ckpt", "cpu")
    expected = head(bert(**classifier.tokenizer(TEXTS, padding=True, return_tensors="pt")).pooler_output)
    assert_close(classifier.decision_function(TEXTS), expected)
    assert_close(
        parse_json_lines(run_cli(capsys, "predict", directory, "--text", TEXTS[0])[1])[0]["score"],
        expected[0].softmax(0).max(),
    )
    torch.save(nn.ModuleDict({"bert": bert, "fc": head, "conv": nn.Linear(2, 2)}).state_dict(), directory / "bert.ckpt")
    with pytest.raises(ValueError, match="which no head of minibert has"):
        Classifier.load(directory)
