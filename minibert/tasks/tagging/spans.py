"""Convert entities that are annotated as character spans to words with BIO tags."""

import ast
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, is_dataclass
from itertools import pairwise
from numbers import Real
from typing import NamedTuple

import regex

from ...data import segmentation
from ...data.label_parsing import is_list
from .tag_schemes import Sentence

log = logging.getLogger("minibert")

_START_KEYS = ("start", "start_offset", "start_char", "start_idx", "begin")
_END_KEYS = ("end", "end_offset", "end_char", "end_idx")
_LABEL_KEYS = ("label", "labels", "type", "entity_type", "entity_group", "tag")
_HANGUL_PAIR = regex.compile(r"\p{Hangul}{2}")


class EntitySpan(NamedTuple):
    """Characters `start:end` of a text."""

    start: int
    end: int
    label: str


class AnnotatedText(NamedTuple):
    line_number: int
    text: str
    entities: object  # not yet parsed


def convert_spans_to_sentences(
    rows: Sequence[AnnotatedText], create_error: Callable[[str, int], ValueError]
) -> list[Sentence]:
    """Return a sentence for each row. `create_error` takes a cause and a line number."""
    spans_by_row = []
    for row in rows:
        try:
            spans_by_row.append(_parse_spans(row.text, row.entities))
        except ValueError as error:
            raise create_error(str(error), row.line_number) from None
    annotated = list(zip(rows, spans_by_row, strict=True))
    # A Korean particle follows its noun without a space, so a tagger for such data must read single characters.
    by_character = any(_HANGUL_PAIR.match(row.text, span.end - 1) for row, spans in annotated for span in spans)
    sentences = []
    misaligned: list[tuple[AnnotatedText, EntitySpan]] = []
    for row, spans in annotated:
        boundaries = segmentation.find_word_boundaries(row.text, by_character)
        misaligned += [(row, span) for span in spans if span.start not in boundaries or span.end not in boundaries]
        sentences.append(_tag_words(row.text, spans, boundaries))
    if misaligned:
        row, span = misaligned[0]
        span_count = sum(map(len, spans_by_row))
        counts = f"{len(misaligned):,} of {span_count:,} entities start or end inside a word"
        cause = f"{counts}, such as {row.text[span.start : span.end]!r:.60} at {span.start}:{span.end}"
        if 2 * len(misaligned) > span_count:
            raise create_error(f"{cause}. Offsets count characters from 0, and the end is exclusive", row.line_number)
        log.warning("%s. A tagger predicts only complete words.", create_error(cause, row.line_number))
    return sentences


def _tag_words(text: str, spans: list[EntitySpan], word_boundaries: set[int]) -> Sentence:
    boundaries = sorted(word_boundaries.union(*((span.start, span.end) for span in spans)))
    remaining_spans = spans[::-1]
    words = []
    tags = []
    for start, end in pairwise(boundaries):
        if remaining_spans and remaining_spans[-1].end <= start:
            remaining_spans.pop()
        if word := text[start:end].strip():
            words.append(word)
            if remaining_spans and remaining_spans[-1].start <= start:
                span = remaining_spans[-1]
                tags.append(f"{'B' if span.start == start else 'I'}-{span.label}")
            else:
                tags.append("O")
    return Sentence(words, tags)


def _parse_spans(text: str, entities: object) -> list[EntitySpan]:
    """Return the spans in order, without duplicates. Raise ValueError if they are malformed or overlap."""
    if isinstance(entities, str):
        entities = _parse_literal(entities)
    if isinstance(entities, Mapping):
        entities = entities["entities"] if is_list(entities.get("entities")) else list(_convert_cluener(entities))
    if not is_list(entities):
        raise ValueError(f"the entities are {entities!r:.60}, not a list of spans")
    spans = sorted({_parse_span(text, entity) for entity in entities})
    for first, second in pairwise(spans):
        if second.start < first.end:
            listing = " and ".join(f"{text[span.start : span.end]!r:.60} ({span.label})" for span in (first, second))
            raise ValueError(f"the entities {listing} overlap, but a word can have only one tag: remove one of them")
    return spans


def _parse_literal(cell: str) -> object:
    """Parse JSON, or the Python representation that pandas writes to a CSV file."""
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(cell.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            expected = '[{"label": "PER", "start": 0, "end": 3}]'
            raise ValueError(f"the entities {cell!r:.60} are not a JSON list of spans, such as {expected}") from None


def _convert_cluener(entities: Mapping[str, object]) -> Iterator[dict[str, object]]:
    """Convert CLUENER's {label: {text: [[first, last]]}}, where `last` is inclusive and any value may be null."""
    try:
        for label, mentions in entities.items():
            for mention, offsets in (mentions or {}).items():  # type: ignore[attr-defined]
                for first, last in () if offsets is None else offsets:
                    yield {"label": label, "text": mention, "start": first, "end": last + 1}
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"the entities are {entities!r:.60}, not a list of spans") from None


def _parse_span(text: str, entity: object) -> EntitySpan:
    if is_dataclass(entity) and not isinstance(entity, type):  # an Entity from Tagger.tag
        entity = asdict(entity)
    if isinstance(entity, list | tuple) and len(entity) == 3:
        entity = dict(zip(EntitySpan._fields, entity, strict=True))
    if not isinstance(entity, Mapping):
        raise ValueError(f"the entity {entity!r:.60} is neither [start, end, label] nor an object with those keys")
    label = _get_first_value(entity, _LABEL_KEYS)
    if isinstance(label, list) and len(label) == 1:  # as Label Studio writes it
        label = label[0]
    if not isinstance(label, str) or not label.strip():
        raise ValueError(f"the entity {entity!r:.100} needs a label that is a name, such as 'PER'")
    mention = entity.get("text")
    start = _get_first_value(entity, _START_KEYS)
    end = _get_first_value(entity, _END_KEYS)
    if start is None and end is None and isinstance(mention, str):
        if (count := len(re.findall(f"(?={re.escape(mention)})", text))) != 1:
            raise ValueError(f"the entity {mention!r:.60} occurs {count} times in the text: specify its start and end")
        start = text.index(mention)
        end = start + len(mention)
    start = _parse_offset(start)
    end = _parse_offset(end)
    span_text = text[start:end]
    if end > len(text) or not span_text.strip():
        raise ValueError(
            f"the entity at {start}:{end} covers no word of the text, or exceeds its {len(text)} characters"
        )
    if isinstance(mention, str) and mention.split() != span_text.split():
        remedy = "correct its start and end, or remove both to locate it by its text"
        raise ValueError(f"the entity {mention!r:.60} is not at {start}:{end}, which is {span_text!r:.60}: {remedy}")
    start += len(span_text) - len(span_text.lstrip())
    return EntitySpan(start, start + len(span_text.strip()), label.strip())


def _get_first_value(entity: Mapping[str, object], keys: Sequence[str]) -> object:
    return next((entity[key] for key in keys if entity.get(key) is not None), None)


def _parse_offset(offset: object) -> int:
    if isinstance(offset, str) and offset.strip().isdecimal():
        return int(offset)
    if isinstance(offset, Real) and not isinstance(offset, bool) and float(offset).is_integer() and not offset < 0:
        return int(float(offset))
    raise ValueError(f"an entity's start and end must be character offsets from 0, not {offset!r:.60}")
