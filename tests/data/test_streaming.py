"""Pipes and standard input, and the chunks in which they are processed."""

import json
import os
import subprocess
import sys

import pytest

from minibert.data.streaming import MAX_CHUNK_CHARACTERS, MAX_CHUNK_ROWS, iterate_available_chunks
from tests.support.helpers import parse_json_lines, run_cli


@pytest.mark.slow
@pytest.mark.parametrize(("header", "line"), [("", "good\n"), ("id,said\n", '1,"good"\n'), ("", '{"text": "good"}\n')])
def test_predict_outputs_piped_row_before_next_row_arrives(model_directory, header, line):
    command = [sys.executable, "-m", "minibert", "predict", model_directory, "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as child:
        child.stdin.write(header)
        for row_number in (1, 2):
            child.stdin.write(line)
            assert list(json.loads(child.stdout.readline()).values())[2:] == ["good", row_number]
    assert child.returncode == 0


def test_available_chunks_preserve_order_row_limit_and_errors():
    def generate_items():
        yield from range(20_000)
        raise ValueError("late")

    actual_items = []
    with pytest.raises(ValueError, match="late"):
        for chunk in iterate_available_chunks(generate_items(), lambda _: 1):
            assert len(chunk) <= MAX_CHUNK_ROWS
            actual_items += chunk
    assert actual_items == list(range(20_000))


def test_available_chunks_respect_character_limit():
    chunks = list(iterate_available_chunks(range(100), lambda _: MAX_CHUNK_CHARACTERS // 4))
    assert max(map(len, chunks)) <= 5  # the fifth item exceeds the limit
    assert [item for chunk in chunks for item in chunk] == list(range(100))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_pretrain_rejects_named_pipe(tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe")
    assert "is a pipe" in run_cli(capsys, "pretrain", "--train", tmp_path / "pipe", "--out", tmp_path / "run")[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "has_header"),
    [('Ticket,Details\n1,"it broke"\n', True), ('1,"it broke"\n', False)],
    ids=["header", "no header"],
)
def test_piped_csv_with_unknown_columns_is_not_read_as_plain_lines(model_directory, content, has_header):
    command = [sys.executable, "-m", "minibert", "predict", model_directory, "-"]
    result = subprocess.run(command, input=content, capture_output=True, text=True)
    assert result.returncode == 0
    assert [(record["row"], record["text"]) for record in parse_json_lines(result.stdout)] == [(1, "it broke")]
    assert ("there is no column 'said', so the text is column 'Details'" in result.stderr) == has_header
