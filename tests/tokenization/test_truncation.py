"""Truncation of pairs, and overflow windows."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minibert.tokenization.truncation import compute_windows


@pytest.mark.parametrize(
    ("lengths", "expected"), [((0, 20), (0, 5)), ((10, 10), (2, 3)), ((6, 10), (2, 3)), ((10, 6), (3, 2))]
)
def test_pairs_are_truncated_longest_first(tokenizer, lengths, expected):
    tokens = tokenizer("a " * lengths[0], "b " * lengths[1], truncation=True, max_length=8).tokens()
    assert (tokens.count("a"), tokens.count("b")) == expected


def test_truncation_validates_limits(tokenizer):
    with pytest.raises(ValueError, match=r"max_length=1 .* 2 special"):
        tokenizer("a b", truncation=True, max_length=1)
    with pytest.raises(ValueError, match="texts of 6 and 2 tokens cannot be truncated to 5"):
        tokenizer("a " * 6, "b b", truncation="only_second", max_length=8)
    with pytest.raises(ValueError, match="stride=6"):
        tokenizer("a " * 9, truncation=True, max_length=8, stride=6, return_overflowing_tokens=True)
    assert len(tokenizer("a " * 500, truncation=True).input_ids) == 64


@given(st.integers(0, 60), st.integers(1, 20), st.data())
def test_windows_cover_all_tokens_and_overlap_by_stride(length, size, data):
    stride = data.draw(st.integers(0, size - 1))
    windows = compute_windows(length, size, stride)
    assert windows[0].start == 0
    assert windows[-1].stop == length
    assert all(len(window) <= size for window in windows)
    assert all(previous.stop - current.start == stride for previous, current in pairwise(windows))
    assert all(current.stop > previous.stop for previous, current in pairwise(windows))
