"""Run a classifier, and return the hidden states that distillation compares."""

from torch import Tensor

from ...acceleration.device_transfer import get_cpu_tensor
from ...acceleration.packing import PackedLayout, encode_in_layout
from ...data.batching import Batch
from ...heads import BertForSequenceClassification
from ...modules import create_position_ids
from ...outputs import EncoderOutput


def compute_logits_and_states(
    model: BertForSequenceClassification, batch: Batch, layer_index: int
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the logits of an unmodified `model`, and two of its hidden states.

    "first" is the pooler's input, [rows, hidden]. "tokens" is the input of the layer `layer_index`, [tokens, hidden].
    """
    bert = model.bert
    input_ids = batch["input_ids"]
    token_mask = get_cpu_tensor(batch, "attention_mask").bool().numpy()
    layout = PackedLayout(token_mask, input_ids.device, model.training, bert.batch_invariant)
    inputs = (input_ids, batch["token_type_ids"], create_position_ids(input_ids, bert.embeddings.padding_position))
    last_layout = layout.restrict_queries("first", includes_first=True) if model.mean_pooling is None else layout
    states, layer_inputs = encode_in_layout(bert, inputs, layout, last_layout, output_hidden_states=True)
    if model.mean_pooling is None:
        pooled = last_layout.select_outputs(states, "first")
    else:
        pooled = model.mean_pooling(layout.unpack(states), batch["attention_mask"] != 0)
    logits = model._logits(EncoderOutput(pooler_output=model._pooler(pooled[:, None])))
    return logits.float(), {"first": pooled.float(), "tokens": layer_inputs[layer_index][: token_mask.sum()].float()}
