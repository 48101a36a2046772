"""The prediction commands. Each reads its input in chunks, and writes one result for each row."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path

from ..data.tables.columns import SelectedColumns
from ..data.tables.table import Table, count_filled_cells, strip_trailing_rows
from ..data.tables.writer import check_output_path
from ..inference.predictor import Predictor
from ..options import FILE_FORMATS, FileOptions, pop_options
from ..tasks.classification.classifier import Classifier
from ..tasks.embedding import Embedder
from ..tasks.fill_mask import MaskFiller
from ..tasks.pair_scoring import NextSentenceScorer, PairScorer
from ..tasks.question_answering.answerer import Answerer
from ..tasks.tagging.tagger import Tagger
from .directory_prediction import DirectoryJob, list_file_pairs
from .output import Record, RecordWriter
from .parser import STREAM_FORMATS, Arguments, check_inapplicable_flags, pop_arguments
from .table_prediction import FieldGetters, PredictedChunk, TablePredictor


def run_predict(arguments: Arguments) -> None:
    """Write the label and score of each text, and with --top-k its most probable classes."""
    fields: FieldGetters = {"label": attrgetter("label"), "score": attrgetter("score")}
    if arguments.get("top_k"):
        fields["top"] = lambda prediction: prediction.to_dict()["top"]
    _run_predictor(arguments, Classifier, fields)


def run_fill_mask(arguments: Arguments) -> None:
    """Write the candidate tokens for each mask in each text."""
    _run_predictor(arguments, MaskFiller, {"masks": lambda masks: [list(map(asdict, mask)) for mask in masks]})


def run_embed(arguments: Arguments) -> None:
    """Write the embedding of each text, rounded to eight decimals."""
    _run_predictor(arguments, Embedder, {"embedding": lambda vector: vector.astype(float).round(8).tolist()})


def run_tag(arguments: Arguments) -> None:
    """Write the entities of each text."""
    _run_predictor(arguments, Tagger, {"entities": lambda entities: list(map(asdict, entities))})


def run_answer(arguments: Arguments) -> None:
    """Write the answer to each question, with its character offsets and score."""
    fields: FieldGetters = {
        "answer": attrgetter("text"),
        "start": attrgetter("start"),
        "end": attrgetter("end"),
        "score": attrgetter("score"),
    }
    _run_predictor(arguments, Answerer, fields)


def run_score(arguments: Arguments) -> None:
    """Write a cross-encoder's score for each pair."""
    _run_predictor(arguments, PairScorer, {"score": float})


def run_next_sentence(arguments: Arguments) -> None:
    """Write, for each pair, the probability that the second text follows the first."""
    _run_predictor(arguments, NextSentenceScorer, {"score": float})


def _run_predictor(arguments: Arguments, predictor_class: type[Predictor], fields: FieldGetters) -> None:
    check_inapplicable_flags(arguments, ["label_column", "missing_label"], "to prediction, which reads no labels")
    if os.path.isdir(arguments.get("file", "")):
        _predict_directory(arguments, predictor_class, fields)
    else:
        _predict_table(arguments, predictor_class, fields)


def _load_table_predictor(
    arguments: Arguments, predictor_class: type[Predictor], fields: FieldGetters
) -> TablePredictor:
    """The `arguments` that are not for reading or loading are passed to `predict`."""
    file_options = pop_options(FileOptions, arguments)
    load_options = pop_arguments(arguments, ("device", "precision", "revision", "hidden_act"))
    predictor = predictor_class.load(arguments.pop("model"), **load_options)
    return TablePredictor(predictor, fields, arguments, file_options)


def _predict_directory(arguments: Arguments, predictor_class: type[Predictor], fields: FieldGetters) -> None:
    input_directory = Path(arguments.pop("file"))
    check_inapplicable_flags(arguments, ["text", "pair"], "to a directory")
    if "out" not in arguments:
        raise ValueError(f"{input_directory} is a directory: pass a directory for the results as `out`")
    output_directory = Path(arguments.pop("out"))
    overwrite = arguments.pop("overwrite", False)
    output_format = _pop_output_format(arguments, FILE_FORMATS, "a directory")
    pairs = list_file_pairs(input_directory, output_directory, output_format, "input_format" in arguments)
    table_predictor = _load_table_predictor(arguments, predictor_class, fields)
    DirectoryJob(table_predictor, input_directory, output_directory, overwrite).run(pairs)


def _predict_table(arguments: Arguments, predictor_class: type[Predictor], fields: FieldGetters) -> None:
    _validate_arguments(arguments, predictor_class)
    input_path = arguments.pop("file", None)
    texts = arguments.pop("text", None)
    pairs = arguments.pop("pair", None)
    output_path = arguments.pop("out", None)
    output_format = _pop_output_format(arguments, STREAM_FORMATS, "standard output")
    if output_path:
        check_output_path(output_path, input_path, arguments.pop("overwrite", False))
    table_predictor = _load_table_predictor(arguments, predictor_class, fields)

    table, selected_columns = _create_text_table(texts, pairs) if texts else table_predictor.open_table(input_path)
    if output_path:
        table_predictor.write_file(table, selected_columns, output_path)
        return
    if table.is_grid:  # Excel writes cleared rows at the end of a CSV file
        table.rows = strip_trailing_rows(table.rows, lambda row: len(row[1]) > 1 and not count_filled_cells(row[1]))
    chunks = table_predictor.predict_chunks(table, selected_columns, writes_file=False)
    _write_records(output_format, fields, chunks, adds_row_numbers=not texts)


def _pop_output_format(arguments: Arguments, valid_formats: tuple[str, ...], destination: str) -> str | None:
    output_format = arguments.pop("format", None)
    if output_format not in (None, *valid_formats):
        raise ValueError(f"for {destination}, --format must be one of {', '.join(valid_formats)}")
    return output_format


def _validate_arguments(arguments: Arguments, predictor_class: type[Predictor]) -> None:
    input_path = arguments.get("file")
    texts = arguments.get("text")
    pairs = arguments.get("pair", [])
    if texts:
        check_inapplicable_flags(arguments, FileOptions.__annotations__, "to --text")
    if arguments.get("out"):
        check_inapplicable_flags(arguments, ["format"], "with --out")
    else:
        check_inapplicable_flags(arguments, ["overwrite"], "without --out")
    if (input_path is None) == (texts is None) or (pairs and not texts):
        raise ValueError("specify either a file, a directory, - for standard input, or --text")
    if texts and (pairs or predictor_class.takes_pairs) and len(pairs) not in (1, len(texts)):
        raise ValueError(
            f"expected one second text (--pair or --context), or one for each --text, but got {len(pairs)}"
        )
    if input_path and " " in input_path and not os.path.exists(input_path):
        raise FileNotFoundError(f"{input_path}: no such file. To pass a text, use --text")


def _create_text_table(texts: list[str], pairs: list[str] | None) -> tuple[Table, SelectedColumns]:
    """Build a table from the values of --text and --pair. A single second text applies to every row."""
    rows = [[text, pairs[index % len(pairs)]] if pairs else [text] for index, text in enumerate(texts)]
    table = Table("--text", [""] * len(rows[0]), enumerate(rows, 1), rows, "number")
    return table, SelectedColumns((0,), (1,) if pairs else ())


def _write_records(
    output_format: str | None, fields: FieldGetters, chunks: Iterable[PredictedChunk], adds_row_numbers: bool
) -> None:
    writer = RecordWriter(output_format)
    row_number = 0
    for rows, results in chunks:
        records = []
        for row, values in zip(rows, results, strict=True):
            row_number += 1
            record: Record = dict(zip(fields, values, strict=True))
            record["text"] = row.text
            if row.pair is not None:
                record["pair"] = row.pair
            if adds_row_numbers:
                record["row"] = row_number
            records.append(record)
        writer.write(records)
