"""The tokenizer's result: model inputs, and the alignment of tokens with words and characters."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

if TYPE_CHECKING:
    import torch


class TokenAlignment(NamedTuple):
    """A token, with the word and the characters `start:end` that it represents.

    `sequence_index` is 0 or 1 for the first or second text of a pair, and None for [CLS], [SEP] and padding.
    """

    token: str
    sequence_index: int | None = None
    word_index: int | None = None
    start: int = 0
    end: int = 0


class Range(NamedTuple):
    """A range of token or character indices, excluding `end`."""

    start: int
    end: int


class BatchEncoding(dict[str, Any]):
    """A dict of model inputs, whose entries are also attributes.

    As in transformers, the `indices` of a lookup are `(index)` for the first row, or `(batch_index, index)`.
    `sequence_index` selects the first or second text of a pair.

    Args:
        data: The model inputs.
        align_row: Computes the alignment of one row. That is slower than encoding, so it is called on first use.
        row_count: The number of rows.
    """

    def __init__(
        self,
        data: Mapping[str, object],
        align_row: Callable[[int], Sequence[TokenAlignment]] | None = None,
        row_count: int = 0,
    ) -> None:
        super().__init__(data)
        self._align_row = align_row
        self._row_count = row_count
        self._alignments: dict[int, Sequence[TokenAlignment]] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    @property
    def data(self) -> Self:
        """The dict of model inputs, as in transformers."""
        return self

    def __getstate__(self) -> dict[str, object]:
        # Aligning every row before pickling would make the workers of a DataLoader 100 times slower.
        return self.__dict__ | {"_align_row": None}

    def to(self, device: "torch.device | str | int", *, non_blocking: bool = False) -> Self:
        """Move all tensors to `device`, in place. `non_blocking` is passed to `Tensor.to`."""
        self.update({name: tensor.to(device, non_blocking=non_blocking) for name, tensor in self.items()})
        return self

    def _get_alignments(self, batch_index: int = 0) -> Sequence[TokenAlignment]:
        row_index = range(self._row_count)[batch_index] if self._row_count else 0
        if row_index not in self._alignments:
            if self._align_row is None:
                raise ValueError(
                    "Word IDs and offsets are unavailable after pad(), pickling or copying. "
                    "Call word_ids() on the original BatchEncoding."
                )
            self._alignments[row_index] = self._align_row(row_index)
        return self._alignments[row_index]

    def tokens(self, batch_index: int = 0) -> list[str]:
        """Return the tokens of the row `batch_index`, including special tokens and padding."""
        return [alignment.token for alignment in self._get_alignments(batch_index)]

    def word_ids(self, batch_index: int = 0) -> list[int | None]:
        """Return the word index of each token in the row `batch_index`, or None for [CLS], [SEP] and padding."""
        return [alignment.word_index for alignment in self._get_alignments(batch_index)]

    def sequence_ids(self, batch_index: int = 0) -> list[int | None]:
        """Return the sequence index of each token in the row `batch_index`, or None for [CLS], [SEP] and padding."""
        return [alignment.sequence_index for alignment in self._get_alignments(batch_index)]

    def token_to_word(self, *indices: int) -> int | None:
        """Return the word index of the token at `indices`, or None if it is not part of a text."""
        return self._get_alignments(*indices[:-1])[indices[-1]].word_index

    def token_to_sequence(self, *indices: int) -> int | None:
        """Return the sequence index of the token at `indices`, or None if it is not part of a text."""
        return self._get_alignments(*indices[:-1])[indices[-1]].sequence_index

    def token_to_chars(self, *indices: int) -> Range | None:
        """Return the character range of the token at `indices`, or None if it is not part of a text."""
        alignment = self._get_alignments(*indices[:-1])[indices[-1]]
        return None if alignment.sequence_index is None else Range(alignment.start, alignment.end)

    def char_to_token(self, *indices: int, sequence_index: int = 0) -> int | None:
        """Return the index of the token that contains the character at `indices`, or None if there is none."""
        for token_index, alignment in enumerate(self._get_alignments(*indices[:-1])):
            if alignment.sequence_index == sequence_index and alignment.start <= indices[-1] < alignment.end:
                return token_index
        return None

    def char_to_word(self, *indices: int, sequence_index: int = 0) -> int | None:
        """Return the index of the word that contains the character at `indices`, or None if there is none."""
        token_index = self.char_to_token(*indices, sequence_index=sequence_index)
        return None if token_index is None else self.token_to_word(*indices[:-1], token_index)

    def word_to_tokens(self, *indices: int, sequence_index: int = 0) -> Range | None:
        """Return the token range of the word at `indices`, or None if the row has no such word."""
        token_indices = [
            token_index
            for token_index, alignment in enumerate(self._get_alignments(*indices[:-1]))
            if alignment.sequence_index == sequence_index and alignment.word_index == indices[-1]
        ]
        return Range(token_indices[0], token_indices[-1] + 1) if token_indices else None

    def word_to_chars(self, *indices: int, sequence_index: int = 0) -> Range | None:
        """Return the character range of the word at `indices`, or None if the row has no such word."""
        token_range = self.word_to_tokens(*indices, sequence_index=sequence_index)
        if token_range is None:
            return None
        alignments = self._get_alignments(*indices[:-1])
        return Range(alignments[token_range.start].start, alignments[token_range.end - 1].end)
