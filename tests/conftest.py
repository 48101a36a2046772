"""Process settings, fixtures and hardware markers for all tests."""

import gc
import os
import signal
import socket

import pytest
import torch
from hypothesis import HealthCheck, settings

from minibert import BertTokenizer
from tests.support.helpers import TOY

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
if "PYTEST_XDIST_WORKER" in os.environ:  # limit each worker and its subprocesses to one thread
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if os.environ.get("MINIBERT_NO_ONEDNN"):  # simulate a torch build without oneDNN
    torch.backends.mkldnn.enabled = False
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with SIGINT ignored
collect_ignore = ["generate_fixtures", "support"]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def tokenizer():
    return BertTokenizer.from_pretrained(TOY)


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def fast_cuda(monkeypatch):
    monkeypatch.setenv("MINIBERT_FAST_CUDA", "1")


def pytest_collection_finish():
    gc.freeze()  # otherwise each full collection traverses the objects of every imported library


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("requires a CUDA device")
    if item.get_closest_marker("mps") and not torch.backends.mps.is_available():
        pytest.skip("requires an MPS device")
    if item.get_closest_marker("unix") and os.name != "posix":
        pytest.skip("requires Unix signals, resource limits or processes")
