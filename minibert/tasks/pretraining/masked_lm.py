"""Masked-language-model training on plain text, with next-sentence prediction if asked."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Unpack

from torch import nn

from ...data.batching import count_separators
from ...data.text_files import FilePath
from ...inference.metadata import TaskMetadata
from ...inference.model_adapter import get_config
from ...migrations import PretrainingRules
from ...options import FileOptions, PretrainOptions, select_options
from ...tokenization import BertTokenizer
from ...training.context import TrainingContext, open_training_context
from ...training.dev_split import check_dev_share
from ...training.keywords import PretrainKeywords
from ...training.model_setup import ModelSetup
from ...training.pipeline import create_predictor, finish_run, resolve_max_length, resolve_metric, train_model
from ...training.process_state import use_seed
from ...training.run_logger import Callback
from ...training.trainer import Objective
from ...weights.model_directory import STATE_FILE
from ...weights.source import PathLike
from ..fill_mask import MaskFiller
from .batches import MaskedBatches, compute_pretraining_loss
from .corpus import Corpus, TextFiles, compute_corpus_fingerprint, remove_corpora, write_corpus
from .holdout import hold_out_passages, remove_seen_passages
from .masking import STANDARD_MASK_RATE
from .model_setup import set_up_masked_lm
from .recipes import RECIPES, resolve_recipe_options

MAX_UNKNOWN_FRACTION = 0.1


def pretrain(
    text: FilePath | Sequence[FilePath],
    out: PathLike,
    model: PathLike | None = None,
    *,
    dev: FilePath | None = None,
    callbacks: Sequence[Callback] = (),
    **keywords: Unpack[PretrainKeywords],
) -> MaskFiller:
    """Train a masked language model, and return it.

    Args:
        text: One file or several. A text file has blank lines between documents, and a table has one in each row.
        out: The output directory for the model, its tokenizer, the log and the report.
        model: The checkpoint to continue. With `from_scratch=True`, it gives only the config and the vocabulary, and
            `shape` and `vocab_size` replace those.
        dev: The text for evaluation. By default, documents of `text` are held out.
        callbacks: Functions that receive each entry of the log.
        **keywords: The options in docs/pretraining.md, and those of every training run.
    """
    paths = [text] if isinstance(text, str | os.PathLike) else list(text)
    if not paths:
        raise ValueError("text must name at least one file")
    with open_training_context(out, keywords, callbacks, [PretrainOptions]) as context:
        if context.options.head_lr and not context.directory.is_resumed:
            raise ValueError("`head_lr` does not apply to pretraining, where all weights learn at `lr`")
        check_dev_share(dev is not None, context.options)
        rules = PretrainingRules.from_fingerprint(context.directory.resume_state.get("identity", {}))
        options = resolve_recipe_options(select_options(PretrainOptions, keywords), rules)
        context = replace(context, options=RECIPES[options.recipe].complete_options(context.options))
        files = TextFiles(paths, FileOptions(encoding=options.encoding, text_column=options.text_column), rules)
        corpus_directory = Path(out, "corpus")
        context.cleanup.callback(_remove_finished_corpus, context, corpus_directory)
        setup = set_up_masked_lm(context, model, files, options)

        max_length = resolve_max_length(context.options, setup.model, 128)
        capacity = max_length - 2 - count_separators(setup.tokenizer, options.next_sentence)
        open_corpus = partial(_open_corpus, context, corpus_directory, setup.tokenizer, capacity)
        corpus = open_corpus(files)
        dev_corpus = None if dev is None else open_corpus(replace(files, paths=[dev]))
        train_batches, dev_batches = _split_corpus(context, corpus, dev_corpus, setup.tokenizer, options, rules)
        if context.distributed.rank == 0:
            _describe_corpus(context, setup, train_batches, dev_batches)
        return _train(context, setup, train_batches, dev_batches, max_length, rules)


def _open_corpus(
    context: TrainingContext, directory: Path, tokenizer: BertTokenizer, capacity: int, files: TextFiles
) -> Corpus:
    distributed = context.distributed
    name = compute_corpus_fingerprint(files, tokenizer, capacity)
    if os.environ.get("LOCAL_RANK", "0") == "0" or distributed.world_size == 1:  # once on each machine
        write_corpus(directory, name, files, tokenizer, capacity, context.logger.shows_progress)
    names = distributed.gather_from_all_ranks(name)  # the other ranks wait here
    if ranks := [rank for rank, other_name in enumerate(names) if other_name != names[0]]:
        raise ValueError(f"ranks 0 and {ranks[0]} have different text in {files.display_name}, or different tokenizers")
    return Corpus.open(directory, name)


def _remove_finished_corpus(context: TrainingContext, corpus_directory: Path) -> None:
    """A model directory may be published, so the tokenized text stays only while the run can be resumed."""
    working_directory = context.directory.working_directory
    if working_directory and not (working_directory / STATE_FILE).exists():
        remove_corpora(corpus_directory)


def _split_corpus(
    context: TrainingContext,
    corpus: Corpus,
    dev_corpus: Corpus | None,
    tokenizer: BertTokenizer,
    options: PretrainOptions,
    rules: PretrainingRules,
) -> tuple[MaskedBatches, MaskedBatches]:
    """Returns the training and the dev batches. Without a `dev_corpus`, dev is held out from `corpus`."""
    if dev_corpus is None:
        dev_corpus = corpus
        dev_share = context.options.dev_share
        train_passages, dev_passages = hold_out_passages(corpus.passages, dev_share, context.options.seed)
    else:
        train_passages = corpus.passages
        dev_passages = dev_corpus.passages
    if not context.legacy_rules:
        dev_passages = remove_seen_passages(dev_corpus, dev_passages, corpus, train_passages)
    dev_options = replace(options, mask_rate=STANDARD_MASK_RATE) if rules.has_fixed_dev_mask_rate else options
    train_batches = MaskedBatches(corpus, train_passages, tokenizer, options)
    return train_batches, MaskedBatches(dev_corpus, dev_passages, tokenizer, dev_options)


def _describe_corpus(
    context: TrainingContext, setup: ModelSetup[nn.Module], train: MaskedBatches, dev: MaskedBatches
) -> None:
    """Log the size of the corpus, and warn about a vocabulary that does not fit the text or the config."""
    logger = context.logger
    token_count = len(train.corpus.ids)
    unknown_fraction = train.corpus.count_token(setup.tokenizer.unk_token_id) / token_count
    counts = f"{len(train.passages):,} train and {len(dev.passages):,} dev passages"
    logger.log_note(f"{token_count:,} tokens ({unknown_fraction:.2%} [UNK]) in {counts}.")
    if unknown_fraction > MAX_UNKNOWN_FRACTION:
        logger.log_warning(
            f"{unknown_fraction:.0%} of the tokens are [UNK], so the vocabulary does not cover this text. "
            "Choose a model for its language, or train a vocabulary with `from_scratch=True` and `vocab_size`."
        )
    config_size = get_config(setup.model).vocab_size
    if len(setup.tokenizer) < config_size / 2:
        logger.log_warning(
            f"The vocabulary has {len(setup.tokenizer):,} tokens, but the config has {config_size:,}. "
            "Check that the vocabulary file is complete and belongs to this config."
        )


def _train(
    context: TrainingContext,
    setup: ModelSetup[nn.Module],
    train: MaskedBatches,
    dev: MaskedBatches,
    max_length: int,
    rules: PretrainingRules,
) -> MaskFiller:
    options = train.options
    recipe = RECIPES[options.recipe]
    if options.recipe:
        context.logger.log_note(f"Starting from new weights, with the {options.recipe} recipe.")
    if recipe.initialize_weights:
        with use_seed(context.options.seed):
            recipe.initialize_weights(setup.model, train)
    mask_filler = create_predictor(context, MaskFiller, setup, TaskMetadata(task="pretraining"))
    evaluate = partial(dev.evaluate, setup.model, context) if len(dev.passages) else None
    scores = {"dev_before": evaluate()} if evaluate else {}
    metric_names = ["loss", "accuracy", *["next_sentence_accuracy"] * options.next_sentence]
    objective = Objective(
        row_count=len(train.passages),
        create_batch=train.create_batch,
        compute_loss=compute_pretraining_loss,
        evaluate=evaluate,
        dev_row_count=len(dev.passages),
        head_parameters=set(),
        reports_throughput=True,
    )
    corpus_fingerprints = {"text": train.corpus.fingerprint, "dev": dev.corpus.fingerprint}
    result = train_model(
        context,
        setup,
        mask_filler,
        objective,
        replace(context.options, max_length=max_length, metric=resolve_metric(context.options, "loss", metric_names)),
        recipe.get_hyperparameters(mask_filler.config, train.passages[:, 1]),
        fingerprint_options=corpus_fingerprints | asdict(options) | rules.fingerprint_options,
    )
    result.summary["settings"] |= asdict(options)
    if evaluate:
        scores["dev"] = evaluate()
    finish_run(context, setup, mask_filler, result, scores)
    return mask_filler
