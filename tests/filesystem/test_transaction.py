"""An interrupted or concurrent save never loses a model or mixes the files of two models."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import minibert
from minibert import Classifier
from tests.support.helpers import (
    ROOT,
    SIGKILL,
    TOY,
    assert_close,
    copy_checkpoint,
    generate_reviews,
    load_weights,
    write_reviews,
)

TEXTS, LABELS = generate_reviews(60)
USER_FILES = {"notes.txt", "vectors-00001-of-00002.safetensors", ".savings.csv", ".saved"}
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


def fit_classifier(output_directory, model=TOY, labels=LABELS, **settings):
    return Classifier.fit(TEXTS, labels, model, out=output_directory, max_steps=8, device="cpu", quiet=True, **settings)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def create_interrupt_callbacks(step):
    def raise_interrupt(entry):
        if entry["step"] == step and "loss" in entry:
            signal.raise_signal(signal.SIGINT)

    return [raise_interrupt]


def run_fault_injection(job, directory):
    command = [sys.executable, "-m", "tests.support.fault_injection", job, directory]
    result = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=400)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout)


@pytest.mark.parametrize("job", ["kill_saves", "interrupt_saves"])
@pytest.mark.unix
@pytest.mark.slow
def test_save_interrupted_at_any_file_operation_leaves_one_complete_model(job, tmp_path):
    versions = run_fault_injection(job, tmp_path)
    assert versions == sorted(versions)
    assert versions.count(0) > 20
    assert versions.count(1) > 5


@pytest.mark.unix
@pytest.mark.slow
def test_load_during_concurrent_saves_returns_one_complete_model(tmp_path):
    assert set(run_fault_injection("load_during_saves", tmp_path)) == {0, 1}


@pytest.mark.unix
@pytest.mark.slow
def test_overwriting_run_recovers_from_crash_at_any_file_operation(tmp_path):
    counts = run_fault_injection("recover_crashed_runs", tmp_path)
    assert counts["old_model"] > 50
    assert counts["new_model"] > 10
    assert counts["restarted"] > 0
    assert counts["resumed"] > 5


def test_loaded_model_is_independent_of_weights_file(tmp_path):
    classifier = Classifier.load(copy_checkpoint(TOY, tmp_path), "cpu")
    before = classifier.decision_function(TEXTS)
    path = tmp_path / "model.safetensors"
    with path.open("rb+") as file:
        file.write(bytes(path.stat().st_size))
    assert_close(classifier.decision_function(TEXTS), before, 0)
    if sys.platform == "linux":
        assert str(path) not in Path("/proc/self/maps").read_text()


def test_overwrite_deletes_old_model_files_and_preserves_user_files(tmp_path):
    trained = fit_classifier(tmp_path)
    reports = {"metrics.json", "log.jsonl"}
    trained.save(tmp_path, overwrite=True)
    assert reports <= read_files(tmp_path).keys()  # they still describe the weights
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}, {"path": ".."}]')
    old_files = ["1_Pooling/config.json", "pytorch_model.bin", "model-00001-of-00002.safetensors", "added_tokens.json"]
    for name in (*old_files, "sentence_bert_config.json", *USER_FILES):
        (tmp_path / name).write_text("{}")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": old_files[2], "b": "../x"}}))
    minibert.convert(TOY, tmp_path, overwrite=True)
    model_files = {"config.json", "model.safetensors", "vocab.txt", "tokenizer.json", "tokenizer_config.json"}
    assert set(os.listdir(tmp_path)) == model_files | USER_FILES


def test_save_to_directory_without_model_deletes_nothing(tmp_path):
    for name in (*USER_FILES, "modules.json"):
        (tmp_path / name).write_text("[]")
    Classifier.load(TOY).save(tmp_path)
    assert {*USER_FILES, "modules.json"} < set(os.listdir(tmp_path))


@pytest.mark.parametrize("overwriting", [False, True])
def test_resume_raises_if_model_was_saved_after_interruption(tmp_path, overwriting):
    with pytest.raises(KeyboardInterrupt):
        fit_classifier(
            copy_checkpoint(TOY, tmp_path) if overwriting else tmp_path,
            overwrite=overwriting,
            callbacks=create_interrupt_callbacks(4),
        )
    Classifier.load(TOY).save(tmp_path, overwrite=True)
    with pytest.raises(FileExistsError):
        fit_classifier(tmp_path, resume=True)


@pytest.mark.unix
def test_save_through_symlink_raises_before_changing_files(tmp_path):
    classifier = Classifier.load(TOY)
    before = read_files(copy_checkpoint(TOY, tmp_path / "m"))
    (tmp_path / "m" / "pool").symlink_to(tmp_path)
    classifier.auxiliary_files = {"pool/config.json": b"{}"}
    with pytest.raises(OSError, match="under a symbolic link"):
        classifier.save(tmp_path / "m", overwrite=True)
    assert read_files(tmp_path / "m") == before
    assert Classifier.load(tmp_path / "m").predict("a")


@pytest.mark.unix
def test_pending_commit_cannot_delete_files_outside_directory(tmp_path):
    directory = copy_checkpoint(TOY, tmp_path / "model")
    (directory / "link").symlink_to(tmp_path)
    (directory / ".minibert-saved" / ".stale" / "link").mkdir(parents=True)
    for path in (tmp_path / "user.txt", directory / ".minibert-saved" / ".stale" / "link" / "user.txt"):
        path.write_text("")
    with pytest.raises(OSError, match="under a symbolic link"):
        Classifier.load(directory)
    assert (tmp_path / "user.txt").exists()


def test_concurrent_run_in_same_directory_raises(tmp_path):
    errors = []

    def start_second_run(entry):
        if entry["step"] == 1:
            errors.append(pool.submit(fit_classifier, tmp_path, overwrite=True).exception())

    with ThreadPoolExecutor(1) as pool:
        fit_classifier(tmp_path, callbacks=[start_second_run])
    assert errors
    assert all("another run or save is writing" in str(error) for error in errors)
    assert fit_classifier(tmp_path, overwrite=True).metrics
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_old_model_remains_until_overwriting_run_finishes(tmp_path):
    fit_classifier(tmp_path)
    before = read_files(tmp_path)
    labels = ["happy", "sad"] * 30
    with pytest.raises(FloatingPointError):
        fit_classifier(tmp_path, labels=labels, overwrite=True, lr=1e30)
    with pytest.raises(KeyboardInterrupt):
        fit_classifier(tmp_path, labels=labels, overwrite=True, callbacks=create_interrupt_callbacks(4))
    assert read_files(tmp_path) == before
    assert Classifier.load(tmp_path / "unfinished-run").classes_.tolist() == ["happy", "sad"]
    (tmp_path / "unfinished-run" / "notes.txt").write_text("a file of the user")
    fit_classifier(tmp_path, labels=labels, resume=True)
    (tmp_path / "unfinished-run" / "notes.txt").unlink()
    (tmp_path / "unfinished-run").rmdir()
    assert set(os.listdir(tmp_path)) == before.keys()
    assert b"happy" in read_files(tmp_path)["metrics.json"]
    torch.testing.assert_close(
        load_weights(tmp_path), fit_classifier(None, labels=labels).model.state_dict(), atol=0, rtol=0
    )


def test_invalid_arguments_create_no_output_directory(tmp_path):
    with pytest.raises(ValueError, match="max_length"):
        fit_classifier(tmp_path / "run", max_length=999)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("arch", ["bert", "textcnn"])
def test_resume_raises_if_starting_checkpoint_changed(tmp_path, arch):
    base = copy_checkpoint(TOY, tmp_path / "base")
    with pytest.raises(KeyboardInterrupt):
        fit_classifier(tmp_path / "run", base, arch=arch, callbacks=create_interrupt_callbacks(4))
    changed = load_weights(TOY)
    changed["bert.embeddings.word_embeddings.weight"][-1] += 1
    save_file(changed, base / "model.safetensors")
    with pytest.raises(ValueError, match="its starting checkpoint differs"):
        fit_classifier(tmp_path / "run", base, arch=arch, resume=True)
    assert (
        fit_classifier(tmp_path / "run", copy_checkpoint(TOY, base), arch=arch, resume=True).metrics["training"][
            "steps"
        ]
        == 8
    )


@pytest.mark.parametrize(
    ("command", "limit"),
    [("embed TOY a.tsv", 20_000), ("convert TOY --out m --overwrite", 20_000), ("train --out m --overwrite", 200_000)],
)
@pytest.mark.unix
@pytest.mark.slow
def test_full_disk_exits_with_one_line_error(command, limit, tmp_path):
    write_reviews(tmp_path / "a.tsv", 100)
    before = read_files(copy_checkpoint(TOY, tmp_path / "m"))
    arguments = command.replace("TOY", str(TOY)).split()
    arguments += ["--train", "a.tsv", "--model", TOY, "--quiet"] if arguments[0] == "train" else []
    set_limit_code = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit})); import runpy; "
    launcher = [sys.executable, "-u", "-B", "-c", set_limit_code + "runpy.run_module('minibert', run_name='__main__')"]
    with (tmp_path / "out.jsonl").open("w") as output_file:
        result = subprocess.run(
            [*launcher, *arguments], stdout=output_file, stderr=subprocess.PIPE, cwd=tmp_path, env=ENVIRONMENT
        )
    assert result.returncode == 1
    assert result.stderr.count(b"\n") == 1
    assert b"File too large" in result.stderr
    assert read_files(tmp_path / "m") == before
    assert not list(tmp_path.rglob(".minibert*"))


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, SIGKILL])
@pytest.mark.unix
@pytest.mark.slow
def test_compare_worker_saves_and_exits_with_parent(signal_number, tmp_path):
    arguments = ["compare", "--train", write_reviews(tmp_path / "a.tsv", 60), "--out", tmp_path, "--arch", "textcnn"]
    command = [sys.executable, "-m", "minibert", *arguments, "--max-steps", "1000000", "--quiet"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, env=ENVIRONMENT, start_new_session=True)
    try:
        log = tmp_path / "textcnn" / "log.jsonl"
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.05)
        process.send_signal(signal_number)
        error = process.communicate(timeout=60)[1]  # which waits for every process that holds the pipe
    finally:
        subprocess.run(["kill", "-9", "--", f"-{process.pid}"], capture_output=True)
    assert process.returncode == (130 if signal_number == signal.SIGTERM else -9)
    assert b"Traceback" not in error
    assert torch.load(tmp_path / "textcnn" / "training_state.pt")["progress"]["step"] >= 100
