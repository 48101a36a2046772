"""Saving on file systems that lack an operation, as network and cloud mounts do. The failures are injected."""

import errno
import os
import shutil
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from minibert import Classifier
from minibert.filesystem.files import write_atomically
from minibert.weights.model_directory import lock_for_writing
from tests.support.helpers import ROOT, TOY, assert_close, copy_checkpoint, generate_reviews, run_cli, write_reviews

fcntl = pytest.importorskip("fcntl")

TEXTS, LABELS = generate_reviews(40)


def fit_classifier(output_directory, **settings):
    return Classifier.fit(TEXTS, LABELS, TOY, out=output_directory, max_steps=2, device="cpu", quiet=True, **settings)


def inject_error(monkeypatch, module, name, code, condition=lambda *_: True):
    original_function = getattr(module, name)

    def raise_error(*arguments, **options):
        if condition(*arguments):
            raise OSError(code, os.strerror(code))
        return original_function(*arguments, **options)

    monkeypatch.setattr(module, name, raise_error)


def create_changed_classifier():
    classifier = Classifier.load(TOY, "cpu")
    classifier.model.classifier.bias.data += 1
    return classifier


def assert_same_logits(directory, expected):
    assert_close(Classifier.load(directory, "cpu").decision_function(TEXTS), expected.decision_function(TEXTS))


def acquire_lock(directory):
    with lock_for_writing(directory):
        pass


@pytest.mark.parametrize("flock_error", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_training_saves_without_directory_rename_flock_chmod_or_fsync(tmp_path, monkeypatch, flock_error):
    copy_checkpoint(TOY, tmp_path)
    for name in ("replace", "rename"):
        inject_error(monkeypatch, os, name, errno.ENOTSUP, lambda source, _: os.path.isdir(source))
    for name in ("chmod", "fchmod", "chown", "link"):
        inject_error(monkeypatch, os, name, errno.EPERM)
    inject_error(monkeypatch, os, "fsync", errno.EINVAL)
    inject_error(monkeypatch, fcntl, "flock", flock_error)
    classifier = fit_classifier(tmp_path, overwrite=True)
    assert_same_logits(tmp_path, classifier)
    assert not list(tmp_path.rglob(".*"))


def test_file_system_without_file_rename_raises_before_training(tmp_path, monkeypatch):
    inject_error(monkeypatch, os, "replace", errno.ENOSYS)
    log_entries = []
    with pytest.raises(OSError, match=r"cannot save to .*run: its file system cannot rename a file"):
        fit_classifier(tmp_path / "run", callbacks=[log_entries.append])
    assert log_entries == []
    assert os.listdir(tmp_path) == []


def test_writers_exclude_each_other_without_flock(tmp_path, monkeypatch):
    inject_error(monkeypatch, fcntl, "flock", errno.ENOLCK)
    with ThreadPoolExecutor(1) as pool:
        with lock_for_writing(tmp_path):
            assert isinstance(pool.submit(acquire_lock, tmp_path).exception(), FileExistsError)
        assert pool.submit(acquire_lock, tmp_path).exception() is None


@pytest.mark.parametrize("lock_name", [".minibert-lock-marker", ".minibert-swap-marker"])
def test_stale_lock_error_names_the_file(tmp_path, monkeypatch, lock_name):
    inject_error(monkeypatch, fcntl, "flock", errno.ENOSYS)
    monkeypatch.setattr("minibert.filesystem.transaction.SWAP_MARKER_TIMEOUT", 0.1)
    (tmp_path / lock_name).write_text("1\nanother-host\n")
    with pytest.raises(FileExistsError, match=f"{lock_name}: if that process was killed, delete"):
        fit_classifier(tmp_path)
    (tmp_path / lock_name).unlink()
    assert fit_classifier(tmp_path).metrics


def test_lock_file_that_nfs_renamed_does_not_admit_two_writers(tmp_path, monkeypatch):
    """An NFS client renames an open file instead of unlinking it, so a waiter can lock the previous owner's file."""
    has_opened = threading.Event()
    was_released = threading.Event()
    has_entered = threading.Event()
    may_exit = threading.Event()
    original_flock = fcntl.flock

    def delay_flock(descriptor, operation):
        if threading.current_thread() is not threading.main_thread():
            has_opened.set()
            was_released.wait(10)
        original_flock(descriptor, operation)

    def hold_lock():
        with lock_for_writing(tmp_path, timeout=5):
            has_entered.set()
            may_exit.wait(10)

    def rename_open_file(path, missing_ok=False):
        if path.exists():
            path.rename(path.with_name(f".nfs{path.stat().st_ino}"))

    monkeypatch.setattr(fcntl, "flock", delay_flock)
    monkeypatch.setattr(Path, "unlink", rename_open_file)
    with ThreadPoolExecutor(1) as pool:
        with lock_for_writing(tmp_path):
            pool.submit(hold_lock)
            assert has_opened.wait(10)
        was_released.set()
        assert has_entered.wait(10)
        try:
            with pytest.raises(FileExistsError):
                acquire_lock(tmp_path)
        finally:
            may_exit.set()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_save_overwrites_a_file_that_is_a_mount_point(tmp_path, monkeypatch, name):
    busy_path = copy_checkpoint(TOY, tmp_path) / name
    inject_error(monkeypatch, os, "replace", errno.EBUSY, lambda _, target: Path(target) == busy_path)
    inject_error(monkeypatch, os, "unlink", errno.EBUSY, lambda path: Path(path) == busy_path)
    classifier = create_changed_classifier()
    classifier.save(tmp_path, overwrite=True)
    assert_same_logits(tmp_path, classifier)


def test_save_that_cannot_replace_a_file_is_completed_by_a_later_load(tmp_path, monkeypatch):
    classifier = create_changed_classifier()
    busy_path = copy_checkpoint(TOY, tmp_path) / "vocab.txt"
    with monkeypatch.context() as patch:
        inject_error(patch, os, "replace", errno.EPERM, lambda _, target: Path(target) == busy_path)
        with pytest.raises(OSError, match=r"vocab\.txt cannot be replaced"):
            classifier.save(tmp_path, overwrite=True)
    assert_same_logits(tmp_path, classifier)


def test_save_committed_in_format_1_is_completed(tmp_path):
    classifier = create_changed_classifier()
    classifier.save(tmp_path / "new")
    directory = copy_checkpoint(TOY, tmp_path / "model", without=["config.json"])
    committed = shutil.move(tmp_path / "new", directory / ".minibert-saved")
    (committed / ".stale").mkdir()
    for parent in (directory, committed / ".stale"):
        (parent / "added_tokens.json").write_text("{}")
    assert_same_logits(directory, classifier)
    assert not (directory / "added_tokens.json").exists()
    assert not list(directory.glob(".*"))


def test_save_syncs_the_directory_after_its_last_rename(tmp_path, monkeypatch):
    states = []
    monkeypatch.setattr(
        os,
        "fsync",
        lambda descriptor: states.append((os.fstat(descriptor).st_ino, (tmp_path / "config.json").exists())),
    )
    Classifier.load(TOY).save(tmp_path)
    assert (tmp_path.stat().st_ino, True) in states


def test_replaced_files_keep_their_mode(tmp_path, capsys):
    directory = copy_checkpoint(TOY, tmp_path / "model")
    output_path = tmp_path / "output.csv"
    output_path.touch()
    modes = {output_path: 0o600, directory / "model.safetensors": 0o640, directory / "config.json": 0o444}
    for path, mode in modes.items():
        path.chmod(mode)
    Classifier.load(TOY).save(directory, overwrite=True)
    input_path = write_reviews(tmp_path / "input.tsv", 2)
    assert run_cli(capsys, "predict", TOY, input_path, "--out", output_path, "--overwrite")[0] == 0
    assert {path: stat.S_IMODE(path.stat().st_mode) for path in modes} == modes
    with write_atomically(output_path) as partial_path:
        assert stat.S_IMODE(partial_path.stat().st_mode) == 0o600


@pytest.mark.slow
def test_next_writer_removes_temporary_files_of_a_killed_writer(tmp_path):
    program = """
import os, pathlib, sys
from minibert.filesystem.files import write_atomically
directory = pathlib.Path(sys.argv[1])
with write_atomically(directory / "output.csv") as first, write_atomically(directory / "training_state.pt") as second:
    first.write_text("incomplete")
    second.write_text("incomplete")
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    assert len(os.listdir(tmp_path)) == 2
    with write_atomically(tmp_path / "output.csv") as partial_path:
        partial_path.write_text("complete")
        acquire_lock(tmp_path)  # which must keep the file of a live writer
    assert os.listdir(tmp_path) == ["output.csv"]
