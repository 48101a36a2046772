"""Initialize a student from some of its teacher's layers, reduced in width by least squares.

The student's hidden states are the principal components of the teacher's. Its linear layers are fitted in order, to
reproduce the teacher's outputs on a sample of text, so each layer compensates for the errors of the earlier ones.
"""

from typing import cast

import torch
from torch import Tensor, nn

from ...acceleration.packing import PackedLayout, encode_in_layout
from ...acceleration.torch_internals import create_module_view
from ...data.batching import Batch
from ...modules import BertEmbeddings, BertLayer, BertModel, BertSelfOutput, create_position_ids

RIDGE = 1e-2  # as a fraction of the inputs' mean variance


@torch.no_grad()
def initialize_student(teacher: BertModel, student: BertModel, sources: list[int], sample: Batch) -> None:
    """Set the weights of `student`. Both models must be unmodified and in eval mode.

    `sources` has the index of a teacher layer for each student layer. `sample` is the batch to fit on.
    """
    layout = PackedLayout(sample["attention_mask"].bool().numpy(), torch.device("cpu"))
    position_ids = create_position_ids(sample["input_ids"], teacher.embeddings.padding_position)
    inputs = (sample["input_ids"], sample["token_type_ids"], position_ids)
    ends = [*sources[1:], sources[-1] + 1]  # a student layer also replaces the teacher layers up to the next source
    truncated_encoder = create_module_view(teacher.encoder, {"layer": teacher.encoder.layer[: ends[-1]]})
    truncated_teacher = create_module_view(teacher, {"encoder": truncated_encoder})
    _, states = encode_in_layout(truncated_teacher, inputs, layout, layout, output_hidden_states=True)
    teacher_layers = cast(list[BertLayer], [teacher.encoder.layer[source] for source in sources])
    attention_outputs = [
        layer.attention(states[source], kernel=layout.create_kernel(None))[0]
        for layer, source in zip(teacher_layers, sources, strict=True)
    ]
    samples = [states[0], *attention_outputs, *(states[end] for end in ends)]
    basis = compute_principal_components(samples, student.config.hidden_size)

    packed_inputs = [layout.pack(tensor) for tensor in inputs]
    _project_embeddings(teacher.embeddings, student.embeddings, packed_inputs, basis)
    current = student.embeddings(*packed_inputs)
    for index, layer in enumerate(cast(list[BertLayer], list(student.encoder.layer))):
        teacher_layer = teacher_layers[index]
        teacher_input = states[sources[index]]
        attended = attention_outputs[index]
        features = _select_head_features(teacher_layer, _compute_context(teacher_layer, teacher_input, layout), basis)
        for name in ("query", "key", "value"):
            targets = getattr(teacher_layer.attention.self, name)(teacher_input)[:, features]
            _fit_linear(getattr(layer.attention.self, name), current, targets)
        context = _compute_context(layer, current, layout)
        current = _fit_output(layer.attention.output, context, current, attended @ basis)

        neurons = _select_neurons(teacher_layer, attended, basis, student.config.intermediate_size)
        _fit_linear(layer.intermediate.dense, current, teacher_layer.intermediate.dense(attended)[:, neurons])
        current = _fit_output(layer.output, layer.intermediate(current), current, states[ends[index]] @ basis)


def compute_principal_components(samples: list[Tensor], count: int) -> Tensor:
    """Return a [hidden, count] basis. Each of the `samples`, which are [rows, hidden], has the same weight."""
    covariances = [sample.T.cov() for sample in samples]
    summed = torch.stack([covariance / covariance.trace() for covariance in covariances]).sum(0)
    components = torch.linalg.eigh(summed).eigenvectors[:, -count:]
    largest = components.gather(0, components.abs().argmax(0, keepdim=True))
    components = components * largest.sign()  # otherwise a rounding error could flip a sign
    rotation = torch.linalg.qr(torch.randn(count, count)).Q  # AdamW and int8 need features of similar scale
    return components @ rotation


def _compute_context(layer: BertLayer, states: Tensor, layout: PackedLayout) -> Tensor:
    return layer.attention.self(states, kernel=layout.create_kernel(None))[0]


def _project_embeddings(teacher: BertEmbeddings, student: BertEmbeddings, inputs: list[Tensor], basis: Tensor) -> None:
    if teacher.projection is not None:
        basis = teacher.projection.weight.T @ basis
    for name, ids in zip(("word_embeddings", "token_type_embeddings", "position_embeddings"), inputs, strict=True):
        if getattr(teacher, name) is None:
            continue
        table = getattr(teacher, name).weight
        table = (table - table.mean(1, keepdim=True)) * teacher.LayerNorm.weight @ basis
        getattr(student, name).weight.copy_(table - table[ids].mean(0))


def _select_head_features(layer: BertLayer, context: Tensor, basis: Tensor) -> Tensor:
    """Return the features of the heads that contribute most to `basis`. If there are too few heads, they repeat."""
    size = layer.attention.self.attention_head_size
    heads = torch.arange(context.shape[1]).view(-1, size)
    projection = layer.attention.output.dense.weight.T @ basis
    importance = torch.stack([(context[:, head] @ projection[head]).var(0).sum() for head in heads])
    ranks = torch.arange(basis.shape[1] // size) % len(heads)
    return heads[importance.argsort(descending=True)[ranks]].flatten()


def _select_neurons(layer: BertLayer, attended: Tensor, basis: Tensor, count: int) -> Tensor:
    importance = layer.intermediate(attended).std(0) * (layer.output.dense.weight.T @ basis).norm(dim=1)
    return importance.topk(count).indices


def _fit_linear(layer: nn.Linear, inputs: Tensor, targets: Tensor) -> None:
    """Fit `layer` by ridge regression."""
    centered = inputs - inputs.mean(0)
    gram = centered.T @ centered
    gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-6)
    layer.weight.copy_(torch.linalg.solve(gram, centered.T @ targets).T)
    layer.bias.copy_(targets.mean(0) - layer.weight @ inputs.mean(0))


def _fit_output(block: BertSelfOutput, inputs: Tensor, residual: Tensor, targets: Tensor) -> Tensor:
    """Fit `block`, and return its output. LayerNorm follows, so `targets` can be scaled to match `residual`."""
    targets = targets - targets.mean(0)
    scale = residual.square().sum() / (targets * residual).sum().clamp(min=0.3 * targets.norm() * residual.norm())
    _fit_linear(block.dense, inputs, scale * targets - residual)
    return block(inputs, residual)
