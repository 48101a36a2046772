"""Run a BertModel without padding: activations are [tokens, hidden], and the last layer computes only what is read."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .attention import attend_padded, attend_unfused
from .cpu_kernels import can_use_cpu_kernels, create_accelerated_view
from .cuda.varlen import Varlen, can_attend, plan_varlen
from .device_transfer import ALIGNMENT, DeferredTensor, DeviceBatch, TransferQueue, move_to_device_of
from .eligibility import are_unmodified, has_edited_source, is_sealed
from .layout import Layout, LayoutName, OutputPositions, select_positions
from .length_buckets import COARSE, FINE, GROUP_COST_IN_SLOTS, BucketLayout, pad_indices, plan_groups
from .torch_internals import is_eager

__all__ = ["Layout", "LayoutName", "OutputPositions", "PackedLayout", "select_positions"]

MAX_UNPACKED_TOKENS = 64  # a batch up to this size without padding is not worth rearranging

EmbeddingInputs = tuple[Tensor | None, ...]  # the arguments of BertEmbeddings.forward
PackedOutputs = dict[str, Tensor | tuple[Tensor, ...] | None]


def try_packed(
    model: Any,  # a BertModel, which imports this module
    inputs: EmbeddingInputs,
    mask: Tensor | None,
    positions: OutputPositions | None,
    output_hidden_states: bool,
    layout: Layout | LayoutName,
) -> PackedOutputs | None:
    """Return the outputs of `model`, or None if packing could change them.

    A caller that passes a Layout instance must have checked that the model is unmodified.
    """
    run = partial(_compute_outputs, model, inputs, positions, output_hidden_states)
    if isinstance(layout, Layout):
        return run(layout)
    tokens = next(tensor for tensor in (inputs[0], inputs[-1]) if tensor is not None)
    if not is_eager(tokens) or (mask is not None and mask.dim() != 2) or has_edited_source(model):
        return None
    if not are_unmodified(part for part in (model.embeddings, model.encoder, model.pooler) if part is not None):
        return None
    token_mask = np.ones(tokens.shape[:2], bool) if mask is None else (mask != 0).cpu().numpy()
    if token_mask.size <= MAX_UNPACKED_TOKENS and token_mask.all() and not isinstance(positions, Tensor):
        return run(Layout())
    output_mask = token_mask if positions is None else _convert_to_mask(positions, token_mask.shape)
    if not token_mask[:, 0].all() or not output_mask.any() or (output_mask & ~token_mask).any():
        return None
    if tokens.is_cuda and _has_varlen_kernel(model, tokens.device):
        plan = {name: torch.from_numpy(array) for name, array in plan_varlen(token_mask).items()}
        return run(Varlen(DeviceBatch(plan, tokens.device), token_mask.shape, model.kernels, token_mask))
    packed_layout = PackedLayout(token_mask, tokens.device, model.training, model.batch_invariant)
    outputs = run(packed_layout)
    states = outputs["last_hidden_state"]
    if packed_layout.has_shared_bins and isinstance(states, Tensor) and not states.detach().sum().isfinite():
        return run(PackedLayout(token_mask, tokens.device))  # a NaN spreads to the other rows of its bin
    return outputs


def _has_varlen_kernel(model: Any, device: torch.device) -> bool:
    attentions = [layer.attention.self for layer in model.encoder.layer]
    dtype = model.embeddings.LayerNorm.weight.dtype
    if torch.is_autocast_enabled("cuda") and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cuda")
    is_training = torch.is_grad_enabled() or any(attention.dropout.training for attention in attentions)
    head_sizes = {attention.attention_head_size for attention in attentions}
    return all(can_attend(device, dtype, head_size, is_training) for head_size in head_sizes)


def _compute_outputs(
    model: Any,
    inputs: EmbeddingInputs,
    positions: OutputPositions | None,
    output_hidden_states: bool,
    layout: Layout,
) -> PackedOutputs:
    pooler = model.pooler
    last_layout = layout
    if positions is not None and not output_hidden_states and len(model.encoder.layer) > 0:
        last_layout = layout.restrict_queries(positions, includes_first=pooler is not None)
    states, history = encode_in_layout(model, inputs, layout, last_layout, output_hidden_states)
    outputs = last_layout.unpack(states) if positions is None else last_layout.select_outputs(states, positions)
    return {
        "last_hidden_state": outputs,
        "pooler_output": None if pooler is None else last_layout.run_pooler(_accelerate_part(pooler, states), states),
        "hidden_states": tuple(map(layout.unpack, history)) if output_hidden_states else None,
    }


def encode_in_layout(
    model: Any, inputs: EmbeddingInputs, layout: Layout, last_layout: Layout, output_hidden_states: bool
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Run the embeddings and the encoder of an unmodified model, with `last_layout` for the last layer.

    Return the last layer's output and the encoder's `hidden_states`, if requested. Neither is unpacked.
    """
    packed_inputs = [None if tensor is None else layout.pack(tensor) for tensor in inputs]
    tokens = next(tensor for tensor in packed_inputs if tensor is not None)
    states = _accelerate_part(model.embeddings, tokens)(*packed_inputs)
    encoder = model.encoder
    last_index = len(encoder.layer) - 1

    def run_layer(layer: nn.Module, layer_index: int, hidden_states: Tensor, mask: None) -> Tensor:
        layer = _accelerate_part(layer, hidden_states)
        if layer_index < last_index or last_layout is layout:
            return layer(hidden_states, kernel=layout.create_kernel(None))
        return layer(last_layout.select_queries(hidden_states), kernel=last_layout.create_kernel(hidden_states))

    encoded = encoder(states, output_hidden_states=output_hidden_states, run_layer=run_layer)
    return encoded["last_hidden_state"], encoded.get("hidden_states", ())


def _accelerate_part(module: nn.Module, input: Tensor) -> nn.Module:
    """`module` is unmodified. A sealed copy has faster layers of its own."""
    if not is_sealed(module) and can_use_cpu_kernels(module, input):
        return create_accelerated_view(module)
    return module


def zero_padding(states: Tensor, mask: Tensor | None) -> Tensor:
    """Set the padded positions of `states` to zero, as they are in a packed result."""
    if mask is None or mask.dim() != 2:
        return states
    return states.masked_fill(move_to_device_of(mask[..., None] == 0, states), 0)


def _convert_to_mask(positions: OutputPositions, shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(positions, str):
        return np.broadcast_to(np.arange(shape[1]) == 0, shape)
    return positions.cpu().numpy()


class PackedLayout(Layout):
    """The tokens in row order, followed by some alignment padding. Attention runs on groups of rows of similar length.

    `token_mask` is [batch, seq] of bool. With `batch_invariant`, only rows of equal length are grouped, so that a row's
    rounding errors do not depend on its batch.
    """

    def __init__(
        self, token_mask: np.ndarray, device: torch.device, training: bool = False, batch_invariant: bool = False
    ) -> None:
        super().__init__()
        self.token_mask = token_mask
        self.transfers = TransferQueue(device)
        self.batch_invariant = batch_invariant
        self.token_indices = self.transfers.add(pad_indices(np.flatnonzero(token_mask)))
        lengths = token_mask.sum(1)
        call_cost = 0 if batch_invariant else GROUP_COST_IN_SLOTS.get(device.type, GROUP_COST_IN_SLOTS["cuda"])
        # An attention call has the largest overhead in training on the CPU.
        self.groups = plan_groups(lengths, call_cost, may_share_bins=training and device.type == "cpu")
        self.has_shared_bins = self.groups[-1].shape[1] > 1
        self.key_buckets = BucketLayout(lengths, self.groups, self.transfers, FINE)
        self.query_buckets = self.key_buckets
        self.query_indices: DeferredTensor | None = None
        self.output_indices: DeferredTensor | None = None
        self._set_query_mask(token_mask)
        self._plan_masks()

    def _set_query_mask(self, query_mask: np.ndarray) -> None:
        self.query_mask = query_mask  # the positions that have a query, and therefore an output
        first_indices = np.flatnonzero(_convert_to_mask("first", query_mask.shape)[query_mask])
        self.first_indices = self.transfers.add(pad_indices(first_indices, COARSE))

    def _plan_masks(self) -> None:
        """Plan [bins, queries or 1, keys] for each group. A query attends to its own row, and an empty slot to all."""
        self.planned_masks: list[tuple[DeferredTensor, int] | None] = []
        self.masks: dict[torch.dtype, list[Tensor | None]] = {}
        groups = zip(self.groups, self.query_buckets.slot_rows, self.key_buckets.slot_rows, strict=True)
        for bins, query_rows, key_rows in groups:
            query_rows = (bins if bins.shape[1] == 1 else query_rows)[:, :, None]
            is_masked = (query_rows != key_rows[:, None]) & (query_rows >= 0)
            width = key_rows.shape[1]
            mask = np.where(is_masked, np.float32("-inf"), np.float32(0))
            if self.transfers.device.type == "cuda":  # otherwise attention would pad the mask in every layer
                mask = np.pad(mask, [(0, 0), (0, 0), (0, -width % ALIGNMENT)])
            self.planned_masks.append((self.transfers.add(mask), width) if is_masked.any() else None)

    def _get_masks(self, dtype: torch.dtype) -> list[Tensor | None]:
        if dtype not in self.masks:
            self.masks[dtype] = [
                None if plan is None else plan[0]().to(dtype)[..., : plan[1]] for plan in self.planned_masks
            ]
        return self.masks[dtype]

    def restrict_queries(self, positions: OutputPositions, includes_first: bool) -> "PackedLayout":
        restricted = copy.copy(self)
        output_mask = _convert_to_mask(positions, self.token_mask.shape)
        # With a mask, rows are padded to the largest query count of their group, which is not batch-invariant.
        if isinstance(positions, str) or not self.batch_invariant:
            query_mask = output_mask.copy()
            query_mask[:, 0] |= includes_first
            restricted._set_query_mask(query_mask)
            query_indices = np.flatnonzero(query_mask[self.token_mask])
            restricted.query_indices = self.transfers.add(pad_indices(query_indices, COARSE))
            restricted.query_buckets = BucketLayout(query_mask.sum(1), self.groups, self.transfers, COARSE)
            if self.has_shared_bins:  # with one row in each bin, the masks do not depend on the queries
                restricted._plan_masks()
        restricted.output_indices = restricted._plan_output_indices(output_mask)
        return restricted

    def _plan_output_indices(self, output_mask: np.ndarray) -> DeferredTensor:
        return self.transfers.add(np.flatnonzero(output_mask[self.query_mask]))

    def select_outputs(self, states: Tensor, positions: OutputPositions) -> Tensor:
        indices = self.output_indices or self._plan_output_indices(_convert_to_mask(positions, self.token_mask.shape))
        return states.index_select(0, indices())

    def run_pooler(self, pooler: nn.Module, states: Tensor) -> Tensor:
        return pooler(states.index_select(0, self.first_indices())[:, None])[: len(self.token_mask)]

    def pack(self, padded: Tensor) -> Tensor:
        slots = padded.expand(*self.token_mask.shape, *padded.shape[2:]).flatten(0, 1)
        return slots.index_select(0, self.token_indices())

    def unpack(self, states: Tensor, fill_value: float = 0.0) -> Tensor:
        token_count = int(self.token_mask.sum())
        slot_count = self.token_mask.size
        if token_count < slot_count:
            slots = states.new_full((slot_count, states.shape[1]), fill_value)
            states = slots.index_copy_(0, self.token_indices()[:token_count], states[:token_count])
        return states[:slot_count].unflatten(0, self.token_mask.shape)

    def select_queries(self, states: Tensor) -> Tensor:
        return states if self.query_indices is None else states.index_select(0, self.query_indices())

    def attend(self, query: Tensor, key: Tensor, value: Tensor, head_size: int, dropout_probability: float) -> Tensor:
        # The unfused products need the slots of each head to be contiguous. The fused kernel takes any strides.
        head_count = query.shape[1] // head_size
        is_unfused = dropout_probability > 0 and head_count > 0 and query.is_cpu
        split_count = head_count if is_unfused else 1
        groups = zip(
            self.query_buckets.scatter(query, split_count),
            self.key_buckets.scatter(key, split_count),
            self.key_buckets.scatter(value, split_count),
            self._get_masks(query.dtype),
            strict=True,
        )
        contexts = []
        for queries, keys, values, mask in groups:
            if is_unfused:
                mask = None if mask is None else mask.repeat_interleave(head_count, 0)
                contexts.append(attend_unfused(mask, queries, keys, values, dropout_probability))
            else:
                mask = None if mask is None else mask[:, None]
                contexts.append(attend_padded(mask, queries, keys, values, head_size, dropout_probability))
        return self.query_buckets.gather(contexts, split_count)
