"""Evaluation never uses a row that the model trained on."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minibert import (
    Answerer,
    Classifier,
    Examples,
    Tagger,
    audit,
    distill,
    pretrain,
)
from minibert.data.holdout import split_stratified
from minibert.data.labels import LabelSpace
from minibert.options import TrainingOptions
from minibert.tasks.classification.finetuning import add_dev_split
from tests.support.helpers import TOY

CPU = {"device": "cpu", "quiet": True}
WORDS = ["the", "film", "food", "cat", "dog", "was", "is", "very", "and", "good", "bad", "great", "awful"]
STYLES = [str, str.upper, str.title, lambda text: f" {text}".replace(" ", "\t "), lambda text: text.replace(" ", "")]


def create_random_rows(count):
    """The labels are unrelated to the texts, so the accuracy on unseen rows is 0.5."""
    generator = random.Random(0)
    return [" ".join(generator.sample(WORDS, 6)) for _ in range(count)], ["x", "y"] * (count // 2)


@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from(STYLES)), min_size=4, max_size=80),
    st.integers(0, 9),
    st.booleans(),
)
def test_dev_split_shares_no_text_with_train(rows, seed, has_pairs):
    texts = [style(f"text number {index}") for index, style in rows]
    labels = [index % 3 for index, _ in rows]
    train = Examples(texts, labels, texts if has_pairs else None)
    splits = add_dev_split(
        {"train": train}, LabelSpace("classification", [0, 1, 2]), TrainingOptions(dev_share=0.3, seed=seed)
    )
    indices = {name: {rows[row][0] for row in examples.lines or range(len(rows))} for name, examples in splits.items()}
    assert indices["train"].isdisjoint(indices.get("dev", ()))
    assert set(splits["train"].labels) == set(labels)
    assert sum(map(len, splits.values())) == len(rows)


@pytest.mark.parametrize("style", [STYLES[1], *(pytest.param(style, marks=pytest.mark.slow) for style in STYLES[2:4])])
def test_folds_keep_duplicates_together(style):
    texts, labels = create_random_rows(30)

    def compute_scores(copies):
        issues = sorted(audit(texts + copies, labels * 2, TOY), key=lambda issue: issue.row)
        dev = Classifier.fit(texts + copies, labels * 2, TOY, **CPU).metrics["dev"]
        return [dev["accuracy"], *(issue.label_score for issue in issues)]

    assert compute_scores(list(map(style, texts))) == pytest.approx(compute_scores(texts), abs=1e-3)


def test_explicit_dev_and_test_rows_that_duplicate_training_rows_are_not_scored():
    texts, labels = create_random_rows(40)
    mixed = [*map(str.upper, texts[:6]), *texts[30:]], labels[:16]
    metrics = Classifier.fit(texts[:30], labels[:30], TOY, dev=mixed, test=mixed, max_steps=1, **CPU).metrics
    assert metrics["dev"]["rows"] == 10
    assert metrics["test"]["rows"] == 10
    assert "6 of 16 test rows duplicate a training row, and are not scored." in metrics["training"]["notes"]
    metrics = Classifier.fit(texts, labels, TOY, dev=(texts, labels), test=(texts, labels), max_steps=1, **CPU).metrics
    assert metrics["dev"]["rows"] == 4  # held out from train instead
    assert "test" not in metrics


@pytest.mark.parametrize(
    "teacher_options", [{}, {"max_steps": 2, "dev_share": 0}, {"max_steps": 2, "dev": (["a", "a cat"], ["x", "y"])}]
)
def test_distill_requires_dev_rows_if_the_teacher_trained_on_all(teacher_options):
    rows = create_random_rows(40)
    teacher = Classifier.fit(*rows, TOY, **teacher_options, **CPU)
    for dev in (None, rows):
        with pytest.raises(ValueError, match="the teacher has not seen as `dev`"):
            distill(teacher, *rows, dev=dev, callbacks=[pytest.fail], **CPU)


def test_distill_requires_dev_rows_if_the_data_is_not_the_teachers():
    texts, labels = create_random_rows(40)
    teacher = Classifier.fit(texts, labels, TOY, max_steps=2, **CPU)
    with pytest.raises(ValueError, match="`dev`"):
        distill(teacher, texts[::-1], labels[::-1], **CPU)


def test_pretraining_does_not_score_repeated_passages(tmp_path):
    texts, _ = create_random_rows(30)
    (tmp_path / "train.txt").write_text("\n\n".join(texts[:20]))
    (tmp_path / "dev.txt").write_text("\n\n".join(map(str.upper, texts[13:])))
    predictor = pretrain(tmp_path / "train.txt", tmp_path / "run", TOY, dev=tmp_path / "dev.txt", max_steps=1, **CPU)
    assert predictor.metrics["dev"]["rows"] == 10
    assert np.isfinite(predictor.metrics["dev"]["loss"])


def test_tagging_and_answering_score_only_unseen_rows():
    texts, _ = create_random_rows(20)
    sentences = [(text.split(), ["B-X", *"OOOOO"]) for text in [*texts, *map(str.upper, texts)]]
    metrics = Tagger.fit(sentences[:15], TOY, dev=sentences[20:], max_steps=1, **CPU).metrics
    assert metrics["dev"]["rows"] == 5
    assert Tagger.fit(sentences, TOY, dev_share=0.15, max_steps=1, **CPU).metrics["dev"]["rows"] == 6  # 3 pairs

    questions = [("what", text, [(text[:3], 0)]) for text in [*texts, *map(str.upper, texts)]]
    metrics = Answerer.fit(questions[:15], TOY, dev=questions[20:], max_steps=1, metric="exact_match", **CPU).metrics
    assert metrics["dev"]["rows"] == 5


@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.floats(0.05, 0.6), st.integers(0, 9))
def test_dev_split_is_stratified_and_leaves_every_class_in_train(sizes, dev_fraction, seed):
    strata = np.repeat(np.arange(len(sizes)), sizes)
    train, dev = split_stratified(strata, dev_fraction, seed)
    assert sorted([*train, *dev]) == list(range(len(strata)))
    assert set(strata[train]) == set(strata)
    assert (abs(np.bincount(strata[dev], minlength=len(sizes)) - np.array(sizes) * dev_fraction) < 1 + 1e-9).all()
