"""A training step of each baseline model, compared with a conventional implementation that uses fixed padding."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from ..harness.runner import Workload, measure_workloads, print_results
from ..harness.workloads import load_dataset

if TYPE_CHECKING:
    from minibert import LightConfig

CASES = ("textcnn", "lstm-attention", "gru-attention")
BATCH_SIZE = 128
MAX_LENGTH = 32
STEPS_PER_ROUND = 15


class ReferenceModel(nn.Module):
    """With `packs_sequences`, the recurrent layer skips padding, which makes the model equivalent to minibert's."""

    def __init__(self, config: "LightConfig", packs_sequences: bool) -> None:
        super().__init__()
        self.config = config
        self.packs_sequences = packs_sequences
        embedding_size = config.embedding_size
        hidden_size = config.hidden_size
        self.embedding = nn.Embedding(config.vocab_size, embedding_size, padding_idx=0)
        if config.model_type == "textcnn":
            self.filters = nn.ModuleList(
                nn.Conv1d(embedding_size, hidden_size, width) for width in config.filter_widths
            )
            feature_count = hidden_size * len(config.filter_widths)
        else:
            rnn_class = nn.LSTM if config.model_type == "lstm-attention" else nn.GRU
            self.rnn = rnn_class(embedding_size, hidden_size, bidirectional=True, batch_first=True)
            feature_count = 2 * hidden_size
            self.norm = nn.LayerNorm(feature_count)
        self.classifier = nn.Linear(feature_count, len(config.id2label))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        config = self.config
        token_mask = ids > 0
        embeddings = F.dropout(self.embedding(ids), config.embedding_dropout)
        embeddings = embeddings * F.dropout(embeddings.new_ones(*ids.shape, 1), config.token_dropout)
        if config.model_type == "textcnn":
            features = [convolution(embeddings.mT).relu().max(2).values for convolution in self.filters]
            return self.classifier(F.dropout(torch.cat(features, 1), config.dropout))
        if self.packs_sequences:
            lengths = token_mask.sum(1)
            packed = nn.utils.rnn.pack_padded_sequence(embeddings, lengths, batch_first=True, enforce_sorted=False)
            states, _ = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True, total_length=MAX_LENGTH)
        else:
            states, _ = self.rnn(embeddings)
        states = self.norm(states)
        attended = F.scaled_dot_product_attention(states, states, states, token_mask[:, None], config.attention_dropout)
        if config.pooling == "max":
            pooled = attended.masked_fill(~token_mask[..., None], -torch.inf).max(1).values
        else:
            pooled = (attended * token_mask[..., None]).sum(1) / token_mask.sum(1, keepdim=True)
        return self.classifier(F.dropout(pooled, config.dropout))


def _create_workload(arch: str, implementation: str) -> Workload:
    from minibert.data.batching import TokenizedTexts
    from minibert.data.examples import Examples
    from minibert.diagnostics.model_checks import create_training_step
    from minibert.options import BaselineOptions
    from minibert.tasks.classification import baseline_setup
    from minibert.training.context import open_training_context

    texts, labels = load_dataset("thucnews", "train", 80_000)
    targets = torch.tensor(labels)
    examples = Examples(texts, labels)
    with open_training_context(None, {"quiet": True}) as context:
        setup = baseline_setup.set_up_baseline(context, arch, None, examples, list("0123456789"), BaselineOptions(), "")
    model = setup.model
    tokenizer = setup.tokenizer
    rows_per_round = STEPS_PER_ROUND * BATCH_SIZE
    batches = np.arange(len(texts) // rows_per_round * rows_per_round).reshape(-1, STEPS_PER_ROUND, BATCH_SIZE)
    if implementation == "minibert":
        sequences = TokenizedTexts.from_texts(tokenizer, texts).create_sequences(tokenizer, MAX_LENGTH)
        weights = torch.full([BATCH_SIZE], 1 / BATCH_SIZE)
        training_step = create_training_step(model)

        def run_step(row_indices: np.ndarray) -> None:
            batch = sequences.create_batch(row_indices) | {"targets": targets[row_indices], "weights": weights}
            training_step.step(batch, 1e-3)

    else:
        inputs = tokenizer(texts, padding="max_length", truncation=True, max_length=MAX_LENGTH, return_tensors="pt")
        ids = inputs.input_ids
        reference_model = ReferenceModel(model.config, packs_sequences=implementation == "plain loop")
        optimizer = torch.optim.AdamW(reference_model.parameters(), fused=True)

        def run_step(row_indices: np.ndarray) -> None:
            F.cross_entropy(reference_model(ids[row_indices]), targets[row_indices]).backward()
            nn.utils.clip_grad_norm_(reference_model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return lambda round_index: list(map(run_step, batches[round_index]))


def run_case(name: str, round_count: int) -> None:
    """Time the architecture `name` for `round_count` rounds."""
    implementations = ["minibert", "plain loop"]
    if name != "textcnn":
        implementations.append("plain loop, recurring over padding")
    factories = {implementation: partial(_create_workload, name, implementation) for implementation in implementations}
    title = f"Training step, {name}, THUCNews, batch {BATCH_SIZE}"
    print_results(title, measure_workloads(factories, round_count), STEPS_PER_ROUND)
