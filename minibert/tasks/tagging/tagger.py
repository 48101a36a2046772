"""Named entities, and any other labels that belong to words."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any, Self, Unpack

import numpy as np
from torch import Tensor, nn

from ...acceleration.cuda.graphs import FixedShapeBatch
from ...acceleration.device_transfer import get_cpu_tensor
from ...config import IGNORE_INDEX
from ...data import segmentation
from ...data.batching import Batch, InputSequences, TokenizedTexts
from ...data.tables.table import TableLike
from ...filesystem.files import JsonObject
from ...heads import BertForTokenClassification
from ...inference.activations import softmax
from ...inference.metadata import TaggerMetadata
from ...inference.model_adapter import compute_logits, run_model
from ...inference.onnx_backend import TAGGER_SETTINGS
from ...inference.predictor import Predictor, TextChunk
from ...reports import metrics
from ...tokenization import BertTokenizer
from ...tokenization.tokenizer import check_texts
from ...training.context import TrainingContext, open_training_context
from ...training.dev_split import prepare_splits
from ...training.hyperparameters import ENGLISH_CASED, get_fine_tuning_defaults
from ...training.keywords import TaskKeywords
from ...training.losses import compute_token_loss, create_weighted_labels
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
from .conll import Sentence, convert_to_sentences
from .tag_schemes import TagScheme

WordSpan = tuple[str, int, int]  # a label, its first word, and the word after its last
TaggedData = TableLike | Iterable[Sequence[object]]


@dataclass(frozen=True, slots=True)
class Entity:
    """`text` is characters `start:end` of the original."""

    label: str
    text: str
    start: int
    end: int
    score: float


class Tagger(Predictor):
    model_class = BertForTokenClassification
    metadata_class = TaggerMetadata
    onnx_settings_name = TAGGER_SETTINGS
    metadata: TaggerMetadata

    @class_only_method
    def fit(
        cls,
        sentences: TaggedData,
        model: StartingModel = None,
        *,
        tokenizer: BertTokenizer | None = None,
        dev: TaggedData | None = None,
        test: TaggedData | None = None,
        out: PathLike | None = None,
        callbacks: Sequence[Callback] = (),
        **settings: Unpack[TaskKeywords],
    ) -> Self:
        """Each split lists (words, tags) or (text, entities), or is a table. Keywords are as for `Classifier.fit`."""
        inputs = {"train": sentences, "dev": dev, "test": test}
        splits = {name: convert_to_sentences(rows) for name, rows in inputs.items() if rows is not None}
        with open_training_context(out, settings, callbacks) as context:
            labels = _list_tags(splits)
            splits = prepare_splits(context, splits, lambda sentence: " ".join(sentence.words))
            unit = "word" if TagScheme.from_tags(labels).is_word_level else "entity"
            listing = ", ".join(labels[:20])
            context.logger.log_note(f"Task: tagging with {len(labels)} tags ({listing}), scored by {unit}.")
            if granularity := segmentation.select_segmentation(sentence.words for sentence in splits["train"]):
                context.logger.log_note(f"Texts are split into {granularity}, in training and in prediction.")
            texts = [" ".join(sentence.words) for sentence in splits["train"]]
            setup = set_up_model(context, cls.model_class, model, tokenizer, texts, labels, english_model=ENGLISH_CASED)
            if setup.tokenizer.foreign and tokenizer is None:
                setup.tokenizer.add_prefix_space = True  # so that other libraries too give the first word its space
            metadata = TaggerMetadata(
                task="tagging",
                max_length=resolve_max_length(context.options, setup.model),
                granularity=granularity,
                respaces=bool(setup.tokenizer.foreign),
            )
            tagger = create_predictor(context, cls, setup, metadata)
            result = _train(context, setup, tagger, splits["train"], splits.get("dev"))
            scores: JsonObject = {name: tagger.evaluate(splits[name]) for name in ("dev", "test") if name in splits}
            finish_run(context, setup, tagger, result, scores)
        return tagger

    @property
    def scheme(self) -> TagScheme:
        return TagScheme.from_tags(self.config.id2label.values())

    def tag(self, texts: str | Iterable[str]) -> list[Any]:
        """The entities of a text of any length, or a list of those. A word has the label of its first piece.

        If the tags have no scheme, as parts of speech do not, there is an Entity for each word.
        """
        return self.predict(texts)

    def tag_words(self, sentences: Sequence[Sequence[str]]) -> list[list[str]]:
        """A tag for each word of sentences that are already split."""
        tokens, pieces = self._encode_words(sentences)
        labels, _ = self._label_tokens(tokens)
        tags = iter(np.where(pieces > 0, labels[np.cumsum(pieces) - pieces], "").tolist())  # by its first piece
        fill_gaps = self.scheme.fill_gaps
        return [fill_gaps(list(islice(tags, len(words)))) for words in sentences]

    def evaluate(self, sentences: TaggedData) -> JsonObject:
        """Entity precision, recall and F1 on (words, tags). For tags with no scheme, accuracy and F1 by word."""
        rows = convert_to_sentences(sentences)
        _check_sentences(rows, "the")
        expected_tags = [row.tags for row in rows]
        predicted_tags = self.tag_words([row.words for row in rows])
        scheme = self.scheme
        if scheme.is_word_level:
            is_word = [bool(word.strip()) for row in rows for word in row.words]
            tags = np.array([list(chain(*expected_tags)), list(chain(*predicted_tags))], object)[:, is_word]
            names, indices = np.unique(tags, return_inverse=True)
            expected, predicted = indices.reshape(2, -1)
            return {"rows": len(rows), **metrics.compute_classification_metrics(expected, predicted, names.tolist())}
        expected_spans, predicted_spans = (
            [(*span, row) for row, row_tags in enumerate(all_tags) for span in scheme.find_spans(row_tags)]
            for all_tags in (expected_tags, predicted_tags)
        )
        return {"rows": len(rows), **metrics.compute_entity_metrics(expected_spans, predicted_spans)}

    def tokenize(self, texts: list[str], pairs: list[str] | None) -> TokenizedTexts:
        return super().tokenize(self._segment(texts), pairs)

    def _segment(self, texts: list[str]) -> list[str]:
        """Splits the texts as finely as the training data was split."""
        if not (self.metadata.granularity or self.metadata.respaces):
            return texts
        return [segmentation.segment_text(text, self.metadata.granularity, self.metadata.respaces) for text in texts]

    def _prepare_words(self, sentences: Sequence[Sequence[str]]) -> list[str]:
        """Returns all words as a text would have them. RoBERTa's vocabulary includes the space before a word."""
        words = check_texts(chain.from_iterable(sentences))
        if self.tokenizer.foreign:
            words = [word.strip() and " " + word.strip() for word in words]
        return self._segment(words)

    def _predict_chunk(self, chunk: TextChunk) -> list[list[Entity]]:
        labels, scores = self._label_tokens(chunk.tokens)
        scheme = self.scheme
        results = []
        for text, segmented, offset in zip(
            chunk.texts, self._segment(chunk.texts), chunk.tokens.starts[:, 0], strict=True
        ):
            first_tokens, starts, ends = self._locate_words(text, segmented)
            token_indices = offset + np.array(first_tokens, int)
            spans = scheme.find_spans(labels[token_indices])
            if scheme.is_word_level and self.metadata.granularity != "characters":
                spans = _merge_adjacent_words(spans, starts, ends, text)
            entities = []
            for label, first, last in spans:
                start = starts[first]
                end = ends[last - 1]
                score = float(scores[token_indices[first:last]].mean())
                entities.append(Entity(label, text[start:end], start, end, score))
            results.append(entities)
        return results

    def _locate_words(self, text: str, segmented_text: str) -> tuple[list[int], list[int], list[int]]:
        """Returns each word's first token, and its start and end in `text`."""
        spans = self.tokenizer.backend.compute_word_spans(segmented_text)
        offsets = segmentation.get_original_offsets(text, self.metadata.granularity, self.metadata.respaces)
        boundaries = [index for index, span in enumerate(spans) if not index or span.word != spans[index - 1].word]
        words = [
            (first, spans[first].start, spans[after - 1].end) for first, after in pairwise([*boundaries, len(spans)])
        ]
        words = [(first, start, end) for first, start, end in words if start < end]  # a space may be a token
        starts = [offsets[start] for _, start, _ in words]
        ends = [offsets[end - 1] + 1 for _, _, end in words]
        return [first for first, _, _ in words], starts, ends

    def _encode_words(self, sentences: Sequence[Sequence[str]]) -> tuple[TokenizedTexts, np.ndarray]:
        """The sentences' tokens, and how many of them each word has."""
        words = TokenizedTexts.from_texts(self.tokenizer, self._prepare_words(sentences))
        ends = np.append(0, np.cumsum(words.lengths[:, 0]))[np.cumsum([0, *map(len, sentences)])]
        return TokenizedTexts(words.ids, np.stack([np.diff(ends), 0 * ends[1:]], 1), separators=0), words.lengths[:, 0]

    def _create_windows(self, tokens: TokenizedTexts) -> InputSequences:
        return tokens.create_windows(self.tokenizer, self.max_length, stride=self.max_length // 4)

    def _label_tokens(self, tokens: TokenizedTexts) -> tuple[np.ndarray, np.ndarray]:
        """Each token's label and probability, from the window in which it is furthest from an edge."""
        windows = self._create_windows(tokens)
        label_ids = np.zeros(len(tokens.ids), int)
        scores = np.zeros(len(tokens.ids), np.float32)
        margins = np.full(len(tokens.ids), -1)
        for indices, logits in self._backend.run_batches(windows, compute_logits, "logits"):
            for index, probabilities in zip(indices, softmax(logits), strict=True):
                start = windows.starts[index, 0]
                count = windows.segment_lengths[index, 0]
                margin = np.minimum(np.arange(count), np.arange(count)[::-1])
                improved = np.flatnonzero(margin > margins[start : start + count])
                margins[start + improved] = margin[improved]
                label_ids[start + improved] = probabilities[improved + 1].argmax(1)
                scores[start + improved] = probabilities[improved + 1].max(1)
        return np.array(list(self.config.id2label.values()), object)[label_ids], scores


def _merge_adjacent_words(words: list[WordSpan], starts: list[int], ends: list[int], text: str) -> list[WordSpan]:
    """Joins what the tokenizer split at punctuation, such as "don't", if the parts have the same tag."""
    merged: list[WordSpan] = []
    for label, first, last in words:
        start = starts[first]
        is_adjacent = merged and ends[first - 1] == start and merged[-1][0] == label
        if is_adjacent and not segmentation.UNSPACED_CHARACTER.search(text[start - 1 : start + 1]):
            first = merged.pop()[1]
        merged.append((label, first, last))
    return merged


def _check_sentences(sentences: Sequence[Sentence], split: str) -> None:
    for row, (words, tags) in enumerate(sentences):
        if len(words) != len(tags) or isinstance(words, str) or not all(isinstance(tag, str) for tag in tags):
            raise ValueError(f"{split} row {row} must be a list of words, and as many tags, as strings")
    tag_set = {tag for _, tags in sentences for tag in tags}
    if tag_set and all(map(str.isdecimal, tag_set)):
        raise ValueError("the tags are numbers: write their names, such as O and B-PER, so that entities can be told")


def _list_tags(splits: dict[str, list[Sentence]]) -> list[str]:
    for split, sentences in splits.items():
        _check_sentences(sentences, split)
    tag_set = {tag for sentence in chain(splits["train"], splits.get("dev", ())) for tag in sentence.tags}
    scheme = TagScheme.from_tags(tag_set)
    labels = sorted(tag_set, key=lambda tag: (*scheme.split(tag)[::-1], tag))
    if not 2 <= len(labels) <= 10_000:
        raise ValueError(f"the data has {len(labels):,} different tags; from 2 to 10,000 are needed")
    return labels


def _compute_loss(model: nn.Module, batch: Batch) -> Tensor:
    positions = None if isinstance(batch, FixedShapeBatch) else get_cpu_tensor(batch, "labels") != IGNORE_INDEX
    return compute_token_loss(run_model(model, batch, positions)["logits"], batch, positions)


def _encode_targets(tagger: Tagger, sentences: list[Sentence]) -> tuple[TokenizedTexts, np.ndarray]:
    """Returns the tokens, and a target for each. `tag` reads the first piece of each word, so only those have one."""
    tags = [tag for sentence in sentences for tag in sentence.tags]
    word_lists = [sentence.words for sentence in sentences]
    tokens, piece_counts = tagger._encode_words(word_lists)
    ids = tokens.ids.tolist()
    get_flags = tagger.tokenizer.backend.get_word_start_flags
    words = zip(tagger._prepare_words(word_lists), piece_counts.cumsum(), piece_counts, strict=True)
    first_pieces = np.flatnonzero(list(b"".join(get_flags(word, ids[end - count : end]) for word, end, count in words)))
    part_counts = np.bincount(np.repeat(np.arange(len(tags)), piece_counts)[first_pieces], minlength=len(tags))
    scheme = tagger.scheme
    label_ids = {scheme.split(tag): index for index, tag in tagger.config.id2label.items()}
    part_tags = chain.from_iterable(map(scheme.get_subword_tags, tags, part_counts.tolist()))
    targets = np.full(len(tokens.ids), IGNORE_INDEX)
    targets[first_pieces] = [label_ids.get(tag, IGNORE_INDEX) for tag in part_tags]
    return tokens, targets


def _train(
    context: TrainingContext,
    setup: ModelSetup[nn.Module],
    tagger: Tagger,
    train: list[Sentence],
    dev: list[Sentence] | None,
) -> TrainingResult:
    tokens, targets = _encode_targets(tagger, train)
    windows = tagger._create_windows(tokens)

    def create_batch(indices: np.ndarray, _: np.random.Generator) -> Batch:
        labels = targets[windows.get_source_indices(indices)]  # source -1 is the last entry, which is ignored
        return windows.create_batch(indices) | create_weighted_labels(labels)

    if tagger.scheme.is_word_level:
        default_metric = "accuracy" if context.legacy_rules else "macro_f1"
        metric = resolve_metric(context.options, default_metric, ["accuracy", "macro_f1", "weighted_f1"])
    else:
        metric = resolve_metric(context.options, "f1", ["f1", "precision", "recall"])
    objective = Objective(
        row_count=len(windows),
        create_batch=create_batch,
        compute_loss=_compute_loss,
        evaluate=(lambda: tagger.evaluate(dev)) if dev else None,
        dev_row_count=len(dev or ()),
        tokens=tokens,
        is_replayable=True,
    )
    options = resolve_options(context, tagger, metric)
    defaults = get_fine_tuning_defaults(tagger.config, len(windows), len(tagger.config.id2label), options)
    return train_model(
        context, setup, tagger, objective, options, defaults, fingerprint_data=(tokens.ids, targets, dev)
    )
