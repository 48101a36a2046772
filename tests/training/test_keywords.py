"""The TypedDicts that describe the keywords of the training functions must match the option classes."""

from dataclasses import fields

import pytest

from minibert import options
from minibert.training import keywords
from minibert.training.context import CHECKPOINT_OPTIONS

SHARED = [options.TrainingOptions, options.FileOptions, options.BaselineOptions]


@pytest.mark.parametrize(
    ("keyword_class", "option_classes", "named_parameters"),
    [
        (keywords.TaskKeywords, [options.TrainingOptions], set()),
        (keywords.ClassifierKeywords, [*SHARED, options.ClassifierOptions], {"metric"}),
        (keywords.DistillKeywords, [*SHARED, options.DistillOptions], set()),
        (keywords.PretrainKeywords, [options.TrainingOptions, options.PretrainOptions], set()),
    ],
)
def test_keyword_class_lists_every_option(keyword_class, option_classes, named_parameters):
    option_names = {field.name for option_class in option_classes for field in fields(option_class)}
    assert set(keyword_class.__annotations__) == {*option_names, *CHECKPOINT_OPTIONS} - named_parameters
