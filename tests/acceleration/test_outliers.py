"""int8 for the families whose activations have outliers."""

import numpy as np
import pytest
import torch

from minibert import BertConfig, BertModel, Classifier, export_onnx
from minibert.acceleration.outliers import estimate_input_offsets
from minibert.acceleration.torch_internals import HAS_ONEDNN
from tests.support.family_checkpoints import run_transformers, save_with_head
from tests.support.helpers import assert_close

TEXTS = ["the film was very good", "awful, awful food", "", "a dog " * 20]


@torch.no_grad()
def add_outlier(model, feature_index=3, magnitude=300):
    """Shift one input feature of each feed-forward block, and compensate in the biases so that no output changes."""
    for layer in model.bert.encoder.layer:
        layer.attention.output.LayerNorm.bias[feature_index] += magnitude
        layer.intermediate.dense.bias -= magnitude * layer.intermediate.dense.weight[:, feature_index]
        layer.output.dense.bias[feature_index] -= magnitude


@pytest.mark.skipif(not HAS_ONEDNN, reason="requires a torch build with oneDNN")
@pytest.mark.parametrize(
    ("family", "uses_onnx"),
    [("roberta", False), ("xlm-roberta", False), pytest.param("roberta", True, marks=pytest.mark.slow)],
)
def test_int8_logits_are_close_to_reference_despite_outlier(family, uses_onnx, tmp_path):
    directory = save_with_head(family, "SequenceClassification", tmp_path / "model")
    expected = run_transformers(directory, "SequenceClassification", TEXTS).logits
    classifier = Classifier.load(directory, "cpu")
    add_outlier(classifier.model)
    assert_close(classifier.decision_function(TEXTS), expected, 1e-3)
    if uses_onnx:
        export_onnx(classifier, tmp_path / "model.onnx", precision="int8")
        quantized = Classifier.load(tmp_path / "model.onnx")
    else:
        quantized = classifier.snapshot("int8")
    actual = quantized.decision_function(TEXTS)
    assert_close(actual, expected, 0.05)
    assert_close(np.concatenate([quantized.decision_function([text]) for text in TEXTS]), actual, 1e-6)


def test_offsets_are_estimated_for_small_vocabulary_and_short_sequences():
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = BertConfig(model_type="roberta", vocab_size=5, max_position_embeddings=4, pad_token_id=1, **shape)
    offsets = estimate_input_offsets(BertModel(config).eval())
    assert [offset.shape for offset in offsets.values()] == [(8,)] * 6
