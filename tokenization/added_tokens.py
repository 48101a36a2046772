"""Tokens that are matched in the text before WordPiece runs: special tokens such as [MASK], and user tokens."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import regex

from .basic import BOUNDARY

_AFTER_WORD = regex.compile(rf"(?<=\w|_{BOUNDARY})")
_BEFORE_WORD = regex.compile(rf"\w|{BOUNDARY}_")


@dataclass(frozen=True)
class AddedToken:
    """A token that is never split.

    Args:
        content: The text of the token.
        single_word: Never match inside a longer word.
        normalized: Match in the normalized text, for example after lowercasing, instead of the original text.
        special: Omit the token when decoding with `skip_special_tokens=True`.
        lstrip: Include the whitespace before the token in the match. This has no effect with WordPiece.
        rstrip: Include the whitespace after the token in the match. This has no effect with WordPiece.
    """

    content: str
    single_word: bool = False
    normalized: bool = True
    special: bool = False
    lstrip: bool = field(default=False, repr=False)
    rstrip: bool = field(default=False, repr=False)


class AddedTokenMatcher:
    """Find the leftmost, longest added token, in a time that does not depend on the number of tokens."""

    def __init__(self, tokens: Mapping[str, tuple[int, bool]]) -> None:
        self.tokens = tokens  # text -> (ID, single_word)
        lengths: dict[str, set[int]] = {}  # first character -> token lengths
        for text in tokens:
            lengths.setdefault(text[0], set()).add(len(text))
        self.lengths = {character: sorted(values, reverse=True) for character, values in lengths.items()}
        self.first_character = re.compile(f"[{re.escape(''.join(lengths))}]" if lengths else "(?!)")

    def split(self, text: str) -> Iterator[tuple[int, int, int | None]]:
        """Yield (start, end, token ID) for consecutive segments of `text`. Ordinary text has the ID None."""
        position = 0
        for candidate in self.first_character.finditer(text) if self.tokens else ():
            start = candidate.start()
            if start >= position and (match := self._match_longest_token(text, start)):
                end, token_id = match
                yield position, start, None
                yield start, end, token_id
                position = end
        yield position, len(text), None

    def _match_longest_token(self, text: str, start: int) -> tuple[int, int] | None:
        for length in self.lengths[text[start]]:
            end = start + length
            if end <= len(text) and text[start:end] in self.tokens:
                token_id, single_word = self.tokens[text[start:end]]
                if not (single_word and (_AFTER_WORD.match(text, start) or _BEFORE_WORD.match(text, end))):
                    return end, token_id
        return None
