"""The training step for a loss that compares the texts of a batch with each other.

Such a loss is not a sum over rows, so passes and processes cannot compute their parts independently. The step first
computes all vectors, then the gradient of the loss with respect to them, and then propagates that gradient through each
pass (Gao et al., 2021). The result is the gradient of the whole batch, with the memory of one pass.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ...acceleration.device_transfer import DeviceBatch, move_to_device_of
from ...data.batching import MODEL_INPUTS, Batch, split_by_token_budget
from ...devices import use_autocast
from ...training.process_state import use_seed
from ...training.step import TrainingStep


@dataclass(frozen=True)
class ContrastiveLoss:
    """A loss function in two stages. The model inputs of a batch have a row for each text."""

    encode_texts: Callable[[nn.Module, Batch], Tensor]  # returns [texts, size] in fp32
    compare_vectors: Callable[[Tensor, Batch], Tensor]  # takes all vectors, and the other tensors of the batch

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        vectors = self.encode_texts(model, batch)
        with torch.autocast(vectors.device.type, enabled=False):
            return self.compare_vectors(vectors, batch)


class ContrastiveStep(TrainingStep):
    compute_loss: ContrastiveLoss

    def backward(self, batch: Batch) -> Tensor:
        lengths = batch["attention_mask"].sum(1).numpy()
        distributed = self.distributed
        local_rows = (-lengths).argsort(kind="stable")[distributed.rank :: distributed.world_size]
        has_rows = len(local_rows) > 0
        if not has_rows:  # every process must take part, so this one runs a row whose weight is 0
            local_rows = np.array([0])
        first_pass, *other_passes = [
            group[part]
            for group in np.array_split(local_rows, min(self.options.accumulate, len(local_rows)))
            for part in split_by_token_budget(lengths[group], self.budget)
        ]

        # The other passes run twice, with the same dropout. The first pass keeps its activations.
        seeds = torch.randint(2**62, (len(other_passes),)).tolist()
        other_vectors = []
        for rows, seed in zip(other_passes, seeds, strict=True):
            with use_seed(seed, self.device), torch.no_grad():
                other_vectors.append(self._encode_rows(self.model, batch, rows))
        with self._reduce_gradients_if(not other_passes):
            first_vectors = self._encode_rows(self.wrapped_model, batch, first_pass)
        local_vectors = torch.cat([first_vectors.detach(), *other_vectors])

        loss, gradients = self._compute_vector_gradients(batch, local_rows, local_vectors, has_rows)
        first_gradient, *other_gradients = gradients.split_with_sizes([len(first_pass), *map(len, other_passes)])
        first_vectors.backward(first_gradient)
        for rows, seed, gradient in zip(other_passes, seeds, other_gradients, strict=True):
            with use_seed(seed, self.device), self._reduce_gradients_if(rows is other_passes[-1]):
                self._encode_rows(self.wrapped_model, batch, rows).backward(gradient)
        return loss / distributed.world_size

    def _encode_rows(self, model: nn.Module, batch: Batch, rows: np.ndarray) -> Tensor:
        """`rows` starts with the longest text."""
        length = int(batch["attention_mask"][rows[0]].sum())
        inputs = DeviceBatch({name: batch[name][rows, :length] for name in MODEL_INPUTS}, self.device)
        with use_autocast(self.device, self.precision):
            return self.compute_loss.encode_texts(model, inputs)

    def _compute_vector_gradients(
        self, batch: Batch, local_rows: np.ndarray, local_vectors: Tensor, has_rows: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the loss of the whole batch, and its gradient with respect to `local_vectors`."""
        indices = move_to_device_of(torch.from_numpy(local_rows.copy()), local_vectors)
        vectors = local_vectors.new_zeros(len(batch["input_ids"]), local_vectors.shape[1])
        if has_rows:
            vectors.index_copy_(0, indices, local_vectors)
        vectors = self.distributed.all_reduce_sum(vectors).requires_grad_()
        targets = DeviceBatch({name: batch[name] for name in batch if name not in MODEL_INPUTS}, self.device)
        loss = self.compute_loss.compare_vectors(vectors, targets)
        scale = self.distributed.world_size if has_rows else 0  # DistributedDataParallel averages the gradients
        (gradients,) = torch.autograd.grad(self.optimizer.scale_loss(loss * scale), vectors)
        return loss.detach(), gradients.index_select(0, indices)
