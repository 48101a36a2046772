"""Selects the dev passages: they come from complete documents, and none of them duplicates a training passage."""

import numpy as np

from .corpus import Corpus

MAX_DEV_PASSAGES = 1000
_BLOCK_PASSAGES = 100_000  # bounds the size of temporary arrays


def hold_out_passages(passages: np.ndarray, dev_share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and the dev passages. Dev has a fraction `dev_share`, but at most MAX_DEV_PASSAGES.

    Dev takes whole documents at random. If there are too few for that, it takes the end of the text.
    """
    dev_count = min(MAX_DEV_PASSAGES, int(len(passages) * dev_share))
    document_starts = np.flatnonzero(passages[1:, 2] != passages[:-1, 2]) + 1
    sizes = np.diff(document_starts, prepend=0, append=len(passages))
    order = np.random.default_rng(seed).permutation(np.flatnonzero(sizes <= dev_count))[:dev_count]
    is_dev_document = np.zeros(len(sizes), bool)
    is_dev_document[order[np.cumsum(sizes[order]) <= dev_count]] = True
    is_dev = is_dev_document.repeat(sizes)
    if is_dev.sum() < dev_count / 2:
        train_count = len(passages) - dev_count
        return passages[:train_count], passages[train_count:]
    return passages[~is_dev], passages[is_dev]


def remove_seen_passages(
    corpus: Corpus, passages: np.ndarray, training_corpus: Corpus, training_passages: np.ndarray
) -> np.ndarray:
    """Return the `passages` of `corpus` whose tokens differ from those of all `training_passages`."""

    def compute_signatures(ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Hash the length and the first, middle and last token of each passage."""
        starts = rows[:, 0]
        lengths = rows[:, 1]
        signatures = lengths
        for positions in (starts, starts + lengths // 2, starts + lengths - 1):
            signatures = signatures * 2**15 + ids[positions]
        return signatures

    def read_tokens(ids: np.ndarray, rows: np.ndarray) -> list[bytes]:
        return [ids[start : start + length].tobytes() for start, length, _ in rows.tolist()]

    signatures = compute_signatures(corpus.ids, passages)  # so that most training passages need not be read
    training_tokens: set[bytes] = set()
    for start in range(0, len(training_passages), _BLOCK_PASSAGES):
        block = training_passages[start : start + _BLOCK_PASSAGES]
        is_candidate = np.isin(compute_signatures(training_corpus.ids, block), signatures)
        training_tokens.update(read_tokens(training_corpus.ids, block[is_candidate]))
    return passages[np.array([tokens not in training_tokens for tokens in read_tokens(corpus.ids, passages)], bool)]
