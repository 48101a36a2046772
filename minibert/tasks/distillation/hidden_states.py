"""Hidden-state distillation (Romero et al., 2015): a student also predicts principal components of teacher states.

The logits say little about each text, whereas these describe every token, so the same texts teach much more.
The states are "first", the final vector of [CLS], and "tokens", each token's vector at the input of a late layer.
"""

import numpy as np
import torch
from torch import Tensor, nn

from ...acceleration.device_transfer import get_cpu_tensor, move_to_device_of
from ...acceleration.eligibility import is_unmodified, register_builtin_modules
from ...acceleration.layers import create_linear
from ...acceleration.packing import select_positions
from ...data.batching import Batch, InputSequences
from ...heads import BertForSequenceClassification
from ..classification.classifier import Classifier
from .encoder_states import compute_logits_and_states
from .initialization import compute_principal_components
from .students import count_layers

COMPONENT_COUNT = 96
MAX_TOKENS = 3_000_000  # whose states are stored, at one byte for each component
STEPS_PER_DEVIATION = 24  # in int8
SAMPLE_ROWS = 512  # this and the next limit the sample from which the components are computed
SAMPLE_TOKENS = 32768
TEACHER_DEPTH = 5 / 6  # the fraction of the teacher's layers that are below its "tokens" states
LOSS_WEIGHTS = {"first": 2.0, "tokens": 4.0}  # relative to 1 for the teacher's logits

States = dict[str, Tensor]  # a tensor for "first" and one for "tokens"
Projections = dict[str, tuple[Tensor, Tensor]]  # the mean and the basis for each of them


def supports_hidden_state_distillation(teacher: Classifier) -> bool:
    model = teacher._backend.model
    return isinstance(model, BertForSequenceClassification) and is_unmodified(model)


def compute_projections(teacher: Classifier, sequences: InputSequences) -> Projections:
    stride = max(len(sequences) // SAMPLE_ROWS, int(sequences.lengths.sum()) // SAMPLE_TOKENS, 1)
    _, states = compute_teacher_outputs(teacher, sequences.take(slice(0, None, stride)))
    projections = {}
    for name, vectors in states.items():
        mean = vectors.mean(0)
        size = min(COMPONENT_COUNT, vectors.shape[1])
        basis = compute_principal_components([vectors], size) if len(vectors) > 1 else torch.eye(len(mean), size)
        deviation = ((vectors - mean) @ basis).square().mean().sqrt()
        projections[name] = mean, basis * STEPS_PER_DEVIATION / deviation.clamp(min=1e-3)
    return projections


def compute_teacher_outputs(
    teacher: Classifier, sequences: InputSequences, projections: Projections | None = None
) -> tuple[Tensor, States]:
    """Returns the logits and the states, in the order of the sequences. `projections` reduce the states to int8."""
    layer_count = count_layers(teacher)
    layer_index = min(round(TEACHER_DEPTH * layer_count), layer_count - 1)

    def compute_batch(model: nn.Module, batch: Batch) -> Tensor:
        assert isinstance(model, BertForSequenceClassification)
        logits, states = compute_logits_and_states(model, batch, layer_index)
        for name, (mean, basis) in (projections or {}).items():
            projected = (states[name] - move_to_device_of(mean, logits)) @ move_to_device_of(basis, logits)
            states[name] = projected.round().clamp(-127, 127)
        return torch.cat([part.flatten() for part in (logits, *states.values())])

    lengths = sequences.lengths
    starts = lengths.cumsum() - lengths
    size = projections["first"][1].shape[1] if projections else teacher.config.hidden_size
    dtype = np.int8 if projections else np.float32
    class_count = len(teacher.labels.classes)
    logits = np.empty((len(sequences), class_count), np.float32)
    first_states = np.empty((len(sequences), size), dtype)
    token_states = np.empty((lengths.sum(), size), dtype)
    for indices, result in teacher._backend.run_batches(sequences, compute_batch):
        batch_logits, batch_states = np.split(result, [len(indices) * class_count])
        logits[indices] = batch_logits.reshape(-1, class_count)
        token_indices, token_mask = _locate_tokens(starts, lengths, indices)
        vectors = batch_states.reshape(-1, size)
        first_states[indices] = vectors[: len(indices)]
        token_states[token_indices[token_mask]] = vectors[len(indices) :]
    states = {"first": torch.from_numpy(first_states), "tokens": torch.from_numpy(token_states)}
    return torch.from_numpy(teacher.apply_output_scale(logits)), states


def _locate_tokens(starts: np.ndarray, lengths: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns two of [rows, seq]: the index of each token among all tokens, and the mask that excludes padding."""
    positions = np.arange(lengths[indices].max())
    return starts[indices, None] + positions, positions < lengths[indices, None]


class StudentWithProjections(nn.Module):
    """A student in training, with a linear layer that predicts each of the teacher's states. Those are not saved."""

    def __init__(self, student: nn.Module, sequences: InputSequences, teacher_states: States) -> None:
        """`teacher_states` may cover only the first sequences."""
        super().__init__()
        assert isinstance(student, BertForSequenceClassification)
        self.student = student
        self.teacher_states = teacher_states
        self.lengths = sequences.lengths
        self.starts = sequences.lengths.cumsum() - sequences.lengths
        sizes = student.config.hidden_size, teacher_states["first"].shape[1]
        self.probes = nn.ModuleDict({name: create_linear(*sizes, 0.0) for name in LOSS_WEIGHTS})
        self.to(student.classifier.weight.device)

    def get_input_embeddings(self) -> nn.Module:
        return self.student.get_input_embeddings()

    def create_targets(self, indices: np.ndarray) -> Batch:
        """Returns what `forward` needs in the batch of these sequences, in addition to their tokens."""
        first_states = self.teacher_states["first"]
        token_states = self.teacher_states["tokens"]
        token_indices, token_mask = _locate_tokens(self.starts, self.lengths, indices)
        has_states = indices < len(first_states)
        return {
            "first_targets": first_states[indices * has_states],
            "first_weights": torch.from_numpy(has_states / len(indices)).float(),
            "tokens_targets": token_states[torch.from_numpy(token_indices.clip(max=len(token_states) - 1))],
            "tokens_weights": torch.from_numpy((token_mask & has_states[:, None]) / token_mask.sum()).float(),
        }

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the logits and the hidden-state loss."""
        logits, states = compute_logits_and_states(self.student, batch, self.student.config.num_hidden_layers - 1)
        losses = []
        for name, positions in (("first", None), ("tokens", get_cpu_tensor(batch, "attention_mask").bool())):
            targets = select_positions(batch[f"{name}_targets"], positions) / STEPS_PER_DEVIATION
            errors = (self.probes[name](states[name]) - targets).square().mean(1)
            losses.append(LOSS_WEIGHTS[name] * (errors * select_positions(batch[f"{name}_weights"], positions)).sum())
        return logits, losses[0] + losses[1]


register_builtin_modules(StudentWithProjections)
