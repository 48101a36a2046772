"""Runs a torch module on batches of sequences of similar length, under a token budget."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..acceleration.cuda.graphs import GraphCache, should_capture_graph, supports_graphs
from ..acceleration.device_transfer import DeviceBatch
from ..acceleration.eligibility import is_unmodified
from ..acceleration.fusion import create_inference_copy
from ..data.batching import Batch, InputSequences, create_even_batches
from ..devices import (
    create_memory_error,
    get_token_budget,
    is_out_of_memory,
    release_freed_memory,
    translate_memory_errors,
    use_autocast,
)
from .backend import BatchFunction, NonFiniteOutputError
from .model_adapter import get_config

QUEUED_BATCH_COUNT = 8  # that a GPU gets before the host waits for their results
MIN_TOKENS_TO_RELEASE_MEMORY = 20_000  # enough work to hide the cost of releasing it
_MODE_LOCK = threading.RLock()


class TorchBackend:
    """A Backend. While no caller holds the model, an optimized copy runs; otherwise the model itself does."""

    def __init__(self, model: nn.Module, precision: str) -> None:
        self.model = model
        self.precision = precision
        self.is_optimized = False
        self.optimized_copy: nn.Module | None = None
        self.graphs: GraphCache | None = None  # of the optimized copy

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"optimized_copy": None, "graphs": None}

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def enable_optimization(self, precision: str) -> None:
        if precision == "int8" and not is_unmodified(self.model):
            raise ValueError("int8 is for minibert's own BERT classes, without hooks or edits: use `precision='fp32'`")
        self.precision = precision
        self.is_optimized = True
        self.model.eval()

    def disable_optimization(self) -> nn.Module:
        if self.precision == "int8":
            raise AttributeError("an int8 predictor cannot follow changes to its model: use .snapshot('fp32').model")
        self.is_optimized = False
        self.optimized_copy = None
        self.graphs = None
        return self.model

    def run_batches(
        self, sequences: InputSequences, function: BatchFunction, graph_key: Hashable = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        device = self.device
        model = self._select_model(device)
        token_budget = get_token_budget(get_config(self.model).hidden_size, device)
        token_count = int(sequences.lengths.sum())
        graphs = self.graphs
        if graphs and graphs.model is model and graph_key and should_capture_graph(token_count, token_budget):
            run_batch = partial(graphs.run, graph_key, partial(self._run_in_inference_mode, function, device))
        else:
            run_batch = partial(self._run_eagerly, function, device, model)

        def try_batch(indices: np.ndarray) -> Tensor | None:
            try:
                return run_batch(sequences.create_batch(indices))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                return None

        pending = create_even_batches(sequences.lengths, token_budget)[::-1]
        while pending:
            batch_count = min(len(pending), 1 if device.type == "cpu" else QUEUED_BATCH_COUNT)
            queued = [pending.pop() for _ in range(batch_count)]
            outputs = list(map(try_batch, queued))
            for indices, output in zip(queued, outputs, strict=True):
                if output is not None and np.isfinite(result := output.cpu().numpy()).all():
                    yield indices, result
                elif len(indices) > 1:  # the halves need less memory, and show which sequence is at fault
                    pending += np.array_split(indices, 2)[::-1]
                elif output is None:
                    raise create_memory_error(device, int(sequences.lengths[indices[0]]))
                else:
                    raise NonFiniteOutputError(int(sequences.text_indices[indices[0]]))
        if token_count > MIN_TOKENS_TO_RELEASE_MEMORY:
            release_freed_memory(device)

    def _select_model(self, device: torch.device) -> nn.Module:
        """Creates the optimized copy on first use."""
        if self.is_optimized and self.optimized_copy is None and is_unmodified(self.model):
            with translate_memory_errors(device), _disable_autocast(device):
                new_copy = create_inference_copy(self.model, self.precision)
            self.graphs = GraphCache(new_copy) if supports_graphs(self.model, self.precision, False) else None
            self.optimized_copy = new_copy
        optimized_copy = self.optimized_copy
        if self.is_optimized and optimized_copy is not None and is_unmodified(optimized_copy):
            return optimized_copy
        return self.model

    def _run_eagerly(self, function: BatchFunction, device: torch.device, model: nn.Module, batch: Batch) -> Tensor:
        if self.is_optimized:
            return self._run_in_inference_mode(function, device, model, DeviceBatch(batch, device))
        # Not inference mode: a tensor that the caller's module or hook stored there could not be used in training.
        with use_eval_mode(model), torch.no_grad(), use_autocast(device, self.precision):
            return function(model, DeviceBatch(batch, device)).float()

    def _run_in_inference_mode(
        self, function: BatchFunction, device: torch.device, model: nn.Module, batch: Batch
    ) -> Tensor:
        with torch.inference_mode(), _disable_autocast(device), use_autocast(device, self.precision):
            return function(model, batch).float()


def _disable_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Puts the model in eval mode temporarily. The lock keeps other threads from recording that temporary mode."""
    with _MODE_LOCK:
        if training_modules := [module for module in model.modules() if module.training]:
            try:
                model.eval()
                yield
            finally:
                for module in training_modules:
                    module.training = True
            return
    yield
