"""The second stage of tokenization: split each word into the longest pieces that are in the vocabulary."""

from collections.abc import Mapping

CONTINUATION = "##"  # the prefix of every piece except the first of a word


class WordpieceTokenizer:
    """Split words into pieces by greedy longest match, from left to right.

    Args:
        vocab: The ID of each piece.
        unk_token: The token that replaces an entire word if any part of it matches no piece.
        max_input_chars_per_word: Longer words also become `unk_token`.

    >>> WordpieceTokenizer({"[UNK]": 0, "un": 1, "##able": 2}).tokenize("unable unwise")
    ['un', '##able', '[UNK]']
    """

    def __init__(self, vocab: Mapping[str, int], unk_token: str = "[UNK]", max_input_chars_per_word: int = 100) -> None:
        self.vocab = vocab
        self.unk_token = unk_token
        self.max_input_chars_per_word = max_input_chars_per_word

    def tokenize(self, text: str) -> list[str]:
        """Return the pieces of all words in `text`, which are separated by whitespace."""
        return [piece for word in text.split() for piece in self.split_word(word)]

    def split_word(self, word: str) -> list[str]:
        """Return the pieces of one `word`."""
        if len(word) > self.max_input_chars_per_word:
            return [self.unk_token]
        vocab = self.vocab
        pieces = []
        remainder = word
        prefix_length = 0  # a piece must be longer than its "##" prefix
        while remainder not in vocab:
            for end in range(len(remainder) - 1, prefix_length, -1):
                if remainder[:end] in vocab:
                    break
            else:  # no piece matches
                return [self.unk_token]
            pieces.append(remainder[:end])
            remainder = CONTINUATION + remainder[end:]
            prefix_length = len(CONTINUATION)
        pieces.append(remainder)
        return pieces
