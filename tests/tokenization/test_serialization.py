"""Reading and writing vocabulary files."""

from minibert import BertTokenizer
from tests.support.helpers import copy_checkpoint


def test_only_newline_ends_vocabulary_line(tmp_path):
    content = "[PAD]\n[UNK]\n\u2028\n##\u2028\n\x85\nb\n[CLS]\n[SEP]\n[MASK]\n".encode()
    for file_content in (content, content.replace(b"\n", b"\r\n"), b"\xef\xbb\xbf" + content, content[:-1]):
        (tmp_path / "vocab.txt").write_bytes(file_content)
        tokenizer = BertTokenizer(tmp_path / "vocab.txt")
        tokenizer.save_pretrained(tmp_path / "saved")
        assert tokenizer.vocab["b"] == 5
        assert (tmp_path / "saved" / "vocab.txt").read_bytes() == content


def test_do_lower_case_is_inferred_from_vocabulary(tmp_path):
    (tmp_path / "vocab.txt").write_text("[UNK]\nThe\nthe\n")
    assert BertTokenizer.from_pretrained(tmp_path).tokenize("The the") == ["The", "the"]
    (tmp_path / "vocab.txt").write_text("[UNK]\n<S>\nthe\n")
    assert BertTokenizer.from_pretrained(tmp_path).tokenize("The") == ["the"]


def test_vocabulary_loads_from_tokenizer_json(tokenizer, tmp_path):
    tokenizer.add_tokens("covid")
    tokenizer.do_lower_case = False
    tokenizer.save_pretrained(tmp_path / "complete")
    loaded = BertTokenizer.from_pretrained(
        copy_checkpoint(tmp_path / "complete", tmp_path / "json_only", ["vocab.txt", "*config.json"])
    )
    assert loaded.vocab == tokenizer.vocab
    assert loaded.tokenize("A covid a") == ["[UNK]", "covid", "a"]
