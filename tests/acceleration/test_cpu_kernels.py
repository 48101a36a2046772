"""The oneDNN product and the CPU dropout, and how they are applied to a model."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from minibert import BertForMaskedLM, BertForSequenceClassification
from minibert.acceleration import cpu_kernels
from tests.support.helpers import TOY, load_reference


@pytest.mark.skipif(not cpu_kernels.HAS_ONEDNN, reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("shape", [(1, 256), (70, 256), (3, 33, 256)])
def test_onednn_linear_matches_torch_to_second_order(monkeypatch, shape):
    monkeypatch.setattr(cpu_kernels, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(cpu_kernels, "MIN_ONEDNN_PRODUCTS", 1)
    leaves = [(torch.randn(size) / 8).requires_grad_() for size in (shape, (130, 256), (130,))]
    results = []
    for function in (cpu_kernels.apply_linear, F.linear):
        output = function(*leaves).add_(1)
        first = torch.autograd.grad(output.sin().sum(), leaves, create_graph=True)
        results.append([output, *first, *torch.autograd.grad(sum(g.square().mean() for g in first), leaves)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_dropout_has_expected_probability_and_follows_torch_seed():
    ones = torch.ones(999, 1001)
    first = cpu_kernels.apply_dropout(ones, 0.1)
    second = cpu_kernels.apply_dropout(ones, 0.1)
    torch.manual_seed(0)
    assert torch.equal(first, cpu_kernels.apply_dropout(ones, 0.1))
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.0015)
    assert first.mean() == pytest.approx(1, abs=0.002)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=0.0005)


@pytest.mark.skipif(not cpu_kernels.HAS_ONEDNN, reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("layout", ["auto", "padded"])
def test_unmodified_model_uses_onednn_without_being_changed(monkeypatch, layout):
    model = BertForMaskedLM.from_pretrained(TOY)
    inputs = load_reference("inputs")
    options = {"labels": inputs["input_ids"], "wanted": inputs["attention_mask"] > 0, "layout": layout}
    monkeypatch.setattr(cpu_kernels, "MIN_ONEDNN_PRODUCTS", 1)
    gradients = []
    for prefers_onednn in (False, True):
        monkeypatch.setattr(cpu_kernels, "PREFERS_ONEDNN", prefers_onednn)
        with mock.patch.object(F, "linear", wraps=F.linear) as torch_linear:
            loss = model(**inputs, **options).loss
        assert torch_linear.called != (prefers_onednn and torch.backends.mkldnn.enabled)
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert {type(module) for module in model.modules() if isinstance(module, nn.Linear)} == {nn.Linear}


@pytest.mark.parametrize("layout", ["auto", "padded"])
def test_fast_dropout_applies_only_to_unmodified_modules(layout):
    model = BertForSequenceClassification.from_pretrained(TOY).train()
    with mock.patch.object(F, "dropout", wraps=F.dropout) as torch_dropout:
        model(**load_reference("inputs"), layout=layout)
        assert torch_dropout.call_count == 0
        model.bert.encoder.layer[0].register_forward_hook(lambda *_: None)
        model(**load_reference("inputs"), layout=layout)
        assert torch_dropout.call_count == 3
