"""A contrastive batch has the same gradient however it is split, and equal texts are not negatives."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from minibert import BertModel, Embedder
from minibert.tasks.search.pooling import TokenPooling
from tests.support.helpers import assert_close
from tests.support.search import PAIRS, TRIPLES, fit_embedder, record_first_step, write_encoder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def run_first_step(checkpoint, monkeypatch):
    """Provide a function that returns the loss and the gradients of one step on its rows."""

    def run_step(rows, **options):
        fit = partial(fit_embedder, rows, model=BertModel.from_pretrained(checkpoint), **{"dropout": 0} | options)
        return record_first_step(monkeypatch, fit)

    return run_step


def test_token_budget_changes_neither_loss_nor_gradients(run_first_step, monkeypatch):
    rows = [*TRIPLES[:6], *PAIRS[6:12]]
    expected_loss, expected_gradients = run_first_step(rows)
    monkeypatch.setattr("minibert.training.pipeline.get_token_budget", lambda *_: 20)
    loss, gradients = run_first_step(rows)
    assert_close(loss, expected_loss)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-5, rtol=0)


def test_repeated_passes_use_the_same_dropout(run_first_step, monkeypatch):
    vectors = []

    def record_vectors(*arguments, encode_batch=TokenPooling.encode_batch):
        vectors.append(encode_batch(*arguments))
        return vectors[-1]

    monkeypatch.setattr(TokenPooling, "encode_batch", record_vectors)
    run_first_step(PAIRS[:12], dropout=0.3, batch_size=4, accumulate=3)
    assert [each.requires_grad for each in vectors] == [False, False, True, True, True]
    assert_close(torch.cat(vectors[3:]), torch.cat(vectors[:2]), 1e-6)


@pytest.mark.parametrize(
    "rows",
    [
        [("the cat", "good"), ("a dog", "GOOD ")],
        [("the cat", "good"), ("The  cat", "great")],
        [("the cat", "a dog"), ("a dog", "the cat")],
        [("the cat", "good", "Good"), ("the cat", "great", "the cat")],
    ],
    ids=["equal passages", "equal queries", "passage equals another query", "negative equals passage or query"],
)
def test_loss_is_zero_if_every_other_candidate_is_an_equal_text(rows, run_first_step):
    assert run_first_step(rows)[0] == 0


def test_only_equal_texts_are_removed_from_negatives(checkpoint, run_first_step):
    rows = [("the cat", "good"), ("a dog", "good"), ("a film", "bad")]
    embed = partial(Embedder.load(checkpoint, "cpu").embed, normalize=True)
    logits = 20 * torch.from_numpy(embed(["the cat", "a dog", "a film"]) @ embed(["good", "bad"]).T)
    logits[2, 0] += math.log(2)  # "good" is twice a negative of the last query
    assert_close(run_first_step(rows)[0], F.cross_entropy(logits, torch.tensor([0, 0, 1])))
