"""The packed layout for CUDA, whose variable-length attention kernels need no padding."""

import copy
from collections.abc import Mapping
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from ...devices import is_fast_cuda_enabled
from ..device_transfer import move_to_device_of
from ..layout import Layout, OutputPositions
from ..torch_internals import efficient_attention, flash_attention

MIN_WIDTH = 32
MIN_TOKEN_STEP = 32
STEPS_PER_DOUBLING = 16


def can_attend(device: torch.device, dtype: torch.dtype, head_size: int, trains: bool) -> bool:
    """Return whether a kernel exists. `trains` means dropout or gradients, for which only flash attention is used."""
    if device.type != "cuda" or not is_fast_cuda_enabled() or torch.version.hip or head_size % 8 or head_size > 128:
        return False
    cuda = torch.backends.cuda
    if not (flash_attention and efficient_attention and cuda.is_flash_attention_available()):
        return False
    if dtype == torch.float32:
        return not trains and cuda.mem_efficient_sdp_enabled()
    is_half = dtype in (torch.bfloat16, torch.float16)
    return is_half and cuda.flash_sdp_enabled() and torch.cuda.get_device_capability(device) >= (8, 0)


def round_up_width(width: int) -> int:
    return max(MIN_WIDTH, 1 << (width - 1).bit_length())


def plan_varlen(token_mask: np.ndarray, has_fixed_shape: bool = False) -> dict[str, np.ndarray]:
    """Return the arrays that `Varlen` needs for a [batch, seq] mask.

    With `has_fixed_shape`, alignment padding rounds the token count up to one of a few sizes. That padding forms extra
    rows, because attention leaves a token outside every row uninitialized.
    """
    token_indices = np.flatnonzero(token_mask)
    lengths = token_mask.sum(1).tolist()
    token_count = len(token_indices)
    padding_count = 0
    if has_fixed_shape:
        step = max(MIN_TOKEN_STEP, (1 << token_count.bit_length()) // (2 * STEPS_PER_DOUBLING))
        row_count = -(-step // (token_mask.shape[1] - 1))  # so that no extra row is empty or wider than the batch
        padding_count = row_count + -(token_count + row_count) % step
        lengths += [(padding_count + row) // row_count for row in range(row_count)]
    # Alignment padding is read from the first slot, and written to an extra slot.
    slot_indices = np.full((2, token_count + padding_count), [[0], [token_mask.size]])
    slot_indices[:, :token_count] = token_indices
    bounds = np.array([0, *lengths], np.int32).cumsum(dtype=np.int32)
    return {"slot_indices": slot_indices, "bounds": bounds, "row_indices": np.arange(len(bounds), dtype=np.int32)}


class Varlen(Layout):
    """The tokens in row order. Row i consists of the tokens from bounds[i] to bounds[i + 1].

    Unless the output positions are a mask, no method reads host memory, so a CUDA graph can capture them.
    """

    def __init__(
        self,
        plan: Mapping[str, Tensor],
        shape: tuple[int, ...],
        kernels: ModuleType | None = None,
        token_mask: np.ndarray | None = None,
    ) -> None:
        super().__init__()
        self.plan = plan
        self.kernels = kernels
        self.token_mask = token_mask
        self.row_count, self.width = shape

    def pack(self, padded: Tensor) -> Tensor:
        slots = padded.expand(self.row_count, self.width, *padded.shape[2:]).flatten(0, 1)
        return slots.index_select(0, self.plan["slot_indices"][0])

    def unpack(self, states: Tensor) -> Tensor:
        slots = states.new_zeros(self.row_count * self.width + 1, states.shape[1])
        slots.index_copy_(0, self.plan["slot_indices"][1], states)
        return slots[:-1].unflatten(0, (self.row_count, self.width))

    def restrict_queries(self, positions: OutputPositions, includes_first: bool) -> "Varlen":
        if not isinstance(positions, str):
            return self
        restricted = copy.copy(self)
        restricted.is_first_only = True
        return restricted

    def _select_first_tokens(self, states: Tensor) -> Tensor:
        return states.index_select(0, self.plan["bounds"][:-1])

    def select_queries(self, states: Tensor) -> Tensor:
        return self._select_first_tokens(states) if self.is_first_only else states

    def select_outputs(self, states: Tensor, positions: OutputPositions) -> Tensor:
        if isinstance(positions, str):
            return (states if self.is_first_only else self._select_first_tokens(states))[: self.row_count]
        indices = np.flatnonzero(positions.cpu().numpy()[self.token_mask])
        return states.index_select(0, move_to_device_of(torch.from_numpy(indices), states))

    def run_pooler(self, pooler: nn.Module, states: Tensor) -> Tensor:
        return pooler(self.select_outputs(states, "first")[:, None])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, head_size: int, dropout_probability: float) -> Tensor:
        if not query.shape[1]:  # every head is pruned
            return query
        bounds = (self.plan["row_indices" if self.is_first_only else "bounds"], self.plan["bounds"])
        if self.kernels and self.kernels.supports_short_rows(self.width, head_size):
            return self.kernels.attend_short_rows(
                query, key, value, *bounds, self.width, head_size, dropout_probability
            )
        heads = [states.view(len(states), -1, head_size) for states in (query, key, value)]
        max_lengths = (1 if self.is_first_only else self.width, self.width)
        if query.dtype != torch.float32:
            return flash_attention(*heads, *bounds, *max_lengths, dropout_probability, False, False)[0].flatten(1)
        context = efficient_attention(*(states[None] for states in heads), None, *bounds, *max_lengths, 0.0, 0)[0]
        return context.view(query.shape)
