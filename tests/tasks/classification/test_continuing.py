"""Continuing from a saved classifier."""

import random
import re

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from minibert import Classifier, Examples, read_splits
from tests.support.helpers import TINY, TOY, download_model, get_shared_path, run_cli
from tests.support.training import QUIET_CPU, read_metadata

STANDARD = {"lr": 3e-3, "max_steps": 120, "dropout": 0, **QUIET_CPU}
SAVED_CLASSES = ["cat", "dog", "film", "food"]
NEW_CLASSES = ["bad", "good"]


def create_rows(counts, seed=0):
    """Create `counts[name]` texts for each class, which end with its name."""
    generator = random.Random(seed)
    labels = [name for name, count in counts.items() for _ in range(count)]
    words = ["the", "a", "was", "is", "very", "and"]
    return [" ".join([*generator.choices(words, k=4), name]) for name in labels], labels


def compute_recalls(classifier):
    report = classifier.evaluate(*create_rows(dict.fromkeys(classifier.classes_.tolist(), 30), seed=99))
    return {name: scores["recall"] for name, scores in report["classes"].items()}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    rows = create_rows(dict.fromkeys(SAVED_CLASSES, 60))
    classifier = Classifier.fit(*rows, TOY, out=directory, max_length=20, long_texts="windows", **STANDARD)
    assert min(compute_recalls(classifier).values()) == 1
    return directory


@pytest.mark.parametrize("options", [QUIET_CPU, STANDARD], ids=["few-shot", "standard"])
def test_fit_raises_for_missing_saved_classes_unless_new_head(checkpoint, options):
    rows = create_rows({"cat": 20, "food": 20, "bad": 20})
    with pytest.raises(ValueError, match=r"\b2\b.*\b4 classes.*'dog', 'film'.*new_head=True"):
        Classifier.fit(*rows, checkpoint, callbacks=[pytest.fail], **options)
    assert Classifier.fit(*rows, checkpoint, new_head=True, **options).classes_.tolist() == ["bad", "cat", "food"]


def test_train_command_fails_without_output_for_missing_saved_classes(checkpoint, tmp_path, capsys):
    (tmp_path / "train.csv").write_text("text,label\na cat,cat\na dog,dog\n")
    status, _, error = run_cli(
        capsys, "train", "--train", tmp_path / "train.csv", "--model", checkpoint, "--out", tmp_path / "x"
    )
    assert status == 1
    assert re.search(r"train\.csv.*\b2\b.*\b4 classes", error)
    assert "--new-head" in error
    assert not (tmp_path / "x").exists()


def test_fit_raises_for_declared_class_without_rows(checkpoint):
    examples = Examples(*create_rows({"cat": 5, "dog": 5, "film": 5}), class_names=SAVED_CLASSES)
    with pytest.raises(ValueError, match="'food'"):
        Classifier.fit(examples, model=checkpoint, **QUIET_CPU)


@pytest.mark.parametrize(
    ("saved_labels", "new_labels"), [([0, 1, 2], [0, 1]), ([["a"], ["b"], ["c"]], [["a"], ["a", "b"]])]
)
def test_fit_raises_for_missing_integer_and_multi_label_classes(saved_labels, new_labels, tmp_path):
    texts, _ = create_rows({"cat": 12})
    Classifier.fit(texts, saved_labels * 4, TOY, out=tmp_path, max_steps=1, **QUIET_CPU)
    with pytest.raises(ValueError, match=r"\b1\b.*\b3 classes.*new_head"):
        Classifier.fit(texts, new_labels * 6, tmp_path, max_steps=1, **QUIET_CPU)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, (20, "windows")), ({"max_length": 30, "long_texts": "head"}, (30, "head"))]
)
def test_length_options_default_to_saved_values(checkpoint, options, expected, tmp_path):
    rows = create_rows(dict.fromkeys(SAVED_CLASSES, 3))
    classifier = Classifier.fit(*rows, checkpoint, out=tmp_path, **options, **QUIET_CPU)
    assert (classifier.max_length, read_metadata(tmp_path)["long_texts"]) == expected


@pytest.mark.parametrize("options", [QUIET_CPU, STANDARD | {"max_steps": 2}], ids=["few-shot", "standard"])
def test_continued_fit_holds_out_dev_rows_only_on_request(checkpoint, options):
    rows = create_rows(dict.fromkeys(SAVED_CLASSES, 60))
    assert "dev" not in Classifier.fit(*rows, checkpoint, **options).metrics
    new_rows = create_rows(dict.fromkeys(SAVED_CLASSES, 10), seed=1)
    assert "dev" in Classifier.fit(*new_rows, checkpoint, dev_share=0.2, **options).metrics


@pytest.mark.slow
@settings(max_examples=14, phases=[Phase.generate])
@given(
    st.dictionaries(st.sampled_from(SAVED_CLASSES), st.sampled_from([1, 3, 40]))
    | st.fixed_dictionaries({name: st.sampled_from([20, 2, 40]) for name in SAVED_CLASSES}),
    st.sets(st.sampled_from(NEW_CLASSES)),
    st.booleans(),
)
def test_continued_fit_raises_or_keeps_recall_of_every_class(checkpoint, old_counts, new_classes, has_many_rows):
    counts = old_counts | dict.fromkeys(sorted(new_classes), 40)
    if has_many_rows and counts:
        counts[list(counts)[-1]] = 1001  # over the limit of few-shot training
    log = []
    try:
        classifier = Classifier.fit(*create_rows(counts, seed=1), checkpoint, callbacks=[log.append], **QUIET_CPU)
    except ValueError:
        assert not log
        assert min(old_counts.get(name, 0) for name in SAVED_CLASSES) < 20
    else:
        assert len(old_counts) in (0, len(SAVED_CLASSES))
        assert min(compute_recalls(classifier).values()) >= 0.5, classifier.metrics["training"]["notes"]


@pytest.mark.live
def test_continued_fit_on_unrelated_task_matches_new_head(tmp_path):
    splits = read_splits(get_shared_path("data/banking77"))
    intents = sorted(set(splits["train"].labels))[::8]

    def create_task(split, positive_intent, rows_per_intent):
        labels = np.array(splits[split].labels)
        indices = np.concatenate([np.flatnonzero(labels == intent)[:rows_per_intent] for intent in intents])
        texts = [splits[split].texts[index] for index in indices]
        return texts, np.where(labels[indices] == positive_intent, "yes", "no")

    Classifier.fit(*create_task("train", intents[0], 12), download_model(TINY), out=tmp_path, **QUIET_CPU)
    for intent in intents[1], intents[5]:
        train = create_task("train", intent, 12)
        continued = Classifier.fit(*train, tmp_path, **QUIET_CPU)
        retrained = Classifier.fit(*train, tmp_path, new_head=True, **QUIET_CPU)
        test = create_task("test", intent, 40)
        assert continued.evaluate(*test)["macro_f1"] >= retrained.evaluate(*test)["macro_f1"] - 0.02


def test_continued_fit_learns_new_class_without_forgetting(checkpoint):
    rows = create_rows(dict.fromkeys(SAVED_CLASSES, 5) | {"bad": 20}, seed=1)
    recalls = compute_recalls(Classifier.fit(*rows, checkpoint, **QUIET_CPU))
    assert recalls.pop("bad") > 0.7
    assert min(recalls.values()) >= 0.95
