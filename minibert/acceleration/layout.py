"""The interface of a token layout, which determines how the tokens of a batch are arranged in memory."""

from functools import partial
from typing import Literal

from torch import Tensor, nn

from .attention import Kernel, attend_padded, run_attention
from .device_transfer import move_to_device_of

LayoutName = Literal["auto", "padded", "packed"]
OutputPositions = Tensor | Literal["first"]  # the positions that are read: a [batch, seq] mask, or each row's [CLS]


def select_positions(states: Tensor, positions: OutputPositions | None) -> Tensor:
    """Reduce [batch, seq, ...] to [selected positions, ...]. If `positions` is None, return `states`."""
    if positions is None:
        return states
    if isinstance(positions, str):
        return states[:, 0]
    if positions.is_cpu and not states.is_cpu:  # the host knows the size of the result, so it need not synchronize
        indices = positions.flatten().nonzero()[:, 0]
        return states.flatten(0, 1).index_select(0, move_to_device_of(indices, states))
    return states[positions]


class Layout:
    """Only attention depends on the layout, because all other modules transform each token independently.

    This base class is the layout of a batch without padding, which stays [batch, seq, hidden].
    """

    def __init__(self, is_first_only: bool = False) -> None:
        self.is_first_only = is_first_only  # whether only [CLS] has a query

    def pack(self, padded: Tensor) -> Tensor:
        """Convert [batch or 1, seq, ...] to this layout."""
        return padded

    def unpack(self, states: Tensor) -> Tensor:
        """Convert `states` to [batch, seq, hidden], with zeros for padding."""
        return states

    def restrict_queries(self, positions: OutputPositions, includes_first: bool) -> "Layout":
        """Return the layout for the last layer: the same keys, and queries at least at `positions`.

        With `includes_first`, [CLS] has a query too.
        """
        return Layout(is_first_only=True) if isinstance(positions, str) else self

    def select_queries(self, states: Tensor) -> Tensor:
        """Return the part of a layer's input that has a query, and therefore gets an output."""
        return states[:, :1] if self.is_first_only else states

    def attend(self, query: Tensor, key: Tensor, value: Tensor, head_size: int, dropout_probability: float) -> Tensor:
        return attend_padded(None, query, key, value, head_size, dropout_probability)

    def create_kernel(self, key_states: Tensor | None) -> Kernel:
        """Return a layer's attention kernel. `key_states` is the layer's complete input if queries are restricted."""
        return partial(run_attention, self.attend, key_states)

    def select_outputs(self, states: Tensor, positions: OutputPositions) -> Tensor:
        """Reduce a layer's output to [selected positions, hidden]."""
        return select_positions(states, positions)

    def run_pooler(self, pooler: nn.Module, states: Tensor) -> Tensor:
        return pooler(states)
