"""Compare the tokenizer with the `tokenizers` library on published vocabularies."""

import sys
from functools import cache

import pytest
import regex
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from minibert import AddedToken, BertTokenizer
from tests.support.helpers import CASED, CHINESE, MULTILINGUAL, UNCASED, download_model, get_shared_path

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.live

SCRIPTS = (
    "abcABC019 \t\n.,-'#_éÉßİıǅ\u0301\u0327\u200d\u00a0\u3000\x00\x0b\x1f\x85\u2028"
    "σςΑοпПривет中国語。、カナが한국어ไทยि्कمرحبا🙂\ue000\uf900"
)
SURROGATES = range(0xD800, 0xE000)
UNASSIGNED_PLANES = range(0x40000, 0xE0000)  # they have no characters, so one vocabulary suffices
mixed_text = st.lists(
    st.text(SCRIPTS, max_size=6) | st.sampled_from(["[MASK]", "[SEP]", "unaffable", " "]), max_size=8
).map("".join)


@cache
def load_tokenizers(name):
    """Return the tokenizers of minibert and of transformers."""
    directory = download_model(name)
    return BertTokenizer.from_pretrained(directory), transformers.BertTokenizer.from_pretrained(directory)


def encode_with_reference(reference, texts):
    backend = reference.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    return [encoding.ids for encoding in backend.encode_batch_fast(texts)]


@pytest.mark.parametrize(("name", "stride"), [(UNCASED, 1), (CHINESE, 1), (CASED, 5), (MULTILINGUAL, 5)])
def test_ids_match_on_shared_data(name, stride):
    """Every line is compared with and without lowercasing. The two other vocabularies get a sample of the lines."""
    files = [path for path in sorted(get_shared_path("data").rglob("*")) if path.is_file()]
    texts = [line for path in files for line in path.read_text(encoding="utf-8").split("\n")[::stride]]
    tokenizer, reference = load_tokenizers(name)
    assert len(files) > 50  # the directory is not empty
    for start in range(0, len(texts), 20_000):
        batch = texts[start : start + 20_000]
        for text, actual, expected in zip(
            batch, tokenizer(batch).input_ids, encode_with_reference(reference, batch), strict=True
        ):
            assert actual == expected, text


@cache
def find_differing_characters(name):
    """Return every code point that is tokenized differently, alone or inside a word."""
    tokenizer, reference = load_tokenizers(name)
    skipped_codes = () if name == UNCASED else UNASSIGNED_PLANES
    codes = (code for code in range(sys.maxunicode + 1) if code not in SURROGATES and code not in skipped_codes)
    characters = list(map(chr, codes))
    differing_characters = set()
    for start in range(0, len(characters), 64 * 1024):
        blocks = [characters[index : index + 64] for index in range(start, min(start + 64 * 1024, len(characters)), 64)]
        for _ in range(2):  # by blocks, then one by one within those that differ
            texts = [" ".join(f"a{char}b {char}" for char in block) for block in blocks]
            rows = zip(blocks, tokenizer(texts).input_ids, encode_with_reference(reference, texts), strict=True)
            blocks = [[char] for block, actual, expected in rows if actual != expected for char in block]
        differing_characters |= {char for (char,) in blocks}
    return differing_characters


@pytest.mark.parametrize("name", [UNCASED, CASED, CHINESE])
def test_code_points_differ_only_by_documented_rules(name):
    chinese_extension_e = {chr(code) for code in range(0x2B820, 0x2B920)}
    other_characters = find_differing_characters(name) - chinese_extension_e
    assert chinese_extension_e <= find_differing_characters(name)
    assert len(other_characters) < 800
    assert other_characters.isdisjoint("".join(load_tokenizers(name)[0].vocab))
    recategorized = "\u166d\u1734\u1885\u1886\ua9bd\U000111c9\U0001171e\U00011938"
    assert not [
        ascii(char)
        for char in other_characters
        if not regex.match(r"[\p{Mn}\p{P}\p{Cf}]", char) and char not in recategorized
    ]


def assert_same_encoding(name, *texts, **options):
    actual, expected = (
        tokenizer(*texts, return_offsets_mapping=True, **options) for tokenizer in load_tokenizers(name)
    )
    assert dict(actual) == dict(expected)
    for row_index in range(len(actual["input_ids"])):
        assert (actual.word_ids(row_index), actual.sequence_ids(row_index)) == (
            expected.word_ids(row_index),
            expected.sequence_ids(row_index),
        )


@pytest.mark.parametrize("name", [UNCASED, CASED, CHINESE])
@settings(max_examples=300)
@given(st.lists(mixed_text, min_size=1, max_size=3))
def test_ids_and_offsets_match_on_mixed_scripts(name, texts):
    assert_same_encoding(name, texts)
    assert_same_encoding(name, [texts], is_split_into_words=True)


@settings(max_examples=300)
@given(
    st.integers(0, 14),
    st.integers(0, 14),
    st.integers(7, 16),
    st.sampled_from([True, "only_first", "only_second"]),
    st.integers(0, 1),
)
def test_truncation_and_overflow_match(first, second, limit, strategy, stride):
    untruncated_length = {"only_first": second, "only_second": first}.get(strategy, 0)
    assume(limit - 3 - untruncated_length > stride)
    texts = [" ".join("abcdefghijklmn"[:first])], [" ".join("nmlkjihgfedcba"[:second])]
    options = {"truncation": strategy, "max_length": limit, "stride": stride, "padding": True}
    assert_same_encoding(UNCASED, *texts, **options, return_special_tokens_mask=True)
    if strategy is not True:
        assert_same_encoding(UNCASED, *texts, **options, return_overflowing_tokens=True)


def test_added_tokens_match_after_loading_in_transformers(tmp_path):
    tokenizer = BertTokenizer.from_pretrained(download_model(UNCASED))
    tokenizer.add_tokens(["covid", "COVID-19", "new york", "中国", AddedToken("ing", single_word=True)])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<E1>"]})
    tokenizer.save_pretrained(tmp_path)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    texts = ["Covid-19 xcovidy covid - 19", "in New York<E1> <e1>", "我是中国人", "zzing ing, _ing ing_"]
    assert dict(tokenizer(texts, return_offsets_mapping=True)) == dict(reference(texts, return_offsets_mapping=True))
    reference.save_pretrained(tmp_path / "resaved")
    assert BertTokenizer.from_pretrained(tmp_path / "resaved")(texts) == tokenizer(texts)


def test_chinese_vocabulary_survives_save(tmp_path):
    tokenizer = load_tokenizers(CHINESE)[0]
    assert len(tokenizer) == 21_128
    assert tokenizer.convert_ids_to_tokens(343) == "\u2028"
    assert tokenizer.tokenize("NBA") == ["[UNK]"]
    tokenizer.save_pretrained(tmp_path)
    assert (tmp_path / "vocab.txt").read_bytes() == (download_model(CHINESE) / "vocab.txt").read_bytes()
