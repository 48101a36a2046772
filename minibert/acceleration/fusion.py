"""Create an optimized copy of an unmodified model. The copy does not follow later changes to the model."""

import copy
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from ..devices import HALF_DTYPES
from ..modules import BertLayer, BertModel, BertPooler
from .attention import FusedSelfAttention
from .cuda.triton_loader import FusedOutput, get_triton_kernels
from .eligibility import seal_modules
from .inference_linear import Int8Linear, PrepackedLinear, create_cast_linear
from .outliers import estimate_input_offsets
from .torch_internals import HAS_ONEDNN, has_bf16_products

LinearFactory = Callable[..., nn.Module]  # takes the layers to join, and optionally the form of a GELU to apply
ModuleT = TypeVar("ModuleT", bound=nn.Module)


class _InactiveDropout(nn.Dropout):
    """Dropout in an inference copy. Calling torch's dropout in eval mode takes 5% of the time for one short text."""

    def __call__(self, input: Tensor) -> Tensor:
        return input


def find_modules(model: nn.Module, module_class: type[ModuleT]) -> list[ModuleT]:
    return [module for module in model.modules() if isinstance(module, module_class)]


def check_finite_weights(model: nn.Module) -> None:
    """Raise before quantization, which would turn a NaN into plausible values."""
    if not all(weight.detach().sum().isfinite() for weight in model.parameters()):
        raise ValueError("the model has weights that are not finite")


def create_inference_copy(model: nn.Module, precision: str) -> nn.Module:
    """Return a copy with joined Q, K and V, and weights that are cast once. It shares all other tensors."""
    if precision == "int8":
        check_finite_weights(model)
    dtype = HALF_DTYPES.get(precision, torch.float32)
    device = next(model.parameters()).device
    uses_onednn = device.type == "cpu" and HAS_ONEDNN and bool(torch.backends.mkldnn.enabled)
    prepacks = uses_onednn and (dtype == torch.float32 or (dtype == torch.bfloat16 and has_bf16_products()))
    create_float_layer = partial(PrepackedLinear if prepacks else create_cast_linear, dtype=dtype)
    kernels = get_triton_kernels(device) if precision in HALF_DTYPES else None

    duplicate = _copy_with_shared_weights(model).eval()
    for pooler in find_modules(duplicate, BertPooler):
        if _is_replaceable(pooler.dense):
            pooler.register_module("dense", create_float_layer([pooler.dense]))
    for bert in find_modules(duplicate, BertModel):
        bert.batch_invariant = precision == "int8"  # quantization amplifies a difference in the last bit to 0.01
        create_layer: LinearFactory = create_float_layer
        if precision == "int8":
            create_layer = partial(Int8Linear, input_offsets=estimate_input_offsets(bert))
        fuse_layers(bert, create_layer, prepacks, kernels)
    for dropout in find_modules(duplicate, nn.Dropout):
        dropout.__class__ = _InactiveDropout
    seal_modules(duplicate)
    return duplicate


def create_training_copy(model: nn.Module, kernels: ModuleType) -> tuple[nn.Module, dict[Tensor, list[Tensor]]]:
    """Return a copy whose encoder has bf16 linear layers, and the original parameters that each new one joins."""
    sources: dict[Tensor, list[Tensor]] = {}

    def create_layer(layers: list[nn.Linear]) -> nn.Module:
        joined = create_cast_linear(layers, torch.bfloat16)
        joined_layers.append((joined, layers))
        return joined

    joined_layers: list[tuple[nn.Linear, list[nn.Linear]]] = []
    duplicate = _copy_with_shared_weights(model)
    for bert in find_modules(duplicate, BertModel):
        fuse_layers(bert, create_layer, False, kernels)
    for joined, layers in joined_layers:  # FusedOutput has removed some of the biases by now
        for name, parameter in joined.named_parameters():
            sources[parameter] = [getattr(layer, name) for layer in layers]
            parameter.requires_grad_(any(source.requires_grad for source in sources[parameter]))
    seal_modules(duplicate)
    return duplicate, sources


def _copy_with_shared_weights(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def _is_replaceable(module: nn.Module) -> bool:
    """Adapters, other dtypes and layers whose heads are all pruned are not replaced."""
    if type(module) is not nn.Linear or module.bias is None:
        return False
    return module.weight.dtype == torch.float32 and module.weight.numel() > 0


def fuse_layers(
    bert: BertModel, create_layer: LinearFactory, fuses_gelu: bool, kernels: ModuleType | None = None
) -> None:
    """Replace the linear layers of the encoder in place by those that `create_layer` returns."""
    bert.kernels = kernels
    layers = cast(list[BertLayer], list(bert.encoder.layer))
    for layer in layers:
        if isinstance(layer.attention.self, FusedSelfAttention):  # it is shared with an earlier layer
            continue
        is_last = layer.attention is layers[-1].attention
        _fuse_layer(layer, create_layer, fuses_gelu, is_last, kernels)


def _fuse_layer(
    layer: BertLayer, create_layer: LinearFactory, fuses_gelu: bool, is_last: bool, kernels: ModuleType | None
) -> None:
    attention = layer.attention.self
    intermediate = layer.intermediate
    projections = [attention.query, attention.key, attention.value]
    linear_layers = [*projections, intermediate.dense, layer.attention.output.dense, layer.output.dense]
    if not all(map(_is_replaceable, linear_layers)):
        return
    if is_last:
        fused = FusedSelfAttention(attention, create_layer(projections[1:]), create_layer(projections[:1]))
    else:
        fused = FusedSelfAttention(attention, create_layer(projections))
    layer.attention.register_module("self", fused)
    for owner, block in ((layer.attention, layer.attention.output), (layer, layer.output)):
        bias = block.dense.bias
        block.register_module("dense", create_layer([block.dense]))
        if kernels and type(block.LayerNorm) is nn.LayerNorm and block.LayerNorm.bias is not None:
            owner.register_module("output", FusedOutput(block.dense, bias, block.dropout, block.LayerNorm, kernels))
    activation = intermediate.intermediate_act_fn
    if fuses_gelu and isinstance(activation, nn.GELU):
        intermediate.register_module("dense", create_layer([intermediate.dense], activation.approximate))
        intermediate.intermediate_act_fn = nn.Identity()
    else:
        intermediate.register_module("dense", create_layer([intermediate.dense]))
