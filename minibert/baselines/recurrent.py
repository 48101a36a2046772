"""An LSTM or GRU with self-attention over its outputs."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..acceleration.cpu_kernels import apply_linear
from ..acceleration.device_transfer import upload_tensors
from ..acceleration.length_buckets import pad_indices
from ..acceleration.packing import PackedLayout
from .base import BaselineModel, LightConfig, apply_max_pooling


class RecurrentAttention(BaselineModel):
    """Recurrent layer, LayerNorm, attention with its outputs as query, key and value, then mean or max pooling."""

    def __init__(self, config: LightConfig) -> None:
        if config.model_type not in ("lstm-attention", "gru-attention") or config.pooling not in ("mean", "max"):
            raise ValueError(f"there is no recurrent model {config.model_type!r} with pooling {config.pooling!r}")
        size = config.hidden_size * (1 + config.bidirectional)
        super().__init__(config, size)
        rnn_class = nn.LSTM if config.model_type == "lstm-attention" else nn.GRU
        self.rnn = rnn_class(config.embedding_size, config.hidden_size, bidirectional=config.bidirectional)
        self.norm = nn.LayerNorm(size)
        self.attention_dropout = nn.Dropout(config.attention_dropout)

    def encode_texts(self, embedded: Tensor, layout: PackedLayout) -> Tensor:
        lengths = layout.token_mask.sum(1)
        states = self.norm(run_rnn(self.rnn, embedded, lengths))  # [tokens, features]
        dropout_probability = self.attention_dropout.p if self.training else 0.0
        attended = layout.attend(states, states, states, states.shape[1], dropout_probability)  # one head
        if self.config.pooling == "max":
            return apply_max_pooling(attended, layout)
        return layout.unpack(attended).sum(1) / layout.transfers.add(lengths[:, None])()


def run_rnn(rnn: nn.LSTM | nn.GRU, inputs: Tensor, lengths: np.ndarray) -> Tensor:
    """Run `rnn` over concatenated texts: [tokens, in] to [tokens, directions * hidden]."""
    order = np.argsort(-lengths, kind="stable")
    starts = (np.cumsum(lengths) - lengths)[order]
    steps = np.arange(lengths.max())[:, None]
    is_active = steps < lengths[order]  # [steps, texts]: at each step, the unfinished texts come first
    time_orders = [(starts + steps)[is_active]]  # for each direction, the token indices in time order
    if rnn.bidirectional:
        time_orders.append((starts + lengths[order] - 1 - steps)[is_active])
    batch_sizes = is_active.sum(1)
    inverses = [torch.from_numpy(pad_indices(np.argsort(time_order))) for time_order in time_orders]
    if not inputs.is_cpu:
        time_order_indices, inverse_indices = upload_tensors(
            [torch.from_numpy(time_orders[0]), inverses[0]], inputs.device
        )
        with torch.autocast(inputs.device.type, enabled=False):  # CUDA would use fp16 here, even for bf16
            sequence = PackedSequence(inputs.index_select(0, time_order_indices), torch.from_numpy(batch_sizes))
            return rnn(sequence)[0].data[inverse_indices]

    # On the CPU, a training step with PackedSequence takes a third longer than with this loop, which projects all
    # inputs at once and advances both directions together. The equations are those of torch's documentation.
    input_weights, hidden_weights, input_biases, hidden_biases = zip(*rnn.all_weights, strict=True)
    ordered_inputs = [inputs.index_select(0, torch.from_numpy(pad_indices(time_order))) for time_order in time_orders]
    projected = torch.stack(
        list(map(apply_linear, ordered_inputs, input_weights, input_biases))
    )  # [directions, tokens, gates]
    weight = torch.stack(hidden_weights).transpose(1, 2)
    bias = torch.stack(hidden_biases)[:, None]
    hidden = cell = inputs.new_zeros(len(time_orders), len(lengths), rnn.hidden_size)
    outputs = []
    for from_input in projected.split_with_sizes([*batch_sizes, len(inputs) - batch_sizes.sum()], 1)[:-1]:
        if from_input.shape[1] < hidden.shape[1]:
            hidden = hidden[:, : from_input.shape[1]]
            cell = cell[:, : from_input.shape[1]]
        from_hidden = torch.baddbmm(bias, hidden, weight)
        if isinstance(rnn, nn.LSTM):
            input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            hidden = output_gate.sigmoid() * cell.tanh()
        else:
            split_sizes = [2 * rnn.hidden_size, rnn.hidden_size]
            input_gates, input_new = from_input.split(split_sizes, -1)
            hidden_gates, hidden_new = from_hidden.split(split_sizes, -1)
            reset, update = (input_gates + hidden_gates).sigmoid().chunk(2, -1)
            candidate = torch.addcmul(input_new, reset, hidden_new).tanh()
            hidden = torch.lerp(candidate.to(hidden), hidden, update.to(hidden))
        outputs.append(hidden)
    directions = zip(torch.cat(outputs, 1), inverses, strict=True)
    return torch.cat([states.index_select(0, inverse) for states, inverse in directions], 1)
