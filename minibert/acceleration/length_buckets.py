"""Arrange packed tokens for attention: one small rectangle for each group of rows of similar length.

A group consists of bins. A bin contains one row, or with sequence packing several short rows.
"""

from bisect import bisect_left
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from .device_transfer import DeferredTensor, TransferQueue

# One more attention call costs about as much as this many padded token slots.
GROUP_COST_IN_SLOTS = {"cpu": 128, "mps": 1024, "cuda": 8192}
MAX_SHARED_WIDTH = 64  # in a wider bin, the scores between different rows cost more than the calls that are saved
# The number of sizes for each doubling of a row count. For small counts, more alignment padding costs nothing.
FINE = 16
COARSE = 2


def round_up(count: int, sizes_per_doubling: int) -> int:
    """Round `count` up to one of a few sizes, because oneDNN compiles and caches a kernel for each shape."""
    step = 1 << max(count.bit_length() - sizes_per_doubling.bit_length(), 0)
    return count + -count % step


def pad_indices(indices: np.ndarray, sizes_per_doubling: int = FINE) -> np.ndarray:
    """Pad `indices` with index 0. The results of those rows are never read, so they get no gradient."""
    padded = np.zeros(round_up(len(indices), sizes_per_doubling), np.int64)
    padded[: len(indices)] = indices
    return padded


def group_by_length(lengths: np.ndarray, group_cost: float) -> list[np.ndarray]:
    """Group row indices by length, longest first. A group ends when its padding exceeds `group_cost`."""
    order = np.argsort(-lengths, kind="stable")
    groups = []
    start = 0
    width = 0
    padding = 0
    for index, length in enumerate(lengths[order].tolist()):
        width = width or length
        padding += width - length
        if padding > group_cost:
            groups.append(order[start:index])
            start = index
            width = length
            padding = 0
    return [*groups, order[start:]]


def pack_sequences(rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Fill bins as wide as the longest row, each time with the longest row that fits. Bins are padded with -1."""
    pending = sorted(zip(lengths[rows].tolist(), rows.tolist(), strict=True))
    width = pending[-1][0]
    bins = []
    while pending:
        capacity = width
        bin_rows = []
        while candidate_count := bisect_left(pending, (capacity + 1,)):
            length, row = pending.pop(candidate_count - 1)
            capacity -= length
            bin_rows.append(row)
        bins.append(bin_rows)
    return np.array(list(zip_longest(*bins, fillvalue=-1))).T


def plan_groups(lengths: np.ndarray, call_cost: int, may_share_bins: bool) -> list[np.ndarray]:
    """Return the row indices for each attention call, as [bins, rows in a bin].

    With `may_share_bins`, small groups of short rows become one group: sequence packing, with a block-diagonal mask.
    """
    groups = group_by_length(lengths, call_cost)
    short_groups = [rows for rows in groups if lengths[rows[0]] <= MAX_SHARED_WIDTH]
    binned_groups = [rows[:, None] for rows in groups]
    if len(short_groups) > 1 and may_share_bins:
        rows = np.concatenate(short_groups)
        if lengths[rows].sum() <= 4 * call_cost * len(short_groups):  # in larger groups, the overhead is negligible
            binned_groups[-len(short_groups) :] = [pack_sequences(rows, lengths)]
    return binned_groups


def _compute_state_indices(groups: list[np.ndarray], head_count: int) -> np.ndarray:
    """Convert each group's [bins, width] token indices to indices into [tokens * heads, head size]."""
    offsets = np.arange(head_count)[:, None]
    return np.concatenate([(tokens[:, None] * head_count + offsets).ravel() for tokens in groups])


class BucketLayout:
    """Each group has [bins, width] slots. With `head_count` above 1, each head of a bin becomes a separate bin."""

    def __init__(
        self, lengths: np.ndarray, groups: list[np.ndarray], transfers: TransferQueue, sizes_per_doubling: int
    ) -> None:
        self.transfers = transfers
        self.token_count = int(lengths.sum())
        self.padded_count = round_up(self.token_count, sizes_per_doubling)  # the length of the packed states
        lengths = np.concatenate([lengths, [0]])  # for row -1
        ends = lengths.cumsum()
        token_rows = np.concatenate([np.arange(len(lengths)).repeat(lengths), [-1]])
        self.slot_tokens = []  # the token index in each slot, or token_count in an empty slot
        for bins in groups:
            bin_lengths = lengths[bins].sum(1)
            rows = bins.ravel()
            row_lengths = lengths[rows]
            is_occupied = np.arange(max(bin_lengths.max(), 1)) < bin_lengths[:, None]
            tokens = np.full(is_occupied.shape, self.token_count)
            offsets = (ends[rows] - row_lengths.cumsum()).repeat(row_lengths)
            tokens[is_occupied] = np.arange(bin_lengths.sum()) + offsets
            self.slot_tokens.append(tokens)
        self.slot_rows = [token_rows[tokens] for tokens in self.slot_tokens]  # the row in each slot, or -1
        self._indices: dict[int, list[DeferredTensor] | None] = {}
        if transfers.device.type != "cpu":  # heads are not split there, so all uploads can precede the encoder
            self._get_indices(1)

    def _get_indices(self, head_count: int) -> list[DeferredTensor] | None:
        """Return the indices for `scatter` and for `gather`, or None if slots and states have the same order."""
        if head_count not in self._indices:
            state_count = self.token_count * head_count
            state_indices = _compute_state_indices(self.slot_tokens, head_count)
            slot_indices = np.arange(len(state_indices))
            gather_indices = np.zeros((self.padded_count + 1) * head_count, np.int64)
            gather_indices[state_indices] = slot_indices
            gather_indices[state_count:] = 0  # alignment padding repeats the first slot, and gets no gradient
            is_identity = len(state_indices) == state_count and (state_indices == slot_indices).all()
            # An empty slot repeats the first token of its own bin, because a mask does not stop another bin's NaN.
            source_tokens = [
                np.where(tokens < self.token_count, tokens, tokens[:, :1] % self.token_count)
                for tokens in self.slot_tokens
            ]
            indices = [_compute_state_indices(source_tokens, head_count), gather_indices[:-head_count]]
            self._indices[head_count] = None if is_identity else list(map(self.transfers.add, indices))
        return self._indices[head_count]

    def scatter(self, states: Tensor, head_count: int) -> list[Tensor]:
        """Convert [tokens, hidden] to [bins * heads, width, hidden / heads] for each group."""
        size = states.shape[1] // head_count
        states = states.reshape(-1, size) if head_count > 1 else states
        indices = self._get_indices(head_count)
        slots = states[: self.token_count * head_count] if indices is None else states.index_select(0, indices[0]())
        shapes = [(len(tokens) * head_count, tokens.shape[1]) for tokens in self.slot_tokens]
        parts = slots.split_with_sizes([count * width for count, width in shapes]) if len(shapes) > 1 else [slots]
        return [part.view(*shape, size) for part, shape in zip(parts, shapes, strict=True)]

    def gather(self, groups: list[Tensor], head_count: int) -> Tensor:
        """Convert [bins * heads, width, hidden / heads] for each group to [tokens, hidden]."""
        parts = [group.flatten(0, 1) for group in groups]
        indices = self._get_indices(head_count)
        size = parts[0].shape[1]
        if indices is None and self.padded_count > self.token_count:
            parts.append(parts[0].new_zeros((self.padded_count - self.token_count) * head_count, size))
        slots = torch.cat(parts) if len(parts) > 1 else parts[0]
        states = slots if indices is None else slots.index_select(0, indices[1]())
        return states.view(self.padded_count, head_count * size)
