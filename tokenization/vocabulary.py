"""The tokenizer's tokens and IDs: the WordPiece vocabulary, special tokens, and tokens that users add."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias, cast, overload

from ..compatibility.keywords import KeywordRules
from .added_tokens import AddedToken
from .wordpiece import CONTINUATION

if TYPE_CHECKING:
    import numpy as np
    import torch

# One token ID, or a sequence of IDs with any number of dimensions.
TokenIds: TypeAlias = "int | Iterable[TokenIds] | np.ndarray | torch.Tensor"

SPECIAL_TOKENS = {
    "unk_token": "[UNK]",
    "sep_token": "[SEP]",
    "pad_token": "[PAD]",
    "cls_token": "[CLS]",
    "mask_token": "[MASK]",
}
_SPACE_BEFORE_CLITIC = re.compile(r" (?=[.?!,]|n't|'m|'s|'ve|'re)")


class Vocabulary:
    """A mapping between tokens and IDs.

    The ID of a token is its index in `tokens`, and `added_tokens` have the IDs after those. `special_tokens` overrides
    entries of SPECIAL_TOKENS.
    """

    def __init__(
        self, tokens: Sequence[str], added_tokens: Mapping[int, AddedToken], special_tokens: Mapping[str, str]
    ) -> None:
        self.vocab_size = len(tokens)
        self._tokens = list(tokens)
        self._pieces = dict(zip(tokens, range(len(tokens)), strict=True))
        self._ids = dict(self._pieces)
        self.added_tokens_decoder: dict[int, AddedToken] = {}
        for token_id, token in sorted(added_tokens.items()):
            if self._register_token(token) != token_id:
                raise ValueError(
                    f"added token {token.content!r} has the ID {token_id}, which does not match the vocabulary"
                )
        self.special_tokens_map = {**SPECIAL_TOKENS, **special_tokens}
        if self.unk_token not in self._pieces:
            raise ValueError(f"the vocabulary has no {self.unk_token}: a BERT vocabulary has one token on each line")
        for content in self.special_tokens_map.values():
            token = added_tokens.get(self._ids.get(content, -1), AddedToken(content))
            self._register_token(replace(token, single_word=False, normalized=False, special=True))

    unk_token = property(lambda self: self.special_tokens_map["unk_token"])
    sep_token = property(lambda self: self.special_tokens_map["sep_token"])
    pad_token = property(lambda self: self.special_tokens_map["pad_token"])
    cls_token = property(lambda self: self.special_tokens_map["cls_token"])
    mask_token = property(lambda self: self.special_tokens_map["mask_token"])
    unk_token_id = property(lambda self: self._ids[self.unk_token])
    sep_token_id = property(lambda self: self._ids[self.sep_token])
    pad_token_id = property(lambda self: self._ids[self.pad_token])
    cls_token_id = property(lambda self: self._ids[self.cls_token])
    mask_token_id = property(lambda self: self._ids[self.mask_token])

    @property
    def all_special_ids(self) -> list[int]:
        return [token_id for token_id, token in self.added_tokens_decoder.items() if token.special]

    @property
    def all_special_tokens(self) -> list[str]:
        return [self._tokens[token_id] for token_id in self.all_special_ids]

    @property
    def extra_special_tokens(self) -> list[str]:
        """The special tokens that have no role such as `mask_token`."""
        return [token for token in self.all_special_tokens if token not in self.special_tokens_map.values()]

    extra_special_tokens_ids = property(lambda self: self.convert_tokens_to_ids(self.extra_special_tokens))
    additional_special_tokens = extra_special_tokens  # their names in transformers 4
    additional_special_tokens_ids = extra_special_tokens_ids

    @property
    def vocab(self) -> Mapping[str, int]:
        return self._ids

    def get_vocab(self) -> dict[str, int]:
        """Return a new dict with the ID of each token, including added tokens."""
        return dict(self._ids)

    def get_added_vocab(self) -> dict[str, int]:
        """Return a new dict with the ID of each special or added token."""
        return {token.content: token_id for token_id, token in sorted(self.added_tokens_decoder.items())}

    added_tokens_encoder = property(get_added_vocab)

    def __len__(self) -> int:
        return len(self._tokens)

    @KeywordRules(aliases={"new_tokens": "tokens"})
    def add_tokens(self, tokens: str | AddedToken | Iterable[str | AddedToken], special_tokens: bool = False) -> int:
        """Add `tokens`, as special tokens if `special_tokens` is true, and return the number of new IDs.

        Afterwards, call `model.resize_token_embeddings(len(tokenizer))`.
        """
        previous_size = len(self)
        for token in [tokens] if isinstance(tokens, str | AddedToken) else tokens:
            if isinstance(token, str):
                token = AddedToken(token, normalized=not special_tokens)
            self._register_token(replace(token, special=True) if special_tokens else token)
        return len(self) - previous_size

    @KeywordRules(
        aliases={"special_tokens_dict": "tokens"},
        disabled={"replace_extra_special_tokens": False, "replace_additional_special_tokens": False},
    )
    def add_special_tokens(self, tokens: Mapping[str, str | AddedToken | Iterable[str | AddedToken]]) -> int:
        """Add special tokens, and return the number of new IDs.

        `tokens` is `{"additional_special_tokens": [...]}`, or assigns a role, as in `{"mask_token": "<mask>"}`.
        """
        previous_size = len(self)
        for role, value in tokens.items():
            if role not in (*SPECIAL_TOKENS, "additional_special_tokens", "extra_special_tokens"):
                raise ValueError(f"BERT has no {role}: use additional_special_tokens")
            content = str(getattr(value, "content", value))
            if role == "unk_token" and content not in self._pieces:
                raise ValueError(f"unk_token={content!r} must be in the WordPiece vocabulary")
            self.add_tokens(value, special_tokens=True)
            if role in SPECIAL_TOKENS:
                self.special_tokens_map[role] = content
        return len(self) - previous_size

    def _register_token(self, token: AddedToken) -> int:
        if not token.content.strip():
            raise ValueError("an added token cannot be blank")
        token_id = self._ids.setdefault(token.content, len(self))
        if token_id == len(self):
            self._tokens.append(token.content)
        if token.special or token_id not in self.added_tokens_decoder:
            self.added_tokens_decoder[token_id] = token
        return token_id

    @overload
    def convert_tokens_to_ids(self, tokens: str) -> int: ...  # type: ignore[overload-overlap]
    @overload
    def convert_tokens_to_ids(self, tokens: Iterable[str]) -> list[int]: ...
    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> int | list[int]:
        """Return the ID of one token, or a list of IDs. A token that is not in the vocabulary gives `unk_token_id`."""
        if isinstance(tokens, str):
            return self._ids.get(tokens, self.unk_token_id)
        return [self.convert_tokens_to_ids(token) for token in tokens]

    @overload
    def convert_ids_to_tokens(self, ids: int, skip_special_tokens: bool = False) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def convert_ids_to_tokens(self, ids: TokenIds, skip_special_tokens: bool = False) -> list[str]: ...
    def convert_ids_to_tokens(self, ids: TokenIds, skip_special_tokens: bool = False) -> str | list[str]:
        """Return the token for one ID, or the tokens for `ids`. `skip_special_tokens` omits special tokens."""
        values = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(values, Iterable):
            if not 0 <= values < len(self):
                raise ValueError(f"the ID {values} is outside the vocabulary of {len(self)} tokens")
            return self._tokens[values]
        skipped_ids = set(self.all_special_ids) if skip_special_tokens else ()
        token_ids = map(operator.index, cast("Iterable[int]", values))
        return [self.convert_ids_to_tokens(token_id) for token_id in token_ids if token_id not in skipped_ids]

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        """Join `tokens` into text. A continuation piece is appended to the previous piece."""
        return _SPACE_BEFORE_CLITIC.sub("", " ".join(tokens).replace(" " + CONTINUATION, ""))

    def decode(
        self, token_ids: TokenIds, skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool | None = None
    ) -> Any:
        """Convert token IDs to a text, or a batch to a list of texts.

        Case, accents and spacing are not restored. To get the original characters, use the token offsets.

        Args:
            token_ids: One ID, a sequence of IDs or a batch of sequences.
            skip_special_tokens: Omit special tokens.
            clean_up_tokenization_spaces: Also remove the spaces around apostrophes and before punctuation.
        """
        values = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        ids = list(values) if isinstance(values, Iterable) else [values]
        if ids and isinstance(ids[0], Iterable) and getattr(ids[0], "shape", None) != ():
            return self.batch_decode(ids, skip_special_tokens, clean_up_tokenization_spaces)
        text = self.convert_tokens_to_string(self.convert_ids_to_tokens(ids, skip_special_tokens))
        return _SPACE_BEFORE_CLITIC.sub("", text).replace(" ' ", "'") if clean_up_tokenization_spaces else text

    def batch_decode(
        self,
        sequences: Iterable[TokenIds],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> list[str]:
        """Call `decode` on each of `sequences`, with the same options."""
        return [self.decode(ids, skip_special_tokens, clean_up_tokenization_spaces) for ids in sequences]

    @KeywordRules(aliases={"token_ids_0": "token_ids"}, disabled={"token_ids_1": None})
    def get_special_tokens_mask(self, token_ids: Iterable[int], already_has_special_tokens: bool = True) -> list[int]:
        """Return 1 for each special token in `token_ids`, even if it occurred in the text, and 0 for other tokens.

        [UNK] represents a word, so it gives 0. With `already_has_special_tokens=False`, the mask has additional
        entries for [CLS] and [SEP].
        """
        if not isinstance(already_has_special_tokens, bool):  # the second parameter of transformers is token_ids_1
            raise TypeError("get_special_tokens_mask takes one sequence: pass already_has_special_tokens by keyword")
        special_ids = set(self.all_special_ids) - {self.unk_token_id}
        mask = [int(int(token_id) in special_ids) for token_id in token_ids]
        return mask if already_has_special_tokens else [1, *mask, 1]
