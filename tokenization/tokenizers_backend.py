"""The backend for vocabularies other than WordPiece, such as RoBERTa's and XLM-R's, through `tokenizers`."""

import json
import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from itertools import chain, pairwise
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import regex

from ..filesystem.files import JsonObject
from .added_tokens import AddedToken
from .wordpiece_backend import Span, split_into_blocks

if TYPE_CHECKING:
    import tokenizers

_SURROGATE = re.compile("[\ud800-\udfff]")
_WORD_BOUNDARY = regex.compile(r"[\p{P}\p{S}\p{Han}]\P{M}|.[\p{P}\p{S}\p{Han}]", regex.DOTALL)


class TokenizerDefinition(NamedTuple):
    """A tokenizer that the `tokenizers` library runs."""

    definition: str  # tokenizer.json, without its added tokens
    tokenizer_class: str  # the class with which transformers loads it


def create_byte_level_json(vocab: Mapping[str, int], merges: Sequence[str]) -> JsonObject:
    """Return the content of a tokenizer.json that is equivalent to RoBERTa's vocab.json and merges.txt."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    special_tokens = {"cls": ["<s>", vocab["<s>"]], "sep": ["</s>", vocab["</s>"]]}
    return {
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        "pre_tokenizer": byte_level,
        "post_processor": byte_level | special_tokens | {"type": "RobertaProcessing"},
        "decoder": byte_level,
    }


class TokenizersBackend:
    """The methods of WordPieceBackend for the tokenizer.json in `definition`. The other arguments override it."""

    has_multiword_tokens = True  # a token may contain a space

    def __init__(
        self,
        definition: str,
        added_tokens: Mapping[int, AddedToken],
        cls_token_id: int,
        sep_token_id: int,
        do_lower_case: bool,
        add_prefix_space: bool | None,
        split_special_tokens: bool,
        tokenizer_class: str,
    ) -> None:
        if find_spec("tokenizers") is None:
            raise ValueError(
                "the vocabulary is not WordPiece, so it requires the tokenizers extra: "
                'pip install ".[tokenizers]" in the minibert directory'
            )
        import tokenizers

        try:
            library = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises plain Exception
            raise ValueError(f"tokenizer.json cannot be read ({error})") from error
        self.library = library
        library.add_tokens([tokenizers.AddedToken(**asdict(token)) for _, token in sorted(added_tokens.items())])
        library.encode_special_tokens = split_special_tokens
        if do_lower_case:
            steps = filter(None, [tokenizers.normalizers.Lowercase(), library.normalizer])
            library.normalizer = tokenizers.normalizers.Sequence(list(steps))
        for component in (library.pre_tokenizer, library.post_processor):
            if add_prefix_space is not None and hasattr(component, "add_prefix_space"):
                component.add_prefix_space = add_prefix_space
        if add_prefix_space is not None and tokenizer_class.startswith("XLMRoberta"):  # as transformers does
            is_sequence = isinstance(library.pre_tokenizer, tokenizers.pre_tokenizers.Sequence)
            pre_tokenizers = library.pre_tokenizer if is_sequence else [library.pre_tokenizer]
            for component in (*pre_tokenizers, library.decoder):
                if hasattr(component, "prepend_scheme"):
                    component.prepend_scheme = "always" if add_prefix_space else "never"
        self.separators, self.second_token_type = self._detect_pair_layout(cls_token_id, sep_token_id)

    def _detect_pair_layout(self, cls_token_id: int, sep_token_id: int) -> tuple[int, int]:
        """Return the number of [SEP] tokens between the texts of a pair, and the token type after the first one."""
        ids = self.encode_text("a")
        single = self.library.encode("a")
        pair = self.library.encode("a", "a")
        separator_count = len(pair) - 2 * len(ids) - 2
        second_type = pair.type_ids[-1] if len(pair) else 0
        first_ids = [cls_token_id, *ids, sep_token_id]
        second_ids = [sep_token_id] * (separator_count - 1) + [*ids, sep_token_id]
        type_ids = [0] * len(first_ids) + [second_type] * len(second_ids)
        if single.ids != first_ids or pair.ids != first_ids + second_ids or pair.type_ids != type_ids:
            raise ValueError(f"tokenizer.json lays out a pair as {pair.tokens}, unlike BERT or RoBERTa")
        return separator_count, second_type

    def _create_encoding(self, text: str) -> "tokenizers.Encoding":
        return self.library.encode(_replace_surrogates(text), add_special_tokens=False)

    def encode_text(self, text: str) -> list[int]:
        """Return the token IDs of `text`."""
        return self._create_encoding(text).ids

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token IDs of each of `texts`."""
        encodings = self.library.encode_batch_fast(list(map(_replace_surrogates, texts)), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_flat(self, texts: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated token IDs of `texts`, and the token count of each text."""
        ids = array("i")
        lengths = array("q")
        for block_ids in map(self.encode_batch, split_into_blocks(texts)):
            ids.extend(chain.from_iterable(block_ids))
            lengths.extend(map(len, block_ids))
        return np.asarray(ids), np.asarray(lengths)

    def compute_spans(self, text: str) -> list[Span]:
        """Return the span of each token of `encode_text(text)`, as the library reports it."""
        encoding = self._create_encoding(text)
        word_indices = cast("list[int]", encoding.word_ids)  # None occurs only for [CLS], [SEP] and padding
        return [Span(start, end, word) for (start, end), word in zip(encoding.offsets, word_indices, strict=True)]

    def compute_word_spans(self, text: str) -> list[Span]:
        """Return the token spans without leading spaces, and with BERT's word boundaries.

        Each punctuation mark and each Chinese character is a separate word.
        """
        spans: list[Span] = []
        previous = Span(0, 0, -1)
        for start, end, word in self.compute_spans(text):
            start = end - len(text[start:end].lstrip())
            is_boundary = previous.start < previous.end <= start and _WORD_BOUNDARY.match(text[start - 1 : start + 1])
            starts_word = bool(word != previous.word or is_boundary)
            spans.append(Span(start, end, spans[-1].word + starts_word if spans else 0))
            previous = Span(start, end, word)
        return spans

    def get_word_start_flags(self, text: str, ids: Sequence[int]) -> bytes:
        """Return 1 for each of the `ids` of `text` that is the first piece of a word, and 0 for the others."""
        word_indices = self._create_encoding(text).word_ids
        return bytes(current != previous for previous, current in pairwise([-1, *word_indices]))

    def decode_tokens(self, tokens: Iterable[str]) -> str:
        """Join `tokens` into text with the tokenizer's decoder."""
        return self.library.decoder.decode(list(tokens)) if self.library.decoder else " ".join(tokens)


def _replace_surrogates(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def serialize_base_definition(tokenizer_json: JsonObject) -> str:
    """Serialize `tokenizer_json` without added tokens, truncation and padding, which BertTokenizer manages."""
    return json.dumps(tokenizer_json | {"added_tokens": [], "truncation": None, "padding": None})
