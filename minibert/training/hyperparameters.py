"""The default checkpoint, learning rate, batch size and epochs. They depend only on the model's size and the data."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..config import BertConfig
from ..inference.model_adapter import ModelConfig
from ..options import TrainingOptions

CHINESE = "google-bert/bert-base-chinese"
ENGLISH = "google-bert/bert-base-uncased"
ENGLISH_CASED = "google-bert/bert-base-cased"
ENGLISH_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ENGLISH_SENTENCES = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
_ENGLISH_WORD = re.compile(r"\b(the|and|of|to|is|it|that|this|for|with|my|you|are|not|have|what|how|can|be)\b")


class Hyperparameters(NamedTuple):
    learning_rate: float
    head_learning_rate: float
    epochs: int
    batch_size: int
    min_epochs_between_evaluations: int = 0


def select_default_model(texts: Sequence[str], log_note: Callable[[str], object], english_model: str = ENGLISH) -> str:
    """Selects by writing system. Text in Latin letters counts as English if it has English function words."""
    sample = " ".join(text[:500] for text in texts[:: max(len(texts) // 1000, 1)]).lower()
    letter_count = max(len(re.findall(r"[^\W\d_]", sample)), 1)
    latin_words = re.findall(r"[a-z]+", sample)
    han_fraction = len(re.findall(r"[\u4e00-\u9fff]", sample)) / letter_count
    kana_or_hangul_fraction = len(re.findall(r"[\u3040-\u30ff\uac00-\ud7af]", sample)) / letter_count
    latin_fraction = sum(map(len, latin_words)) / letter_count
    if han_fraction > 0.4 and kana_or_hangul_fraction < 0.02:
        language = "Chinese"
        name = CHINESE
    elif latin_fraction > 0.99 and len(_ENGLISH_WORD.findall(sample)) > 0.06 * len(latin_words):
        language = "English"
        name = english_model
    else:
        language = "neither Chinese nor English"
        name = MULTILINGUAL
    log_note(f"The text looks {language}, so the model is {name}. You can name another.")
    return name


def compute_base_learning_rate(config: ModelConfig) -> float:
    """5e-5 for BERT-base, and more for a narrower or shallower model."""
    assert isinstance(config, BertConfig)
    return min(5e-5 * (768 / config.hidden_size) * math.sqrt(12 / config.num_hidden_layers), 1e-3)


def get_fine_tuning_defaults(
    config: ModelConfig, row_count: int, class_count: int, options: TrainingOptions
) -> Hyperparameters:
    batch_size = options.batch_size or (16 if row_count < 2000 else 32)
    steps_per_epoch = math.ceil(row_count / (batch_size * options.accumulate))
    min_steps = max(200, 30 * class_count)
    epochs = min(max(3, math.ceil(min_steps / steps_per_epoch)), 20)
    learning_rate = compute_base_learning_rate(config) * min(1, math.sqrt(10_000 / row_count))
    return Hyperparameters(learning_rate, min(20 * learning_rate, 1e-2), epochs, batch_size)


def get_few_shot_defaults(config: ModelConfig, row_count: int, is_new_head: bool) -> Hyperparameters:
    """Under 16 rows can only disturb the encoder, so the learning rate then falls towards 0."""
    learning_rate = 0.75 * compute_base_learning_rate(config) * min(1, row_count / 16) ** 2
    if not is_new_head:
        learning_rate *= 0.5
    return Hyperparameters(learning_rate, learning_rate, epochs=5, batch_size=16)


def get_head_first_defaults(config: ModelConfig) -> Hyperparameters:
    """For a sentence encoder whose head is a linear probe, with more rows than few-shot training is for."""
    learning_rate = compute_base_learning_rate(config)
    return Hyperparameters(learning_rate, learning_rate, epochs=3, batch_size=32, min_epochs_between_evaluations=1)


def get_embedding_defaults(config: ModelConfig, row_count: int, has_scores: bool, is_embedder: bool) -> Hyperparameters:
    """`is_embedder` is whether the starting model was trained for embeddings, which a high learning rate undoes.

    Dev is evaluated only at the end of a default run: its noise can select an undertrained checkpoint.
    """
    learning_rate = compute_base_learning_rate(config)
    if has_scores:
        learning_rate *= 0.15 if is_embedder else 1.4
    else:
        learning_rate *= 0.7 if is_embedder else 2
    batch_size = 32 if row_count < 2000 else 64
    return Hyperparameters(learning_rate, learning_rate, 3, batch_size, min_epochs_between_evaluations=3)


def get_embedding_dev_share(row_count: int) -> float:
    """Dev only decides between the starting and the final model, and each held-out pair lowers the final score."""
    return min(max(200 / row_count, 0.02), TrainingOptions.dev_share)


def get_reranking_defaults(
    config: ModelConfig, row_count: int, has_trained_head: bool, options: TrainingOptions
) -> Hyperparameters:
    """A new head has the defaults of a classifier. A high learning rate would undo a trained reranker."""
    defaults = get_fine_tuning_defaults(config, row_count, 1, options)
    if not has_trained_head:
        return defaults
    learning_rate = 0.25 * compute_base_learning_rate(config)
    return Hyperparameters(learning_rate, learning_rate, epochs=3, batch_size=defaults.batch_size)


def get_baseline_defaults(row_count: int, options: TrainingOptions) -> Hyperparameters:
    batch_size = options.batch_size or (32 if row_count < 20_000 else 128)
    epochs = min(max(3, math.ceil(6000 / math.ceil(row_count / batch_size))), 30)
    return Hyperparameters(4e-3, 4e-3, epochs, batch_size)


def get_binary_baseline_defaults(row_count: int, options: TrainingOptions) -> Hyperparameters:
    """With two classes, a baseline model memorizes its rows within a few epochs."""
    defaults = get_baseline_defaults(row_count, options)
    steps_per_epoch = math.ceil(row_count / defaults.batch_size)
    epochs = min(max(5, math.ceil(350 / steps_per_epoch)), defaults.epochs)
    return Hyperparameters(2e-3, 2e-3, epochs, defaults.batch_size)


def get_distillation_defaults(config: ModelConfig, lengths: np.ndarray, options: TrainingOptions) -> Hyperparameters:
    """For a student with this config, and sequences of these lengths."""
    epochs = int(np.clip(round(4_000_000 / lengths.sum()), 3, 10))
    if not isinstance(config, BertConfig):
        return get_baseline_defaults(len(lengths), options)._replace(epochs=math.ceil(1.5 * epochs))
    learning_rate = min(0.2 / config.hidden_size, 2e-3)
    batch_size = int(np.clip(8 * round(160 / lengths.mean()), 8, 64))
    return Hyperparameters(learning_rate, 4 * learning_rate, epochs, batch_size)


def get_continued_pretraining_defaults(config: ModelConfig, passage_lengths: np.ndarray) -> Hyperparameters:
    learning_rate = min(0.5 * compute_base_learning_rate(config), 1e-3)
    return Hyperparameters(learning_rate, learning_rate, epochs=3, batch_size=32)


def get_original_recipe_defaults(config: ModelConfig, passage_lengths: np.ndarray) -> Hyperparameters:
    learning_rate = min(2 * compute_base_learning_rate(config), 1e-3)
    return _complete_from_scratch_defaults(learning_rate, 32, len(passage_lengths))


def get_fast_recipe_defaults(config: ModelConfig, passage_lengths: np.ndarray) -> Hyperparameters:
    """The batch size is set in tokens, so that short documents give as many predictions in a step as long ones."""
    learning_rate = 4 * compute_base_learning_rate(config)
    batch_size = max(8 * round(2 * config.hidden_size / passage_lengths.mean()), 8)
    return _complete_from_scratch_defaults(learning_rate, batch_size, len(passage_lengths))


def _complete_from_scratch_defaults(learning_rate: float, batch_size: int, passage_count: int) -> Hyperparameters:
    """At least 3 epochs and 10,000 steps, but at most 40 epochs."""
    epochs = min(max(3, math.ceil(10_000 * batch_size / passage_count)), 40)
    return Hyperparameters(learning_rate, learning_rate, epochs, batch_size)


def count_steps(row_count: int, options: TrainingOptions) -> tuple[int, int]:
    """Returns the steps in an epoch and in the whole run."""
    assert options.batch_size
    assert options.epochs
    steps_per_epoch = math.ceil(row_count / (options.batch_size * options.accumulate))
    return steps_per_epoch, min(math.ceil(steps_per_epoch * options.epochs - 1e-9), options.max_steps or 2**62)


def complete_options(
    options: TrainingOptions, row_count: int, dev_row_count: int, defaults: Hyperparameters
) -> TrainingOptions:
    """Fills in each option that the caller left unset."""
    options = replace(
        options,
        batch_size=options.batch_size or defaults.batch_size,
        lr=options.lr or float(f"{defaults.learning_rate:.2g}"),
        head_lr=options.head_lr or options.lr or float(f"{defaults.head_learning_rate:.2g}"),
    )
    steps_per_epoch, _ = count_steps(row_count, replace(options, epochs=1))
    if options.epochs is None:
        options = replace(options, epochs=options.max_steps / steps_per_epoch if options.max_steps else defaults.epochs)
    _, step_count = count_steps(row_count, options)
    # About 10 evaluations, or fewer where they would take over a tenth of the time. A dev row costs a third as much.
    affordable_interval = min(math.ceil(3 * dev_row_count / row_count * steps_per_epoch), steps_per_epoch)
    min_interval = defaults.min_epochs_between_evaluations * steps_per_epoch
    eval_every = max(math.ceil(step_count / 10), affordable_interval, min_interval)
    return replace(
        options,
        eval_every=options.eval_every or min(eval_every, options.patience or step_count),
        patience=options.patience or max(1000, step_count // 2),
    )


def describe_options(options: TrainingOptions, row_count: int) -> str:
    steps_per_epoch, step_count = count_steps(row_count, options)
    batch = f"{options.batch_size} x {options.accumulate}" if options.accumulate > 1 else options.batch_size
    head = f" (head {options.head_lr:g})" if options.head_lr != options.lr else ""
    return (
        f"epochs {step_count / steps_per_epoch:.3g}, steps {step_count:,}, batch {batch}, "
        f"learning rate {options.lr:g}{head}, length {options.max_length}, seed {options.seed}"
    )
