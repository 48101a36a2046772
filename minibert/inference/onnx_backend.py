"""A model in one ONNX file: reads its metadata, and runs it on ONNX Runtime."""

import json
import os
from collections.abc import Container, Hashable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..config import BertConfig
from ..data.batching import MODEL_INPUTS, Batch, InputSequences
from ..data.labels import PROBLEM_TYPES
from ..devices import get_token_budget
from ..filesystem.files import JsonObject
from ..migrations import READABLE_ONNX_VERSIONS
from ..tokenization import BertTokenizer
from ..weights.sentence_transformers import SentenceSettings
from ..weights.source import CheckpointSource
from .backend import BatchFunction, NonFiniteOutputError

INSTALL_MESSAGE = 'needs the onnx extra: pip install ".[onnx]" in the minibert directory'
CLASSIFIER_SETTINGS = "classifier.json"
EMBEDDER_SETTINGS = "embedder.json"
RERANKER_SETTINGS = "reranker.json"
TAGGER_SETTINGS = "tagger.json"
# The metadata entry of each task, with the name of its model and the way to run it. A reranker is a classifier too.
_TASKS = {
    EMBEDDER_SETTINGS: ("an embedder", "minibert embed (Embedder)"),
    TAGGER_SETTINGS: ("a tagger", "minibert tag (Tagger)"),
    RERANKER_SETTINGS: ("a reranker", "minibert score (PairScorer)"),
    CLASSIFIER_SETTINGS: ("a classifier", "minibert predict (Classifier)"),
}
_TELEMETRY_OFF = "ORT_DISABLE_TELEMETRY"
_SIZES = ("vocab_size", "hidden_size", "max_position_embeddings")
_METADATA_KEYS = {
    CLASSIFIER_SETTINGS: ("task", "classes", "indexed", "thresholds", "max_length", "long_texts", "pairs", "columns"),
    RERANKER_SETTINGS: ("max_length",),
    TAGGER_SETTINGS: ("max_length", "cut", "respaces"),
}


def run_graph(path: Path, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return the outputs of the ONNX file by name. `inputs` are in the order of MODEL_INPUTS."""
    session = _open_session(path)
    try:
        arrays = session.run(None, {name: tensor.numpy() for name, tensor in zip(MODEL_INPUTS, inputs, strict=True)})
    except Exception as error:  # ONNX Runtime's errors have no other base class
        raise ValueError(f"ONNX Runtime cannot run the exported graph ({str(error).splitlines()[0]:.300})") from error
    return {output.name: torch.from_numpy(array) for output, array in zip(session.get_outputs(), arrays, strict=True)}


class OnnxModel(nn.Module):
    """Replaces the model in a predictor. `settings_name` is its task's metadata entry; `session` is ONNX Runtime's."""

    def __init__(self, path: Path, settings_name: str) -> None:
        super().__init__()
        self.path = path.resolve()
        self.settings_name = settings_name
        self.output_name = "sentence_embedding" if settings_name == EMBEDDER_SETTINGS else "logits"
        self.version = _get_file_version(path)
        self.session = _open_session(path)
        self.files = self.session.get_modelmeta().custom_metadata_map
        if settings_name not in self.files:
            raise _create_task_error(path, settings_name, self.files)
        try:
            self.settings = json.loads(self.files[settings_name])
            if (version := self.settings["format_version"]) not in READABLE_ONNX_VERSIONS:
                raise ValueError(f"it has format version {version}: upgrade minibert to open it")
            self.tokenizer = BertTokenizer.from_pretrained(_EmbeddedSource(self.path, self.files))
            self.precision: str = self.settings["precision"]
            self.sentence_settings = SentenceSettings(
                prompt=self.settings["prompt"], activation=self.settings.get("activation")
            )
            self.config = BertConfig(num_attention_heads=1, **self._read_config_values())
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path}: cannot use its {settings_name} ({error})") from error
        self.anchor = nn.Parameter(torch.empty(0), requires_grad=False)  # a module's device is its parameters'

    def _read_config_values(self) -> JsonObject:
        settings = self.settings
        if self.settings_name == EMBEDDER_SETTINGS:
            return {
                "vocab_size": len(self.tokenizer),
                "hidden_size": self.get_output_size("last_hidden_state"),
                "max_position_embeddings": settings["max_length"],
                "minibert": {"max_length": settings["max_length"]},
            }
        values = {name: settings[name] for name in _SIZES}
        values["id2label"] = dict(enumerate(settings["classes"]))
        values["minibert"] = {name: settings[name] for name in _METADATA_KEYS[self.settings_name]}
        if self.settings_name == CLASSIFIER_SETTINGS:
            values["problem_type"] = PROBLEM_TYPES[settings["task"]]
            values["minibert"]["calibrated"] = settings.get("calibrated")
        return values

    def get_output_size(self, name: str) -> int:
        """Return the last dimension of the graph's output `name`."""
        return {output.name: output.shape for output in self.session.get_outputs()}[name][-1]

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Tensor:
        batch = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        return torch.from_numpy(self.compute_output(batch))

    def compute_output(self, batch: Batch) -> np.ndarray:
        return self.session.run([self.output_name], {name: batch[name].numpy() for name in MODEL_INPUTS})[0]

    def __reduce__(self) -> tuple[object, ...]:
        return _reopen, (self.path, self.version, self.settings_name)  # a session cannot be pickled


def read_onnx_task(path: Path) -> str:
    """Return "embedding", "tagging" or "reranking" if the ONNX file records that task, and else "classification"."""
    files = _open_session(path).get_modelmeta().custom_metadata_map
    if EMBEDDER_SETTINGS in files:
        return "embedding"
    if TAGGER_SETTINGS in files:
        return "tagging"
    is_reranker = json.loads(files.get(RERANKER_SETTINGS, "{}")).get("task") == "reranking"
    return "reranking" if is_reranker else "classification"


def _create_task_error(path: Path, settings_name: str, files: Container[str]) -> ValueError:
    expected_model, _ = _TASKS[settings_name]
    for name, (actual_model, usage) in _TASKS.items():
        if name in files:
            return ValueError(
                f"{path} is the ONNX file of {actual_model}, not of {expected_model}: run it with {usage}"
            )
    return ValueError(f"{path} has no vocabulary or settings: write it with `minibert export` from {expected_model}")


def _get_file_version(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


def _reopen(path: Path, version: tuple[int, int], settings_name: str) -> OnnxModel:
    if _get_file_version(path) != version:
        raise ValueError(f"{path} has changed since this model was loaded: load it again")
    return OnnxModel(path, settings_name)


def _open_session(path: Path) -> Any:
    if not find_spec("onnxruntime"):
        raise ValueError(f"an ONNX file {INSTALL_MESSAGE}")
    with _disable_telemetry():
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # errors are raised
        try:
            slower = ["SkipLayerNormFusion"]  # than the two operators that it joins
            providers = ["CPUExecutionProvider"]
            return onnxruntime.InferenceSession(os.fspath(path), options, providers, disabled_optimizers=slower)
        except Exception as error:  # its classes have no other base
            raise ValueError(f"{path}: ONNX Runtime cannot open it ({str(error).splitlines()[0]:.300})") from error


@contextmanager
def _disable_telemetry() -> Iterator[None]:
    """ONNX Runtime reports on each model to its maker, unless this variable is set as it starts (its Privacy.md)."""
    was_unset = _TELEMETRY_OFF not in os.environ
    os.environ.setdefault(_TELEMETRY_OFF, "1")
    try:
        yield
    finally:
        if was_unset:
            os.environ.pop(_TELEMETRY_OFF, None)


class _EmbeddedSource(CheckpointSource):
    """The tokenizer's files, in the metadata."""

    def __init__(self, path: Path, files: dict[str, str]) -> None:
        super().__init__(path)
        self.files = files

    def find_own_file(self, filename: str, at_root: bool = False) -> None:
        return None

    def read_json(self, filename: str, at_root: bool = False) -> JsonObject:
        return json.loads(self.files.get(filename, "{}"))


class OnnxBackend:
    """A Backend for an ONNX file, whose graph computes padding too."""

    device = torch.device("cpu")

    def __init__(self, model: OnnxModel) -> None:
        self.model = model
        self.precision = model.precision

    def enable_optimization(self, precision: str) -> None:
        if precision != self.precision:
            raise ValueError(f"this ONNX file is in {self.precision}: export the model again for {precision}")

    def disable_optimization(self) -> nn.Module:
        return self.model

    def run_batches(
        self, sequences: InputSequences, function: BatchFunction, graph_key: Hashable = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The graph includes the task's own steps, so `function` is not called."""
        lengths = sequences.lengths
        token_budget = get_token_budget(self.model.config.hidden_size, self.device) // 2
        remaining = (-lengths).argsort(kind="stable")
        while len(remaining):
            # In int8, all rows of a batch would share one scale.
            row_count = 1 if self.precision == "int8" else max(token_budget // lengths[remaining[0]], 1)
            indices = remaining[:row_count]
            remaining = remaining[row_count:]
            outputs = self.model.compute_output(sequences.create_batch(indices))
            is_finite = np.isfinite(outputs).reshape(len(indices), -1).all(1)
            if not is_finite.all():
                raise NonFiniteOutputError(int(sequences.text_indices[indices[is_finite.argmin()]]))
            yield indices, outputs
