"""The members of transformers' models that minibert itself never uses."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..config import BertConfig

# Factors of shape [heads] or [layers, heads], or a list with the factors of each layer, where None changes nothing.
HeadMask: TypeAlias = Tensor | Sequence[Tensor | None]


def split_head_mask(head_mask: HeadMask | None, layer_count: int) -> list[Tensor | None]:
    """Return the factors [heads], or None, for each of `layer_count` layers. Dimensions of size 1 are removed."""
    if head_mask is None:
        return [None] * layer_count
    if isinstance(head_mask, Tensor) and (head_mask.dim() == 1 or len(head_mask) == 1):
        head_mask = [head_mask] * layer_count
    masks = [None if mask is None else torch.atleast_1d(mask.squeeze()) for mask in head_mask]
    if len(masks) != layer_count or any(mask is not None and mask.dim() != 1 for mask in masks):
        raise ValueError(f"head_mask must be [heads], [{layer_count}, heads] or a list of {layer_count} masks [heads]")
    return masks


def drop_empty_head_mask(head_mask: HeadMask | None) -> HeadMask | None:
    """Return None for `[None] * layer_count`, so that it does not disable packing, and otherwise `head_mask`."""
    is_empty = isinstance(head_mask, list | tuple) and all(mask is None for mask in head_mask)
    return None if is_empty else head_mask


def register_id_buffers(embeddings: nn.Module, position_count: int) -> None:
    """Add the buffers that a subclass of transformers' BertEmbeddings reads. They are not saved."""
    position_ids = torch.arange(position_count)[None]
    embeddings.register_buffer("position_ids", position_ids, persistent=False)
    embeddings.register_buffer("token_type_ids", torch.zeros_like(position_ids), persistent=False)


class TransformersModelMethods(nn.Module):
    """A base class of BertPreTrainedModel."""

    config_class = BertConfig
    supports_gradient_checkpointing = True
    _input_gradient_hook: RemovableHandle | None = None

    @classmethod
    def can_generate(cls) -> bool:
        return False

    def get_input_embeddings(self) -> nn.Embedding:
        raise NotImplementedError

    def set_attn_implementation(self, attn_implementation: str) -> None:
        """Do nothing: all values of `attn_implementation` have the same result, and each call selects its kernel."""

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        """Return the size in bytes of the parameters, and of the buffers if `return_buffers` is true."""
        tensors = [*self.parameters(), *(self.buffers() if return_buffers else ())]
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    def enable_input_require_grads(self) -> None:
        """Make the output of the word embeddings require a gradient, even if their weight is frozen."""
        self.disable_input_require_grads()
        self._input_gradient_hook = self.get_input_embeddings().register_forward_hook(_require_output_gradient)

    def disable_input_require_grads(self) -> None:
        """Remove the hook of `enable_input_require_grads`."""
        if self._input_gradient_hook is not None:
            self._input_gradient_hook.remove()
            self._input_gradient_hook = None

    def get_extended_attention_mask(
        self,
        attention_mask: Tensor,
        input_shape: object = None,
        device: object = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Convert `attention_mask`, of 2 or 3 dimensions, to the additive mask in `dtype` that a layer takes.

        As in an encoder of transformers 4, `input_shape` and `device` have no effect.
        """
        if attention_mask.dim() not in (2, 3):
            raise ValueError(f"attention_mask must have 2 or 3 dimensions, not {attention_mask.dim()}")
        dtype = dtype or next(self.parameters()).dtype
        mask = attention_mask[:, None] if attention_mask.dim() == 3 else attention_mask[:, None, None]
        return (1 - mask.to(dtype)) * torch.finfo(dtype).min

    def get_head_mask(self, head_mask: HeadMask | None, num_hidden_layers: int) -> list[Tensor | None]:
        """Return the part of `head_mask` for each of `num_hidden_layers` layers."""
        return split_head_mask(head_mask, num_hidden_layers)


def _require_output_gradient(module: nn.Module, inputs: object, output: Tensor) -> None:
    output.requires_grad_(True)
