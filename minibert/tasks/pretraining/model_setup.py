"""The model and the tokenizer that pretraining starts from: a checkpoint, or new weights and a new vocabulary."""

import re
from functools import partial
from itertools import islice

from torch import nn

from ...config import BertConfig
from ...filesystem.files import JsonObject
from ...heads import BertForMaskedLM, BertForPreTraining
from ...options import PretrainOptions
from ...tokenization import BertTokenizer
from ...tokenization.vocabulary import SPECIAL_TOKENS
from ...training.context import TrainingContext
from ...training.hyperparameters import select_default_model
from ...training.model_setup import ModelSetup, compute_checksum, load_checkpoint, load_tokenizer
from ...training.pipeline import freeze_modules
from ...training.process_state import use_seed
from ...weights.checkpoint import read_tensors
from ...weights.source import CheckpointSource, PathLike
from .corpus import TextFiles, read_text_lines

HEAD_SIZE = 64
_SAMPLE_LINES = 2000


def set_up_masked_lm(
    context: TrainingContext, model: PathLike | None, files: TextFiles, options: PretrainOptions
) -> ModelSetup[nn.Module]:
    """Load or create the model. With `vocab_size` or `shape`, and without a `model`, no checkpoint is opened."""
    samples = [list(islice(read_text_lines(path, files.file_options), _SAMPLE_LINES)) for path in files.paths]
    for path, sample in zip(files.paths, samples, strict=True):
        if options.whole_word and len(re.findall(r"[\u4e00-\u9fff]{9}", "".join(sample))) > len(sample) / 10:
            raise ValueError(f"{path}: whole-word masking of Chinese needs text with spaces between its words")
    if not model and (options.vocab_size or options.shape):
        context.check_checkpoint_options(applicable=["hidden_act"])
        return _create_model(context, None, files, options)
    source = context.open_source(model or select_default_model(samples[0], context.logger.log_note))
    if options.from_scratch:
        return _create_model(context, source, files, options)
    return source.read_consistently(lambda: _load_model(context, source, options))


def parse_shape(shape: str) -> JsonObject:
    """Return the settings of BertConfig for `shape`. There is one attention head for each 64 dimensions, or two.

    >>> parse_shape("4x256x1024")
    {'num_hidden_layers': 4, 'hidden_size': 256, 'intermediate_size': 1024, 'num_attention_heads': 4}
    """
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", str(shape))):
        raise ValueError(f"`shape` must be layers x width x feed-forward size, such as 4x256x1024, not {shape!r}")
    layer_count, hidden_size, intermediate_size = map(int, match.groups())
    head_count = max(hidden_size // HEAD_SIZE, 2)
    if hidden_size % head_count:
        raise ValueError(
            f"`shape` has the width {hidden_size}, which {head_count} attention heads cannot share equally: "
            f"use a multiple of {HEAD_SIZE}"
        )
    return {
        "num_hidden_layers": layer_count,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": head_count,
    }


def _load_model(context: TrainingContext, source: CheckpointSource, options: PretrainOptions) -> ModelSetup[nn.Module]:
    tokenizer = load_tokenizer(context, source)
    if options.next_sentence:
        return load_checkpoint(context, BertForPreTraining, source, tokenizer)
    if "cls.seq_relationship.weight" not in read_tensors(source):
        return load_checkpoint(context, BertForMaskedLM, source, tokenizer)
    # The pooler and the pair head are saved unchanged, so that a classifier can start from the pooler.
    setup = load_checkpoint(context, BertForPreTraining, source, tokenizer)
    freeze_modules(context, *map(setup.model.get_submodule, ("bert.pooler", "cls.seq_relationship")))
    return setup


def _create_model(
    context: TrainingContext, source: CheckpointSource | None, files: TextFiles, options: PretrainOptions
) -> ModelSetup[nn.Module]:
    """`source` gives the config unless there is a `shape`, and the vocabulary unless there is a `vocab_size`."""
    read_inputs = partial(_read_config_and_tokenizer, context, source, options.shape)
    config, tokenizer, min_vocab_size = source.read_consistently(read_inputs) if source else read_inputs()
    checksum = compute_checksum(context, [config])
    has_new_vocabulary = bool(options.vocab_size or not source)
    if has_new_vocabulary:
        tokenizer = _train_tokenizer(context, tokenizer, files, options.vocab_size or BertConfig.vocab_size)
        min_vocab_size = 0
    if has_new_vocabulary or options.shape:
        config.pad_token_id = tokenizer.pad_token_id
        tokenizer.model_max_length = config.max_position_embeddings
    config.vocab_size = max(min_vocab_size, len(tokenizer))

    with use_seed(context.options.seed):
        model = BertForPreTraining(config) if options.next_sentence else BertForMaskedLM(config)
    shape = f"{config.num_hidden_layers}x{config.hidden_size}x{config.intermediate_size}"
    if source is None:
        return ModelSetup(model, tokenizer, name_prefix=f"BERT {shape}", checksum=checksum)
    name_prefix = f"BERT {shape} with the tokenizer of" if options.shape else ""
    return ModelSetup(model, tokenizer, source.name, name_prefix, checksum)


def _read_config_and_tokenizer(
    context: TrainingContext, source: CheckpointSource | None, shape: str | None
) -> tuple[BertConfig, BertTokenizer, int]:
    """Also return the `vocab_size` that the config file states, or 0."""
    tokenizer = load_tokenizer(context, source) if source else BertTokenizer(list(SPECIAL_TOKENS.values()))
    if source and not shape:
        config = BertConfig.from_pretrained(source, **context.config_overrides)
        return config, tokenizer, source.read_config().get("vocab_size", 0)
    config = BertConfig(**(parse_shape(shape) if shape else {}), **context.config_overrides)
    config.max_position_embeddings = max(config.max_position_embeddings, context.options.max_length or 0)
    return config, tokenizer, 0


def _train_tokenizer(
    context: TrainingContext, template: BertTokenizer, files: TextFiles, vocab_size: int
) -> BertTokenizer:
    """Return a tokenizer with the settings of `template`. Training is deterministic, so a resumed run repeats it."""

    def train() -> BertTokenizer:
        if not any(map(str.strip, files.read_lines(template.unk_token))):
            raise ValueError(f"there is no text in {files.display_name}")
        lines = context.logger.track_progress(files.read_lines(template.unk_token), "counting words", " lines")
        return template.train_new_from_iterator(lines, vocab_size)

    tokenizer = context.distributed.run_on_rank_zero(train)
    shortfall = f", since the text is too short for {vocab_size:,}" if len(tokenizer) < vocab_size else ""
    context.logger.log_note(f"Trained a vocabulary of {len(tokenizer):,} tokens{shortfall}.")
    return tokenizer
