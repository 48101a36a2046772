"""The GPU script must be ready when a GPU is available, so its dry run is tested."""

import subprocess
import sys

import pytest

from tests.support.helpers import ROOT, TINY, download_model, get_shared_path


@pytest.mark.live
@pytest.mark.slow
def test_dry_run_of_one_benchmark_passes():
    arguments = ["--data", get_shared_path("data"), "--tiny", download_model(TINY), "--rehearse", "one-text"]
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert "one-text: passed" in result.stdout, result.stderr
