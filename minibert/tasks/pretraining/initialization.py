"""Initial weights with which a standard BERT predicts a token from its neighbours within the first steps.

From random weights, the loss stays on a plateau until attention has found the neighbouring tokens. Here the first
dimensions of the hidden states hold only the position, and some heads use them to attend at a fixed offset. The other
dimensions start from co-occurrence counts, and the output bias from token frequencies. All of them are then trained.
"""

import numpy as np
import torch
from torch import Tensor, nn

from ...heads import BertForMaskedLM, BertForPreTraining
from ...modules import BertEmbeddings, BertSelfAttention
from .batches import MaskedBatches
from .word_vectors import compute_word_vectors

HEAD_OFFSETS = (-1, 1, -2, 2)  # the relative position that each of a layer's first heads attends to
FREQUENCY_COUNT = 16  # each takes two dimensions: its cosine and its sine
WORD_STD = 0.05
POSITION_AMPLITUDE = 0.075
ATTENTION_GAIN = 1.5  # of the query and of the key
SAMPLE_TOKENS = 10_000_000


@torch.no_grad()
def initialize_from_text(model: nn.Module, train: MaskedBatches) -> None:
    """Change the random weights of `model`, using the passages of `train`. It draws from torch's generator."""
    assert isinstance(model, BertForMaskedLM | BertForPreTraining)
    embeddings = model.bert.embeddings
    vocab_size, width = embeddings.word_embeddings.weight.shape
    ids = _sample_tokens(train)
    token_counts = np.bincount(ids, minlength=vocab_size) + 1.0
    log_counts = np.log(token_counts)
    model.cls.predictions.bias.copy_(torch.from_numpy(log_counts - log_counts.mean()))
    if embeddings.projection is not None:  # ELECTRA's projection would mix the position with the other dimensions
        return

    attentions = [module for module in model.modules() if isinstance(module, BertSelfAttention)]
    frequencies = _select_frequencies(min(FREQUENCY_COUNT, attentions[0].attention_head_size // 2, width // 8))
    position_width = 2 * len(frequencies)
    _initialize_positions(embeddings, frequencies)
    for attention in attentions:
        _initialize_attention(attention, frequencies)

    word_weights = embeddings.word_embeddings.weight
    word_weights *= WORD_STD / word_weights.std()
    word_weights[:, :position_width] = 0
    vectors = compute_word_vectors(ids, token_counts, width - position_width)
    has_vector = vectors.any(1)
    word_weights[has_vector, position_width:] = WORD_STD * vectors[has_vector]


def _sample_tokens(train: MaskedBatches) -> np.ndarray:
    """Concatenate evenly spaced training passages, with about SAMPLE_TOKENS tokens at most."""
    stride = int(train.passages[:, 1].sum()) // SAMPLE_TOKENS + 1
    ids = np.asarray(train.corpus.ids)
    passages = train.passages[::stride].tolist()
    return np.concatenate([ids[start : start + length] for start, length, _ in passages], dtype=np.int64)


def _select_frequencies(count: int) -> Tensor:
    """Return radians per position. Evenly spaced values would give distant positions the same embedding."""
    jitter = torch.rand(count, generator=torch.Generator().manual_seed(0)) - 0.5
    return torch.linspace(0.15, 2.9, count) + 0.18 * jitter


def _initialize_positions(embeddings: BertEmbeddings, frequencies: Tensor) -> None:
    weights = embeddings.position_embeddings.weight
    angles = torch.arange(len(weights))[:, None] * frequencies
    weights.zero_()
    weights[:, : 2 * len(frequencies)] = POSITION_AMPLITUDE * torch.stack([angles.cos(), angles.sin()], -1).flatten(1)
    for table in (embeddings.token_type_embeddings, embeddings.task_type_embeddings):
        if table is not None:
            table.weight.zero_()


def _initialize_attention(attention: BertSelfAttention, frequencies: Tensor) -> None:
    """A key is the embedding of its position. A query is rotated to the embedding of its position plus an offset."""
    width = 2 * len(frequencies)
    for head_index, offset in enumerate(HEAD_OFFSETS[: attention.num_attention_heads]):
        angles = offset * frequencies
        rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).view(-1, 2, 2)
        start = head_index * attention.attention_head_size
        attention.key.weight[start : start + width, :width] += ATTENTION_GAIN * torch.eye(width)
        attention.query.weight[start : start + width, :width] += ATTENTION_GAIN * torch.block_diag(*rotations)
