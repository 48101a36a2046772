"""Complete training runs with BERT-Tiny, compared with transformers' Trainer, from the file to the held-out score."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..harness import workloads
from ..harness.runner import Workload, measure_workloads, print_results
from ..harness.workloads import get_data_directory, load_dataset

if TYPE_CHECKING:
    from transformers import Trainer

MODEL = os.environ.get("MINIBERT_TINY", workloads.TINY)
DEVICE = os.environ.get("MINIBERT_DEVICE", "cpu")
MINIBERT_OPTIONS = {"device": DEVICE, "quiet": True}
SHARED_HYPERPARAMETERS = {"lr": 5e-4, "epochs": 5, "batch_size": 16}  # for both libraries, in tagging and answering
IGNORE_INDEX = -100
MAX_ANSWER_TOKENS = 30

Features = dict[str, object]


class Window(NamedTuple):
    """A question with a part of its context."""

    features: Features
    question_index: int
    context_offsets: dict[int, tuple[int, int]]  # the character span of each context token, by its position


def train_with_trainer(
    class_name: str,
    train: list[Features],
    seed: int,
    hyperparameters: dict[str, float],
    config_options: dict[str, int],
    on_epoch_end: Callable[["Trainer"], None] = lambda trainer: None,
    **argument_options: object,
) -> "Trainer":
    """Train transformers' model `class_name` on `train`. `argument_options` are more `TrainingArguments`."""
    import transformers

    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = getattr(transformers, class_name).from_pretrained(MODEL, **config_options)
    if class_name == "BertForTokenClassification":
        collator = transformers.DataCollatorForTokenClassification(tokenizer)
    else:
        collator = transformers.DataCollatorWithPadding(tokenizer)

    class EpochCallback(transformers.TrainerCallback):
        def on_epoch_end(self, *arguments: object, **keywords: object) -> None:
            on_epoch_end(trainer)

    with tempfile.TemporaryDirectory() as directory:
        arguments = transformers.TrainingArguments(
            directory,
            per_device_train_batch_size=hyperparameters["batch_size"],
            per_device_eval_batch_size=64,
            learning_rate=hyperparameters["lr"],
            num_train_epochs=hyperparameters["epochs"],
            warmup_steps=0.1,
            weight_decay=0.01,
            seed=seed,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            use_cpu=DEVICE == "cpu",
            bf16=DEVICE == "cuda",
            **argument_options,
        )
        trainer = transformers.Trainer(model, arguments, collator, train, callbacks=[EpochCallback()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return trainer


def _predict_with_trainer(
    class_name: str,
    train: list[Features],
    test: list[Features],
    seed: int,
    hyperparameters: dict[str, float],
    **config_options: int,
) -> np.ndarray:
    """Train transformers' model `class_name` on `train`, and return its logits for `test`."""
    return train_with_trainer(class_name, train, seed, hyperparameters, config_options).predict(test).predictions


def _score_banking77(library: str, seed: int) -> float:
    """Return the test accuracy of minibert with its defaults, or of the Trainer with tuned hyperparameters."""
    if library == "minibert":
        from minibert import Classifier, read_splits

        splits = read_splits(get_data_directory() / "banking77")
        classifier = Classifier.fit(splits["train"], model=MODEL, test=splits["test"], seed=seed, **MINIBERT_OPTIONS)
        return classifier.metrics["test"]["accuracy"]
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def encode_split(split: str) -> list[Features]:
        texts, labels = load_dataset("banking77", split)
        return [{**tokenizer(text), "labels": label} for text, label in zip(texts, labels, strict=True)]

    train = encode_split("train")
    test = encode_split("test")
    hyperparameters = {"lr": 1e-3, "epochs": 6, "batch_size": 32}
    logits = _predict_with_trainer("BertForSequenceClassification", train, test, seed, hyperparameters, num_labels=77)
    return float(np.mean(logits.argmax(1) == [row["labels"] for row in test]))


def _score_tagging(library: str, seed: int) -> float:
    """Return the entity F1 on WNUT-17 dev."""
    from minibert import Tagger, read_conll
    from minibert.reports.metrics import compute_entity_metrics
    from minibert.tasks.tagging.conll import find_entity_spans

    train = read_conll(get_data_directory() / "wnut17" / "wnut17train.conll")
    dev = read_conll(get_data_directory() / "wnut17" / "emerging.dev.conll")
    if library == "minibert":
        tagger = Tagger.fit(
            train, MODEL, test=dev, dev_share=0, seed=seed, **MINIBERT_OPTIONS, **SHARED_HYPERPARAMETERS
        )
        return tagger.metrics["test"]["f1"]
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tag_names = sorted({tag for _, tags in train for tag in tags})

    def encode_sentence(words: list[str], tags: list[str]) -> Features:
        encoded = tokenizer(words, is_split_into_words=True)
        word_ids = encoded.word_ids()
        labels = [
            IGNORE_INDEX if word_id in (None, previous_id) else tag_names.index(tags[word_id])
            for word_id, previous_id in zip(word_ids, [None, *word_ids], strict=False)
        ]
        return {**encoded, "labels": labels}

    train_features = [encode_sentence(*sentence) for sentence in train]
    dev_features = [encode_sentence(*sentence) for sentence in dev]
    dev_labels = [features["labels"] for features in dev_features]

    def decode_entities(tag_id_rows: Sequence[Sequence[int]]) -> Iterator[tuple[str, int, int, int]]:
        for sentence_index, (tag_ids, labels) in enumerate(zip(tag_id_rows, dev_labels, strict=True)):
            tags = [tag_names[tag_id] for tag_id, label in zip(tag_ids, labels, strict=False) if label != IGNORE_INDEX]
            for span in find_entity_spans(tags):
                yield *span, sentence_index

    logits = _predict_with_trainer(
        "BertForTokenClassification",
        train_features,
        dev_features,
        seed,
        SHARED_HYPERPARAMETERS,
        num_labels=len(tag_names),
    )
    return compute_entity_metrics(decode_entities(dev_labels), decode_entities(logits.argmax(-1)))["f1"]


def _score_answering(library: str, seed: int) -> float:
    """Return the F1 on XQuAD's last 390 questions, after training on its first 800."""
    from minibert import Answerer, read_squad
    from minibert.reports.metrics import compute_answer_metrics

    questions = read_squad(get_data_directory() / "xquad" / "xquad.en.json")
    train = questions[:800]
    test = questions[800:]
    if library == "minibert":
        options = MINIBERT_OPTIONS | SHARED_HYPERPARAMETERS
        return Answerer.fit(train, MODEL, test=test, dev_share=0, seed=seed, **options).metrics["test"]["f1"]
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def iterate_windows(split: list[tuple]) -> Iterator[Window]:
        for question_index, (question, context, answers) in enumerate(split):
            answer_text, answer_start = answers[0]
            encoded = tokenizer(
                question,
                context,
                truncation="only_second",
                max_length=384,
                stride=128,
                return_overflowing_tokens=True,
                return_offsets_mapping=True,
            )
            for row, offsets in enumerate(encoded["offset_mapping"]):
                start = encoded.char_to_token(row, answer_start, sequence_index=1)
                end = encoded.char_to_token(row, answer_start + len(answer_text) - 1, sequence_index=1)
                has_answer = start is not None and end is not None
                features = {name: encoded[name][row] for name in ("input_ids", "token_type_ids", "attention_mask")}
                features["start_positions"] = start if has_answer else 0
                features["end_positions"] = end if has_answer else 0
                sequence_ids = encoded.sequence_ids(row)
                context_offsets = {
                    position: span for position, span in enumerate(offsets) if sequence_ids[position] == 1
                }
                yield Window(features, question_index, context_offsets)

    test_windows = list(iterate_windows(test))
    train_features = [window.features for window in iterate_windows(train)]
    test_features = [window.features for window in test_windows]
    logits = _predict_with_trainer(
        "BertForQuestionAnswering", train_features, test_features, seed, SHARED_HYPERPARAMETERS
    )
    best_answers = [(-np.inf, "")] * len(test)
    for (_, question_index, offsets), start_logits, end_logits in zip(test_windows, *logits, strict=True):
        score, first, last = max(
            (start_logits[start] + end_logits[end], start, end)
            for start in offsets
            for end in range(start, start + MAX_ANSWER_TOKENS)
            if end in offsets
        )
        text = test[question_index].context[offsets[first][0] : offsets[last][1]]
        best_answers[question_index] = max(best_answers[question_index], (score, text))
    targets = [[text for text, _ in question.answers] for question in test]
    return compute_answer_metrics(targets, [text for _, text in best_answers])["f1"]


CASES = {"banking77": _score_banking77, "tagging": _score_tagging, "answering": _score_answering}


def create_workload(name: str, library: str) -> Workload:
    """Return a workload that trains the case `name` with `library`, with a new seed in each timed round.

    The warm-up consists only of the imports.
    """
    import_module("minibert.tasks.classification.classifier" if library == "minibert" else "transformers.trainer")
    return lambda round_index: CASES[name](library, round_index - 1) if round_index else None


def describe_scores(scores: Sequence[float]) -> str:
    """Format the mean and the sample standard deviation of `scores`, and each of them, in percent."""
    deviation = f" ± {100 * np.std(scores, ddof=1):.1f}" if len(scores) > 1 else ""
    return f"{100 * np.mean(scores):.1f}{deviation} ({', '.join(f'{100 * score:.1f}' for score in scores)})"


def run_case(name: str, round_count: int) -> None:
    """Train the case `name` with both libraries for `round_count` seeds."""
    factories = {
        "minibert": partial(create_workload, name, "minibert"),
        "transformers Trainer": partial(create_workload, name, "transformers"),
    }
    results = measure_workloads(factories, round_count)
    notes = {library: describe_scores(result.scores) for library, result in results.items()}
    print_results(f"Complete run, BERT-Tiny, {name}", results, notes=notes)
