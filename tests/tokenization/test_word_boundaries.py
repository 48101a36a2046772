"""Prefix spaces and token types of the tokenizers of other model families."""

import json

import pytest
import torch

from minibert import AutoTokenizer, BertConfig, BertForSequenceClassification, Classifier
from tests.support.helpers import FIXTURES, TOY, copy_checkpoint

pytest.importorskip("tokenizers")
FAMILIES = FIXTURES / "families"


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta"])
@pytest.mark.slow
def test_presplit_words_keep_their_boundaries(family):
    transformers = pytest.importorskip("transformers")
    options = {"is_split_into_words": True, "return_offsets_mapping": True}
    words = ["the", "catty", "was", "good"]
    expected = transformers.AutoTokenizer.from_pretrained(FAMILIES / family, add_prefix_space=True)(words, **options)
    tokenizer = AutoTokenizer.from_pretrained(FAMILIES / family, add_prefix_space=False)
    actual = tokenizer(words, **options)
    assert dict(actual) == dict(expected)
    assert actual.word_ids() == expected.word_ids()
    tokenizer.add_tokens(["zebra"])
    assert len(tokenizer) - 1 in tokenizer.encode(["zebra"], is_split_into_words=True)


@pytest.mark.parametrize("add_prefix_space", [False, True])
@pytest.mark.slow
def test_xlm_roberta_prefix_space_matches_transformers(tmp_path, add_prefix_space):
    transformers = pytest.importorskip("transformers", minversion="5")  # version 4 gives other ids for False
    path = FAMILIES / "xlm-roberta"
    expected = transformers.AutoTokenizer.from_pretrained(path, add_prefix_space=add_prefix_space).encode("the cat")
    tokenizer = AutoTokenizer.from_pretrained(path, add_prefix_space=add_prefix_space)
    tokenizer.save_pretrained(tmp_path)
    assert tokenizer.encode("the cat") == expected
    assert AutoTokenizer.from_pretrained(tmp_path).encode("the cat") == expected


def test_model_with_one_token_type_reads_pairs(tmp_path):
    copy_checkpoint(TOY, tmp_path, without=["model.safetensors"])
    config = json.loads((TOY / "config.json").read_text()) | {"type_vocab_size": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = BertForSequenceClassification(BertConfig.from_pretrained(tmp_path)).eval()
    model.save_pretrained(tmp_path)
    input_ids = AutoTokenizer.from_pretrained(TOY)("a cat", "the dog", return_tensors="pt")["input_ids"]
    expected = model(input_ids, token_type_ids=torch.zeros_like(input_ids)).logits.softmax(-1).detach().numpy()
    assert Classifier.load(tmp_path).predict_proba([("a cat", "the dog")]) == pytest.approx(expected, abs=1e-5)
