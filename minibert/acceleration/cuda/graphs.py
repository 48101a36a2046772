"""CUDA graphs, which launch all kernels at once. For a small batch, the launches take longer than the computation.

A graph has fixed shapes, so each batch is padded to one of a few. The same kernels run with and without a graph.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from types import ModuleType
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from ...devices import GENERATOR_LOCK, HALF_DTYPES
from ...weights.families import get_max_tokens
from ..eligibility import is_unmodified
from ..torch_internals import clear_cublas_workspaces
from .varlen import Varlen, can_attend, plan_varlen, round_up_width

MAX_GRAPHS = 256  # each uses some memory, so further shapes run without a graph
LOCK_TIMEOUT = 0.005  # in seconds; launching each kernel takes about as long
ALIGNMENT = 16  # in bytes
_PER_TOKEN_COLUMNS = ("input_ids", "attention_mask", "token_type_ids", "labels", "weights")  # if they have 2 dimensions

Arrays = dict[str, np.ndarray]
BatchFunction = Callable[[nn.Module, "FixedShapeBatch"], Tensor]  # of the model and a batch


def supports_graphs(model: Any, precision: str, trains: bool) -> bool:
    """Return whether `model` can run in CUDA graphs. No other code may have a reference to it."""
    weight = next(model.parameters())
    if not weight.is_cuda or not hasattr(model, "base_model") or not is_unmodified(model):
        return False
    head_size = model.config.hidden_size // model.config.num_attention_heads
    return can_attend(weight.device, HALF_DTYPES.get(precision, weight.dtype), head_size, trains)


def should_capture_graph(tokens: int, budget: int) -> bool:
    """For a larger batch, the computation takes longer than the kernel launches."""
    return tokens <= min(budget // 4, 32768)


class FixedShapeBatch(dict[str, Tensor]):
    """A batch on its device, with its layout. No result may depend on the CPU copy of the batch."""

    def __init__(self, columns: Mapping[str, Tensor], kernels: ModuleType | None) -> None:
        super().__init__(columns)
        self.layout = Varlen(columns, columns["input_ids"].shape, kernels)


def pad_to_fixed_shape(batch: Mapping[str, Tensor], max_width: int) -> Arrays:
    arrays = {name: tensor.numpy() for name, tensor in batch.items()}
    row_count, width = arrays["input_ids"].shape
    fixed_width = min(round_up_width(width), max_width)
    for name, array in arrays.items():
        if name in _PER_TOKEN_COLUMNS and array.ndim == 2:
            arrays[name] = np.zeros((row_count, fixed_width), array.dtype)
            arrays[name][:, :width] = array
    return arrays | plan_varlen(arrays["attention_mask"] != 0, has_fixed_shape=True)


class _InputBuffers:
    """Arrays of fixed shapes in one block of device memory, so that one copy fills them all."""

    def __init__(self, arrays: Arrays, device: torch.device) -> None:
        sizes = [array.nbytes + -array.nbytes % ALIGNMENT for array in arrays.values()]
        self.host_buffer = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        self.device_buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=device)

        def create_views(block: Tensor) -> dict[str, Tensor]:
            parts = zip(arrays.items(), block.split_with_sizes(sizes), strict=True)
            return {name: _view_as(part, torch.from_numpy(array)) for (name, array), part in parts}

        self.arrays = {name: view.numpy() for name, view in create_views(self.host_buffer).items()}
        self.tensors = create_views(self.device_buffer)

    def fill(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            self.arrays[name][...] = array
        self.device_buffer.copy_(
            self.host_buffer, non_blocking=True
        )  # memory that is not pinned has been read when this returns


def _view_as(block: Tensor, template: Tensor) -> Tensor:
    return block[: template.nbytes].view(template.dtype).view(template.shape)


class _DeviceGraphState:
    """The state of all graphs on one device. They use one memory pool, so they must run sequentially.

    cuBLAS keeps a workspace for the capturing stream. With a pool each, one graph could outlive another's workspace.
    """

    def __init__(self, device: torch.device) -> None:
        self.capturing_stream = torch.cuda.Stream(device, priority=-1)
        self.last_stream = torch.cuda.current_stream(device)
        self.graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self.has_captured = False

    def capture(self, function: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """Capture `function`. `torch.cuda.graph` would synchronize and empty the allocator's cache."""
        graph = torch.cuda.CUDAGraph()
        other_graph = next(iter(self.graphs), None)
        if other_graph is None and self.has_captured:  # the workspace is in a pool that was freed with its last graph
            clear_cublas_workspaces()
        self.has_captured = True
        was_gc_enabled = gc.isenabled()
        self.switch_stream()  # the current stream fills the inputs
        self.switch_stream(self.capturing_stream)  # starting a capture writes the seed that the other graphs read
        gc.disable()  # freeing another graph would invalidate the capture
        try:
            with torch.cuda.stream(self.capturing_stream):
                graph.capture_begin(
                    None if other_graph is None else other_graph.pool(), capture_error_mode="thread_local"
                )
                try:
                    result = function()
                finally:
                    graph.capture_end()
        finally:
            if was_gc_enabled:
                gc.enable()
        self.graphs.add(graph)
        return graph, result

    def switch_stream(self, stream: torch.cuda.Stream | None = None) -> None:
        """Make `stream`, by default the current one, wait for all earlier work of the graphs."""
        stream = stream or torch.cuda.current_stream()
        if stream != self.last_stream:
            stream.wait_stream(self.last_stream)
            self.last_stream = stream


_get_device_state = cache(_DeviceGraphState)


class GraphCache:
    """Runs functions of a model and a batch. The second call with a shape captures a graph for it."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device = next(model.parameters()).device
        self.max_width = get_max_tokens(model.config)
        self.call_counts: dict[Hashable, int] = defaultdict(int)
        self.captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, _InputBuffers, Tensor]] = {}

    def run(self, name: Hashable, function: BatchFunction, columns: Mapping[str, Tensor]) -> Tensor:
        """Return `function(model, batch)`. `name` must identify the function and everything that it depends on."""
        arrays = pad_to_fixed_shape(columns, self.max_width)
        key = (name, torch.backends.cuda.matmul.fp32_precision, *[array.shape for array in arrays.values()])
        with torch.cuda.device(self.device), torch.inference_mode(False):
            if key in self.captured and GENERATOR_LOCK.acquire(timeout=LOCK_TIMEOUT):
                try:
                    return self._replay(key, arrays)
                finally:
                    GENERATOR_LOCK.release()
            inputs = _InputBuffers(arrays, self.device)
            inputs.fill(arrays)
            batch = FixedShapeBatch(inputs.tensors, self.model.base_model.kernels)
            result = function(self.model, batch)  # this also loads the kernels that a capture needs
            self.call_counts[key] += 1
            if self.call_counts[key] > 1 and len(self.captured) < MAX_GRAPHS and GENERATOR_LOCK.acquire(blocking=False):
                try:
                    self._capture(key, function, batch, inputs)
                finally:
                    GENERATOR_LOCK.release()
            return result

    def _replay(self, key: Hashable, arrays: Arrays) -> Tensor:
        graph, inputs, result = self.captured[key]
        _get_device_state(self.device).switch_stream()
        inputs.fill(arrays)
        graph.replay()
        return result.clone()  # the next graph may overwrite it

    def _capture(self, key: Hashable, function: BatchFunction, batch: FixedShapeBatch, inputs: _InputBuffers) -> None:
        if key in self.captured:
            return
        try:
            graph, result = _get_device_state(self.device).capture(lambda: function(self.model, batch))
        except torch.OutOfMemoryError:  # the result is already computed, so only the graph is lost
            self.call_counts[key] = -(2**62)
        else:
            self.captured[key] = graph, inputs, result
