"""Distilled students and their teacher in every runtime: test accuracy, and rows per second."""

import json
import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..harness.reference_runtimes import PredictFunction, create_loaders, load_classifier
from ..harness.runner import Workload, measure_workloads
from ..harness.workloads import CHINESE, MINILM, get_data_directory

if TYPE_CHECKING:
    from minibert import Examples

CASES = ("banking77", "thucnews", "textcnn")
LABELLED_ROW_COUNT = 20_000  # of THUCNews's training rows; the others are used without labels
TEACHER_ROW_COUNTS = {"banking77": 1024, "thucnews": 128}  # in a timed round; a student gets eight times as many


def _load_splits(dataset: str) -> dict[str, "Examples"]:
    from minibert import read_splits

    splits = read_splits(get_data_directory() / dataset)
    if dataset == "thucnews":
        splits["dev"] = splits["dev"].take(range(0, 10_000, 2))
    return splits


def _train_teacher(dataset: str, runs_directory: Path) -> Path:
    """Return the directory of the teacher for `dataset`. Train it unless it is already in `runs_directory`."""
    from minibert import Classifier

    directory = runs_directory / f"{dataset}-teacher"
    if directory.exists():
        return directory
    splits = _load_splits(dataset)
    if dataset == "banking77":
        Classifier.fit(splits["train"], model=MINILM, few_rows=False, out=directory)
    else:
        train = splits["train"].take(range(LABELLED_ROW_COUNT))
        dev = splits["dev"].take(range(0, 5000, 5))
        Classifier.fit(train, model=CHINESE, dev=dev, epochs=1, eval_every=625, out=directory)
    return directory


def _train_student(name: str, dataset: str, teacher: Path, runs_directory: Path) -> Path:
    """Return the directory of the student for the case `name`. Train it unless it is already in `runs_directory`."""
    from minibert import distill

    directory = runs_directory / f"{name}-student"
    if directory.exists():
        return directory
    splits = _load_splits(dataset)
    train = splits.pop("train")
    options = {"arch": "textcnn"} if name == "textcnn" else {}
    if name == "thucnews":
        options = {"unlabelled": train.texts[LABELLED_ROW_COUNT:], "max_drop": 0.5}
        train = train.take(range(LABELLED_ROW_COUNT))
    start_time = time.perf_counter()
    distill(teacher, train, **splits, **options, out=directory)
    print(f"Distilling took {(time.perf_counter() - start_time) / 60:.1f} minutes.")
    return directory


def _create_workload(load: Callable[[], PredictFunction], timed_texts: list[str], scored_texts: list[str]) -> Workload:
    predict = load()
    return lambda round_index: predict(timed_texts if round_index else scored_texts)


def run_case(name: str, round_count: int) -> None:
    """Score the models of the case `name` in the warm-up round, and time them for `round_count` rounds."""
    from minibert import Classifier, export_onnx

    runs_directory = Path(os.environ["MINIBERT_RUNS"])
    dataset = "thucnews" if name == "textcnn" else name
    teacher = _train_teacher(dataset, runs_directory)
    student = _train_student(name, dataset, teacher, runs_directory)
    student_loaders = {"student": partial(load_classifier, student)}
    teacher_loaders = {}
    if name != "textcnn":
        onnx_path = runs_directory / f"{name}-student.onnx"
        export_onnx(student, onnx_path, True, "int8")
        student_loaders["student int8"] = partial(load_classifier, student, "int8")
        student_loaders["student ONNX int8"] = partial(load_classifier, onnx_path)
        export_directory = runs_directory / f"{dataset}-runtimes"
        if not export_directory.exists():
            shutil.copytree(teacher, export_directory)
        teacher_loaders = create_loaders(export_directory)
        del teacher_loaders["minibert modules"]

    test = _load_splits(dataset)["test"]
    order = np.random.default_rng(0).permutation(len(test)).tolist()
    texts = test.take(order).texts
    targets = Classifier.load(student).labels.encode(test)[order]
    # The fp32 teacher has the same logits in every runtime. Only the first runtime is scored on all rows.
    equivalent_runtimes = [runtime for runtime in teacher_loaders if not runtime.endswith(("int8", "bf16"))][1:]
    row_counts = {}
    factories = {}
    for runtime, load in (student_loaders | teacher_loaders).items():
        timed_texts = texts[: TEACHER_ROW_COUNTS[dataset] * (8 if runtime in student_loaders else 1)]
        scored_texts = timed_texts if runtime in equivalent_runtimes else texts
        row_counts[runtime] = len(timed_texts)
        factories[runtime] = partial(_create_workload, load, timed_texts, scored_texts)
    results = measure_workloads(factories, round_count)

    metrics = json.loads((student / "metrics.json").read_text(encoding="utf-8"))
    print(f"\n**{name}**, student {metrics['training']['distillation']['chosen']}\n")
    print("| | accuracy | rows/s | range | largest error |\n|---|--:|--:|--:|--:|")
    for runtime, result in results.items():
        expected = results["student" if runtime in student_loaders else "minibert Classifier"].output
        error = abs(result.output - expected[: len(result.output)]).max()
        if runtime in equivalent_runtimes and error > 1e-3:
            raise AssertionError(f"the logits of {runtime} differ from minibert's by {error}")
        logits = expected if runtime in equivalent_runtimes else result.output
        accuracy = (logits.argmax(1) == targets).mean()
        row_count = row_counts[runtime]
        speed = f"{row_count / result.median:.0f}"
        speed_range = f"{row_count / max(result.seconds):.0f} to {row_count / min(result.seconds):.0f}"
        print(f"| {runtime} | {100 * accuracy:.2f} | {speed} | {speed_range} | {error:.0e} |", flush=True)
