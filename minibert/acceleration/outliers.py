"""Estimate the typical input of each linear layer, for the families whose activations have outliers.

In RoBERTa and XLM-R, a few features are about 50 times the typical magnitude for most tokens. They would use most of
the range of int8, so an int8 layer subtracts the typical input, and adds its exact product to the bias.
"""

import copy
from functools import partial

import torch
from torch import Tensor, nn

from ..modules import BertModel
from ..weights.families import get_family, get_max_tokens

# The outliers depend little on the text, but they require the special tokens. Both vocabularies begin with those,
# which are followed by the most frequent tokens.
_START_ID = 0
_END_ID = 2
_FREQUENT_IDS = range(4, 604, 20)


@torch.no_grad()
def estimate_input_offsets(bert: BertModel) -> dict[nn.Module, Tensor]:
    """Return the median input of each linear layer of the encoder for a fixed sequence. `bert` must be in eval mode.

    The result is empty for a family without outliers.
    """
    offsets: dict[nn.Module, Tensor] = {}
    if not get_family(bert.config).has_activation_outliers:
        return offsets

    def record_offset(linear: nn.Module, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        offsets[linear] = inputs[0][0].median(0).values.float()

    text_ids = [token_id for token_id in _FREQUENT_IDS if token_id < bert.config.vocab_size]
    input_ids = [_START_ID, *text_ids, _END_ID][: get_max_tokens(bert.config)]
    # In fp32, the offsets and therefore all int8 results could depend on the thread count.
    states = bert.embeddings(torch.tensor([input_ids])).double()
    for layer in bert.encoder.layer:
        float64_layer = copy.deepcopy(layer).double()
        for module, float64_module in zip(layer.modules(), float64_layer.modules(), strict=True):
            if isinstance(module, nn.Linear):
                float64_module.register_forward_pre_hook(partial(record_offset, module))
        states = float64_layer(states)
    return offsets
