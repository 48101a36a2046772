"""A classifier in each runtime, as a function from texts to logits, and the model files that the runtimes load."""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import numpy as np

from .workloads import list_reference_variants

PredictFunction = Callable[[list[str]], np.ndarray]
ForwardFunction = Callable[[dict[str, np.ndarray]], np.ndarray]

TOKEN_BUDGET = 512  # tokens in a batch for BERT-base; a narrower model gets proportionally more
UNSORTED_BATCH_SIZE = 32


@cache
def _get_scratch_directory() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="minibert-benchmarks-")


@cache
def save_seeded_classifier(model: str) -> Path:
    """Save the checkpoint `model` with a seeded two-class head for all runtimes, and return its directory."""
    import torch
    import transformers

    directory = Path(_get_scratch_directory().name, model.replace("/", "-"))
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_pretrained(model).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(directory)
    return directory


@cache
def _export_model_files(directory: Path) -> None:
    """Write minibert's ONNX files, and the files for ONNX Runtime and CTranslate2 by their recommended procedures."""
    if (directory / "ct2").exists():
        return
    import ctranslate2
    import onnx
    import torch
    import transformers
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    from minibert import export_onnx

    for precision in ("fp32", "int8"):
        export_onnx(directory, directory / f"minibert-{precision}.onnx", True, precision)
    model = transformers.BertForSequenceClassification.from_pretrained(directory, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer(["a b c", "a"], padding=True, return_tensors="pt")
    names = ["input_ids", "attention_mask", "token_type_ids"]
    axes = {name: {0: "batch", 1: "length"} for name in names}
    arguments = tuple(inputs[name] for name in names)
    torch.onnx.export(model, arguments, directory / "raw.onnx", input_names=names, dynamic_axes=axes, dynamo=False)
    shape = {"num_heads": model.config.num_attention_heads, "hidden_size": model.config.hidden_size}
    optimize_model(str(directory / "raw.onnx"), "bert", **shape).save_model_to_file(str(directory / "fp32.onnx"))
    quantization_options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(directory / "fp32.onnx", directory / "int8.onnx", extra_options=quantization_options)
    ctranslate2.converters.TransformersConverter(str(directory)).convert(str(directory / "ct2"))


def _batch_by_length(lengths: np.ndarray, token_budget: int) -> list[np.ndarray]:
    """Return batches of row indices, sorted by `lengths`, each with at most `token_budget` tokens after padding."""
    order = np.argsort(-lengths, kind="stable")
    boundaries = [0]
    while boundaries[-1] < len(order):
        max_length = lengths[order[boundaries[-1]]]
        boundaries.append(boundaries[-1] + max(token_budget // max_length, 1))
    return [order[start:end] for start, end in pairwise(boundaries)]


def _create_predict_function(directory: Path, forward: ForwardFunction, sorts_inputs: bool = True) -> PredictFunction:
    """Add tokenization and batching to `forward`. Without `sorts_inputs`, batches have 32 rows in input order."""
    from tokenizers import Tokenizer

    from minibert import BertConfig

    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.enable_truncation(512)
    tokenizer.no_padding()
    config = BertConfig.from_pretrained(directory)
    token_budget = TOKEN_BUDGET * 768 // config.hidden_size
    class_count = config.num_labels
    pad_id = config.pad_token_id

    def predict(texts: list[str]) -> np.ndarray:
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        if sorts_inputs and len(ids) > 1:
            batches = _batch_by_length(np.array(list(map(len, ids))), token_budget)
        else:
            starts = range(0, len(ids), UNSORTED_BATCH_SIZE)
            batches = [range(start, min(start + UNSORTED_BATCH_SIZE, len(ids))) for start in starts]
        logits = np.empty((len(texts), class_count), np.float32)
        for rows in batches:
            width = max(len(ids[row]) for row in rows)
            padded = np.array([ids[row] + [pad_id] * (width - len(ids[row])) for row in rows])
            inputs = {"input_ids": padded, "attention_mask": (padded != pad_id) * 1, "token_type_ids": 0 * padded}
            logits[rows] = forward(inputs)
        return logits

    return predict


def load_classifier(path: Path, precision: str = "auto") -> PredictFunction:
    """Load `path` with minibert's `Classifier` in `precision`. Each call starts with empty tokenizer caches."""
    from minibert import Classifier

    classifier = Classifier.load(path, "cpu", precision)

    def predict(texts: list[str]) -> np.ndarray:
        if not classifier.tokenizer.foreign:
            backend = classifier.tokenizer.backend
            backend.word_ids.clear()
            backend.chunk_ids.clear()
            backend.vectorized_encoder.run_ids.clear()
        return classifier.decision_function(texts)

    return predict


def load_modules(library: str, directory: Path, sorts_inputs: bool, variant: str = "") -> PredictFunction:
    """Load `directory` with the model class of `library`. `variant` may be "bf16" or "compiled"."""
    import torch

    dtype = torch.bfloat16 if variant == "bf16" else torch.float32
    model = import_module(library).AutoModelForSequenceClassification.from_pretrained(directory, dtype=dtype)
    if variant == "compiled":  # freezing lets the compiler prepack the weights
        import_module("torch._inductor.config").freezing = True
        model = torch.compile(model, dynamic=True)

    @torch.no_grad() if variant == "compiled" else torch.inference_mode()
    def forward(inputs: dict[str, np.ndarray]) -> np.ndarray:
        return model(**{name: torch.from_numpy(array) for name, array in inputs.items()}).logits.float().numpy()

    return _create_predict_function(directory, forward, sorts_inputs)


def _load_onnx_runtime(directory: Path, precision: str) -> PredictFunction:
    import onnxruntime

    session = onnxruntime.InferenceSession(directory / f"{precision}.onnx", providers=["CPUExecutionProvider"])
    return _create_predict_function(directory, lambda inputs: session.run(None, inputs)[0])


def _load_openvino(directory: Path, precision: str) -> PredictFunction:
    sys.modules["openvino_telemetry"] = None  # otherwise, importing openvino sends usage statistics
    import openvino

    options = {"INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[precision], "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(directory / "raw.onnx", "CPU", options).create_infer_request()

    def forward(inputs: dict[str, np.ndarray]) -> np.ndarray:
        return request.infer(inputs, share_inputs=True, share_outputs=True)[0]

    return _create_predict_function(directory, forward)


def _load_ctranslate2(directory: Path, precision: str) -> PredictFunction:
    import ctranslate2
    from safetensors import safe_open

    compute_type = {"fp32": "float32", "int8": "int8"}[precision]
    encoder = ctranslate2.Encoder(str(directory / "ct2"), compute_type=compute_type, intra_threads=os.cpu_count())
    with safe_open(directory / "model.safetensors", "np") as file:
        weight = file.get_tensor("classifier.weight")
        bias = file.get_tensor("classifier.bias")

    def forward(inputs: dict[str, np.ndarray]) -> np.ndarray:
        pooled = encoder.forward_batch([row[row > 0].tolist() for row in inputs["input_ids"]]).pooler_output
        return np.array(pooled) @ weight.T + bias

    return _create_predict_function(directory, forward)


def create_loaders(directory: Path) -> dict[str, Callable[[], PredictFunction]]:
    """Return a loader of the classifier in `directory` for each runtime. A name ends with its precision unless fp32."""
    _export_model_files(directory)
    loaders = {
        "minibert Classifier": partial(load_classifier, directory),
        "minibert modules": partial(load_modules, "minibert", directory, False),
        "minibert ONNX": partial(load_classifier, directory / "minibert-fp32.onnx"),
        "transformers": partial(load_modules, "transformers", directory, False),
        "transformers, sorted": partial(load_modules, "transformers", directory, True),
        "ONNX Runtime": partial(_load_onnx_runtime, directory, "fp32"),
        "OpenVINO": partial(_load_openvino, directory, "fp32"),
        "CTranslate2": partial(_load_ctranslate2, directory, "fp32"),
        "minibert Classifier int8": partial(load_classifier, directory, "int8"),
        "minibert ONNX int8": partial(load_classifier, directory / "minibert-int8.onnx"),
        "ONNX Runtime int8": partial(_load_onnx_runtime, directory, "int8"),
        "CTranslate2 int8": partial(_load_ctranslate2, directory, "int8"),
    }
    variants = list_reference_variants()
    for variant in variants:
        loaders[f"transformers, sorted, {variant}"] = partial(load_modules, "transformers", directory, True, variant)
    if "bf16" in variants:
        loaders["minibert Classifier bf16"] = partial(load_classifier, directory, "bf16")
        loaders["OpenVINO bf16"] = partial(_load_openvino, directory, "bf16")
    return loaders
