"""The `hidden_act` setting and the chunked evaluation of `Classifier.fit`."""

import pytest
import torch

from minibert import BertModel, Classifier
from tests.support.helpers import TOY, generate_reviews

TEXTS, LABELS = generate_reviews(60)


def fit_classifier(output_directory, model=TOY, labels=LABELS, **settings):
    return Classifier.fit(TEXTS, labels, model, out=output_directory, max_steps=8, device="cpu", quiet=True, **settings)


def test_fit_applies_hidden_act(tmp_path):
    fit_classifier(tmp_path, hidden_act="relu")
    assert isinstance(
        BertModel.from_pretrained(tmp_path).encoder.layer[0].intermediate.intermediate_act_fn, torch.nn.ReLU
    )


@pytest.mark.parametrize("multi_label", [False, True])
def test_chunked_metrics_equal_unchunked_metrics(multi_label, monkeypatch):
    labels = [[word for word in ("cat", "dog", "good") if word in text] for text in TEXTS] if multi_label else LABELS
    expected = fit_classifier(None, labels=labels, dev=(TEXTS, labels), lr=1e-2).metrics["dev"]
    chunk_sizes = []
    monkeypatch.setattr("minibert.inference.predictor.MAX_CHUNK_LOGITS", 21)
    monkeypatch.setattr("minibert.tasks.classification.evaluation.MAX_CACHED_LOGITS", 21)
    original_method = Classifier.compute_text_logits

    def record_chunk_size(self, tokens):
        chunk_sizes.append(len(tokens.lengths))
        return original_method(self, tokens)

    monkeypatch.setattr(Classifier, "compute_text_logits", record_chunk_size)
    actual = fit_classifier(None, labels=labels, dev=(TEXTS, labels), lr=1e-2).metrics["dev"]
    assert actual.pop("loss") == pytest.approx(expected.pop("loss"), abs=1e-6)
    assert actual == expected
    assert max(chunk_sizes) <= 10
