"""Segment scripts that have no spaces between words. A tagger uses the same units in training and prediction."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import regex

_UNSPACED = r"\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# Korean has spaces, but its particles follow a noun without one.
UNSPACED_CHARACTER = regex.compile(rf"(?=\p{{L}}|\p{{M}})[\p{{Han}}\p{{Hangul}}{_UNSPACED}]")
_SYLLABLE = regex.compile(rf"(?=\p{{L}})(?!\p{{Han}})[{_UNSPACED}]\p{{M}}*")
_WORD = regex.compile(r"[\p{P}\p{S}\p{Han}]\p{M}*|[^\s\p{P}\p{S}\p{Han}]+")
_UNITS = {"characters": regex.compile(r"\X"), "syllables": _SYLLABLE}


def select_segmentation(sentences: Iterable[Sequence[str]]) -> str | None:
    """Return the unit that reproduces every word boundary of `sentences`: "characters", "syllables" or None."""
    word_count = 0
    long_word_count = 0
    spelled_pair_count = 0  # adjacent words that are single ASCII letters or digits
    syllable_count = 0
    for words in sentences:
        word_count += len(words)
        long_word_count += sum(len(word) > 1 and not _UNITS["characters"].fullmatch(word) for word in words)
        spelled_pair_count += sum(
            len(a + b) == 2 and (a + b).isascii() and (a + b).isalnum() for a, b in pairwise(words)
        )
        syllable_count += sum(bool(_SYLLABLE.match(word)) for word in words if not word.isascii())
    if long_word_count <= min(spelled_pair_count, word_count / 10) or long_word_count < word_count / 1000:
        return "characters"
    return "syllables" if syllable_count > word_count / 20 else None


def segment_text(text: str, unit: str | None, normalizes_spaces: bool = False) -> str:
    """Return `text` with spaces around each `unit`, which the tokenizer then reads as a word.

    `normalizes_spaces` puts one space before each word and punctuation mark, for a vocabulary with spaces in tokens.
    """
    text = _UNITS[unit].sub(r" \g<0> ", text) if unit else text
    return "".join(" " + word for word in _WORD.findall(text)) if normalizes_spaces else text


def find_word_boundaries(text: str, by_character: bool) -> set[int]:
    """Return the offsets at which words start or end. Punctuation and the units of unspaced scripts are words."""
    patterns = [_UNITS["characters"]] if by_character else [_WORD, _SYLLABLE]
    return {offset for pattern in patterns for match in pattern.finditer(text) for offset in match.span()}


def get_original_offsets(text: str, unit: str | None, normalizes_spaces: bool = False) -> Sequence[int]:
    """Return the offset in `text` of each character that `segment_text` returns for the same arguments."""
    if normalizes_spaces:
        offsets = get_original_offsets(text, unit)
        words = _WORD.finditer(segment_text(text, unit))
        return [offsets[index] for word in words for index in (word.start(), *range(*word.span()))]
    if not unit:
        return range(len(text))
    bounds = np.array([bound for match in _UNITS[unit].finditer(text) for bound in match.span()], int)
    return np.insert(np.arange(len(text)), bounds, bounds).tolist()
