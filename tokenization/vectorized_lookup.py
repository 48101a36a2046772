"""Encode many texts with numpy. The rules remain in WordPieceBackend, which is called for each new character or run.

A run is a maximal sequence of characters other than spaces, punctuation and Chinese characters. numpy looks up
punctuation, Chinese characters and runs that are short vocabulary words for the entire batch. Only the remaining runs
are converted to Python strings.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from .cache import BoundedCache
from .short_words import INVALID_LETTER, NOT_FOUND, ShortWordTable

# The categories of characters. A character that is always a separate token has the category TOKEN_OFFSET + its ID.
UNCLASSIFIED = 0
SPACE = 1
IN_RUN = 2
TOKEN_OFFSET = 3

_CODE_POINT_COUNT = 0x110000
_END_OF_RUN = -1


class VectorizedEncoder:
    """Lookup tables for one WordPieceBackend.

    Args:
        classify_character: Returns a character's category, and its normalized form if that is one ASCII letter or
            digit, or else an empty string.
        encode_run: Returns the token IDs of a run.
        vocab: The ID of each WordPiece token.
    """

    def __init__(
        self,
        classify_character: Callable[[str], tuple[int, str]],
        encode_run: Callable[[str], list[int]],
        vocab: Mapping[str, int],
    ) -> None:
        self.classify_character = classify_character
        self.vocab = vocab
        self.categories = np.zeros(_CODE_POINT_COUNT, np.int32)
        self.letters = np.zeros(_CODE_POINT_COUNT, np.uint8)
        self.run_ids: BoundedCache[str, bytes] = BoundedCache(
            lambda run: array("i", [*encode_run(run), _END_OF_RUN]).tobytes()
        )

    @cached_property
    def short_words(self) -> ShortWordTable:
        return ShortWordTable(self.vocab)

    def encode_flat(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated token IDs of `texts`, and the token count of each text."""
        text = " ".join(texts) + " "
        code_points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.intp)
        categories = self.categories.take(code_points)
        if not categories.all():
            self._add_characters(code_points[categories == UNCLASSIFIED])
            categories = self.categories.take(code_points)

        # A segment is a run, or a character that is a separate token.
        in_run = categories == IN_RUN
        is_segment_start = categories > SPACE
        is_segment_start[1:] &= ~(in_run[1:] & in_run[:-1])
        segment_starts = np.flatnonzero(is_segment_start)
        segment_categories = categories.take(segment_starts)
        run_indices = np.flatnonzero(segment_categories == IN_RUN)
        run_starts = segment_starts[run_indices]
        run_ends = np.flatnonzero(in_run[:-1] & ~in_run[1:]) + 1

        # Look up the segments that are one token.
        segment_ids = segment_categories - TOKEN_OFFSET
        word_ids = self.short_words.find_ids(self.letters.take(code_points), run_starts, run_ends)
        segment_ids[run_indices] = word_ids

        # Encode the remaining runs through the cache.
        remaining = np.flatnonzero(word_ids == NOT_FOUND)
        cache = self.run_ids
        bounds = zip(run_starts[remaining].tolist(), run_ends[remaining].tolist(), strict=True)
        remaining_ids = np.frombuffer(b"".join([cache[text[start:end]] for start, end in bounds]), np.int32)
        is_end = remaining_ids == _END_OF_RUN
        token_counts = np.ones(len(segment_starts), np.intp)
        token_counts[run_indices[remaining]] = np.diff(np.flatnonzero(is_end), prepend=-1) - 1

        ids = np.repeat(segment_ids, token_counts)
        ids[ids == NOT_FOUND] = remaining_ids[~is_end]
        text_ends = np.cumsum(np.fromiter(map(len, texts), np.intp, len(texts)) + 1)
        token_offsets = np.append(0, np.cumsum(token_counts))
        return ids, np.diff(token_offsets[np.searchsorted(segment_starts, text_ends)], prepend=0)

    def _add_characters(self, code_points: np.ndarray) -> None:
        for code_point in np.flatnonzero(np.bincount(code_points)).tolist():
            category, letter = self.classify_character(chr(code_point))
            self.letters[code_point] = ord(letter) if letter else INVALID_LETTER
            self.categories[code_point] = category  # written last, because it tells other threads that both are set
