"""The `check` command and its diagnostic suite."""

import os
import shutil
import sys

import pytest

from minibert.acceleration import attention
from minibert.acceleration.cuda import graphs
from minibert.cli import check
from minibert.diagnostics import suite, task_cases, timing
from tests.support.fake_device import use_fake_device
from tests.support.helpers import ROOT, run_cli

FAKE_DEVICE_COMMAND = [sys.executable, str(ROOT / "tests" / "support" / "run_suite_on_fake_device.py")]


@pytest.fixture
def reduced_suite(monkeypatch):
    monkeypatch.setattr(
        task_cases, "TASK_CASES", {task: task_cases.TASK_CASES[task] for task in ("classification", "next sentence")}
    )
    monkeypatch.setattr(suite, "LENGTHS", {"short rows": [9, 2], "long rows": [130, 65]})
    write_checkpoint = task_cases.write_checkpoint

    def write_small_checkpoint(*arguments, **config_options):
        return write_checkpoint(*arguments, **config_options | task_cases.SMALL_CONFIG)

    monkeypatch.setattr(task_cases, "write_checkpoint", write_small_checkpoint)


def run_cuda_check(capfd, monkeypatch, child_command, library_directory=ROOT):
    monkeypatch.setattr(check, "CHILD_COMMAND", child_command)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(library_directory), str(ROOT)]))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with use_fake_device("cuda"):
        return run_cli(capfd, "check", "--device", "cuda")


def run_suite_on_fake_device(monkeypatch, **options):
    monkeypatch.setattr(timing, "measure_durations", lambda *_: {})
    with use_fake_device("cuda", **options):
        return suite.run_suite(suite.select_device("cuda"))


@pytest.mark.slow
def test_check_passes_on_cpu(capsys, reduced_suite):
    status, output, _ = run_cli(capsys, "check", "--device", "cpu")
    assert status == 0
    assert "All checks passed" in output
    assert "a training step" in output


@pytest.mark.slow
def test_suite_detects_attention_that_ignores_mask(reduced_suite, monkeypatch):
    fused = attention._run_fused_attention

    def attend_without_mask(query, key, value, _, dropout_probability):
        return fused(query, key, value, None, dropout_probability)

    monkeypatch.setattr(attention, "_run_fused_attention", attend_without_mask)
    failures = "\n".join(run_suite_on_fake_device(monkeypatch).failures)
    assert "next sentence, predict in fp32: the error is" in failures


@pytest.mark.slow
def test_suite_detects_replay_with_stale_inputs(reduced_suite, fast_cuda, monkeypatch):
    def replay_without_new_inputs(self, key, _):
        graph, _, result = self.captured[key]
        graph.replay()
        return result.clone()

    monkeypatch.setattr(graphs.GraphCache, "_replay", replay_without_new_inputs)
    failures = "\n".join(run_suite_on_fake_device(monkeypatch).failures)
    assert "repeated prediction, fp32, long rows: the error is" in failures
    assert "gradients in fit, bf16, short rows: the error is" in failures
    assert "gradients of modules" not in failures


@pytest.mark.slow
def test_check_approves_fast_path_with_correct_kernels(capfd, monkeypatch):
    pytest.importorskip("triton")
    status, output, _ = run_cuda_check(capfd, monkeypatch, FAKE_DEVICE_COMMAND)
    assert status == 0, output
    assert output.count("Relative error of each kernel") == 1  # not on the default path
    assert "MINIBERT_FAST_CUDA=1 is safe to set" in output.splitlines()[-1]


@pytest.mark.slow
def test_check_fails_with_broken_kernel(capfd, monkeypatch, tmp_path):
    pytest.importorskip("triton")
    shutil.copytree(ROOT / "minibert", tmp_path / "minibert")
    path = tmp_path / "minibert" / "acceleration" / "cuda" / "kernels" / "layer_norm.py"
    path.write_text(path.read_text().replace("grad_scale += grad_output * z", "grad_scale += grad_output"))
    status, output, error = run_cuda_check(capfd, monkeypatch, FAKE_DEVICE_COMMAND, tmp_path)
    assert status == 1
    assert "fast path, LayerNorm kernel in fp16: the error is" in output
    assert "fast path, gradients in fit, bf16, short rows: the error is" in output
    assert "default path, " not in output
    assert "MINIBERT_FAST_CUDA=1 is not safe" in output.splitlines()[-1]
    assert "send us this output" in error


@pytest.mark.slow
def test_check_reports_child_process_crash(capfd, monkeypatch):
    status, output, _ = run_cuda_check(capfd, monkeypatch, [sys.executable, "-c", "raise SystemExit(7)"])
    assert status == 1
    assert "fast path, its process ended with exit status 7" in output
    assert "is not safe" in output
