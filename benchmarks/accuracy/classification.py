"""Classifier with its defaults, over several seeds: calibration, few-shot training, audits, and new or rare classes."""

import tempfile
import time
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from ..harness.workloads import CHINESE, MINILM, PARAPHRASE, TINY, get_data_directory

if TYPE_CHECKING:
    from minibert import Examples

SEEDS = (0, 1, 2)
FEW_SHOT_DATASETS = ("banking77", "goemotions", "sst2")
FEW_SHOT_ROWS_PER_CLASS = (2, 8, 64)


def _load_splits(dataset: str) -> tuple["Examples", "Examples"]:
    """Return the training split, and the test split or else dev.

    GoEmotions is limited to rows with one label, and SST-2's training phrases to those of sentence length.
    """
    from minibert import read_splits

    splits = read_splits(get_data_directory() / dataset)
    train = splits["train"]
    test = splits.get("test", splits.get("dev"))
    if dataset == "goemotions":
        train = _select_single_label_rows(train)
        test = _select_single_label_rows(test).take(range(2000))
    if dataset == "sst2":
        train = train.take(row for row, text in enumerate(train.texts) if len(text.split()) > 12)
    return train, test


def _select_single_label_rows(examples: "Examples") -> "Examples":
    return examples.take(row for row, label in enumerate(examples.labels) if "," not in label)


def _sample_examples(examples: "Examples", counts_by_label: dict[str, int], seed: int) -> "Examples":
    order = np.random.default_rng(seed).permutation(len(examples))
    labels = np.array(examples.labels)[order]
    rows = [row for label, count in counts_by_label.items() for row in order[labels == label][:count].tolist()]
    return examples.take(rows)


def _measure_calibration(dataset: str, **model_options: str) -> None:
    """Evaluate each model before and after the calibration that `fit` applies by default."""
    from minibert import Classifier, read_splits
    from minibert.data.labels import LabelSpace
    from minibert.options import TrainingOptions
    from minibert.tasks.classification.calibration import calibrate
    from minibert.tasks.classification.evaluation import Split
    from minibert.tasks.classification.finetuning import add_dev_split

    original_splits = read_splits(get_data_directory() / dataset)
    label_space = LabelSpace.from_examples(original_splits["train"])
    for seed in SEEDS:
        splits = add_dev_split(original_splits, label_space, TrainingOptions(seed=seed))
        dev = splits["dev"]
        test = splits.get("test", dev)
        classifier = Classifier.fit(splits["train"], dev=dev, seed=seed, calibrate=False, quiet=True, **model_options)
        before = classifier.evaluate(test)
        calibrate(classifier, Split(dev, classifier.labels.encode(dev)))
        after = classifier.evaluate(test)
        errors = f"{before['calibration_error']:.4f}, then {after['calibration_error']:.4f}"
        print(f"{dataset}, seed {seed}: accuracy {before['accuracy']:.4f}, error {errors}", flush=True)


def _measure_few_shot(dataset: str, rows_per_class: int) -> None:
    """Compare with logistic regression on frozen embeddings, using the best of three penalties on the test rows."""
    from sklearn.linear_model import LogisticRegression

    from minibert import Classifier, Embedder

    train, test = _load_splits(dataset)
    embedder = Embedder.load(MINILM)
    test_vectors = embedder.embed(test.texts)
    measurements = []
    for seed in SEEDS:
        sample = _sample_examples(train, dict.fromkeys(sorted(set(train.labels)), rows_per_class), seed)
        start_time = time.perf_counter()
        classifier = Classifier.fit(sample, model=MINILM, task="classification", seed=seed, quiet=True)
        seconds = time.perf_counter() - start_time
        metrics = classifier.evaluate(test)
        vectors = embedder.embed(sample.texts)
        probes = [LogisticRegression(C=C, max_iter=1000).fit(vectors, sample.labels) for C in (1, 10, 100)]
        probe_scores = [probe.score(test_vectors, test.labels) for probe in probes]
        measurements.append([metrics["accuracy"], metrics["calibration_error"], seconds, *probe_scores])
    accuracy, error, seconds, *probe_scores = np.mean(measurements, 0)
    summary = f"{accuracy:.4f} in {seconds:.0f} s, error {error:.3f}; frozen {max(probe_scores):.4f}"
    print(f"{dataset}, {rows_per_class} per class: {summary}", flush=True)


def _measure_chinese_few_shot() -> None:
    """Compare the two candidates for the default Chinese model, on every tenth dev row of THUCNews."""
    from minibert import Classifier, read_splits

    splits = read_splits(get_data_directory() / "thucnews")
    train = splits["train"]
    dev = splits["dev"].take(range(0, len(splits["dev"]), 10))
    for model, seed in product((PARAPHRASE, CHINESE), SEEDS):
        sample = _sample_examples(train, dict.fromkeys(sorted(set(train.labels)), 8), seed)
        start_time = time.perf_counter()
        classifier = Classifier.fit(sample, model=model, task="classification", seed=seed, quiet=True)
        seconds = time.perf_counter() - start_time
        print(f"{model}, seed {seed}: {classifier.score(dev):.4f} in {seconds:.0f} s", flush=True)


def _measure_audit() -> None:
    """Corrupt 500 labels of Banking77, and count those among the first 500 results of `audit`."""
    from minibert import audit

    train, _ = _load_splits("banking77")
    for seed in SEEDS:
        generator = np.random.default_rng(seed)
        labels = list(train.labels)
        corrupted_rows = generator.choice(len(labels), 500, replace=False).tolist()
        for row in corrupted_rows:
            labels[row] = str(generator.choice(sorted(set(train.labels) - {labels[row]})))
        start_time = time.perf_counter()
        detected_rows = {issue.row for issue in audit(train.texts, labels)[:500]} & set(corrupted_rows)
        seconds = time.perf_counter() - start_time
        print(f"seed {seed}: {len(detected_rows)} of the 500 corrupted rows come first, in {seconds:.0f} s")


def _measure_new_class(model: str, class_count: int) -> None:
    """Train on `class_count` classes, then continue with 20 rows of a new class and 5 of each old class."""
    from minibert import Classifier

    train, test = _load_splits("banking77")
    for seed in SEEDS:
        shuffled_classes = np.random.default_rng(seed).permutation(sorted(set(train.labels))).tolist()
        new_class, *old_classes = shuffled_classes[: class_count + 1]
        old_test = _sample_examples(test, dict.fromkeys(old_classes, 1000), 0)
        new_test = _sample_examples(test, {new_class: 1000}, 0)
        initial_train = _sample_examples(train, dict.fromkeys(old_classes, 1000), seed)
        extension_train = _sample_examples(train, dict.fromkeys(old_classes, 5) | {new_class: 20}, seed + 1)
        with tempfile.TemporaryDirectory() as directory:
            initial = Classifier.fit(initial_train, model=model, out=directory, quiet=True)
            extended = Classifier.fit(extension_train, model=directory, quiet=True)
        old_scores = f"{initial.score(old_test):.4f}, then {extended.score(old_test):.4f}"
        print(f"seed {seed}: old classes {old_scores}; the new class {extended.score(new_test):.4f}", flush=True)


def _measure_rare_class(dataset: str, rare_fraction: float) -> None:
    """Train one class against all others on 3,000 rows, of which that class has `rare_fraction`, with five seeds."""
    from minibert import Classifier, read_splits

    train = read_splits(get_data_directory() / dataset)["train"]
    rare_label = {"sst2": "0", "goemotions": "3", "banking77": "top_up_failed"}[dataset]
    is_rare = np.array(train.labels) == rare_label
    rare_count = round(3000 * rare_fraction)
    for seed in range(5):
        generator = np.random.default_rng(seed)
        rare_rows = generator.permutation(np.flatnonzero(is_rare))[:rare_count]
        rows = np.concatenate([rare_rows, generator.permutation(np.flatnonzero(~is_rare))[: 3000 - rare_count]])
        log_entries = []
        texts = [train.texts[row] for row in rows]
        classifier = Classifier.fit(texts, is_rare[rows], TINY, seed=seed, callbacks=[log_entries.append], quiet=True)
        evaluations = [entry["dev"] for entry in log_entries if "dev" in entry]
        best_f1 = max(metrics["macro_f1"] for metrics in evaluations)
        most_accurate = max(evaluations, key=lambda metrics: (metrics["accuracy"], -metrics["loss"]))
        saved_f1 = classifier.metrics["dev"]["macro_f1"]
        summary = f"macro F1 {saved_f1:.3f}; best {best_f1:.3f}; by accuracy {most_accurate['macro_f1']:.3f}"
        print(f"{dataset}, seed {seed}: {summary}", flush=True)


CASES = {
    "rare-sst2": partial(_measure_rare_class, "sst2", 0.06),
    "rare-goemotions": partial(_measure_rare_class, "goemotions", 0.05),
    "rare-banking77": partial(_measure_rare_class, "banking77", 0.03),
    "calibration-banking77": partial(_measure_calibration, "banking77", model=TINY),
    "calibration-sst2": partial(_measure_calibration, "sst2", model=TINY),
    "calibration-thucnews": partial(_measure_calibration, "thucnews", arch="textcnn"),
    **{
        f"{dataset}-{count}": partial(_measure_few_shot, dataset, count)
        for dataset, count in product(FEW_SHOT_DATASETS, FEW_SHOT_ROWS_PER_CLASS)
    },
    "thucnews-8": _measure_chinese_few_shot,
    "audit": _measure_audit,
    "new-class-minilm": partial(_measure_new_class, MINILM, 8),
    "new-class-tiny": partial(_measure_new_class, TINY, 76),
}


def run_case(name: str, round_count: int) -> None:
    """Run the case `name` once for each of its seeds, regardless of `round_count`."""
    CASES[name]()
