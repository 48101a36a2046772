"""Readers for small files, whose errors include the path, and atomic file writes."""

import errno
import json
import os
import shutil
import stat
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, overload

JsonObject = dict[str, Any]

MAX_TEXT_BYTES = 256 * 2**20  # the largest BERT vocabulary file has 14 MB


def check_not_lfs_pointer(path: Path) -> None:
    """Raise ValueError if `path` contains a Git LFS pointer instead of the file's content."""
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its directory")


def read_text(path: Path) -> str:
    """Read a UTF-8 file of at most MAX_TEXT_BYTES bytes."""
    check_not_lfs_pointer(path)
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_TEXT_BYTES // 2**20} MB")
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line_number}: not UTF-8 text") from error


@overload
def read_json(path: Path) -> JsonObject: ...
@overload
def read_json(path: Path, expected_type: type[list]) -> list[Any]: ...
def read_json(path: Path, expected_type: type = dict) -> object:
    """Parse the JSON file `path`. Raise ValueError unless its top level is of `expected_type`, dict or list."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
    except RecursionError as error:
        raise ValueError(f"{path}: the JSON is nested too deeply") from error
    if not isinstance(content, expected_type):
        raise ValueError(f"{path}: expected a JSON {'object' if expected_type is dict else 'list'}")
    return content


def write_json(path: Path, content: object, indent: int | None = 2) -> None:
    """Write `content` to `path` as UTF-8. With `indent=None`, the JSON is one line."""
    text = json.dumps(content, indent=indent, ensure_ascii=False) + "\n"
    path.write_text(text, encoding="utf-8", errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def write_files(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Write each entry of `contents`, whose keys are paths relative to `directory`."""
    for name, content in contents.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content)


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Add `path` to an OSError that has no file name, such as the error for a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = os.fspath(path)
        raise


def _sync_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # some mounts have no fsync
            raise


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        _sync_descriptor(file.fileno())


def sync_directory(directory: Path) -> None:
    """Make renames in `directory` durable, if it exists and can be opened. Windows cannot open a directory."""
    with suppress(PermissionError, FileNotFoundError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            _sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def copy_permissions(source: Path, target: Path) -> None:
    """Give `target` the group and mode of `source`, if `source` exists and the file system permits it."""
    with suppress(OSError):
        if os.name == "posix":
            os.chown(target, -1, source.stat().st_gid)
    with suppress(OSError):
        target.chmod(stat.S_IMODE(source.stat().st_mode))


def move_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`. If `target` is a mount point, or is in use on Windows, overwrite its content."""
    try:
        source.replace(target)
    except OSError as error:
        is_busy = error.errno in (errno.EBUSY, errno.EXDEV) or (os.name == "nt" and error.errno == errno.EACCES)
        if not is_busy or target.is_symlink():
            raise
        shutil.copyfile(source, target)
        sync_file(target)
        source.unlink()


def _get_partial_prefix(path: Path) -> str:
    return f".minibert-partial-{zlib.crc32(os.fsencode(path.name)):08x}-"


def remove_partial_files(path: Path) -> None:
    """Delete the temporary files that killed writers of `path` left."""
    for partial_path in list(path.parent.glob(f"{_get_partial_prefix(path)}*")):
        with suppress(OSError):
            partial_path.unlink()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. Once complete, that file replaces `path` with the same permissions."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_partial_files(path)
    partial_path = path.with_name(_get_partial_prefix(path) + uuid.uuid4().hex)
    try:
        with add_path_to_errors(path):
            if path.exists():  # the content of a private file is also private while it is written
                partial_path.touch(stat.S_IMODE(path.stat().st_mode) | stat.S_IRUSR | stat.S_IWUSR)
            yield partial_path
            sync_file(partial_path)
            copy_permissions(path, partial_path)
            move_file(partial_path, path)
            sync_directory(path.parent)
    finally:
        partial_path.unlink(missing_ok=True)
