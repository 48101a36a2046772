"""BertTokenizer, which converts texts to model inputs."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Self, cast

from ..compatibility.keywords import (
    KeywordRules,
    accept_encoding_keywords,
    accept_saving_keywords,
    accept_source_keywords,
    accept_tokenizer_keywords,
)
from ..trainer_compatibility import create_trainer_class_property
from ..weights.model_directory import OLD_TOKENIZER_FILES, stage_directory_update
from ..weights.source import CheckpointSource, PathLike
from . import serialization
from .added_tokens import AddedToken
from .basic import BasicTokenizer
from .batch_encoding import BatchEncoding, TokenAlignment
from .padding import Padding, TokenColumns, convert_to_tensors, pad_columns
from .tokenizers_backend import TokenizerDefinition, TokenizersBackend
from .training import learn_vocabulary
from .truncation import TruncationOptions
from .vocabulary import SPECIAL_TOKENS, Vocabulary
from .wordpiece import WordpieceTokenizer
from .wordpiece_backend import Span, WordPieceBackend

Text = str | Sequence[str]  # a string, or its words
Texts = Text | Iterable[Text]  # one text, or a batch of texts or of pairs
Backend = WordPieceBackend | TokenizersBackend

_CACHED_BACKENDS = ("backend", "_word_backend")


def check_texts(texts: Iterable[object], first_row: int = 0) -> list[str]:
    """Convert a list, tuple, array or Series to a list of strings. Errors number the rows from `first_row`."""
    if isinstance(texts, str | bytes | Mapping) or hasattr(texts, "columns"):
        raise TypeError(f"expected a sequence of texts, got a {type(texts).__name__}")
    strings = []
    for row_index, text in enumerate(texts, first_row):
        if not isinstance(text, str):
            raise ValueError(f"row {row_index} is {text!r:.60}, not text")
        strings.append(text)
    return strings


class BertTokenizer(Vocabulary):
    """Basic tokenization followed by WordPiece, with the interface of transformers' tokenizers.

    Args:
        vocab_file: The path of vocab.txt, a list of tokens, or a dict with the ID of each token.
        do_lower_case: Convert text to lowercase. None does so unless the vocabulary has capital letters.
        do_basic_tokenize: Run BasicTokenizer before WordPiece. If false, text is only split at whitespace.
        never_split: Words that are neither normalized nor split.
        tokenize_chinese_chars: Treat each Chinese character as a word.
        strip_accents: Remove accents. None selects the value of `do_lower_case`.
        split_special_tokens: Treat a special token in the text, such as "[SEP]", as ordinary text.
        model_max_length: The default `max_length` for truncation and padding.
        padding_side: "left" or "right".
        truncation_side: "left" or "right".
        added_tokens: Tokens to match before WordPiece, by ID.
        additional_special_tokens: Special tokens to add to the vocabulary.
        model_input_names: The inputs of the model. Token types are returned by default only if they are listed.
        add_prefix_space: Prepend a space to each text, for vocabularies such as RoBERTa's whose tokens include spaces.
        foreign: A definition for the `tokenizers` library to run. `from_pretrained` sets it if the vocabulary is not
            WordPiece.
        **special_tokens: Values for `unk_token`, `sep_token`, `pad_token`, `cls_token` and `mask_token`.
    """

    is_fast = True  # in transformers, this means that offsets are available
    model_input_names: Sequence[str] = ("input_ids", "token_type_ids", "attention_mask")
    foreign: TokenizerDefinition | None = None
    __class__ = create_trainer_class_property("PreTrainedTokenizerBase")
    add_prefix_space: bool | None = None
    name_or_path = ""  # the checkpoint that was loaded
    pad_token_type_id = 0
    # transformers' Trainer reads these attributes.
    bos_token: str | None = None
    eos_token: str | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None

    @accept_tokenizer_keywords
    def __init__(
        self,
        vocab_file: PathLike | Sequence[str] | Mapping[str, int],
        do_lower_case: bool | None = None,
        do_basic_tokenize: bool = True,
        never_split: Iterable[str] | None = None,
        *,
        tokenize_chinese_chars: bool = True,
        strip_accents: bool | None = None,
        split_special_tokens: bool = False,
        model_max_length: int = 512,
        padding_side: str = "right",
        truncation_side: str = "right",
        added_tokens: Mapping[int, AddedToken] | None = None,
        additional_special_tokens: Iterable[str] = (),
        model_input_names: Sequence[str] | None = None,
        add_prefix_space: bool | None = None,
        foreign: TokenizerDefinition | None = None,
        **special_tokens: str,
    ) -> None:
        if unknown := special_tokens.keys() - SPECIAL_TOKENS.keys():
            raise TypeError(f"BertTokenizer has no argument {min(unknown)!r}")
        if isinstance(vocab_file, str | os.PathLike):
            vocab_file = serialization.read_vocab(Path(vocab_file))
        tokens = serialization.sort_tokens_by_id(vocab_file) if isinstance(vocab_file, Mapping) else vocab_file
        super().__init__(tokens, added_tokens or {}, special_tokens)
        self.add_tokens(additional_special_tokens, special_tokens=True)
        self.do_lower_case = not serialization.has_capitals(tokens) if do_lower_case is None else do_lower_case
        self.do_basic_tokenize = do_basic_tokenize
        self.never_split = None if never_split is None else tuple(never_split)
        self.tokenize_chinese_chars = tokenize_chinese_chars
        self.strip_accents = strip_accents
        self.split_special_tokens = split_special_tokens
        if model_max_length < 2:
            raise ValueError(f"model_max_length must be at least 2, not {model_max_length}")
        if padding_side not in ("left", "right"):
            raise ValueError(f"padding_side must be 'left' or 'right', not {padding_side!r}")
        if truncation_side not in ("left", "right"):
            raise ValueError(f"truncation_side must be 'left' or 'right', not {truncation_side!r}")
        self.model_max_length = model_max_length
        self.padding_side = padding_side
        self.truncation_side = truncation_side
        self.model_input_names = tuple(model_input_names or self.model_input_names)
        self.add_prefix_space = add_prefix_space
        self.foreign = foreign
        if foreign:
            self.bos_token = self.cls_token
            self.bos_token_id = self.cls_token_id
            self.eos_token = self.sep_token
            self.eos_token_id = self.sep_token_id
            self.num_special_tokens_to_add(pair=True)  # creates the backend, so that an invalid file raises here

    @classmethod
    @accept_source_keywords
    @accept_tokenizer_keywords
    def from_pretrained(cls, name: PathLike | CheckpointSource, **options: object) -> Self:
        """Load the tokenizer of the checkpoint `name`, which is a path or a model name on the hub.

        `options` are hub options, such as `revision`, or constructor arguments that override the saved settings.
        """
        source = CheckpointSource.open(name, options)
        options.pop("use_fast", None)
        arguments = source.read_consistently(lambda: serialization.read_arguments(source))
        wordpiece_options = [key for key in serialization.WORDPIECE_SETTINGS if options.get(key)]
        if "foreign" in arguments and wordpiece_options:
            raise ValueError(
                f"{wordpiece_options[0]} does not apply to {source.name}, whose vocabulary is not WordPiece"
            )
        arguments.update(options)
        try:
            tokenizer = cls(**arguments)
        except ValueError as error:
            raise ValueError(f"{source.name}: {error}") from error
        vars(tokenizer)["name_or_path"] = source.name  # an assignment would discard the backend
        return tokenizer

    @accept_saving_keywords
    def save_pretrained(self, folder: PathLike) -> None:
        """Write the tokenizer's files to the directory `folder`, in a format that transformers also loads."""
        settings = {name: getattr(self, name) for name in serialization.SETTINGS} | self.special_tokens_map
        settings["model_input_names"] = self.model_input_names
        with stage_directory_update(folder, (*OLD_TOKENIZER_FILES, "vocab.txt")) as staging:
            if self.foreign and isinstance(self.backend, TokenizersBackend):
                settings["add_prefix_space"] = self.add_prefix_space
                serialized_json = self.backend.library.to_str()
                serialization.write_tokenizers_files(staging, serialized_json, self.foreign.tokenizer_class, settings)
            else:
                tokens = self._tokens[: self.vocab_size]
                serialization.write_wordpiece_files(staging, tokens, self.added_tokens_decoder, settings)

    def save_vocabulary(self, save_directory: PathLike, filename_prefix: str | None = None) -> tuple[str, ...]:
        """Write the vocabulary, without added tokens, to `save_directory`, and return the paths of its files.

        Each file name starts with `filename_prefix` and a hyphen, if that is passed.
        """
        with stage_directory_update(save_directory) as staging:
            if isinstance(self.backend, TokenizersBackend):
                paths = list(map(Path, self.backend.library.model.save(str(staging), filename_prefix)))
            else:
                paths = [staging / (f"{filename_prefix}-vocab.txt" if filename_prefix else "vocab.txt")]
                serialization.write_vocab(paths[0], self._tokens[: self.vocab_size])
        return tuple(str(Path(save_directory, path.name)) for path in paths)

    @KeywordRules(
        aliases={"text_iterator": "texts"},
        ignored=("length",),
        disabled={"new_special_tokens": None, "special_tokens_map": None},
    )
    def train_new_from_iterator(self, texts: Iterable[str | Iterable[str]], vocab_size: int) -> Self:
        """Return a tokenizer with the same settings and special tokens, and a vocabulary that is learned from `texts`.

        `texts` and `vocab_size` are as in `train_tokenizer`.
        """
        if not isinstance(self.backend, WordPieceBackend):
            raise ValueError("only a WordPiece vocabulary can be trained, and this tokenizer has another type")
        role_tokens = [self.pad_token, self.unk_token, self.cls_token, self.sep_token, self.mask_token]
        special_tokens = list(dict.fromkeys(role_tokens + self.all_special_tokens))
        settings = {name: getattr(self, name) for name in (*serialization.SETTINGS, "model_input_names")}
        settings |= self.special_tokens_map
        tokens = learn_vocabulary(texts, vocab_size, special_tokens, self.backend)
        return type(self)(tokens, additional_special_tokens=special_tokens, **settings)

    @cached_property
    def backend(self) -> Backend:
        """The object that encodes texts. It is created again after a setting changes or a token is added."""
        if self.foreign:
            return self._create_tokenizers_backend(self.foreign, self.add_prefix_space)
        basic = BasicTokenizer(self.do_lower_case, self.never_split, self.tokenize_chinese_chars, self.strip_accents)
        added_tokens = {
            token_id: token
            for token_id, token in self.added_tokens_decoder.items()
            if not (token.special and self.split_special_tokens)
        }
        wordpiece = WordpieceTokenizer(self._pieces, self.unk_token)
        return WordPieceBackend(basic if self.do_basic_tokenize else None, wordpiece, added_tokens)

    @cached_property
    def _word_backend(self) -> Backend:
        """The backend for pre-split words. Without a prefix space, RoBERTa encodes a word as a continuation."""
        if self.foreign and not self.add_prefix_space:
            return self._create_tokenizers_backend(self.foreign, add_prefix_space=True)
        return self.backend

    def _create_tokenizers_backend(
        self, definition: TokenizerDefinition, add_prefix_space: bool | None
    ) -> TokenizersBackend:
        return TokenizersBackend(
            definition.definition,
            self.added_tokens_decoder,
            cls_token_id=self.cls_token_id,
            sep_token_id=self.sep_token_id,
            do_lower_case=self.do_lower_case,
            add_prefix_space=add_prefix_space,
            split_special_tokens=self.split_special_tokens,
            tokenizer_class=definition.tokenizer_class,
        )

    def _discard_backends(self) -> None:
        for name in _CACHED_BACKENDS:
            self.__dict__.pop(name, None)

    def __setattr__(self, name: str, value: object) -> None:
        self._discard_backends()
        super().__setattr__(name, value)

    def _register_token(self, token: AddedToken) -> int:
        self._discard_backends()
        return super()._register_token(token)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in self.__dict__.items() if name not in _CACHED_BACKENDS}

    @accept_encoding_keywords
    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        """Return the tokens of `text`, between [CLS] and [SEP] if `add_special_tokens` is true."""
        tokens = [self._tokens[token_id] for token_id in self.backend.encode_text(check_texts([text])[0])]
        return [self.cls_token, *tokens, self.sep_token] if add_special_tokens else tokens

    def encode(self, text: Text, text_pair: Text | None = None, **options: Any) -> Any:
        """Return the "input_ids" of `tokenizer(text, text_pair, **options)`."""
        return self(text, text_pair, **options)["input_ids"]

    def encode_plus(self, text: Text, text_pair: Text | None = None, **options: Any) -> BatchEncoding:
        """Return `tokenizer(text, text_pair, **options)` for one sample, as transformers 4 does."""
        if not isinstance(text, str) and not options.get("is_split_into_words"):
            raise TypeError("encode_plus takes one string, or its words with is_split_into_words=True")
        return self(text, text_pair, **options)

    def batch_encode_plus(self, batch_text_or_text_pairs: Iterable[Text], **options: Any) -> BatchEncoding:
        """Return `tokenizer(batch_text_or_text_pairs, **options)`, as transformers 4 does."""
        return self(batch_text_or_text_pairs, **options)

    @property
    def max_len_single_sentence(self) -> int:
        return self.model_max_length - self.num_special_tokens_to_add()

    @property
    def max_len_sentences_pair(self) -> int:
        return self.model_max_length - self.num_special_tokens_to_add(pair=True)

    def num_special_tokens_to_add(self, pair: bool = False) -> int:
        """Return the number of [CLS] and [SEP] tokens that are added to one text, or to a `pair` of texts."""
        return 2 + self.backend.separators if pair else 2

    @property
    def second_token_type(self) -> int:
        """The token type that the model receives for the second text of a pair."""
        return self.backend.second_token_type if "token_type_ids" in self.model_input_names else 0

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        """Join `tokens` into text."""
        if isinstance(self.backend, TokenizersBackend):
            return self.backend.decode_tokens(tokens)
        return super().convert_tokens_to_string(tokens)

    @accept_encoding_keywords
    def __call__(
        self,
        text: Texts,
        text_pair: Texts | None = None,
        *,
        add_special_tokens: bool = True,
        padding: Padding = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        stride: int = 0,
        is_split_into_words: bool = False,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        return_tensors: str | None = None,
        return_token_type_ids: bool | None = None,
        return_attention_mask: bool | None = None,
        return_overflowing_tokens: bool = False,
        return_special_tokens_mask: bool = False,
        return_offsets_mapping: bool = False,
        return_length: bool = False,
    ) -> BatchEncoding:
        """Encode one text or a batch of texts, each with an optional second text.

        Args:
            text: A text, or a batch of texts or of pairs.
            text_pair: The second text, or one for each text of the batch.
            add_special_tokens: Add [CLS] and [SEP].
            padding: True or "longest" pads to the longest row, and "max_length" pads to `max_length`.
            truncation: True or "longest_first", "only_first" or "only_second". None truncates if `max_length` is set
                and `padding` is false.
            max_length: The length for truncation and padding. The default is `model_max_length`.
            stride: The number of tokens by which consecutive overflow rows overlap.
            is_split_into_words: Each text is a list of words.
            pad_to_multiple_of: Round the padded length up to a multiple of this value.
            padding_side: "left" or "right", instead of the tokenizer's setting.
            return_tensors: "pt" for torch tensors, "np" for numpy arrays, or None for lists.
            return_token_type_ids: Include "token_type_ids". None includes them if they are in `model_input_names`.
            return_attention_mask: Include "attention_mask". Only False omits it.
            return_overflowing_tokens: Return truncated tokens in additional rows, with "overflow_to_sample_mapping".
            return_special_tokens_mask: Include "special_tokens_mask".
            return_offsets_mapping: Include "offset_mapping", the character range of each token.
            return_length: Include "length", the token count of each row after padding.
        """
        first_texts, second_texts, is_batch = _convert_to_batch(text, text_pair, is_split_into_words)
        backend = self._word_backend if is_split_into_words else self.backend
        first_ids = _encode_texts(backend, first_texts, is_split_into_words)
        second_ids = _encode_texts(backend, second_texts, is_split_into_words) if second_texts else []

        if truncation is None:  # as in transformers
            truncation = max_length is not None and padding is False
        if max_length is None:
            max_length = self.model_max_length
        truncation_options = TruncationOptions(
            truncation,
            max_length,
            special_token_count=self.num_special_tokens_to_add(second_texts is not None) if add_special_tokens else 0,
            stride=stride if return_overflowing_tokens else None,
            side=self.truncation_side,
        )
        rows = truncation_options.compute_rows(list(map(len, first_ids)), list(map(len, second_ids)))

        start_ids = [self.cls_token_id] if add_special_tokens else []
        end_ids = [self.sep_token_id] if add_special_tokens else []
        extra_separator_ids = end_ids * (backend.separators - 1)
        ids = [[*start_ids, *first_ids[sample_index][first_slice], *end_ids] for sample_index, first_slice, _ in rows]
        first_lengths = list(map(len, ids))
        if second_ids:
            for row_ids, (sample_index, _, second_slice) in zip(ids, rows, strict=True):
                if second_slice is not None:
                    row_ids += extra_separator_ids + second_ids[sample_index][second_slice] + end_ids
        lengths = list(map(len, ids))

        columns: TokenColumns = {"input_ids": ids}
        if return_token_type_ids or (return_token_type_ids is None and "token_type_ids" in self.model_input_names):
            columns["token_type_ids"] = [
                [0] * first_length + [backend.second_token_type] * (length - first_length)
                for first_length, length in zip(first_lengths, lengths, strict=True)
            ]
        if return_attention_mask is not False:
            columns["attention_mask"] = [[1] * length for length in lengths]
        if return_special_tokens_mask:
            columns["special_tokens_mask"] = [self.get_special_tokens_mask(row_ids) for row_ids in ids]
        padding_side = padding_side or self.padding_side
        columns = pad_columns(columns, self.pad_token_id, padding, max_length, pad_to_multiple_of, padding_side)
        padded_ids = columns["input_ids"]

        @lru_cache(maxsize=2)  # the overflow rows of one sample are consecutive
        def get_spans(sample_index: int, sequence_index: int) -> list[Span]:
            texts = second_texts if sequence_index and second_texts else first_texts
            return _compute_spans(backend, texts[sample_index])

        def align_row(row_index: int) -> list[TokenAlignment]:
            sample_index, first_slice, second_slice = rows[row_index]
            # The fields of TokenAlignment after `token`. They are empty for [CLS], [SEP] and padding.
            positions: list[tuple[int, ...]] = [()] * len(start_ids)
            for sequence_index, token_slice in enumerate((first_slice, second_slice)):
                if token_slice is not None:
                    spans = get_spans(sample_index, sequence_index)[token_slice]
                    positions += [()] * len(extra_separator_ids) * sequence_index
                    positions += [(sequence_index, span.word, span.start, span.end) for span in spans]
                    positions += [()] * len(end_ids)
            pad_positions: list[tuple[int, ...]] = [()] * (len(padded_ids[row_index]) - len(positions))
            positions = pad_positions + positions if padding_side == "left" else positions + pad_positions
            return [
                TokenAlignment(self._tokens[token_id], *position)
                for token_id, position in zip(padded_ids[row_index], positions, strict=False)
            ]

        data: dict[str, Sequence[object]] = dict(columns)
        if return_offsets_mapping:
            data["offset_mapping"] = [
                [(alignment.start, alignment.end) for alignment in align_row(row_index)]
                for row_index in range(len(rows))
            ]
        if return_length:
            data["length"] = list(map(len, padded_ids))
        if return_overflowing_tokens:
            data["overflow_to_sample_mapping"] = [sample_index for sample_index, _, _ in rows]
        if is_batch or return_tensors or return_overflowing_tokens:
            return BatchEncoding(convert_to_tensors(data, return_tensors), align_row, len(rows))
        single_row = {name: column if name == "length" else column[0] for name, column in data.items()}
        return BatchEncoding(single_row, align_row, len(rows))

    @accept_encoding_keywords
    def pad(
        self,
        encoded: Mapping[str, Any] | Sequence[Mapping[str, object]],
        padding: Padding = True,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        return_attention_mask: bool | None = None,
        return_tensors: str | None = None,
    ) -> BatchEncoding:
        """Pad rows that were encoded separately, for example as the `collate_fn` of a DataLoader.

        `encoded` is a list of rows or a dict of columns. Columns that are not model inputs, such as labels, are not
        padded. The other parameters are those of `__call__`.
        """
        if not isinstance(encoded, Mapping):
            encoded = {name: [row[name] for row in encoded] for name in encoded[0]}
        columns = {
            name: [value.tolist() if hasattr(value, "tolist") else value for value in column]
            for name, column in encoded.items()
        }
        if return_attention_mask is not False and "attention_mask" not in columns:
            columns["attention_mask"] = [[1] * len(ids) for ids in columns["input_ids"]]
        max_length = max_length or self.model_max_length
        padding_side = padding_side or self.padding_side
        columns = pad_columns(columns, self.pad_token_id, padding, max_length, pad_to_multiple_of, padding_side)
        return BatchEncoding(convert_to_tensors(columns, return_tensors))


def train_tokenizer(
    texts: Iterable[str | Iterable[str]], vocab_size: int = 30522, do_lower_case: bool = True
) -> BertTokenizer:
    """Learn a WordPiece vocabulary. The same texts always give the same vocabulary.

    Args:
        texts: Texts, or batches of texts. They are read once, so a generator or an open file may exceed the memory.
        vocab_size: The number of tokens, including the special tokens. A short text may give fewer.
        do_lower_case: Convert text to lowercase, and remove its accents.
    """
    return BertTokenizer(list(SPECIAL_TOKENS.values()), do_lower_case).train_new_from_iterator(texts, vocab_size)


def _encode_texts(backend: Backend, texts: Sequence[Text], is_split_into_words: bool) -> list[list[int]]:
    if is_split_into_words:
        return [list(chain.from_iterable(map(backend.encode_text, words))) for words in texts]
    return backend.encode_batch(cast("Sequence[str]", texts))


def _compute_spans(backend: Backend, text: Text) -> list[Span]:
    """Return the span of each token. For pre-split words, the character indices are relative to each word."""
    if isinstance(text, str):
        return backend.compute_spans(text)
    return [span._replace(word=index) for index, word in enumerate(text) for span in backend.compute_spans(word)]


def _convert_to_batch(
    text: Texts, text_pair: Texts | None, is_split_into_words: bool
) -> tuple[Sequence[Text], Sequence[Text] | None, bool]:
    """Validate the input of a call, and return the first texts, the second texts, and whether it is a batch."""
    is_batch = isinstance(text, Iterable) and not isinstance(text, str | bytes)
    if hasattr(text, "columns") or isinstance(text, Mapping):
        raise TypeError(f"expected a text or a sequence of texts, got a {type(text).__name__}")
    if is_split_into_words and not is_batch:
        raise ValueError("is_split_into_words=True requires a list of words, or a batch of such lists")
    samples: Sequence[Texts] = list(text) if is_batch else [text]
    if is_split_into_words and (not samples or isinstance(samples[0], str)):
        is_batch = False
        samples = [cast(Text, samples)]
    first_texts: Sequence[Texts] = samples
    second_texts: Sequence[Texts] | None = None
    if text_pair is not None:
        second_texts = list(text_pair) if is_batch and not isinstance(text_pair, str) else [text_pair]
    elif not is_split_into_words and samples and all(map(_is_pair, samples)):
        first_texts, second_texts = zip(*samples, strict=True)
    if second_texts is not None and len(second_texts) != len(first_texts):
        raise ValueError(f"text has {len(first_texts)} texts, but text_pair has {len(second_texts)}")

    def check_rows(rows: Sequence[Texts]) -> Sequence[Text]:
        return [check_texts(words) for words in rows] if is_split_into_words else check_texts(rows)

    return check_rows(first_texts), None if second_texts is None else check_rows(second_texts), is_batch


def _is_pair(sample: object) -> bool:
    return isinstance(sample, tuple | list) and len(sample) == 2
