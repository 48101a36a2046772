"""Separate evaluation data from training data: duplicate detection and the dev split."""

import unicodedata
from collections.abc import Hashable, Iterable

import numpy as np


def get_duplicate_key(inputs: str | Iterable[str]) -> Hashable:
    """Return a key that is equal for texts or pairs that differ only in case, spacing or character width.

    >>> get_duplicate_key("Good film !") == get_duplicate_key("good  ﬁlm!")
    True
    """
    if isinstance(inputs, str):
        return "".join(unicodedata.normalize("NFKC", inputs).casefold().split())
    return tuple(map(get_duplicate_key, inputs))


def group_duplicates(inputs: Iterable[str | Iterable[str]]) -> np.ndarray:
    """Return each row's group index. Groups are numbered in the order of their first rows."""
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(get_duplicate_key(row), len(indices)) for row in inputs], np.int64)


def find_unseen_rows(
    inputs: Iterable[str | Iterable[str]], training_inputs: Iterable[str | Iterable[str]]
) -> list[int]:
    """Return the indices of the `inputs` that have no duplicate among the `training_inputs`."""
    training_keys = set(map(get_duplicate_key, training_inputs))
    return [index for index, row in enumerate(inputs) if get_duplicate_key(row) not in training_keys]


def split_stratified(
    strata: np.ndarray, dev_fraction: float, seed: int, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the training rows and of the dev rows.

    `strata` and `groups` have one value for each row. By default, each row is its own group. In each stratum,
    `dev_fraction` of the groups go to dev, and at least one remains for training. The rows of a group are never
    separated, and belong to the rarest stratum among them.
    """
    groups = np.arange(len(strata)) if groups is None else groups
    _, stratum_indices, stratum_sizes = np.unique(strata, return_inverse=True, return_counts=True)
    rarest_first = np.argsort(stratum_sizes[stratum_indices], kind="stable")
    group_strata = strata[rarest_first[np.unique(groups[rarest_first], return_index=True)[1]]]

    order = np.random.default_rng(seed).permutation(len(group_strata))
    order = order[np.argsort(group_strata[order], kind="stable")]
    in_dev = np.diff(np.floor(np.arange(len(order) + 1) * dev_fraction + 0.5)) > 0  # evenly spaced along the strata
    _, starts, sizes = np.unique(group_strata[order], return_index=True, return_counts=True)
    in_dev[starts[np.add.reduceat(in_dev.astype(int), starts) == sizes]] = False
    is_dev_row = np.isin(groups, order[in_dev])
    return np.flatnonzero(~is_dev_row), np.flatnonzero(is_dev_row)
