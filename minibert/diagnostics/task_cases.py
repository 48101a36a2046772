"""A small case of each task, with synthetic text and seeded weights, that `minibert check` compares between devices."""

import random
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..config import BertConfig
from ..heads import BertForPreTraining
from ..inference.predictor import Predictor
from ..pretrained import BertPreTrainedModel
from ..tasks.classification.classifier import Classifier
from ..tasks.embedding import Embedder
from ..tasks.fill_mask import MaskFiller
from ..tasks.pair_scoring import NextSentenceScorer, PairScorer
from ..tasks.pretraining.masked_lm import pretrain
from ..tasks.question_answering.answerer import Answerer
from ..tasks.tagging.tagger import Tagger
from ..tokenization import BertTokenizer
from ..tokenization.vocabulary import SPECIAL_TOKENS
from ..training.process_state import use_seed

PredictorT = TypeVar("PredictorT", bound=Predictor)
Keywords = dict[str, Any]  # keyword arguments of `fit` or `BertConfig`

WORDS = ["".join(letters) for letters in product(string.ascii_lowercase, repeat=2)]
SMALL_CONFIG: Keywords = {
    "hidden_size": 128,
    "num_attention_heads": 2,  # the head size is 64, as in BERT-base, so that the same kernels run
    "num_hidden_layers": 2,
    "intermediate_size": 256,
    "initializer_range": 0.06,  # attention is far from uniform, so that an error in it changes the outputs
}


def generate_texts(count: int, max_length: int = 40) -> list[str]:
    """Return `count` texts of at most `max_length` words. About half of them have exactly five words.

    The first word is one of three, and determines the label in each task.
    """
    generator = random.Random(0)
    lengths = [generator.choice([4, generator.randrange(1, max_length)]) for _ in range(count)]
    return [" ".join([WORDS[row % 3], *generator.choices(WORDS[3:], k=length)]) for row, length in enumerate(lengths)]


def write_checkpoint(
    directory: Path, model_class: type[BertPreTrainedModel] = BertForPreTraining, **config_options: object
) -> Path:
    """Save a seeded `model_class` with `config_options`, and a tokenizer for `WORDS`, to `directory`, and return it."""
    tokenizer = BertTokenizer(list(dict.fromkeys(["[PAD]", *SPECIAL_TOKENS.values(), *WORDS])))
    keywords: Keywords = {"vocab_size": len(tokenizer), **config_options}
    with use_seed(0):
        model = model_class(BertConfig(**keywords))
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):  # a zero bias would not reveal a kernel that ignores it
                nn.init.normal_(parameter, std=model.config.initializer_range)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


@dataclass(frozen=True)
class TaskCase(Generic[PredictorT]):
    """How to train one task, and which of its outputs to compare."""

    predictor_class: type[PredictorT]
    fit: Callable[[Path, Path, Keywords], Predictor] | None  # takes a checkpoint, a scratch directory and options
    compute_outputs: Callable[[PredictorT], ArrayLike]


_TEXTS = generate_texts(48)
_PAIRS = list(zip(_TEXTS, _TEXTS[::-1], strict=True))
CLASSES = [row % 3 for row in range(len(_TEXTS))]


def _create_classifier_case(
    inputs: Sequence[str] | Sequence[tuple[str, str]], labels: Sequence[object], **task_options: object
) -> TaskCase[Classifier]:
    def fit(checkpoint: Path, _: Path, options: Keywords) -> Classifier:
        keywords: Keywords = {**task_options, **options}
        return Classifier.fit(inputs, labels, None if "arch" in task_options else checkpoint, **keywords)

    def compute_logits(classifier: Classifier) -> np.ndarray:
        """Run mixed lengths, one input and equal lengths, because each has its own execution path."""
        equal_length_inputs = [text for text in inputs if len(text) == len(inputs[0])]
        batches = [inputs, inputs[:1], equal_length_inputs]
        return np.concatenate([classifier.decision_function(batch) for batch in batches])

    return TaskCase(Classifier, fit, compute_logits)


def _fit_tagger(checkpoint: Path, _: Path, options: Keywords) -> Tagger:
    sentences = [(words, [f"T{WORDS.index(word) % 3}" for word in words]) for words in map(str.split, _TEXTS)]
    return Tagger.fit(sentences, checkpoint, **options)


def _fit_answerer(checkpoint: Path, _: Path, options: Keywords) -> Answerer:
    questions = [(question, context, [(context[:2], 0)]) for question, context in _PAIRS]
    return Answerer.fit(questions, checkpoint, **options)


def _fit_masked_lm(checkpoint: Path, scratch_directory: Path, options: Keywords) -> MaskFiller:
    corpus_path = scratch_directory / "text.txt"
    corpus_path.write_text("\n\n".join(_TEXTS), encoding="utf-8")
    output_directory = scratch_directory / "pretrained"
    return pretrain(corpus_path, output_directory, checkpoint, next_sentence=True, overwrite=True, **options)


def _fit_embedder(checkpoint: Path, _: Path, options: Keywords) -> Embedder:
    return Embedder.fit(_PAIRS, None, checkpoint, **options)


def _fit_reranker(checkpoint: Path, _: Path, options: Keywords) -> PairScorer:
    return PairScorer.fit(_PAIRS, [label / 2 for label in CLASSES], checkpoint, **options)


def _compute_entity_scores(tagger: Tagger) -> list[float]:
    return [entity.score for entities in tagger.tag(_TEXTS) for entity in entities]


def _compute_answer_scores(answerer: Answerer) -> list[float]:
    return [answer.score for answer in answerer.predict(_PAIRS)]


def _compute_mask_scores(predictor: MaskFiller) -> np.ndarray:
    predictions = predictor.fill([f"{text} [MASK]" for text in _TEXTS])
    return np.log([[candidate.score for candidate in candidates] for (candidates,) in predictions])


_create_baseline_case = partial(_create_classifier_case, _TEXTS, CLASSES, hidden_size=32, embedding_size=32)
TASK_CASES: dict[str, TaskCase] = {
    "classification": _create_classifier_case(_TEXTS, CLASSES),
    "multi-label": _create_classifier_case(
        _TEXTS, [list(range(label)) for label in CLASSES], task="multi-label", class_weights="2,1"
    ),
    "few-shot": _create_classifier_case(_TEXTS, CLASSES, few_rows=True),
    "long texts": _create_classifier_case(_TEXTS, CLASSES, long_texts="windows", max_length=24),
    "pair regression": _create_classifier_case(_PAIRS, [label / 2 for label in CLASSES], task="regression"),
    "cross-encoder": TaskCase(PairScorer, _fit_reranker, lambda scorer: scorer.predict(_PAIRS)),
    "textcnn": _create_baseline_case(arch="textcnn"),
    "lstm-attention": _create_baseline_case(arch="lstm-attention"),
    "gru-attention": _create_baseline_case(arch="gru-attention", pooling="max"),
    "tagging": TaskCase(Tagger, _fit_tagger, _compute_entity_scores),
    "answering": TaskCase(Answerer, _fit_answerer, _compute_answer_scores),
    "masked LM": TaskCase(MaskFiller, _fit_masked_lm, _compute_mask_scores),
    "embedding": TaskCase(Embedder, _fit_embedder, lambda embedder: embedder.embed(_TEXTS)),
    "next sentence": TaskCase(NextSentenceScorer, None, lambda scorer: scorer.score(_PAIRS)),
}


def train_task(
    case: TaskCase, checkpoint: Path, scratch_directory: Path, device: torch.device | str, **options: object
) -> Path:
    """Train `case` from `checkpoint` on `device`, and return the model's directory in `scratch_directory`.

    `options` override the training defaults. Dropout is 0 by default, because its masks differ between devices.
    """
    assert case.fit
    defaults = {"max_steps": 6, "lr": 5e-4, "dropout": 0.0, "dev_share": 0, "quiet": True, "device": device}
    predictor = case.fit(checkpoint, scratch_directory, defaults | options)
    output_directory = scratch_directory / "trained"
    predictor.save(output_directory, overwrite=True)
    return output_directory


def predict_task(case: TaskCase, checkpoint: Path, device: torch.device | str, precision: str = "auto") -> np.ndarray:
    """Load `checkpoint` on `device` in `precision`, and return the outputs of `case`."""
    predictor = case.predictor_class.load(checkpoint, device, precision)
    return np.asarray(case.compute_outputs(predictor))


def use_plain_formulas() -> RemovableHandle:
    """Return a context manager that disables all acceleration, by adding a forward hook to every module."""
    return nn.modules.module.register_module_forward_hook(lambda *_: None)


def compute_reference(case: TaskCase, checkpoint: Path, scratch_directory: Path) -> tuple[Path, np.ndarray]:
    """Train and run `case` from `checkpoint` on the CPU without acceleration. Return the model's path and outputs."""
    with use_plain_formulas():
        if case.fit:
            checkpoint = train_task(case, checkpoint, scratch_directory, "cpu")
        return checkpoint, predict_task(case, checkpoint, "cpu")


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest absolute error of `actual`, as a fraction of the range of `expected`."""
    return float(abs(actual - expected).max() / np.ptp(expected))
