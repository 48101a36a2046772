"""Models in the form that the ONNX exporter traces: padded, and for int8 with quantized weights."""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.onnx.ops import symbolic, symbolic_multi_out

from ..acceleration.attention import FusedSelfAttention, Kernel, SelfAttention
from ..acceleration.eligibility import is_unmodified, register_builtin_modules
from ..acceleration.fusion import check_finite_weights, find_modules, fuse_layers
from ..acceleration.inference_linear import InputOffsets, Layers, fold_input_offset
from ..acceleration.layout import Layout, OutputPositions
from ..acceleration.outliers import estimate_input_offsets
from ..baselines import BaselineModel, RecurrentAttention, TextCNN
from ..data.batching import MODEL_INPUTS
from ..inference.model_adapter import Outputs, run_model
from ..modules import BertIntermediate, BertModel
from ..pretrained import BertPreTrainedModel
from ..tasks.search.pooling import TokenPooling, apply_steps
from ..tokenization import BertTokenizer
from ..weights.sentence_transformers import SentenceSettings

PORTABLE_LEVELS = 63  # on each side of 0. With more levels, a CPU without VNNI would overflow

ModelRunner = Callable[[nn.Module, Tensor, Tensor, Tensor], Outputs]  # takes a model and the MODEL_INPUTS


def run_as_in_prediction(model: nn.Module, *inputs: Tensor) -> Outputs:
    """Run any `model` on `inputs`, which are in the order of MODEL_INPUTS."""
    return run_model(model, dict(zip(MODEL_INPUTS, inputs, strict=True)))


def run_for_export(model: nn.Module, input_ids: Tensor, mask: Tensor, token_type_ids: Tensor) -> Outputs:
    """Run `model` with operators that export efficiently, unless it is modified or custom."""
    if type(model) is TextCNN:
        return {"logits": model.classifier(_encode_textcnn(model, model.embedding(input_ids), mask[..., None] != 0))}
    if type(model) is RecurrentAttention:
        return {"logits": model.classifier(_encode_recurrent(model, model.embedding(input_ids), mask[..., None] != 0))}
    if not (isinstance(model, BertPreTrainedModel) and is_unmodified(model)):
        return run_as_in_prediction(model, input_ids, mask, token_type_ids)
    layout = _OnnxLayout(mask != 0, model.dtype)
    options = {"output_attentions": False, "output_hidden_states": False, "return_dict": True}
    return model(input_ids, mask, token_type_ids, layout=layout, **options)


class _OnnxLayout(Layout):
    """A padded batch, whose attention becomes few ONNX operators."""

    def __init__(self, token_mask: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.token_mask = token_mask
        self.additive_mask = _create_additive_mask(token_mask, dtype)

    def restrict_queries(self, positions: OutputPositions, includes_first: bool) -> Layout:
        restricted = copy.copy(self)
        restricted.is_first_only = isinstance(positions, str)
        return restricted

    def attend(self, query: Tensor, key: Tensor, value: Tensor, head_size: int, dropout_probability: float) -> Tensor:
        return _attend(self.additive_mask, query, key, value, head_size)

    def create_kernel(self, key_states: Tensor | None) -> Kernel:
        return partial(self._run_attention, super().create_kernel(key_states))

    def _run_attention(self, kernel: Kernel, attention: SelfAttention | FusedSelfAttention, states: Tensor) -> Tensor:
        is_joined = isinstance(attention, FusedSelfAttention) and attention.query is None
        if is_joined and isinstance(projection := attention.joined, _Int8Linear):  # type: ignore[union-attr]
            return projection.attend(self.token_mask, states, attention.attention_head_size)
        return kernel(attention, states)


def _create_additive_mask(token_mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The exporter of torch 2.11 fails on `torch.where` with two scalars."""
    return torch.zeros_like(token_mask, dtype=dtype).masked_fill(~token_mask, torch.finfo(dtype).min)[:, None, None]


def _attend(mask: Tensor, query: Tensor, key: Tensor, value: Tensor, head_size: int) -> Tensor:
    """Compute attention explicitly, because torch's fused attention is exported as many more operators."""
    query, key, value = (part.unflatten(-1, (-1, head_size)) for part in (query, key, value))
    scores = query.transpose(1, 2) @ key.permute(0, 2, 3, 1) * head_size**-0.5 + mask
    return (scores.softmax(-1) @ value.transpose(1, 2)).transpose(1, 2).flatten(2)


def _encode_textcnn(model: TextCNN, embedded: Tensor, token_mask: Tensor) -> Tensor:
    channels = (embedded * token_mask).mT  # [batch, embedding, seq]
    features = []
    for width, layer in zip(model.config.filter_widths, model.filters, strict=True):
        weight = layer.get_parameter("weight").unflatten(1, (width, -1)).mT
        features.append(F.conv1d(F.pad(channels, (0, width - 1)), weight, layer.get_parameter("bias")))
    return (torch.cat(features, 1).relu() * token_mask.mT).amax(2)


def _encode_recurrent(model: RecurrentAttention, embedded: Tensor, token_mask: Tensor) -> Tensor:
    rnn = model.rnn
    row_count, length, _ = embedded.shape
    gates = [0, 3, 1, 2] if isinstance(rnn, nn.LSTM) else [1, 0, 2]  # torch's gate indices in ONNX's order
    weights = [
        torch.stack([torch.cat([weight.chunk(len(gates))[gate] for gate in gates]) for weight in directions])
        for directions in zip(*rnn.all_weights, strict=True)
    ]
    inputs = embedded.transpose(0, 1), weights[0], weights[1], torch.cat(weights[2:], 1), token_mask.sum((1, 2)).int()
    settings: dict[str, int | str] = {
        "hidden_size": rnn.hidden_size,
        "direction": "bidirectional" if rnn.bidirectional else "forward",
    }
    settings |= {} if isinstance(rnn, nn.LSTM) else {"linear_before_reset": 1}
    shape = length, len(weights[0]), row_count, rnn.hidden_size
    outputs = symbolic(type(rnn).__name__, inputs, {**settings}, dtype=embedded.dtype, shape=shape)
    states = model.norm(outputs.permute(2, 0, 1, 3).flatten(2))  # [batch, seq, features]
    attended = _attend(_create_additive_mask(token_mask[..., 0], states.dtype), states, states, states, states.shape[2])
    if model.config.pooling == "max":
        return attended.masked_fill(~token_mask, -torch.inf).amax(1)
    return (attended * token_mask).sum(1) / token_mask.sum(1)


class ClassifierGraph(nn.Module):
    """Returns a classifier's logits, its probabilities (except for regression) and its multi-label decisions."""

    def __init__(
        self, model: nn.Module, logits: Callable[..., Tensor], is_regression: bool, thresholds: np.ndarray | None
    ) -> None:
        super().__init__()
        self.model = model
        self.compute_logits = logits
        self.is_regression = is_regression
        self.thresholds = None if thresholds is None else nn.Buffer(torch.tensor(thresholds))

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> dict[str, Tensor]:
        logits = self.compute_logits(self.model, input_ids, attention_mask, token_type_ids)
        if self.is_regression:
            return {"logits": logits}
        if self.thresholds is None:
            return {"logits": logits, "probabilities": logits.softmax(-1)}
        probabilities = logits.sigmoid()
        return {"logits": logits, "probabilities": probabilities, "chosen": probabilities >= self.thresholds}


class TaggerGraph(nn.Module):
    """Returns the logits of each token. `run_model` takes the model and the graph's inputs."""

    def __init__(self, model: nn.Module, run_model: ModelRunner) -> None:
        super().__init__()
        self.model = model
        self.run_model = run_model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> dict[str, Tensor]:
        return {"logits": self.run_model(self.model, input_ids, attention_mask, token_type_ids)["logits"]}


class EmbedderGraph(nn.Module):
    """Returns an encoder's token vectors, and the vector that `Embedder.embed` computes for the same tokens."""

    def __init__(
        self, model: nn.Module, run_model: ModelRunner, settings: SentenceSettings, tokenizer: BertTokenizer
    ) -> None:
        super().__init__()
        self.model = model
        self.run_model = run_model
        self.settings = settings
        self.pooling = TokenPooling.from_settings(settings, tokenizer)
        self.dense_layers = nn.ModuleList(step for step in settings.steps if isinstance(step, nn.Module))

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> dict[str, Tensor]:
        states = self.run_model(self.model, input_ids, attention_mask, token_type_ids)["last_hidden_state"]
        pooled = self.pooling.pool_states(states, attention_mask)
        vectors = apply_steps(pooled, self.settings.steps, self.settings.truncate_dim)
        return {"last_hidden_state": states, "sentence_embedding": vectors}


def _quantize_weight(weight: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    scales = weight.abs().amax(1).clamp(min=1e-12) / levels
    return (weight / scales[:, None]).round().to(torch.int8), scales


class _Int8Linear(nn.Module):
    """An int8 linear layer from operators that runtimes fuse. Each output channel has a scale, and the input one."""

    def __init__(self, layers: Layers, input_offsets: InputOffsets) -> None:
        super().__init__()
        weight, bias, input_offset = fold_input_offset(layers, input_offsets)
        self.input_offset = None if input_offset is None else nn.Buffer(input_offset)
        codes, scales = _quantize_weight(weight, PORTABLE_LEVELS)
        self.codes = nn.Buffer(codes.T.contiguous())
        self.scales = nn.Buffer(scales)
        self.bias = nn.Buffer(bias)
        self.zero_point = nn.Buffer(torch.zeros((), dtype=torch.int8))

    def forward(self, input: Tensor) -> Tensor:
        codes, step, zero_point = self._quantize_input(input)
        shape = [*input.shape[:-1], len(self.bias)]
        product = symbolic(
            "MatMulInteger", [codes, self.codes, zero_point, self.zero_point], dtype=torch.int32, shape=shape
        )
        return product.float() * (step * self.scales) + self.bias

    def attend(self, token_mask: Tensor, states: Tensor, head_size: int) -> Tensor:
        """Compute attention, if this layer joins Q, K and V. This operator of ONNX Runtime saves 10% of the time."""
        codes, step, zero_point = self._quantize_input(states)
        shape = [*states.shape[:-1], len(self.bias) // 3]
        inputs = [codes, self.codes, self.bias, step, self.scales, token_mask.int(), zero_point, self.zero_point]
        heads = {"num_heads": shape[-1] // head_size}
        return symbolic("com.microsoft::QAttention", inputs, heads, dtype=torch.float32, shape=shape, version=1)

    def _quantize_input(self, input: Tensor) -> Sequence[Tensor]:
        """Return the uint8 values, their scale and their zero point."""
        if self.input_offset is not None:
            input = input - self.input_offset
        dtypes = torch.uint8, torch.float32, torch.uint8
        return symbolic_multi_out("DynamicQuantizeLinear", [input], dtypes=dtypes, shapes=[input.shape, [], []])


class _Int8Embedding(nn.Module):
    def __init__(self, table: nn.Embedding) -> None:
        super().__init__()
        codes, scales = _quantize_weight(table.weight.detach(), 127)
        self.codes = nn.Buffer(codes)
        self.scales = nn.Buffer(scales[:, None])

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.codes).float() * F.embedding(ids, self.scales)


register_builtin_modules(_Int8Linear, _Int8Embedding)


def create_int8_copy(model: nn.Module) -> nn.Module:
    """Return an int8 copy, which only the exporter can run. The pooler and the head stay in fp32."""
    if isinstance(model, BaselineModel) or not is_unmodified(model):
        raise ValueError("int8 requires an unmodified built-in BERT model, without hooks: use `precision='fp32'`")
    check_finite_weights(model)
    duplicate = copy.deepcopy(model).cpu().float().eval()
    for bert in find_modules(duplicate, BertModel):
        create_layer = partial(_Int8Linear, input_offsets=estimate_input_offsets(bert))
        table = bert.embeddings.word_embeddings
        if type(table.weight) is nn.Parameter:
            bert.embeddings.register_module("word_embeddings", _Int8Embedding(table))
        fuse_layers(bert, create_layer, fuses_gelu=False)
        for intermediate in find_modules(bert, BertIntermediate):
            if isinstance(gelu := intermediate.intermediate_act_fn, nn.GELU):
                gelu.approximate = "tanh"  # it is faster, and its error is far below that of int8
    return duplicate
