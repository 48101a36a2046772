"""Changes to a model that every entry point must follow."""

import types

import torch
from torch import nn
from torch.nn import functional as F

from minibert import BertSelfAttention


class ScaledAttention(BertSelfAttention):
    def forward(self, hidden_states, attention_mask=None):
        return super().forward(2 * hidden_states, attention_mask)


class Shifted(nn.Module):
    """Adds the previous token, so it would see across texts if they were packed."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, states):
        assert states.dim() == 3
        return self.inner(states + nn.functional.pad(states, (0, 0, 1, -1)))


def get_layer(model, layer_index=0):
    return model.base_model.encoder.layer[layer_index]


def replace_attention(model):
    attention = ScaledAttention(model.config).eval()
    attention.load_state_dict(get_layer(model, -1).attention.self.state_dict())
    get_layer(model, -1).attention.self = attention


def step_fused_optimizer(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.AdamW(model.parameters(), 0.01, fused=True).step()


def replace_forward(model):
    attention = get_layer(model).attention.self
    attention.forward = types.MethodType(lambda self, x, mask: BertSelfAttention.forward(self, -x, mask), attention)


def add_first_token(_, __, states):
    return states + states[:, :1]


CHANGES = {
    "a fused step": step_fused_optimizer,
    "odd columns through data": lambda model: get_layer(model).intermediate.dense.weight.data[:, 1::2].zero_(),
    "one value through data": lambda model: get_layer(model).attention.self.value.weight.data[3, 7].add_(5),
    "a new parameter": lambda model: setattr(model.classifier, "bias", nn.Parameter(torch.ones(3))),
    "another activation": lambda model: setattr(model.bert.pooler, "activation", nn.ReLU()),
    "pruning": lambda model: model.prune_heads({0: [0, 1]}),
    "shared attention": lambda model: setattr(get_layer(model, 1), "attention", get_layer(model).attention),
    "a replaced helper": lambda model: setattr(
        get_layer(model).attention.self, "split_heads", lambda x: 2 * x.unflatten(-1, (4, 8)).transpose(1, 2)
    ),
    "an attention subclass": replace_attention,
    "a replaced forward": replace_forward,
    "a custom module": lambda model: setattr(get_layer(model), "intermediate", Shifted(get_layer(model).intermediate)),
    "a module in place of dropout": lambda model: setattr(get_layer(model).attention.self, "dropout", nn.GELU()),
    "a hook on a linear layer": lambda model: get_layer(model).attention.self.value.register_forward_hook(
        add_first_token
    ),
    "a hook on the last layer": lambda model: get_layer(model, -1).register_forward_hook(lambda *a: a[2].flip(2)),
    "a hook on the encoder": lambda model: model.bert.register_forward_hook(
        lambda _, __, out: setattr(out, "pooler_output", out.last_hidden_state[:, 1])
    ),
}


def record_activation_shapes(monkeypatch):
    """Record the input shapes of GELU, without a hook, which would disable packing."""
    shapes = []
    gelu = F.gelu

    def record_shape(states, **options):
        shapes.append(tuple(states.shape[:-1]))
        return gelu(states, **options)

    monkeypatch.setattr(F, "gelu", record_shape)
    return shapes
