"""Faster CPU kernels for `nn.Linear` and `nn.Dropout`, which are applied without changing the model."""

import threading
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .eligibility import is_unmodified
from .torch_internals import HAS_ONEDNN, create_module_view, get_named_children, is_eager, onednn_linear

# With AVX-512, oneDNN's fp32 products reach the CPU's peak rate, while torch's default reaches half of it on AMD.
PREFERS_ONEDNN = HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_ONEDNN_PRODUCTS = 2**21  # with fewer multiplications, the overhead of the call exceeds the gain

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def can_use_cpu_kernels(module: nn.Module, input: Tensor) -> bool:
    """Return whether a kernel of this file could apply. The caller must check that `module` is unmodified."""
    if not (module.training or PREFERS_ONEDNN) or not is_eager(input) or not input.is_cpu:
        return False
    if module.training:
        return True
    if isinstance(module, nn.Linear):
        return input.numel() * module.out_features >= MIN_ONEDNN_PRODUCTS
    # For a short text, creating a view would cost more than it saves. A feed-forward block is usually 4 times as wide.
    return not isinstance(module, nn.Dropout) and input.numel() * 4 * input.shape[-1] >= MIN_ONEDNN_PRODUCTS


def create_accelerated_view(module: ModuleT) -> ModuleT:
    """Return a module that shares all state with the unmodified `module`, and runs the kernels of this file.

    A view is for one call. It is cheap to create, so no cache can become stale, and other threads are not affected.
    """
    children = {name: create_accelerated_view(child) for name, child in get_named_children(module) if child is not None}
    view_class = _VIEW_CLASSES.get(type(module))
    if view_class is None and not children:
        return module
    return create_module_view(module, children, view_class)


def accelerate_module(module: ModuleT, input: Tensor) -> ModuleT:
    """Return the module to call for `input`: an accelerated view if `module` is unmodified, and otherwise `module`."""
    if can_use_cpu_kernels(module, input) and is_unmodified(module):
        return create_accelerated_view(module)
    return module


def run_accelerated(module: nn.Module, input: Tensor) -> Tensor:
    """Return `module(input)`, computed with the faster kernels if `module` is unmodified."""
    return accelerate_module(module, input)(input)


def run_without_autocast(layer: nn.Module, input: Tensor) -> Tensor:
    """Run an output layer in the dtype of its weight: in bf16, a regression could not distinguish 2001 from 2007."""
    if not isinstance(layer, nn.Linear) or input.is_meta or not torch.is_autocast_enabled(input.device.type):
        return run_accelerated(layer, input)
    with torch.autocast(input.device.type, enabled=False):
        return run_accelerated(layer, input.to(layer.weight.dtype))


class _LinearView(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, self.weight, self.bias)


class _DropoutView(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return apply_dropout(input, self.p) if self.training else input


_VIEW_CLASSES: dict[type, type] = {nn.Linear: _LinearView, nn.Dropout: _DropoutView}


def apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`, with oneDNN where that is faster."""
    if not (
        PREFERS_ONEDNN
        and is_eager(input)
        and input.is_cpu
        and input.dtype == weight.dtype == torch.float32
        and input.shape[-1] == weight.shape[1]
        and input.numel() * weight.shape[0] >= MIN_ONEDNN_PRODUCTS
        and torch.backends.mkldnn.enabled
        and not torch.is_autocast_enabled("cpu")
    ):
        return F.linear(input, weight, bias)
    if not torch.is_grad_enabled():
        return _multiply_with_onednn(input, weight, bias)
    if input.dim() == 2:
        return _OneDnnLinear.apply(input, weight, bias)
    return _OneDnnLinear.apply(input.flatten(0, -2), weight, bias).unflatten(0, input.shape[:-1])


def _multiply_with_onednn(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    return onednn_linear(input, weight, bias, "none", [], "")


class _AutogradContext(Protocol):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _AutogradContext, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return _multiply_with_onednn(input, weight, bias)

    @staticmethod
    def backward(ctx: _AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        input, weight = ctx.saved_tensors
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        # Gradients are enabled here only for a second derivative.
        multiply = apply_linear if torch.is_grad_enabled() else _multiply_with_onednn
        return (
            multiply(grad, weight.T, None) if needs_input_grad else None,
            multiply(_transpose_matrix(grad), input.T, None) if needs_weight_grad else None,
            grad.sum(0) if needs_bias_grad else None,
        )


def _transpose_matrix(matrix: Tensor) -> Tensor:
    """Return a contiguous `matrix.T`. `channel_shuffle` is vectorized, and five times as fast as a copy."""
    channels_last = matrix.reshape(1, 1, 1, -1).contiguous().permute(0, 3, 1, 2)
    return torch.channel_shuffle(channels_last, len(matrix)).view(matrix.shape[1], len(matrix))


class _ThreadState(threading.local):
    """One generator for each thread, because setting its state is much faster than creating one."""

    def __init__(self) -> None:
        self.generator = np.random.SFC64(0)
        self.template_state = self.generator.state


_thread_state = _ThreadState()


def apply_dropout(input: Tensor, probability: float) -> Tensor:
    """Compute `F.dropout`. On the CPU, numpy draws the mask several times faster, seeded by torch's generator."""
    if not 0 < probability < 1 or not is_eager(input) or not input.is_cpu or input.dtype == torch.float64:
        return F.dropout(input, probability)
    count = input.numel()
    threshold = min(round(probability * 2**16), 2**16 - 1)
    seed = torch.randint(2**63 - 1, (4,)).numpy()
    generator = _thread_state.generator
    generator.state = {**_thread_state.template_state, "state": {"state": seed}}
    is_retained = generator.random_raw(-(-count // 4)).view(np.uint16)[:count] >= threshold
    mask = is_retained.reshape(input.shape) * np.float32(2**16 / (2**16 - threshold))
    return input * torch.as_tensor(mask, dtype=input.dtype)
