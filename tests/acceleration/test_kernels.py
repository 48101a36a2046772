"""The Triton kernels against float64: on a CUDA device if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.helpers import ROOT

pytest.importorskip("triton")

from minibert.diagnostics import kernel_checks

HAS_CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_CUDA else "cpu")
pytestmark = [pytest.mark.gpu] if HAS_CUDA else []
MANY_ROWS = pytest.param(4100, 768, 0.25, marks=pytest.mark.gpu)  # too slow for the interpreter


@pytest.mark.parametrize(("row_count", "size", "dropout"), [(1, 768, 0.0), (37, 100, 0.0), (37, 128, 0.25), MANY_ROWS])
def test_layer_norm_kernel_matches_float64(row_count, size, dropout):
    assert kernel_checks.measure_layer_norm_error(DEVICE, torch.float16, row_count, size, dropout) <= 2e-3


@pytest.mark.parametrize("first_only", [False, True])
@pytest.mark.parametrize(("lengths", "head_size", "dropout"), [([32, 1, 7], 32, 0.0), ([5, 64, 33, 20], 64, 0.25)])
def test_attention_kernel_matches_float64(lengths, head_size, dropout, first_only):
    assert kernel_checks.measure_attention_error(DEVICE, torch.float16, lengths, head_size, dropout, first_only) <= 2e-3


def test_adamw_kernel_matches_float64():
    assert kernel_checks.measure_adamw_error(DEVICE, torch.float16) < 1e-4


def test_every_kernel_compiles_for_ampere_and_hopper(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, ROOT / "tests" / "support" / "compile_kernels.py", "80", "90"]
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    sources = [path.read_text() for path in (ROOT / "minibert" / "acceleration" / "cuda" / "kernels").glob("*.py")]
    kernel_count = sum(source.count("_kernel(\n") for source in sources)
    assert kernel_count >= 5
    for architecture in ("sm_80", "sm_90"):
        assert len({line for line in output.splitlines() if architecture in line}) == kernel_count
