"""Prepacked, int8 and half-precision prediction."""

import os
import platform
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from minibert import BertConfig, BertForSequenceClassification, Classifier
from minibert.acceleration import inference_linear
from minibert.acceleration.torch_internals import HAS_ONEDNN
from minibert.devices import HALF_DTYPES
from tests.support.helpers import TOY, assert_close, generate_reviews

TEXTS, _ = generate_reviews(30)
requires_onednn = pytest.mark.skipif(not HAS_ONEDNN, reason="requires a torch build with oneDNN")


def compute_padded_logits(classifier, texts):
    """Run the unoptimized model, which other tests compare with transformers."""
    inputs = classifier.tokenizer(texts, padding=True, return_tensors="pt")
    return classifier.snapshot().model(**inputs, layout="padded").logits


@pytest.fixture
def wide_classifier(tokenizer):
    """Provide a classifier that is large enough to use oneDNN on any input."""
    config = BertConfig(vocab_size=len(tokenizer), hidden_size=768, intermediate_size=1024, num_hidden_layers=2)
    return Classifier(BertForSequenceClassification(config).eval(), tokenizer, "cpu").snapshot()


@pytest.mark.parametrize("prefers_onednn", [True, False])
@pytest.mark.parametrize("texts", [TEXTS[:1], TEXTS[:3], TEXTS * 4], ids=len)
def test_optimized_model_matches_padded_model_on_every_call(wide_classifier, monkeypatch, prefers_onednn, texts):
    monkeypatch.setattr(inference_linear, "PREFERS_ONEDNN", prefers_onednn)
    for classifier in (wide_classifier, Classifier.load(TOY, "cpu")):
        first_logits = classifier.decision_function(texts)
        for _ in range(2):
            assert np.array_equal(classifier.decision_function(texts), first_logits)
        assert_close(first_logits, compute_padded_logits(classifier, texts))
        assert classifier._backend.optimized_copy is not None


@requires_onednn
def test_int8_raises_for_non_finite_weights():
    classifier = Classifier.load(TOY, "cpu")
    classifier.model.bert.embeddings.word_embeddings.weight.data[30, 5] = float("nan")
    with pytest.raises(ValueError, match="finite"):
        classifier.snapshot("int8").predict(TEXTS)


@requires_onednn
def test_int8_snapshot_includes_weight_changes():
    classifier = Classifier.load(TOY, "cpu", "int8").snapshot("fp32")
    classifier.predict(TEXTS)
    classifier.model.bert.encoder.layer[0].output.dense.weight.data[:, ::2] = 0
    fp32_logits = classifier.decision_function(TEXTS)
    assert_close(fp32_logits, compute_padded_logits(classifier, TEXTS))
    assert 1e-5 < abs(classifier.snapshot("int8").decision_function(TEXTS) - fp32_logits).max() < 0.05


@requires_onednn
def test_int8_raises_for_model_instance(tokenizer):
    with pytest.raises(ValueError, match="snapshot"):
        Classifier(BertForSequenceClassification.from_pretrained(TOY), tokenizer, "cpu", "int8")


@requires_onednn
def test_int8_raises_for_model_with_hook():
    classifier = Classifier.load(TOY, "cpu")
    classifier.model.classifier.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"int8.*fp32"):
        classifier.snapshot("int8")


@requires_onednn
def test_int8_logits_are_close_to_fp32():
    expected = Classifier.load(TOY, "cpu", "fp32").decision_function(TEXTS)
    actual = Classifier.load(TOY, "cpu", "int8").decision_function(TEXTS)
    assert 1e-5 < abs(actual - expected).max() < 0.05


@requires_onednn
def test_int8_logits_are_independent_of_batch(wide_classifier):
    """Only with wide layers and long texts does a one-bit difference change a quantized value."""
    texts = [" ".join(TEXTS[index : index + 1 + index % 9]) for index in range(30)]
    quantized = wide_classifier.snapshot("int8")
    single_text_logits = np.concatenate([quantized.decision_function([text]) for text in texts])
    assert_close(single_text_logits, quantized.decision_function(texts), 1e-6)


def get_int8_weight_levels():
    """Without VNNI, x86 adds pairs of products in 16 bits, where full-range weights would saturate."""
    cpu_info = Path("/proc/cpuinfo")
    if not cpu_info.exists() or platform.machine() != "x86_64":
        return inference_linear._detect_weight_levels()
    return 127 if "vnni" in cpu_info.read_text() and not os.environ.get("ONEDNN_MAX_CPU_ISA") else 63


@requires_onednn
@pytest.mark.filterwarnings("error")  # fail on torch's deprecation warnings
@pytest.mark.parametrize("width", [4, 30, 96, 100])
def test_int8_linear_rounds_to_nearest_per_token_and_channel(width):
    inputs = torch.randn(9, width) * torch.logspace(-3, 3, 9)[:, None]
    inputs[4] = 0
    inputs[5] = 7
    linear = torch.nn.Linear(width, 40)
    weight_step = linear.weight.abs().amax(1, keepdim=True) / get_int8_weight_levels()
    minimum, maximum = inputs.aminmax(dim=1, keepdim=True)
    input_step = (maximum - minimum) / 255
    rounded_inputs = minimum + ((inputs - minimum) / input_step).nan_to_num().round() * input_step
    expected = F.linear(rounded_inputs, (linear.weight / weight_step).round() * weight_step, linear.bias)
    scale = expected.abs().amax(1, keepdim=True)
    layer = inference_linear.Int8Linear([linear])
    assert_close(layer(inputs) / scale, expected / scale)
    strided_inputs = torch.stack([inputs, -inputs], 1)[:, :1]
    assert_close(layer(strided_inputs)[:, 0] / scale, expected / scale)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_error_is_comparable_to_autocast(wide_classifier, precision):
    expected = compute_padded_logits(wide_classifier, TEXTS).detach()
    with torch.autocast("cpu", HALF_DTYPES[precision]):
        autocast_logits = compute_padded_logits(wide_classifier, TEXTS)
    tolerance = 2 * (autocast_logits - expected).abs().max().item()
    snapshot = wide_classifier.snapshot(precision)
    wrapper = Classifier(wide_classifier.model, wide_classifier.tokenizer, "cpu", precision)
    for classifier in (snapshot, wrapper):
        for text_count in (1, len(TEXTS)):
            actual = classifier.decision_function(TEXTS[:text_count])
            assert 0 < abs(actual - expected[:text_count].numpy()).max() < tolerance
