"""A numpy hash table of the vocabulary's ASCII words of up to eight letters. A word's bytes are its 64-bit key."""

from collections.abc import Mapping

import numpy as np

NOT_FOUND = -1
INVALID_LETTER = 0xFF  # occurs in no word of the table
_MAX_WORD_LENGTH = 8
_SLOT_BITS = 17
_LENGTH_MASKS = np.array([256**length - 1 for length in range(_MAX_WORD_LENGTH + 1)], np.uint64)


def _compute_slots(keys: np.ndarray) -> np.ndarray:
    return ((keys * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - _SLOT_BITS)).view(np.int64)  # Fibonacci hashing


class ShortWordTable:
    """On a hash collision, the table stores only the word that is earlier in `vocab`, which is the more frequent."""

    def __init__(self, vocab: Mapping[str, int]) -> None:
        words = [word for word in vocab if len(word) <= _MAX_WORD_LENGTH and word.isascii() and word.isalnum()]
        words.reverse()  # the last assignment to a slot takes effect
        keys = np.array(words, f"S{_MAX_WORD_LENGTH}").view("<u8")
        self.entry_indices = np.zeros(2**_SLOT_BITS, np.int32)  # for each slot; entry 0 means NOT_FOUND
        self.entry_indices[_compute_slots(keys)] = np.arange(1, len(words) + 1)
        self.keys = np.append(np.uint64(0), keys)
        self.ids = np.array([NOT_FOUND, *map(vocab.__getitem__, words)], np.int32)

    def find_ids(self, letters: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the token ID of each `letters[start:end]`, or NOT_FOUND."""
        padded_letters = letters.tobytes() + bytes(_MAX_WORD_LENGTH)
        windows = np.ndarray(len(letters), "<u8", padded_letters, strides=(1,))  # the eight bytes at each position
        lengths = ends - starts
        keys = windows[starts] & _LENGTH_MASKS.take(lengths, mode="clip")
        entry_indices = self.entry_indices.take(_compute_slots(keys))
        is_match = (self.keys.take(entry_indices) == keys) & (lengths <= _MAX_WORD_LENGTH)
        return self.ids.take(entry_indices * is_match)
