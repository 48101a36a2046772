"""Exports a model as one ONNX file."""

import copy
import logging
import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import heads
from ..data.batching import MODEL_INPUTS
from ..data.labels import MULTI_LABEL, REGRESSION
from ..filesystem.files import write_atomically
from ..inference import onnx_backend
from ..inference.predictor import Predictor
from ..inference.torch_backend import use_eval_mode
from ..options import BASELINE_ARCHITECTURES
from ..pretrained import BertPreTrainedModel
from ..tasks.classification.classifier import Classifier
from ..tasks.embedding import Embedder
from ..tasks.pair_scoring import PairScorer
from ..tasks.tagging.tagger import Tagger
from ..tokenization import BertTokenizer
from ..weights.model_directory import stage_directory_update
from ..weights.sentence_transformers import read_settings
from ..weights.source import CheckpointSource, PathLike
from .conversion import load_with_saved_head
from .onnx_metadata import create_metadata

if TYPE_CHECKING:
    from onnxscript import ir

    from .onnx_graph import ModelRunner

log = logging.getLogger("minibert")

ONNX_OPSET = 20
MAX_SINGLE_FILE_BYTES = 1_900_000_000  # of weights; protobuf's limit is 2 GiB


def export_onnx(
    model: Predictor | BertPreTrainedModel | PathLike,
    path: PathLike,
    overwrite: bool = False,
    precision: str = "fp32",
    **options: Any,
) -> None:
    """The graph takes input_ids, attention_mask and token_type_ids, of any batch size and length.

    The file of a classifier, embedder, reranker or tagger also holds its tokenizer, labels and settings, and the `load`
    method of its class opens it. An embedder's graph includes the pooling, and has the output `sentence_embedding`.
    """
    if not find_spec("onnxscript") or not find_spec("onnxruntime"):
        raise ValueError(f"exporting {onnx_backend.INSTALL_MESSAGE}")
    if precision not in ("fp32", "int8"):
        raise ValueError(f"for ONNX, `precision` must be fp32 or int8, not {precision!r}")
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory: name the file to write, such as {path / 'model.onnx'}")
    _check_overwrite(path, overwrite)
    if isinstance(model, str | os.PathLike):
        source = CheckpointSource.open(model, options)
        model = source.read_consistently(lambda: _load(source, **options))
    from . import onnx_graph  # torch's exporter takes seconds to import

    module: nn.Module = model._backend.model if isinstance(model, Predictor) else model
    if isinstance(module, onnx_backend.OnnxModel):
        raise ValueError("this model is an ONNX file already: export the directory that it came from")
    if isinstance(model, PairScorer):
        model = _convert_to_classifier(model)
    axes = ["batch", "choices", "length"] if isinstance(module, heads.BertForMultipleChoice) else ["batch", "length"]
    if any(not weight.is_cpu or weight.dtype != torch.float32 for weight in module.parameters()):
        module = copy.deepcopy(module).cpu().float()  # ONNX Runtime lacks CPU kernels for the other dtypes
    graph_module = onnx_graph.create_int8_copy(module) if precision == "int8" else module
    metadata = {}
    if isinstance(model, Classifier | Embedder | Tagger):
        graph_module = _create_task_graph(model, graph_module, onnx_graph.run_for_export)
        module = _create_task_graph(model, module, onnx_graph.run_as_in_prediction)
        metadata = create_metadata(model, precision)
    graph = _trace_graph(graph_module, axes)
    graph.metadata_props.update(metadata)
    # The rounding of int8 has no bound that holds for every model, so such a file only has to run.
    check = partial(_check_graph, module=module, axes=axes, compares_values=precision == "fp32")
    _save_graph(graph, path, overwrite, check)


def _check_overwrite(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists: choose another name, or pass `overwrite=True`")


def _load(source: CheckpointSource, **options: Any) -> Predictor | BertPreTrainedModel:
    """Return a Classifier, an Embedder or a Tagger if the checkpoint is one, and otherwise the model with its head."""
    if source.read_config().get("model_type") in BASELINE_ARCHITECTURES:
        return Classifier.load(source, "cpu", **options)
    model = load_with_saved_head(source, **options)
    if source.read_modules() and not hasattr(model, "classifier") and not hasattr(model, "qa_outputs"):
        return Embedder.load(source, "cpu", **options)
    if untrained := model.find_untrained_modules():
        raise ValueError(f"{source.name} has no trained {', '.join(untrained)}, so the graph's output would be random")
    predictor_class = next((each for each in (Classifier, Tagger) if isinstance(model, each.model_class)), None)
    if predictor_class is None:
        return model
    if predictor_class is Classifier:  # a bare graph would omit a module that is not implemented, so that raises
        read_settings(source, "CrossEncoder")
    try:
        predictor = predictor_class(model.float(), BertTokenizer.from_pretrained(source), "cpu")
        predictor._read_sentence_settings(source)
    except (ValueError, FileNotFoundError) as error:
        log.warning("The file will be a bare graph, which minibert cannot run: %s", error)
        return model
    return predictor


def _convert_to_classifier(scorer: PairScorer) -> Classifier:
    """The file of a reranker is that of a classifier with one output, with an additional metadata entry."""
    classifier = Classifier(scorer._backend.model, scorer.tokenizer, scorer.device)
    classifier.sentence_settings = scorer.sentence_settings
    classifier.max_length = scorer.max_length
    return classifier


def _create_task_graph(
    predictor: Classifier | Embedder | Tagger, module: nn.Module, run_model: "ModelRunner"
) -> nn.Module:
    """Return `module`, followed by the steps of the task of `predictor`."""
    from . import onnx_graph

    if isinstance(predictor, Embedder):
        return onnx_graph.EmbedderGraph(module, run_model, predictor.sentence_settings, predictor.tokenizer)
    if isinstance(predictor, Tagger):
        return onnx_graph.TaggerGraph(module, run_model)
    task = predictor.labels.task
    thresholds = predictor.thresholds if task == MULTI_LABEL else None
    compute_logits = partial(_compute_logits, run_model, predictor)
    return onnx_graph.ClassifierGraph(module, compute_logits, task == REGRESSION, thresholds)


def _compute_logits(run_model: "ModelRunner", classifier: Classifier, model: nn.Module, *inputs: Tensor) -> Tensor:
    logits = run_model(model, *inputs)["logits"].reshape(-1, len(classifier.labels.classes)).float()
    scale = classifier.metadata.output_scale
    return logits * scale[1] + scale[0] if scale else logits


def _compute_outputs(module: nn.Module, inputs: tuple[Tensor, ...]) -> Mapping[str, Tensor]:
    with use_eval_mode(module), torch.no_grad():
        return module(*inputs, return_dict=True) if isinstance(module, BertPreTrainedModel) else module(*inputs)


def _trace_graph(module: nn.Module, axes: list[str]) -> "ir.Model":
    inputs = tuple(torch.full([2, 3, 4][: len(axes)], fill) for fill in (0, 1, 0))
    with use_eval_mode(module), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            inputs,
            input_names=MODEL_INPUTS,
            output_names=list(_compute_outputs(module, inputs)),
            dynamic_shapes=[dict(enumerate(axes))] * len(inputs),
            opset_version=ONNX_OPSET,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():  # its stack trace has the paths of this machine
        node.metadata_props.clear()
    return program.model


def _check_graph(path: Path, module: nn.Module, axes: list[str], compares_values: bool) -> None:
    """Raise unless the file gives the outputs of `module` for a padded batch of another shape than the traced one."""
    shape = [3, 2, 5] if "choices" in axes else [3, 5]
    input_ids = torch.tensor([[2, 4, 3, 4, 3], [2, 4, 4, 3, 0], [2, 3, 0, 0, 0]])
    input_ids = (input_ids[:, None] if "choices" in axes else input_ids).expand(shape).contiguous()
    inputs = (input_ids, (input_ids != 0).long(), torch.zeros_like(input_ids))
    expected_outputs = _compute_outputs(module, inputs)
    actual_outputs = onnx_backend.run_graph(path, inputs)
    compared_names = expected_outputs.keys() & actual_outputs.keys() - {"probabilities", "chosen"}
    for name in compared_names if compares_values else ():
        actual = actual_outputs[name]
        expected = expected_outputs[name]
        if not isinstance(expected, Tensor):  # such as hidden_states, which is several outputs of the graph
            continue
        if actual.shape == expected.shape and expected.dim() > 2 and list(expected.shape[:2]) == shape:
            actual = actual[input_ids != 0]  # the values at padding have no meaning
            expected = expected[input_ids != 0]
        tolerance = 1e-3 * max(float(expected.abs().max()), 1)
        if actual.shape != expected.shape or not torch.allclose(actual, expected, rtol=0, atol=tolerance):
            raise ValueError(
                f"the exported graph does not give the model's {name}, so no file was written. The model may have "
                "weights that are not finite, or a forward method whose steps depend on the input's shape or values"
            )


def _save_graph(graph: "ir.Model", path: Path, overwrite: bool, check: Callable[[Path], None]) -> None:
    from onnxscript import ir

    tensors = [value.const_value for value in graph.graph.initializers.values()]
    if sum(tensor.nbytes for tensor in tensors if tensor is not None) <= MAX_SINGLE_FILE_BYTES:
        with write_atomically(path) as partial_path:
            ir.save(graph, partial_path, format="protobuf")
            check(partial_path)
        return
    data_path = path.with_name(f"{path.name}.data")
    _check_overwrite(data_path, overwrite)
    with stage_directory_update(path.parent) as staging:
        ir.save(graph, staging / path.name, format="protobuf", external_data=data_path.name)
        check(staging / path.name)
    log.warning("The weights exceed the size limit of an ONNX file, so they are in %s: keep both files.", data_path)
