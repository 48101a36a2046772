"""Plain text for pretraining, tokenized once into memory-mapped files, so that it may be larger than memory."""

import hashlib
import os
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ...data.tables.columns import select_columns
from ...data.tables.headers import ColumnRequest
from ...data.tables.reader import get_input_format, is_pipe, open_table
from ...data.tables.row_selection import select_rows
from ...data.text_files import FilePath, read_lines
from ...migrations import PretrainingRules
from ...options import FileOptions
from ...tokenization import BertTokenizer
from ...tokenization.serialization import SETTINGS
from ...weights.model_directory import stage_directory_update
from .wikitext import convert_wikitext

STARTS_WORD = 1  # the bits of `Corpus.flags`
STARTS_LINE = 2
MAX_WORD_TOKENS = 8  # a longer run of Chinese characters is unsegmented text, not a word
_FLUSH_TOKENS = 1_000_000


@dataclass(frozen=True)
class TextFiles:
    """The input files of a corpus, and how they are read."""

    paths: Sequence[FilePath]
    file_options: FileOptions = field(default_factory=FileOptions)
    rules: PretrainingRules = field(default_factory=PretrainingRules)

    @property
    def display_name(self) -> str:
        return ", ".join(map(str, self.paths))

    def read_lines(self, unknown_token: str) -> Iterator[str]:
        """Yield the lines of all files, with a blank line before each document. `<unk>` becomes `unknown_token`."""
        for path in self.paths:
            lines = read_text_lines(path, self.file_options)
            yield ""
            yield from convert_wikitext(lines, unknown_token) if self.rules.reads_wikitext else lines


@dataclass(frozen=True)
class Corpus:
    """The token ids of all texts, with their word and line boundaries, divided into passages."""

    ids: np.ndarray  # int32
    flags: np.ndarray  # uint8, for each token
    passages: np.ndarray  # [passages, 3] of (start, length, document); lines are split only if too long
    fingerprint: str

    @classmethod
    def open(cls, directory: Path, fingerprint: str) -> "Corpus":
        """Memory-map the files that `write_corpus` wrote to `directory` under the name `fingerprint`."""
        ids = np.memmap(directory / f"{fingerprint}.ids", np.int32, "r")
        flags = np.memmap(directory / f"{fingerprint}.flags", np.uint8, "r")
        passages = np.memmap(directory / f"{fingerprint}.passages", np.int64, "r")
        return cls(ids, flags, passages.reshape(-1, 3), fingerprint)

    def count_token(self, token_id: int) -> int:
        """Return the number of occurrences of `token_id`, without reading all tokens into memory."""
        starts = range(0, len(self.ids), _FLUSH_TOKENS)
        return sum(int((self.ids[start : start + _FLUSH_TOKENS] == token_id).sum()) for start in starts)


def remove_corpora(directory: Path) -> None:
    """Delete the files that `write_corpus` wrote to `directory`, and the directory if it is then empty."""
    for path in directory.glob("*"):
        if re.fullmatch(r"[0-9a-f]{16}\.(ids|flags|passages)", path.name):
            path.unlink(missing_ok=True)
    with suppress(OSError):
        directory.rmdir()


def read_text_lines(path: FilePath, file_options: FileOptions) -> Iterator[str]:
    """Return the lines of a text file, or of a table's texts with a blank line after each text.

    `file_options` gives the encoding, and selects the format and the column of a table.
    """
    if os.path.exists(path) and is_pipe(path) and not os.path.isdir(path):
        raise ValueError(f"{path} is a pipe, but pretraining reads its text several times: save it to a file")
    if get_input_format(path, file_options) or file_options.text_column:
        column_request = ColumnRequest(labels=False, pair=False)
        table = open_table(path, file_options, column_request)
        # An unrecognized header is read as one more text, which is harmless in pretraining.
        columns = select_columns(table, replace(file_options, header=False), column_request)
        rows = select_rows(table, columns)
        return (line for row in rows for line in (*re.split(r"\r\n?|\n", row.text), ""))
    return (line for _, line in read_lines(path, file_options.encoding))


def compute_corpus_fingerprint(files: TextFiles, tokenizer: BertTokenizer, capacity: int) -> str:
    """Return a digest of the contents of `files` and of every other argument that affects `write_corpus`."""
    settings = ([getattr(tokenizer, name) for name in SETTINGS], tokenizer.added_tokens_decoder, tokenizer.vocab)
    digest = hashlib.sha256(ascii((files.rules.version, capacity, files.file_options, settings)).encode())
    if tokenizer.foreign:
        digest.update(tokenizer.foreign.definition.encode())
    for path in files.paths:
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def write_corpus(
    directory: Path, name: str, files: TextFiles, tokenizer: BertTokenizer, capacity: int, progress: bool
) -> None:
    """Tokenize `files` into files in `directory` with the stem `name`, unless those files exist.

    A passage has at most `capacity` tokens, from one document. `progress` enables a progress bar on a terminal.
    """
    if all((directory / f"{name}.{suffix}").exists() for suffix in ("ids", "flags", "passages")):
        return
    with (
        stage_directory_update(directory, timeout=-1) as staging,
        open(staging / f"{name}.ids", "wb") as ids_file,
        open(staging / f"{name}.flags", "wb") as flags_file,
        open(staging / f"{name}.passages", "wb") as passages_file,
    ):
        ids = array("i")
        flags = bytearray()
        passages = array("q")
        token_count = 0
        lines = tqdm(
            _tokenize_lines(files, tokenizer),
            "tokenizing",
            unit=" lines",
            leave=False,
            disable=None if progress else True,
        )
        for document_index, line_ids, line_flags in lines:
            for start in range(0, len(line_ids), capacity):
                length = min(capacity, len(line_ids) - start)
                if passages and passages[-1] == document_index and passages[-2] + length <= capacity:
                    passages[-2] += length
                else:
                    passages.extend((token_count + start, length, document_index))
            token_count += len(line_ids)
            ids.fromlist(line_ids)
            flags += line_flags
            if len(ids) > _FLUSH_TOKENS:
                ids_file.write(ids)
                flags_file.write(flags)
                passages_file.write(passages[:-3])  # the last passage may still grow
                ids = array("i")
                flags = bytearray()
                passages = passages[-3:]
        if not token_count:
            raise ValueError(f"there is no text in {files.display_name}")
        ids_file.write(ids)
        flags_file.write(flags)
        passages_file.write(passages)


def _tokenize_lines(files: TextFiles, tokenizer: BertTokenizer) -> Iterator[tuple[int, list[int], bytearray]]:
    """Yield (document index, token ids, flags) for each line. A blank line or a new file starts a document."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    is_chinese = [len(token) == 1 and "\u3400" <= token <= "\u9fff" for token in tokens]
    encode_text = tokenizer.backend.encode_text
    document_index = 0
    for line in files.read_lines(tokenizer.unk_token):
        # A passage joins lines, so a tokenizer that encodes spaces needs one before each line.
        text = " " + line.strip() if tokenizer.foreign and line.strip() else line.rstrip()
        ids = encode_text(text)
        if not ids:
            if not line.strip():
                document_index += 1
            continue
        flags = bytearray(tokenizer.backend.get_word_start_flags(text, ids))
        if not line.isascii() and " " in line.strip() and not tokenizer.backend.has_multiword_tokens:
            _join_chinese_words(flags, map(encode_text, line.rstrip().split(" ")), is_chinese)
        flags[0] = STARTS_WORD | STARTS_LINE
        yield document_index, ids, flags


def _join_chinese_words(flags: bytearray, words: Iterable[Sequence[int]], is_chinese: Sequence[bool]) -> None:
    """Clear the `flags` between Chinese characters inside each of the space-separated `words`."""
    position = 0
    for word_ids in words:
        if len(word_ids) <= MAX_WORD_TOKENS:
            for offset in range(1, len(word_ids)):
                if is_chinese[word_ids[offset - 1]] and is_chinese[word_ids[offset]]:
                    flags[position + offset] = 0
        position += len(word_ids)
