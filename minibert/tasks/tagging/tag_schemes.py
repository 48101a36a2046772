"""Tagging schemes: BIO and its variants in their common spellings, or one class for each word."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

OUTSIDE_TAGS = ("O", "-", "_")
UNTYPED = "ENTITY"  # the entity type of the tags B and I without a suffix
_CANONICAL_PREFIXES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S", "W": "S"}
_TAG_PATTERNS = (
    re.compile(r"(?P<prefix>[BIMELSUW])[-_:](?P<type>.+)", re.IGNORECASE),
    re.compile(r"(?P<type>.+)[-_:./](?P<prefix>[BIMELSUW])", re.IGNORECASE),
    re.compile(r"(?P<prefix>[BIMELSUW])(?P<type>)", re.IGNORECASE),
)


class Sentence(NamedTuple):
    """The words of a sentence, and one tag for each word."""

    words: Sequence[str]
    tags: Sequence[str]


@dataclass(frozen=True)
class TagScheme:
    """The interpretation of tags. It depends on the complete tag set, because `S` can also be a part of speech."""

    pattern: re.Pattern[str] | None  # None if tags have no prefix for the position in an entity
    outside: str | None  # the tag outside entities; None if every word has its own class
    tags: frozenset[str]

    @classmethod
    def from_tags(cls, tags: Collection[str]) -> "TagScheme":
        """Infer the scheme from all `tags` of a data set or a model."""
        outside = next((tag for tag in (*OUTSIDE_TAGS, "o", "0") if tag in tags), "O")
        entity_tags = set(tags) - {outside, *OUTSIDE_TAGS, "0"}
        for pattern in _TAG_PATTERNS:
            prefixes = [match["prefix"].upper() for tag in entity_tags if (match := pattern.fullmatch(tag))]
            min_count = len(entity_tags) if pattern is _TAG_PATTERNS[-1] else len(entity_tags) / 2
            if len(prefixes) >= min_count and ({"B", "I"} & {*prefixes} or (prefixes and pattern is _TAG_PATTERNS[0])):
                return cls(pattern, outside, frozenset(tags))
        has_zero_outside = "0" in tags and not any(map(str.isdecimal, entity_tags))  # the digit instead of the letter
        single_letter_count = sum(len(tag) == 1 for tag in entity_tags)
        if ("O" in tags or has_zero_outside) and single_letter_count < 5:  # types without a prefix, such as PER and O
            return cls(None, "O" if "O" in tags else "0", frozenset(tags))
        return cls(None, None, frozenset(tags))

    @property
    def is_word_level(self) -> bool:
        return self.outside is None

    @cached_property
    def _parsed_tags(self) -> dict[str, tuple[str, str]]:
        return {tag: self.split(tag) for tag in sorted(self.tags)}

    def split(self, tag: str) -> tuple[str, str]:
        """Return the prefix of `tag` (B, I, E, S or O) and its entity type. A tag without a prefix counts as I."""
        if self.is_word_level:
            return "S", tag
        if tag in (self.outside, "0") or tag in OUTSIDE_TAGS:
            return "O", ""
        if self.pattern and (match := self.pattern.fullmatch(tag)):
            return _CANONICAL_PREFIXES[match["prefix"].upper()], match["type"] or UNTYPED
        return "I", tag

    def find_spans(self, tags: Sequence[str]) -> list[tuple[str, int, int]]:
        """Return (entity type, start, exclusive end) for each entity in `tags`, as the CoNLL evaluation does.

        >>> tags = ["B-PER", "I-PER", "O", "I-LOC", "B-LOC"]
        >>> TagScheme.from_tags(tags).find_spans(tags)
        [('PER', 0, 2), ('LOC', 3, 4), ('LOC', 4, 5)]
        """
        spans: list[tuple[str, int, int]] = []
        open_type = None
        for index, tag in enumerate(tags):
            prefix, entity_type = self._parsed_tags.get(tag) or self.split(tag)
            if prefix in "IE" and entity_type == open_type:
                spans[-1] = (entity_type, spans[-1][1], index + 1)
            elif prefix != "O":
                spans.append((entity_type, index, index + 1))
            open_type = entity_type if prefix in "BI" else None
        return spans

    def fill_gaps(self, tags: list[str]) -> list[str]:
        """Replace each empty tag, which belongs to a word without tokens, so that the entity around it continues."""
        if all(tags):
            return tags
        filled_tags = [tag or self.outside or "O" for tag in tags]
        tagged_indices = [index for index, tag in enumerate(tags) if tag]
        inside_tags = {entity_type: tag for tag, (prefix, entity_type) in self._parsed_tags.items() if prefix == "I"}
        for entity_type, start, end in self.find_spans([tags[index] for index in tagged_indices]):
            for index in range(tagged_indices[start], tagged_indices[end - 1]):
                filled_tags[index] = tags[index] or inside_tags.get(entity_type, filled_tags[index])
        return filled_tags

    def get_subword_tags(self, tag: str, count: int) -> list[tuple[str, str]]:
        """Return (prefix, entity type) for each of the `count` parts of a word with `tag`, such as "@home"."""
        prefix, entity_type = self._parsed_tags[tag]
        if count < 2 or prefix == "O" or self.is_word_level:
            return [(prefix, entity_type)] * count
        first_prefix = "B" if prefix in "BS" else "I"
        last_prefix = "E" if prefix in "ES" else "I"
        return [(first_prefix, entity_type), *[("I", entity_type)] * (count - 2), (last_prefix, entity_type)]


def looks_like_tag(text: str) -> bool:
    """Return whether `text` is an outside tag, or has both a prefix and an entity type."""
    return text in OUTSIDE_TAGS or bool(_TAG_PATTERNS[0].fullmatch(text) or _TAG_PATTERNS[1].fullmatch(text))
