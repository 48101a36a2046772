# mypy: allow-untyped-defs
"""AdamW for an fp32 weight with a half-precision copy. One pass reads the copy's gradient and updates both."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...torch_internals import add_to_each

BLOCK_SIZE = 1024


def apply_adamw_step(
    weights: list[Tensor],
    half_weights: list[Tensor],
    gradients: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    steps: list[Tensor],
    *,
    lr: Tensor,
    grad_scale: Tensor,
    weight_decay: float,
    beta1: float,
    beta2: float,
    eps: float,
) -> None:
    """Update `weights`, `half_weights` and the optimizer state in place.

    Args:
        weights: The fp32 weights.
        half_weights: Their half-precision copies.
        gradients: The gradients of the copies.
        exp_avgs: AdamW's first moment for each weight.
        exp_avg_sqs: AdamW's second moment for each weight.
        steps: The step count for each weight.
        lr: The learning rate, as a scalar on the device.
        grad_scale: The divisor of the gradients, as a scalar on the device.
        weight_decay, beta1, beta2, eps: As in `torch.optim.AdamW`.
    """
    add_to_each(steps, 1)
    with torch.cuda.device_of(weights[0]):
        for tensors in zip(weights, half_weights, gradients, exp_avgs, exp_avg_sqs, steps, strict=True):
            element_count = tensors[0].numel()
            grid = (triton.cdiv(element_count, BLOCK_SIZE),)
            _adamw_kernel[grid](*tensors, element_count, lr, grad_scale, weight_decay, beta1, beta2, eps, BLOCK_SIZE)


@triton.jit(do_not_specialize_on_alignment=["step", "lr", "grad_scale"])
def _adamw_kernel(
    weight, half_weight, grad, exp_avg, exp_avg_sq, step, element_count, lr, grad_scale, weight_decay,
    beta1: tl.constexpr, beta2: tl.constexpr, eps: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < element_count
    g = tl.load(grad + offsets, mask).to(tl.float32) / tl.load(grad_scale)
    m = beta1 * tl.load(exp_avg + offsets, mask) + (1 - beta1) * g
    v = beta2 * tl.load(exp_avg_sq + offsets, mask) + (1 - beta2) * g * g
    step_count = tl.load(step)
    unbiased_m = m / (1 - tl.exp(step_count * tl.log(beta1)))
    unbiased_v = v / (1 - tl.exp(step_count * tl.log(beta2)))
    w = tl.load(weight + offsets, mask)
    w -= tl.load(lr) * (weight_decay * w + unbiased_m / (tl.sqrt(unbiased_v) + eps))
    tl.store(exp_avg + offsets, m, mask)
    tl.store(exp_avg_sq + offsets, v, mask)
    tl.store(weight + offsets, w, mask)
    tl.store(half_weight + offsets, w, mask)
