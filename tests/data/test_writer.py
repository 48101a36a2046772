"""Write tables with result columns in every output format."""

import json
import os
import subprocess
import sys

import pyarrow as pa
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from minibert import Classifier, read_examples
from tests.data.helpers import FIT_OPTIONS, FORMATS, read_reference_table, write_reference_table
from tests.support.helpers import TOY, parse_json_lines, run_cli

PIECES = ["007", "1.50", "NA", "good", "\r\n", *' \n\t",;\xad', "很好"]
PIECES += ["می\u200cخواهم", "\u202bשלום\u202c", "👩\u200d🔬"]
CELLS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


@pytest.mark.parametrize("target", FORMATS)
@pytest.mark.parametrize("source", FORMATS)
@settings(max_examples=8, phases=[Phase.explicit, Phase.generate])  # shrinking would run the command for minutes
@example(rows=[["007", "a\r\nb", ""], ["", "", ""], [" x ", "שלום", '"']])
@given(rows=st.lists(st.lists(CELLS, min_size=3, max_size=3), max_size=12))
def test_predict_preserves_cells_between_all_formats(model_directory, tmp_path, capsys, source, target, rows):
    header = ["Code", "said", "备注"]
    rows = [*rows, ["last", "good", ""]]
    path = write_reference_table(tmp_path / f"in.{source}", header, rows)
    output_path = tmp_path / f"out.{target}"
    # A quoted text with delimiters and line endings can be identical to rows with unmatched quotes.
    delimiter = {"csv": ",", "tsv": "\t"}.get(source)
    is_ambiguous = bool(delimiter) and any(delimiter in cell and "\n" in cell for row in rows for cell in row)
    flags = ["--overwrite", *["--input-format", "csv"] * is_ambiguous]
    assert run_cli(capsys, "predict", model_directory, path, "--out", output_path, *flags)[:2] == (0, "")
    names, *actual_rows = read_reference_table(output_path)
    assert names == [*header, "predicted_label", "predicted_score"]
    assert [[cell or "" for cell in row[:3]] for row in actual_rows] == rows
    expected = Classifier.load(model_directory).predict([row[1] for row in rows])
    for row, (*_, label, score), prediction in zip(rows, actual_rows, expected, strict=True):
        expected_result = (
            (prediction.label, pytest.approx(prediction.score, abs=1e-5)) if row[1].strip() else (None, None)
        )
        assert (label or None, float(score) if score else None) == expected_result


def test_output_text_is_not_evaluated_as_formula(model_directory, tmp_path, capsys, caplog):
    cells = ["=1+1", " @SUM(A1)", "-2+3", "+49 30", "\t=1", "-5", "+1.5e3", "-", "#N/A", "\x1b_x001B_"]
    path = write_reference_table(tmp_path / "in.jsonl", ["said", "=A1"], [[cell, cell] for cell in cells])
    for suffix in ("csv", "tsv", "xlsx"):
        output_path = tmp_path / f"out.{suffix}"
        run_cli(capsys, "predict", model_directory, path, "--out", output_path)
        prefix = "" if suffix == "xlsx" else "'"
        expected = [prefix + cell for cell in ["=A1", *cells[:5]]] + cells[5:]
        assert [row[1] for row in read_reference_table(output_path)] == expected
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert "(11 in all)" in caplog.text
    assert read_examples(output_path, text_column="said", label_column="predicted_label").texts == cells


def test_output_preserves_parquet_types_and_json_keys(model_directory, tmp_path, capsys):
    extra = {"n": pa.array([1, None], pa.int8()), "at": pa.array([1, 2], pa.timestamp("ns", "UTC")), "in": [[1], []]}
    table = pa.table({"said": ["good", None], **extra})
    parquet.write_table(table, tmp_path / "in.parquet")
    for suffix in FORMATS:
        assert (
            run_cli(capsys, "predict", model_directory, tmp_path / "in.parquet", "--out", tmp_path / f"out.{suffix}")[0]
            == 0
        )
    assert parquet.read_table(tmp_path / "out.parquet").select(range(4)).equals(table)

    rows = [{"said": "a", "n": 1}] * 5000 + [{"n": "x", "said": "b", "predicted_label": {"a": [1]}}]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for suffix in ("jsonl", "csv", "parquet"):
        run_cli(capsys, "predict", model_directory, tmp_path / "in.jsonl", "--out", tmp_path / f"late.{suffix}")
    actual_rows = parse_json_lines((tmp_path / "late.jsonl").read_text())
    result_keys = ("predicted_label_2", "predicted_score")
    assert [{key: value for key, value in row.items() if key not in result_keys} for row in actual_rows] == rows
    assert [row[:3] for row in read_reference_table(tmp_path / "late.csv")[-2:]] == [
        ["a", "1", ""],
        ["b", "x", '{"a": [1]}'],
    ]
    assert [row[:3] for row in read_reference_table(tmp_path / "late.parquet")[-2:]] == [
        ["a", "1", None],
        ["b", "x", {"a": [1]}],
    ]


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("command", "result_name"),
    [
        ("embed", "embedding"),
        ("tag", "entities"),
        ("fill-mask", "masks"),
        ("answer", "answer"),
        ("next-sentence", "score"),
    ],
)
def test_every_command_writes_every_format(command, result_name, suffix, tmp_path, capsys):
    path = write_reference_table(tmp_path / "in.csv", ["id", "text", "pair"], [[1, "a [MASK]", "the cat"], [2, "", ""]])
    assert run_cli(capsys, command, TOY, path, "--out", tmp_path / f"out.{suffix}")[0] == 0
    names, first, blank = read_reference_table(tmp_path / f"out.{suffix}")
    assert names[3] == f"predicted_{result_name}"
    assert first[3]
    assert first[3] != blank[3]
    assert not str(first[3]).startswith("'")


def test_failed_predict_leaves_output_file_unchanged(model_directory, tmp_path, capsys):
    path = write_reference_table(tmp_path / "in.csv", ["said"], [["good"]] * 5000 + [["x" * 40_000]])
    output_path = tmp_path / "out.xlsx"
    output_path.write_text("original")
    for arguments, message in (
        (["--out", output_path], "pass --overwrite"),
        (["--out", path, "--overwrite"], "is the input"),
        (["--out", tmp_path / "out.txt"], ".csv, .tsv, .xlsx"),
        (["--out", output_path, "--format", "tsv"], "--format does not apply"),
        (["--out", output_path, "--overwrite"], "out.xlsx, row 5002: a text has 40,000 characters"),
    ):
        status, _, error = run_cli(capsys, "predict", model_directory, path, *arguments)
        assert status == 1
        assert message in error
    assert output_path.read_text() == "original"
    assert sorted(os.listdir(tmp_path)) == ["in.csv", "out.xlsx"]


def test_csv_output_for_plain_lines_semicolons_and_empty_table(model_directory, tmp_path, capsys):
    for name, content, expected_prefix in (
        ("a.txt", "good\n", "text,predicted_label,predicted_score\ngood,"),
        ("b.csv", "id;said\n1;a,b\n", "id;said;predicted_label;predicted_score\n1;a,b;"),
        ("c.csv", "id,said\n", "id,said,predicted_label,predicted_score\n"),
    ):
        (tmp_path / name).write_text(content)
        run_cli(capsys, "predict", model_directory, tmp_path / name, "--out", tmp_path / "out.csv", "--overwrite")
        assert (tmp_path / "out.csv").read_text(encoding="utf-8-sig").startswith(expected_prefix)


@pytest.mark.slow
def test_output_preserves_unicode_and_escapes_control_characters(tmp_path, capsys, caplog):
    label = "بی\u200cنظیر"
    text = "می\u200cخواهم 👩\u200d🔬 co\xadop"
    Classifier.fit(["a", "b"] * 9, [label, "\x1b[31m\x9b"] * 9, **FIT_OPTIONS).save(tmp_path)
    for output_format in ("tsv", "table", "jsonl"):
        output = run_cli(capsys, "predict", tmp_path, "--text", text, "--top-k", 2, "--format", output_format)[1]
        assert label in output
        assert text in output
        assert "\x1b" not in output
        assert "\x9b" not in output
    for content in (
        "text,label\nfine,other\n",
        "\x1b[31ma,id,b,label\n1,2,3,4\n",
        "text,\x1b comment,label\na,b,\x1b\n",
    ):
        (tmp_path / "\x1b.csv").write_text(content)
        error = run_cli(capsys, "evaluate", tmp_path, tmp_path / "\x1b.csv")[2]
        assert "\\x1b" in error
        assert "\x1b" not in error + caplog.text
    write_reference_table(tmp_path / "a.csv", ["text", "label"], [["a", label]])
    command = [sys.executable, "-m", "minibert", "evaluate", tmp_path, tmp_path / "a.csv", "--format", "json"]
    output = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}).stdout
    assert label in output.decode()
    assert "\x9b" not in output.decode()
    assert label in json.loads(output)["classes"]


def test_output_preserves_numeric_values(model_directory, tmp_path, capsys):
    table = pa.table({"said": ["good"], "x": pa.array([0.1], pa.float32()), "y": [[float("nan"), float("inf")]]})
    parquet.write_table(table, tmp_path / "in.parquet")
    run_cli(capsys, "predict", model_directory, tmp_path / "in.parquet", "--out", tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text().startswith('{"said": "good", "x": 0.1, "y": [null, "Infinity"]')
    workbook_path = write_reference_table(tmp_path / "in.xlsx", ["said", 2024], [["a", 1]])
    run_cli(capsys, "predict", model_directory, workbook_path, "--out", tmp_path / "out.xlsx")
    assert read_reference_table(tmp_path / "out.xlsx")[0][1] == 2024
    assert Classifier.load(model_directory).predict(table.to_batches()[0]) == Classifier.load(model_directory).predict(
        ["good"]
    )
