"""Conversion of the data flags to file paths and file readers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial

from ..data.pairs import read_pairs
from ..data.splits import find_splits
from ..data.text_files import FilePath
from ..options import BaselineOptions, ClassifierOptions, FileOptions, pop_options
from ..tasks.question_answering.squad import read_squad
from ..tasks.tagging.conll import read_conll
from .parser import PAIR_TASKS, Arguments, check_inapplicable_flags, pop_arguments

_TAGGING_FILE_OPTIONS = ("encoding", "text_column", "label_column", "input_format", "delimiter", "sheet")


def pop_split_paths(arguments: Arguments) -> Mapping[str, FilePath]:
    """Remove the data flags from `arguments`, and return the paths by split. Explicit files override --data."""
    explicit_paths = pop_arguments(arguments, ("class_names", "dev", "test", "train"))
    return find_splits(arguments.pop("data"), explicit_paths) if "data" in arguments else explicit_paths


def create_task_reader(task: str, arguments: Arguments) -> Callable[[FilePath], Sequence[Sequence[object]]]:
    """Return a function that reads a file of tagged sentences, of questions or of text pairs.

    Args:
        task: "tagging", "answering", "embedding" or "reranking".
        arguments: The reader's options are removed from it. Any other file or classifier option raises ValueError.
    """
    read_file: Callable[[FilePath], Sequence[Sequence[object]]]
    if task in PAIR_TASKS:
        read_file = partial(read_pairs, options=pop_options(FileOptions, arguments))
    elif task == "tagging":
        read_file = partial(read_conll, **pop_arguments(arguments, _TAGGING_FILE_OPTIONS))
    else:
        read_file = partial(read_squad, **pop_arguments(arguments, ["encoding"]))
    options_classes = (FileOptions, ClassifierOptions, BaselineOptions)
    classifier_flags = [field.name for options_class in options_classes for field in fields(options_class)]
    check_inapplicable_flags(arguments, classifier_flags, f"to {task}")
    return read_file
