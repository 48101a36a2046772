"""The interface and the state that all predictors share."""

import inspect
import itertools

import numpy as np
import pandas as pd
import pytest

from minibert import (
    Answer,
    Answerer,
    BertForSequenceClassification,
    Candidate,
    Classifier,
    Embedder,
    Entity,
    MaskFiller,
    NextSentenceScorer,
    Prediction,
    Tagger,
)
from tests.support.helpers import TOY, generate_reviews

TEXTS, _ = generate_reviews(12)
RUSSIAN_TEXT = "это очень хороший и добрый фильм"
INPUTS = {
    Classifier: "a film",
    Tagger: "a film",
    MaskFiller: "a [MASK]",
    Embedder: "a film",
    Answerer: ("who?", "a film"),
    NextSentenceScorer: ("a cat", "a film"),
}
RESULT_TYPES = {
    Classifier: Prediction,
    Tagger: Entity,
    MaskFiller: Candidate,
    Embedder: np.float32,
    Answerer: Answer,
    NextSentenceScorer: np.float32,
}


@pytest.mark.parametrize(("predictor_class", "row"), INPUTS.items())
def test_predict_accepts_list_data_frame_and_single_text(predictor_class, row):
    predictor = predictor_class.load(TOY, "cpu")
    expected = predictor.predict([row])[0]
    assert isinstance(np.ravel(expected)[0], RESULT_TYPES[predictor_class])
    assert len(predictor.predict([])) == 0
    assert np.array_equal(predictor.predict(pd.DataFrame([row]))[0], expected)
    if isinstance(row, str):
        assert np.array_equal(predictor.predict(row), expected)


@pytest.mark.parametrize(("predictor_class", "row"), INPUTS.items())
def test_stream_yields_result_before_input_ends(predictor_class, row):
    predictor = predictor_class.load(TOY, "cpu")
    counter = itertools.count()
    assert type(next(predictor.stream(row for _ in counter))) is type(predictor.predict([row])[0])
    assert next(counter) <= 4096


@pytest.mark.parametrize(("predictor_class", "row"), INPUTS.items())
def test_predict_raises_for_invalid_rows(predictor_class, row):
    predictor = predictor_class.load(TOY, "cpu")
    with pytest.raises(ValueError, match=r"row 1\b.*None"):
        predictor.predict([row, None])
    if predictor_class is not Classifier:  # a checkpoint without metadata accepts both texts and pairs
        with pytest.raises(ValueError, match=r"single|pairs"):
            predictor.predict([("a", "b") if isinstance(row, str) else "a"])


@pytest.mark.parametrize(("predictor_class", "row"), INPUTS.items())
def test_predict_raises_for_unknown_option(predictor_class, row):
    with pytest.raises(TypeError, match="topk") as error:
        predictor_class.load(TOY, "cpu").predict([row], topk=2)
    assert "_predict" not in str(error.value)


@pytest.mark.parametrize(("predictor_class", "row"), INPUTS.items())
def test_predict_warns_about_unknown_tokens(predictor_class, row, caplog):
    text = f"{RUSSIAN_TEXT} [MASK]"
    predictor_class.load(TOY, "cpu").predict([text if isinstance(row, str) else (text, text)])
    assert "[UNK]" in caplog.text


def test_unknown_token_warning_is_logged_once(caplog):
    classifier = Classifier.load(TOY, "cpu")
    classifier.predict(TEXTS)
    assert not caplog.records
    for _ in range(2):
        classifier.predict([RUSSIAN_TEXT])
    assert len(caplog.records) == 1
    assert "[UNK]" in caplog.text


def test_inspecting_int8_predictor_changes_no_result():
    classifier = Classifier.load(TOY, precision="int8")
    expected = classifier.decision_function(TEXTS)
    inspect.getmembers(classifier)
    assert classifier.precision == "int8"
    assert (classifier.decision_function(TEXTS) == expected).all()
    with pytest.raises(AttributeError, match=r"snapshot.*fp32"):
        classifier.model.eval()


def test_assigning_model_updates_classes():
    classifier = Classifier.load(TOY, "cpu")
    classifier.model = BertForSequenceClassification.from_pretrained(TOY, id2label={0: "x", 1: "y"})
    classifier.model.new_parameters = {}
    assert classifier.classes_.tolist() == ["x", "y"]
    assert classifier.predict("a film").label in ("x", "y")
