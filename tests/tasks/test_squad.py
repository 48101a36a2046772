"""Reading questions from SQuAD files and tables."""

import json

import pytest

from minibert import read_squad
from tests.support.helpers import get_shared_path

QUESTION = {"question": "?", "answers": [{"text": "cat", "answer_start": 2}]}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"data": [{"paragraphs": [{"context": "a cat", "qas": [QUESTION]}]}]}),
        json.dumps({"version": 1, "data": [{"paragraphs": [{"context": "a cat", "qas": [QUESTION]}]}]}, indent=1),
        json.dumps([{"context_text": "a cat", "qas": [{"query_text": "?", "answers": ["cat"]}]}]),
        json.dumps({"context": "a cat", "question": "?", "answers": {"text": ["cat"], "answer_start": [2]}}),
        json.dumps({"data": [{"context": "a cat", **QUESTION}]}),
    ],
    ids=["squad", "indented", "cmrc", "datasets", "flat"],
)
def test_read_squad_accepts_each_layout_and_requires_answers(write_file, content):
    assert read_squad(write_file("a.json", content)) == [("?", "a cat", [("cat", 2)])]
    with pytest.raises(ValueError, match=r"a\.json, \w+ 1\b.*'answers'"):
        read_squad(write_file("a.json", content.replace("answers", "replies")))


@pytest.mark.parametrize(
    ("name", "content", "expected_answers"),
    [
        ("a.json", '{"context": "a cat",\n"question": "?", "answers": {"text": ["cat"]}}', [("cat", 2)]),
        ("a.csv", "Question,Context,Answer\n?,a cat,cat\n", [("cat", 2)]),
        ("a.json", '{"context": "a cat", "question": "?", "answers": [{"text": "", "answer_start": -1}]}', []),
        ("a.json", '{"context": "a cat", "question": "?", "is_impossible": "true"}', []),
    ],
    ids=["no-offset", "csv", "empty-answer", "is-impossible"],
)
def test_read_squad_accepts_each_answer_format(write_file, name, content, expected_answers):
    assert read_squad(write_file(name, content)) == [("?", "a cat", expected_answers)]


def test_read_squad_reads_xquad():
    assert len(read_squad(get_shared_path("data/xquad/xquad.en.json"))) == 1190
