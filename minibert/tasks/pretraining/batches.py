"""Masked batches, their loss, and the held-out metrics."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...acceleration.device_transfer import DeviceBatch, get_cpu_tensor
from ...acceleration.packing import select_positions
from ...config import IGNORE_INDEX
from ...data.batching import Batch, InputSequences, count_separators
from ...devices import get_token_budget, use_autocast
from ...filesystem.files import JsonObject
from ...inference.model_adapter import Outputs, get_config, get_token_logits, run_model
from ...options import PretrainOptions
from ...tokenization import BertTokenizer
from ...training.context import TrainingContext
from ...training.losses import compute_token_loss, create_weighted_labels
from .corpus import STARTS_WORD, Corpus
from .masking import STANDARD_MASK_RATE, Masker, sample_sentence_pairs


class MaskedBatches:
    """Turns `passages` of `corpus` into batches, in which a fraction `options.mask_rate` of the tokens is masked."""

    def __init__(
        self, corpus: Corpus, passages: np.ndarray, tokenizer: BertTokenizer, options: PretrainOptions
    ) -> None:
        self.corpus = corpus
        self.passages = passages
        self.tokenizer = tokenizer
        self.options = options
        self.masker = Masker(tokenizer, options.mask_rate or STANDARD_MASK_RATE)

    def create_batch(self, indices: np.ndarray, generator: np.random.Generator) -> Batch:
        passages = self.passages[indices]
        pair_targets = {}
        if self.options.next_sentence:
            starts, lengths, is_replaced = sample_sentence_pairs(self.corpus, passages, self.passages, generator)
            pair_targets["replaced"] = torch.from_numpy(is_replaced)
            pair_targets["pair_weights"] = torch.full([len(indices)], 1 / len(indices))
        else:
            starts = passages[:, :1] * [1, 0]
            lengths = passages[:, 1:2] * [1, 0]
        separator_count = count_separators(self.tokenizer, self.options.next_sentence)
        rows = np.arange(len(indices))
        sequences = InputSequences(self.corpus.ids, starts, lengths, separator_count, rows, self.tokenizer)
        batch = sequences.create_batch(rows)
        starts_word = (
            self.corpus.flags[sequences.get_source_indices(rows)] & STARTS_WORD > 0 if self.options.whole_word else None
        )
        inputs, labels = self.masker(batch["input_ids"].numpy(), generator, starts_word)
        return batch | {"input_ids": torch.from_numpy(inputs)} | create_weighted_labels(labels) | pair_targets

    def evaluate(self, model: nn.Module, context: TrainingContext) -> JsonObject:
        """Uses the same masks every time. `loss` is that of the masked tokens alone."""
        row_count = len(self.passages)
        token_budget = get_token_budget(get_config(model).hidden_size, context.device)
        batch_size = max(token_budget // int(self.passages[:, 1].max() + 2), 1)
        generator = np.random.default_rng(0)
        totals = np.zeros(4)
        for indices in np.split(np.arange(row_count), range(batch_size, row_count, batch_size)):
            batch = DeviceBatch(self.create_batch(indices, generator), context.device)
            with torch.no_grad(), use_autocast(context.device, context.prediction_precision):
                outputs, positions = _run_on_masked_positions(model.eval(), batch)
            token_logits = get_token_logits(outputs)
            labels = select_positions(batch["labels"], positions)
            loss = F.cross_entropy(token_logits.float(), labels, reduction="sum")
            correct_tokens = (token_logits.argmax(1) == labels).sum()
            correct_pairs = torch.zeros_like(correct_tokens)
            if "replaced" in batch:
                correct_pairs = (outputs["seq_relationship_logits"].argmax(1) == batch["replaced"]).sum()
            totals += len(labels), *torch.stack([loss, correct_tokens, correct_pairs]).tolist()
        masked_count, loss_sum, correct_token_count, correct_pair_count = totals.tolist()
        masked_count = max(masked_count, 1)
        scores = {"rows": row_count, "loss": loss_sum / masked_count, "accuracy": correct_token_count / masked_count}
        if self.options.next_sentence:
            scores["next_sentence_accuracy"] = correct_pair_count / row_count
        return scores


def _run_on_masked_positions(model: nn.Module, batch: Batch) -> tuple[Outputs, Tensor]:
    """Only these positions go through the last layer and the vocabulary projection. It returns them too."""
    positions = get_cpu_tensor(batch, "labels") != IGNORE_INDEX
    return run_model(model, batch, positions), positions


def compute_pretraining_loss(model: nn.Module, batch: Batch) -> Tensor:
    outputs, positions = _run_on_masked_positions(model, batch)
    loss = compute_token_loss(get_token_logits(outputs), batch, positions)
    if "replaced" in batch:
        losses = F.cross_entropy(outputs["seq_relationship_logits"].float(), batch["replaced"], reduction="none")
        loss = loss + (losses * batch["pair_weights"]).sum()
    return loss
