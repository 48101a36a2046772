"""Sentence embeddings and sentence-transformers directories."""

import json

import pytest
from torch.nn import functional as F

from minibert import BertForSequenceClassification, BertModel, Embedder, convert
from tests.support.helpers import TOY, assert_close, copy_checkpoint, generate_reviews, parse_json_lines, run_cli

TEXTS, _ = generate_reviews(30)


def create_sentence_encoder(directory, module_names=("Transformer", "Pooling", "Normalize")):
    """Write a sentence-transformers directory with CLS pooling and a maximum length of 4."""
    copy_checkpoint(TOY, directory)
    modules = [{"type": f"sentence_transformers.models.{name}", "path": "pool"} for name in module_names]
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "sentence_bert_config.json").write_text('{"max_seq_length": 4}')
    (directory / "pool").mkdir()
    pooling_config = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (directory / "pool" / "config.json").write_text(json.dumps(pooling_config))
    return directory


def test_embed_defaults_to_mean_pooling(run_padded_model):
    inputs, outputs = run_padded_model(BertModel, TEXTS)
    mask = inputs.attention_mask[..., None]
    assert_close(Embedder.load(TOY, "cpu").embed(TEXTS), (outputs.last_hidden_state * mask).sum(1) / mask.sum(1))


def test_embed_command_applies_pooling_option(run_padded_model, capsys):
    _, outputs = run_padded_model(BertModel, TEXTS)
    _, output, _ = run_cli(capsys, "embed", TOY, "--text", TEXTS[0], "--pooling", "cls", "--device", "cpu")
    assert_close(parse_json_lines(output)[0]["embedding"], outputs.last_hidden_state[0, 0])


def test_embedder_applies_sentence_transformers_settings(run_padded_model, tmp_path):
    _, outputs = run_padded_model(BertModel, ["a cat"])
    actual = Embedder.load(create_sentence_encoder(tmp_path), "cpu").embed("a cat was good")
    assert_close(actual, F.normalize(outputs.last_hidden_state[:, 0])[0])


def test_save_and_convert_preserve_sentence_transformers_settings(tmp_path):
    source = create_sentence_encoder(tmp_path / "source")
    expected = Embedder.load(source).embed(TEXTS)
    Embedder.load(source).save(tmp_path / "saved")
    assert_close(Embedder.load(tmp_path / "saved").embed(TEXTS), expected)
    convert(source, tmp_path / "converted")
    assert_close(Embedder.load(tmp_path / "converted").embed(TEXTS), expected)


def test_load_raises_for_unsupported_sentence_transformers_module(tmp_path):
    create_sentence_encoder(tmp_path, ("Transformer", "Pooling", "Normalize", "CNN"))
    with pytest.raises(ValueError, match="CNN"):
        Embedder.load(tmp_path)


def test_load_warns_only_for_model_that_was_trained_for_another_task(tmp_path, caplog):
    Embedder.load(TOY).save(tmp_path / "encoder")
    Embedder.load(tmp_path / "encoder")
    assert not caplog.text
    BertForSequenceClassification.from_pretrained(TOY).save_pretrained(copy_checkpoint(TOY, tmp_path / "classifier"))
    Embedder.load(tmp_path / "classifier")
    assert "not trained for embeddings" in caplog.text
