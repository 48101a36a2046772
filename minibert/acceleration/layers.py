"""Create torch's own layers with BERT's initialization."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

ALL_FEATURES = slice(None)

is_initialization_enabled = ContextVar("is_initialization_enabled", default=True)


@contextmanager
def skip_initialization() -> Iterator[None]:
    """Create layers without drawing random weights, for a model whose weights a checkpoint will supply."""
    token = is_initialization_enabled.set(False)
    try:
        yield
    finally:
        is_initialization_enabled.reset(token)


def initialize_weights(module: nn.Linear | nn.Embedding, std: float) -> None:
    """Draw the weight from a normal distribution that is truncated at `2 * std`, and set the bias to zero."""
    if not is_initialization_enabled.get():
        return
    with torch.no_grad():
        if std:
            nn.init.trunc_normal_(module.weight, std=std, a=-2 * std, b=2 * std)
        else:
            module.weight.zero_()
        if isinstance(module, nn.Linear) and module.bias is not None:
            module.bias.zero_()
        if isinstance(module, nn.Embedding) and module.padding_idx is not None:
            module.weight[module.padding_idx].zero_()


class _UninitializedLinear(nn.Linear):
    """Skips torch's initialization, which would take time and advance the random generator."""

    def reset_parameters(self) -> None:
        pass


def create_linear(in_features: int, out_features: int, std: float = 0.02) -> nn.Linear:
    """Return an `nn.Linear` that is initialized by `initialize_weights`."""
    layer: nn.Linear = _UninitializedLinear(in_features, out_features)
    layer.__class__ = nn.Linear
    _initialize_new_layer(layer, std)
    return layer


def create_embedding(row_count: int, size: int, std: float = 0.02, padding_idx: int | None = None) -> nn.Embedding:
    """Return an `nn.Embedding` that is initialized by `initialize_weights`."""
    layer = nn.Embedding.from_pretrained(torch.empty(row_count, size), freeze=False, padding_idx=padding_idx)
    _initialize_new_layer(layer, std)
    return layer


def _initialize_new_layer(layer: nn.Linear | nn.Embedding, std: float) -> None:
    vars(layer)["_initial_std"] = std
    initialize_weights(layer, std)


def get_initial_std(module: nn.Module) -> float | None:
    """Return the `std` that `create_linear` or `create_embedding` received, or None for any other module."""
    return vars(module).get("_initial_std")


def select_features(
    layer: nn.Linear, outputs: Tensor | list[int] | slice = ALL_FEATURES, inputs: Tensor | slice = ALL_FEATURES
) -> None:
    """Reduce `layer` in place to the output and input features with these indices."""
    layer.weight = nn.Parameter(layer.weight.detach()[outputs][:, inputs].contiguous(), layer.weight.requires_grad)
    layer.bias = nn.Parameter(layer.bias.detach()[outputs], layer.bias.requires_grad)
    layer.out_features, layer.in_features = layer.weight.shape
