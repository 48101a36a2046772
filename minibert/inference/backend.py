"""The interface between a predictor and the runtime that computes its model."""

from collections.abc import Callable, Hashable, Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ..data.batching import Batch, InputSequences

BatchFunction = Callable[[nn.Module, Batch], Tensor]


class InvalidInputError(ValueError):
    """An input that cannot be predicted. The command line turns `row` into a line of the input file."""

    def __init__(self, row: int, cause: str) -> None:
        self.row = row
        self.cause = cause

    def __str__(self) -> str:
        return f"row {self.row}: {self.cause}"


class NonFiniteOutputError(InvalidInputError, FloatingPointError):
    def __init__(self, row: int, cause: str = "") -> None:
        default = "the model's output is not finite: its weights hold NaN or infinity, or a value overflowed"
        super().__init__(row, cause or default)


class Backend(Protocol):
    precision: str

    @property
    def model(self) -> nn.Module:
        """For the library's own use. Reading it does not disable the optimization."""

    @property
    def device(self) -> torch.device: ...

    def enable_optimization(self, precision: str) -> None:
        """Declares that no caller holds the model, so that an optimized copy may run in its place."""

    def disable_optimization(self) -> nn.Module:
        """Returns the model to a caller who may modify it."""

    def run_batches(
        self, sequences: InputSequences, function: BatchFunction, graph_key: Hashable = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the sequence indices and `function(model, batch)` of each batch, longest sequences first.

        A `graph_key` identifies the function, and declares that a CUDA graph may replay it.
        """


def compute_per_sequence(
    backend: Backend, sequences: InputSequences, function: BatchFunction, width: int, graph_key: Hashable = None
) -> np.ndarray:
    """Returns [sequences, width] in the order of the sequences."""
    results = np.empty((len(sequences), width), np.float32)
    for indices, outputs in backend.run_batches(sequences, function, graph_key):
        results[indices] = outputs
    return results
