"""Linear layers for inference, whose weights are cast, prepacked or quantized once."""

import math
from collections.abc import Mapping, Sequence
from functools import cache, cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .cpu_kernels import MIN_ONEDNN_PRODUCTS, PREFERS_ONEDNN
from .eligibility import register_builtin_modules
from .torch_internals import int8_linear, int8_prepack, onednn_linear, onednn_prepack, quantize_rows

MAX_PREPACKED_ROWS = 256  # without AVX-512, prepacked weights are faster only up to this row count
IS_UNPACKED_RESULT_IDENTICAL = torch.__version__ >= "2.13"  # in 2.11, unpacked weights round differently

Layers = Sequence[nn.Linear]  # layers that have the same input, and whose outputs are concatenated
InputOffsets = Mapping[nn.Module, Tensor]  # see outliers.py


def concatenate_linear_weights(layers: Layers, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """Return the weight and bias that compute the concatenated outputs of `layers`."""
    weights = [layer.weight.detach().to(dtype) for layer in layers]
    biases = [layer.bias.detach().to(dtype) for layer in layers]
    return (weights[0], biases[0]) if len(layers) == 1 else (torch.cat(weights), torch.cat(biases))


def fold_input_offset(layers: Layers, input_offsets: InputOffsets | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the weight and bias of `layers` for an input from which their offset is subtracted, and that offset."""
    weight, bias = concatenate_linear_weights(layers)
    offset = (input_offsets or {}).get(layers[0])
    if offset is not None:
        bias = bias + (weight * offset).sum(1)
    return weight, bias, offset


class PrepackedLinear(nn.Module):
    """An fp32 or bf16 layer. With `gelu` ("none" for erf, or "tanh"), the activation is fused into the product.

    Packing takes as long as several calls, so in fp32 it is deferred to the second call. The result is identical.
    """

    def __init__(self, layers: Layers, gelu: str | None = None, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.layers = tuple(layers)
        self.gelu = gelu
        self.dtype = dtype
        self.should_pack = dtype != torch.float32 or not IS_UNPACKED_RESULT_IDENTICAL
        self.post_operation: tuple[str, list[float], str] = ("gelu", [], gelu) if gelu else ("none", [], "")
        # The range of input sizes for which oneDNN is faster.
        in_features = layers[0].in_features
        out_features = sum(layer.out_features for layer in layers)
        self.min_input_size = (
            0 if in_features * out_features >= MIN_ONEDNN_PRODUCTS // 4 else MIN_ONEDNN_PRODUCTS // out_features
        )
        self.max_input_size = math.inf if PREFERS_ONEDNN else MAX_PREPACKED_ROWS * in_features

    @cached_property
    def unpacked_weights(self) -> tuple[Tensor, Tensor]:
        return concatenate_linear_weights(self.layers, self.dtype)

    @cached_property
    def packed_weights(self) -> tuple[Tensor, Tensor]:
        weight, bias = concatenate_linear_weights(self.layers, self.dtype)
        return onednn_prepack(weight, 64), bias

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype != self.dtype:
            input = input.to(self.dtype)
        if not (self.min_input_size <= input.numel() <= self.max_input_size and torch.backends.mkldnn.enabled):
            product = F.linear(input, *self.unpacked_weights)
            return F.gelu(product, approximate=self.gelu) if self.gelu else product
        if input.numel() == input.shape[-1]:  # packing would only change the rounding of a single row
            return onednn_linear(input, *self.unpacked_weights, *self.post_operation)
        if self.should_pack:
            return onednn_linear(input, *self.packed_weights, *self.post_operation)
        self.should_pack = True
        products = [onednn_linear(input, layer.weight, layer.bias, *self.post_operation) for layer in self.layers]
        return torch.cat(products, -1)


class Int8Linear(nn.Module):
    """An int8 layer with a scale for each output channel and each token, so that it is batch-invariant.

    A token is stored as `step * codes + offset`, so its product is `step * (codes @ weights) + offset * sum(weights)`.
    Weights get `levels` steps on each side of 0: by default, as many as this CPU can multiply.
    """

    def __init__(
        self,
        layers: Layers,
        gelu: str | None = None,
        levels: int | None = None,
        input_offsets: InputOffsets | None = None,
    ) -> None:
        super().__init__()
        weight, self.bias, self.input_offset = fold_input_offset(layers, input_offsets)
        self.padding = -weight.shape[1] % 4  # so that a row of bytes can also be read as floats
        self.row_part_sizes = ((weight.shape[1] + self.padding) // 4, 1, 1)  # in floats: codes, step and offset
        weight = F.pad(weight, (0, self.padding + 8))  # zeros for the padding and the two floats
        self.scales = weight.abs().amax(1).clamp(min=1e-12) / (levels or _detect_weight_levels())
        codes = weight.div_(self.scales[:, None]).round_()
        self.packed_weights = int8_prepack(codes.to(torch.int8), None)
        self.sums = codes.sum(1) * self.scales
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.gelu = gelu

    def forward(self, input: Tensor) -> Tensor:
        if self.input_offset is not None:
            input = input - self.input_offset
        rows = quantize_rows(F.pad(input, (0, self.padding)) if self.padding else input)
        _, step, offset = rows.view(torch.float32).split_with_sizes(self.row_part_sizes, -1)
        product = self.product(rows)
        torch.addcmul(self.bias, product, step, out=product).addcmul_(offset, self.sums)
        return F.gelu(product, approximate=self.gelu, out=product) if self.gelu else product  # type: ignore[call-arg]

    def product(self, rows: Tensor) -> Tensor:
        return int8_linear(
            rows,
            1.0,
            0,
            self.packed_weights,
            self.scales,
            self.zero_points,
            None,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )


@cache
def _detect_weight_levels() -> int:
    """Return 127, or 63 on a CPU without VNNI, where the sum of two full-range products saturates."""
    ones = _wrap_weights(torch.ones(64, 256), torch.zeros(64))
    ramp = torch.arange(256.0).expand(64, 256)
    for levels in (127, 63):
        try:
            if torch.allclose(Int8Linear([ones], levels=levels)(ramp), ramp[0].sum()):
                return levels
        except (RuntimeError, TypeError):  # the kernel fails, or is missing
            break
    raise ValueError("this build of torch has no working int8 kernel for this CPU: use `precision='fp32'`")


def create_cast_linear(layers: Layers, dtype: torch.dtype = torch.float32) -> nn.Linear:
    """Join `layers` into an `nn.Linear` in `dtype`. Autocast would cast the weights in every call."""
    return _wrap_weights(*concatenate_linear_weights(layers, dtype))


def _wrap_weights(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight = nn.Parameter(weight)
    layer.bias = nn.Parameter(bias)
    return layer


register_builtin_modules(PrepackedLinear, Int8Linear)
