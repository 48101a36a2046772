"""The keywords of the training functions, for editors and type checkers. options.py has their defaults and help."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

import torch

from ..options import Column
from ..weights.source import PathLike


class TrainingKeywords(TypedDict, total=False):
    """TrainingOptions without `metric`, and the options for opening a checkpoint."""

    epochs: float | None
    max_steps: int | None
    batch_size: int | None
    accumulate: int
    lr: float | None
    head_lr: float | None
    max_length: int | None
    warmup: float
    weight_decay: float
    clip: float
    dropout: float | None
    freeze_layers: int | None
    eval_every: int | None
    patience: int | None
    dev_share: float
    seed: int
    device: str | torch.device
    precision: str
    distributed: bool | None
    resume: bool
    overwrite: bool
    report_texts: bool
    quiet: bool
    hidden_act: str
    revision: str | None
    cache_dir: PathLike | None
    token: str | bool | None
    subfolder: str
    local_files_only: bool
    force_download: bool


class TaskKeywords(TrainingKeywords, total=False):
    metric: str | None


class FileKeywords(TypedDict, total=False):
    text_column: Column | None
    pair_column: Column | None
    label_column: Column | None
    header: bool | None
    encoding: str
    input_format: str | None
    delimiter: str | None
    sheet: str | int | None
    missing_label: str | float | None


class PairKeywords(TaskKeywords, FileKeywords, total=False):
    """Of `Embedder.fit` and `PairScorer.fit`."""


class BaselineKeywords(TypedDict, total=False):
    arch: str
    vectors: str | None
    freeze_embeddings: bool
    embedding_size: int | None
    hidden_size: int | None
    filter_widths: str | Sequence[int] | None
    bidirectional: bool | None
    pooling: str | None
    attention_dropout: float | None


class ClassifierKeywords(TrainingKeywords, FileKeywords, BaselineKeywords, total=False):
    class_weights: str | Sequence[float] | Mapping[object, float] | None
    label_smoothing: float | None
    few_rows: bool | None
    new_head: bool
    calibrate: bool
    long_texts: str | None


class DistillKeywords(TaskKeywords, FileKeywords, BaselineKeywords, total=False):
    max_drop: float
    shapes: str | None
    copies: float | None


class PretrainKeywords(TaskKeywords, total=False):
    from_scratch: bool
    vocab_size: int | None
    shape: str | None
    recipe: str | None
    mask_rate: float | None
    whole_word: bool
    next_sentence: bool
    encoding: str
    text_column: str | None
