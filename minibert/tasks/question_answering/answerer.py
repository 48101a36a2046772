"""Extractive question answering."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self, Unpack

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.batching import Batch, InputSequences, TokenizedTexts
from ...data.segmentation import UNSPACED_CHARACTER
from ...data.tables.table import TableLike
from ...filesystem.files import JsonObject
from ...heads import BertForQuestionAnswering
from ...inference.activations import softmax
from ...inference.metadata import AnswererMetadata
from ...inference.model_adapter import run_model
from ...inference.predictor import Predictor, TextChunk
from ...reports import metrics
from ...tokenization import BertTokenizer
from ...tokenization.tokenizer import check_texts
from ...tokenization.wordpiece_backend import Span
from ...training.context import TrainingContext, open_training_context
from ...training.dev_split import prepare_splits
from ...training.hyperparameters import get_fine_tuning_defaults
from ...training.keywords import TaskKeywords
from ...training.model_setup import ModelSetup, StartingModel, set_up_model
from ...training.pipeline import (
    class_only_method,
    create_predictor,
    finish_run,
    resolve_max_length,
    resolve_metric,
    resolve_options,
    train_model,
)
from ...training.run_logger import Callback
from ...training.trainer import Objective, TrainingResult
from ...weights.source import PathLike
from .squad import Question, convert_to_questions

log = logging.getLogger("minibert")

# Those of Google's SQuAD script.
WINDOW_TOKENS = 384
OVERLAP_TOKENS = 128
MAX_QUESTION_TOKENS = 64

QuestionData = TableLike | Iterable[Sequence[object]]


@dataclass(frozen=True, slots=True)
class Answer:
    """`text` is characters `start:end` of the context, and empty for no answer."""

    text: str
    start: int
    end: int
    score: float


class ScoredSpan(NamedTuple):
    logit: float  # the sum of the start logit and the end logit
    first: int  # a token index in the context
    last: int
    probability: float


class Answerer(Predictor):
    model_class = BertForQuestionAnswering
    metadata_class = AnswererMetadata
    prediction_options = ("allow_none",)
    takes_pairs = True  # (question, context)
    metadata: AnswererMetadata

    @class_only_method
    def fit(
        cls,
        questions: QuestionData,
        model: StartingModel = None,
        *,
        tokenizer: BertTokenizer | None = None,
        dev: QuestionData | None = None,
        test: QuestionData | None = None,
        out: PathLike | None = None,
        callbacks: Sequence[Callback] = (),
        **settings: Unpack[TaskKeywords],
    ) -> Self:
        """Each split lists (question, context, answers), or is a table. Keywords are as for `Classifier.fit`."""
        inputs = {"train": questions, "dev": dev, "test": test}
        splits = {name: convert_to_questions(rows) for name, rows in inputs.items() if rows is not None}
        with open_training_context(out, settings, callbacks) as context:
            splits = prepare_splits(context, splits, lambda row: (row.question, row.context), lambda row: row.context)
            train = _select_located_answers(splits["train"])
            setup = set_up_model(context, cls.model_class, model, tokenizer, [row.context for row in train])
            max_length = resolve_max_length(context.options, setup.model, WINDOW_TOKENS)
            _, answer_lengths = setup.tokenizer.backend.encode_flat([text for row in train for text, _ in row.answers])
            metadata = AnswererMetadata(
                task="answering",
                max_length=max_length,
                allow_none=not all(row.answers for row in train),
                max_answer_length=min(int(answer_lengths.max(initial=AnswererMetadata.max_answer_length)), max_length),
            )
            answerer = create_predictor(context, cls, setup, metadata)
            result = _train(context, setup, answerer, train, splits.get("dev"))
            scores: JsonObject = {name: answerer.evaluate(splits[name]) for name in ("dev", "test") if name in splits}
            finish_run(context, setup, answerer, result, scores)
        return answerer

    def answer(
        self, questions: str | Iterable[str], contexts: str | Iterable[str], allow_none: bool | None = None
    ) -> Any:
        """The best span of a context of any length, or a list of those for many questions.

        `allow_none` lets the answer be empty. It is on for a model that was trained here with unanswerable questions.
        """
        if isinstance(questions, str):
            return self.answer([questions], contexts, allow_none)[0]
        questions = check_texts(questions)
        contexts = [contexts] * len(questions) if isinstance(contexts, str) else check_texts(contexts)
        if len(contexts) != len(questions):
            raise ValueError(f"there are {len(questions)} questions and {len(contexts)} contexts")
        return self.predict(zip(questions, contexts, strict=True), allow_none=allow_none)

    def _predict_chunk(self, chunk: TextChunk, allow_none: bool | None = None) -> list[Answer]:
        allow_none = self.metadata.allow_none if allow_none is None else allow_none
        get_word_spans = lru_cache(1)(self.tokenizer.backend.compute_word_spans)
        answers = []
        for context, span, null_span in zip(chunk.pairs or (), *self._find_spans(chunk.tokens), strict=True):
            if span.logit == -np.inf or (allow_none and null_span.logit > span.logit):
                answers.append(Answer("", 0, 0, null_span.probability))
                continue
            start, end = _expand_to_words(context, get_word_spans(context), span.first, span.last)
            answers.append(Answer(context[start:end], start, end, span.probability))
        return answers

    def _find_spans(self, tokens: TokenizedTexts) -> tuple[list[ScoredSpan], list[ScoredSpan]]:
        """Returns each question's best span over all windows, and its lowest score for [CLS], which means no answer."""
        windows = self._create_windows(tokens)
        best_spans = [ScoredSpan(-np.inf, 0, 0, 0.0)] * len(tokens.lengths)
        null_spans = [ScoredSpan(np.inf, 0, 0, 1.0)] * len(tokens.lengths)
        for indices, batch_logits in self._backend.run_batches(windows, _compute_span_logits, "spans"):
            for index, window_logits in zip(indices, batch_logits, strict=True):
                row = windows.text_indices[index]
                question_length, context_length = windows.segment_lengths[index]
                context_start = 1 + question_length + windows.separators
                logits = window_logits[:, [0, *range(context_start, context_start + context_length)]]
                probabilities = softmax(logits)
                null_span = ScoredSpan(logits[:, 0].sum(), 0, 0, float(probabilities[:, 0].prod()))
                null_spans[row] = min(null_spans[row], null_span)
                if context_length:
                    logit, first, last = _find_best_span(logits[0, 1:], logits[1, 1:], self.metadata.max_answer_length)
                    offset = windows.starts[index, 1] - tokens.starts[row, 1]
                    probability = float(probabilities[0, first + 1] * probabilities[1, last + 1])
                    best_spans[row] = max(
                        best_spans[row], ScoredSpan(logit, offset + first, offset + last, probability)
                    )
        return best_spans, null_spans

    def evaluate(self, questions: QuestionData) -> JsonObject:
        """Returns exact match and F1 for (question, context, answers). The answers' positions are ignored."""
        rows = convert_to_questions(questions)
        answers = self.answer([row.question for row in rows], [row.context for row in rows])
        accepted = [[text for text, _ in row.answers] for row in rows]
        return {"rows": len(rows), **metrics.compute_answer_metrics(accepted, [answer.text for answer in answers])}

    def _create_windows(self, tokens: TokenizedTexts) -> InputSequences:
        length = self.metadata.max_length or min(self.max_length, WINDOW_TOKENS)
        return tokens.create_windows(self.tokenizer, length, OVERLAP_TOKENS, MAX_QUESTION_TOKENS)


def _compute_span_logits(model: nn.Module, batch: Batch) -> Tensor:
    """[batch, 2, seq]: for the answer's start and for its end. Padding must not compete in a softmax."""
    outputs = run_model(model, batch)
    logits = torch.stack([outputs["start_logits"], outputs["end_logits"]], 1).float()
    return logits.masked_fill(batch["attention_mask"][:, None] == 0, -1e4)


def _find_best_span(start: np.ndarray, end: np.ndarray, max_length: int) -> tuple[float, int, int]:
    ends = sliding_window_view(np.pad(end, (0, max_length - 1), constant_values=-np.inf), max_length)
    totals = start[:, None] + ends  # [first token, tokens after it]
    first, more = divmod(int(totals.argmax()), max_length)
    return float(totals[first, more]), first, first + more


def _expand_to_words(context: str, spans: list[Span], first: int, last: int) -> tuple[int, int]:
    """The characters of these tokens, widened to whole words in writing that has spaces between its words."""

    def continues_word(token: int) -> bool:
        around = context[max(spans[token].start - 1, 0) : spans[token].start + 1]
        return spans[token].word == spans[token - 1].word and not UNSPACED_CHARACTER.search(around)

    while first and continues_word(first):
        first -= 1
    while last + 1 < len(spans) and continues_word(last + 1):
        last += 1
    return spans[first].start, spans[last].end


def _select_located_answers(questions: list[Question]) -> list[Question]:
    """Each with the one answer to train on. A question is left out if its answers are not where it says."""
    selected = []
    for question in questions:
        answer = question.find_located_answer()
        if answer or not question.answers:
            selected.append(question._replace(answers=[answer] if answer else []))
    if omitted_count := len(questions) - len(selected):
        text, start = next(row.answers[0] for row in questions if row.answers and not row.find_located_answer())
        counts = f"{omitted_count:,} of {len(questions):,} training questions have answers that are not where they say"
        example = f"{text!r:.60} is not at character {start} of its context"
        if not any(question.answers for question in selected):
            raise ValueError(f"{counts}: {example}")
        log.warning("%s, and are left out: %s.", counts, example)
    return selected


def compute_answer_positions(questions: list[Question], tokens: TokenizedTexts, rows: InputSequences) -> np.ndarray:
    """[rows, 2]: the answer's first and last position in each window, or [CLS]'s if the window lacks part of it."""
    get_word_spans = lru_cache(1)(rows.tokenizer.backend.compute_word_spans)
    bounds = np.full((len(questions), 2), -1)
    for index, (_, context, answers) in enumerate(questions):
        for text, start in answers[:1]:
            covered = [
                i
                for i, span in enumerate(get_word_spans(context))
                if span.end > start and span.start < start + len(text)
            ]
            bounds[index] = (covered[0], covered[-1]) if covered else -1
    in_window = bounds[rows.text_indices] - (rows.starts[:, 1:] - tokens.starts[rows.text_indices, 1:])
    contains_answer = (in_window[:, :1] >= 0) & (in_window[:, 1:] < rows.segment_lengths[:, 1:])
    return np.where(contains_answer, in_window + 1 + rows.segment_lengths[:, :1] + rows.separators, 0)


def _compute_loss(model: nn.Module, batch: Batch) -> Tensor:
    losses = F.cross_entropy(_compute_span_logits(model, batch).mT, batch["positions"], reduction="none")  # [batch, 2]
    return (losses.mean(1) * batch["weights"]).sum()


def _train(
    context: TrainingContext,
    setup: ModelSetup[nn.Module],
    answerer: Answerer,
    train: list[Question],
    dev: list[Question] | None,
) -> TrainingResult:
    questions = [row.question for row in train]
    tokens = TokenizedTexts.from_texts(answerer.tokenizer, questions, [row.context for row in train])
    windows = answerer._create_windows(tokens)
    positions = compute_answer_positions(train, tokens, windows)

    def create_batch(indices: np.ndarray, _: np.random.Generator) -> Batch:
        weights = torch.full([len(indices)], 1 / len(indices))
        return windows.create_batch(indices) | {"positions": torch.from_numpy(positions[indices]), "weights": weights}

    objective = Objective(
        row_count=len(windows),
        create_batch=create_batch,
        compute_loss=_compute_loss,
        evaluate=(lambda: answerer.evaluate(dev)) if dev else None,
        dev_row_count=len(dev or ()),
        tokens=tokens,
        is_replayable=True,
    )
    options = resolve_options(context, answerer, resolve_metric(context.options, "f1", ["f1", "exact_match"]))
    defaults = get_fine_tuning_defaults(answerer.config, len(windows), 2, options)
    data = tokens.ids, positions, dev
    return train_model(context, setup, answerer, objective, options, defaults, fingerprint_data=data)
