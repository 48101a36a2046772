"""Convert text to token IDs or to token spans: match added tokens, then split into words, then into pieces."""

import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from itertools import pairwise
from operator import iadd
from typing import NamedTuple

import numpy as np

from .added_tokens import AddedToken, AddedTokenMatcher
from .basic import BOUNDARY, BasicTokenizer
from .cache import BoundedCache
from .vectorized_lookup import IN_RUN, SPACE, TOKEN_OFFSET, VectorizedEncoder
from .wordpiece import CONTINUATION, WordpieceTokenizer

MIN_VECTORIZED_CHARACTERS = 500
MIN_VECTORIZED_TEXTS = 16
BLOCK_CHARACTERS = 100_000
_WORD = re.compile(r"\S+")


class Span(NamedTuple):
    """The characters `start:end` of a token in the original text, and the index of its `word`."""

    start: int
    end: int
    word: int


class WordPieceBackend:
    """Encode texts without [CLS] and [SEP]. The settings are immutable, so that the caches remain valid.

    Args:
        basic: Normalizes text and splits it into words. With None, text is only split at whitespace.
        wordpiece: Splits words into pieces.
        added_tokens: The tokens to match before those stages, by ID.
    """

    separators = 1  # the number of [SEP] tokens between the texts of a pair
    second_token_type = 1  # the token type of the second text

    def __init__(
        self, basic: BasicTokenizer | None, wordpiece: WordpieceTokenizer, added_tokens: Mapping[int, AddedToken]
    ) -> None:
        self.basic = basic
        self.wordpiece = wordpiece
        self.max_added_id = max(added_tokens, default=0)
        self.normalize = basic.normalize if basic else str
        raw_tokens = {}
        normalized_tokens = {}
        for token_id, token in added_tokens.items():
            if not token.normalized:
                raw_tokens[token.content] = (token_id, token.single_word)
            elif text := self.normalize(token.content):
                normalized_tokens[text] = (token_id, token.single_word)
        self.raw_matcher = AddedTokenMatcher(raw_tokens)
        self.normalized_matcher = AddedTokenMatcher(normalized_tokens)
        added_texts = [*raw_tokens, *normalized_tokens]
        self.added_characters = set("".join(added_texts))
        self.has_multiword_tokens = any(" " in text for text in added_texts)
        self.word_ids = BoundedCache(self._encode_word)
        self.chunk_ids = BoundedCache(self._encode_chunk)
        has_single_word_tokens = any(token.single_word for token in added_tokens.values())
        needs_context = (
            self.has_multiword_tokens or has_single_word_tokens or any(map(str.isspace, "".join(raw_tokens)))
        )
        can_vectorize = basic and not basic.never_split and not needs_context
        self.vectorized_encoder = (
            VectorizedEncoder(self._classify_character, self._encode_chunk, wordpiece.vocab) if can_vectorize else None
        )

    def encode_text(self, text: str) -> list[int]:
        """Return the token IDs of `text`."""
        if self.has_multiword_tokens or " " not in text:
            return self._encode_chunk(text)
        # The tokens of the characters between two spaces do not depend on their context, so they are cached.
        return reduce(iadd, map(self.chunk_ids.__getitem__, text.split(" ")), [])

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token IDs of each of `texts`."""
        if len(texts) < MIN_VECTORIZED_TEXTS:
            return list(map(self.encode_text, texts))
        ids, lengths = self.encode_flat(texts)
        flat_ids = self._id_objects.take(ids).tolist()
        offsets = [0, *np.cumsum(lengths).tolist()]
        return [flat_ids[start:end] for start, end in pairwise(offsets)]

    def encode_flat(self, texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated token IDs of `texts`, and the token count of each text."""
        ids = array("i")
        lengths = array("q")
        for block in split_into_blocks(texts):
            # numpy has a fixed cost for each call, and the lowercase form of Σ can depend on adjacent runs.
            if (
                self.vectorized_encoder
                and sum(map(len, block)) >= MIN_VECTORIZED_CHARACTERS
                and "Σ" not in "".join(block)
            ):
                block_ids, block_lengths = self.vectorized_encoder.encode_flat(block)
                ids.frombytes(block_ids.tobytes())
                lengths.frombytes(block_lengths.astype(np.int64).tobytes())
                continue
            for text_ids in map(self.encode_text, block):
                ids.fromlist(text_ids)
                lengths.append(len(text_ids))
        return np.asarray(ids), np.asarray(lengths)

    @cached_property
    def _id_objects(self) -> np.ndarray:
        """One Python int for each ID. Lists that reuse them are faster to create, and need a quarter of the memory."""
        return np.arange(max(*self.wordpiece.vocab.values(), self.max_added_id) + 1).astype(object)

    def _classify_character(self, character: str) -> tuple[int, str]:
        normalized = self.normalize(character)
        if normalized == " ":
            return SPACE, ""
        is_separate_word = len(normalized) == 3 and normalized[0] == normalized[2] == BOUNDARY
        if is_separate_word and self.added_characters.isdisjoint((character, normalized[1])):
            return TOKEN_OFFSET + self._encode_word(normalized[1])[0], ""
        may_start_added_token = character in self.raw_matcher.lengths or normalized in self.normalized_matcher.lengths
        is_letter = len(normalized) == 1 and normalized.isascii() and normalized.isalnum()
        return IN_RUN, normalized if is_letter and not may_start_added_token else ""

    def _encode_chunk(self, text: str) -> list[int]:
        if not self.normalized_matcher.tokens and not self.raw_matcher.first_character.search(text):
            return self._encode_normalized(self.normalize(text))
        ids: list[int] = []
        for _, _, segment, token_id in self._split_at_added_tokens(text):
            ids += self._encode_normalized(segment) if token_id is None else [token_id]
        return ids

    def _encode_normalized(self, normalized: str) -> list[int]:
        ids: list[int] = []
        for word in normalized.split():
            ids += self.word_ids[word]
        return ids

    def _encode_word(self, word: str) -> Sequence[int]:
        vocab = self.wordpiece.vocab
        if self.basic and word in self.basic.never_split and word not in vocab:
            return (vocab[self.wordpiece.unk_token],)
        return tuple(map(vocab.__getitem__, self.wordpiece.split_word(word)))

    def _split_at_added_tokens(self, text: str) -> Iterator[tuple[range, int | None, str, int | None]]:
        """Yield (raw range, offset, normalized segment, token ID) for each added token and the text between them.

        The segment starts at `offset` in the normalized form of the raw range. The offset is None for a token that
        matched the raw text, and the token ID is None for ordinary text.
        """
        for start, end, raw_token_id in self.raw_matcher.split(text):
            if raw_token_id is not None:
                yield range(start, end), None, "", raw_token_id
                continue
            normalized = self.normalize(text[start:end])
            for segment_start, segment_end, token_id in self.normalized_matcher.split(normalized):
                yield range(start, end), segment_start, normalized[segment_start:segment_end], token_id

    def compute_spans(self, text: str) -> list[Span]:
        """Return the span of each token of `encode_text(text)`."""
        spans: list[Span] = []
        aligned_range = None
        raw_indices = []
        word_index = 0
        for raw_range, offset, segment, token_id in self._split_at_added_tokens(text):
            if offset is None:
                spans.append(Span(raw_range.start, raw_range.stop, word_index))
                word_index += 1
                continue
            if raw_range != aligned_range:
                raw_indices = self._align_characters(text, raw_range)
                aligned_range = raw_range
            for piece_bounds in self._find_piece_bounds(segment) if token_id is None else [[(0, len(segment))]]:
                spans += [
                    Span(raw_indices[offset + start], raw_indices[offset + end - 1] + 1, word_index)
                    for start, end in piece_bounds
                ]
                word_index += 1
        return spans

    def compute_word_spans(self, text: str) -> list[Span]:
        """Return the token spans with BERT's word boundaries, which `compute_spans` already uses."""
        return self.compute_spans(text)

    def get_word_start_flags(self, text: str, ids: Sequence[int]) -> bytes:
        """Return 1 for each of the `ids` of `text` that is the first piece of a word, and 0 for the others."""
        return bytes(token_id not in self._continuation_ids for token_id in ids)

    @cached_property
    def _continuation_ids(self) -> set[int]:
        return {token_id for token, token_id in self.wordpiece.vocab.items() if token.startswith(CONTINUATION)}

    def _align_characters(self, text: str, raw_range: range) -> list[int]:
        """Return the index in `text` of each character in the normalized form of `raw_range`."""
        if self.basic is None:
            return list(raw_range)
        replacements = self.basic.normalize_characters(text[raw_range.start : raw_range.stop])
        return [index for index, replacement in zip(raw_range, replacements, strict=True) for _ in replacement]

    def _find_piece_bounds(self, normalized: str) -> Iterator[list[tuple[int, int]]]:
        """Yield, for each word, the (start, end) of its pieces in `normalized`."""
        for match in _WORD.finditer(normalized):
            if len(self.word_ids[match[0]]) == 1:
                yield [match.span()]
                continue
            bounds = []
            start = match.start()
            for index, piece in enumerate(self.wordpiece.split_word(match[0])):
                end = start + len(piece) - (len(CONTINUATION) if index else 0)
                bounds.append((start, end))
                start = end
            yield bounds


def split_into_blocks(texts: Iterable[str]) -> Iterator[list[str]]:
    """Group `texts` into blocks of about BLOCK_CHARACTERS characters, whose arrays fit in the CPU cache."""
    block = []
    character_count = 0
    for text in texts:
        block.append(text)
        character_count += len(text) + 1
        if character_count > BLOCK_CHARACTERS:
            yield block
            block = []
            character_count = 0
    yield block
