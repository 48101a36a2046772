"""Continuing from a saved classifier. Each saved class keeps its weights, and new classes are added."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from ...data.examples import Examples
from ...data.label_parsing import normalize_label
from ...data.labels import MULTI_LABEL, PROBLEM_TYPES, REGRESSION, LabelSpace
from ...filesystem.files import JsonObject
from ...heads import BertForSequenceClassification
from ...inference.metadata import Label
from ...migrations import LegacyRules
from ...weights.families import get_declared_heads
from .problem_types import count_class_rows

NEW_LABEL_BIAS = -4.0  # a new label of a multi-label model starts out as rare
SUFFICIENT_ROWS = 20  # for a saved class, however large the other classes are
MAX_IMBALANCE = 20  # between the largest class and a saved class with fewer rows than that
MAX_LISTED_CLASSES = 20


def read_saved_classes(config: JsonObject, label_space: LabelSpace) -> Sequence[Label]:
    """Returns the classes of a classifier's config.json if it has the data's task type and shares a class with it."""
    names = [name for _, name in sorted((config.get("id2label") or {}).items(), key=lambda entry: int(entry[0]))]
    keys = set(map(normalize_label, names))
    is_multi_label = config.get("problem_type") == PROBLEM_TYPES[MULTI_LABEL]
    is_classifier = "ForSequenceClassification" in get_declared_heads(config)
    if not is_classifier or label_space.task == REGRESSION or is_multi_label != (label_space.task == MULTI_LABEL):
        return []
    if len(keys) < max(len(names), 2) or keys.isdisjoint(map(normalize_label, label_space.classes)):
        return []
    original_names = config.get("minibert", {}).get("classes", ())  # which may be numbers
    return original_names if list(map(str, original_names)) == names else names


def count_rows(label_space: LabelSpace, examples: Examples) -> np.ndarray:
    return count_class_rows(label_space.encode(examples), len(label_space.classes))


def compute_logit_offsets(label_space: LabelSpace, train: Examples, is_new: list[bool]) -> np.ndarray | None:
    """Logit adjustment (Menon et al., 2021) for saved classes that have few rows, or fewer than a new class.

    Added to the logits in the loss, it keeps the other classes' rows from erasing these. None if there are none.
    """
    counts = count_rows(label_space, train)
    reference_count = max(counts[is_new].max(initial=0), min(counts.max(), SUFFICIENT_ROWS))
    ratios = np.where(is_new, 1, counts / reference_count).clip(1 / MAX_IMBALANCE, 1)
    return np.log(ratios, dtype=np.float32) if ratios.min() < 1 else None


def check_saved_classes_have_rows(
    saved: Sequence[Label], label_space: LabelSpace, train: Examples, checkpoint_name: str
) -> None:
    """Training would erase a class that has no rows, or almost none beside the largest class."""
    counts = dict(zip(map(normalize_label, label_space.classes), count_rows(label_space, train).tolist(), strict=True))
    required_count = min(math.ceil(max(counts.values()) / MAX_IMBALANCE), SUFFICIENT_ROWS)
    if names := [repr(name) for name in saved if counts.get(normalize_label(name), 0) < required_count]:
        listing = ", ".join(names[:MAX_LISTED_CLASSES]) + ", ..." * (len(names) > MAX_LISTED_CLASSES)
        shortage = "no rows" if required_count == 1 else f"no rows, or fewer than {required_count},"
        raise ValueError(
            f"{train.name} has {shortage} for {len(names):,} of the {len(saved):,} classes of {checkpoint_name} "
            f"({listing}), so training would erase them. Add rows of these classes, or pass `new_head=True` to "
            "train a classifier for the data's classes only"
        )


def restore_legacy_classes(
    saved: Sequence[Label], label_space: LabelSpace, rules: LegacyRules
) -> tuple[Sequence[Label], LabelSpace]:
    """Returns the saved classes that the resumed run kept, and its label space."""
    data_keys = list(map(normalize_label, label_space.classes))
    if not rules.keeps_head(list(map(normalize_label, saved)), data_keys):
        return [], label_space
    return saved, replace(
        label_space, classes=label_space.classes + [name for name in saved if normalize_label(name) not in data_keys]
    )


@torch.no_grad()
def rearrange_head(model: BertForSequenceClassification, saved: Sequence[Label], label_space: LabelSpace) -> None:
    """A new class starts as the mean of the old ones, which is never the most probable."""
    head = model.classifier
    saved_indices = {normalize_label(name): index for index, name in enumerate(saved)}
    rows = [saved_indices.get(normalize_label(name), len(saved)) for name in label_space.classes]
    if label_space.task == MULTI_LABEL:
        new_weight = torch.zeros_like(head.weight[:1])
        new_bias = torch.full_like(head.bias[:1], NEW_LABEL_BIAS)
    else:
        new_weight = head.weight.mean(0, keepdim=True)
        new_bias = head.bias.mean(0, keepdim=True)
    head.weight = nn.Parameter(torch.cat([head.weight, new_weight])[rows])
    head.bias = nn.Parameter(torch.cat([head.bias, new_bias])[rows])
    head.out_features = model.num_labels = len(rows)
    model.config.id2label = dict(enumerate(map(str, label_space.classes)))
