"""The distillation loss on logits, and the batches that it reads. The loss on hidden states is in hidden_states.py."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from ...data.batching import Batch, InputSequences
from ...data.labels import REGRESSION, SINGLE_LABEL
from ...inference.model_adapter import compute_class_logits
from ...training.trainer import Objective
from ..classification.classifier import Classifier
from ..classification.evaluation import Split, evaluate_split
from .hidden_states import StudentWithProjections
from .transfer_set import CompressedLogits, concatenate_blocks, expand_logits

TEMPERATURE = 3.0
LABEL_WEIGHT = 2.0  # of a row's own label in the loss, relative to 1 for the teacher's logits


def create_objective(
    student: Classifier,
    wrapper: StudentWithProjections | None,  # which is then the model that is trained
    sequences: InputSequences,
    blocks: list[CompressedLogits],
    splits: Mapping[str, Split],
) -> Objective:
    """`blocks` are the teacher's logits for the sequences, whose first texts are those of the training split."""
    task = student.labels.task
    class_count = len(student.labels.classes)
    compute_row_losses = student.problem_type.compute_row_losses
    targets = splits["train"].targets
    compressed = concatenate_blocks(blocks)
    temperature = 1.0 if task == REGRESSION else TEMPERATURE
    if task == REGRESSION:  # it is learned as z-scores
        student.update_metadata(output_scale=[float(targets[:].mean()), float(targets[:].std()) or 1.0])
    mean, deviation = student.metadata.output_scale or (0.0, 1.0)

    def create_batch(indices: np.ndarray, _: np.random.Generator) -> Batch:
        text_indices = sequences.text_indices[indices]
        hard_targets = torch.from_numpy(targets[text_indices.clip(max=len(targets) - 1)])
        teacher_logits = expand_logits(compressed, indices, class_count) / temperature
        if task == REGRESSION:
            hard_targets = (hard_targets - mean) / deviation
            soft_targets = (teacher_logits[:, 0] - mean) / deviation
        else:
            soft_targets = teacher_logits.softmax(1) if task == SINGLE_LABEL else teacher_logits.sigmoid()
        return {
            **sequences.create_batch(indices),
            **(wrapper.create_targets(indices) if wrapper else {}),
            "soft_targets": soft_targets,
            "targets": hard_targets if task == SINGLE_LABEL else hard_targets.float(),
            "label_weights": torch.from_numpy(text_indices < len(targets)) * LABEL_WEIGHT,
            "weights": torch.full([len(indices)], 1 / len(indices)),
        }

    def compute_distillation_loss(model: nn.Module, batch: Batch) -> Tensor:
        """Hinton et al. (2015). The temperature's square preserves the size of the gradients."""
        logits, hidden_state_loss = model(batch) if wrapper else (compute_class_logits(model, batch, class_count), 0)
        soft_losses = compute_row_losses(logits / temperature, batch["soft_targets"]) * temperature**2
        hard_losses = compute_row_losses(logits, batch["targets"]) * batch["label_weights"]
        return ((soft_losses + hard_losses) * batch["weights"]).sum() + hidden_state_loss

    return Objective(
        row_count=len(sequences),
        create_batch=create_batch,
        compute_loss=compute_distillation_loss,
        evaluate=lambda: evaluate_split(student, splits["dev"], tunes_thresholds=True).metrics,
        dev_row_count=len(splits["dev"].examples),
        head_parameters={*wrapper.student.classifier.parameters(), *wrapper.probes.parameters()} if wrapper else None,
    )
