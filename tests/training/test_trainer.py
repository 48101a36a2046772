"""Seeding, shuffling, learning rates, precision and divergence in the training loop."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from minibert import BertForSequenceClassification, Classifier
from tests.support.helpers import TOY, assert_close
from tests.support.training import LABELS, TEXTS, UNSEEN, fit_classifier


def test_seed_determines_weights_and_preserves_global_generator():
    generator_state = torch.get_rng_state()
    weights = fit_classifier(epochs=1, dropout=None, seed=1).model.state_dict()
    same_seed_weights = fit_classifier(epochs=1, dropout=None, seed=1).model.state_dict()
    other_seed_weights = fit_classifier(epochs=1, dropout=None, seed=2).model.state_dict()
    torch.testing.assert_close(same_seed_weights, weights, atol=0, rtol=0)
    assert not torch.equal(weights["classifier.weight"], other_seed_weights["classifier.weight"])
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_fit_learns_from_sorted_labels_with_single_row_class():
    order = np.argsort(LABELS)
    classifier = fit_classifier([*np.array(TEXTS)[order], "ok"], [*np.array(LABELS)[order], "rare"], epochs=12)
    assert classifier.score(*UNSEEN) > 0.95
    assert [scores["support"] for scores in classifier.metrics["dev"]["classes"].values()] == [10, 10, 0]


def test_non_finite_loss_raises_and_keeps_best_checkpoint(tmp_path):
    steps = itertools.count(1)

    def compute_loss(logits, targets):
        return F.cross_entropy(logits, targets) * (1 if next(steps) <= 12 else np.nan)

    with pytest.raises(FloatingPointError, match=r"step 13\b.*step (5|10)\b"):
        fit_classifier(out=tmp_path, eval_every=5, loss=compute_loss)
    assert np.isfinite(Classifier.load(tmp_path).predict_proba(TEXTS)).all()


def test_head_lr_applies_only_to_head():
    """The first step of Adam changes each weight by the learning rate."""
    before = fit_classifier(lr=1e-12, max_steps=1, calibrate=False).model.state_dict()
    after = fit_classifier(lr=1e-4, head_lr=1e-2, max_steps=1, weight_decay=0, calibrate=False).model.state_dict()
    for name, learning_rate in {"classifier.weight": 1e-2, "bert.pooler.dense.weight": 1e-4}.items():
        assert (after[name] - before[name]).abs().max().item() == pytest.approx(learning_rate, rel=0.02)


def test_fit_ignores_existing_gradients():
    def train_and_predict(model):
        return fit_classifier(TEXTS, [0, 1, 2, 1] * 50, model, max_steps=2).decision_function(TEXTS)

    model = BertForSequenceClassification.from_pretrained(TOY)
    model(torch.tensor([[2, 9, 3]])).logits.sum().backward()
    assert_close(train_and_predict(model), train_and_predict(BertForSequenceClassification.from_pretrained(TOY)), 0)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fit_learns_in_bf16(device):
    assert fit_classifier(device=device, precision="bf16").score(*UNSEEN) > 0.9


@pytest.mark.parametrize(
    ("has_bf16", "min_width", "options", "expected"),
    [
        (True, 32, {}, "bf16"),
        (False, 32, {}, "fp32"),
        (True, 33, {}, "fp32"),
        (True, 32, {"precision": "fp32"}, "fp32"),
    ],
)
def test_auto_precision_selects_bf16_for_wide_model_on_supported_cpu(
    has_bf16, min_width, options, expected, monkeypatch
):
    monkeypatch.setattr("minibert.devices.has_bf16_instructions", lambda: has_bf16)
    monkeypatch.setattr("minibert.devices.MIN_BF16_WIDTH", min_width)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    precisions = set()

    def compute_loss(logits, targets):
        precisions.add("bf16" if torch.is_autocast_enabled("cpu") else "fp32")
        return F.cross_entropy(logits, targets)

    classifier = fit_classifier(max_steps=2, loss=compute_loss, **options)
    assert precisions == {expected}
    assert classifier.precision == "fp32"
