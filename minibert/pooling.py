"""Mean pooling for a few-shot classifier.

In memory it is a module. transformers has no such option, so a saved file stores it as an additional BERT layer with
fixed weights, which computes the same result. Loading converts that layer back to the module.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .acceleration.device_transfer import move_to_device_of
from .acceleration.eligibility import register_builtin_modules
from .config import BertConfig
from .weights.key_mapping import Tensors

MARKER = "pooling_layer"  # in the "minibert" entry of a saved config: the last layer is the pooling layer
MEAN_GAIN = 100.0  # the weight of the mean relative to [CLS], which the saved layer's residual connection adds


class MeanPooling(nn.Module):
    """Computes the normalized mean of each text's token vectors: [batch, seq, hidden] to [batch, hidden]."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.eps = config.layer_norm_eps

    def forward(self, hidden_states: Tensor, is_token: Tensor | None = None) -> Tensor:
        """`is_token` is [batch, seq] of bool, and False at padding."""
        if is_token is None:
            mean = hidden_states.mean(1)
        else:
            is_token = move_to_device_of(is_token, hidden_states)[..., None]
            mean = hidden_states.masked_fill(~is_token, 0).sum(1) / is_token.sum(1)
        pooled = MEAN_GAIN * self.dropout(mean) + hidden_states[:, 0]
        for _ in range(2):  # as in the two blocks of the saved layer
            pooled = F.layer_norm(pooled, pooled.shape[-1:], eps=self.eps)
        return pooled


def create_pooling_layer(config: BertConfig, layer_index: int) -> Tensors:
    """Return the layer's tensors. Zero queries and keys make attention uniform, and the feed-forward block adds 0."""
    size = config.hidden_size
    weights = {
        "attention.self.query": torch.zeros(size, size),
        "attention.self.key": torch.zeros(size, size),
        "attention.self.value": torch.eye(size),
        "attention.output.dense": MEAN_GAIN * torch.eye(size),
        "attention.output.LayerNorm": torch.ones(size),
        "intermediate.dense": torch.zeros(config.intermediate_size, size),
        "output.dense": torch.zeros(size, config.intermediate_size),
        "output.LayerNorm": torch.ones(size),
    }
    tensors = {}
    for name, weight in weights.items():
        tensors[f"bert.encoder.layer.{layer_index}.{name}.weight"] = weight
        tensors[f"bert.encoder.layer.{layer_index}.{name}.bias"] = torch.zeros(len(weight))
    return tensors


def remove_pooling_layer(tensors: Tensors, layer: Tensors, tolerance: float = 0.0) -> bool:
    """Delete the tensors of `layer` from `tensors` if all are present within `tolerance`. Return whether they were."""
    for name, expected in layer.items():
        actual = tensors.get(name)
        if actual is None or actual.shape != expected.shape or (actual.cpu() - expected).abs().max() > tolerance:
            return False
    for name in layer:
        del tensors[name]
    return True


register_builtin_modules(MeanPooling)
