"""Select the device and the precision, and handle out-of-memory errors."""

import ctypes
import os
import platform
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from .acceleration.torch_internals import has_bf16_instructions
from .options import PRECISIONS

HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
FAST_CUDA_VARIABLE = "MINIBERT_FAST_CUDA"
MIN_BF16_WIDTH = 768
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# Only CUDA's allocator has an error class. These are the messages of MPS, cuBLAS, and the CPU on Unix and on Windows.
_OUT_OF_MEMORY_PATTERN = re.compile(
    "out of memory|Invalid buffer size|_ALLOC_FAILED|can't allocate memory|not enough memory"
)
# Threads share torch's random generators, which a training step seeds, and which capturing a CUDA graph blocks.
GENERATOR_LOCK = threading.RLock()
# Parameters of mallopt, from malloc.h.
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def is_fast_cuda_enabled() -> bool:
    """Return whether variable-length attention, the Triton kernels and CUDA graphs may run. See docs/gpu.md."""
    return os.environ.get(FAST_CUDA_VARIABLE) == "1"


def select_device(name: str | torch.device = "auto") -> torch.device:
    """Resolve `name`. "auto" prefers CUDA, then MPS, then the CPU. Under torchrun, each process gets its own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if str(name) == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"the device {name!r} is not available: {str(error).splitlines()[0]:.150}") from error


def select_precision(name: str, device: torch.device) -> str:
    """Resolve the precision for prediction. "auto" is fp32, so that every device gives the same results."""
    if name not in PRECISIONS:
        raise ValueError(f"`precision` must be one of {', '.join(PRECISIONS)}, not {name!r}")
    if name == "int8" and device.type != "cpu":
        raise ValueError("int8 runs on the CPU only: pass `device='cpu'`")
    return "fp32" if name == "auto" else name


def select_training_precision(name: str, device: torch.device, bert_width: int = 0) -> str:
    """Resolve the precision for training. On CUDA, "auto" is bf16 if supported, and otherwise fp16, as on a T4.

    On a CPU with bf16 instructions, it is bf16 if `bert_width`, the hidden size of an unmodified BERT, is large enough
    for the faster products to outweigh the casts.
    """
    if name == "auto" and device.type == "cpu" and bert_width >= MIN_BF16_WIDTH:
        return "bf16" if torch.backends.mkldnn.enabled and has_bf16_instructions() else "fp32"
    if name == "fp16" and device.type == "mps":
        raise ValueError("MPS cannot skip a step that overflows in fp16: train with `precision='fp32'`")
    if name != "auto" or device.type != "cuda":
        return select_precision(name, device)
    with (
        torch.cuda.device(device) if torch.cuda.device_count() > 1 else nullcontext()
    ):  # the query is for the current GPU
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
    return "fp16" if torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"


def use_autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    dtype = HALF_DTYPES.get(precision)
    return torch.autocast(device.type, dtype, cache_enabled=False) if dtype else nullcontext()


def get_token_budget(hidden_size: int, device: torch.device) -> int:
    """Return the token count of one forward pass in prediction. Training uses twice as many.

    A CPU is fastest when activations fit in its cache, and a GPU with large batches. On MPS, BERT-base must train
    on a Mac with 8 GB: its weights and their state take 1.8 GB, and 2,048 tokens of the longest texts 2.6 GB.
    """
    base_budget = 1024 if device.type in ("cpu", "mps") else 16384
    return 1 << (base_budget * 768 // max(hidden_size, 128)).bit_length() - 1


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))
    )


@contextmanager
def translate_memory_errors(device: torch.device) -> Iterator[None]:
    """Raise MemoryError for allocations that a smaller batch cannot reduce: weights, gradients and optimizer state."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        advice = "close other programs, or choose a smaller model" + (
            " or `device='cpu'`" if device.type != "cpu" else ""
        )
        raise MemoryError(f"{device} has too little memory for this model: {advice}") from error


def create_memory_error(device: torch.device, tokens: int) -> MemoryError:
    return MemoryError(f"{device} ran out of memory on a pass of {tokens:,} tokens: lower `max_length` or `batch_size`")


def tune_allocator() -> None:
    """Make glibc reuse freed memory. By default it unmaps large blocks, which causes page faults in every step.

    This affects the entire process, so only commands and worker processes call it.
    """
    if GLIBC:
        GLIBC.mallopt(_M_MXFAST, 0)  # otherwise each large allocation first merges the small blocks that oneDNN freed
        GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        GLIBC.mallopt(_M_MMAP_MAX, 0)


def release_freed_memory(device: torch.device) -> None:
    """Return unused memory to the system: oneDNN fragments the heap, and MPS caches buffers of each shape."""
    if device.type == "cpu" and GLIBC:
        GLIBC.malloc_trim(0)
    if device.type == "mps" and torch.backends.mps.is_available():
        torch.mps.empty_cache()
