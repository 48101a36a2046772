"""Validation of the arguments of the training functions."""

import numpy as np
import pytest

from minibert import Answerer, Classifier, Tagger, pretrain
from tests.support.helpers import TOY, generate_reviews
from tests.support.training import LABELS, QUIET_CPU, TEXTS, fit_classifier, read_metrics


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"lr": 0}, r"`lr`.*\b0\b"),
        ({"epochs": -1}, "`epochs`.*-1"),
        ({"max_length": 65}, "`max_length`.*65.*64"),
        ({"device": "nowhere"}, "device.*'nowhere'"),
        ({"arch": "gpt"}, "`arch`.*bert, "),
        ({"metric": "f2"}, "`metric`.*accuracy, macro_f1, "),
    ],
)
def test_fit_raises_for_invalid_option_value(options, pattern):
    with pytest.raises(ValueError, match=pattern):
        fit_classifier(**options)


@pytest.mark.parametrize(("name", "value"), [("batch_size", 2.5), ("lr", "5e-5"), ("epochs", True), ("resume", "no")])
def test_fit_raises_for_invalid_option_type(name, value):
    with pytest.raises(TypeError, match=f"`{name}`"):
        Classifier.fit(*generate_reviews(12), TOY, **{name: value})


@pytest.mark.parametrize("options", [{"seed": np.int64(1)}, {"batch_size": np.int32(4)}, {"lr": np.float32(0.5)}])
def test_fit_accepts_numpy_scalars(options, tmp_path):
    Classifier.fit(*generate_reviews(12), TOY, out=tmp_path, max_steps=np.int64(1), **options, **QUIET_CPU)
    assert read_metrics(tmp_path)["training"]["settings"].items() >= options.items()


@pytest.mark.parametrize(
    ("train", "arguments"),
    [(Classifier.fit, (TEXTS, LABELS, TOY)), (Tagger.fit, ([],)), (Answerer.fit, ([],)), (pretrain, ("a", "b"))],
)
def test_unknown_option_error_lists_valid_options(train, arguments):
    with pytest.raises(TypeError, match=r"learning_rate.*\blr\b"):
        train(*arguments, learning_rate=1)


def test_fit_raises_if_texts_is_path():
    with pytest.raises(TypeError, match=r"read_examples\('reviews\.csv'\)"):
        Classifier.fit("reviews.csv", model=TOY)


@pytest.mark.parametrize("predictor_class", [Classifier, Tagger, Answerer])
def test_fit_raises_if_called_on_instance(predictor_class):
    with pytest.raises(TypeError, match=rf"{predictor_class.__name__}\.fit\(.*model="):
        predictor_class.load(TOY).fit(TEXTS, LABELS)
