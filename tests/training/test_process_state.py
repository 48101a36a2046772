"""A library call does not change process-wide state."""

import csv
import json
import os
import platform
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from minibert import Classifier, read_examples
from tests.support.helpers import FIXTURES, ROOT, TOY, assert_close, generate_reviews

TEXTS, LABELS = generate_reviews(60)
BASELINE_CHECKPOINT = FIXTURES / "format1" / "gru"

# glibc serves a block with mmap if it exceeds a threshold, which rises to the size of a freed block of up to 32 MiB.
# The script therefore never frees its blocks. 30 MiB detects a raised threshold, and 64 MiB detects disabled mmap.
ALLOCATOR_SCRIPT = """
import ctypes
import json
import sys

from minibert import Classifier

class Mallinfo(ctypes.Structure):
    names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_int) for name in names.split()]

glibc = ctypes.CDLL(None)
glibc.mallinfo.restype = Mallinfo

def is_served_by_mmap(mebibytes):
    mapped_block_count = glibc.mallinfo().hblks
    glibc.malloc(ctypes.c_size_t(mebibytes * 2**20))
    return glibc.mallinfo().hblks > mapped_block_count

before = {size: is_served_by_mmap(size) for size in (30, 64)}
texts = ["a good film", "a bad film"] * 10
Classifier.fit(texts, [1, 0] * 10, sys.argv[1], max_steps=2, device="cpu", quiet=True).predict(texts * 100)
Classifier.load(sys.argv[2], "cpu").predict(texts)
after = {size: is_served_by_mmap(size) for size in (30, 64)}
print(json.dumps({"before": before, "after": after}))
"""


def fit_classifier(**options):
    return Classifier.fit(TEXTS, LABELS, TOY, max_steps=12, device="cpu", quiet=True, **options)


def train_and_predict(**options):
    return fit_classifier(**options).decision_function(TEXTS)


@pytest.fixture(scope="module")
def mmap_usage():
    """Measure in a new process, because earlier tests have raised the threshold of this one."""
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("requires glibc")
    command = [sys.executable, "-c", ALLOCATOR_SCRIPT, TOY, BASELINE_CHECKPOINT]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, timeout=200))


@pytest.mark.slow
@pytest.mark.parametrize("mebibytes", ["30", "64"])
def test_fit_and_predict_preserve_mmap_threshold(mmap_usage, mebibytes):
    if not mmap_usage["before"][mebibytes]:
        pytest.skip(f"this allocator does not use mmap for {mebibytes} MiB")
    assert mmap_usage["after"][mebibytes]


def test_concurrent_fits_match_sequential_fits():
    seeds = (1, 2, 3)
    sequential_logits = [train_and_predict(seed=seed) for seed in seeds]
    with ThreadPoolExecutor(3) as pool:
        concurrent_logits = list(pool.map(lambda seed: train_and_predict(seed=seed), seeds))
    for actual, expected in zip(concurrent_logits, sequential_logits, strict=True):
        assert_close(actual, expected, 1e-6)


def test_callback_random_numbers_are_independent_of_training():
    samples = []
    logits = train_and_predict(dev_share=0, callbacks=[lambda _: samples.append(torch.rand(()))])
    samples.append(torch.rand(()))
    assert_close(samples, torch.rand(13, generator=torch.Generator().manual_seed(0)), 0)
    assert_close(logits, train_and_predict(dev_share=0), 0)


def test_library_preserves_csv_limit_generator_and_signal_handlers(tmp_path):
    def get_process_state():
        return csv.field_size_limit(), signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)

    initial_state = get_process_state()
    generator_state = torch.get_rng_state()
    states_during_fit = set()
    (tmp_path / "long.csv").write_text(f'text,label\n"{"a, " * 100_000}",x\nb,y\n')
    assert len(read_examples(tmp_path / "long.csv").texts[0]) > csv.field_size_limit()
    fit_classifier(callbacks=[lambda _: states_during_fit.add(get_process_state())]).predict(TEXTS * 100)
    fit_classifier(out=tmp_path / "run")
    Classifier.load(BASELINE_CHECKPOINT).predict(TEXTS)
    assert states_during_fit == {initial_state}
    assert get_process_state() == initial_state
    assert torch.equal(torch.get_rng_state(), generator_state)


@pytest.mark.unix
@pytest.mark.parametrize("step", [5, 12])
def test_signal_reaches_original_handler_after_state_is_saved(tmp_path, step):
    def send_signal(entry):
        if entry["step"] == step and "dev" in entry:
            signal.raise_signal(signal.SIGTERM)

    def exit_with_saved_step(*_):
        raise SystemExit(torch.load(tmp_path / "training_state.pt")["progress"]["step"])

    previous_handler = signal.signal(signal.SIGTERM, exit_with_saved_step)
    try:
        with pytest.raises(SystemExit) as error:
            fit_classifier(out=tmp_path, eval_every=5, callbacks=[send_signal])
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert error.value.code == min(step + 1, 12)
    assert_close(train_and_predict(out=tmp_path, eval_every=5, resume=True), train_and_predict(eval_every=5), 0)
