"""Atomic updates of a directory: even if a save is interrupted, a reader gets all the old files or all the new files.

New files are written to a staging directory. Creating the commit marker commits the update. The files are
then moved to their targets, and the next reader or writer completes a move that was interrupted. No directory is
renamed, because cloud storage mounts cannot do that.
"""

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from .files import add_path_to_errors, copy_permissions, move_file, sync_directory, sync_file
from .locking import hold_lock

Result = TypeVar("Result")

# These names include the format version. Version 1 committed by renaming .minibert-saving to .minibert-saved.
STAGING_DIRECTORY = ".minibert-staging-v2"
_COMMIT_MARKER = ".minibert-commit-v2"
_V1_COMMITTED_DIRECTORY = ".minibert-saved"
_V1_STAGING_PATTERN = ".minibert-saving*"
_DELETIONS = ".stale"  # in the staging directory: an empty file for each file to delete
_CONFIG_FILE = Path("config.json")
LOCK_FILE = ".minibert-lock"
SWAP_MARKER_TIMEOUT = 60
_MAX_READ_ATTEMPTS = 50


def _hold_swap_lock(directory: Path) -> AbstractContextManager[None]:
    """Exclude other processes while files are moved to their targets."""
    return hold_lock(directory / ".minibert-swap", -1, SWAP_MARKER_TIMEOUT)


@contextmanager
def lock_directory(directory: Path, timeout: float) -> Iterator[None]:
    """Exclude other writers, recover from a killed writer, and raise now if `directory` does not support a save."""
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with hold_lock(directory / LOCK_FILE, timeout, timeout):
            with _hold_swap_lock(directory):
                _complete_commit(directory)
            for pattern in (STAGING_DIRECTORY, _V1_STAGING_PATTERN):
                for temporary_path in list(directory.glob(pattern)):
                    _remove_path(temporary_path)
            _check_file_rename(directory)
            yield
    finally:
        if is_new:
            with suppress(OSError):
                directory.rmdir()  # only if nothing was written


def _check_file_rename(directory: Path) -> None:
    staging = directory / STAGING_DIRECTORY
    try:
        staging.mkdir()
        (staging / "source").touch()
        (staging / "target").touch()
        try:
            (staging / "source").replace(staging / "target")
        except OSError as error:
            raise OSError(
                f"cannot save to {directory}: its file system cannot rename a file ({error.strerror}). "
                "Save to another directory, and copy the result"
            ) from error
    finally:
        _remove_path(staging)


@contextmanager
def stage_update(directory: Path, stale_names: Sequence[str]) -> Iterator[Path]:
    """Yield an empty directory whose files replace those of `directory`. The caller holds `lock_directory`.

    The files in `stale_names` are deleted in the same update. The caller may extend that list until it returns.
    """
    staging = directory / STAGING_DIRECTORY
    with add_path_to_errors(directory):
        try:
            staging.mkdir()
            yield staging
            _prepare_commit(directory, stale_names)
            with _hold_swap_lock(directory):
                (directory / _COMMIT_MARKER).touch()
                sync_directory(directory)
                _complete_commit(directory)
        finally:
            if _has_pending_commit(directory):  # after Ctrl-C during the move
                with _hold_swap_lock(directory):
                    _complete_commit(directory)
            _remove_path(staging)


def _prepare_commit(directory: Path, stale_names: Sequence[str]) -> None:
    """Write the staged files to disk, and raise while the old files are intact if a target cannot be changed."""
    staging = directory / STAGING_DIRECTORY
    for name in stale_names:
        if (directory / name).exists() and not (staging / name).exists() and _is_inside(directory / name, directory):
            (staging / _DELETIONS / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / _DELETIONS / name).touch()
    paths = _list_files(staging)
    for path in paths:
        target = _get_target(directory, path)
        if _is_mounted_read_only(target):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), os.fspath(target))
        sync_file(staging / path)
        if path.parts[0] != _DELETIONS:
            if target.is_dir() and not target.is_symlink():
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(target))
            copy_permissions(target, staging / path)
    for parent in {parent for path in paths for parent in path.parents}:
        sync_directory(staging / parent)


def _is_mounted_read_only(path: Path) -> bool:
    if os.name != "posix" or path.is_symlink() or not path.exists():
        return False
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)


def _list_files(directory: Path) -> list[Path]:
    return [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _is_inside(path: Path, directory: Path) -> bool:
    return path.parent.resolve().is_relative_to(directory.resolve())


def _get_target(directory: Path, staged_path: Path) -> Path:
    target = directory / (staged_path.relative_to(_DELETIONS) if staged_path.parts[0] == _DELETIONS else staged_path)
    if not _is_inside(target, directory):
        raise OSError(f"{target} is under a symbolic link that points outside {directory}: remove the link")
    return target


def _has_pending_commit(directory: Path) -> bool:
    return (directory / _COMMIT_MARKER).exists() or (directory / _V1_COMMITTED_DIRECTORY).exists()


def _complete_commit(directory: Path) -> None:
    """Apply a committed update. This may be interrupted and repeated at any point. The caller holds the swap lock."""
    if (directory / _V1_COMMITTED_DIRECTORY).exists():
        _apply_update(directory / _V1_COMMITTED_DIRECTORY, directory)
    if (directory / _COMMIT_MARKER).exists():
        _apply_update(directory / STAGING_DIRECTORY, directory)
        (directory / _COMMIT_MARKER).unlink()
        sync_directory(directory)  # a marker that reappeared would commit the next, incomplete staging directory


def _apply_update(staging: Path, directory: Path) -> None:
    paths = [] if staging.is_symlink() else _list_files(staging)
    paths.sort(key=lambda path: (path == _CONFIG_FILE, path.parts[0] != _DELETIONS))
    targets = [_get_target(directory, path) for path in paths]
    if _CONFIG_FILE in paths:  # it is restored last, so that other programs find no model and not a mixed one
        with suppress(OSError):
            (directory / _CONFIG_FILE).unlink()
    for path, target in zip(paths, targets, strict=True):
        try:
            if path.parts[0] == _DELETIONS:
                _remove_path(target)
                with suppress(OSError):
                    target.parent.rmdir()  # a module's directory, once it is empty
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                move_file(staging / path, target)
        except OSError as error:
            raise OSError(
                f"{target} cannot be replaced ({error.strerror}). The remaining files of the save are in {staging}: "
                f"once the file can be replaced, the next load of {directory} completes the save"
            ) from error
    for parent in {target.parent for target in targets}:
        sync_directory(parent)
    _remove_path(staging)


def _get_version(directory: Path, names: Sequence[str]) -> list[tuple[int, int, int]] | None:
    """Return a value that changes with every save, or None during a save."""
    version = []
    for name in names:
        with suppress(OSError):
            status = (directory / name).stat()
            version.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return None if _has_pending_commit(directory) else version


def read_consistently(directory: Path, names: Sequence[str], read: Callable[[], Result]) -> Result:
    """Call `read` until no save has changed the files `names` during the call. Only a repeated call takes a lock."""
    for _ in range(_MAX_READ_ATTEMPTS):
        if (version := _get_version(directory, names)) is not None:
            try:
                result = read()
                if _get_version(directory, names) == version:
                    return result
            except Exception:
                if _get_version(directory, names) == version:
                    raise
        if os.access(directory, os.W_OK):
            with _hold_swap_lock(directory):
                _complete_commit(directory)
                return read()
        time.sleep(0.1)
    raise OSError(f"a save to {directory} is in progress or was interrupted: load it once with write permission")
