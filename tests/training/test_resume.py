"""A resumed run produces the weights and the log of an uninterrupted run."""

import re
import signal
import subprocess
import sys
import time

import pytest
import torch

from minibert import Classifier, pretrain
from tests.support.helpers import SIGKILL, TOY, generate_reviews, load_weights, run_cli, write_reviews
from tests.support.training import QUIET_CPU, MeanPoolingClassifier, create_interrupt_callback, fit_classifier, read_log


def read_log_without_timings(directory):
    return [{key: value for key, value in entry.items() if key != "seconds"} for entry in read_log(directory)]


def read_saved_step(directory):
    return torch.load(directory / "training_state.pt")["progress"]["step"]


def assert_same_run(actual_directory, expected_directory):
    torch.testing.assert_close(load_weights(actual_directory), load_weights(expected_directory), atol=0, rtol=0)
    assert read_log_without_timings(actual_directory) == read_log_without_timings(expected_directory)


@pytest.mark.slow
@pytest.mark.unix
@pytest.mark.parametrize("signal_number", [SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_train_command_resumes_after_signal(tmp_path, capsys, signal_number, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)  # match the subprocess
    arguments = ["train", "--model", TOY, "--train", write_reviews(tmp_path / "train.tsv", 83)]
    arguments += ["--class-weights", "1,3", "--lr", "1e-3", "--device", "cpu", "--quiet"]
    arguments += ["--max-steps", 400, "--batch-size", 8, "--eval-every", 13, "--patience", 999]
    directory = tmp_path / "interrupted"
    log_path = directory / "log.jsonl"
    command = [sys.executable, "-m", "minibert", *arguments, "--out", directory]
    process = subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not (log_path.exists() and log_path.read_text().count("\n") > 45):
        time.sleep(0.01)
    process.send_signal(signal_number)
    _, error = process.communicate()
    assert process.returncode == (-9 if signal_number == SIGKILL else 130)
    assert "Traceback" not in error
    assert 0 < read_saved_step(directory) < 400

    _, _, error = run_cli(capsys, *arguments, "--out", directory)
    assert "--resume" in error
    _, _, error = run_cli(capsys, *arguments, "--out", directory, "--resume", "--lr", "2e-3")
    assert re.search(r"\blr\b.*0\.001.*0\.002", error)
    assert run_cli(capsys, *arguments, "--out", directory, "--resume")[0] == 0
    assert run_cli(capsys, *arguments, "--out", tmp_path / "uninterrupted")[0] == 0
    assert_same_run(directory, tmp_path / "uninterrupted")


@pytest.mark.parametrize(
    "step", [pytest.param(1, marks=pytest.mark.slow), 16, pytest.param(30, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("task", ["classification", "pretraining"])
def test_run_resumes_from_any_step(tmp_path, task, step):
    texts, labels = generate_reviews(83)
    (tmp_path / "text.txt").write_text("\n\n".join(texts))

    def train(name, **options):
        options |= {"out": tmp_path / name, "model": TOY, "lr": 1e-3, "max_steps": 30, "batch_size": 8} | QUIET_CPU
        if task == "pretraining":
            pretrain(tmp_path / "text.txt", next_sentence=True, **options)
        else:
            Classifier.fit(texts, labels, class_weights="1,3", **options)

    train("uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train("interrupted", callbacks=[create_interrupt_callback(step)])
    assert read_saved_step(tmp_path / "interrupted") == min(step + 1, 30)
    train("interrupted", resume=True)
    assert_same_run(tmp_path / "interrupted", tmp_path / "uninterrupted")


def test_custom_module_run_resumes(tmp_path):
    def train(name, **options):
        torch.manual_seed(0)
        model = MeanPoolingClassifier()
        fit_classifier(model=model, out=tmp_path / name, max_steps=20, dropout=0.1, **options)
        return model.state_dict()

    with pytest.raises(KeyboardInterrupt, match=r"step 8\b.*\b20\b.*resume=True"):
        train("interrupted", callbacks=[create_interrupt_callback(7)])
    with pytest.raises(ValueError, match=r"metric.*macro_f1.*loss"):
        train("interrupted", resume=True, metric="loss")
    torch.testing.assert_close(train("interrupted", resume=True), train("uninterrupted"), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("predates_few_shot", [False, True])
def test_small_dataset_resumes_with_original_training_method(predates_few_shot, tmp_path):
    def train(name, **options):
        Classifier.fit(generate_reviews(21)[0], [0, 1, 2] * 7, TOY, out=tmp_path / name, **options, **QUIET_CPU)

    initial_options = {"few_rows": False} if predates_few_shot else {}
    train("uninterrupted", **initial_options)
    with pytest.raises(KeyboardInterrupt):
        train("interrupted", callbacks=[create_interrupt_callback(3)], **initial_options)
    if predates_few_shot:
        state_path = tmp_path / "interrupted" / "training_state.pt"
        state = torch.load(state_path)
        del state["identity"]["few_rows"]
        del state["legacy_rules"]
        state["format_version"] = 1
        torch.save(state, state_path)
    with pytest.raises(KeyboardInterrupt):
        train("interrupted", resume=True, callbacks=[create_interrupt_callback(5)])
    train("interrupted", resume=True)
    expected = load_weights(tmp_path / "uninterrupted")
    torch.testing.assert_close(load_weights(tmp_path / "interrupted"), expected, rtol=0, atol=0)


def test_binary_baseline_run_of_state_version_1_resumes_with_its_defaults(tmp_path):
    options = {"arch": "textcnn", "hidden_size": 4, "dev_share": 0, "out": tmp_path, **QUIET_CPU}
    rows = generate_reviews(8)
    version_1_defaults = {"lr": 4e-3, "epochs": 30}
    with pytest.raises(KeyboardInterrupt):
        Classifier.fit(*rows, callbacks=[create_interrupt_callback(2)], **version_1_defaults, **options)
    state = torch.load(tmp_path / "training_state.pt")
    del state["legacy_rules"]
    torch.save(state | {"format_version": 1}, tmp_path / "training_state.pt")
    settings = Classifier.fit(*rows, resume=True, **options).metrics["training"]["settings"]
    assert settings.items() >= version_1_defaults.items()
