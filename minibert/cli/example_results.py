"""Results with every type of value that a predictor can return, so that all its Parquet files have one schema."""

import numpy as np

from ..data.labels import MULTI_LABEL, REGRESSION
from ..inference.predictor import Predictor
from ..tasks.classification.classifier import Classifier
from ..tasks.classification.problem_types import Prediction
from ..tasks.embedding import Embedder
from ..tasks.fill_mask import Candidate, MaskFiller
from ..tasks.pair_scoring import NextSentenceScorer, PairScorer
from ..tasks.question_answering.answerer import Answer, Answerer
from ..tasks.tagging.tagger import Entity, Tagger

_EXAMPLE_RESULTS: dict[type[Predictor], object] = {
    Answerer: Answer("", 0, 0, 0.0),
    Embedder: np.zeros(1),
    MaskFiller: [[Candidate("", 0.0)]],
    NextSentenceScorer: 0.0,
    PairScorer: 0.0,
    Tagger: [Entity("", "", 0, 0, 0.0)],
}


def create_example_results(predictor: Predictor) -> list[object]:
    """Return values in the form of the results of `predictor.predict`."""
    if not isinstance(predictor, Classifier):
        return [_EXAMPLE_RESULTS[type(predictor)]]
    if predictor.labels.task == REGRESSION:
        return [Prediction(0.0, 0.0, ((0.0, 0.0),))]
    labels = {type(label): label for label in predictor.labels.classes}.values()
    if predictor.labels.task == MULTI_LABEL:
        return [Prediction([label], [0.0], ((label, 0.0),)) for label in labels]
    return [Prediction(label, 0.0, ((label, 0.0),)) for label in labels]
