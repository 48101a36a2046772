"""Compare TrainingStep with a plain PyTorch training loop."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from minibert import BertForSequenceClassification
from minibert.data.batching import TokenizedTexts
from minibert.options import TrainingOptions
from minibert.training.optimizer import compute_lr_factor
from minibert.training.pipeline import find_used_ids
from minibert.training.step import TrainingStep
from tests.support.helpers import TOY, assert_close, compute_classification_loss
from tests.support.training import LABELS, TEXTS


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-6)])
def test_step_matches_torch_adamw(tokenizer, dtype, tolerance):
    """Cover gradient clipping, weight decay, the schedule and the deferred decay of unused embedding rows."""
    model = BertForSequenceClassification.from_pretrained(TOY, dtype=dtype)
    reference = BertForSequenceClassification.from_pretrained(TOY, dtype=dtype)
    tokens = TokenizedTexts.from_texts(tokenizer, TEXTS)
    targets = torch.tensor([label == "pos" for label in LABELS]).long()
    options = TrainingOptions(weight_decay=0.5, clip=0.3)
    used_ids = find_used_ids(tokens, tokenizer)
    training_step = TrainingStep(model, compute_classification_loss, options, 10_000, used_ids=used_ids)
    model.eval()
    matrices = [parameter for parameter in reference.parameters() if parameter.dim() > 1]
    vectors = [parameter for parameter in reference.parameters() if parameter.dim() == 1]
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, eps=1e-6)
    expected_factors = [0.5, 1, 1, 7 / 8, 6 / 8, 5 / 8, 4 / 8, 3 / 8, 2 / 8, 1 / 8]

    for step, indices in enumerate(np.arange(80).reshape(10, 8)):
        batch = tokens.create_sequences(tokenizer, 64).create_batch(indices)
        loss_inputs = {"targets": targets[indices], "weights": torch.full([8], 1 / 8)}
        training_step.step(batch | loss_inputs, 1e-2 * compute_lr_factor(step, 10, 0.2))
        reference(**batch, labels=targets[indices], layout="padded").loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.3)
        for group in optimizer.param_groups:
            group["lr"] = 1e-2 * expected_factors[step]
        optimizer.step()
        optimizer.zero_grad()
    training_step.close()

    for name, expected in reference.named_parameters():
        # The exact gradient of the key bias is 0, so in fp32 Adam amplifies rounding errors.
        if dtype == torch.float64 or not name.endswith("key.bias"):
            assert_close(model.get_parameter(name), expected, tolerance)


@pytest.mark.parametrize("row_count", [8, 5])
def test_gradient_accumulation_matches_one_large_batch(tokenizer, row_count):
    model = BertForSequenceClassification.from_pretrained(TOY)
    reference = BertForSequenceClassification.from_pretrained(TOY)
    batch = (
        TokenizedTexts.from_texts(tokenizer, TEXTS).create_sequences(tokenizer, 64).create_batch(np.arange(row_count))
    )
    targets = torch.arange(row_count) % 3
    class_weights = torch.tensor([1.0, 5.0, 2.0])
    micro_batches = []

    def compute_loss(module, micro_batch):
        micro_batches.append(micro_batch)
        return compute_classification_loss(module, micro_batch)

    training_step = TrainingStep(model, compute_loss, TrainingOptions(batch_size=2, accumulate=4), 10_000)
    model.eval()
    row_weights = class_weights[targets] / class_weights[targets].sum()
    loss = training_step.backward(batch | {"targets": targets, "weights": row_weights})
    training_step.close()
    expected_loss = F.cross_entropy(reference(**batch).logits, targets, class_weights)
    expected_loss.backward()

    assert_close(loss, expected_loss, 1e-6)
    assert len(micro_batches) == (row_count + 1) // 2
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(actual.grad, expected.grad, 1e-6)
