"""Comparisons of each Triton kernel, and its gradients, with a float64 reference in torch.

Each function returns the largest relative error. Importing this module requires Triton.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..acceleration.cuda import kernels
from ..training.process_state import use_seed

HEAD_COUNT = 3
MAX_DROPOUT_DEVIATIONS = 5  # of the fraction of retained values from its expectation


def measure_layer_norm_error(
    device: torch.device, dtype: torch.dtype, row_count: int, size: int, dropout_probability: float
) -> float:
    """Run the LayerNorm kernel on `row_count` rows of `size` features in `dtype`."""
    norm = nn.LayerNorm(size, 1e-12, device=device)

    def run_kernel(product: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        with use_seed(1, device):  # so that each call draws the same dropout mask
            return kernels.add_and_normalise(product, bias, residual, norm, dropout_probability)

    zeros = torch.zeros(row_count, size, dtype=dtype, device=device)
    mask = run_kernel(zeros + 1, zeros[0].float(), zeros) > 0 if dropout_probability else zeros == 0
    _check_dropout_mask(mask, dropout_probability)

    product = _create_leaf((row_count, size), dtype, device)
    residual = _create_leaf((row_count, size), dtype, device)
    bias = _create_leaf((size,), torch.float32, device)
    nn.init.normal_(norm.weight)
    nn.init.normal_(norm.bias)
    summed = (product.double() + bias) * mask / (1 - dropout_probability) + residual
    expected = F.layer_norm(summed, [size], norm.weight.double(), norm.bias.double(), norm.eps)
    actual = run_kernel(product, bias, residual)
    return _compare_with_gradients(actual, expected, [product, bias, residual, *norm.parameters()])


def measure_attention_error(
    device: torch.device,
    dtype: torch.dtype,
    lengths: list[int],
    head_size: int,
    dropout_probability: float,
    first_only: bool = False,
) -> float:
    """Run the attention kernel in `dtype` on sequences of `lengths`, none of which may exceed `head_size`.

    With `first_only`, each sequence has one query, as in the last layer of a classifier.
    """
    query_counts = [1] * len(lengths) if first_only else lengths
    query_bounds = torch.tensor([0, *query_counts], device=device).cumsum(0).int()
    key_bounds = torch.tensor([0, *lengths], device=device).cumsum(0).int()

    def run_kernel(query: Tensor, keys_and_values: Tensor) -> Tensor:
        key, value = keys_and_values.chunk(2, 1)
        with use_seed(1, device):
            return kernels.attend_short_rows(
                query, key, value, query_bounds, key_bounds, max(lengths), head_size, dropout_probability
            )

    def split_heads(states: Tensor, counts: list[int]) -> list[Tensor]:
        return [row.double().unflatten(1, (HEAD_COUNT, head_size)).transpose(0, 1) for row in states.split(counts)]

    query = _create_leaf((sum(query_counts), HEAD_COUNT * head_size), dtype, device)
    keys_and_values = _create_leaf((sum(lengths), 2 * HEAD_COUNT * head_size), dtype, device)

    # With one-hot values, the output is the attention weights, which show the dropout mask.
    one_hot = torch.cat([torch.eye(length, head_size, dtype=dtype, device=device) for length in lengths])
    is_retained = run_kernel(0 * query, one_hot.repeat(1, 2 * HEAD_COUNT)) > 0
    masks = [mask[..., :length] for mask, length in zip(split_heads(is_retained, query_counts), lengths, strict=True)]
    _check_dropout_mask(torch.cat([mask.flatten() for mask in masks]), dropout_probability)
    if dropout_probability and all(torch.equal(mask[0], mask[1]) for mask in masks):
        raise ValueError("two attention heads have the same dropout mask")

    key, value = keys_and_values.chunk(2, 1)
    rows = zip(split_heads(query, query_counts), split_heads(key, lengths), split_heads(value, lengths), strict=True)
    contexts = []
    for (row_query, row_key, row_value), mask in zip(rows, masks, strict=True):
        weights = (row_query @ row_key.mT / math.sqrt(head_size)).softmax(-1) * mask / (1 - dropout_probability)
        contexts.append((weights @ row_value).transpose(0, 1).flatten(1))
    return _compare_with_gradients(run_kernel(query, keys_and_values), torch.cat(contexts), [query, keys_and_values])


def measure_adamw_error(device: torch.device, dtype: torch.dtype) -> float:
    """Run five AdamW steps with gradients in `dtype`. The error is relative to the total change of the weight."""
    weight = torch.randn(50, 70, device=device)
    initial_weight = weight.clone()
    half_weight = weight.to(dtype)
    expected = weight.double().requires_grad_()
    optimizer = torch.optim.AdamW([expected], 0.01, eps=1e-6, weight_decay=0.1)
    state = ([torch.zeros_like(weight)], [torch.zeros_like(weight)], [weight.new_zeros(())])
    apply_kernel = partial(
        kernels.apply_adamw_step,
        lr=weight.new_tensor(0.01),
        grad_scale=weight.new_tensor(4),
        weight_decay=0.1,
        beta1=0.9,
        beta2=0.999,
        eps=1e-6,
    )
    for _ in range(5):
        gradient = torch.randn_like(half_weight)
        expected.grad = gradient.double() / 4
        optimizer.step()
        apply_kernel([weight], [half_weight], [gradient], *state)
    if not torch.equal(half_weight, weight.to(dtype)):
        raise ValueError(f"the {dtype} copy differs from the rounded fp32 weight")
    return float((weight - expected.detach()).norm() / (weight - initial_weight).norm())


def _create_leaf(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def _check_dropout_mask(mask: Tensor, probability: float) -> None:
    dropped_fraction = float((mask == 0).double().mean())
    deviation = math.sqrt(probability * (1 - probability) / mask.numel())
    if abs(dropped_fraction - probability) > MAX_DROPOUT_DEVIATIONS * deviation:
        raise ValueError(f"dropout with probability {probability} dropped {dropped_fraction:.3f} of the values")


def _compare_with_gradients(actual: Tensor, expected: Tensor, leaves: Sequence[Tensor]) -> float:
    direction = torch.randn_like(actual)
    actual_tensors = [actual, *torch.autograd.grad(actual, leaves, direction)]
    expected_tensors = [expected, *torch.autograd.grad(expected, leaves, direction.double())]
    errors = [
        (actual_tensor.double() - expected_tensor.double()).norm() / expected_tensor.double().norm()
        for actual_tensor, expected_tensor in zip(actual_tensors, expected_tensors, strict=True)
    ]
    return float(torch.stack(errors).detach().max())  # unlike Python's max, this propagates NaN
