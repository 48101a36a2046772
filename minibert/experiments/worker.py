"""Trains each run in a new process, so that its peak memory is its own and no run affects another.

A worker reads the data and the runs from standard input. On Linux it then forks for each run, so an experiment imports
torch and transfers its data only once. Elsewhere, each run gets its own worker. A worker saves its run and exits when
its standard input closes, which also happens if the parent is killed. It writes an exception to standard output.

`multiprocessing` is not used, because it would import the caller's script again.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module

import torch

from ..data.examples import Examples
from ..devices import tune_allocator
from ..reports.text_report import make_printable
from .runs import Run

CAN_FORK = sys.platform == "linux"  # the system libraries of macOS do not support a fork without an exec
# Each run would import these on first use, to open a checkpoint and to write its report.
_PRELOADED_MODULES = ("huggingface_hub.hf_api", "matplotlib.figure", "matplotlib.backends.backend_svg")
# Ctrl-C reaches the parent too, which then closes the worker's standard input.
_WORKER_CODE = f"import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); from {__name__} import main; main()"


def train_runs(runs: Sequence[Run], splits: Mapping[str, Examples]) -> None:
    """Train `runs` in order, and raise the exception of a run that fails. A run that diverges only has no result."""
    for worker_runs in [runs] if CAN_FORK and runs else [[run] for run in runs]:
        _run_worker(pickle.dumps((worker_runs, splits, torch.get_num_threads())))


def _run_worker(request: bytes) -> None:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-P", "-c", _WORKER_CODE]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    assert worker.stdin
    assert worker.stdout
    try:
        with suppress(BrokenPipeError):  # the exit status reports a worker that did not start
            worker.stdin.write(request)
            worker.stdin.flush()
        pickled_error = worker.stdout.read()
    except KeyboardInterrupt:
        raise KeyboardInterrupt("stopped; to continue, repeat this with `resume=True`") from None
    finally:
        worker.communicate()  # closes standard input, and waits until the run is saved
    if pickled_error:
        raise pickle.loads(pickled_error)
    if worker.returncode:
        raise OSError("the training process was killed, perhaps for lack of memory")


def main() -> None:
    """The entry point of a worker."""
    error_descriptor = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        runs, splits, thread_count = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the parent was interrupted before it sent them
        return
    tune_allocator()
    for module_name in _PRELOADED_MODULES:
        with suppress(ImportError):
            import_module(module_name)
    gc.freeze()  # otherwise a collection in a forked process copies the pages of all imported objects
    for run in runs:
        if sys.platform == "linux" and (process_id := os.fork()):
            if os.waitpid(process_id, 0)[1]:
                os._exit(1)
            continue
        try:
            _train_run(run, splits, thread_count)
        except BaseException as error:
            error.add_note(f"In the run {run.name}:\n{traceback.format_exc()}")
            with open(error_descriptor, "wb") as file:
                file.write(_pickle_error(error))
            os._exit(1)
        os._exit(0)
    os._exit(0)  # unloading torch would take another half second


def _train_run(run: Run, splits: Mapping[str, Examples], thread_count: int) -> None:
    threading.Thread(target=_terminate_at_end_of_input, daemon=True).start()
    torch.set_num_threads(thread_count)
    run.print_title()
    try:
        run.train(splits)
    except FloatingPointError as error:  # one learning rate of an experiment may be too high
        print(make_printable(f"{run.name} diverged: {error}"), file=sys.stderr)


def _terminate_at_end_of_input() -> None:
    os.read(sys.stdin.fileno(), 1)
    signal.raise_signal(signal.SIGTERM)  # the training loop defers it until the state is saved


def _pickle_error(error: BaseException) -> bytes:
    """Some exceptions of other libraries cannot be unpickled, so those become an OSError with the same message."""
    try:
        pickled_error = pickle.dumps(error)
        pickle.loads(pickled_error)
    except (pickle.PickleError, TypeError, AttributeError):
        return pickle.dumps(OSError(f"{type(error).__name__}: {error}"))
    return pickled_error
