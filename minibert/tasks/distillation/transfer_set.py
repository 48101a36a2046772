"""The transfer set: the token sequences that a student learns from, and the teacher's logits for each."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...data.batching import InputSequences
from ...data.examples import Examples, split_texts_and_pairs
from ...data.holdout import find_unseen_rows
from ...training.context import TrainingContext
from ..classification.classifier import Classifier

MAX_STORED_LOGITS = 128  # for each row, since all rows times all classes may not fit in memory
TARGET_TOKEN_COUNT = 1_000_000  # the default size of the transfer set, including the augmented copies
MAX_COPIES_PER_ROW = 20
DROP_PROBABILITY = 0.1  # for each token of a copy
REPLACE_PROBABILITY = 0.1
SPLICE_PROBABILITY = 0.5  # for each copy

CompressedLogits = dict[str, Tensor]


def build_transfer_set(
    context: TrainingContext,
    teacher: Classifier,
    splits: dict[str, Examples],
    unlabelled: Iterable[object],
    max_length: int,
    copies_per_row: float | None,
) -> InputSequences:
    """Returns the training texts, then the unlabelled ones, then altered copies of both."""
    train = splits["train"]
    texts, pairs = split_texts_and_pairs(unlabelled)
    if texts and bool(pairs) != bool(train.pairs):
        raise ValueError("the training and unlabelled data must both have pairs of texts, or neither")
    scored_inputs = [key for name in splits if name != "train" for key in splits[name].keys()]  # noqa: SIM118
    extra = Examples(texts, [None] * len(texts), pairs)
    extra = extra.take(row for row in find_unseen_rows(extra.keys(), scored_inputs) if texts[row].strip())
    if omitted_count := len(texts) - len(extra):
        note = f"{omitted_count:,} unlabelled texts are empty, or are in dev or test, and are left out."
        context.logger.log_note(note)
    tokens = teacher.tokenize(train.texts + extra.texts, train.pairs and train.pairs + (extra.pairs or []))
    sequences = tokens.create_sequences(teacher.tokenizer, max_length, teacher.long_texts)
    if copies_per_row is None:
        default = np.clip(TARGET_TOKEN_COUNT / sequences.lengths.sum() - 1, 0, MAX_COPIES_PER_ROW)
        copy_count = int(len(sequences) * default)
    else:
        copy_count = round(copies_per_row * len(sequences))
    counts = f"{len(train):,} training texts, {len(extra):,} unlabelled texts and {copy_count:,} altered copies"
    context.logger.log_note(f"Students learn from {counts}.")
    return augment_sequences(sequences, copy_count, context.options.seed)


def augment_sequences(rows: InputSequences, count: int, seed: int) -> InputSequences:
    """Append `count` augmented copies to `rows` (Tang et al., 2019).

    In a copy, tokens are dropped or replaced by random tokens of the data. Some copies get the suffix of another row.
    """
    if not count:
        return rows
    generator = np.random.default_rng([seed, count])
    originals = np.arange(count) % len(rows)
    others = np.where(
        generator.random(count) < SPLICE_PROBABILITY, generator.integers(len(rows), size=count), originals
    )
    split_fractions = generator.random((count, 1))
    heads = (rows.segment_lengths[originals] * split_fractions).astype(int)  # [copies, 2]
    skipped = (rows.segment_lengths[others] * split_fractions).astype(int)
    tails = rows.segment_lengths[others] - skipped
    capacity = rows.segment_lengths.sum(1).max() - heads.sum(1)  # no copy is longer than the longest row
    tails[:, 0] = np.minimum(tails[:, 0], capacity)
    tails[:, 1] = np.minimum(tails[:, 1], capacity - tails[:, 0])
    starts = np.stack([rows.starts[originals], rows.starts[others] + skipped], 2).ravel()
    sizes = np.stack([heads, tails], 2).ravel()  # of the pieces: two in each segment
    pieces = np.repeat(np.arange(len(sizes)), sizes)
    ids = rows.ids[starts[pieces] + np.arange(len(pieces)) - (sizes.cumsum() - sizes)[pieces]]

    draws = generator.random(len(ids))
    ids = np.where(draws < REPLACE_PROBABILITY, generator.permutation(ids), ids)
    is_retained = draws < 1 - DROP_PROBABILITY
    lengths = np.bincount(pieces[is_retained] // 2, minlength=2 * count)
    new_starts = len(rows.ids) + lengths.cumsum() - lengths
    return replace(
        rows,
        ids=np.concatenate([rows.ids, ids[is_retained]]),
        starts=np.concatenate([rows.starts, new_starts.reshape(count, 2)]),
        segment_lengths=np.concatenate([rows.segment_lengths, lengths.reshape(count, 2)]),
        text_indices=np.concatenate([rows.text_indices, rows.text_indices[-1] + 1 + np.arange(count)]),
    )


def compress_logits(logits: Tensor) -> CompressedLogits:
    """Returns each row's largest logits with their classes, and one value that represents all the others."""
    values, classes = logits.topk(min(MAX_STORED_LOGITS, logits.shape[1]))
    other_count = logits.shape[1] - values.shape[1]
    rest = logits.scatter(1, classes, -torch.inf).logsumexp(1, keepdim=True) - np.log(other_count or 1)
    return {"values": values, "classes": classes.int(), "rest": rest}


def concatenate_blocks(blocks: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}


def expand_logits(compressed: CompressedLogits, indices: np.ndarray, class_count: int) -> Tensor:
    """Returns [indices, class_count]."""
    logits = compressed["rest"][indices].repeat(1, class_count)
    return logits.scatter_(1, compressed["classes"][indices].long(), compressed["values"][indices])
