"""The `evaluate` command: compute the metrics of a trained model on a labelled file."""

import sys

from ..data.examples import read_labelled_examples
from ..data.tables.writer import format_json_line
from ..inference.onnx_backend import read_onnx_task
from ..options import FileOptions, pop_options
from ..reports.text_report import JsonObject, format_report
from ..tasks.classification.classifier import Classifier
from ..tasks.embedding import Embedder
from ..tasks.pair_scoring import PairScorer
from ..tasks.question_answering.answerer import Answerer
from ..tasks.tagging.tagger import Tagger
from ..weights.families import get_declared_heads
from ..weights.source import CheckpointSource
from .data_files import create_task_reader
from .output import print_columns
from .parser import Arguments

_PREDICTOR_CLASSES: dict[str, type[Tagger | Answerer | Embedder | PairScorer]] = {
    "tagging": Tagger,
    "answering": Answerer,
    "embedding": Embedder,
    "reranking": PairScorer,
}


def run_evaluate(arguments: Arguments) -> None:
    """Print the metrics of MODEL on FILE. Without --task, the model's files select the task."""
    path = arguments.pop("file")
    output_format = arguments.pop("format", "table")
    source = CheckpointSource.open(arguments.pop("model"), arguments)
    task = arguments.pop("task", None) or source.read_consistently(lambda: _find_task(source))
    if task in _PREDICTOR_CLASSES:
        rows = create_task_reader(task, arguments)(path)
        metrics = _PREDICTOR_CLASSES[task].load(source, **arguments).evaluate(rows)
    else:
        metrics = _evaluate_classifier(source, path, arguments)
    sys.stdout.write(format_json_line(metrics) if output_format == "json" else format_report(metrics) + "\n")


def _find_task(source: CheckpointSource) -> str:
    """Return a key of `_PREDICTOR_CLASSES`, or "classification"."""
    if source.onnx_file:
        return read_onnx_task(source.onnx_file)
    config = source.read_config()
    heads = get_declared_heads(config)
    if "ForTokenClassification" in heads:
        return "tagging"
    if "ForQuestionAnswering" in heads:
        return "answering"
    if "ForSequenceClassification" in heads:
        return "reranking" if config.get("minibert", {}).get("task") == "reranking" else "classification"
    return "embedding" if source.read_modules() else "classification"


def _evaluate_classifier(source: CheckpointSource, path: str, arguments: Arguments) -> JsonObject:
    file_options = pop_options(FileOptions, arguments)
    classifier = Classifier.load(source, **arguments)
    examples = read_labelled_examples(path, file_options, classifier.column_request._replace(labels=True))
    if any(examples.columns):
        print_columns(examples.columns)
    return classifier.evaluate(examples)
