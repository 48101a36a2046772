"""Asynchronous copies to a device, so that the host can prepare the next batch while the device computes."""

import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 16  # in elements: CUDA's attention kernels require it for a mask's address and strides
MAX_RETAINED_BYTES = 64 * 2**20

DeferredTensor = Callable[[], Tensor]


class DeviceBatch(dict[str, Tensor]):
    """A batch on its device. `host` is the same batch on the CPU, where it can be read without synchronizing."""

    def __init__(self, host: Mapping[str, Tensor], device: torch.device) -> None:
        super().__init__(
            host if device.type == "cpu" else zip(host, upload_tensors([*host.values()], device), strict=True)
        )
        self.host = host


def get_cpu_tensor(batch: Mapping[str, Tensor], name: str) -> Tensor:
    """Return `batch[name]`, from the CPU copy if the batch has one."""
    return getattr(batch, "host", batch)[name]


def move_to_device_of(tensor: Tensor, other: Tensor) -> Tensor:
    """Return `tensor` on the device of `other`."""
    return upload_tensors([tensor], other.device)[0] if tensor.is_cpu and not other.is_cpu else tensor


def upload_tensors(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copy `tensors` to `device`, with one transfer for each dtype."""
    if device.type not in ("cuda", "mps") or any(tensor.requires_grad for tensor in tensors):
        return [tensor.to(device) for tensor in tensors]
    uploaded = list(tensors)
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        indices = [index for index, tensor in enumerate(tensors) if tensor.dtype == dtype]
        sizes = [tensors[index].numel() + -tensors[index].numel() % ALIGNMENT for index in indices]
        host_buffer = torch.empty(sum(sizes), dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
        for index, part in zip(indices, host_buffer.split_with_sizes(sizes), strict=True):
            _view_prefix(part, tensors[index]).copy_(tensors[index])
        device_buffer = host_buffer.to(device, non_blocking=True)
        if device.type == "mps":
            _mps_sources.retain_source(host_buffer)
        for index, part in zip(indices, device_buffer.split_with_sizes(sizes), strict=True):
            uploaded[index] = _view_prefix(part, tensors[index]).data  # with its own version counter
    return uploaded


def _view_prefix(part: Tensor, template: Tensor) -> Tensor:
    return part[: template.numel()].view(template.shape)


class TransferQueue:
    """Collects arrays for a device, and uploads them together when the first of them is needed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        self.uploaded_count = 0

    def add(self, array: np.ndarray) -> DeferredTensor:
        index = len(self.tensors)
        self.tensors.append(torch.from_numpy(array))
        return lambda: self._get_tensor(index)

    def _get_tensor(self, index: int) -> Tensor:
        if index >= self.uploaded_count and self.device.type != "cpu":
            self.tensors[self.uploaded_count :] = upload_tensors(self.tensors[self.uploaded_count :], self.device)
            self.uploaded_count = len(self.tensors)
        return self.tensors[index]


class _RetainedSources:
    """Keeps the sources of asynchronous copies alive, which MPS does not do (pytorch#189690)."""

    def __init__(self) -> None:
        self.sources: list[Tensor] = []
        self.byte_count = 0
        self.lock = threading.Lock()

    def retain_source(self, source: Tensor) -> None:
        with self.lock:
            self.sources.append(source)
            self.byte_count += source.nbytes + 1024
            if self.byte_count > MAX_RETAINED_BYTES:
                torch.mps.synchronize()
                self.sources = []
                self.byte_count = 0


_mps_sources = _RetainedSources()
