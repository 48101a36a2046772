"""A scale and a shift of a classifier's logits, for regression and calibration.

They are folded into the output layer of a built-in model. For any other module they stay in the task metadata.
"""

import numpy as np
import torch
from torch import nn

from ...acceleration.eligibility import has_builtin_class, has_edited_source
from ...acceleration.torch_internals import has_hooks
from ...baselines import RecurrentAttention, TextCNN
from ...data.examples import Examples
from ...data.labels import REGRESSION, MultiLabelTargets
from ...heads import BertForSequenceClassification
from .base import BaseClassifier
from .problem_types import Targets


def get_output_layer(model: nn.Module) -> nn.Linear | None:
    """Returns the linear layer that gives the logits, for a built-in model whose head is unmodified."""
    if type(model) not in (BertForSequenceClassification, TextCNN, RecurrentAttention) or has_edited_source(model):
        return None
    layer = model.classifier
    if not isinstance(layer, nn.Linear) or not has_builtin_class(layer) or has_hooks(layer):
        return None
    return layer if layer.bias is not None else None


@torch.no_grad()
def prepare_head(classifier: BaseClassifier, train: Examples, targets: Targets) -> Targets:
    """Returns the targets to train on, which for regression are z-scores."""
    head = get_output_layer(classifier._backend.model)
    if isinstance(targets, MultiLabelTargets):
        if head is not None and not head.bias.any():  # a new head starts at each class's frequency
            head.bias.copy_(torch.logit(torch.from_numpy(targets.counts / len(targets)), eps=1e-4))
        return targets
    if classifier.labels.task != REGRESSION:
        return targets
    mean = float(targets.mean())
    deviation = float(targets.std()) or 1.0
    if head is None or head.bias.any():  # it may have been trained before, to give the labels' own units
        sample = np.linspace(0, len(targets) - 1, 16, dtype=int)
        outputs = classifier.decision_function(train.take(sample.tolist()).keys())[:, 0]
        if abs(outputs - targets[sample]).sum() < abs(outputs * deviation + mean - targets[sample]).sum():
            if head is None:
                return targets
            head.weight.div_(deviation)
            head.bias.sub_(mean).div_(deviation)
    classifier.update_metadata(output_scale=[mean, deviation])
    return (targets - mean) / deviation


@torch.no_grad()
def fold_output_transform(classifier: BaseClassifier) -> None:
    """Moves the scale into the head's weights, so that the model's own logits are the final ones."""
    head = get_output_layer(classifier._backend.model)
    if classifier.metadata.output_scale and head is not None:
        shift, scale = classifier.metadata.output_scale
        head.weight.mul_(scale)
        head.bias.mul_(scale).add_(shift)
        classifier.update_metadata(output_scale=None)
