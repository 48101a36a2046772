"""All uses of torch's private interface. Each is probed once, and has a fallback for when it is missing."""

import platform
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def _probe_attribute(path: str, owner: object = torch) -> Any:
    try:
        return attrgetter(path)(owner)
    except (AttributeError, RuntimeError):
        return None


onednn_linear = _probe_attribute("ops.mkldnn._linear_pointwise.default")
onednn_prepack = _probe_attribute("ops.mkldnn._reorder_linear_weight")
int8_linear = _probe_attribute("ops.onednn.qlinear_pointwise.default")
int8_prepack = _probe_attribute("ops.onednn.qlinear_prepack")
quantize_rows = _probe_attribute("ops.quantized.embedding_bag_byte_prepack.default")  # returns uint8
# torch's public variable-length attention has no dropout, and no fp32.
flash_attention = _probe_attribute("ops.aten._flash_attention_forward.default")
efficient_attention = _probe_attribute("ops.aten._efficient_attention_forward.default")
add_to_each = _probe_attribute("_foreach_add_") or (lambda tensors, value: [tensor.add_(value) for tensor in tensors])
_compute_norms = _probe_attribute("_foreach_norm")
clear_cublas_workspaces = _probe_attribute("_C._cuda_clearCublasWorkspaces") or (lambda: None)
# On Arm, oneDNN has had only slow reference kernels for fused layers, which torch's own compiler avoids too.
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
HAS_ONEDNN = _IS_X86 and torch.backends.mkldnn.is_available() and None not in (onednn_linear, onednn_prepack)
has_bf16_products = (HAS_ONEDNN and _probe_attribute("ops.mkldnn._is_mkldnn_bf16_supported")) or (lambda: False)
_get_cpu_capabilities: Callable[[], dict[str, object]] = _probe_attribute("cpu.get_capabilities") or dict

_is_in_torch_func = _probe_attribute("_C._are_functorch_transforms_active") or (lambda: True)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [_probe_attribute(f"nn.modules.module._global{name}") for name in _HOOKS]
_HAS_MODULE_INTERNALS = None not in [
    *_GLOBAL_HOOKS,
    *(_probe_attribute(name, nn.Module()) for name in (*_HOOKS, "_modules")),
]


def has_bf16_instructions() -> bool:
    """Return whether bf16 is native. With only AVX-512, oneDNN emulates it."""
    return has_bf16_products() and any(_get_cpu_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def compute_total_norm(tensors: list[Tensor]) -> Tensor:
    """Compute the norm in fp32. torch's public function computes the norm of bf16 tensors in bf16."""
    if not (_compute_norms and any(tensor.dtype == torch.bfloat16 for tensor in tensors)):
        return nn.utils.get_total_norm(tensors)
    dtypes = dict.fromkeys(tensor.dtype for tensor in tensors)
    groups = [[tensor for tensor in tensors if tensor.dtype == dtype] for dtype in dtypes]
    return torch.stack([norm for group in groups for norm in _compute_norms(group, 2, dtype=torch.float32)]).norm()


def is_eager(tensor: Tensor) -> bool:
    """Return False under compilation, export, tracing and torch.func, which need standard operators."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return type(tensor) is Tensor and not tensor.is_meta and not _is_in_torch_func()


def may_have_global_hooks() -> bool:
    """Also return True if the three functions below cannot work, so call this first."""
    return not _HAS_MODULE_INTERNALS or any(len(hooks) for hooks in _GLOBAL_HOOKS)


def has_hooks(module: nn.Module) -> bool:
    if module._forward_hooks or module._forward_pre_hooks:
        return True
    return bool(module._backward_hooks or module._backward_pre_hooks)


def get_named_children(module: nn.Module) -> Iterable[tuple[str, nn.Module | None]]:
    return module._modules.items()  # several times as fast as the public method


def create_module_view(module: ModuleT, children: Mapping[str, nn.Module], view_class: type | None = None) -> ModuleT:
    """Return a shallow copy of `module` in which `children` are replaced, optionally as an instance of a subclass."""
    view: ModuleT = object.__new__(view_class or type(module))
    attributes = view.__dict__
    attributes.update(module.__dict__)
    if children:
        attributes["_modules"] = {**module._modules, **children}
        attributes.update(children)  # plain attributes are faster to look up, and a sealed module has them too
    return view


def unwrap_compiled(module: nn.Module) -> nn.Module:
    """Return the module that was passed to torch.compile."""
    return getattr(module, "_orig_mod", module)


def register_dict_class(dict_class: type) -> None:
    """Let torch.export and torch.func flatten a subclass of dict."""
    pytree = _probe_attribute("utils._pytree")
    if _probe_attribute("register_pytree_node", pytree) and _probe_attribute("MappingKey", pytree):
        pytree.register_pytree_node(
            dict_class,
            lambda output: (list(output.values()), list(output)),
            lambda values, names: dict_class(zip(names, values, strict=True)),
            serialized_type_name=f"{dict_class.__module__}.{dict_class.__qualname__}",
            flatten_with_keys_fn=lambda output: (
                [(pytree.MappingKey(name), output[name]) for name in output],
                list(output),
            ),
        )
