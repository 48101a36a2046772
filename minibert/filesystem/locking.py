"""A reentrant lock between threads and processes, which also works on a file system without `flock`."""

import errno
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

log = logging.getLogger("minibert")

_POLL_SECONDS = 0.01
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)
_acquired_locks: set[tuple[int, int, Path]] = set()  # (process ID, thread ID, lock file)


def _get_lock_key(path: Path) -> tuple[int, int, Path]:
    return os.getpid(), threading.get_ident(), path.resolve()


def is_lock_held(path: Path) -> bool:
    """Return whether the calling thread holds the lock `path`."""
    return _get_lock_key(path) in _acquired_locks


@contextmanager
def hold_lock(path: Path, timeout: float, marker_timeout: float) -> Iterator[None]:
    """Lock `path`, or raise FileExistsError after `timeout` seconds. A negative timeout is unlimited.

    Without `flock`, the lock is the existence of a marker file, and `marker_timeout` applies. The operating system
    does not release that lock when its process is killed.
    """
    key = _get_lock_key(path)
    if key in _acquired_locks:
        yield
        return
    with ExitStack() as stack:
        if not _acquire_system_lock(path, timeout, stack):
            _acquire_marker_lock(path.with_name(f"{path.name}-marker"), marker_timeout, stack)
        stack.callback(_acquired_locks.discard, key)
        _acquired_locks.add(key)
        yield


def _create_busy_error(path: Path, remedy: str = "wait for it, or choose another directory") -> FileExistsError:
    return FileExistsError(f"another run or save is writing to {path.parent}, and holds the lock {path}: {remedy}")


def _remove_lock_file(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


if sys.platform == "win32":

    def _acquire_system_lock(path: Path, timeout: float, stack: ExitStack) -> bool:
        from filelock import FileLock, Timeout

        stack.callback(_remove_lock_file, path)  # fails while another process has the file open
        try:
            stack.enter_context(FileLock(os.fspath(path), timeout))
        except Timeout as error:
            raise _create_busy_error(path) from error
        return True

else:
    import fcntl

    def _acquire_system_lock(path: Path, timeout: float, stack: ExitStack) -> bool:
        """Return False if the file system has no `flock`. The release is added to `stack`.

        filelock is not used here: it reports ENOLCK as contention or as a failure, depending on its version, and
        it does not detect a lock file that was unlinked on NFS.
        """
        deadline = math.inf if timeout < 0 else time.monotonic() + timeout
        while True:
            with ExitStack() as attempt:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                attempt.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # The previous owner may have unlinked the file since it was opened here.
                    if os.path.samestat(os.fstat(descriptor), path.stat()):
                        attempt.callback(_remove_lock_file, path)
                        stack.push(attempt.pop_all())
                        return True
                    continue
                except FileNotFoundError:
                    continue
                except OSError as error:
                    if error.errno in _FLOCK_UNSUPPORTED:
                        _remove_lock_file(path)
                        return False
                    if error.errno not in (errno.EAGAIN, errno.EACCES):
                        raise
            if time.monotonic() >= deadline:
                raise _create_busy_error(path)
            time.sleep(_POLL_SECONDS)


def _acquire_marker_lock(path: Path, timeout: float, stack: ExitStack) -> None:
    from filelock import SoftFileLock, Timeout

    remedy = "if that process was killed, delete the lock file"
    if timeout < 0 and path.exists():
        log.warning("Waiting for the process that holds the lock %s: %s.", path, remedy)
    try:
        stack.enter_context(SoftFileLock(os.fspath(path), timeout=timeout))
    except Timeout as error:
        raise _create_busy_error(path, remedy) from error
