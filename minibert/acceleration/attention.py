"""Faster ways to compute the result of BertSelfAttention."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .cpu_kernels import apply_dropout, can_use_cpu_kernels, create_accelerated_view
from .eligibility import is_unmodified, register_builtin_modules
from .torch_internals import is_eager

_backend_selection_lock = threading.Lock()


class SelfAttention(Protocol):
    """The parts of BertSelfAttention that the kernels use."""

    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    dropout: nn.Dropout
    attention_head_size: int

    def __call__(self, hidden_states: Tensor, *masks: Tensor | None) -> tuple[Tensor, Tensor | None]: ...


class FusedSelfAttention(nn.Module):
    """Replaces BertSelfAttention in an optimized copy, and computes its projections with fewer products.

    `joined` computes the query, key and value together. If `query` is passed, `joined` computes only the key and the
    value, which suits the last layer, where only some tokens may need a query.
    """

    dropout: nn.Dropout

    def __init__(self, original: SelfAttention, joined: nn.Module, query: nn.Module | None = None) -> None:
        super().__init__()
        self.original = original
        self.joined = joined
        self.query = query
        # Not a submodule: if a module is registered twice, torch's exporter replaces all modules by proxies.
        vars(self)["dropout"] = original.dropout
        self.attention_head_size = original.attention_head_size
        self.training = original.dropout.training

    def project_states(self, query_states: Tensor, key_states: Tensor) -> tuple[Tensor, ...]:
        if self.query is None:
            return self.joined(query_states).chunk(3, -1)
        return self.query(query_states), *self.joined(key_states).chunk(2, -1)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        head_mask: Tensor | None = None,
        kernel: "Kernel | None" = None,
    ) -> tuple[Tensor, Tensor | None]:
        if kernel is None:
            return self.original(hidden_states, attention_mask, head_mask)
        return kernel(self, hidden_states), None


register_builtin_modules(FusedSelfAttention)

Kernel = Callable[[SelfAttention | FusedSelfAttention, Tensor], Tensor]  # returns the concatenated heads
AttendFunction = Callable[[Tensor, Tensor, Tensor, int, float], Tensor]  # query, key, value, head size, dropout
LayerRunner = Callable[..., Tensor]  # has the parameters of run_padded_layer


def run_padded_layer(
    layer: nn.Module, layer_index: int, hidden_states: Tensor, mask: Tensor | None, **keywords: object
) -> Tensor:
    """Return `layer(hidden_states, mask, **keywords)`, computed with faster kernels if `layer` is unmodified."""
    if not is_unmodified(layer):
        return layer(hidden_states, mask, **keywords)
    if can_use_cpu_kernels(layer, hidden_states):
        layer = create_accelerated_view(layer)
    if keywords:  # head_mask and attentions need the attention probabilities, which a kernel does not compute
        return layer(hidden_states, mask, **keywords)
    return layer(hidden_states, mask, kernel=partial(run_attention, partial(attend_padded, mask), None))


def run_attention(
    attend: AttendFunction, key_states: Tensor | None, attention: SelfAttention | FusedSelfAttention, states: Tensor
) -> Tensor:
    """Project queries from `states`, and keys and values from `key_states` or else from `states`, and call `attend`."""
    if key_states is None:
        key_states = states
    if isinstance(attention, FusedSelfAttention):
        query, key, value = attention.project_states(states, key_states)
    elif key_states is states and _should_join_projections(states, attention):
        layers = (attention.query, attention.key, attention.value)
        weight = torch.cat([layer.weight for layer in layers])
        bias = torch.cat([layer.bias for layer in layers])
        query, key, value = F.linear(states, weight, bias).chunk(3, -1)
    else:
        query = attention.query(states)
        key = attention.key(key_states)
        value = attention.value(key_states)
    dropout_probability = attention.dropout.p if attention.dropout.training else 0.0
    return attend(query, key, value, attention.attention_head_size, dropout_probability)


def _should_join_projections(states: Tensor, attention: SelfAttention) -> bool:
    """On a GPU, one product for Q, K and V saves two thirds of their casts and of their backward kernels."""
    if states.is_cpu or not is_eager(states) or not torch.is_grad_enabled():
        return False
    return all(
        type(layer) is nn.Linear
        and type(layer.weight) is nn.Parameter  # not quantized or sharded
        and layer.weight.requires_grad
        and layer.bias is not None
        for layer in (attention.query, attention.key, attention.value)
    )


def _run_fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_probability: float
) -> Tensor:
    """Call torch's fused attention, avoiding its backends that are incorrect or slow for these inputs."""
    if query.is_mps and len(query) > 1 and query.shape[2] <= 8:  # this kernel misreads strides (pytorch#181133)
        query = query.contiguous()
        key = key.contiguous()
        value = value.contiguous()
    cuda = torch.backends.cuda
    if not (query.is_cuda and query.dtype != torch.float32 and is_eager(query) and cuda.math_sdp_enabled()):
        return F.scaled_dot_product_attention(query, key, value, mask, dropout_probability)
    with _backend_selection_lock:  # cuDNN plans its kernel for each shape, and nearly every batch has a new shape
        was_enabled = cuda.cudnn_sdp_enabled()
        cuda.enable_cudnn_sdp(False)
        try:
            return F.scaled_dot_product_attention(query, key, value, mask, dropout_probability)
        finally:
            cuda.enable_cudnn_sdp(was_enabled)


def attend_unfused(
    mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor, dropout_probability: float
) -> Tensor:
    """Compute attention on [batch * heads, positions, head size]. Only CUDA has a fused kernel with dropout."""
    if mask is None:
        mask = query.new_zeros(())
    scores = torch.baddbmm(mask, query, key.mT, alpha=query.shape[-1] ** -0.5)
    return apply_dropout(scores.softmax(-1), dropout_probability).bmm(value)


def attend_padded(
    mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor, head_size: int, dropout_probability: float
) -> Tensor:
    """Compute attention on [batch, positions, hidden]. `mask` is added to the scores."""
    head_count = query.shape[-1] // head_size
    query, key, value = (
        torch.unflatten(states, -1, (head_count, head_size)).transpose(1, 2) for states in (query, key, value)
    )
    if mask is not None:
        mask = mask.to(query.dtype)
    if head_count and (query.is_cuda or not dropout_probability):  # the fused kernels need at least one head
        context = _run_fused_attention(query, key, value, mask, dropout_probability)
    else:
        if mask is not None:
            mask = mask.expand(*query.shape[:2], -1, -1).flatten(0, 1)
        context = attend_unfused(mask, query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), dropout_probability)
        context = context.view(query.shape)
    return context.transpose(1, 2).flatten(2)
