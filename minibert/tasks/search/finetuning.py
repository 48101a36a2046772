"""The steps of `Embedder.fit` and `PairScorer.fit`."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import TypeVar

from torch import nn

from ...config import BertConfig
from ...data.pairs import (
    EvaluationPairs,
    PairSource,
    TextPair,
    convert_to_scored_pairs,
    read_evaluation_pairs,
    read_pairs,
)
from ...filesystem.files import JsonObject
from ...heads import BertForSequenceClassification
from ...inference.metadata import ClassifierMetadata, TaskMetadata
from ...inference.model_adapter import get_config
from ...inference.predictor import Predictor
from ...modules import BertModel
from ...options import FileOptions, select_options
from ...reports.retrieval_metrics import NDCG_NAME
from ...tokenization import BertTokenizer
from ...training import hyperparameters, pipeline
from ...training.context import TrainingContext
from ...training.dev_split import prepare_splits
from ...training.model_setup import ModelSetup, StartingModel, reopen_source, set_up_model
from ...training.trainer import Objective
from ...weights.sentence_transformers import update_auxiliary_files
from ...weights.source import CheckpointSource
from .objectives import are_probabilities, create_embedding_objective, create_reranking_objective, get_scores

EMBEDDING = "embedding"
RERANKING = "reranking"

Splits = dict[str, list[TextPair]]


class SearchPredictor(Predictor):
    """An embedder or a reranker."""

    _evaluate_pairs: Callable[..., JsonObject]  # from a list of TextPair to their metrics


PredictorType = TypeVar("PredictorType", bound=SearchPredictor)


def read_pair_splits(
    pairs: PairSource,
    scores: Iterable[object] | None,
    dev: EvaluationPairs | None,
    test: EvaluationPairs | None,
    settings: Mapping[str, object],
) -> Splits:
    """Read the data arguments of `fit`, with the file options in `settings`."""
    options = select_options(FileOptions, settings)
    splits = {"train": read_pairs(pairs, scores, options)}
    for name, data in {"dev": dev, "test": test}.items():
        if data is not None:
            splits[name] = read_evaluation_pairs(data, options)
    return splits


def fit_embedder(
    embedder_class: type[PredictorType],
    context: TrainingContext,
    splits: Splits,
    model: StartingModel,
    tokenizer: BertTokenizer | None,
) -> PredictorType:
    """Train an `embedder_class` on `splits`, from the checkpoint or module `model`."""
    if "dev" not in splits and "dev_share" not in context.explicit_options:
        dev_share = hyperparameters.get_embedding_dev_share(len(splits["train"]))
        context = replace(context, options=replace(context.options, dev_share=dev_share))
    splits = _select_rows(context, splits)
    train = splits["train"]
    context.logger.log_note(f"Task: embedding, with {_describe_embedding_loss(train)}.")
    options = context.options
    rows_per_step = min(len(train), (options.batch_size or len(train)) * options.accumulate)
    if rows_per_step < 2 and not train[0].negatives:
        raise ValueError("this loss compares pairs with each other: `batch_size` and the row count must be at least 2")

    context = replace(context, options=replace(options, dropout=options.dropout or 0.0))
    start, source = _open_starting_model(context, model, train, hyperparameters.ENGLISH_SENTENCES)
    setup = set_up_model(context, BertModel, start, copy.deepcopy(tokenizer), [])
    poolers = [module.pooler for module in setup.model.modules() if isinstance(module, BertModel) and module.pooler]
    pipeline.freeze_modules(context, *poolers)  # no gradient reaches them
    embedder = _create_predictor(context, embedder_class, setup, source, TaskMetadata(task=EMBEDDING))
    objective = create_embedding_objective(embedder, train)
    has_scores = train[0].score is not None
    is_embedder = source is not None and bool(source.read_modules())
    defaults = hyperparameters.get_embedding_defaults(embedder.config, len(train), has_scores, is_embedder)
    _train_and_report(context, setup, embedder, objective, defaults, splits)
    return embedder


def fit_reranker(
    scorer_class: type[PredictorType],
    context: TrainingContext,
    splits: Splits,
    model: StartingModel,
    tokenizer: BertTokenizer | None,
) -> PredictorType:
    """Train a `scorer_class` on `splits`, from the checkpoint or module `model`. A head with one output is kept."""
    splits = _select_rows(context, {name: convert_to_scored_pairs(pairs) for name, pairs in splits.items()})
    train = splits["train"]
    scores = get_scores(train)
    mapping = "" if are_probabilities(scores) else ", which are mapped linearly to the range from 0 to 1"
    description = f"binary cross-entropy on labels from {scores.min():g} to {scores.max():g}{mapping}"
    context.logger.log_note(f"Task: reranking, with {description}.")

    start, source = _open_starting_model(context, model, train, hyperparameters.ENGLISH_RERANKER)
    config = get_config(start) if isinstance(start, nn.Module) else BertConfig.from_pretrained(start)
    has_one_output = len(config.id2label) == 1
    has_new_head = isinstance(start, BertForSequenceClassification) and "classifier" in start.find_untrained_modules()
    labels = list(config.id2label.values()) if has_one_output else ["score"]
    setup = set_up_model(
        context, BertForSequenceClassification, start, copy.deepcopy(tokenizer), [], labels, problem_type="regression"
    )
    scorer = _create_predictor(context, scorer_class, setup, source, ClassifierMetadata(task=RERANKING, pairs=True))
    objective = create_reranking_objective(scorer, train)
    has_trained_head = has_one_output and not has_new_head
    defaults = hyperparameters.get_reranking_defaults(scorer.config, len(train), has_trained_head, context.options)
    _train_and_report(context, setup, scorer, objective, defaults, splits)
    return scorer


def _select_rows(context: TrainingContext, splits: Splits) -> Splits:
    """Hold out a dev split if there is none. All rows of one query are in the same split."""
    splits = prepare_splits(context, splits, attrgetter("query", "passage"), attrgetter("query"))
    distinct_scores = {pair.score for pair in splits["train"]}
    if len(distinct_scores) == 1 and None not in distinct_scores:
        raise ValueError(
            f"every training pair has the score {distinct_scores.pop():g}: add pairs with another score. "
            "An embedder can also train on matching pairs without scores"
        )
    return splits


def _describe_embedding_loss(train: Sequence[TextPair]) -> str:
    if train[0].score is not None:
        return "a ranking loss (CoSENT), since the pairs have scores"
    if negative_count := sum(len(pair.negatives) for pair in train):
        return f"in-batch negatives and {negative_count:,} hard negatives"
    return "in-batch negatives, since the pairs have no scores"


def _open_starting_model(
    context: TrainingContext, model: StartingModel, train: Sequence[TextPair], english_model: str
) -> tuple[CheckpointSource | nn.Module, CheckpointSource | None]:
    """Return the model to start from, and the checkpoint that it is or that it was loaded from."""
    if isinstance(model, nn.Module):
        return model, reopen_source(context, model)
    if not model:
        passages = [pair.passage for pair in train]
        model = hyperparameters.select_default_model(passages, context.logger.log_note, english_model)
    source = context.open_source(model)
    return source, source


def _create_predictor(
    context: TrainingContext,
    predictor_class: type[PredictorType],
    setup: ModelSetup[nn.Module],
    source: CheckpointSource | None,
    metadata: TaskMetadata,
) -> PredictorType:
    """Return a predictor with the sentence-transformers settings of `source`."""
    predictor = pipeline.create_predictor(context, predictor_class, setup, metadata)
    if source is not None:
        predictor._read_sentence_settings(source)
    max_length = pipeline.resolve_max_length(context.options, setup.model, predictor.max_length)
    predictor.max_length = max_length
    predictor.set_metadata(replace(metadata, max_length=max_length))
    # sentence-transformers reads the length from one of these two.
    predictor.tokenizer.model_max_length = max_length
    predictor.auxiliary_files = update_auxiliary_files(
        predictor.auxiliary_files, str(predictor.sentence_class_name), max_length, predictor.config.hidden_size
    )
    return predictor


def _train_and_report(
    context: TrainingContext,
    setup: ModelSetup[nn.Module],
    predictor: SearchPredictor,
    objective: Objective,
    defaults: hyperparameters.Hyperparameters,
    splits: Splits,
) -> None:
    """Evaluate the starting model, train it, and save whichever model did best on dev."""
    evaluate = predictor._evaluate_pairs
    initial_metrics = {name: evaluate(splits[name]) for name in ("dev", "test") if name in splits}
    metric = None
    if "dev" in splits:
        metric_names = [name for name, value in initial_metrics["dev"].items() if isinstance(value, float)]
        default_metric = NDCG_NAME if NDCG_NAME in metric_names else "spearman"
        metric = pipeline.resolve_metric(context.options, default_metric, metric_names)
        objective = replace(
            objective,
            evaluate=lambda: evaluate(splits["dev"]),
            dev_row_count=len(splits["dev"]),
            initial_metrics=initial_metrics["dev"],
        )
    options = replace(context.options, max_length=predictor.max_length, metric=metric)
    fingerprint_data = (splits["train"], splits.get("dev"), sorted(predictor.auxiliary_files.items()))
    result = pipeline.train_model(
        context, setup, predictor, objective, options, defaults, fingerprint_data=fingerprint_data
    )
    scores: JsonObject = {}
    for name, metrics in initial_metrics.items():
        scores[f"{name}_before"] = metrics
        scores[name] = evaluate(splits[name])
    pipeline.finish_run(context, setup, predictor, result, scores)
