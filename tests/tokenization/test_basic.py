"""BasicTokenizer and WordpieceTokenizer, the two stages of tokenization."""

from hypothesis import given
from hypothesis import strategies as st

from minibert import BasicTokenizer, WordpieceTokenizer


def test_basic_and_wordpiece_tokenizers_work_separately():
    assert BasicTokenizer().tokenize(" Héllo,\t世界 a\ue000b") == ["hello", ",", "世", "界", "ab"]
    assert BasicTokenizer(never_split=["C++"]).tokenize("C++ C++.") == ["C++", "c", "+", "+", "."]
    assert BasicTokenizer(tokenize_chinese_chars=False).tokenize("世界") == ["世界"]
    assert BasicTokenizer().tokenize("a\U0002b820b") == ["a", "\U0002b820", "b"]
    assert WordpieceTokenizer({"un": 0, "##able": 1, "##a": 2}).tokenize("unable unwise") == ["un", "##able", "[UNK]"]


@given(st.text("ΣσΑα'.\u0301ʰ1 ", max_size=8))
def test_final_sigma_matches_str_lower(text):
    cased_tokenizer = BasicTokenizer(do_lower_case=False)
    assert BasicTokenizer(strip_accents=False).tokenize(text) == cased_tokenizer.tokenize(text.lower())


def test_strip_accents_is_independent_of_lowercasing():
    words = [
        BasicTokenizer(lower, strip_accents=strip).tokenize("Éa\u0301")
        for lower in (True, False)
        for strip in (True, False)
    ]
    assert words == [["ea"], ["éa\u0301"], ["Ea"], ["Éa\u0301"]]
    assert BasicTokenizer(do_lower_case=False).tokenize("Éa\u0301 \uf900") == ["Éa\u0301", "\uf900"]
