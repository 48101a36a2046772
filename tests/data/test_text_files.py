"""Encodings and line length limits of text files."""

import json

import pytest

from minibert import read_examples
from minibert.data import text_files
from tests.data.helpers import CSV, TEXTS, read_prediction_texts


@pytest.mark.parametrize(("encoding", "line_number"), [("gbk", 7), ("utf-16", 1)])
def test_non_utf8_file_requires_encoding_option(create_file, encoding, line_number):
    path = create_file("a.csv", CSV, encoding)
    with pytest.raises(ValueError, match=rf"a\.csv, line {line_number}: .*`encoding`"):
        read_examples(path)
    assert read_examples(path, encoding=encoding).texts == TEXTS


def test_line_length_is_limited(create_file, monkeypatch):
    assert len(read_examples(create_file("a.csv", f"text,label\n{'word ' * 10**6},x\n")).texts[0]) == 5 * 10**6
    monkeypatch.setattr(text_files, "MAX_LINE_LENGTH", 1000)
    with pytest.raises(ValueError, match="line 2: longer than the limit"):
        read_examples(create_file("a.csv", f"text,label\n{'x' * 5000},x\n"))


def test_json_document_is_exempt_from_line_length_limit(create_file, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE_LENGTH", 100)
    assert read_prediction_texts(create_file("a.json", json.dumps([{"text": "a"}] * 50))) == ["a"] * 50
