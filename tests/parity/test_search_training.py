"""Embedders and rerankers have the losses and gradients of sentence-transformers, which opens the saved models."""

from functools import partial

import pytest
import torch

from minibert import BertForSequenceClassification, BertModel, Embedder, PairScorer
from tests.support.helpers import assert_close
from tests.support.search import (
    LABELLED_PAIRS,
    TEXTS,
    TRIPLES,
    fit_embedder,
    fit_reranker,
    record_first_step,
    write_cross_encoder,
    write_encoder,
    write_sentence_encoder,
)

sentence_transformers = pytest.importorskip("sentence_transformers")
losses = pytest.importorskip("sentence_transformers.sentence_transformer.losses")
cross_encoder_losses = pytest.importorskip("sentence_transformers.cross_encoder.losses")

pytestmark = pytest.mark.slow  # importing sentence-transformers takes several seconds

ROWS = TRIPLES[:12]
SCORES = [0.0, 1.0, 0.2, 0.2, 0.9, 0.5, 1.0, 0.7, 0.1, 0.3, 0.0, 0.6]


def assert_step_matches(actual_loss, actual_gradients, expected_loss, reference_model):
    expected_loss.backward()
    parameters = reference_model.named_parameters()
    expected_gradients = {name: weight.grad for name, weight in parameters if weight.grad is not None}
    assert max(gradient.abs().max() for gradient in expected_gradients.values()) > 0.05  # far above the tolerance
    assert_close(actual_loss, expected_loss.item())
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-5, rtol=0)


@pytest.mark.parametrize("pass_count", [1, 4])
@pytest.mark.parametrize("data_kind", ["pairs", "hard negatives", "scores", "prompt and dense layer"])
def test_embedding_loss_and_gradients_match(data_kind, pass_count, tmp_path, monkeypatch):
    checkpoint = write_sentence_encoder(tmp_path) if "prompt" in data_kind else write_encoder(tmp_path)
    rows = ROWS if data_kind == "hard negatives" else [row[:2] for row in ROWS]
    scores = SCORES if data_kind == "scores" else None
    options = {"batch_size": len(rows) // pass_count, "accumulate": pass_count, "dropout": 0}
    fit = partial(fit_embedder, rows, scores, model=BertModel.from_pretrained(checkpoint), **options)
    actual_loss, actual_gradients = record_first_step(monkeypatch, fit)

    reference = sentence_transformers.SentenceTransformer(str(checkpoint), device="cpu").eval()
    prompt = reference.prompts.get(reference.default_prompt_name)
    features = [reference.preprocess(list(texts), prompt=prompt) for texts in zip(*rows, strict=True)]
    loss_class = losses.CoSENTLoss if scores else losses.MultipleNegativesRankingLoss
    expected_loss = loss_class(reference)(features, torch.tensor(SCORES))
    assert_step_matches(actual_loss, actual_gradients, expected_loss, reference[0].auto_model)


@pytest.mark.parametrize("pass_count", [1, 4])
def test_reranking_loss_and_gradients_match(pass_count, tmp_path, monkeypatch):
    checkpoint = write_cross_encoder(tmp_path)
    pairs = LABELLED_PAIRS[: len(SCORES)]
    options = {"batch_size": len(pairs) // pass_count, "accumulate": pass_count, "dropout": 0}
    fit = partial(fit_reranker, pairs, SCORES, model=BertForSequenceClassification.from_pretrained(tmp_path), **options)
    actual_loss, actual_gradients = record_first_step(monkeypatch, fit)

    reference = sentence_transformers.CrossEncoder(str(checkpoint), device="cpu").eval()
    columns = list(map(list, zip(*pairs, strict=True)))
    expected_loss = cross_encoder_losses.BinaryCrossEntropyLoss(reference)(columns, torch.tensor(SCORES))
    assert_step_matches(actual_loss, actual_gradients, expected_loss, reference.model)


@pytest.mark.parametrize("has_modules", [False, True])
def test_saved_embedder_gives_same_vectors_in_sentence_transformers(has_modules, tmp_path):
    checkpoint = write_sentence_encoder(tmp_path / "start") if has_modules else write_encoder(tmp_path / "start")
    expected = fit_embedder(model=checkpoint, out=tmp_path / "run", max_length=10, dev_share=0).embed(TEXTS)
    assert_close(sentence_transformers.SentenceTransformer(str(tmp_path / "run"), device="cpu").encode(TEXTS), expected)
    assert_close(Embedder.load(tmp_path / "run", "cpu").embed(TEXTS), expected)


def write_reference_cross_encoder(directory):
    options = {"activation_fn": torch.nn.Identity(), "prompts": {"query": "very "}, "default_prompt_name": "query"}
    reference = sentence_transformers.CrossEncoder(str(write_cross_encoder(directory / "base")), **options)
    reference.save(str(directory), create_model_card=False)
    return directory


@pytest.mark.parametrize("write_checkpoint", [write_sentence_encoder, write_reference_cross_encoder])
def test_saved_reranker_gives_same_scores_in_sentence_transformers(write_checkpoint, tmp_path):
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    checkpoint = write_checkpoint(tmp_path / "start")
    expected = fit_reranker(model=checkpoint, out=tmp_path / "run", max_length=14, dev_share=0).score(pairs)
    assert_close(sentence_transformers.CrossEncoder(str(tmp_path / "run"), device="cpu").predict(pairs), expected)
    assert_close(PairScorer.load(tmp_path / "run", "cpu").score(pairs), expected)
