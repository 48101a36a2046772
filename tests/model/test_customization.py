"""A change to a model has the same effect in `model(...)` and in `predict`."""

import copy
import multiprocessing

import numpy as np
import pytest
import torch
from torch import nn

import minibert
from minibert import BertForSequenceClassification, BertModel, BertSelfAttention, Classifier, Embedder, Tagger
from tests.support.helpers import (
    FIXTURES,
    TOY,
    assert_close,
    generate_reviews,
    load_reference,
)
from tests.support.model_changes import CHANGES, add_first_token, get_layer

TEXTS = generate_reviews(40)[0] * 8

INPUTS = load_reference("inputs")


def compute_formula_logits(model, inputs):
    return model(**inputs, output_attentions=True, layout="padded").logits


@pytest.mark.parametrize("change", CHANGES)
def test_change_takes_effect_in_model_and_predictor(change):
    classifier = Classifier.load(TOY, "cpu")
    before, _ = (classifier.decision_function(TEXTS) for _ in range(2))
    CHANGES[change](classifier.model)
    inputs = classifier.tokenizer(TEXTS, padding=True, return_tensors="pt")
    expected = compute_formula_logits(classifier.model, inputs)
    assert abs(expected.detach().numpy() - before).max() > 1e-4
    assert_close(classifier.decision_function(TEXTS), expected)
    assert_close(classifier.decision_function(TEXTS[:1]), expected[:1])
    assert_close(classifier.snapshot().decision_function(TEXTS), expected)
    for layout in (None, "packed"):
        assert_close(classifier.model(**inputs, layout=layout).logits, expected)


def test_patched_class_and_global_hook_affect_used_predictor(monkeypatch):
    classifier = Classifier.load(TOY, "cpu")
    model = BertForSequenceClassification.from_pretrained(TOY)
    inputs = classifier.tokenizer(TEXTS, padding=True, return_tensors="pt")
    before = classifier.decision_function(TEXTS)
    with nn.modules.module.register_module_forward_hook(
        lambda m, *a: add_first_token(m, *a) if type(m) is nn.GELU else None
    ):
        hooked = classifier.decision_function(TEXTS), compute_formula_logits(model, inputs)
    forward = BertSelfAttention.forward
    monkeypatch.setattr(BertSelfAttention, "forward", lambda self, x, mask: forward(self, 2 * x, mask))
    for actual, expected in (hooked, (classifier.decision_function(TEXTS), compute_formula_logits(model, inputs))):
        assert_close(actual, expected)
        assert abs(actual - before).max() > 1e-4


def test_custom_attention_receives_additive_mask_and_must_return_pair():
    class RecordingAttention(nn.Module):
        def forward(self, states, mask):
            calls.append((states.shape, mask))
            return states

    model = BertModel.from_pretrained(TOY, layout="packed")
    calls = []
    get_layer(model).attention.self = RecordingAttention()
    with pytest.raises(TypeError, match=r"must return \(context, probabilities\)"):
        model(**{name: tensor[:2] for name, tensor in INPUTS.items()})
    assert calls[0][0] == (2, 12, 32)
    assert_close(calls[0][1], (1 - INPUTS["attention_mask"][:2, None, None]) * torch.finfo(torch.float32).min, 0)


def test_embedder_tagger_and_mask_filler_run_hooks():
    embedder = Embedder.load(TOY, "cpu")
    embedder.model.encoder.layer[0].register_forward_hook(add_first_token)
    inputs = embedder.tokenizer(TEXTS, padding=True, return_tensors="pt")
    mask = inputs.attention_mask[..., None]
    assert_close(embedder.embed(TEXTS), (embedder.model(**inputs)[0] * mask).sum(1) / mask.sum(1))
    for predictor_class, text in ((minibert.MaskFiller, "a [MASK] film was [MASK]"), (Tagger, "a good film")):
        plain = predictor_class.load(TOY, "cpu")
        hooked = predictor_class.load(TOY, "cpu")
        calls = []
        get_layer(hooked.model, -1).register_forward_hook(lambda *a, calls=calls: calls.append(a[2].dim()))
        actual, expected = (np.ravel(predictor.predict([text, text + " ok"])[0]) for predictor in (hooked, plain))
        assert_close([result.score for result in actual], [result.score for result in expected])
        assert calls == [3]


def test_predictor_runs_passed_model_and_preserves_its_mode(tokenizer):
    model = BertForSequenceClassification.from_pretrained(TOY).train()
    model.dropout.eval()
    classifier = Classifier(model, tokenizer, "cpu")
    frozen = classifier.snapshot()
    before = classifier.decision_function(TEXTS)
    CHANGES["odd columns through data"](model)
    after = classifier.decision_function(TEXTS)
    assert model.training
    assert model.bert.embeddings.dropout.training
    assert not model.dropout.training
    assert_close(after, compute_formula_logits(model.eval(), tokenizer(TEXTS, padding=True, return_tensors="pt")))
    assert_close(frozen.decision_function(TEXTS), before)


def test_shallow_copy_of_predictor_shares_model():
    first = Classifier.load(TOY, "cpu")
    second = copy.copy(first)
    second.predict(TEXTS)
    second.predict(TEXTS)
    CHANGES["odd columns through data"](first.model)
    assert_close(second.decision_function(TEXTS), first.decision_function(TEXTS), 0)


@pytest.mark.slow
def test_predictions_follow_adapter_state():
    peft = pytest.importorskip("peft")
    classifier = Classifier.load(TOY, "cpu")
    plain = classifier.decision_function(TEXTS)
    adapted = peft.get_peft_model(classifier.model, peft.LoraConfig(target_modules=["value"], init_lora_weights=False))
    assert abs(classifier.decision_function(TEXTS) - plain).max() > 1e-4
    with adapted.disable_adapter():
        assert_close(classifier.decision_function(TEXTS), plain)


@pytest.mark.slow
def test_used_predictor_supports_worker_process_and_shared_memory():
    embedder = Embedder.load(TOY, "cpu")
    expected, _ = (embedder.embed(TEXTS) for _ in range(2))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_close(pool.apply(embedder.embed, (TEXTS,)), expected)
    assert_close(embedder.embed(TEXTS), expected)
    embedder.model.share_memory()
    assert_close(embedder.embed(TEXTS), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_quantize_dynamic_converts_every_linear_layer():
    model = BertForSequenceClassification.from_pretrained(TOY)
    quantized = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert sum(isinstance(module, torch.ao.nn.quantized.dynamic.Linear) for module in quantized.modules()) == 14
    assert_close(quantized(**INPUTS).logits, model(**INPUTS).logits, 0.1)


def test_input_checks_use_sizes_of_replaced_embeddings():
    model = BertModel.from_pretrained(TOY)
    model.embeddings.token_type_embeddings = nn.Embedding(3, 32)
    model.embeddings.position_embeddings = nn.Embedding(80, 32)
    input_ids = torch.ones(1, 80, dtype=torch.long)
    assert model(input_ids, token_type_ids=2 * input_ids).last_hidden_state.shape == (1, 80, 32)
    with pytest.raises(ValueError, match="token_type_ids contains 3, but token_type_embeddings has 3 rows"):
        model(input_ids, token_type_ids=3 * input_ids)
    with pytest.raises(ValueError, match="limit is 80"):
        model(torch.ones(1, 81, dtype=torch.long))


def test_modified_pre_classifier_receives_every_position():
    model = BertForSequenceClassification.from_pretrained(FIXTURES / "families" / "distilbert")
    shapes = []
    model.pre_classifier.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    model(torch.ones(2, 5, dtype=torch.long))
    assert shapes == [(2, 5, 16)]
