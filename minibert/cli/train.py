"""The `train` command, and the final report that all training commands use."""

import os
import sys
from collections.abc import Callable

from ..data.splits import read_evaluation_splits, read_split_files
from ..data.text_files import get_suffix
from ..devices import tune_allocator
from ..inference.predictor import Predictor
from ..options import FileOptions, pop_options
from ..reports.text_report import JsonObject, build_distillation_table, format_report, format_table
from ..tasks.classification.classifier import Classifier
from ..tasks.embedding import Embedder
from ..tasks.pair_scoring import PairScorer
from ..tasks.question_answering.answerer import Answerer
from ..tasks.tagging.conll import CONLL_SUFFIXES
from ..tasks.tagging.tagger import Tagger
from ..training.distributed import is_launched_by_torchrun
from .data_files import create_task_reader, pop_split_paths
from .parser import Arguments, check_inapplicable_flags

_FIT_METHODS: dict[str, Callable[..., Predictor]] = {  # of the tasks other than classification
    "tagging": Tagger.fit,
    "answering": Answerer.fit,
    "embedding": Embedder.fit,
    "reranking": PairScorer.fit,
}


def run_train(arguments: Arguments) -> None:
    """Fine-tune a model for one of the tasks, save it to --out, and print its metrics."""
    tune_allocator()
    test_is_optional = "test" not in arguments
    explicit_flags = set(arguments)
    paths = pop_split_paths(arguments)
    if get_suffix(paths["train"]) in CONLL_SUFFIXES:
        arguments.setdefault("task", "tagging")
    predictor: Predictor
    if arguments.get("task") in _FIT_METHODS:
        task = arguments.pop("task")
        check_inapplicable_flags(explicit_flags, ["class_names"], f"to {task}")
        read_file = create_task_reader(task, arguments)
        train_examples = read_file(paths["train"])
        arguments |= read_evaluation_splits(paths, read_file, test_is_optional)
        predictor = _FIT_METHODS[task](train_examples, **arguments)
    else:
        file_options = pop_options(FileOptions, arguments)
        arguments |= read_split_files(paths, file_options, test_is_optional)
        predictor = Classifier.fit(arguments.pop("train"), **arguments)
    print_training_report(predictor.metrics, arguments["out"])


def print_training_report(metrics: JsonObject, output_directory: str) -> None:
    """Print each split in `metrics`, the training time and `output_directory`. Under torchrun, only rank 0 prints."""
    if is_launched_by_torchrun() and os.environ.get("RANK") != "0":
        return
    training = metrics["training"]
    sections = [format_report(scores, split) for split, scores in metrics.items() if split != "training"]
    if "distillation" in training:
        sections.append(format_table(*build_distillation_table(training["distillation"])))
    print("\n\n".join(sections))
    if not training["settings"]["quiet"]:
        print(f"Trained for {training['seconds']:.0f} s. The model is in {output_directory}.", file=sys.stderr)
