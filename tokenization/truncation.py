"""Select the tokens of a text, or of a pair of texts, that fit a maximum length."""

from typing import NamedTuple

STRATEGIES = ("longest_first", "only_first", "only_second")
ALL_TOKENS = slice(None)

RowSlices = tuple[int, slice, slice | None]  # the sample index, and the tokens of its first and second text


def compute_truncated_lengths(
    first_length: int, second_length: int, capacity: int, strategy: str = "longest_first"
) -> tuple[int, int]:
    """Return the lengths of two texts after truncation to `capacity` tokens in total, excluding special tokens.

    >>> compute_truncated_lengths(10, 6, 5)
    (3, 2)
    """
    if first_length + second_length <= capacity:
        return first_length, second_length
    if strategy == "only_first":
        first_limit = capacity - second_length
    elif strategy == "only_second":
        first_limit = first_length
    else:  # the shorter text gets up to half of the capacity, and the longer text gets the remainder
        shorter_limit = min(first_length, second_length, capacity // 2)
        first_limit = capacity - shorter_limit if first_length > second_length else shorter_limit
    second_limit = capacity - first_limit
    removes_text = (first_length > 0 and first_limit <= 0) or (second_length > 0 and second_limit <= 0)
    if min(first_limit, second_limit) < 0 or (removes_text and strategy != "longest_first"):
        raise ValueError(
            f"texts of {first_length} and {second_length} tokens cannot be truncated to {capacity} tokens in total "
            f"with truncation={strategy!r}"
        )
    return first_limit, second_limit


def compute_windows(length: int, size: int, stride: int = 0) -> list[range]:
    """Cover `length` tokens with windows of `size` tokens. Consecutive windows overlap by `stride` tokens.

    >>> compute_windows(7, 4, stride=1)
    [range(0, 4), range(3, 7)]
    """
    if length <= size:
        return [range(length)]
    if not 0 <= stride < size:
        raise ValueError(f"stride={stride} must be at least 0 and less than the window size of {size} tokens")
    return [range(start, min(start + size, length)) for start in range(0, length - stride, size - stride)]


class TruncationOptions(NamedTuple):
    """The truncation arguments of one tokenizer call."""

    truncation: bool | str
    max_length: int
    special_token_count: int
    stride: int | None  # None discards overflowing tokens, and any other value returns them in additional rows
    side: str

    def compute_rows(self, first_lengths: list[int], second_lengths: list[int]) -> list[RowSlices]:
        """Return the slices of each output row. `second_lengths` is empty unless the samples are pairs."""
        untruncated_second = ALL_TOKENS if second_lengths else None
        if self.truncation in (False, "do_not_truncate"):
            return [(sample_index, ALL_TOKENS, untruncated_second) for sample_index in range(len(first_lengths))]
        strategy = "longest_first" if self.truncation is True else str(self.truncation)
        if strategy not in STRATEGIES:
            raise ValueError(f"truncation must be True, False or one of {STRATEGIES}, not {self.truncation!r}")
        capacity = self.max_length - self.special_token_count
        if capacity < 0:
            raise ValueError(f"max_length={self.max_length} is less than the {self.special_token_count} special tokens")
        rows: list[RowSlices] = []
        for sample_index, first_length in enumerate(first_lengths):
            second_length = second_lengths[sample_index] if second_lengths else 0
            if first_length + second_length <= capacity:
                rows.append((sample_index, ALL_TOKENS, untruncated_second))
                continue
            first_size, second_size = compute_truncated_lengths(first_length, second_length, capacity, strategy)
            first_slices = self._compute_slices(first_length, first_size)
            second_slices = self._compute_slices(second_length, second_size) if second_lengths else [None]
            # The order of the rows is that of the `tokenizers` library.
            rows.append((sample_index, first_slices[0], second_slices[0]))
            rows += [(sample_index, first, second) for first in first_slices[1:] for second in second_slices]
            rows += [(sample_index, first_slices[0], second) for second in second_slices[1:]]
        return rows

    def _compute_slices(self, length: int, size: int) -> list[slice]:
        windows = compute_windows(length, size, self.stride) if self.stride is not None and size else [range(size)]
        if self.side == "left":
            return [slice(length - window.stop, length - window.start) for window in windows]
        return [slice(window.start, window.stop) for window in windows]
