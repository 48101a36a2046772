"""A fake GPU for a CPU build of torch, which enforces the tensor placement rules of CUDA or MPS.

    with use_fake_device("cuda") as device, OperatorCounter() as operators:
        Classifier.load(directory, device="cuda").predict(texts)
    device.syncs        # points where the host would wait for the device, by source line
    operators.counts    # kernels that would be launched, by name

It raises on mixed devices, on `.numpy()` of a device tensor and on float64 under MPS. It does not model real
kernels, memory or time, drops attention dropout, and does not check placement inside backward. Its CUDA graphs
run their function again, and raise if that waits for the device or uploads anything.
"""

import contextlib
import sys
import weakref
from collections import Counter
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SYNCHRONIZING_METHODS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal"}
MIXED_DEVICE_FUNCTIONS = {
    "copy_",
    "__getitem__",
    "__setitem__",
    "_has_compatible_shallow_copy_type",
    "__set__",
    "lstm",
    "gru",
}


def is_on_device(tensor):
    with torch._C.DisableTorchFunction():
        has_storage = isinstance(tensor, Tensor) and not (
            tensor.is_meta or tensor.is_mkldnn or tensor.is_sparse
        )  # oneDNN's packed weights have none
        return has_storage and getattr(tensor.untyped_storage(), "is_on_fake_device", False)


def mark_on_device(out):
    for tensor in tree_leaves(out):
        if isinstance(tensor, Tensor) and not tensor.is_meta:
            tensor.untyped_storage().is_on_fake_device = True
    return out


def get_caller_location():
    frame = sys._getframe(2)
    while frame and not frame.f_globals.get("__name__", "").startswith(("minibert", "transformers")):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "user"


def attend_by_rows(query, key, value, query_bounds, bounds, longest_query, longest):
    """Variable-length attention on [tokens, heads, size]. As on a GPU, a token outside every row is undefined."""
    queries = query_bounds.diff().tolist()
    keys = bounds.diff().tolist()
    assert 0 < min(queries) <= max(queries) <= longest_query
    assert 0 < min(keys) <= max(keys) <= longest
    query_rows, key_rows = (torch.arange(len(keys)).repeat_interleave(torch.tensor(n)) for n in (queries, keys))
    parts = (part.transpose(0, 1) for part in (query[: sum(queries)], key[: sum(keys)], value[: sum(keys)]))
    context = F.scaled_dot_product_attention(*parts, query_rows[:, None] == key_rows).transpose(0, 1)
    return F.pad(context, (0, 0, 0, 0, 0, len(query) - len(context)), value=float("nan")).contiguous()


class FakeGraph:
    def __init__(self, device, function):
        self.device = device
        self.function = function

    def replay(self):
        self.device.events.append(("replay", None))
        self.device.capturing = True
        try:
            self.result = self.function()
        finally:
            self.device.capturing = False

    def clone(self):
        return self.result


class FakeDevice(TorchFunctionMode):
    def __init__(self, device_type):
        super().__init__()
        self.device_type = device_type
        self.syncs = Counter()
        self.capturing = False
        self.events = []  # ("upload", source), ("attention", details) and (a layer, whether under autocast), in order

    def record_sync(self, reason):
        if self.capturing:
            raise RuntimeError(f"{reason} while a graph is being captured, at {get_caller_location()}")
        self.syncs[f"{get_caller_location()} {reason}"] += 1

    def capture(self, function):
        return (FakeGraph(self, function),) * 2

    def switch_stream(self):
        pass

    def get_device_type(self, value):
        return str(value).partition(":")[0] if isinstance(value, str | torch.device) else None

    def place_on_device(self, out):
        if self.device_type == "mps" and any(
            getattr(tensor, "dtype", None) == torch.float64 for tensor in tree_leaves(out)
        ):
            raise TypeError("MPS has no float64")
        return mark_on_device(out)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__name__
        is_source_on_device = bool(args) and is_on_device(args[0])
        if name == "__get__" and is_source_on_device:
            details = {"device": torch.device(self.device_type, 0), "is_cpu": False, f"is_{self.device_type}": True}
            if func.__self__.__name__ in details:
                return details[func.__self__.__name__]
        if name == "pin_memory":
            return args[0]
        kwargs.pop("pin_memory", None)
        if name in ("numpy", "__array__") and is_source_on_device:
            raise TypeError(f"can't convert a {self.device_type} tensor to numpy")
        if name in ("to", "cpu"):
            other = next((a for a in args[1:] if isinstance(a, Tensor)), None)
            named = [tensor for tensor in map(self.get_device_type, [*args[1:], kwargs.get("device")]) if tensor]
            is_target_on_device = (
                False
                if name == "cpu"
                else is_on_device(other)
                if other is not None
                else named[0] == self.device_type
                if named
                else is_source_on_device
            )

            def replace_device(value):
                return "cpu" if self.get_device_type(value) else value

            out = func(*map(replace_device, args), **{k: replace_device(v) for k, v in kwargs.items()})
            if is_target_on_device != is_source_on_device:
                if is_target_on_device:
                    self.events.append(("upload", weakref.ref(args[0])))
                if (is_target_on_device and self.capturing) or (
                    not kwargs.get("non_blocking") and not any(a is True for a in args[1:])
                ):
                    self.record_sync("upload" if is_target_on_device else "download")
                out = out.clone() if out.untyped_storage() is args[0].untyped_storage() else out
            return self.place_on_device(out) if is_target_on_device else out
        tensors = [tensor for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, Tensor)]
        is_target_on_device = any(map(is_on_device, tensors))
        if name == "__getitem__" and is_target_on_device and not is_source_on_device:
            raise RuntimeError("a CPU tensor was indexed by a device tensor")
        if (
            is_target_on_device
            and name not in MIXED_DEVICE_FUNCTIONS
            and any(not is_on_device(tensor) and tensor.dim() and tensor.numel() for tensor in tensors)
        ):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        if self.get_device_type(kwargs.get("device")) == self.device_type:
            kwargs["device"] = "cpu"
            is_target_on_device = True
        if is_target_on_device and name in SYNCHRONIZING_METHODS:
            self.record_sync(name)
        if is_target_on_device and name in ("new_tensor", "tensor"):
            self.record_sync("upload")
        if (
            is_source_on_device
            and name == "__getitem__"
            and any(is_on_device(tensor) and tensor.dtype == torch.bool for tensor in tensors[1:])
        ):
            self.record_sync("mask index")
        if name.startswith("_flash_attention_forward"):
            assert args[0].dtype in (torch.float16, torch.bfloat16)
            self.events.append(("varlen attention", None))
            return (mark_on_device(attend_by_rows(*args[:7])),)
        if name.startswith("_efficient_attention_forward"):
            self.events.append(("varlen attention", None))
            return (mark_on_device(attend_by_rows(*(part[0] for part in args[:3]), *args[4:8])[None]),)
        if name == "scaled_dot_product_attention" and is_target_on_device:
            bias = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            details = {"query": args[0], "mask": bias, "cudnn": torch.backends.cuda.cudnn_sdp_enabled()}
            self.events.append(("attention", details))
            return mark_on_device(
                func(*args[:3], bias, scale=kwargs.get("scale"))
            )  # without dropout: one kernel, as on CUDA
        if func is F.dropout and is_target_on_device and kwargs.get("training", True) and 0 < kwargs["p"] < 1:
            return mark_on_device(torch.native_dropout(args[0], kwargs["p"], True)[0])
        if is_target_on_device and name in ("linear", "max_pool2d", "lstm", "gru"):
            self.events.append((name, torch.is_autocast_enabled("cpu")))
        out = func(*args, **kwargs)
        return (
            self.place_on_device(out)
            if is_target_on_device and not (name in ("copy_", "__set__") and not is_source_on_device)
            else out
        )


@contextlib.contextmanager
def interpret_kernels():
    """The interpreter stores bf16 as integers, which it multiplies as such, and it truncates where a GPU rounds."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from minibert.acceleration.cuda import kernels

    def multiply(builder, left, right, *others, create_dot=InterpreterBuilder.create_dot):
        return create_dot(builder, builder.cast_impl(left, tl.float32), builder.cast_impl(right, tl.float32), *others)

    def cast(builder, source, dtype, cast_impl=InterpreterBuilder.cast_impl):
        if (source.dtype.scalar, dtype.scalar) != (tl.float32, tl.bfloat16):
            return cast_impl(builder, source, dtype)
        return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    with mock.patch.multiple(InterpreterBuilder, create_dot=multiply, cast_impl=cast):
        yield kernels


@contextlib.contextmanager
def use_fake_device(device_type, capability=(9, 0), has_triton=False):
    """With `has_triton`, the Triton kernels run in the interpreter, which needs TRITON_INTERPRET=1 and is slow."""
    device = FakeDevice(device_type)
    original_autocast = torch.autocast
    get_dtype = torch.get_autocast_dtype
    enabled = torch.is_autocast_enabled
    with contextlib.ExitStack() as stack:
        kernels = stack.enter_context(interpret_kernels()) if has_triton else None
        for target, value in {
            "torch.autocast": lambda _, *a, **k: original_autocast("cpu", *a, **k),
            "torch.is_autocast_enabled": lambda *_: enabled("cpu"),
            "torch.get_autocast_dtype": lambda _: get_dtype("cpu"),
            "torch.backends.cuda.is_flash_attention_available": lambda: True,
            "torch.backends.cudnn.is_acceptable": lambda _: False,  # a CUDA build of torch would call cuDNN
            "torch.cuda.device": contextlib.nullcontext,
            "torch.cuda.device_of": contextlib.nullcontext,
            "minibert.acceleration.cuda.triton_loader._load_kernels": lambda: kernels,
            "minibert.acceleration.cuda.graphs._get_device_state": lambda _: device,
            "torch.cuda.is_bf16_supported": lambda **_: capability >= (8, 0),
            "torch.cuda.get_device_capability": lambda *_, **__: capability,
            "torch.cuda.get_device_name": lambda *_: "pretend",
            "torch.mps.synchronize": lambda: None,
        }.items():
            stack.enter_context(mock.patch(target, value))
        yield stack.enter_context(device)


class OperatorCounter(TorchDispatchMode):
    """Counts operators, leaving out views and allocations."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        kwargs = kwargs or {}
        composite = "CompositeImplicitAutograd"
        if func.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), composite):
            with self:
                out = func.decompose(*args, **kwargs)
            if out is not NotImplemented:
                return out
        if not func.is_view and not name.startswith(("empty", "_unsafe_view", "lift", "_local_scalar", "promote")):
            self.counts[name] += 1
        return func(*args, **kwargs)
