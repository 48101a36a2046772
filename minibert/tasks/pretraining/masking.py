"""BERT's pretraining inputs, sampled for every batch: masked tokens, and pairs for next-sentence prediction."""

import numpy as np

from ...config import IGNORE_INDEX
from ...tokenization import BertTokenizer
from .corpus import STARTS_LINE, Corpus

STANDARD_MASK_RATE = 0.15


class Masker:
    """Select each token with `mask_probability`. Of those, 80% become [MASK], 10% a random token, and 10% stay."""

    def __init__(self, tokenizer: BertTokenizer, mask_probability: float = STANDARD_MASK_RATE) -> None:
        self.mask_probability = mask_probability
        self.mask_id = tokenizer.mask_token_id
        self.is_maskable = np.ones(len(tokenizer), bool)
        self.is_maskable[tokenizer.all_special_ids] = False
        self.maskable_ids = np.flatnonzero(self.is_maskable)

    def __call__(
        self, ids: np.ndarray, generator: np.random.Generator, starts_word: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs and the labels for `ids`. With `starts_word`, a word's pieces are selected together."""
        selection_draws = generator.random(ids.shape)
        is_maskable = self.is_maskable[ids]
        if starts_word is not None:
            starts_word = starts_word | ~is_maskable | ~np.roll(is_maskable, 1, axis=1)
            word_starts = np.maximum.accumulate(np.where(starts_word, np.arange(ids.shape[1]), 0), axis=1)
            selection_draws = np.take_along_axis(selection_draws, word_starts, 1)
        is_selected = (selection_draws < self.mask_probability) & is_maskable
        replacement_draws = generator.random(is_selected.sum())
        random_ids = generator.choice(self.maskable_ids, len(replacement_draws))
        conditions = [replacement_draws < 0.8, replacement_draws < 0.9]
        inputs = ids.copy()
        inputs[is_selected] = np.select(conditions, [self.mask_id, random_ids], ids[is_selected])
        return inputs, np.where(is_selected, ids, IGNORE_INDEX)


def sample_sentence_pairs(
    corpus: Corpus, passages: np.ndarray, pool: np.ndarray, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split each of the `passages` in two, and replace half of the second segments by one from `pool`.

    A passage with several lines is split between lines. Return the starts [rows, 2] and the lengths [rows, 2] in
    `corpus`, and the labels, where 1 marks a replaced segment.
    """

    def sample_split_offset(start: int, length: int) -> int:
        line_offsets = np.flatnonzero(corpus.flags[start + 1 : start + length] & STARTS_LINE) + 1
        return int(generator.choice(line_offsets) if len(line_offsets) else generator.integers(1, max(length, 2)))

    pairs = []
    for start, length, document_index in passages.tolist():
        first_length = sample_split_offset(start, length)
        second_start = start + first_length
        second_length = length - first_length
        is_replaced = generator.random() < 0.5
        if is_replaced:
            for _ in range(20):  # if the corpus is one long document, use any other passage
                other_start, other_length, other_document_index = pool[generator.integers(len(pool))].tolist()
                if other_document_index != document_index:
                    break
            # The replacement has the same length and type of boundary, so that neither reveals the label.
            offset = min(sample_split_offset(other_start, other_length), max(other_length - second_length, 0))
            second_start = other_start + offset
            second_length = min(second_length, other_length - offset)
            is_replaced = second_start != start + first_length
        pairs.append((start, second_start, first_length, second_length, is_replaced))
    table = np.array(pairs, np.int64)
    return table[:, :2], table[:, 2:4], table[:, 4]
