"""Training a WordPiece vocabulary."""

from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minibert import BertTokenizer, train_tokenizer
from tests.support.helpers import FIXTURES, ROOT

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def list_tokens(tokenizer):
    return tokenizer.convert_ids_to_tokens(range(len(tokenizer)))


def merge_by_recounting(words, alphabet):
    """A slow reference that counts all pairs again after every merge."""
    pieces = list(alphabet)
    splits = [[word[0], *("##" + character for character in word[1:])] for word in words]
    while counts := Counter(pair for split in splits for pair in pairwise(split)):
        left, right = min(counts, key=lambda pair: (-counts[pair], pieces.index(pair[0]), pieces.index(pair[1])))
        pieces = list(dict.fromkeys([*pieces, left + right[2:]]))
        for split in splits:
            for index in range(len(split)):
                if split[index : index + 2] == [left, right]:
                    split[index : index + 2] = [left + right[2:]]
    return pieces


@settings(max_examples=60)
@given(st.lists(st.text("abc", min_size=1, max_size=9), min_size=1, max_size=25))
def test_pieces_match_reference_that_recounts_pairs(words):
    alphabet = sorted(prefix + character for character in set("".join(words)) for prefix in ("", "##"))
    assert list_tokens(train_tokenizer(words, 1000)) == SPECIAL_TOKENS + merge_by_recounting(words, alphabet)


@settings(max_examples=40)
@given(st.lists(st.text("aBßİéЖ한か中.#€\u0301\u200b\xa0\n 😀", max_size=20), max_size=6), st.booleans())
def test_vocabulary_covers_its_characters_in_any_order(texts, do_lower_case):
    texts = [*texts, "a"]
    tokenizer = train_tokenizer(texts, 1000, do_lower_case)
    assert "[UNK]" not in tokenizer.tokenize(" ".join(texts + [text[::-1] for text in texts]))


def test_result_does_not_depend_on_order_batches_or_blocks(monkeypatch):
    lines = (ROOT / "examples" / "sample.tsv").read_text(encoding="utf-8").splitlines()
    expected = list_tokens(train_tokenizer(lines, 500))
    monkeypatch.setattr("minibert.tokenization.wordpiece_backend.BLOCK_CHARACTERS", 200)
    monkeypatch.setattr("minibert.tokenization.training._MAX_CHUNKS", 50)
    batches = (lines[start : start + 7][::-1] for start in reversed(range(0, len(lines), 7)))
    assert len(expected) == 500
    assert list_tokens(train_tokenizer(batches, 500)) == expected


def test_discarded_rare_words_keep_their_characters(monkeypatch):
    monkeypatch.setattr("minibert.tokenization.training.MAX_WORDS", 1)
    assert train_tokenizer(["ab ab cd ef"], 100).tokenize("ab cd") == ["ab", "c", "##d"]


def test_chinese_characters_and_punctuation_have_no_continuation_pieces():
    assert list_tokens(train_tokenizer(["中文，a [SEP]"], 100))[5:] == ["##a", "a", "中", "文", "，"]


def test_small_vocabulary_keeps_frequent_characters_and_warns(caplog):
    assert train_tokenizer(["中中中文文字"], 7).tokenize("中文字") == ["中", "文", "[UNK]"]
    assert "need 8 tokens" in caplog.text


def test_new_tokenizer_keeps_settings_and_special_tokens(tmp_path):
    old = BertTokenizer(["<unk>"], False, unk_token="<unk>", model_max_length=77, additional_special_tokens=["[URL]"])
    old.add_tokens("ordinary")
    old.train_new_from_iterator(["Émile [URL] Émile"], 100).save_pretrained(tmp_path)
    new = BertTokenizer.from_pretrained(tmp_path)
    assert new.tokenize("Émile[URL] U ordinary") == ["Émile", "[URL]", "<unk>", "<unk>"]
    assert new.model_max_length == 77
    assert new.pad_token_id == 0


@pytest.mark.parametrize(
    ("texts", "vocab_size", "error_type", "message"),
    [
        ("one text", 100, TypeError, "iterable of texts"),
        (["a", None], 100, ValueError, "item 1"),
        ([{"text": "a"}], 100, ValueError, "item 0"),
        ([" ", ""], 100, ValueError, "no words"),
        (["a"], 5, ValueError, "vocab_size"),
    ],
)
def test_invalid_input_raises(texts, vocab_size, error_type, message):
    with pytest.raises(error_type, match=message):
        train_tokenizer(texts, vocab_size)


def test_other_vocabulary_types_cannot_be_trained():
    pytest.importorskip("tokenizers")
    with pytest.raises(ValueError, match="only a WordPiece"):
        BertTokenizer.from_pretrained(FIXTURES / "families" / "roberta").train_new_from_iterator(["a"], 100)
