"""The first stage of tokenization: normalize a text, and split it into words.

Words end at whitespace. Each punctuation mark and each Chinese character is a separate word.
"""

import unicodedata
from collections.abc import Iterable
from functools import cache, partial

import regex

from .cache import BoundedCache

# Marks a word boundary where the text has no space. It is a control character that `str.split` treats as whitespace.
# Normalization removes control characters, so this one cannot come from the input.
BOUNDARY = "\x1f"

_WHITESPACE = regex.compile(r"[\t\n\r\p{Z}]")
_NON_WHITESPACE_RUN = regex.compile(r"[^\t\n\r\p{Z}]+")
_CONTROL_CHARACTER = regex.compile(r"[\p{Cc}\p{Cf}\p{Co}\ufffd]")
_ACCENT = regex.compile(r"\p{Mn}")
_PUNCTUATION = regex.compile(r"[\p{P}$+<=>^`|~]")  # BERT treats every ASCII symbol as punctuation
_CHINESE_CHARACTER = regex.compile(
    r"[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f]"
)
_FINAL_SIGMA = regex.compile(r"Σ(?<=\p{Cased}\p{Case_Ignorable}*+Σ)(?!\p{Case_Ignorable}*+\p{Cased})")


def _normalize_character(code_point: int, lower_case: bool, strip_accents: bool, split_chinese: bool) -> str:
    """Return the replacement for one character. These are all the rules that do not depend on adjacent characters."""
    text = chr(code_point)
    if _WHITESPACE.match(text):
        return " "
    if _CONTROL_CHARACTER.match(text):
        return ""
    is_chinese_word = split_chinese and _CHINESE_CHARACTER.match(text)
    if lower_case:
        text = text.lower()
    if strip_accents:
        decomposed = unicodedata.normalize("NFD", text)
        text = "".join(character for character in decomposed if not _ACCENT.match(character))
    replacement = ""
    for character in text:  # lowercasing and decomposition can produce several characters
        if is_chinese_word or _PUNCTUATION.match(character):
            replacement += BOUNDARY + character + BOUNDARY
        else:
            replacement += character
    return replacement


@cache
def _get_translation_table(lower_case: bool, strip_accents: bool, split_chinese: bool) -> BoundedCache[int, str]:
    """Return a table for `str.translate` that normalizes each distinct character only once."""
    return BoundedCache(
        partial(_normalize_character, lower_case=lower_case, strip_accents=strip_accents, split_chinese=split_chinese)
    )


class BasicTokenizer:
    """Split text into words.

    Args:
        do_lower_case: Convert the text to lowercase.
        never_split: Words that remain unchanged when they are surrounded by whitespace.
        tokenize_chinese_chars: Treat each Chinese character as a word.
        strip_accents: Remove accents. None selects the value of `do_lower_case`.

    >>> BasicTokenizer().tokenize("Héllo, 世界")
    ['hello', ',', '世', '界']
    """

    def __init__(
        self,
        do_lower_case: bool = True,
        never_split: Iterable[str] | None = None,
        tokenize_chinese_chars: bool = True,
        strip_accents: bool | None = None,
    ) -> None:
        if strip_accents is None:
            strip_accents = do_lower_case
        self.do_lower_case = do_lower_case
        self.never_split = frozenset(never_split or ())
        self._translation_table = _get_translation_table(do_lower_case, strip_accents, tokenize_chinese_chars)

    def tokenize(self, text: str) -> list[str]:
        """Return the normalized words of `text`."""
        return self.normalize(text).split()

    def normalize(self, text: str) -> str:
        """Return `text` in normalized form, with a space or a BOUNDARY between words."""
        if self.never_split:
            return "".join(self.normalize_characters(text))
        return self._replace_final_sigma(text).translate(self._translation_table)

    def normalize_characters(self, text: str) -> list[str]:
        """Return the replacement for each character of `text`. Token offsets are computed from this alignment."""
        table = self._translation_table
        replacements = [table[ord(character)] for character in self._replace_final_sigma(text)]
        if self.never_split:
            for match in _NON_WHITESPACE_RUN.finditer(text):
                if match[0] in self.never_split:
                    replacements[match.start() : match.end()] = match[0]
        return replacements

    def _replace_final_sigma(self, text: str) -> str:
        """Lowercase each Σ at the end of a word to ς, as `str.lower` does. Any other Σ later becomes σ."""
        if self.do_lower_case and "Σ" in text:
            return _FINAL_SIGMA.sub("ς", text)
        return text
