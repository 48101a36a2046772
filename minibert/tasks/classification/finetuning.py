"""Classifier.fit, step by step: the splits, the starting model, training, calibration and the final scores."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

import numpy as np
from torch import nn

from ...data.batching import TokenizedTexts
from ...data.examples import Examples
from ...data.holdout import group_duplicates
from ...data.labels import REGRESSION, SINGLE_LABEL, LabelSpace
from ...options import TrainingOptions
from ...tokenization import BertTokenizer
from ...training import hyperparameters
from ...training.context import TrainingContext
from ...training.dev_split import check_dev_share, select_unseen_indices, split_dev_indices
from ...training.hyperparameters import Hyperparameters
from ...training.model_setup import ModelSetup, StartingModel
from ...training.pipeline import finish_run, resolve_options, train_model
from ...training.trainer import Objective, TrainingResult
from ...weights.source import CheckpointSource
from . import calibration, few_shot
from .base import BaseClassifier
from .data_summary import describe_data, describe_tokens
from .evaluation import DevEvaluator, Split, compute_final_scores, encode_splits, select_metric
from .initialization import ClassifierSettings, ClassifierType, TrainingPlan, create_classifier, plan_training
from .objective import ClassificationBatches, ClassificationLoss
from .output_transform import fold_output_transform, prepare_head
from .problem_types import compute_class_weights

DEFAULT_LABEL_SMOOTHING = 0.1
OPTIONS_THAT_NEED_DEV = ("dev_share", "patience", "eval_every", "metric")


def fit_classifier(
    classifier_class: type[ClassifierType],
    context: TrainingContext,
    settings: ClassifierSettings,
    examples: Mapping[str, Examples],
    model: StartingModel,
    tokenizer: BertTokenizer | None,
    task: str | None,
) -> ClassifierType:
    label_space = LabelSpace.from_examples(examples["train"], task)
    examples = remove_unlabelled_rows(examples, label_space)
    plan = plan_training(context, settings, examples["train"], label_space, model)
    examples = _select_rows(context, plan, examples)
    splits = encode_splits(examples, plan.label_space)  # an invalid label raises before the model loads
    describe_data(context.logger, examples, plan.label_space, plan.fits_head_first)
    setup, classifier = create_classifier(classifier_class, context, settings, plan, tokenizer, examples["train"])
    training = ClassifierTraining(context, settings, plan, setup, classifier, splits)
    if plan.fits_head_first:
        training.run_head_first()
    else:
        training.run_standard()
    return classifier


def _select_rows(context: TrainingContext, plan: TrainingPlan, splits: Mapping[str, Examples]) -> dict[str, Examples]:
    check_dev_share("dev" in splits, context.options)
    splits = remove_seen_rows(context, splits)
    if plan.may_have_seen_rows and "dev" not in splits and "dev_share" not in context.explicit_options:
        context.logger.log_note(
            "No rows are held out, since the starting model may have trained on them. For dev scores and calibration, "
            "give dev data, or set the dev share if all rows are new."
        )
        return splits
    if plan.is_few_shot and context.explicit_options.isdisjoint(OPTIONS_THAT_NEED_DEV):
        return splits
    return add_dev_split(splits, plan.label_space, context.options, groups_duplicates=not context.legacy_rules)


def remove_unlabelled_rows(splits: Mapping[str, Examples], label_space: LabelSpace) -> dict[str, Examples]:
    return {name: labelled for name, examples in splits.items() if (labelled := label_space.select_labelled(examples))}


def remove_seen_rows(context: TrainingContext, splits: Mapping[str, Examples]) -> dict[str, Examples]:
    """Removes the dev and test rows that duplicate a training row, and any split that becomes empty."""
    train = splits["train"]
    unseen_splits = {"train": train}
    for name in filter(splits.__contains__, ("dev", "test")):
        if bool(splits[name].pairs) != bool(train.pairs):
            raise ValueError(f"train and {name} must both have pairs of texts, or neither")
        if indices := select_unseen_indices(context, name, list(splits[name].keys()), train.keys()):
            unseen_splits[name] = splits[name].take(indices)
    return unseen_splits


def add_dev_split(
    splits: dict[str, Examples], label_space: LabelSpace, options: TrainingOptions, groups_duplicates: bool = True
) -> dict[str, Examples]:
    """Holds out a dev split if there is none."""
    if "dev" in splits:
        return splits
    train = splits["train"]
    groups = group_duplicates(train.keys()) if groups_duplicates else None
    train_indices, dev_indices = split_dev_indices(
        label_space.compute_strata(label_space.encode(train)), groups, options
    )
    if not len(dev_indices):
        return splits
    return splits | {"train": train.take(train_indices.tolist()), "dev": train.take(dev_indices.tolist())}


@dataclass(frozen=True)
class ClassifierTraining:
    """Trains, calibrates and scores `classifier`."""

    context: TrainingContext
    settings: ClassifierSettings
    plan: TrainingPlan
    setup: ModelSetup[nn.Module]
    classifier: BaseClassifier
    splits: dict[str, Split]

    def run_standard(self) -> None:
        classifier = self.classifier
        train = self.splits["train"]
        defaults = self._get_standard_defaults(len(train.examples))
        try:
            result = self._train(train, defaults, self.plan.logit_offsets)
        finally:
            fold_output_transform(classifier)
        if classifier.metadata.output_scale:
            note = "The module itself gives z-scores, which Classifier converts to the labels' units."
            self.context.logger.log_note(note)
        self._calibrate_on_dev()
        self._finish(result, self.splits)

    def _get_standard_defaults(self, row_count: int) -> Hyperparameters:
        options = self.context.options
        label_space = self.classifier.labels
        class_count = len(label_space.classes)
        if self.settings.options.arch == "bert":
            return hyperparameters.get_fine_tuning_defaults(self.classifier.config, row_count, class_count, options)
        if label_space.task == SINGLE_LABEL and class_count == 2 and not self.context.legacy_rules:
            return hyperparameters.get_binary_baseline_defaults(row_count, options)
        return hyperparameters.get_baseline_defaults(row_count, options)

    def run_head_first(self) -> None:
        classifier = self.classifier
        plan = self.plan
        options = self.settings.options
        examples = self.splits["train"].examples
        targets = self.splits["train"].targets
        assert isinstance(targets, np.ndarray)
        assert isinstance(plan.model, CheckpointSource)
        class_weights = compute_class_weights(options.class_weights, plan.label_space, targets)
        has_dev = "dev" in self.splits
        probe = few_shot.fit_linear_probe(
            self.context, classifier, examples, targets, plan.is_new_class, plan.model, class_weights, has_dev
        )
        if plan.is_few_shot:
            defaults = hyperparameters.get_few_shot_defaults(classifier.config, len(probe.train), probe.is_new_head)
        else:
            defaults = hyperparameters.get_head_first_defaults(classifier.config)
        if (rules := self.context.legacy_rules) and rules.learning_rate:
            defaults = defaults._replace(learning_rate=rules.learning_rate, head_learning_rate=rules.learning_rate)
        train = Split(probe.train, plan.label_space.encode(probe.train))
        result = self._train(train, defaults, None if probe.is_new_head else plan.logit_offsets)

        self._calibrate_on_dev()
        if has_dev or not len(probe.rows):
            return self._finish(result, self.splits)
        validated = Split(examples.take(probe.rows.tolist()), targets[probe.rows])
        probe_logits = probe.held_out_logits
        if probe.is_new_head and options.calibrate:
            probe_logits = calibration.calibrate_without_dev(classifier, validated, probe_logits, probe.seen_logits)
        if plan.may_have_seen_rows:  # then the probe's held-out rows were not unseen
            classifier.update_metadata(calibrated=False)
            return self._finish(result, self.splits)
        self._finish(result, self.splits | {"train": validated}, probe_logits)

    def _train(self, train: Split, defaults: Hyperparameters, logit_offsets: np.ndarray | None) -> TrainingResult:
        classifier = self.classifier
        settings = self.settings
        label_space = classifier.labels
        dev = self.splits.get("dev")
        tokens = self._tokenize(train)
        sequences = classifier.create_sequences(tokens)
        dev_sequences = classifier.create_sequences(self._tokenize(dev)) if dev else sequences
        describe_tokens(self.context.logger, tokens, classifier)
        metric_name = "metric" if settings.metric else select_metric(self.context, label_space, train.targets)
        smoothing = self._select_label_smoothing(logit_offsets is not None)
        class_weights = compute_class_weights(settings.options.class_weights, label_space, train.targets)
        targets = prepare_head(classifier, train.examples, train.targets)
        mean, deviation = classifier.metadata.output_scale or (0, 1)
        evaluator = DevEvaluator(classifier, dev, settings.metric, smoothing) if dev else None
        has_batch_norm = any("BatchNorm" in type(module).__name__ for module in self.setup.model.modules())
        objective = Objective(
            row_count=len(sequences),
            create_batch=ClassificationBatches(
                label_space.task, sequences, targets, class_weights, logit_offsets
            ).create_batch,
            compute_loss=ClassificationLoss(label_space, smoothing, settings.loss, mean, deviation),
            evaluate=evaluator.evaluate if evaluator else None,
            on_new_best=evaluator.retain_latest if evaluator else None,
            dev_row_count=len(dev.examples) if dev else 0,
            tokens=tokens,
            is_splittable=not (settings.loss or has_batch_norm),  # these need the batch as a whole
            is_replayable=not settings.loss,
        )
        dev_targets = dev.targets if dev else None
        result = train_model(
            self.context,
            self.setup,
            classifier,
            objective,
            resolve_options(self.context, classifier, metric_name),
            defaults,
            fingerprint_data=(tokens.ids, tokens.lengths, targets, dev_sequences.ids, dev_targets, label_space.classes),
            fingerprint_options=self._get_fingerprint_options(metric_name),
        )
        if evaluator:
            self.splits["dev"] = evaluator.get_best_split()
        return result

    def _tokenize(self, split: Split) -> TokenizedTexts:
        return TokenizedTexts.from_texts(self.classifier.tokenizer, split.examples.texts, split.examples.pairs)

    def _select_label_smoothing(self, has_logit_offsets: bool) -> float:
        options = self.settings.options
        label_space = self.plan.label_space
        if self.settings.loss and (options.label_smoothing or options.class_weights is not None):
            raise ValueError("label_smoothing and class_weights belong to the default loss: apply them in your own")
        if options.label_smoothing and label_space.task == REGRESSION:
            raise ValueError("`label_smoothing` does not apply to regression")
        if options.label_smoothing is not None:
            return options.label_smoothing
        rules = self.context.legacy_rules
        # With two classes, smoothing would give most rows the same score.
        is_binary = len(label_space.classes) == 2 and (not rules or rules.has_few_shot)
        is_unsuitable = is_binary or self.plan.fits_head_first or self.settings.loss or has_logit_offsets
        return DEFAULT_LABEL_SMOOTHING if label_space.task == SINGLE_LABEL and not is_unsuitable else 0.0

    def _get_fingerprint_options(self, metric_name: str) -> dict[str, object]:
        settings = self.settings
        return {
            **asdict(replace(settings.options, long_texts=self.classifier.long_texts)),
            **asdict(settings.baseline_options),
            "metric": getattr(settings.metric, "__name__", metric_name),
            "loss": settings.loss and getattr(settings.loss, "__name__", type(settings.loss).__name__),
        }

    def _calibrate_on_dev(self) -> None:
        if "dev" in self.splits and self.settings.options.calibrate and self.plan.label_space.task != REGRESSION:
            self.splits["dev"] = calibration.calibrate(self.classifier, self.splits["dev"])

    def _finish(self, result: TrainingResult, splits: dict[str, Split], probe_logits: np.ndarray | None = None) -> None:
        metric = self.settings.metric
        scores, error_rows = compute_final_scores(self.context, self.classifier, splits, metric, probe_logits)
        finish_run(self.context, self.setup, self.classifier, result, scores, error_rows)
