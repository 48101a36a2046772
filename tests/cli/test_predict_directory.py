"""The prediction commands with a directory of inputs: output names, repeated runs, failed files and torchrun."""

import csv
import gzip
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minibert import Classifier, Tagger
from minibert.cli import directory_prediction, table_prediction
from minibert.data.tables.writer import SUFFIXES
from tests.support.helpers import TOY, copy_checkpoint, generate_reviews, parse_json_lines, run_cli


def write_input(path, row_count, seed=0):
    texts, _ = generate_reviews(row_count, seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("id,text\n" + "".join(f"{path.stem}-{index},{text}\n" for index, text in enumerate(texts)))


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def list_outputs(directory):
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    return sorted(name for name in names if not name.startswith("."))


@pytest.fixture
def input_directory(tmp_path):
    for seed, name in enumerate(["a.csv", "b.csv", "year=2020/a.csv"]):
        write_input(tmp_path / "in" / name, 5 + seed, seed)
    return tmp_path / "in"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_predict(run_directory, input_directory, output_directory, capsys):
    def run(*flags, model=run_directory):
        status, _, error = run_cli(capsys, "predict", model, input_directory, "--out", output_directory, *flags)
        return status, error

    return run


def test_each_file_gets_the_results_of_its_own_rows(run_predict, run_directory, input_directory, output_directory):
    status, error = run_predict()
    assert status == 0
    assert "Files: 3 written (18 rows), 0 already finished." in error
    assert list_outputs(output_directory) == ["a.csv", "b.csv", "year=2020/a.csv"]
    classifier = Classifier.load(run_directory)
    for name in list_outputs(output_directory):
        rows = read_csv(output_directory / name)
        assert [{"id": row["id"], "text": row["text"]} for row in rows] == read_csv(input_directory / name)
        expected = classifier.predict([row["text"] for row in rows])
        assert [row["predicted_label"] for row in rows] == expected
        assert [float(row["predicted_score"]) for row in rows] == pytest.approx([each.score for each in expected])


def test_other_files_are_named_and_not_predicted(run_predict, input_directory, output_directory):
    for name in ["_SUCCESS", "_temporary/c.csv", "README.md", ".a.csv.crc", "~$a.xlsx"]:
        write_input(input_directory / name, 1)
    (input_directory / "c.txt.gz").write_bytes(gzip.compress(b"good\nbad\n"))
    (input_directory / "empty.txt").touch()
    assert run_predict()[0] == 0
    assert list_outputs(output_directory) == ["a.csv", "b.csv", "c.txt.gz.jsonl", "empty.txt.jsonl", "year=2020/a.csv"]


def test_unused_files_are_listed(run_predict, input_directory, caplog):
    write_input(input_directory / "part-00000", 1)
    run_predict()
    assert "these files are not used: part-00000" in caplog.text
    assert "4 written" in run_predict("--input-format", "csv", "--overwrite")[1]


def test_repeated_run_predicts_only_unfinished_files(run_predict, input_directory, output_directory, run_directory):
    run_predict()
    modification_time = (output_directory / "a.csv").stat().st_mtime_ns
    (output_directory / "b.csv").unlink()
    write_input(input_directory / "c.csv", 2)
    os.utime(input_directory / "a.csv")
    moved_model = copy_checkpoint(run_directory, input_directory.parent / "moved")
    assert "2 written (8 rows), 2 already finished" in run_predict(model=moved_model)[1]
    assert "0 written (0 rows), 4 already finished" in run_predict("--overwrite")[1]
    assert (output_directory / "a.csv").stat().st_mtime_ns == modification_time


@pytest.mark.parametrize("change", ["option", "weights", "labels", "input", "record"])
def test_stale_output_is_replaced_only_with_overwrite(
    change, run_predict, run_directory, input_directory, output_directory, tmp_path, caplog
):
    run_predict()
    original_content = (output_directory / "a.csv").read_bytes()
    classifier = Classifier.load(run_directory)
    flags = ["--top-k", 2] if change == "option" else []
    if change == "weights":
        classifier.model.classifier.bias.data[0] += 1
    if change == "labels":
        classifier.config.id2label = {0: "positive", 1: "negative"}
    if change == "input":
        write_input(input_directory / "a.csv", 5, seed=9)
    if change == "record":
        (output_directory / directory_prediction.RECORDS_DIRECTORY / "a.csv.json").unlink()
    classifier.save(tmp_path / "model")

    status, error = run_predict(*flags, model=tmp_path / "model")
    assert status == 1
    assert ("1 failed (a.csv)" if change in ("input", "record") else "3 failed") in error
    assert "--overwrite" in caplog.text
    assert (output_directory / "a.csv").read_bytes() == original_content
    assert run_predict(*flags, "--overwrite", model=tmp_path / "model")[0] == 0
    assert ((output_directory / "a.csv").read_bytes() == original_content) == (change == "record")
    assert "3 already finished" in run_predict(*flags, model=tmp_path / "model")[1]


def test_interrupted_replacement_is_finished_for_neither_job(run_predict, monkeypatch):
    run_predict()

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(directory_prediction, "_write_record", interrupt)
        assert run_predict("--top-k", 2, "--overwrite")[0] == 130
    assert "2 already finished, 1 failed" in run_predict()[1]
    assert "3 written" in run_predict("--top-k", 2, "--overwrite")[1]


def test_invalid_file_does_not_discard_the_others(run_predict, input_directory, output_directory, caplog):
    (input_directory / "invalid.csv").write_bytes(b"id,text\n" + b"1,good\n" * 2000 + b"2,\xff\n")
    (input_directory / "dangling.csv").symlink_to(input_directory / "absent")
    status, error = run_predict()
    assert status == 1
    assert "3 written (18 rows), 0 already finished, 2 failed (dangling.csv, invalid.csv)" in error
    assert "invalid.csv, line 2002: not utf-8 text" in caplog.text
    assert list_outputs(output_directory) == ["a.csv", "b.csv", "year=2020/a.csv"]

    write_input(input_directory / "invalid.csv", 2)
    (input_directory / "dangling.csv").unlink()
    assert "1 written (2 rows), 3 already finished." in run_predict()[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "pass a directory for the results as --out"),
        (["--out", "in"], "overlaps the input directory"),
        (["--out", "in/results"], "overlaps the input directory"),
        (["--out", "."], "overlaps the input directory"),
        (["--out", "file.csv"], "is a file"),
        (["--out", "out", "--format", "table"], "--format must be one of csv"),
        (["--out", "out", "--text", "good"], "--text does not apply"),
        (["--out", "out", "--format", "jsonl"], "a.csv, a.csv.jsonl would both be written to a.csv.jsonl"),
    ],
)
def test_invalid_command_writes_nothing(flags, message, run_directory, input_directory, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file.csv").touch()
    (input_directory / "a.csv.jsonl").touch()
    paths = set(tmp_path.rglob("*"))
    status, _, error = run_cli(capsys, "predict", run_directory, "in", *flags)
    assert status == 1
    assert message in error
    assert set(tmp_path.rglob("*")) == paths


@given(
    st.from_regex(r"[a-z]{1,3}(\.(csv|CSV|txt|gz|pq|json|parquet)){0,2}", fullmatch=True),
    st.sampled_from([None, "csv", "parquet"]),
)
def test_output_name_extends_input_name_and_is_writable(name, output_format):
    output_name = directory_prediction._get_output_name(Path(name), output_format)
    assert output_name.name.startswith(name)
    assert output_name.suffix.lower() in ([f".{output_format}"] if output_format else SUFFIXES)


def test_embed_writes_parquet_files(input_directory, output_directory, capsys):
    parquet = pytest.importorskip("pyarrow.parquet")
    assert run_cli(capsys, "embed", TOY, input_directory, "--out", output_directory, "--format", "parquet")[0] == 0
    records = parse_json_lines(run_cli(capsys, "embed", TOY, input_directory / "b.csv")[1])
    vectors = parquet.read_table(output_directory / "b.csv.parquet")["predicted_embedding"].to_pylist()
    assert vectors == [record["embedding"] for record in records]


@pytest.mark.parametrize("command", ["predict", "multi-label", "embed", "tag"])
def test_parquet_files_without_results_have_the_same_schema(command, tmp_path, output_directory, capsys):
    pa = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    texts, labels = generate_reviews(20)
    options = {"model": TOY, "max_steps": 1, "dev_share": 0, "quiet": True, "out": tmp_path / "model"}
    if command == "tag":
        Tagger.fit([(["good", "film"], ["B-X", "B-Y"])] * 4, **options)
    else:
        Classifier.fit(texts, [[label] for label in labels] if command == "multi-label" else labels, **options)
    (tmp_path / "in").mkdir()
    for name, values in {"a-empty": [], "b-blank": [""], "c-texts": texts}.items():
        parquet.write_table(pa.table({"text": pa.array(values, pa.string())}), tmp_path / "in" / f"{name}.parquet")
    command = "predict" if command == "multi-label" else command
    flags = ["--top-k", 2] if command == "predict" else []
    assert run_cli(capsys, command, tmp_path / "model", tmp_path / "in", "--out", output_directory, *flags)[0] == 0
    assert len({parquet.read_schema(path) for path in output_directory.glob("*.parquet")}) == 1
    assert parquet.read_table(output_directory)["text"].to_pylist() == ["", *texts]


def test_progress_lines_appear_in_a_log(run_predict, input_directory, monkeypatch):
    monkeypatch.setattr(table_prediction, "SECONDS_BETWEEN_PROGRESS_LINES", 0)
    error = run_predict()[1]
    assert f"{input_directory / 'b.csv'}: 6 rows, " in error
    assert "File 3/3: " in error
    assert "\r" not in error


@pytest.mark.slow
@pytest.mark.unix
def test_every_row_is_written_once_after_torchrun_is_killed(run_directory, tmp_path, output_directory, free_port):
    names = [f"part{index:02}.csv" for index in range(12)]
    for seed, name in enumerate(names):
        write_input(tmp_path / "in" / name, 2000, seed)
    (tmp_path / "in" / "invalid.jsonl").write_text(json.dumps({"text": "good"}) + "\n{\n")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port]
    arguments = [*launcher, "-m", "minibert", "predict", run_directory, tmp_path / "in", "--out", output_directory]
    command = list(map(str, arguments))

    process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    while len(list(output_directory.glob("part*"))) < 2 and process.poll() is None:
        time.sleep(0.01)
    workers = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, check=True).stdout.split()
    for worker in workers:
        os.kill(int(worker), signal.SIGKILL)
    process.wait()
    finished_count = len(list_outputs(output_directory))
    assert 2 <= finished_count < len(names)

    second_run = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert second_run.returncode
    assert f"{finished_count} already finished, 1 failed (invalid.jsonl)" in second_run.stderr
    assert second_run.stderr.count("Wrote 2,000 rows") == len(names) - finished_count
    assert sorted(os.listdir(output_directory)) == [directory_prediction.RECORDS_DIRECTORY, *names]
    for name in names:
        assert [row["id"] for row in read_csv(output_directory / name)] == [f"{name[:-4]}-{row}" for row in range(2000)]
