"""A model directory contains no training text, tokenized corpus or absolute local path."""

import re

import pytest

from minibert import Answerer, BertForSequenceClassification, Classifier, Tagger, distill, pretrain
from tests.support.helpers import TOY, copy_checkpoint, run_cli

SHORT_RUN = {"max_steps": 2, "device": "cpu", "quiet": True}
TEXTS = [f"patient{index}@example.org asked for an appointment" for index in range(30)]
LABELS = ["x", "y"] * 15


def train_with_vectors(checkpoint, **options):
    (checkpoint / "vectors.txt").write_text("asked 1 2\nfor 3 4\n")
    Classifier.fit(TEXTS, LABELS, arch="textcnn", vectors=str(checkpoint / "vectors.txt"), **options)


def train_student(checkpoint, **options):
    Classifier.fit(TEXTS, LABELS, checkpoint, out=checkpoint / "teacher", **SHORT_RUN)
    distill(checkpoint / "teacher", TEXTS, LABELS, shapes="1x8x8", copies=0, max_drop=100, **options)


def run_pretraining(checkpoint, **options):
    (checkpoint / "corpus.txt").write_text("\n\n".join(TEXTS))
    pretrain(checkpoint / "corpus.txt", model=checkpoint, **options)


TRAINING_FUNCTIONS = {
    "few-shot": lambda checkpoint, **options: Classifier.fit(TEXTS, LABELS, checkpoint, few_rows=True, **options),
    "module": lambda checkpoint, **options: Classifier.fit(
        TEXTS, LABELS, BertForSequenceClassification.from_pretrained(checkpoint, num_labels=2), **options
    ),
    "textcnn": lambda checkpoint, **options: Classifier.fit(TEXTS, LABELS, checkpoint, arch="textcnn", **options),
    "vectors": train_with_vectors,
    "student": train_student,
    "tagging": lambda checkpoint, **options: Tagger.fit(
        [([text], ["B-X"]) for text in TEXTS] + [(["a"], ["O"])], checkpoint, **options
    ),
    "answering": lambda checkpoint, **options: Answerer.fit(
        [("who", text, [(text[:7], 0)]) for text in TEXTS], checkpoint, **options
    ),
    "pretraining": run_pretraining,
}


@pytest.mark.parametrize("task", TRAINING_FUNCTIONS)
def test_model_directory_contains_no_text_corpus_or_path(task, tmp_path):
    checkpoint = copy_checkpoint(TOY, tmp_path / "checkpoint", _name_or_path=str(tmp_path / "origin"))
    TRAINING_FUNCTIONS[task](checkpoint, out=tmp_path / "run", **SHORT_RUN)
    for path in (tmp_path / "run").iterdir():
        assert path.is_file()
        assert b"@example.org" not in path.read_bytes(), path.name
        assert str(tmp_path).encode() not in path.read_bytes(), path.name


@pytest.mark.slow
def test_report_lists_errors_by_line_and_shows_texts_on_request(tmp_path, capsys):
    rows = "".join(f"{text},{label}\n" for text, label in zip(TEXTS, LABELS, strict=True))
    (tmp_path / "train.csv").write_text("text,label\n" + rows)
    arguments = ["train", "--train", tmp_path / "train.csv", "--model", TOY, "--out", tmp_path / "run", "--overwrite"]
    for flags in ([], ["--report-texts"]):
        assert run_cli(capsys, *arguments, *flags)[0] == 0
        html = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
        assert re.search(r"<th[^>]*>[^<]*\bline\b", html)
        assert ("@example.org" in html) == bool(flags)


def test_pretraining_deletes_corpus_only_when_finished(tmp_path):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    checkpoint = copy_checkpoint(TOY, tmp_path / "checkpoint")
    with pytest.raises(KeyboardInterrupt):
        run_pretraining(checkpoint, out=tmp_path / "run", callbacks=[raise_interrupt], **SHORT_RUN)
    assert any((tmp_path / "run" / "corpus").iterdir())
    run_pretraining(checkpoint, out=tmp_path / "run", resume=True, **SHORT_RUN)
    assert not (tmp_path / "run" / "corpus").exists()
