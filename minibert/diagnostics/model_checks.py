"""Comparisons of a classifier's gradients and repeated predictions on a device with padded fp32 on the CPU."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..data.batching import Batch
from ..devices import get_token_budget, use_autocast
from ..heads import BertForSequenceClassification
from ..inference.model_adapter import compute_class_logits
from ..inference.torch_backend import TorchBackend
from ..options import TrainingOptions
from ..tasks.classification.classifier import Classifier
from ..tasks.classification.problem_types import SingleLabel
from ..training.step import TrainingStep
from . import task_cases

CLASS_COUNT = 3
CALLS_BEFORE_REPLAY = 2  # a shape gets a CUDA graph when it occurs for the second time
MIN_GRADIENT_NORM = 2e-3  # the exact gradient of a key's bias is 0, so its error needs another scale


def create_training_step(
    model: BertForSequenceClassification, precision: str = "fp32", used_ids: np.ndarray | None = None
) -> TrainingStep:
    """Build the training step of `Classifier.fit` for `model`, for batches that have `targets` and `weights`.

    `used_ids` restricts the embedding update to those token IDs.
    """
    class_count = len(model.config.id2label)

    def compute_loss(module: nn.Module, batch: Batch) -> Tensor:
        logits = compute_class_logits(module, batch, class_count)
        return (SingleLabel.compute_row_losses(logits, batch["targets"]) * batch["weights"]).sum()

    token_budget = 2 * get_token_budget(model.config.hidden_size, next(model.parameters()).device)
    return TrainingStep(
        model, compute_loss, TrainingOptions(), token_budget, precision, used_ids, is_private=True, is_replayable=True
    )


def create_random_batch(lengths: list[int]) -> Batch:
    """Return a padded training batch of random token IDs, with one row for each of `lengths`."""
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {
        "input_ids": torch.randint(5, 99, mask.shape) * mask,
        "attention_mask": mask,
        "token_type_ids": torch.zeros_like(mask),
        "targets": torch.arange(len(mask)) % CLASS_COUNT,
        "weights": torch.full([len(mask)], 1 / len(mask)),
    }


def load_without_dropout(checkpoint: Path) -> BertForSequenceClassification:
    """Load `checkpoint` with both dropout probabilities set to 0, so that its gradients are deterministic."""
    return BertForSequenceClassification.from_pretrained(
        checkpoint, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )


def measure_step_error(checkpoint: Path, device: torch.device, precision: str, lengths: list[int]) -> float:
    """Return the largest relative error of the loss and gradients in a step of `fit` on rows of `lengths`.

    If the step supports CUDA graphs, the measured step is a replay.
    """
    batch = create_random_batch(lengths)
    model = load_without_dropout(checkpoint).to(device)
    training_step = create_training_step(model, precision)
    for _ in range(CALLS_BEFORE_REPLAY):
        training_step.step(create_random_batch(lengths[::-1]), 0.0)
    optimizer = training_step.optimizer
    averages = {weight: optimizer.state[index]["exp_avg"].zero_() for index, weight in enumerate(optimizer.parameters)}
    loss, norm = training_step.step(batch, 0.0)
    if training_step.may_graph and not (training_step.graphed and training_step.graphed.graphs.captured):
        raise ValueError(f"no CUDA graph was captured for a training step with lengths {lengths}")
    # AdamW's first moment was zero, so it is now a tenth of the clipped gradient.
    scale = 10 * max(float(norm) / optimizer.clip, 1)
    gradients = {name: scale * averages[weight] for name, weight in model.named_parameters()}
    return _compare_with_cpu(checkpoint, batch, loss, gradients)


def measure_backward_error(checkpoint: Path, device: torch.device, precision: str, lengths: list[int]) -> float:
    """Return the error that `measure_step_error` defines, for a direct forward and backward pass of the model."""
    batch = create_random_batch(lengths)
    model = load_without_dropout(checkpoint).to(device).train()
    inputs = {name: tensor.to(device) for name, tensor in batch.items()}
    with use_autocast(device, precision):
        loss = model(inputs["input_ids"], inputs["attention_mask"], labels=inputs["targets"]).loss
    names, weights = zip(*model.named_parameters(), strict=True)
    gradients = dict(zip(names, torch.autograd.grad(loss, weights), strict=True))
    return _compare_with_cpu(checkpoint, batch, loss, gradients)


def _compare_with_cpu(checkpoint: Path, batch: Batch, loss: Tensor, gradients: Mapping[str, Tensor]) -> float:
    model = load_without_dropout(checkpoint)
    with task_cases.use_plain_formulas():
        expected_loss = model(batch["input_ids"], batch["attention_mask"], labels=batch["targets"]).loss
    names, weights = zip(*model.named_parameters(), strict=True)
    expected_gradients = torch.autograd.grad(expected_loss, weights)
    total_norm = nn.utils.get_total_norm(expected_gradients)
    errors = [(loss.cpu() / expected_loss - 1).abs()]
    for name, expected in zip(names, expected_gradients, strict=True):
        errors.append((gradients[name].cpu() - expected).norm() / (expected.norm() + MIN_GRADIENT_NORM * total_norm))
    return float(torch.stack(errors).detach().max())


def measure_replay_error(checkpoint: Path, device: torch.device, precision: str, word_counts: list[int]) -> float:
    """Return the relative error of the logits over five batches, each with new texts of `word_counts` words."""
    generator = np.random.default_rng(0)
    batches = [
        [" ".join(generator.choice(task_cases.WORDS, count)) for count in generator.permutation(word_counts)]
        for _ in range(CALLS_BEFORE_REPLAY + 3)
    ]
    with task_cases.use_plain_formulas():
        expected = np.stack(list(map(Classifier.load(checkpoint, "cpu").decision_function, batches)))
    classifier = Classifier.load(checkpoint, device, precision)
    actual = np.stack(list(map(classifier.decision_function, batches)))
    backend = classifier._backend
    assert isinstance(backend, TorchBackend)
    graphs = backend.graphs
    if graphs and not graphs.captured:
        raise ValueError(f"no CUDA graph was captured for texts with {word_counts} words")
    return task_cases.compute_relative_error(actual, expected)


def measure_training_error_rate(checkpoint: Path, scratch_directory: Path, device: torch.device) -> float:
    """Train `checkpoint` on a separable task with the default precision and dropout, and return the error rate."""
    case = task_cases.TASK_CASES["classification"]
    trained = task_cases.train_task(case, checkpoint, scratch_directory, device, dropout=None, max_steps=40)
    logits = task_cases.predict_task(case, trained, device)[: len(task_cases.CLASSES)]
    return float(np.mean(logits.argmax(1) != task_cases.CLASSES))
