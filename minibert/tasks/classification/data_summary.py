"""The notes of a classifier's run about its data, especially about anything that could mislead."""

from collections.abc import Mapping

from ...data.batching import TokenizedTexts
from ...data.examples import Examples
from ...data.label_parsing import normalize_label
from ...data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelSpace, MultiLabelTargets
from ...data.tables.columns import describe_columns
from ...training.run_logger import RunLogger
from .base import BaseClassifier


def describe_data(
    logger: RunLogger, splits: Mapping[str, Examples], label_space: LabelSpace, fits_head_first: bool
) -> None:
    train = splits["train"]
    task = label_space.task
    if train.pairs:
        task += " of pairs"
    if label_space.task != REGRESSION:
        shown = [*label_space.classes[:10], "..."] if len(label_space.classes) > 10 else label_space.classes
        task += f" with {len(label_space.classes):,} classes ({', '.join(map(str, shown))})"
    counts = ", ".join(f"{len(splits[split]):,} {split}" for split in ("train", "dev", "test") if split in splits)
    logger.log_note(f"Task: {task}. Rows: {counts}.")
    if any(train.columns):
        logger.log_note(f"Columns: {describe_columns(train.columns)}.")
    if (
        label_space.task == SINGLE_LABEL
        and len(label_space.classes) > 15
        and all(normalize_label(name).isdecimal() for name in label_space.classes)
    ):
        logger.log_note("The labels are taken as classes. If they are amounts, set the task to regression.")
    if label_space.task == MULTI_LABEL:
        targets = label_space.encode(train)
        assert isinstance(targets, MultiLabelTargets)
        label_counts = list(map(len, targets.rows))
        if max(label_counts) < 2:
            logger.log_note("No row has two labels. Join a row's labels with commas, semicolons or bars.")
        if classless_count := label_counts.count(0):
            logger.log_note(
                f"{classless_count:,} training rows have none of the classes. To leave a row out, label it #N/A."
            )
    if empty := sum(not text.strip() for text in train.texts):
        logger.log_note(f"{empty:,} of {len(train):,} training texts are empty.")
    if fits_head_first:
        logger.log_note("There are few rows for each class, so the head is fitted before the encoder is fine-tuned.")
    if "dev" not in splits and not fits_head_first:
        logger.log_note("There is no dev data, so all rows are used and the last checkpoint is saved.")


def describe_tokens(logger: RunLogger, tokens: TokenizedTexts, classifier: BaseClassifier) -> None:
    long_count = int((tokens.full_lengths > classifier.max_length).sum())
    handling = "truncated" if tokens.separators else f"truncated ({classifier.long_texts})"
    if classifier.long_texts == "windows":
        handling = "read in windows"
    unknown_fraction = float((tokens.ids == classifier.tokenizer.unk_token_id).mean())
    advice = ": the model's vocabulary does not suit this text" if unknown_fraction > 0.05 else ""
    counts = f"{long_count:,} of {len(tokens.lengths):,} training texts are {handling}"
    logger.log_note(f"{counts}; {unknown_fraction:.2%} of tokens are [UNK]{advice}.")
