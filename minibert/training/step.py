"""One optimizer step, for any model and loss, on one process or many."""

from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..acceleration.cuda.graphs import should_capture_graph, supports_graphs
from ..acceleration.device_transfer import DeviceBatch
from ..acceleration.eligibility import is_unmodified
from ..data.batching import Batch, split_by_token_budget
from ..devices import create_memory_error, is_out_of_memory, use_autocast
from ..options import TrainingOptions
from .distributed import DistributedContext
from .graphed_step import GraphedStep
from .optimizer import CompactEmbedding, Optimizer

# Gives the rows' part of the whole batch's loss. The batch carries weights that sum to 1 over all its rows, so any
# way of splitting it, over time or over processes, adds up to the same loss and gradients.
LossFunction = Callable[[nn.Module, Batch], Tensor]


class TrainingStep:
    """Takes over the model until `close`."""

    def __init__(
        self,
        model: Any,
        compute_loss: LossFunction,
        options: TrainingOptions,
        token_budget: int,  # a batch with more tokens takes several passes
        precision: str = "fp32",
        used_ids: np.ndarray | None = None,  # all the token ids that training will ever see, if known
        head: Set[Tensor] = frozenset(),  # the parameters that learn at head_lr
        distributed: DistributedContext | None = None,
        is_private: bool = False,  # nobody else holds the model, so nobody changes it
        is_replayable: bool = False,  # the loss runs on the device alone, and takes a FixedShapeBatch
    ) -> None:
        self.model = model.train()
        self.compute_loss = compute_loss
        self.options = options
        self.precision = precision
        self.device = next(model.parameters()).device
        self.budget = token_budget
        self.distributed = distributed or DistributedContext()
        self.compact_embedding = None
        if used_ids is not None and model.get_input_embeddings().weight.requires_grad:
            self.table = model.get_input_embeddings()
            self.compact_embedding = CompactEmbedding(self.table, used_ids)
            self._set_embeddings(self.compact_embedding)
        head_lr_ratio = options.head_lr / options.lr if options.head_lr and options.lr else 1.0
        self.optimizer = Optimizer(
            model, options.weight_decay, options.clip, head, head_lr_ratio, scales_loss=precision == "fp16"
        )
        self.optimizer.zero_grad()
        self.graphed: GraphedStep | None = None
        self.is_replayable = is_replayable
        is_simple = is_private and precision == "bf16" and self.distributed.world_size == options.accumulate == 1
        self.may_graph = is_simple and supports_graphs(model, precision, trains=True)
        self.wrapped_model = model
        if self.distributed.world_size > 1:
            may_skip = used_ids is None and not is_unmodified(model)  # a user's head may leave the pooler unused
            # Not forward_sync_buffers, which sends buffers at the start: NCCL cannot send that of CompactEmbedding.
            self.wrapped_model = DistributedDataParallel(
                model, broadcast_buffers=False, find_unused_parameters=may_skip
            )

    def _set_embeddings(self, table: torch.nn.Module) -> None:
        current = self.model.get_input_embeddings()
        for module in self.model.modules():
            for name, child in module.named_children():
                if child is current:
                    setattr(module, name, table)

    @contextmanager
    def use_complete_model(self) -> Iterator[nn.Module]:
        """Yields the model with its complete embedding table, in eval mode."""
        if self.compact_embedding:
            self._set_embeddings(self.compact_embedding.create_complete_table())
        try:
            yield self.model.eval()
        finally:
            if self.compact_embedding:
                self._set_embeddings(self.compact_embedding)
            self.model.train()

    def close(self) -> None:
        self.graphed = None
        if self.compact_embedding:
            self.table.weight = self.compact_embedding.create_complete_table().weight
            self._set_embeddings(self.table)
        self.wrapped_model = (
            self.model.eval()
        )  # DistributedDataParallel must let go of the process group before it ends

    def step(self, batch: Batch, learning_rate: float) -> tuple[Tensor, Tensor]:
        """Returns this process's part of the loss, and the gradient's norm."""
        if self.may_graph and (result := self._graphed_step(batch, learning_rate)) is not None:
            return result[0], result[1]
        while True:
            try:
                loss = self.backward(batch)
            except RuntimeError as error:  # smaller passes give the same gradients, and no weight has changed yet
                if not is_out_of_memory(error):
                    raise
                self.optimizer.zero_grad()
                tokens = min(self.budget, int(batch["attention_mask"].sum()))
                if tokens <= 1 or self.distributed.world_size > 1:  # processes cannot agree to start a step again
                    raise create_memory_error(self.device, max(tokens, batch["attention_mask"].shape[1])) from None
                self.budget = tokens // 2
            else:
                norm = self.optimizer.step(learning_rate)
                if self.graphed:
                    self.graphed.copy_weights_from_model()
                return loss, norm

    def _graphed_step(self, batch: Batch, learning_rate: float) -> Tensor | None:
        """None if the batch needs several passes, or if somebody has set a hook on all modules."""
        tokens = int(batch["attention_mask"].numpy().sum())
        if tokens > self.budget or not is_unmodified(self.model, deep=False):
            return None
        wants_graph = self.is_replayable and should_capture_graph(tokens, self.budget)
        try:
            self.graphed = self.graphed or GraphedStep(
                self.model, self.compute_loss, self.optimizer
            )  # after any resuming
            return self.graphed.step(batch, learning_rate, wants_graph)
        except torch.OutOfMemoryError:  # the plain step needs no copy and no graphs, and can make its passes smaller
            self.graphed = None
            self.may_graph = False
            return None

    def backward(self, batch: Batch) -> Tensor:
        lengths = batch["attention_mask"].sum(1).numpy()
        distributed = self.distributed
        local_rows = np.arange(distributed.rank, len(lengths), distributed.world_size)
        scale = (
            distributed.world_size if len(local_rows) else 0
        )  # DistributedDataParallel averages, and we want the sum
        if not len(local_rows):  # every process must take part, so one with no rows runs a row that counts for nothing
            local_rows = np.array([0])
        max_rows = -(-(self.options.batch_size or len(lengths)) // distributed.world_size)
        parts = [
            group[part]
            for group in np.split(local_rows, range(max_rows, len(local_rows), max_rows))
            for part in split_by_token_budget(lengths[group], self.budget)
        ]
        total = torch.zeros((), device=self.device)
        for rows in parts:
            is_whole_batch = len(rows) == len(lengths)
            part = DeviceBatch(
                batch if is_whole_batch else {name: tensor[rows] for name, tensor in batch.items()}, self.device
            )
            with self._reduce_gradients_if(rows is parts[-1]):
                with use_autocast(self.device, self.precision):
                    loss = self.compute_loss(self.wrapped_model, part)
                if scale != 1:
                    loss = loss * scale
                self.optimizer.scale_loss(loss).backward()
            total += loss.detach()
        return total / distributed.world_size

    def _reduce_gradients_if(self, is_last_pass: bool) -> AbstractContextManager[object]:
        """Return the context of one pass. The processes exchange their gradients only in the last pass of a step."""
        return nullcontext() if is_last_pass or self.wrapped_model is self.model else self.wrapped_model.no_sync()
