"""The time to train a WordPiece vocabulary, and the number of tokens in which it encodes held-out text."""

import random
import string
from collections.abc import Iterator
from functools import partial

from ..harness.runner import Workload, measure_workloads, print_results
from ..harness.workloads import load_dataset

# The language and the vocabulary size of each case.
CASES = {
    "english": ("english", 30522),
    "english-small": ("english", 8000),
    "chinese": ("chinese", 8000),
    "scaling": ("english", 30522),
}
TRAINING_BYTES = 10**7
SCALING_COPIES = 10
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def _load_texts(language: str) -> tuple[list[str], list[str]]:
    """Return 10 MB of training texts, and the held-out texts."""
    if language == "english":
        test_reviews = load_dataset("imdb", "test", 2500)[0]
        held_out_texts = test_reviews[:500]
        candidates = [*load_dataset("imdb", "train")[0], *test_reviews[500:], *load_dataset("sst2", "train")[0]]
    else:  # there are only 4 MB of titles, so each text joins two random ones
        held_out_texts = load_dataset("thucnews", "test")[0]
        titles = load_dataset("thucnews", "train")[0]
        generator = random.Random(0)
        candidates = ["，".join(generator.choices(titles, k=2)) for _ in range(2 * len(titles))]
    texts = []
    byte_count = 0
    for text in candidates:
        if byte_count < TRAINING_BYTES:
            texts.append(text)
            byte_count += len(text.encode())
    return texts, held_out_texts


def _generate_copies(texts: list[str], copy_count: int) -> Iterator[str]:
    """Each copy has a rotated alphabet, so the number of distinct words grows linearly, which is the worst case."""
    yield from texts
    letters = string.ascii_letters
    for shift in range(1, copy_count):
        table = str.maketrans(letters, letters[shift:] + letters[:shift])
        yield from (text.translate(table) for text in texts)


def _create_workload(library: str, texts: list[str], vocab_size: int, copy_count: int = 1) -> Workload:
    """Return a workload that trains on `copy_count` copies of `texts`, and returns the ID of each token."""
    from tokenizers import BertWordPieceTokenizer

    from minibert import train_tokenizer

    texts = list(_generate_copies(texts, copy_count))

    def train_reference(_: int) -> dict[str, int]:
        tokenizer = BertWordPieceTokenizer()
        # These limits give the fewest tokens: the complete alphabet, and merges of pairs that occur once.
        tokenizer.train_from_iterator(
            texts, vocab_size, min_frequency=0, limit_alphabet=10**6, special_tokens=SPECIAL_TOKENS, show_progress=False
        )
        return tokenizer.get_vocab()

    return train_reference if library == "tokenizers" else lambda _: train_tokenizer(texts, vocab_size).get_vocab()


def _describe_encoding(vocabulary: dict[str, int], texts: list[str]) -> str:
    """Encode `texts` with the tokenizers library, so that the count does not depend on minibert's encoder."""
    from tokenizers import BertWordPieceTokenizer

    encodings = BertWordPieceTokenizer(vocabulary).encode_batch(texts, add_special_tokens=False)
    token_count = sum(map(len, encodings))
    unknown_count = sum(encoding.ids.count(vocabulary["[UNK]"]) for encoding in encodings)
    return f"{len(vocabulary):,} pieces; {token_count:,} held-out tokens, {unknown_count} [UNK]"


def run_case(name: str, round_count: int) -> None:
    """Time the case `name` for `round_count` rounds."""
    language, vocab_size = CASES[name]
    texts, held_out_texts = _load_texts(language)
    if name == "scaling":
        factories = {
            f"{copy_count * TRAINING_BYTES // 10**6} MB": partial(
                _create_workload, "minibert", texts, vocab_size, copy_count
            )
            for copy_count in (1, SCALING_COPIES)
        }
        print_results(f"Train a vocabulary of {vocab_size:,} in minibert", measure_workloads(factories, round_count))
        return
    factories = {
        library: partial(_create_workload, library, texts, vocab_size) for library in ("minibert", "tokenizers")
    }
    results = measure_workloads(factories, round_count)
    notes = {library: _describe_encoding(result.output, held_out_texts) for library, result in results.items()}
    print_results(f"Train a vocabulary of {vocab_size:,} on 10 MB of {language.title()}", results, notes=notes)
