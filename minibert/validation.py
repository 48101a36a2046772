"""Validate a model's inputs, so that an invalid input raises a clear error and not one from a kernel."""

from typing import Any

from torch import Tensor, nn

from .acceleration.layout import Layout
from .acceleration.torch_internals import is_eager


def drop_none_values(**keywords: Any) -> dict[str, Any]:
    """Return the keywords that are not None, so that a custom module need not accept those that are unused."""
    return {name: value for name, value in keywords.items() if value is not None}


def check_attention_output(output: Tensor | tuple[Tensor, Tensor | None]) -> tuple[Tensor, Tensor | None]:
    if isinstance(output, Tensor) or len(output) != 2:  # a tensor with two rows would unpack without an error
        raise TypeError("an attention module must return (context, probabilities), where the second may be None")
    return output


def check_layout(
    layout: object, mask: Tensor | None = None, head_mask: object = None, output_attentions: bool | None = None
) -> None:
    if layout not in (None, "auto", "padded", "packed") and not isinstance(layout, Layout):
        raise ValueError(f"layout must be 'auto', 'padded' or 'packed', not {layout!r}")
    if layout == "packed" and (output_attentions or head_mask is not None or (mask is not None and mask.dim() != 2)):
        raise ValueError("layout='packed' does not support output_attentions, head_mask or a mask of over 2 dimensions")


def check_inputs(
    embeddings: nn.Module,
    input_ids: Tensor | None,
    token_type_ids: Tensor | None,
    position_ids: Tensor | None,
    inputs_embeds: Tensor | None,
) -> Tensor:
    """Check the inputs against the tables of `embeddings`, and return `input_ids` or else `inputs_embeds`."""
    inputs = inputs_embeds if input_ids is None else input_ids
    if inputs is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("pass either input_ids or inputs_embeds")
    if not isinstance(inputs, Tensor):
        raise TypeError(f"the model takes tensors, not a {type(inputs).__name__}: tokenize with return_tensors='pt'")
    if inputs.dim() != (3 if input_ids is None else 2):
        raise ValueError(f"input_ids must be [batch, seq] and inputs_embeds [batch, seq, hidden], not {inputs.shape}")
    if not is_eager(inputs):
        return inputs
    row_count, length = inputs.shape[:2]
    if not row_count or not length:
        raise ValueError(f"the batch is empty: {row_count} rows of {length} tokens")
    if position_ids is None and (position_count := _get_table_size(embeddings, "position_embeddings")):
        padding_position = getattr(embeddings, "padding_position", None)
        max_length = position_count if padding_position is None else position_count - padding_position - 1
        if length > max_length:
            raise ValueError(
                f"the input has {length} tokens, but this model's limit is {max_length}: tokenize with truncation=True"
            )
    _check_ids("input_ids", input_ids, embeddings, "word_embeddings")
    _check_ids("token_type_ids", token_type_ids, embeddings, "token_type_embeddings")
    _check_ids("position_ids", position_ids, embeddings, "position_embeddings")
    return inputs


def _get_table_size(embeddings: nn.Module, table_name: str) -> int | None:
    """Return the row count of an embedding table, or None if the module is absent or of another type."""
    table = getattr(embeddings, table_name, None)
    if not isinstance(table, nn.Embedding):
        return None
    shape = table.weight.shape
    return shape[0] if len(shape) == 2 else table.num_embeddings  # a sharded weight may be flattened


def _check_ids(name: str, ids: Tensor | None, embeddings: nn.Module, table_name: str) -> None:
    if ids is None or not ids.is_cpu:  # reading the values on another device would synchronize it
        return
    table_size = _get_table_size(embeddings, table_name)
    if not table_size:
        return
    min_id, max_id = map(int, ids.aminmax())
    if min_id < 0 or max_id >= table_size:
        advice = ": after add_tokens, call resize_token_embeddings" if name == "input_ids" and min_id >= 0 else ""
        invalid_id = min_id if min_id < 0 else max_id
        raise ValueError(f"{name} contains {invalid_id}, but {table_name} has {table_size} rows{advice}")


def check_attention_mask(mask: Tensor | None, inputs: Tensor, pad_token_id: int | None, layout: object) -> None:
    """Check `mask` against the result of `check_inputs`. With a Layout instance, the mask is not read."""
    if mask is None or mask.dim() > 2 or isinstance(layout, Layout) or not is_eager(inputs):
        return
    if mask.shape != inputs.shape[:2]:
        raise ValueError(f"attention_mask is {list(mask.shape)}, but the input is {list(inputs.shape[:2])}")
    if mask[:, 0].any():
        return
    is_left_padded = mask[:, -1].all() if inputs.dim() == 3 else (inputs[:, 0] == (pad_token_id or 0)).all()
    if not is_left_padded:
        raise ValueError(
            "attention_mask masks the first token of every row, so it may be token_type_ids. "
            "The order of arguments is (input_ids, attention_mask, token_type_ids)"
        )
