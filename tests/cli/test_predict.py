"""The prediction commands and their output formats."""

import csv
import io
import json
import subprocess
import sys

import pytest

from tests.support.helpers import FIXTURES, TOY, generate_reviews, parse_json_lines, run_cli


def test_predict_lists_top_k_classes(run_directory, capsys):
    _, output, _ = run_cli(capsys, "predict", run_directory, "--text", "a good film", "--top-k", 2)
    (record,) = parse_json_lines(output)
    assert [entry["label"] for entry in record["top"]] == ["好", "坏"]
    assert record["score"] == record["top"][0]["score"]


def test_predict_prints_table(run_directory, capsys):
    _, output, _ = run_cli(capsys, "predict", run_directory, "--text", "bad", "--format", "table")
    assert output.split()[:4] == ["label", "score", "text", "坏"]


@pytest.mark.slow
def test_predict_preserves_order_of_standard_input(run_directory):
    lines = ["the film was good", "", "the film was bad"] * 3000
    command = [sys.executable, "-m", "minibert", "predict", run_directory, "-"]
    process = subprocess.run(command, input="\n".join(lines), capture_output=True, encoding="utf-8", check=True)
    records = parse_json_lines(process.stdout)
    assert [record["text"] for record in records] == lines
    assert not process.stderr
    assert {record["label"] for record in records[::3]} == {"好"}
    assert {record["label"] for record in records[2::3]} == {"坏"}


def test_predict_escapes_formulas_and_control_characters_only_in_tsv(run_directory, tmp_path, capsys):
    texts = ["=1+1", " @SUM(A1)", "-2+3", '"open', "a\tb\nc", "\x1b[2J\u2028", "\ud800"]
    input_path = tmp_path / "in.jsonl"
    input_path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    _, output, _ = run_cli(capsys, "predict", run_directory, input_path)
    assert [record["text"] for record in parse_json_lines(output)] == texts

    _, output, _ = run_cli(capsys, "predict", run_directory, input_path, "--format", "tsv")
    rows = csv.DictReader(io.StringIO(output), delimiter="\t")
    assert [row["text"] for row in rows] == ["'=1+1", "' @SUM(A1)", "'-2+3", '"open', "a b c", "\\x1b[2J ", "\\ud800"]


def test_embed_does_not_escape_negative_values_in_tsv(capsys):
    texts, _ = generate_reviews(8)
    flags = [argument for text in texts for argument in ("--text", text)]
    _, output, _ = run_cli(capsys, "embed", TOY, *flags)
    expected = [pytest.approx(record["embedding"], abs=1e-5) for record in parse_json_lines(output)]

    _, output, _ = run_cli(capsys, "embed", TOY, *flags, "--format", "tsv")
    cells = [line.split("\t")[0] for line in output.splitlines()[1:]]
    assert any(cell.startswith("-") for cell in cells)
    assert [list(map(float, cell.split(","))) for cell in cells] == expected


def test_predict_suggests_text_flag_if_file_argument_is_text(capsys):
    status, _, error = run_cli(capsys, "predict", TOY, "a good film")
    assert status == 1
    assert "--text" in error


@pytest.mark.parametrize(
    ("command", "task", "expected_command"),
    [
        ("predict", "tagging", "tag"),
        ("tag", "answering", "answer"),
        ("tag", "classification", "predict"),
        ("fill-mask", "regression", "predict"),
    ],
)
def test_error_names_command_for_model_of_another_task(command, task, expected_command, capsys):
    model_directory = FIXTURES / "format1" / "tasks" / "finished" / task
    status, _, error = run_cli(capsys, command, model_directory, "--text", "a [MASK]")
    assert status == 1
    assert f"run it with minibert {expected_command} " in error
