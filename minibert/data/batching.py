"""Store tokenized texts in one flat array, and build batches from segments of it, with [CLS] and [SEP] added."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..tokenization import BertTokenizer
from ..tokenization.truncation import compute_truncated_lengths, compute_windows

Batch = dict[str, Tensor]  # the first dimension of every tensor is the batch size
MODEL_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def count_separators(tokenizer: BertTokenizer, paired: bool) -> int:
    """Return the number of [SEP] tokens between the texts of a pair, or 0 if `paired` is false."""
    return tokenizer.backend.separators if paired else 0


@dataclass(frozen=True)
class TokenizedTexts:
    """Text i is ids[starts[i] : starts[i] + lengths[i]]. For pairs, the second texts follow all the first."""

    ids: np.ndarray
    lengths: np.ndarray  # [texts, 2], with 0 for no second text
    separators: int  # the number of [SEP] tokens between the texts of a pair; 0 for single texts

    @classmethod
    def from_texts(
        cls, tokenizer: BertTokenizer, texts: Iterable[str], pairs: Iterable[str] | None = None
    ) -> "TokenizedTexts":
        """Tokenize `texts` and, for sentence pairs, the second texts in `pairs`."""
        ids, lengths = tokenizer.backend.encode_flat(chain(texts, pairs or ()))
        # The extra token keeps `ids` indexable if every text is blank.
        ids = np.concatenate([ids, [tokenizer.pad_token_id]], dtype=ids.dtype)
        if not pairs:
            lengths = np.concatenate([lengths, np.zeros_like(lengths)])
        return cls(ids, lengths.reshape(2, len(lengths) // 2).T, count_separators(tokenizer, bool(pairs)))

    @cached_property
    def starts(self) -> np.ndarray:
        lengths = self.lengths.T.ravel()
        return (lengths.cumsum() - lengths).reshape(2, len(self.lengths)).T

    @property
    def full_lengths(self) -> np.ndarray:
        return self.lengths.sum(1) + 2 + self.separators

    def create_sequences(self, tokenizer: BertTokenizer, max_length: int, long_texts: str = "head") -> "InputSequences":
        """Return one sequence for each text, truncated to `max_length` tokens.

        `long_texts` is "head", "head-tail", or "windows" for as many overlapping sequences as cover each text.
        """
        capacity = max_length - 2 - self.separators
        long_indices = (self.lengths.sum(1) > capacity).nonzero()[0]
        text_indices = np.arange(len(self.lengths))
        if not len(long_indices):
            return InputSequences(self.ids, self.starts, self.lengths, self.separators, text_indices, tokenizer)
        if long_texts == "windows":
            return self.create_windows(tokenizer, max_length, capacity // 4)
        starts = self.starts.copy()
        lengths = self.lengths.copy()
        if self.separators:
            for text_index in long_indices:
                first_length, second_length = lengths[text_index].tolist()
                lengths[text_index] = compute_truncated_lengths(first_length, second_length, capacity)
        else:
            # Sun et al. (2019) report the best accuracy with a quarter of the tokens from the head.
            tail_length = capacity - capacity // 4 if long_texts == "head-tail" else 0
            starts[long_indices, 1] = starts[long_indices, 0] + lengths[long_indices, 0] - tail_length
            lengths[long_indices] = (capacity - tail_length, tail_length)
        if tokenizer.truncation_side == "left" and (self.separators or long_texts == "head"):
            starts = self.starts + self.lengths - lengths  # keep the end of each text
        return InputSequences(self.ids, starts, lengths, self.separators, text_indices, tokenizer)

    def create_windows(
        self, tokenizer: BertTokenizer, max_length: int, stride: int, max_first_length: int | None = None
    ) -> "InputSequences":
        """Return sliding windows of at most `max_length` tokens over each text, which overlap by `stride` tokens.

        In a pair, the windows slide over the second text. If the pair does not fit, the first text is truncated,
        down to `max_first_length` tokens or half of the capacity.
        """
        capacity = max_length - 2 - self.separators
        first_limit = min(max_first_length or capacity, capacity // 2)
        segments = []
        for text_index, (starts, lengths) in enumerate(zip(self.starts.tolist(), self.lengths.tolist(), strict=True)):
            first_start, second_start = starts
            first_length, second_length = lengths
            if not self.separators:
                for window in compute_windows(first_length, capacity, min(stride, capacity // 2)):
                    segments.append((text_index, first_start + window.start, 0, len(window), 0))
                continue
            first_length = min(first_length, max(capacity - second_length, first_limit))
            window_length = capacity - first_length
            for window in compute_windows(second_length, window_length, min(stride, window_length // 2)):
                segments.append((text_index, first_start, second_start + window.start, first_length, len(window)))
        table = np.array(segments, np.int64).reshape(-1, 5)
        return InputSequences(self.ids, table[:, 1:3], table[:, 3:], self.separators, table[:, 0], tokenizer)


@dataclass(frozen=True)
class InputSequences:
    """Model inputs: `[CLS] first [SEP] second [SEP]` for a pair, and otherwise `[CLS] first second [SEP]`."""

    ids: np.ndarray
    starts: np.ndarray  # [rows, 2]
    segment_lengths: np.ndarray  # [rows, 2]: the token counts of the first and second segments
    separators: int  # as in TokenizedTexts
    text_indices: np.ndarray  # [rows]: the index of each row's text
    tokenizer: BertTokenizer

    def __len__(self) -> int:
        return len(self.text_indices)

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.segment_lengths.sum(1) + 2 + self.separators

    def take(self, rows: slice) -> "InputSequences":
        """Return the sequences in the slice `rows`, without copying `ids`."""
        return replace(
            self,
            starts=self.starts[rows],
            segment_lengths=self.segment_lengths[rows],
            text_indices=self.text_indices[rows],
        )

    def average_per_text(self, results: np.ndarray) -> np.ndarray:
        """Reduce `results` from [rows, width] to [texts, width] by averaging the windows of each text."""
        if not len(self) or len(self) == self.text_indices[-1] + 1:
            return results
        _, first_rows, counts = np.unique(self.text_indices, return_index=True, return_counts=True)
        return np.add.reduceat(results, first_rows) / counts[:, None].astype(np.float32)

    def get_source_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return [rows, length] with each position's index into `ids`, or -1 for special tokens and padding."""
        first_length, second_length = self.segment_lengths[rows].T[:, :, None]
        first_start, second_start = self.starts[rows].T[:, :, None]
        first_offsets = np.arange(self.lengths[rows].max())[None] - 1
        second_offsets = first_offsets - first_length - self.separators
        source_indices = np.where(
            (second_offsets >= 0) & (second_offsets < second_length), second_start + second_offsets, -1
        )
        return np.where(
            (first_offsets >= 0) & (first_offsets < first_length), first_start + first_offsets, source_indices
        )

    def create_batch(self, rows: np.ndarray) -> Batch:
        """Return the padded model inputs of the sequences with the indices `rows`."""
        tokenizer = self.tokenizer
        second_type = tokenizer.second_token_type if self.separators else 0
        if len(rows) == 1:
            return self._create_single_row_batch(rows[0], second_type)
        source_indices = self.get_source_indices(rows)
        positions = np.arange(source_indices.shape[1])
        token_mask = positions < self.lengths[rows, None]
        special_ids = np.where(token_mask, tokenizer.sep_token_id, tokenizer.pad_token_id)
        special_ids[:, 0] = tokenizer.cls_token_id
        input_ids = np.where(source_indices >= 0, self.ids[source_indices], special_ids)
        token_type_ids = (token_mask & (positions > self.segment_lengths[rows, :1] + 1)) * second_type
        arrays = zip(MODEL_INPUTS, (input_ids, token_mask, token_type_ids), strict=True)
        return {name: torch.from_numpy(array.astype(np.int64)) for name, array in arrays}

    def _create_single_row_batch(self, row_index: int, second_type: int) -> Batch:
        """Use lists, because NumPy's overhead per call would be a tenth of the latency for one text."""
        first_start, second_start = self.starts[row_index].tolist()
        first_length, second_length = self.segment_lengths[row_index].tolist()
        separator = [self.tokenizer.sep_token_id]
        input_ids = [self.tokenizer.cls_token_id, *self.ids[first_start : first_start + first_length].tolist()]
        input_ids += separator * self.separators
        input_ids += self.ids[second_start : second_start + second_length].tolist() + separator
        token_type_ids = [0] * (first_length + 2) + [second_type] * (len(input_ids) - first_length - 2)
        arrays = np.array((input_ids, [1] * len(input_ids), token_type_ids), np.int64)[:, None]
        return dict(zip(MODEL_INPUTS, map(torch.from_numpy, arrays), strict=True))


def split_by_token_budget(lengths: np.ndarray, budget: int) -> list[slice]:
    """Split consecutive rows with these `lengths` into slices of at most `budget` tokens, or of one longer row.

    Padded to its first row, which is the longest if the rows are sorted, a slice has at most `4 * budget` tokens.
    """
    ends = np.cumsum(lengths)
    boundaries = [0]
    while (start := boundaries[-1]) < len(lengths):
        row_count = np.searchsorted(ends, ends[start] - lengths[start] + budget, "right") - start
        boundaries.append(start + max(int(min(row_count, 4 * budget // lengths[start])), 1))
    return list(map(slice, boundaries, boundaries[1:]))


def create_even_batches(lengths: np.ndarray, budget: int) -> list[np.ndarray]:
    """Return batches of row indices, longest row first, with similar token counts of at most about `budget`.

    A smaller last batch would have a new shape in every call, and each shape adds a kernel to oneDNN's cache.
    """
    order = (-lengths).argsort(kind="stable")
    token_count = int(lengths.sum())
    if len(order) == 1:
        return [order]
    if token_count > budget:
        batch_count = -(-token_count // budget)  # rounded up
        budget = token_count // batch_count + int(lengths[order[0]]) // 2 + 1
    return [order[part] for part in split_by_token_budget(lengths[order], budget)]
