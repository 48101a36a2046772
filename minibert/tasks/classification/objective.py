"""The batches and the loss of a classifier."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ...data.batching import Batch, InputSequences
from ...data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelSpace
from ...inference.model_adapter import compute_class_logits
from .problem_types import PROBLEM_CLASSES, MultiLabel, Targets

CustomLoss = Callable[[Tensor, Tensor], Tensor]  # from logits and targets to a mean, or to a loss for each row


class ClassificationBatches:
    def __init__(
        self,
        task: str,
        sequences: InputSequences,
        targets: Targets,
        class_weights: np.ndarray | None,
        logit_offsets: np.ndarray | None,
    ) -> None:
        self.task = task
        self.sequences = sequences
        self.targets = targets
        self.positive_weights = class_weights if task == MULTI_LABEL else None
        self.logit_offsets = logit_offsets
        text_indices = sequences.text_indices
        self.sequence_weights = 1 / np.bincount(text_indices)[text_indices]  # a text's windows share its weight
        if class_weights is not None and task == SINGLE_LABEL:
            self.sequence_weights = self.sequence_weights * class_weights[targets[text_indices]]

    def create_batch(self, indices: np.ndarray, _: np.random.Generator) -> Batch:
        weights = self.sequence_weights[indices]
        targets = torch.from_numpy(self.targets[self.sequences.text_indices[indices]])
        batch = self.sequences.create_batch(indices)
        batch["targets"] = targets if self.task == SINGLE_LABEL else targets.float()
        batch["weights"] = torch.from_numpy(weights / weights.sum()).float()
        if self.positive_weights is not None:
            batch["positive_weights"] = torch.from_numpy(self.positive_weights).float().expand_as(targets)
        if self.logit_offsets is not None:
            batch["logit_offsets"] = torch.from_numpy(self.logit_offsets).expand(len(indices), -1)
        return batch


@dataclass(frozen=True)
class ClassificationLoss:
    label_space: LabelSpace
    smoothing: float
    custom_loss: CustomLoss | None
    target_mean: float  # a regression trains on z-scores, but a custom loss gets the labels' own units
    target_deviation: float

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = compute_class_logits(model, batch, len(self.label_space.classes))
        if "logit_offsets" in batch:
            logits = logits + batch["logit_offsets"]
        losses = self._compute_row_losses(logits, batch)
        if losses.dim() == 2:
            losses = losses.mean(1)
        return (losses * batch["weights"]).sum()

    def _compute_row_losses(self, logits: Tensor, batch: Batch) -> Tensor:
        targets = batch["targets"]
        if self.custom_loss and self.label_space.task == REGRESSION:
            return self.custom_loss(self._restore_units(logits[:, 0]), self._restore_units(targets))
        if self.custom_loss:
            return self.custom_loss(logits, targets)
        if "positive_weights" in batch:
            return MultiLabel.compute_row_losses(logits, targets, self.smoothing, batch["positive_weights"])
        return PROBLEM_CLASSES[self.label_space.task].compute_row_losses(logits, targets, self.smoothing)

    def _restore_units(self, z_scores: Tensor) -> Tensor:
        return z_scores * self.target_deviation + self.target_mean
