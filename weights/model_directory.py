"""The files of a model directory, and atomic updates of them."""

import filecmp
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..filesystem.files import read_json, remove_partial_files
from ..filesystem.locking import is_lock_held
from ..filesystem.transaction import (
    LOCK_FILE,
    STAGING_DIRECTORY,
    Result,
    lock_directory,
    read_consistently,
    stage_update,
)

PathLike = str | os.PathLike[str]

METRICS_FILE = "metrics.json"
LOG_FILE = "log.jsonl"
REPORT_FILE = "report.html"
REPORT_FILES = (METRICS_FILE, LOG_FILE, REPORT_FILE)
STATE_FILE = "training_state.pt"
UNFINISHED_RUN_DIRECTORY = "unfinished-run"  # in the output directory, for a run that will replace its model
OLD_TOKENIZER_FILES = ("special_tokens_map.json", "added_tokens.json")
# In the order in which sentence-transformers tries them. Its early releases named the file after the model family.
SENTENCE_CONFIG_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
SENTENCE_FILES = ("modules.json", *SENTENCE_CONFIG_FILES, "config_sentence_transformers.json")
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_FILES = (ADAPTER_CONFIG_FILE, *ADAPTER_WEIGHT_FILES)
VOCABULARY_FILES = ("vocab.txt", "tokenizer.json", "vocab.json")
_INDEX_FILES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", *_INDEX_FILES, *ADAPTER_FILES)
_MODEL_FILES = ("config.json", *_WEIGHT_FILES, "vocab.txt", "tokenizer.json", "tokenizer_config.json")


@contextmanager
def lock_for_writing(directory: Path, timeout: float = 0) -> Iterator[None]:
    """Exclude other writers, and delete the temporary files of a writer that was killed."""
    with lock_directory(directory, timeout):
        for name in (STATE_FILE, LOG_FILE):
            remove_partial_files(directory / name)
        yield


@contextmanager
def stage_directory_update(directory: PathLike, stale_names: Sequence[str] = (), timeout: float = 20) -> Iterator[Path]:
    """Yield an empty staging directory, whose files then replace the files of the same name in `directory`.

    The files in `stale_names` are deleted in the same update. Wait up to `timeout` seconds for another writer.
    """
    directory = Path(directory)
    if directory.name == STAGING_DIRECTORY:  # part of an enclosing update, which is already atomic
        yield directory
        return
    with lock_for_writing(directory, timeout), stage_update(directory, stale_names) as staging:
        yield staging


@contextmanager
def stage_model_update(directory: PathLike, overwrite: bool, ends_run: bool = False) -> Iterator[Path]:
    """Stage a complete model. The files of the previous model and of its run are deleted, and other files remain.

    Raise FileExistsError if `directory` contains a model and `overwrite` is false. If a callback saves during a run,
    the files of that run remain unless `ends_run` is true.
    """
    directory = Path(directory)
    stale_names: list[str] = []
    is_inside_run = is_lock_held(directory / LOCK_FILE) and not ends_run
    with stage_directory_update(directory, stale_names) as staging:
        if not overwrite:
            check_no_model(directory)
        yield staging
        if find_model_file(directory, STATE_FILE) and not is_inside_run:
            stale_names += _list_replaced_files(directory, staging)


def list_weight_files(directory: Path) -> list[str]:
    """Return the standard names of weights and adapters, and the shards that an index in `directory` lists."""
    names = list(_WEIGHT_FILES)
    for index_name in _INDEX_FILES:
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            names += set(read_json(directory / index_name)["weight_map"].values()) & set(os.listdir(directory))
    return names


def _list_replaced_files(directory: Path, staging: Path) -> list[str]:
    """Return the files of the model and the run in `directory` that the model in `staging` makes obsolete."""
    standard_names = [*_MODEL_FILES, *OLD_TOKENIZER_FILES, *SENTENCE_FILES]
    names = [*standard_names, *list_weight_files(directory), STATE_FILE]
    subdirectory_names = {UNFINISHED_RUN_DIRECTORY}
    with suppress(OSError, ValueError, KeyError, TypeError):
        subdirectory_names |= {entry["path"] for entry in read_json(directory / "modules.json", list)}
    for subdirectory in directory.iterdir():
        if subdirectory.name in subdirectory_names and subdirectory.is_dir():
            temporary_names = [path.name for path in subdirectory.glob(".minibert-*")]
            nested_names = [*standard_names, STATE_FILE, LOG_FILE, *temporary_names]
            names += [f"{subdirectory.name}/{name}" for name in nested_names]
    with suppress(OSError):  # minibert's reports remain only with the weights that they describe
        if _has_minibert_reports(directory) and not filecmp.cmp(
            directory / "model.safetensors", staging / "model.safetensors", shallow=False
        ):
            names += REPORT_FILES
    return names


def _has_minibert_reports(directory: Path) -> bool:
    with suppress(OSError, ValueError):
        return (directory / STATE_FILE).exists() or "training" in read_json(directory / METRICS_FILE)
    return False


def may_write_reports(directory: Path) -> bool:
    """Return whether writing the reports to `directory` would overwrite no file of another program."""
    return _has_minibert_reports(directory) or not any((directory / name).exists() for name in REPORT_FILES)


def find_model_file(directory: Path, *extra_names: str) -> str | None:
    """Return the name of a model file or of one of `extra_names` that exists in `directory`, or None."""
    names = (*_MODEL_FILES, "bert_config.json", *extra_names)
    return next((name for name in names if (directory / name).exists()), None)


def check_no_model(directory: PathLike, *extra_names: str) -> None:
    """Raise FileExistsError if `directory` contains a model file or one of `extra_names`."""
    if name := find_model_file(Path(directory), *extra_names):
        raise FileExistsError(
            f"{directory} already contains {name}: choose another directory, or pass `overwrite=True`"
        )


def read_model_consistently(directory: Path, read: Callable[[], Result]) -> Result:
    """Call `read` until no save has changed the model in `directory` during the call."""
    return read_consistently(directory, (*_MODEL_FILES, *SENTENCE_FILES), read)
