"""Read a directory that has a subdirectory for each class, and a file for each text."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from ..text_files import FilePath, get_suffix, read_lines
from .columns import MissingLabelsError
from .table import Record, Table, peek_sample

log = logging.getLogger("minibert")

_SYSTEM_NAMES = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__")
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx", ".parquet")


def list_entries(directory: FilePath) -> list[Path]:
    """Return the sorted entries of `directory`, without hidden files and those that the system or Excel adds."""
    return [Path(directory, name) for name in sorted(os.listdir(directory)) if _is_user_file(name)]


def read_class_directories(directory: FilePath, encoding: str) -> Table:
    """Return a table with the columns file, text and label. The files are in sorted order."""
    files_by_entry = {entry: find_files(entry) for entry in list_entries(directory)}
    files_by_class = {entry.name: files for entry, files in files_by_entry.items() if files}
    if not files_by_class:
        layout = "a subdirectory for each class, with a file for each text"
        raise MissingLabelsError(
            f"{directory} is a directory, but does not have {layout}. Pass a table, such as a CSV file"
        )
    if unused_names := [entry.name for entry, files in files_by_entry.items() if not files]:
        listing = ", ".join(unused_names)
        log.warning(
            "%s: these entries are not class directories with files, and are not used: %.500s.", directory, listing
        )

    def read_records() -> Iterator[Record]:
        labelled_files = ((label, file) for label, files in files_by_class.items() for file in files)
        for file_number, (label, file) in enumerate(labelled_files, 1):
            if get_suffix(file) in _TABLE_SUFFIXES:
                raise ValueError(f"{file} is a table, but each file in a class directory is one text. Pass the table")
            text = "".join([line for _, line in read_lines(file, encoding)]).strip()
            yield file_number, [file.relative_to(directory).as_posix(), text, label]

    return Table(directory, ["file", "text", "label"], *peek_sample(read_records()), "file")


def _is_user_file(name: str) -> bool:
    return not name.startswith((".", "~$")) and not name.endswith("~") and name.lower() not in _SYSTEM_NAMES


def find_files(directory: Path) -> list[Path]:
    """Return the files at any depth, or none if `directory` is a file. Symbolic links to directories are errors."""
    files = []
    for entry in list_entries(directory) if directory.is_dir() else ():
        files += find_files(entry) if entry.is_dir() and not entry.is_symlink() else [entry]
    return files
