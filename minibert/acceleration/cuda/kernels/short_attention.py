# mypy: allow-untyped-defs
"""Attention for sequences shorter than a flash attention block. One program computes all scores of one head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .dropout import compute_dropout_factors, create_dropout_seed


def supports_short_rows(max_length: int, head_size: int) -> bool:
    """Return whether the kernel supports sequences of up to `max_length` tokens with heads of `head_size`."""
    return max_length <= 64 and head_size in (32, 64)


def attend_short_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    max_length: int,
    head_size: int,
    dropout_probability: float,
) -> Tensor:
    """Return the attention output of packed sequences, with the shape of `query`.

    Args:
        query, key, value: Tensors of shape [tokens, hidden]. They may be column slices of wider tensors, but `key`
            and `value` must have the same stride.
        query_bounds, key_bounds: The cumulative token counts of the sequences, starting with 0.
        max_length: The length of the longest sequence.
        head_size: The number of features in one head.
        dropout_probability: Applied to the attention probabilities. 0 disables dropout.
    """
    seed = create_dropout_seed(dropout_probability, query.device)
    inputs = (query, key, value, query_bounds, key_bounds, seed)
    block_size = 32 if max_length <= 32 else 64
    options = (dropout_probability, head_size, block_size)
    return _Attention.apply(options, *inputs) if torch.is_grad_enabled() else _run_forward(options, inputs)


def _launch_kernel(kernel, options, inputs, *extra_tensors):
    dropout_probability, head_size, block_size = options
    query, key, _, _, key_bounds, _ = inputs
    sequence_count = len(key_bounds) - 1
    head_count = query.shape[1] // head_size
    arguments = (*inputs, *extra_tensors, query.stride(0), key.stride(0), dropout_probability, head_size, block_size)
    with torch.cuda.device_of(query):
        kernel[sequence_count, head_count](*arguments, num_warps=block_size // 16)


def _run_forward(options, inputs):
    query = inputs[0]
    context = query.new_empty(query.shape)
    _launch_kernel(_forward_kernel, options, inputs, context)
    return context


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, options, *inputs):
        ctx.save_for_backward(*inputs)
        ctx.options = options
        return _run_forward(options, inputs)

    @staticmethod
    def backward(ctx, grad_output):
        inputs = ctx.saved_tensors
        gradients = [tensor.new_empty(tensor.shape) for tensor in inputs[:3]]
        _launch_kernel(_backward_kernel, ctx.options, inputs, grad_output.contiguous(), *gradients)
        return None, *gradients, None, None, None


@triton.jit
def _get_token_indices(bounds, BLOCK: tl.constexpr):
    """Return the token indices of this program's block, and a mask of those that belong to its sequence."""
    tokens = tl.load(bounds + tl.program_id(0)) + tl.arange(0, BLOCK)
    return tokens, tokens < tl.load(bounds + tl.program_id(0) + 1)


@triton.jit
def _get_head_pointers(states, tokens, stride, HEAD_SIZE: tl.constexpr):
    return states + tokens[:, None] * stride + tl.program_id(1) * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]


@triton.jit
def _compute_probabilities(q, k, is_key, HEAD_SIZE: tl.constexpr):
    scores = tl.where(is_key[None, :], tl.dot(q, tl.trans(k)) * HEAD_SIZE**-0.5, float("-inf"))
    exponentials = tl.exp(scores - tl.max(scores, 1)[:, None])
    return exponentials / tl.sum(exponentials, 1)[:, None]


@triton.jit
def _compute_score_dropout(seed, queries, dropout_probability, BLOCK: tl.constexpr):
    score_rows = queries * tl.num_programs(1) + tl.program_id(1)
    return compute_dropout_factors(
        seed, score_rows[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], dropout_probability
    )


@triton.jit
def _forward_kernel(
    query, key, value, query_bounds, key_bounds, seed, context, query_stride, key_stride, dropout_probability,
    HEAD_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    queries, is_query = _get_token_indices(query_bounds, BLOCK)
    keys, is_key = _get_token_indices(key_bounds, BLOCK)
    q = tl.load(_get_head_pointers(query, queries, query_stride, HEAD_SIZE), is_query[:, None], 0)
    k = tl.load(_get_head_pointers(key, keys, key_stride, HEAD_SIZE), is_key[:, None], 0)
    v = tl.load(_get_head_pointers(value, keys, key_stride, HEAD_SIZE), is_key[:, None], 0)
    weights = _compute_probabilities(q, k, is_key, HEAD_SIZE)
    if seed is not None:
        weights *= _compute_score_dropout(seed, queries, dropout_probability, BLOCK)
    hidden_size = tl.num_programs(1) * HEAD_SIZE
    tl.store(
        _get_head_pointers(context, queries, hidden_size, HEAD_SIZE), tl.dot(weights.to(v.dtype), v), is_query[:, None]
    )


@triton.jit
def _backward_kernel(
    query, key, value, query_bounds, key_bounds, seed, grad_output, grad_query, grad_key, grad_value,
    query_stride, key_stride, dropout_probability, HEAD_SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    queries, is_query = _get_token_indices(query_bounds, BLOCK)
    keys, is_key = _get_token_indices(key_bounds, BLOCK)
    hidden_size = tl.num_programs(1) * HEAD_SIZE
    q = tl.load(_get_head_pointers(query, queries, query_stride, HEAD_SIZE), is_query[:, None], 0)
    k = tl.load(_get_head_pointers(key, keys, key_stride, HEAD_SIZE), is_key[:, None], 0)
    v = tl.load(_get_head_pointers(value, keys, key_stride, HEAD_SIZE), is_key[:, None], 0)
    grad_context = tl.load(_get_head_pointers(grad_output, queries, hidden_size, HEAD_SIZE), is_query[:, None], 0)
    probabilities = _compute_probabilities(q, k, is_key, HEAD_SIZE)
    weights = probabilities
    if seed is not None:
        weights *= _compute_score_dropout(seed, queries, dropout_probability, BLOCK)
    terms = weights * tl.dot(grad_context, tl.trans(v))  # each probability times its gradient
    grad_scores = ((terms - probabilities * tl.sum(terms, 1)[:, None]) * HEAD_SIZE**-0.5).to(q.dtype)
    tl.store(_get_head_pointers(grad_query, queries, hidden_size, HEAD_SIZE), tl.dot(grad_scores, k), is_query[:, None])
    tl.store(
        _get_head_pointers(grad_key, keys, hidden_size, HEAD_SIZE), tl.dot(tl.trans(grad_scores), q), is_key[:, None]
    )
    tl.store(
        _get_head_pointers(grad_value, keys, hidden_size, HEAD_SIZE),
        tl.dot(tl.trans(weights.to(v.dtype)), grad_context),
        is_key[:, None],
    )
