"""Memory limits and out-of-memory errors."""

import pytest
import torch

import minibert
from minibert import Classifier
from minibert.acceleration import attention
from minibert.devices import get_token_budget
from tests.support.fake_device import use_fake_device
from tests.support.helpers import ROOT, TOY, assert_close, generate_reviews, run_cli

pytestmark = pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")

TEXTS, LABELS = generate_reviews(64)

QUICK = {"max_steps": 4, "dropout": 0, "dev_share": 0, "quiet": True}

OUT_OF_MEMORY_ERRORS = [
    torch.OutOfMemoryError("CUDA"),
    RuntimeError("MPS backend out of memory (MPS allocated: 5.1 GB)"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
]


def test_bert_base_training_fits_mac_with_8_gb():
    config = minibert.BertConfig(num_hidden_layers=1, vocab_size=10)
    saved = {}
    rows = 2 * get_token_budget(768, torch.device("mps")) // 512

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with use_fake_device("mps"), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        minibert.BertLayer(config).to("mps")(torch.ones(1, 512, 768, device="mps", requires_grad=True))
    weights = 4 * 110e6  # and as much for their gradients, and for each of Adam's two averages
    assert 4 * weights + 12 * rows * (sum(saved.values()) - 4 * 7e6) < 2 / 3 * 2**33  # what macOS gives the GPU


@pytest.mark.parametrize("error", OUT_OF_MEMORY_ERRORS, ids=["cuda", "mps", "cpu"])
def test_out_of_memory_reduces_batch_and_then_raises_memory_error(error, monkeypatch):
    run = attention.attend_padded
    max_tokens = 10**9

    def attend_with_memory_limit(mask, query, *rest):
        if query.shape[0] * query.shape[1] > max_tokens:
            raise error
        return run(mask, query, *rest)

    monkeypatch.setattr("minibert.acceleration.packing.attend_padded", attend_with_memory_limit)
    monkeypatch.setattr("minibert.acceleration.packing.MAX_UNPACKED_TOKENS", 0)
    results = []
    with use_fake_device("mps"):
        for max_tokens in (10**9, 60):  # noqa: B007
            classifier = Classifier.fit(TEXTS, LABELS, TOY, device="mps", **QUICK)
            results.append(classifier.decision_function(TEXTS))
        assert_close(*results)
        max_tokens = 1
        for attempt in (lambda: classifier.predict(TEXTS), lambda: Classifier.fit(TEXTS, LABELS, TOY, **QUICK)):
            with pytest.raises(MemoryError, match="max_length"):
                attempt()


@pytest.mark.parametrize("error", OUT_OF_MEMORY_ERRORS, ids=["cuda", "mps", "cpu"])
@pytest.mark.parametrize(
    "target",
    [
        "torch.nn.Module.to",
        "minibert.training.optimizer._create_state",
        "minibert.training.optimizer.adamw",
        "minibert.loading.load_model",
    ],
)
def test_cli_reports_out_of_memory_in_one_line(target, error, tmp_path, capsys, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(target, fail)
    arguments = ["--train", ROOT / "examples" / "sample.tsv", "--model", TOY, "--out", tmp_path, "--quiet"]
    status, _, message = run_cli(capsys, "train", *arguments)
    assert status == 1
    assert message.count("\n") == 1
    assert "memory" in message
    assert "smaller model" in message
