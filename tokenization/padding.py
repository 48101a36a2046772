"""Pad sequences to one length, and convert them to tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Padding = bool | str
TokenColumns = dict[str, list[list[int]]]  # for each model input, one value for each token of each row


def pad_columns(
    columns: TokenColumns, pad_id: int, padding: Padding, max_length: int, multiple_of: int | None, side: str
) -> TokenColumns:
    """Pad the model inputs in `columns` on `side`. Other columns, such as labels, are returned unchanged.

    The length is `max_length` if `padding` is "max_length", and otherwise that of the longest row. It is rounded up
    to a multiple of `multiple_of`.
    """
    if padding in (False, "do_not_pad"):
        return columns
    if padding not in (True, "longest", "max_length"):
        raise ValueError(f"padding must be True, False, 'longest' or 'max_length', not {padding!r}")
    if side not in ("left", "right"):
        raise ValueError(f"padding_side must be 'left' or 'right', not {side!r}")
    length = max_length if padding == "max_length" else max(map(len, columns["input_ids"]), default=0)
    length += -length % (multiple_of or 1)
    pad_values = {"input_ids": pad_id, "token_type_ids": 0, "attention_mask": 0, "special_tokens_mask": 1}

    def pad_row(row: list[int], pad_value: int) -> list[int]:
        values = [pad_value] * (length - len(row))
        return values + row if side == "left" else row + values

    return {
        name: [pad_row(row, pad_values[name]) for row in rows] if name in pad_values else rows
        for name, rows in columns.items()
    }


def convert_to_tensors(columns: Mapping[str, Sequence[Any]], tensor_type: str | None) -> Mapping[str, object]:
    """Convert each column to a torch tensor ("pt") or a numpy array ("np"). None returns `columns` unchanged."""
    if tensor_type is None:
        return columns
    if tensor_type not in ("pt", "np"):
        raise ValueError(f"return_tensors must be 'pt' or 'np', not {tensor_type!r}")
    lengths = set(map(len, columns["input_ids"]))
    if len(lengths) > 1:
        raise ValueError(
            f"return_tensors requires rows of equal length, but they have {min(lengths)} to {max(lengths)} tokens: "
            "pass padding=True, truncation=True"
        )
    arrays = {name: np.array(column) for name, column in columns.items()}
    if tensor_type == "np":
        return arrays
    import torch  # imported here, so that a program that only tokenizes starts quickly

    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return {name: tensor.float() if tensor.dtype == torch.float64 else tensor for name, tensor in tensors.items()}
