"""The settings and the errors of the other model families."""

import json

import pytest
import torch

import minibert
from minibert import (
    AutoConfig,
    AutoModel,
    AutoTokenizer,
    Classifier,
    Tagger,
)
from tests.support.family_checkpoints import get_family_directory
from tests.support.helpers import TOY, copy_checkpoint


def test_unsupported_tokenizer_raises_with_cause(tmp_path, monkeypatch):
    tokenizer_json = json.loads((get_family_directory("roberta") / "tokenizer.json").read_text())
    for change, cause in ({"post_processor": None}, "lays out a pair"), ({"decoder": 3}, "cannot be read"):
        (copy_checkpoint(get_family_directory("roberta"), tmp_path) / "tokenizer.json").write_text(
            json.dumps(tokenizer_json | change)
        )
        with pytest.raises(ValueError, match=cause):
            AutoTokenizer.from_pretrained(tmp_path)
    monkeypatch.setattr("minibert.tokenization.tokenizers_backend.find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"pip install .*tokenizers"):
        AutoTokenizer.from_pretrained(get_family_directory("roberta"))
    assert AutoTokenizer.from_pretrained(get_family_directory("distilbert")).tokenize("a cat") == ["a", "cat"]


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta"])
def test_external_tagger_entities_exclude_spaces_and_commas(family, tmp_path):
    model = minibert.AutoModelForTokenClassification.from_pretrained(
        get_family_directory(family), id2label={0: "O", 1: "B-X"}
    )
    model.classifier.bias.data[1] = 99
    actual = Tagger(model, AutoTokenizer.from_pretrained(get_family_directory(family)), "cpu").tag(
        "cat,  dogs\n中国 (é)"
    )
    assert [entity.text for entity in actual] == ["cat", ",", "dogs", "中", "国", "(", "é", ")"]


def test_distilbert_config_names_load_and_save(tmp_path):
    model = AutoModel.from_pretrained(get_family_directory("distilbert"), n_layers=1, dropout=0.3)
    config = model.config
    assert (config.dim, len(model.encoder.layer), config.hidden_dropout_prob) == (16, 1, 0.3)
    config.attention_dropout = 0.0
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert (saved["n_layers"], saved["attention_dropout"], "hidden_size" in saved) == (1, 0.0, False)
    assert (
        AutoConfig.from_pretrained(copy_checkpoint(tmp_path, tmp_path / "stray", hidden_act="relu")).hidden_act
        == "gelu"
    )
    assert AutoConfig.for_model("distilbert").num_hidden_layers == 6


def test_unsupported_models_and_inputs_raise(tmp_path):
    with pytest.raises(ValueError, match="'albert', but those that load are bert, distilbert, roberta, xlm-roberta"):
        AutoModel.from_pretrained(copy_checkpoint(TOY, tmp_path, model_type="albert"))
    with pytest.raises(ValueError, match="code of its own"):
        AutoModel.from_pretrained(copy_checkpoint(TOY, tmp_path, auto_map={}), trust_remote_code=True)
    with pytest.raises(ValueError, match="roberta has no next-sentence head"):
        minibert.AutoModelForPreTraining.from_pretrained(get_family_directory("roberta"))
    with pytest.raises(ValueError, match="no trained pre_classifier"):
        Classifier.load(get_family_directory("roberta"))
    with pytest.raises(ValueError, match="limit is 64"):
        AutoModel.from_pretrained(get_family_directory("roberta"))(torch.zeros(1, 65, dtype=torch.long))
