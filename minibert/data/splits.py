"""Find the train, dev and test files in a directory, and read them with the same columns."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar, Unpack

from ..options import FileOptions
from .examples import Examples, TextOrPair, convert_to_examples, iterate_inputs, read_labelled_examples
from .tables.class_directories import list_entries
from .tables.columns import MissingLabelsError, select_columns
from .tables.headers import ColumnRequest
from .tables.reader import ReaderKeywords, is_table, open_table
from .tables.table import TableLike
from .text_files import FilePath, get_suffix

log = logging.getLogger("minibert")

Split = TypeVar("Split")
EvaluationData = Examples | TableLike | Sequence[Iterable[object]]  # the sequence is (texts, labels)

_SPLIT_NAME_PATTERNS = {"train": "train", "dev": "dev|valid|validation|val", "test": "test"}
_PREFERRED_SUFFIXES = (".txt", ".tsv", ".csv", ".jsonl")
_IGNORED_SUFFIXES = (".py", ".ipynb", ".sh", ".log", ".md", ".yaml", ".yml", ".bak", ".pkl", ".pt", ".npy", ".zip")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train(ing)?|dev|eval|val|valid|validation|test(ing|[ab])?)(set|data)?(?![a-z])")


def find_splits(data_directory: FilePath, explicit_files: Mapping[str, FilePath] | None = None) -> dict[str, Path]:
    """Find the train, dev, test and class-name files in `data_directory`, or in its subdirectory `data`.

    `explicit_files` replace the files of the same splits. A warning names each other file that resembles a split.
    """
    root = Path(data_directory)
    if not root.is_dir():
        raise FileNotFoundError(f"{root}: no such directory")
    explicit_paths = {split: Path(path) for split, path in (explicit_files or {}).items()}
    candidates: list[Path] = []
    for directory in filter(Path.is_dir, (root, root / "data")):
        entries = [path for path in list_entries(directory) if get_suffix(path) not in _IGNORED_SUFFIXES]
        candidates += [path for path in entries if _SPLIT_WORD.search(path.name.lower())]
        if _find_split("train", entries):
            files = {
                split: path
                for split in _SPLIT_NAME_PATTERNS
                if (path := explicit_paths.get(split) or _find_split(split, entries))
            }
            class_files = [path for path in entries if path.name.lower() in ("class.txt", "classes.txt", "labels.txt")]
            used_paths = {path.resolve() for path in files.values()}
            if unused_paths := [str(path) for path in candidates if path.resolve() not in used_paths]:
                remedy = "To use one, pass it as the dev or test file"
                log.warning("These files look like splits, but are not used: %s. %s.", ", ".join(unused_paths), remedy)
            return files | ({"class_names": class_files[0]} if class_files else {}) | explicit_paths
    listing = ", ".join(path.name for path in sorted(root.iterdir())[:20]) or "nothing"
    cause = f"{root} has no training file, such as train.csv or train.txt. Found: {listing}"
    raise FileNotFoundError(f"{cause}. {_suggest_remedy(root, candidates)}")


def _suggest_remedy(root: Path, candidates: list[Path]) -> str:
    if any(re.search(r"label|(?<![a-z])y(?![a-z])", path.name.lower()) for path in candidates):
        return "If the texts and the labels are in separate files, join them into one file with two columns"
    if not candidates and sum(path.is_dir() for path in list_entries(root)) > 1:
        return f"If each subdirectory is a class, pass {root} itself as the training file"
    return "Rename the training file, or pass it directly"


def _find_split(split: str, entries: list[Path]) -> Path | None:
    """Match names such as train.char.bmes, train-v2.0.json and train-00000-of-00001.parquet, or else a directory."""
    pattern = re.compile(rf"({_SPLIT_NAME_PATTERNS[split]})($|\.|-\d+-of-|[-_]v\d[\d.]*(\.|$))", re.IGNORECASE)
    matching_entries = [path for path in entries if pattern.match(path.name)]
    files = [path for path in matching_entries if path.is_file()]
    unversioned = [path for path in files if not re.match(r"[a-z]+[-_]v", path.name, re.IGNORECASE)]
    preferred = [path for path in unversioned if "".join(path.suffixes).lower() in _PREFERRED_SUFFIXES]
    matches = preferred or unversioned or files
    if not matches:  # an output directory that is called test, for example, has no class directories
        matches = [path for path in matching_entries if path.is_dir() and any(map(Path.is_dir, list_entries(path)))]
    if len(matches) > 1:
        listing = " and ".join(path.name for path in matches)
        advice = "join them into one file" if "-of-" in listing else f"name the {split} file itself"
        raise ValueError(f"{matches[0].parent} has {listing}: {advice}")
    return matches[0] if matches else None


def read_splits(folder: FilePath, **options: Unpack[ReaderKeywords]) -> dict[str, Examples]:
    """Read a data directory into a dictionary with the key "train" and, if their files exist, "dev" and "test".

    Args:
        folder: The directory that contains files such as train.csv, dev.csv and test.csv.
        **options: Fields of `FileOptions`, such as `text_column`, `label_column` or `encoding`.
    """
    return read_split_files(find_splits(folder), FileOptions(**options), test_is_optional=True)


def read_split_files(
    files: Mapping[str, FilePath],
    options: FileOptions,
    test_is_optional: bool,
    column_request: ColumnRequest | None = None,
) -> dict[str, Examples]:
    """Read `files`, as `find_splits` returns them. Dev and test are read with the columns of the training file.

    With `test_is_optional`, a test file without labels is skipped.
    """
    class_names = files.get("class_names")
    train = read_labelled_examples(files["train"], options, column_request or ColumnRequest(labels=True), class_names)
    read_file = partial(
        read_labelled_examples, options=options, column_request=create_column_request(train), class_names=class_names
    )
    return {"train": train} | read_evaluation_splits(files, read_file, test_is_optional)


def read_evaluation_splits(
    files: Mapping[str, FilePath], read_file: Callable[[FilePath], Split], test_is_optional: bool
) -> dict[str, Split]:
    """Read the dev and test entries of `files` with `read_file`.

    With `test_is_optional`, a test file without labels, which is common in public data sets, is skipped.
    """
    splits = {}
    for split in filter(files.__contains__, ("dev", "test")):
        try:
            splits[split] = read_file(files[split])
        except MissingLabelsError:
            if split != "test" or not test_is_optional:
                raise
            log.warning("%s has no labels, so it is not scored.", files[split])
    return splits


def read_unlabelled_inputs(path: FilePath, options: FileOptions, train: Examples) -> list[TextOrPair]:
    """Read the texts or pairs in `path` with the columns of `train`.

    If its suffix differs from that of the training file, only the encoding in `options` applies.
    """
    has_same_suffix = get_suffix(path) == get_suffix(train.path or "")
    options = replace(options, label_column=None) if has_same_suffix else FileOptions(encoding=options.encoding)
    column_request = create_column_request(train)._replace(labels=False)
    table = open_table(path, options, column_request)
    return list(iterate_inputs(table, select_columns(table, options, column_request)))


def convert_to_splits(
    texts: Examples | TableLike | Iterable[object],
    labels: Iterable[object] | None,
    dev: EvaluationData | None,
    test: EvaluationData | None,
    options: FileOptions,
    column_request: ColumnRequest | None = None,
) -> dict[str, Examples]:
    """Convert data in memory with `convert_to_examples`. `dev` and `test` use the columns of the training data."""
    train = convert_to_examples(texts, labels, options, column_request)
    splits = {"train": train}
    for name, data in {"dev": dev, "test": test}.items():
        if data is None:
            continue
        if isinstance(data, Examples) or is_table(data):
            splits[name] = convert_to_examples(data, None, options, create_column_request(train))
        elif len(data) == 2:
            splits[name] = convert_to_examples(data[0], data[1], options, create_column_request(train))
        else:
            raise TypeError(f"{name} must be (texts, labels), a table, or the result of read_examples")
    return splits


def create_column_request(train: Examples) -> ColumnRequest:
    """Return a request for the columns that `train` was read from."""
    return ColumnRequest(True, bool(train.pairs), train.columns)
