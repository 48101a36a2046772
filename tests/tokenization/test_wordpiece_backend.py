"""The cached and vectorized encoders give the same tokens as the plain one."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from minibert import AddedToken, BertTokenizer
from minibert.tokenization import cache
from tests.support.helpers import TOY


@given(
    st.lists(st.text() | st.sampled_from(["[MASK]", "un", "able", " ", "中国", "好。", "covid-19"]), max_size=8).map(
        "".join
    )
)
@pytest.mark.slow
def test_all_encoding_paths_give_same_tokens(text):
    tokenizer = BertTokenizer.from_pretrained(TOY)
    for _ in range(2):
        backend = tokenizer.backend
        ids = backend.encode_text(text)
        spans = backend.compute_spans(text)
        assert len(spans) == len(ids)
        assert all(0 <= span.start < span.end <= len(text) for span in spans)
        assert sorted(spans, key=lambda span: span.start) == spans
        flat_ids, lengths = backend.encode_flat([text, "中国人", text] * 40)
        assert flat_ids.tolist() == (ids + backend.encode_text("中国人") + ids) * 40
        assert lengths.tolist() == [len(ids), 3, len(ids)] * 40
        tokenizer.add_tokens("covid-19")


WORD_STRATEGY = st.text("abcefABCÉéİ1\0\x1c\xff\u212a", min_size=1, max_size=10)


@given(
    st.lists(WORD_STRATEGY, min_size=1, max_size=12), st.lists(WORD_STRATEGY, max_size=2), st.booleans(), st.booleans()
)
def test_vectorized_encoder_matches_encode_text(words, added, lower_case, normalized):
    vocab = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "k", "##a", *words, *map(str.lower, words)])
    tokenizer = BertTokenizer(list(vocab), do_lower_case=lower_case)
    tokenizer.add_tokens([AddedToken(token, normalized=normalized) for token in added])
    texts = [f"{word} {word.upper()},{word[:8]} {word}a {word[1:]} {''.join(added)}{word}" for word in words]
    assume(tokenizer.backend.vectorized_encoder)
    flat_ids, _ = tokenizer.backend.vectorized_encoder.encode_flat(texts)
    assert flat_ids.tolist() == [token for text in texts for token in tokenizer.backend.encode_text(text)]


def test_caches_are_bounded(tokenizer, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 50)
    assert len(tokenizer.tokenize(" ".join(map(str, range(100, 1000))) + " " + "z" * 10**6)) == 2701
    for id_cache in (tokenizer.backend.word_ids, tokenizer.backend.chunk_ids):
        assert len(id_cache) <= 50
        assert max(map(len, id_cache)) <= cache.MAX_KEY_LENGTH
