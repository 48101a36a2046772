"""`train` and `evaluate` for embedders and rerankers."""

import json
import re

import pytest

from minibert import Embedder, PairScorer
from tests.support.helpers import TOY, run_cli
from tests.support.search import TRIPLES, fit_embedder, write_cross_encoder
from tests.support.training import read_metrics


def write_triples(path, triples, header=("query", "positive", "negative")):
    path.write_text("".join("\t".join(row) + "\n" for row in [header, *triples]))
    return path


@pytest.mark.parametrize("task", ["embedding", "reranking"])
def test_train_prints_metrics_before_and_after_and_evaluate_repeats_them(task, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("minibert.reports.run_report.find_spec", lambda _: None)
    write_triples(tmp_path / "train.tsv", TRIPLES[:20])
    dev_path = write_triples(tmp_path / "dev.tsv", TRIPLES[20:30])
    arguments = ["--task", task, "--data", tmp_path, "--model", TOY, "--max-steps", 1, "--out", tmp_path / "run"]
    _, output, progress = run_cli(capsys, "train", *arguments)
    assert f"Task: {task}, with" in progress
    assert re.fullmatch(r"dev_before \(\d+ rows\): ndcg@10 .*\n\ndev \(\d+ rows\): ndcg@10 .*\n", output)
    _, output, _ = run_cli(capsys, "evaluate", tmp_path / "run", dev_path, "--format", "json")
    assert json.loads(output) == read_metrics(tmp_path / "run")["dev"]


@pytest.mark.parametrize(("task", "predictor_class"), [("embedding", Embedder), ("reranking", PairScorer)])
def test_evaluate_task_flag_selects_the_predictor(task, predictor_class, tmp_path, capsys):
    checkpoint = write_cross_encoder(tmp_path / "model")
    path = write_triples(tmp_path / "test.tsv", TRIPLES[:10])
    _, output, _ = run_cli(capsys, "evaluate", checkpoint, path, "--task", task, "--format", "json")
    assert json.loads(output) == predictor_class.load(checkpoint).evaluate(TRIPLES[:10])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], r"train\.tsv, line 3: the second text is empty"),
        (["--label-smoothing", 0.1], "--label-smoothing does not apply to embedding"),
        (["--pair-column", "answer"], "--pair-column 'answer' is not among its columns"),
    ],
)
def test_train_reports_bad_input_in_one_line(flags, message, tmp_path, capsys):
    path = write_triples(tmp_path / "train.tsv", [TRIPLES[0], ("a cat", "", "a dog")])
    arguments = ["--task", "embedding", "--train", path, "--model", TOY, "--out", tmp_path / "run", *flags]
    status, _, error = run_cli(capsys, "train", *arguments)
    assert status == 1
    assert re.fullmatch(f".*{message}.*\n", error)
    assert not (tmp_path / "run").exists()


def test_predict_names_the_command_for_an_embedder(tmp_path, capsys):
    fit_embedder(max_steps=1, dev_share=0, out=None).save(tmp_path)
    assert "minibert embed" in run_cli(capsys, "predict", tmp_path, "--text", "good")[2]
