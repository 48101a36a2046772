"""Few-shot training: a random head would distort the encoder, so a linear probe on the frozen encoder comes first."""

import math
import re
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.batching import Batch, TokenizedTexts
from ...data.examples import Examples
from ...data.labels import SINGLE_LABEL, LabelSpace
from ...heads import BertForSequenceClassification
from ...inference.backend import compute_per_sequence
from ...inference.model_adapter import run_model
from ...options import TrainingOptions
from ...pooling import MeanPooling
from ...training.context import TrainingContext
from ...training.pipeline import apply_dropout_option, freeze_modules
from ...weights import sentence_transformers
from ...weights.source import CheckpointSource
from . import saved_classes
from .base import BaseClassifier
from .linear_probe import FOLDS, Head, assign_folds, create_zero_head, fit_head, predict_out_of_fold
from .problem_types import compute_class_weights

MIN_ROW_LIMIT = 1000  # few-shot training is the default up to this many rows, however few the classes are
MAX_ROWS_PER_CLASS = 100
MAX_ROWS = 10_000
MAX_PROBE_ROWS_PER_CLASS = 250  # with more, standard fine-tuning has at most 5 epochs
MAX_PROBE_ROWS = 50_000  # the probe holds the logits of all rows in memory
MAX_CLASSES = 1000
POOLER_SCALE = 0.25  # of the pooler's inputs, which keeps tanh almost linear
RECTIFIER_SHIFT = 1.0  # of the same, which does so for the ReLU or GELU of BERT's relatives


@dataclass(frozen=True)
class LinearProbe:
    """A head that was fitted on the frozen encoder, and its cross-validation."""

    train: Examples  # perhaps with a row for each class's name
    head: Head
    pooler: Head | None  # for a new head. A saved head keeps its pooler
    rows: np.ndarray  # those that can be cross-validated, since other folds have their class
    held_out_logits: np.ndarray  # of those rows
    seen_logits: np.ndarray  # of the same rows, by the head that was fitted to them

    @property
    def is_new_head(self) -> bool:
        return self.pooler is not None


def find_unmet_requirement(train: Examples, label_space: LabelSpace, is_bert_checkpoint: bool) -> str | None:
    if label_space.task != SINGLE_LABEL or train.pairs or len(label_space.classes) > MAX_CLASSES:
        return f"it is for one label for each single text, among at most {MAX_CLASSES:,} classes"
    return None if is_bert_checkpoint else "it is for a BERT checkpoint with the default loss"


def is_default(train: Examples, label_space: LabelSpace, options: TrainingOptions) -> bool:
    row_limit = min(max(MIN_ROW_LIMIT, MAX_ROWS_PER_CLASS * len(label_space.classes)), MAX_ROWS)
    return len(train) <= row_limit and not _has_schedule(options)


def shortens_fine_tuning(
    train: Examples, label_space: LabelSpace, options: TrainingOptions, source: CheckpointSource
) -> bool:
    """Whether a linear probe replaces the additional epochs that a random head needs for many classes.

    That requires a sentence encoder, whose frozen vectors already separate the classes.
    """
    row_limit = min(MAX_PROBE_ROWS_PER_CLASS * len(label_space.classes), MAX_PROBE_ROWS)
    return len(train) < row_limit and not _has_schedule(options) and bool(source.read_modules())


def _has_schedule(options: TrainingOptions) -> bool:
    """Whether the caller set a schedule, which will have been chosen for standard fine-tuning."""
    return bool(options.lr or options.head_lr or options.epochs or options.max_steps)


def fit_linear_probe(
    context: TrainingContext,
    classifier: BaseClassifier,
    train: Examples,
    targets: np.ndarray,
    is_new: list[bool],
    source: CheckpointSource,
    class_weights: np.ndarray | None,
    has_dev: bool,
) -> LinearProbe:
    """Sets the model's head to the saved one or to a new one, whichever has the lower held-out loss."""
    model = _get_model(classifier)
    has_saved_head = not all(is_new)
    adds_pooling = model.mean_pooling is None and _pools_by_mean(source)
    folds = assign_folds(train.texts, targets, context.options.seed)
    if has_dev and not has_saved_head:  # nothing needs the cross-validation
        folds[:] = -1
    probes = []
    if has_saved_head:
        probes.append(_extend_saved_head(classifier, train, targets, folds, is_new))
    if not (has_saved_head and context.legacy_rules):
        probes.append(_fit_new_head(classifier, train, targets, folds, class_weights, adds_pooling))
    probe = probes[0]
    if len(probes) == 2:
        saved_loss, new_loss = (_compute_held_out_loss(each, targets, probes[1].rows) for each in probes)
        probe = probes[new_loss < saved_loss]
        losses = f"The held-out loss is {saved_loss:.3f} with the saved head and {new_loss:.3f} with a new one"
        context.logger.log_note(f"{losses}, so the {'new' if probe.is_new_head else 'saved'} head is used.")

    _copy_weights(model.classifier, probe.head)
    if probe.pooler is not None:
        _copy_weights(model._pooler.dense, probe.pooler)
        freeze_modules(context, model._pooler)
        if adds_pooling:
            model.mean_pooling = MeanPooling(model.config).eval()
            apply_dropout_option(context, model.mean_pooling)
    if len(probe.train) > len(train):
        context.logger.log_note("The classes' names describe their rows, so each name is one more training row.")
    return probe


def _get_model(classifier: BaseClassifier) -> BertForSequenceClassification:
    model = classifier._backend.model
    assert isinstance(model, BertForSequenceClassification)
    return model


def _pools_by_mean(source: CheckpointSource) -> bool:
    """All but the sentence encoders that were trained to be read at [CLS]."""
    try:
        return sentence_transformers.read_settings(source, "SentenceTransformer").pooling != "cls"
    except ValueError:  # its sentence-transformers settings do not apply here
        return True


def _fit_new_head(
    classifier: BaseClassifier,
    train: Examples,
    targets: np.ndarray,
    folds: np.ndarray,
    class_weights: np.ndarray | None,
    adds_pooling: bool,
) -> LinearProbe:
    """The pooler only centres and scales the vectors."""
    names = [re.sub(r"[_\s]+", " ", str(name)) for name in classifier.labels.classes]
    vectors = _compute_vectors(classifier, train.texts + names, adds_pooling)
    center = vectors[: len(train)].mean(0)
    scale = POOLER_SCALE / float((vectors - center).std().clamp(min=1e-6))
    activation = _get_model(classifier)._pooler.activation
    shift = 0.0 if isinstance(activation, nn.Tanh) else RECTIFIER_SHIFT
    pooler = scale * torch.eye(len(center)), shift - scale * center
    features = activation(scale * (vectors - center) + shift)
    if _names_describe_rows(features[: len(train)] - shift, features[len(train) :], targets):
        labels = [train.labels[row] for row in np.unique(targets, return_index=True)[1]]
        train = replace(train, texts=train.texts + names, labels=train.labels + labels, lines=None)
        targets = np.append(targets, range(len(names)))
        folds = np.append(folds, [-1] * len(names))
    start = create_zero_head(len(names), len(center))
    probe = _cross_validate(train, features[: len(train)], targets, folds, start, None, class_weights)
    return replace(probe, pooler=pooler)


@torch.no_grad()
def _extend_saved_head(
    classifier: BaseClassifier, train: Examples, targets: np.ndarray, folds: np.ndarray, is_new: list[bool]
) -> LinearProbe:
    """Only the new classes' weights are fitted, and all classes count equally."""
    model = _get_model(classifier)
    features = model._pooler(_compute_vectors(classifier, train.texts, False).to(model.device)[:, None]).cpu()
    offsets = saved_classes.compute_logit_offsets(classifier.labels, train, is_new)
    offsets = np.zeros(len(is_new), np.float32) if offsets is None else offsets
    start = model.classifier.weight.detach().cpu(), model.classifier.bias.cpu() + torch.from_numpy(offsets)
    class_weights = compute_class_weights("balanced", classifier.labels, targets)
    probe = _cross_validate(train, features, targets, folds, start, torch.tensor(is_new), class_weights)
    weight, bias = probe.head
    return replace(
        probe, head=(weight, bias - torch.from_numpy(offsets)), held_out_logits=probe.held_out_logits - offsets
    )


def _cross_validate(
    train: Examples,
    features: Tensor,
    targets: np.ndarray,
    folds: np.ndarray,
    start: Head,
    is_trainable: Tensor | None,
    class_weights: np.ndarray | None,
) -> LinearProbe:
    class_count = len(start[1])
    weights = None if class_weights is None else torch.from_numpy(class_weights / class_weights[targets].mean()).float()

    def fit_rows(rows: Tensor | slice) -> Head:
        return fit_head(features[rows], torch.from_numpy(targets)[rows], start, is_trainable, weights)

    held_out_logits = predict_out_of_fold(features, folds, class_count, fit_rows)
    head = fit_rows(slice(None))
    in_fold = np.zeros((class_count, FOLDS + 1), bool)
    in_fold[targets, folds] = True
    is_predictable = (in_fold.sum(1) > 1) | (False if is_trainable is None else ~is_trainable.numpy())
    rows = np.flatnonzero((folds >= 0) & is_predictable[targets])
    return LinearProbe(train, head, None, rows, held_out_logits[rows], F.linear(features, *head).numpy()[rows])


def _compute_held_out_loss(probe: LinearProbe, targets: np.ndarray, rows: np.ndarray) -> float:
    """At the probe's best temperature, with all classes counting equally. 0 if there are no `rows` to compare on."""
    logits = torch.from_numpy(probe.held_out_logits[np.isin(probe.rows, rows)])
    row_targets = torch.from_numpy(targets[rows])
    weights = 1 / torch.bincount(row_targets, minlength=logits.shape[1]).clamp(min=1)
    losses = [F.cross_entropy(scale * logits, row_targets, weights) for scale in torch.logspace(-2, 1, 16)]
    return float(min(losses).nan_to_num())


def _compute_vectors(classifier: BaseClassifier, texts: list[str], adds_pooling: bool) -> Tensor:
    """Returns the pooler's input for each text."""
    classifier_model = _get_model(classifier)
    pooling = MeanPooling(classifier_model.config).eval()

    def compute_batch(model: nn.Module, batch: Batch) -> Tensor:
        if not adds_pooling and classifier_model.mean_pooling is None:
            return run_model(model.get_submodule("bert"), batch, "first")["last_hidden_state"]
        return pooling(run_model(model.get_submodule("bert"), batch)["last_hidden_state"], batch["attention_mask"] != 0)

    sequences = classifier.create_sequences(TokenizedTexts.from_texts(classifier.tokenizer, texts))
    vectors = compute_per_sequence(classifier._backend, sequences, compute_batch, classifier.config.hidden_size)
    return torch.from_numpy(sequences.average_per_text(vectors))


@torch.no_grad()
def _copy_weights(layer: nn.Linear, values: Head) -> None:
    layer.weight.copy_(values[0])
    layer.bias.copy_(values[1])


def _names_describe_rows(rows: Tensor, names: Tensor, targets: np.ndarray) -> bool:
    """Whether rows lie nearest to their own class's name far more often than by chance."""
    if len(set(targets.tolist())) < len(names):
        return False
    nearest = (rows @ F.normalize(names - names.mean(0)).T).argmax(1).numpy()
    chance = 1 / len(names)
    return bool((nearest == targets).mean() > chance + max(0.1, 3 * math.sqrt(chance * (1 - chance) / len(rows))))
