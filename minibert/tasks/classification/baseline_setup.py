"""Creates a baseline model for training, with its vocabulary and its initial embeddings."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from itertools import chain

import numpy as np
import torch

from ...baselines import LightConfig, create_baseline
from ...baselines.base import BaselineModel
from ...baselines.word_vectors import read_vectors
from ...data.examples import Examples
from ...filesystem.files import JsonObject
from ...modules import BertModel
from ...options import BaselineOptions
from ...tokenization import BasicTokenizer, BertTokenizer
from ...tokenization.vocabulary import SPECIAL_TOKENS
from ...tokenization.wordpiece import CONTINUATION
from ...training.context import TrainingContext
from ...training.model_setup import ModelSetup, compute_checksum, hide_directories, load_tokenizer
from ...training.pipeline import freeze_modules
from ...training.process_state import use_seed
from ...training.run_logger import RunLogger
from ...weights.source import HUB_OPTIONS, CheckpointSource, PathLike

MAX_WORDS = 100_000
RECURRENT_DEFAULTS = {"hidden_size": 128, "embedding_dropout": 0.5, "token_dropout": 0.2}


def build_tokenizer(words: Iterable[str], characters: Iterable[str]) -> BertTokenizer:
    """Any other word is spelled from the longest known word that starts it, and single characters."""
    letters = sorted(characters)
    pieces = [CONTINUATION + letter for letter in letters if len(BasicTokenizer().tokenize(letter * 2)) == 1]
    tokens = ["[PAD]", *SPECIAL_TOKENS.values(), *words, *letters, *pieces]
    return BertTokenizer(
        list(dict.fromkeys(tokens)), do_lower_case=True, model_max_length=LightConfig.max_position_embeddings
    )


def set_up_baseline(
    context: TrainingContext,
    arch: str,
    checkpoint: PathLike | CheckpointSource | None,
    train: Examples,
    labels: list[str],
    options: BaselineOptions,
    problem_type: str,
) -> ModelSetup[BaselineModel]:
    """With a BERT `checkpoint`, the vocabulary and the embeddings come from it."""
    if checkpoint and options.vectors:
        raise ValueError("the embeddings can start from `model` or from `vectors`, not both")
    if context.options.freeze_layers is not None:
        raise ValueError("`freeze_layers` is for BERT; a baseline model has `freeze_embeddings`")
    context.check_checkpoint_options(HUB_OPTIONS if checkpoint else ())
    if checkpoint:
        source = context.open_source(checkpoint)
        load_bert = partial(BertModel.from_pretrained, source, add_pooling_layer=False)
        tokenizer, bert = source.read_consistently(lambda: (load_tokenizer(context, source), load_bert()))
        vectors = bert.get_input_embeddings().weight.detach()
        token_ids = list(range(len(tokenizer)))
        context.logger.log_note(f"The embeddings and the vocabulary are those of {hide_directories(source.name)}.")
    else:
        tokenizer, token_ids, vectors = _build_vocabulary(train, options.vectors, context.logger)

    config = {"problem_type": problem_type, **get_baseline_config(arch, options, context.options.dropout)}
    if token_ids and config.setdefault("embedding_size", vectors.shape[1]) != vectors.shape[1]:
        size = vectors.shape[1]
        raise ValueError(f"`embedding_size` is {options.embedding_size}, but the loaded vectors have {size}")
    with use_seed(context.options.seed):
        model = create_baseline(LightConfig(arch, len(tokenizer), dict(enumerate(labels)), **config))
    if token_ids:
        weight = model.embedding.weight.data
        weight *= vectors.std() / weight.std()  # words without a vector start at the same scale
        weight[token_ids] = vectors[: len(token_ids)]
    if options.freeze_embeddings:
        freeze_modules(context, model.embedding)
    checksum = compute_checksum(context, [vectors] if token_ids else [])
    return ModelSetup(model, tokenizer, str(checkpoint or ""), f"{arch} on" if checkpoint else arch, checksum)


def _build_vocabulary(
    train: Examples, vectors_file: str | None, logger: RunLogger
) -> tuple[BertTokenizer, list[int], torch.Tensor]:
    """Returns a tokenizer for the training text, and the ids and vectors of its words that the file has."""
    basic = BasicTokenizer()
    counts = Counter(chain.from_iterable(map(basic.tokenize, chain(train.texts, train.pairs or ()))))
    min_count = 2 if counts.total() > 20_000 else 1
    words = [word for word, count in counts.most_common(MAX_WORDS) if count >= min_count]
    vectors = read_vectors(vectors_file, counts, also_first=MAX_WORDS // 2) if vectors_file else {}
    vectors = {word: vector for word, vector in vectors.items() if basic.tokenize(word) == [word]}
    tokenizer = build_tokenizer([*words, *vectors], set("".join(counts)))
    logger.log_note(f"The vocabulary has {len(tokenizer):,} tokens, built from the training text.")
    if vectors_file:
        coverage = sum(counts[word] for word in vectors) / max(counts.total(), 1)
        if not coverage:
            raise ValueError(f"{vectors_file} has no vector for any word of the training text")
        logger.log_note(
            f"{hide_directories(str(vectors_file))} has vectors for {coverage:.1%} of the training text's words."
        )
    return tokenizer, tokenizer.convert_tokens_to_ids(vectors), torch.from_numpy(np.array(list(vectors.values())))


def get_inapplicable_options(arch: str) -> set[str]:
    """Returns the fields of BaselineOptions that the architecture does not have."""
    if arch == "bert":
        return set(BaselineOptions.__annotations__)
    return {"bidirectional", "pooling", "attention_dropout"} if arch == "textcnn" else {"filter_widths"}


def get_baseline_config(arch: str, options: BaselineOptions, dropout: float | None = None) -> JsonObject:
    """Returns keywords for LightConfig."""
    config = {name: value for name, value in asdict(options).items() if value is not None}
    config.pop("vectors", None)
    config.pop("freeze_embeddings")
    if inapplicable := get_inapplicable_options(arch) & config.keys():
        raise ValueError(f"{arch} has no `{min(inapplicable)}`")
    if isinstance(widths := config.get("filter_widths"), str):
        if not all(width.strip().isdecimal() for width in widths.split(",")):
            raise ValueError(f"`filter_widths` must be whole numbers joined by commas, not {widths!r}")
        config["filter_widths"] = tuple(map(int, widths.split(",")))
    if dropout is not None:
        config |= dict.fromkeys(("dropout", "embedding_dropout", "token_dropout"), dropout)
        config.setdefault("attention_dropout", dropout)
    return config if arch == "textcnn" else RECURRENT_DEFAULTS | config
