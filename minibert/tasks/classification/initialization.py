"""What a classifier starts from: which model, which of its classes, and whether training is few-shot."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from torch import nn

from ...data.examples import Examples
from ...data.label_parsing import normalize_label
from ...data.labels import PROBLEM_TYPES, REGRESSION, LabelSpace
from ...filesystem.files import JsonObject
from ...heads import BertForSequenceClassification
from ...inference.metadata import ClassifierMetadata, Label
from ...inference.model_adapter import get_config
from ...options import BaselineOptions, ClassifierOptions
from ...tokenization import BertTokenizer
from ...training.context import TrainingContext
from ...training.hyperparameters import ENGLISH, ENGLISH_SENTENCES, select_default_model
from ...training.model_setup import ModelSetup, StartingModel, set_up_model
from ...training.pipeline import create_predictor, resolve_max_length
from ...weights.source import CheckpointSource
from . import few_shot, saved_classes
from .base import BaseClassifier
from .baseline_setup import set_up_baseline
from .evaluation import MetricFunction
from .objective import CustomLoss

ClassifierType = TypeVar("ClassifierType", bound=BaseClassifier)


@dataclass(frozen=True, kw_only=True)
class ClassifierSettings:
    """The arguments of `fit` that only a classifier has."""

    options: ClassifierOptions
    baseline_options: BaselineOptions
    loss: CustomLoss | None
    metric: MetricFunction | None


@dataclass(frozen=True)
class TrainingPlan:
    model: StartingModel  # a CheckpointSource for a BERT checkpoint, and otherwise what the caller gave
    label_space: LabelSpace
    is_few_shot: bool  # then no rows are held out by default
    fits_head_first: bool  # with a linear probe, as few-shot training always does
    saved_classes: Sequence[Label]  # of a head that is continued
    saved_metadata: ClassifierMetadata | None = None  # if minibert trained the model on some of these classes
    logit_offsets: np.ndarray | None = None  # see saved_classes.compute_logit_offsets

    @property
    def may_have_seen_rows(self) -> bool:
        return self.saved_metadata is not None

    @property
    def is_new_class(self) -> list[bool]:
        saved_keys = set(map(normalize_label, self.saved_classes))
        return [normalize_label(name) not in saved_keys for name in self.label_space.classes]


def plan_training(
    context: TrainingContext,
    settings: ClassifierSettings,
    train: Examples,
    label_space: LabelSpace,
    model: StartingModel,
) -> TrainingPlan:
    options = settings.options
    is_checkpoint = options.arch == "bert" and not isinstance(model, nn.Module)
    if options.new_head and not is_checkpoint:
        raise ValueError("`new_head` is for a BERT checkpoint")
    unmet_requirement = few_shot.find_unmet_requirement(train, label_space, is_checkpoint and not settings.loss)
    is_few_shot = _select_few_shot(context, options, train, label_space, unmet_requirement)

    classes: Sequence[Label] = []
    metadata_entry: JsonObject = {}
    if isinstance(model, nn.Module):
        metadata_entry = getattr(get_config(model), "minibert", {})
    elif is_checkpoint:
        english_model = ENGLISH_SENTENCES if is_few_shot else ENGLISH
        name = model or select_default_model(train.texts, context.logger.log_note, english_model)
        model = context.open_source(name)
        config = model.read_consistently(model.read_config)
        metadata_entry = config.get("minibert", {})
        classes = [] if options.new_head else saved_classes.read_saved_classes(config, label_space)
        if classes and not context.legacy_rules:
            saved_classes.check_saved_classes_have_rows(classes, label_space, train, model.name)
    if context.legacy_rules:
        classes, label_space = saved_classes.restore_legacy_classes(classes, label_space, context.legacy_rules)
        return TrainingPlan(model, label_space, is_few_shot, is_few_shot, classes)

    metadata = ClassifierMetadata.from_dict(metadata_entry)
    shared_keys = set(map(normalize_label, metadata.classes)) & set(map(normalize_label, label_space.classes))
    saved_metadata = metadata if metadata.task == label_space.task and shared_keys else None
    fits_head_first = is_few_shot
    if options.few_rows is None and not (is_few_shot or unmet_requirement or classes):
        assert isinstance(model, CheckpointSource)
        fits_head_first = few_shot.shortens_fine_tuning(train, label_space, context.options, model)
    plan = TrainingPlan(model, label_space, is_few_shot, fits_head_first, classes, saved_metadata)
    if not classes:
        return plan
    return replace(plan, logit_offsets=saved_classes.compute_logit_offsets(label_space, train, plan.is_new_class))


def _select_few_shot(
    context: TrainingContext,
    options: ClassifierOptions,
    train: Examples,
    label_space: LabelSpace,
    unmet_requirement: str | None,
) -> bool:
    if options.few_rows and unmet_requirement:
        raise ValueError(f"`few_rows` does not apply: {unmet_requirement}")
    if options.few_rows is not None:
        return options.few_rows
    if unmet_requirement or (context.legacy_rules and not context.legacy_rules.has_few_shot):
        return False
    return few_shot.is_default(train, label_space, context.options)


def create_classifier(
    classifier_class: type[ClassifierType],
    context: TrainingContext,
    settings: ClassifierSettings,
    plan: TrainingPlan,
    tokenizer: BertTokenizer | None,
    train: Examples,
) -> tuple[ModelSetup[nn.Module], ClassifierType]:
    label_space = plan.label_space
    setup = _set_up_model(context, settings, plan, tokenizer, train)
    if plan.saved_classes:
        assert isinstance(setup.model, BertForSequenceClassification)
        saved_classes.rearrange_head(setup.model, plan.saved_classes, label_space)
        counts = f"{len(plan.saved_classes):,} saved classes and {sum(plan.is_new_class):,} new ones"
        context.logger.log_note(f"Continuing {setup.display_name}, with {counts}.")

    inherited = plan.saved_metadata or ClassifierMetadata(long_texts="head-tail")
    metadata = ClassifierMetadata(
        task=label_space.task,
        classes=label_space.classes,
        indexed=label_space.indexed,
        pairs=bool(train.pairs),
        columns=train.columns,
        long_texts=settings.options.long_texts or inherited.long_texts,
        max_length=resolve_max_length(context.options, setup.model, inherited.max_length or 512),
        calibrated=False,
    )
    classifier = create_predictor(context, classifier_class, setup, metadata)
    if train.pairs and classifier.tokenizer.second_token_type and getattr(classifier.config, "type_vocab_size", 2) == 1:
        raise ValueError(f"{setup.name} has one token type, so it cannot read pairs")
    return setup, classifier


def _set_up_model(
    context: TrainingContext,
    settings: ClassifierSettings,
    plan: TrainingPlan,
    tokenizer: BertTokenizer | None,
    train: Examples,
) -> ModelSetup[nn.Module]:
    arch = settings.options.arch
    labels = list(map(str, plan.saved_classes or plan.label_space.classes))
    problem_type = PROBLEM_TYPES[plan.label_space.task]
    if arch != "bert":
        if isinstance(plan.model, nn.Module) or tokenizer is not None:
            raise TypeError(f"arch={arch!r} builds its own model and tokenizer: omit it to train a module of yours")
        return set_up_baseline(context, arch, plan.model, train, labels, settings.baseline_options, problem_type)
    if settings.baseline_options != BaselineOptions():
        raise ValueError("`vectors`, `hidden_size` and similar options are for the baseline models: see `arch`")
    keeps_head = bool(plan.saved_classes) or (plan.label_space.task == REGRESSION and not settings.options.new_head)
    return set_up_model(
        context,
        BertForSequenceClassification,
        plan.model,
        tokenizer,
        train.texts,
        labels,
        problem_type=problem_type,
        keeps_head=keeps_head,
    )
