"""Selects the rows that a run may score: none of them duplicates a training row."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ..data.holdout import find_unseen_rows, group_duplicates, split_stratified
from ..options import TrainingOptions
from .context import TrainingContext

MAX_DEV_ROWS = 5000

Input = str | Iterable[str]  # a text or a pair
Row = TypeVar("Row")


def check_dev_share(has_dev: bool, options: TrainingOptions) -> None:
    if has_dev and options.dev_share not in (0, TrainingOptions.dev_share):
        raise ValueError("`dev_share` does not apply when dev data is given")


def split_dev_indices(
    strata: np.ndarray, groups: np.ndarray | None, options: TrainingOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the training rows and of the dev rows. The rows of one group stay together."""
    dev_fraction = min(options.dev_share, MAX_DEV_ROWS / len(strata))
    return split_stratified(strata, dev_fraction, options.seed, groups)


def select_unseen_indices(
    context: TrainingContext, split: str, inputs: Sequence[Input], training_inputs: Iterable[Input]
) -> list[int]:
    """Returns the indices of the rows of a dev or test split that may be scored."""
    if context.legacy_rules and split == "dev":
        return list(range(len(inputs)))
    indices = find_unseen_rows(inputs, training_inputs)
    if seen_count := len(inputs) - len(indices):
        counts = f"{seen_count:,} of {len(inputs):,}"
        context.logger.log_note(f"{counts} {split} rows duplicate a training row, and are not scored.")
    return indices


def prepare_splits(
    context: TrainingContext,
    splits: Mapping[str, list[Row]],
    get_input: Callable[[Row], Input],
    get_group: Callable[[Row], str] | None = None,
) -> dict[str, list[Row]]:
    """Removes dev and test rows that duplicate a training row, and holds out a dev split if none is left.

    Training rows stay together if `get_group` gives duplicates for them, which by default `get_input` does.
    """
    if empty_splits := [name for name, rows in splits.items() if not rows]:
        raise ValueError(f"the {empty_splits[0]} data has no rows")
    check_dev_share("dev" in splits, context.options)
    train = splits["train"]
    prepared = {"train": train}
    for split in filter(splits.__contains__, ("dev", "test")):
        inputs = list(map(get_input, splits[split]))
        if indices := select_unseen_indices(context, split, inputs, map(get_input, train)):
            prepared[split] = [splits[split][index] for index in indices]
    if "dev" not in prepared:
        groups: np.ndarray | None = group_duplicates(map(get_group or get_input, train))
        if context.legacy_rules:
            groups = context.legacy_rules.group_rows(list(map(get_group, train))) if get_group else None
        train_indices, dev_indices = split_dev_indices(np.zeros(len(train)), groups, context.options)
        if len(dev_indices):
            prepared["train"] = [train[index] for index in train_indices]
            prepared["dev"] = [train[index] for index in dev_indices]
    context.logger.log_note(f"Rows: {', '.join(f'{len(rows):,} {name}' for name, rows in prepared.items())}.")
    return prepared
