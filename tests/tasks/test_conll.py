"""Reading tagged sentences from CoNLL files and tables."""

import json

import pytest

from minibert import read_conll
from tests.support.helpers import get_shared_path

WORDS = ["Anna", "left"]
TAGS = ["B-PER", "O"]
SENTENCES = [(WORDS, TAGS)]


@pytest.mark.parametrize(
    "content",
    [
        "-DOCSTART- X O\r\n\r\n# id 1\nAnna N B-PER\nleft V O\n\t\n",
        "# doc1\nAnna B-PER\nleft O\n",
        "# id 17\nAnna NNP B-PER\nleft VBD O\n\n# id 18\n",
        "# id 1\tdomain=en\nAnna _ _ B-PER\nleft _ _ O",
        "word\ttag\nAnna\tB-PER\nleft\tO\n",
        "Token NER POS\n\nAnna B-PER N\nleft O V\n",
        "#\thttp://source\t[2009]\n1\tAnna\tB-PER\t-\t-\n2\tleft\tO\t-\t-\n",
        "# text = x\n1-2\tAl\t_\t_{0}1\tAnna\ta\tB-PER{0}1.1\tx\t_\t_{0}2\tleft\tl\tO{0}".format("\t_" * 6 + "\n"),
    ],
    ids=range(8),
)
def test_read_conll_skips_comments_headers_and_ranges(write_file, content):
    assert read_conll(write_file("a.conll", content)) == SENTENCES


@pytest.mark.parametrize("delimiter", [" ", "\t"])
def test_read_conll_accepts_hash_and_space_as_words(write_file, delimiter):
    words = ["#", "#nyc", " ", "\u3000", "到"]
    tags = ["O", "B-LOC", "O", "O", "O"]
    lines = "".join(f"{word}{delimiter}{tag}\n" for word, tag in zip(words, tags, strict=True))
    assert read_conll(write_file("a.conll", f"{lines}\n#rare{delimiter}B-X\n")) == [(words, tags), (["#rare"], ["B-X"])]


def test_read_conll_raises_for_missing_column(write_file):
    with pytest.raises(ValueError, match=r"line 2\b.*\b2 columns"):
        read_conll(write_file("a.conll", "a\tO\nb\n"))


def test_read_conll_accepts_tags_before_words(write_file):
    assert read_conll(write_file("a.conll", "B-PER\tAnna\nO\tleft\n")) == SENTENCES


@pytest.mark.parametrize("header", ["", "sentence_id\twords\tlabels\n"])
def test_read_conll_groups_words_by_sentence_id(write_file, header):
    lines = "0\tAnna\tB-PER\n0\tleft\tO\n1\tAnna\tB-PER\n1\tleft\tO\n"
    assert read_conll(write_file("a.conll", header + lines)) == SENTENCES * 2


@pytest.mark.parametrize(
    "record", [{"words": WORDS, "tags": TAGS}, {"tokens": WORDS, "pos_tags": ["N", "V"], "ner_labels": TAGS}]
)
def test_read_conll_reads_json_lines(write_file, record):
    assert read_conll(write_file("a.jsonl", json.dumps(record))) == SENTENCES


def test_read_conll_drops_sentences_with_missing_tags(write_file, caplog):
    records = [{"tokens": WORDS, "tags": tags} for tags in (TAGS, [-1, -1], [None, None], [-100, 0])]
    assert read_conll(write_file("a.json", json.dumps(records))) == SENTENCES
    assert "3 of 4" in caplog.text


def test_read_conll_reads_wnut17():
    dev, test, train = (read_conll(path) for path in sorted(get_shared_path("data/wnut17").iterdir()))
    assert [len(dev), len(test), len(train)] == [1009, 1287, 3394]
    assert sum(len(words) for words, _ in train) == 62_730
