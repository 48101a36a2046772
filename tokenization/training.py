"""Learn a WordPiece vocabulary: count the words of a text, then repeatedly merge the most frequent adjacent pieces."""

import heapq
import logging
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise

from .wordpiece import CONTINUATION
from .wordpiece_backend import WordPieceBackend, split_into_blocks

MAX_WORDS = 1_000_000  # with twice as many distinct words, the rarest are discarded, which bounds the memory
_MAX_CHUNKS = 200_000  # distinct strings between spaces that are counted before they are normalized
_MAX_CHUNK_BLOCKS = 200  # a text without spaces has few chunks, but long ones
_BOUNDARY = -1  # the symbol between two words, and at a position that was merged into the previous one

log = logging.getLogger("minibert")

Pair = tuple[int, int]  # the indices of two adjacent pieces


def learn_vocabulary(
    texts: Iterable[str | Iterable[str]], vocab_size: int, special_tokens: Sequence[str], backend: WordPieceBackend
) -> list[str]:
    """Return at most `vocab_size` tokens: the `special_tokens`, the alphabet, and the merged pieces.

    `texts` is read once, and may yield batches of texts. `backend` gives the rules that split a text into words.
    """
    if isinstance(texts, str | bytes | Mapping) or hasattr(texts, "columns"):
        raise TypeError(f"expected an iterable of texts, got a {type(texts).__name__}")
    piece_count = vocab_size - len(special_tokens)
    if piece_count < 1:
        raise ValueError(f"`vocab_size` must be above {len(special_tokens)}, the special token count, not {vocab_size}")
    word_counts, character_counts = _count_words(_flatten_batches(texts), backend)
    if not word_counts:
        raise ValueError("cannot train a vocabulary, because the texts contain no words")
    alphabet = _list_alphabet(character_counts, backend)
    if len(alphabet) > piece_count:
        log.warning(
            f"`vocab_size` is {vocab_size}, but the characters of the text need {len(special_tokens) + len(alphabet)} "
            "tokens. The rarest characters are omitted, and words that contain them become [UNK]."
        )
        return [*special_tokens, *sorted(alphabet[:piece_count])]
    alphabet.sort()
    merged_pieces = _PieceMerger(word_counts, alphabet).generate_pieces()
    ordinary_pieces = (piece for piece in merged_pieces if piece not in special_tokens)
    return [*special_tokens, *alphabet, *islice(ordinary_pieces, piece_count - len(alphabet))]


def _flatten_batches(texts: Iterable[str | Iterable[str]]) -> Iterator[str]:
    for index, item in enumerate(texts):
        is_batch = isinstance(item, Iterable) and not isinstance(item, str | bytes | Mapping)
        for text in item if is_batch else [item]:
            if not isinstance(text, str):
                raise ValueError(f"item {index} of the texts has {text!r:.60}, which is not text")
            yield text


def _count_words(texts: Iterable[str], backend: WordPieceBackend) -> tuple[Counter[str], Counter[str]]:
    """Return the counts of the words and of their characters. Discarded words still count for the characters."""
    word_counts: Counter[str] = Counter()
    character_counts: Counter[str] = Counter()
    max_word_length = backend.wordpiece.max_input_chars_per_word  # a longer word is never split into pieces
    for chunk_counts in _count_chunks(texts):
        for chunk_count, text in _join_by_count(chunk_counts, " "):
            for word, count in Counter(_split_words(text, backend)).items():
                if len(word) <= max_word_length:
                    word_counts[word] += count * chunk_count
        if len(word_counts) > 2 * MAX_WORDS:
            frequent_counts = Counter(dict(word_counts.most_common(MAX_WORDS)))
            character_counts += _count_characters(word_counts - frequent_counts)
            word_counts = frequent_counts
    return word_counts, character_counts + _count_characters(word_counts)


def _count_chunks(texts: Iterable[str]) -> Iterator[Counter[str]]:
    """Count the strings between spaces in consecutive parts of `texts`, so that each is normalized once in a part."""
    counts: Counter[str] = Counter()
    for block_number, block in enumerate(split_into_blocks(texts), 1):
        counts.update(" ".join(block).split(" "))
        if len(counts) > _MAX_CHUNKS or block_number % _MAX_CHUNK_BLOCKS == 0:
            yield counts
            counts = Counter()
    yield counts


def _join_by_count(counts: Mapping[str, int], separator: str) -> Iterator[tuple[int, str]]:
    """Yield each distinct count with all its strings joined, since one long string is faster to process than many."""
    strings_by_count = defaultdict(list)
    for string, count in counts.items():
        strings_by_count[count].append(string)
    for count, strings in strings_by_count.items():
        for block in split_into_blocks(strings):
            yield count, separator.join(block)


def _split_words(text: str, backend: WordPieceBackend) -> list[str]:
    """Return the normalized words of `text`, without its special tokens."""
    segments = (text[start:end] for start, end, token_id in backend.raw_matcher.split(text) if token_id is None)
    return backend.normalize(" ".join(segments)).split()


def _count_characters(word_counts: Mapping[str, int]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for word_count, text in _join_by_count(word_counts, ""):
        counts.update({character: count * word_count for character, count in Counter(text).items()})
    return counts


def _list_alphabet(character_counts: Mapping[str, int], backend: WordPieceBackend) -> list[str]:
    """Return the pieces of one character, most frequent first. Punctuation and Chinese characters continue no word."""
    pieces = []
    for character in sorted(character_counts, key=lambda character: (-character_counts[character], character)):
        pieces.append(character)
        if len(backend.normalize("a" + character).split()) == 1:
            pieces.append(CONTINUATION + character)
    return pieces


class _PieceMerger:
    """All distinct words as one doubly linked list of pieces, with the count and the positions of each adjacent pair.

    A merge visits only the positions of its pair, so the total time is about linear in the length of the list.
    """

    def __init__(self, word_counts: Mapping[str, int], alphabet: Sequence[str]) -> None:
        self.pieces = list(alphabet)
        self.piece_indices = {piece: index for index, piece in enumerate(alphabet)}
        self.symbols = [_BOUNDARY]  # the piece index at each position
        self.weights = [0]  # the count of the word at each position
        for word, count in word_counts.items():
            self.symbols.append(self.piece_indices[word[0]])
            self.symbols += [self.piece_indices[CONTINUATION + character] for character in word[1:]]
            self.symbols.append(_BOUNDARY)
            self.weights += [count] * (len(word) + 1)
        self.previous_positions = array("i", range(-1, len(self.symbols) - 1))
        self.next_positions = array("i", range(1, len(self.symbols) + 1))
        self.pair_counts: defaultdict[Pair, int] = defaultdict(int)
        self.pair_positions: defaultdict[Pair, list[int]] = defaultdict(list)  # may include outdated positions
        for position, pair in enumerate(pairwise(self.symbols)):
            if _BOUNDARY not in pair:
                self.pair_counts[pair] += self.weights[position]
                self.pair_positions[pair].append(position)

    def generate_pieces(self) -> Iterator[str]:
        """Yield new pieces until every word is one piece. In a tie, the pair of older pieces merges first."""
        heap = [(-count, pair) for pair, count in self.pair_counts.items()]
        heapq.heapify(heap)
        while heap:
            negative_count, pair = heapq.heappop(heap)
            count = self.pair_counts[pair]
            if count != -negative_count:  # the count has changed since the pair was pushed
                if count:
                    heapq.heappush(heap, (-count, pair))
                continue
            piece = self.pieces[pair[0]] + self.pieces[pair[1]].removeprefix(CONTINUATION)
            if piece not in self.piece_indices:
                self.piece_indices[piece] = len(self.pieces)
                self.pieces.append(piece)
                yield piece
            for new_pair in self._merge_pair(pair, self.piece_indices[piece]):
                if new_count := self.pair_counts[new_pair]:
                    heapq.heappush(heap, (-new_count, new_pair))

    def _merge_pair(self, pair: Pair, merged_symbol: int) -> set[Pair]:
        """Replace each occurrence of `pair` by `merged_symbol`, and return the pairs whose counts have increased."""
        symbols = self.symbols
        pair_counts = self.pair_counts
        left_symbol, right_symbol = pair
        new_pairs = set()
        for position in sorted(self.pair_positions.pop(pair)):
            right_position = self.next_positions[position]
            if symbols[position] != left_symbol or symbols[right_position] != right_symbol:
                continue
            weight = self.weights[position]
            previous_position = self.previous_positions[position]
            next_position = self.next_positions[right_position]
            if (previous_symbol := symbols[previous_position]) != _BOUNDARY:
                new_pair = (previous_symbol, merged_symbol)
                pair_counts[previous_symbol, left_symbol] -= weight
                pair_counts[new_pair] += weight
                self.pair_positions[new_pair].append(previous_position)
                new_pairs.add(new_pair)
            if (next_symbol := symbols[next_position]) != _BOUNDARY:
                new_pair = (merged_symbol, next_symbol)
                pair_counts[right_symbol, next_symbol] -= weight
                pair_counts[new_pair] += weight
                self.pair_positions[new_pair].append(position)
                new_pairs.add(new_pair)
            symbols[position] = merged_symbol
            symbols[right_position] = _BOUNDARY
            self.next_positions[position] = next_position
            self.previous_positions[next_position] = position
        pair_counts[pair] = 0
        return new_pairs
