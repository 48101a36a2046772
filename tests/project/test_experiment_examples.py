"""Run the examples that compare settings, on generated files in the layouts of their data sets."""

import json
import re
import runpy
import sys

import pytest

import minibert
from tests.support.helpers import ROOT, TOY, generate_reviews


def run_example(script_name, *arguments, monkeypatch):
    """Each run of a comparison is limited to one step, and to the length of the toy model."""
    compare = minibert.compare
    limits = {"max_steps": 1, "max_length": 32}
    monkeypatch.setattr(minibert, "compare", lambda train, **keywords: compare(train, **keywords | limits))
    monkeypatch.setattr(sys, "argv", [script_name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / script_name), run_name="__main__")


@pytest.fixture
def thucnews_directory(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "class.txt").write_text("差评\n好评\n", encoding="utf-8")
    for seed, split in enumerate(["train", "dev", "test"]):
        rows = (f"{text}\t{int(label == 'pos')}\n" for text, label in zip(*generate_reviews(60, seed), strict=True))
        (tmp_path / "data" / f"{split}.txt").write_text("".join(rows))
    return tmp_path


@pytest.mark.slow
def test_glue_example_prints_each_metric(tmp_path, monkeypatch, capsys):
    layouts = {
        "SST-2": ("sentence\tlabel", "{text}\t{label}"),
        "mrpc": ("Quality\t#1 ID\t#2 ID\t#1 String\t#2 String", "{label}\t1\t2\t{text}\tthe film"),
        "STS-B": ("index\tsentence1\tsentence2\tscore", "0\t{text}\tthe film\t{label}.{index:03}"),
    }
    for name, (header, row_format) in layouts.items():
        (tmp_path / name).mkdir()
        for seed, split in enumerate(["train", "dev"]):
            rows = [
                row_format.format(text=text, label=int(label == "pos"), index=index)
                for index, (text, label) in enumerate(zip(*generate_reviews(40, seed), strict=True))
            ]
            (tmp_path / name / f"{split}.tsv").write_text("\n".join([header, *rows]))
    arguments = ["--data", tmp_path, "--model", TOY, "--seeds", 1, "--out", tmp_path / "runs"]
    run_example("glue.py", *arguments, monkeypatch=monkeypatch)
    table = re.findall(r"\| (\S+) \| (\w+) \| (-?\d\.\d+) \|", capsys.readouterr().out)
    assert [task for task, _, _ in table] == ["SST-2", "MRPC", "MRPC", "STS-B", "STS-B"]
    for task, metric, score in table:
        (metrics_path,) = (tmp_path / "runs" / task).glob("*/metrics.json")
        assert float(score) == round(json.loads(metrics_path.read_text())["dev"][metric], 4)


@pytest.mark.slow
def test_thucnews_example_trains_five_settings(thucnews_directory, monkeypatch, capsys):
    output_directory = thucnews_directory / "runs"
    arguments = ["--data", thucnews_directory, "--model", TOY, "--train-rows", 20, "--out", output_directory]
    run_example("thucnews.py", *arguments, monkeypatch=monkeypatch)
    assert "test accuracy" in capsys.readouterr().out
    metrics = [json.loads(path.read_text(encoding="utf-8")) for path in output_directory.glob("*/metrics.json")]
    settings = sorted((run["training"]["settings"]["lr"], run["training"]["settings"]["batch_size"]) for run in metrics)
    assert settings == [(2e-5, 128), (5e-5, 32), (5e-5, 128), (2e-3, 32), (2e-3, 32)]


@pytest.mark.slow
def test_classify_example_trains_baseline_with_its_own_learning_rate(thucnews_directory, monkeypatch):
    output_directory = thucnews_directory / "run"
    arguments = ["--data", thucnews_directory, "--arch", "textcnn", "--epochs", 1, "--out", output_directory]
    run_example("classify.py", *arguments, monkeypatch=monkeypatch)
    metrics = json.loads((output_directory / "metrics.json").read_text(encoding="utf-8"))
    assert metrics["training"]["model"] == "textcnn"
    assert metrics["training"]["settings"]["lr"] == 2e-3
