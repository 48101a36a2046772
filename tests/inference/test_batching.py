"""Conversion of texts into batches."""

import numpy as np
import pytest
import torch

from minibert.data.batching import TokenizedTexts, create_even_batches, split_by_token_budget
from tests.support.helpers import generate_reviews

TEXTS, _ = generate_reviews(40)


@pytest.mark.parametrize("pairs", [None, [*TEXTS[20:], ""]], ids=["texts", "pairs"])
def test_batch_matches_tokenizer_output(tokenizer, pairs):
    texts = ["", *TEXTS[:20]]
    batch = (
        TokenizedTexts.from_texts(tokenizer, texts, pairs).create_sequences(tokenizer, 10).create_batch(np.arange(21))
    )
    expected = tokenizer(texts, pairs, padding=True, truncation=True, max_length=10, return_tensors="pt")
    for name in expected:
        assert torch.equal(batch[name], expected[name]), name


def test_split_by_token_budget_isolates_oversized_row():
    assert split_by_token_budget(np.array([9, 3, 3, 3, 1]), 7) == [slice(0, 1), slice(1, 3), slice(3, 5)]


def test_create_even_batches_partitions_rows_with_similar_token_counts():
    lengths = np.random.default_rng(0).integers(3, 40, 100)
    batches = create_even_batches(lengths, 1000)
    assert sorted(np.concatenate(batches)) == list(range(100))
    assert len(batches) == 3
    assert np.ptp([lengths[indices].sum() for indices in batches]) < 80
