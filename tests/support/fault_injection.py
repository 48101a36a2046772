"""Interrupt saves and training runs at each file operation: python -m tests.support.fault_injection JOB DIRECTORY

The tests start this module in a new process, because an audit hook cannot be removed, and because forking is safe only
in a process that has started no threads. It prints the result of the job as JSON.
"""

import itertools
import json
import os
import shutil
import signal
import sys
from collections import Counter
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import torch
import torch.distributed

from minibert import Classifier, Embedder
from minibert.cli import main
from tests.support.helpers import TOY, load_weights, write_reviews

FILE_EVENTS = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod", "open")


def fork_process(function):
    """Call `function` in a child process, and return the process ID."""
    process_id = os.fork()
    if process_id == 0:
        try:
            os._exit(function() or 0)
        finally:
            os._exit(1)
    return process_id


def wait_for_exit_code(process_id):
    return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])


def create_classifier(version):
    """The weights, the labels and the tokenizer each identify `version`."""
    classifier = Classifier.load(TOY, "cpu")
    classifier.model.classifier.bias.data[0] = 10 + version
    classifier.config.id2label = {index: f"{version}-{index}" for index in range(3)}
    classifier.tokenizer.model_max_length = 30 + version
    return classifier


def load_version(directory):
    """Return the version of the classifier in `directory`, and assert that all its files have that version."""
    classifier = Classifier.load(directory, "cpu")
    version = int(classifier.classes_[0][0])
    assert classifier.model.classifier.bias[0] == 10 + version
    assert classifier.tokenizer.model_max_length == 30 + version
    return version


def interrupt_saves(signal_number):
    """Raise `signal_number` at each file operation of a save in turn, and return the version that each leaves."""
    create_classifier(0).save("old")
    Path("old/notes.txt").write_text("a file of the user")
    Path("old/added_tokens.json").write_text("{}")
    new_classifier = create_classifier(1)

    def save_with_fault(fault_index):
        operation_indices = itertools.count()

        def inject_signal(event, arguments):
            if event in FILE_EVENTS and next(operation_indices) == fault_index:
                signal.raise_signal(signal_number)

        sys.addaudithook(inject_signal)
        new_classifier.save("model", overwrite=True)

    versions = []
    for fault_index in itertools.count():
        replace_directory("model", "old")
        exit_code = wait_for_exit_code(fork_process(partial(save_with_fault, fault_index)))
        versions.append(load_version("model"))
        assert Path("model/added_tokens.json").exists() == (versions[-1] == 0)
        new_classifier.save("model", overwrite=True)
        assert set(os.listdir("model")) == set(os.listdir("old")) - {"added_tokens.json"}
        if exit_code == 0:
            return versions


def load_during_saves():
    """Return the versions that are loaded while another process saves two versions alternately."""
    classifiers = [create_classifier(0), create_classifier(1)]
    classifiers[0].save("model")

    def save_repeatedly():
        for classifier in itertools.cycle(classifiers):
            classifier.save("model", overwrite=True)

    process_id = fork_process(save_repeatedly)
    versions = []
    try:
        while len(versions) < 150 or len(set(versions)) < 2:
            versions.append(load_version("model"))
            Embedder.load("model", "cpu")
            assert os.waitpid(process_id, os.WNOHANG) == (0, 0)
    finally:
        os.kill(process_id, signal.SIGKILL)
    return versions


def replace_directory(directory, source):
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(source, directory)


def list_entries(directory):
    """Return the size of each file under `directory`, and None for each subdirectory."""
    paths = Path(directory).rglob("*")
    return {path.relative_to(directory): path.stat().st_size if path.is_file() else None for path in paths}


def record_crash_states(directory, function):
    """Call `function`, and return a copy of `directory` for each state that it has before a file operation.

    Buffered data is not in a copy, so a copy is exactly what SIGKILL at that operation would leave.
    """
    snapshots = []
    previous_listing = None
    is_recording = True

    def record_snapshot(event, arguments):
        nonlocal is_recording, previous_listing
        if not is_recording or event not in FILE_EVENTS:
            return
        is_recording = False  # copying raises audit events too
        listing = list_entries(directory)
        if listing != previous_listing:
            snapshots.append(shutil.copytree(directory, f"snapshot-{len(snapshots)}"))
        previous_listing = listing
        is_recording = True

    sys.addaudithook(record_snapshot)
    assert function() == 0
    is_recording = False
    return snapshots


def assert_same_weights(directory, expected_directory):
    torch.testing.assert_close(load_weights(directory), load_weights(expected_directory), atol=0, rtol=0)


def list_visible_files(directory):
    """Return the size of each file in `directory`, except for locks, staged files and temporary files."""
    return frozenset((path, size) for path, size in list_entries(directory).items() if ".minibert" not in str(path))


def recover_crashed_runs():
    """Load and resume the crash states of a run that overwrites its starting model, and count the cases."""
    arguments = ["train", "--train", str(write_reviews(Path("train.tsv"), 20)), "--model", "model", "--out", "model"]
    arguments += ["--max-steps", "4", "--eval-every", "2", "--device", "cpu", "--overwrite", "--quiet"]
    create_classifier(0).save("old")
    shutil.copytree("old", "model")
    snapshots = record_crash_states("model", partial(main, arguments))
    shutil.move("model", "new")
    counts = Counter()
    unfinished_snapshots = {}
    for snapshot in snapshots:
        has_old_model = len(Classifier.load(snapshot, "cpu").classes_) == 3
        assert_same_weights(snapshot, "old" if has_old_model else "new")
        counts["old_model" if has_old_model else "new_model"] += 1
        if has_old_model:  # of states that differ only in temporary files, resume the last
            unfinished_snapshots[list_visible_files(snapshot)] = snapshot
    for snapshot in unfinished_snapshots.values():
        replace_directory("model", snapshot)
        counts["resumed" if Path("model/unfinished-run/training_state.pt").exists() else "restarted"] += 1
        assert main([*arguments, "--resume"]) == 0
        assert_same_weights("model", "new")
        assert sorted(os.listdir("model")) == sorted(os.listdir("new"))
    return counts


if __name__ == "__main__":
    jobs = {
        "kill_saves": partial(interrupt_saves, signal.SIGKILL),
        "interrupt_saves": partial(interrupt_saves, signal.SIGINT),
        "load_during_saves": load_during_saves,
        "recover_crashed_runs": recover_crashed_runs,
    }
    job = jobs[sys.argv[1]]
    os.chdir(sys.argv[2])
    torch.set_num_threads(1)
    sys.modules["matplotlib"] = None  # omits report.html, which is slow to write
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with redirect_stdout(sys.stderr):
        result = job()
    print(json.dumps(result))
