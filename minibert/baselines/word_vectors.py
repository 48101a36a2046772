"""Read word vectors in the text format that word2vec, GloVe and fastText write."""

from collections.abc import Container

import numpy as np

from ..data.text_files import FilePath, create_line_error, read_lines


def read_vectors(path: FilePath, words: Container[str], also_first: int = 0) -> dict[str, np.ndarray]:
    """Return the vectors of `words` and of the first `also_first` lines, keyed by the lowercase word."""
    vectors: dict[str, np.ndarray] = {}
    size = 0
    capitalized_words = set()  # the words whose vector comes from a spelling with capitals
    for line_number, line in read_lines(path):
        parts = line.rstrip().replace("\t", " ").split(" ")
        if not line.strip():
            continue
        if not size:
            has_header = len(parts) == 2 and all(map(str.isdecimal, parts))  # word2vec's "count size"
            size = int(parts[1]) if has_header else len(parts) - 1
            if has_header:
                continue
        if not 0 < size < len(parts):
            raise create_line_error(
                path, line_number, f"expected a word and {size or 'its'} numbers, separated by spaces"
            )
        spelling = " ".join(parts[:-size])  # a few GloVe words contain spaces
        word = spelling.lower()
        is_preferred = word not in vectors or (word in capitalized_words and word == spelling)
        if is_preferred and (word in words or line_number <= also_first):
            try:
                vectors[word] = np.asarray_chkfinite(parts[-size:], np.float32)
            except ValueError:
                raise create_line_error(
                    path, line_number, f"the vector of {word!r} is not {size} finite numbers"
                ) from None
            if word == spelling:
                capitalized_words.discard(word)
            else:
                capitalized_words.add(word)
    return vectors
