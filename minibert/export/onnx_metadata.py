"""The settings and the tokenizer that an ONNX file stores with its graph."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from ..filesystem.files import JsonObject
from ..inference.onnx_backend import CLASSIFIER_SETTINGS, EMBEDDER_SETTINGS, RERANKER_SETTINGS, TAGGER_SETTINGS
from ..migrations import ONNX_VERSION
from ..tasks.classification.classifier import Classifier
from ..tasks.embedding import Embedder
from ..tasks.pair_scoring import get_activation_name
from ..tasks.tagging.tagger import Tagger
from ..tokenization import BertTokenizer
from ..weights.families import get_max_tokens

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def create_metadata(predictor: Classifier | Embedder | Tagger, precision: str) -> dict[str, str]:
    """Return all that `predictor` needs in addition to its graph in `precision`, as JSON documents by name."""
    common_settings = {
        "format_version": ONNX_VERSION,
        "precision": precision,
        "max_length": predictor.max_length,
        "prompt": predictor.sentence_settings.prompt,
    }
    task_settings = _collect_task_settings(predictor)
    documents = {name: json.dumps(common_settings | settings) for name, settings in task_settings.items()}
    return documents | _serialize_tokenizer(predictor.tokenizer)


def _collect_task_settings(predictor: Classifier | Embedder | Tagger) -> dict[str, JsonObject]:
    if isinstance(predictor, Embedder):
        return {EMBEDDER_SETTINGS: {}}
    config = predictor.config
    model_settings = {
        "classes": list(config.id2label.values()),
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "max_position_embeddings": get_max_tokens(config),
    }
    if isinstance(predictor, Tagger):
        segmentation = {"cut": predictor.metadata.granularity, "respaces": predictor.metadata.respaces}
        return {TAGGER_SETTINGS: model_settings | segmentation}
    classifier_settings = {
        "task": predictor.labels.task,
        "classes": predictor.labels.classes,
        "indexed": predictor.labels.indexed,
        "thresholds": predictor.thresholds.tolist(),
        "long_texts": predictor.long_texts,
        "pairs": predictor.takes_pairs,
        "columns": predictor.metadata.columns,
        "calibrated": predictor.metadata.calibrated,
    }
    task_settings = {CLASSIFIER_SETTINGS: model_settings | classifier_settings}
    if len(config.id2label) == 1 and predictor.takes_pairs is not False:
        reranker_settings = {"task": predictor.metadata.task, "activation": get_activation_name(predictor)}
        task_settings[RERANKER_SETTINGS] = model_settings | reranker_settings
    return task_settings


def _serialize_tokenizer(tokenizer: BertTokenizer) -> dict[str, str]:
    with TemporaryDirectory() as directory:
        tokenizer.save_pretrained(directory)
        return {name: Path(directory, name).read_text(encoding="utf-8") for name in TOKENIZER_FILES}
