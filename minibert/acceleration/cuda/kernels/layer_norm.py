# mypy: allow-untyped-defs
"""Fused LayerNorm(dropout(product + bias) + residual), computed in fp32 in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from .dropout import compute_dropout_factors, create_dropout_seed

# In the backward pass, each program sums the parameter gradients of its rows.
MAX_PROGRAMS = 1024
MIN_ROWS_PER_PROGRAM = 4


def add_and_normalise(
    product: Tensor, bias: Tensor, residual: Tensor, norm: nn.LayerNorm, dropout_probability: float
) -> Tensor:
    """Return `norm(dropout(product + bias) + residual)`, in the dtype of `product`.

    Args:
        product: The output of a linear layer without its bias, of shape [..., hidden].
        bias: The bias of that layer.
        residual: The input of the block, with the shape of `product`.
        norm: The module that supplies the scale, shift and epsilon.
        dropout_probability: 0 disables dropout.
    """
    residual = residual.to(product.dtype).contiguous()
    inputs = (product.contiguous(), bias, residual, norm.weight, norm.bias, norm.eps, dropout_probability)
    return _AddAndNormalise.apply(*inputs) if torch.is_grad_enabled() else _run_forward(*inputs)[0]


def _run_forward(product, bias, residual, scale, shift, eps, dropout_probability, saves_for_backward=False):
    size = product.shape[-1]
    row_count = product.numel() // size
    output = torch.empty_like(product)
    seed = create_dropout_seed(dropout_probability, product.device)
    z_scores = torch.empty_like(product) if saves_for_backward else None
    inverse_deviations = scale.new_empty(row_count) if saves_for_backward else None
    tensors = (product, bias, residual, scale, shift, output, z_scores, inverse_deviations, seed)
    with torch.cuda.device_of(product):
        _forward_kernel[row_count,](*tensors, eps, dropout_probability, size, triton.next_power_of_2(size))
    return output, z_scores, inverse_deviations, seed


class _AddAndNormalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, product, bias, residual, scale, shift, eps, dropout_probability):
        output, *saved_tensors = _run_forward(
            product, bias, residual, scale, shift, eps, dropout_probability, saves_for_backward=True
        )
        ctx.save_for_backward(scale, *saved_tensors)
        ctx.dropout_probability = dropout_probability
        return output

    @staticmethod
    def backward(ctx, grad_output):
        scale, z_scores, inverse_deviations, seed = ctx.saved_tensors
        row_count = len(inverse_deviations)
        size = len(scale)
        program_count = min(triton.cdiv(row_count, MIN_ROWS_PER_PROGRAM), MAX_PROGRAMS)
        grad_product = torch.empty_like(z_scores)
        grad_residual = torch.empty_like(z_scores)
        partial_sums = scale.new_empty(program_count, 3, size)
        inputs = (grad_output.contiguous(), scale, z_scores, inverse_deviations, seed)
        outputs = (grad_product, grad_residual, partial_sums)
        block_size = triton.next_power_of_2(size)
        _backward_kernel[program_count,](*inputs, *outputs, ctx.dropout_probability, row_count, size, block_size)
        grad_bias, grad_scale, grad_shift = partial_sums.sum(0)
        return grad_product, grad_bias, grad_residual, grad_scale, grad_shift, None, None


@triton.jit
def _forward_kernel(
    product, bias, residual, scale, shift, output, z_scores, inverse_deviations, seed, eps, dropout_probability,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    features = tl.arange(0, BLOCK)
    offsets = row * SIZE + features
    mask = features < SIZE
    summed = tl.load(product + offsets, mask, 0).to(tl.float32) + tl.load(bias + features, mask, 0)
    if seed is not None:
        summed *= compute_dropout_factors(seed, offsets, dropout_probability)
    summed += tl.load(residual + offsets, mask, 0).to(tl.float32)
    centred = tl.where(mask, summed - tl.sum(summed) / SIZE, 0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred) / SIZE + eps)
    z = centred * inverse_deviation
    tl.store(output + offsets, z * tl.load(scale + features, mask) + tl.load(shift + features, mask), mask)
    if z_scores is not None:
        tl.store(z_scores + offsets, z, mask)
        tl.store(inverse_deviations + row, inverse_deviation)


@triton.jit(do_not_specialize=["row_count"])
def _backward_kernel(
    grad_outputs, scale, z_scores, inverse_deviations, seed, grad_product, grad_residual, partial_sums,
    dropout_probability, row_count, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    features = tl.arange(0, BLOCK)
    mask = features < SIZE
    scales = tl.load(scale + features, mask, 0)
    grad_bias = tl.zeros([BLOCK], tl.float32)
    grad_scale = tl.zeros([BLOCK], tl.float32)
    grad_shift = tl.zeros([BLOCK], tl.float32)
    row = tl.program_id(0)
    while row < row_count:
        offsets = row * SIZE + features
        grad_output = tl.load(grad_outputs + offsets, mask, 0).to(tl.float32)
        z = tl.load(z_scores + offsets, mask, 0).to(tl.float32)
        grad_z = grad_output * scales
        grad_summed = (grad_z - (tl.sum(grad_z) + z * tl.sum(grad_z * z)) / SIZE) * tl.load(inverse_deviations + row)
        tl.store(grad_residual + offsets, grad_summed, mask)
        if seed is not None:
            grad_summed *= compute_dropout_factors(seed, offsets, dropout_probability)
        tl.store(grad_product + offsets, grad_summed, mask)
        grad_bias += grad_summed
        grad_scale += grad_output * z
        grad_shift += grad_output
        row += tl.num_programs(0)
    program_sums = partial_sums + tl.program_id(0) * 3 * SIZE + features
    tl.store(program_sums, grad_bias, mask)
    tl.store(program_sums + SIZE, grad_scale, mask)
    tl.store(program_sums + 2 * SIZE, grad_shift, mask)
