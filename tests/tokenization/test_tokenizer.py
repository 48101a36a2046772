"""Expected values are transformers' (fixtures/encodings.json) or follow from BERT's published rules."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from minibert import AddedToken, BertTokenizer
from tests.support.helpers import FIXTURES, TOY

RECORDED = json.loads((FIXTURES / "encodings.json").read_text())


def get_offsets(tokenizer, text):
    return tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]


@pytest.mark.parametrize("case", RECORDED["cases"])
def test_encodings_match_transformers(tokenizer, case):
    encoded = tokenizer(RECORDED["texts"], return_offsets_mapping=True, **case["options"])
    assert json.loads(json.dumps(encoded)) == case["encoded"]
    assert [encoded.word_ids(index) for index in range(len(encoded.input_ids))] == case["word_ids"]


def test_decoding_matches_transformers(tokenizer):
    assert tokenizer.batch_decode(tokenizer(RECORDED["texts"]).input_ids) == RECORDED["decoded"]
    batch = tokenizer(["Unable, good!", "a"], padding=True, return_tensors="pt").input_ids
    assert tokenizer.batch_decode(batch, skip_special_tokens=True) == ["unable, good!", "a"]


def test_unencodable_or_long_word_becomes_unk(tokenizer):
    assert tokenizer.tokenize("a \ud800 b") == ["a", "[UNK]", "b"]
    assert len(tokenizer.tokenize("x" * 100)) == 100
    assert tokenizer.tokenize("x" * 101) == ["[UNK]"]


def test_never_split_and_no_basic_tokenize():
    vocab = ["[UNK]", "C++", "c", "+", "a", "##.", "##b", "b", "."]
    tokenizer = BertTokenizer(vocab, do_lower_case=True, never_split=["C++", "A.b"])
    assert tokenizer.tokenize("C++\tc+ A.b") == ["C++", "c", "+", "[UNK]"]
    assert get_offsets(tokenizer, "C++\tc+") == [(0, 3), (4, 5), (5, 6)]
    assert BertTokenizer(vocab, do_basic_tokenize=False).tokenize("a.b A") == ["a", "##.", "##b", "[UNK]"]


def test_split_special_tokens_is_applied_and_saved(tokenizer, tmp_path):
    assert tokenizer.tokenize("a[SEP]") == ["a", "[SEP]"]
    tokenizer.split_special_tokens = True
    tokenizer.save_pretrained(tmp_path)
    for variant in (tokenizer, BertTokenizer.from_pretrained(tmp_path)):
        assert variant.tokenize("a[SEP]") == ["a", "[", "s", "##e", "##p", "]"]


def test_offsets_refer_to_original_text(tokenizer):
    text = "Zoë likes crème [MASK]."
    assert get_offsets(tokenizer, text) == [(0, 3), (4, 9), (10, 12), (12, 15), (16, 22), (22, 23)]
    assert get_offsets(tokenizer, "한국 ok") == [(0, 1)] * 3 + [(1, 2)] * 3 + [(3, 5)]
    encoded = tokenizer(text)
    assert text[slice(*encoded.token_to_chars(1))] == "Zoë"
    assert encoded.token_to_chars(0) is None
    assert (encoded.char_to_token(13), encoded.word_to_tokens(2), encoded.token_to_word(0, 4)) == (4, (3, 5), 2)


def test_added_tokens_survive_save_and_pickle(tokenizer, tmp_path):
    assert tokenizer.tokenize("covid-19") != ["covid-19"]
    assert tokenizer.add_tokens(["covid", "covid-19", "New York", AddedToken("ab", single_word=True), "good"]) == 4
    assert tokenizer.add_special_tokens({"additional_special_tokens": ["<E>"]}) == 1
    tokenizer.save_pretrained(tmp_path)
    for variant in (tokenizer, BertTokenizer.from_pretrained(tmp_path), pickle.loads(pickle.dumps(tokenizer))):
        assert variant.tokenize("COVID-19 covid - 1 new york<E>") == ["covid-19", "covid", "-", "1", "New York", "<E>"]
        assert variant.tokenize("ab, abc") == ["ab", ",", "a", "##b", "##c"]
        assert get_offsets(variant, "É COVID-19") == [(0, 1), (2, 10)]
        assert variant.decode(variant.encode("a <E>"), skip_special_tokens=True) == "a"


def test_many_added_tokens_match_longest_first(tokenizer):
    tokenizer.add_tokens([f"w{index}x" for index in range(50_000)])
    assert tokenizer.tokenize("w49999x aw7x") == ["w49999x", "a", "w7x"]
    tokenizer.add_tokens("w7xx")
    assert tokenizer.tokenize("w7xx w7x") == ["w7xx", "w7x"]


def test_special_tokens_mask_includes_sep_in_text(tokenizer):
    assert tokenizer("a [SEP] ☃", return_special_tokens_mask=True).special_tokens_mask == [1, 0, 1, 0, 1]


def test_empty_second_text_is_encoded_equally_alone_and_in_batch(tokenizer):
    assert tokenizer("a", "").tokens() == tokenizer(["a"], [""]).tokens() == tokenizer([("a", "")]).tokens()
    assert tokenizer("a", "").token_type_ids == [0, 0, 0, 1]


def test_blank_missing_and_array_inputs(tokenizer):
    assert tokenizer(" \n").tokens() == ["[CLS]", "[SEP]"]
    for missing in (None, float("nan")):
        with pytest.raises(ValueError, match="row 1 "):
            tokenizer(["a", missing])
    for create_sequence in (tuple, np.array, lambda texts: pd.Series(texts, index=[7, 3])):
        assert tokenizer(create_sequence(["a b", "c"])) == tokenizer(["a b", "c"])


def test_pre_split_words_padding_and_pickling(tokenizer):
    encoded = tokenizer([["Unable", "a,b"], ["ok"]], is_split_into_words=True, padding=True, padding_side="left")
    assert encoded.word_ids(0) == [None, 0, 0, 1, 1, 1, None]
    assert encoded.word_ids(1) == [None] * 5 + [0, None]
    assert pickle.loads(pickle.dumps(encoded)) == encoded
    assert encoded.word_to_chars(0, 0).end == 6
    padded = tokenizer.pad(
        [{**tokenizer(text), "labels": 1} for text in ("a b", "c")], pad_to_multiple_of=8, return_tensors="pt"
    )
    assert padded.attention_mask.sum(1).tolist() == [4, 3]
    assert padded.input_ids.shape == (2, 8)
    assert padded.labels.shape == (2,)
    with pytest.raises(ValueError, match="padding=True"):
        tokenizer(["a b", "c"], return_tensors="pt")


@pytest.mark.slow
def test_tokenizer_imports_neither_torch_nor_reference_libraries():
    code = f"import sys, minibert; minibert.BertTokenizer.from_pretrained({str(TOY)!r})('a'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "regex" in loaded
    assert not {"torch", "transformers", "tokenizers", "huggingface_hub"} & set(loaded)
