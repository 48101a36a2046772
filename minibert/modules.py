"""BERT (Devlin et al., 2018), from the embeddings to the pooler.

Token, position and segment embeddings are summed. Each layer then applies self-attention, which mixes the tokens, and
a feed-forward block, which transforms each token independently. Both have a residual connection and a LayerNorm.

Attribute names are the names of the tensors in a checkpoint. `create_linear` and `create_embedding` return torch's own
layers. An edit of this file takes effect everywhere, because it disables the fast paths: see docs/changing.md.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .acceleration.attention import Kernel, LayerRunner, run_padded_layer
from .acceleration.cpu_kernels import accelerate_module
from .acceleration.device_transfer import move_to_device_of
from .acceleration.eligibility import register_builtin_modules
from .acceleration.layers import create_embedding, create_linear
from .acceleration.packing import Layout, LayoutName, OutputPositions, select_positions, try_packed, zero_padding
from .compatibility.keywords import accept_decoder_keywords
from .compatibility.model_methods import HeadMask, drop_empty_head_mask, register_id_buffers, split_head_mask
from .config import BertConfig
from .outputs import EncoderOutput
from .pretrained import BertPreTrainedModel, create_activation
from .validation import check_attention_mask, check_attention_output, check_inputs, check_layout, drop_none_values
from .weights.families import get_embedding_size, get_family, get_padding_position, get_task_type_count


class BertEmbeddings(nn.Module):
    """Sums the embeddings of each token's ID, of its position and of its segment, and normalizes the sum."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        size = get_embedding_size(config)
        std = config.initializer_range
        self.padding_position = get_padding_position(config)
        self.word_embeddings = create_embedding(config.vocab_size, size, std, config.pad_token_id)
        self.position_embeddings = create_embedding(config.max_position_embeddings, size, std, self.padding_position)
        type_count = config.type_vocab_size  # 0 for DistilBERT
        self.token_type_embeddings = create_embedding(type_count, size, std) if type_count else None
        self.LayerNorm = nn.LayerNorm(size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        # BERT has neither of these. ERNIE adds a task embedding, and ELECTRA projects its smaller embeddings.
        task_count = get_task_type_count(config)
        self.task_type_embeddings = create_embedding(task_count, size, std) if task_count else None
        self.projection = create_linear(size, config.hidden_size, std) if size != config.hidden_size else None
        register_id_buffers(self, config.max_position_embeddings)

    @accept_decoder_keywords
    def forward(
        self,
        input_ids: Tensor | None = None,  # [batch, seq]
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,  # [batch, seq, hidden], instead of input_ids
    ) -> Tensor:
        summed = self.word_embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        if position_ids is None:
            position_ids = create_position_ids(summed if input_ids is None else input_ids, self.padding_position)
        if token_type_ids is None:
            token_type_ids = summed.new_zeros(summed.shape[:-1], dtype=torch.long)
        if self.token_type_embeddings is not None:
            summed = summed + self.token_type_embeddings(token_type_ids)
        summed = summed + self.position_embeddings(position_ids)
        if self.task_type_embeddings is not None:
            summed = summed + self.task_type_embeddings(torch.zeros_like(token_type_ids))
        states = self.dropout(self.LayerNorm(summed))
        return states if self.projection is None else self.projection(states)  # [batch, seq, hidden]


def create_position_ids(inputs: Tensor, padding_position: int | None = None) -> Tensor:
    """Number the positions from 0. RoBERTa assigns `padding_position` to padding, and starts at the next value."""
    if padding_position is None:
        return torch.arange(inputs.shape[1], device=inputs.device)[None]  # [1, seq]
    is_token = inputs != padding_position if inputs.dim() == 2 else inputs.new_ones(inputs.shape[:2], dtype=torch.bool)
    return padding_position + is_token.long().cumsum(1) * is_token  # [batch, seq]


class BertSelfAttention(nn.Module):
    """Multi-head attention: each head computes softmax(QKᵀ / √d) V."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.attention_head_size = size // config.num_attention_heads
        self.all_head_size = size
        self.query = create_linear(size, size, config.initializer_range)
        self.key = create_linear(size, size, config.initializer_range)
        self.value = create_linear(size, size, config.initializer_range)
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)

    @property
    def num_attention_heads(self) -> int:
        return self.query.out_features // self.attention_head_size

    def split_heads(self, states: Tensor) -> Tensor:
        """Reshape [batch, seq, hidden] to [batch, heads, seq, head size]."""
        head_count = states.shape[-1] // self.attention_head_size
        return torch.unflatten(states, -1, (head_count, self.attention_head_size)).transpose(1, 2)

    def forward(
        self,
        hidden_states: Tensor,  # [batch, seq, hidden]
        attention_mask: Tensor | None = None,
        head_mask: Tensor | None = None,  # [heads]
        kernel: Kernel | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the concatenated heads [batch, seq, hidden], and the probabilities [batch, heads, seq, seq]."""
        # A kernel computes the same result faster. It is never passed to a subclass, or after an edit of this class.
        if kernel is not None:
            return kernel(self, hidden_states), None

        query = self.split_heads(self.query(hidden_states))
        key = self.split_heads(self.key(hidden_states))
        value = self.split_heads(self.value(hidden_states))
        scores = query @ key.transpose(-1, -2) / math.sqrt(self.attention_head_size)  # [batch, heads, seq, seq]
        if attention_mask is not None:
            scores = scores + create_additive_mask(attention_mask, hidden_states.dtype)
        probabilities = self.dropout(scores.softmax(-1))
        if head_mask is not None:
            probabilities = probabilities * head_mask.to(probabilities.dtype).view(-1, 1, 1)
        context = probabilities @ value  # [batch, heads, seq, head size]
        return context.transpose(1, 2).flatten(2), probabilities


def create_additive_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a mask of 1 and 0 to [batch, 1, queries or 1, keys], with 0 and the minimum of `dtype` respectively."""
    if mask.dim() == 4 and mask.is_floating_point():  # it is already additive
        return mask.to(dtype)
    while mask.dim() < 4:
        mask = mask.unsqueeze(1)
    is_masked = (mask == 0) & (mask != 0).any(-1, keepdim=True)  # a query without any key attends to all keys
    return torch.zeros_like(is_masked, dtype=dtype).masked_fill(is_masked, torch.finfo(dtype).min)


class BertSelfOutput(nn.Module):
    """Projects a block's result, adds the block's input (the residual connection), and normalizes the sum."""

    def __init__(self, config: BertConfig, input_size: int | None = None, has_dropout: bool = True) -> None:
        super().__init__()
        self.dense = create_linear(input_size or config.hidden_size, config.hidden_size, config.initializer_range)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob) if has_dropout else None

    def forward(self, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:
        projected = self.dense(hidden_states)
        if self.dropout is not None:  # DistilBERT has no dropout after attention
            projected = self.dropout(projected)
        return self.LayerNorm(projected + input_tensor)


class BertAttention(nn.Module):
    """The first block of a layer: self-attention, then the projection, the residual connection and LayerNorm."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.self = BertSelfAttention(config)
        self.output = BertSelfOutput(config, has_dropout=get_family(config).has_attention_output_dropout)
        self.retained_heads = list(range(config.num_attention_heads))  # the heads that are not pruned

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        head_mask: Tensor | None = None,
        kernel: Kernel | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        if head_mask is not None and len(head_mask) != len(self.retained_heads):
            head_mask = head_mask[self.retained_heads]
        result = self.self(hidden_states, attention_mask, **drop_none_values(head_mask=head_mask, kernel=kernel))
        context, probabilities = check_attention_output(result)
        return self.output(context, hidden_states), probabilities


class BertIntermediate(nn.Module):
    """The first half of the feed-forward block: a projection to `intermediate_size`, and the activation."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.dense = create_linear(config.hidden_size, config.intermediate_size, config.initializer_range)
        self.intermediate_act_fn = create_activation(config.hidden_act)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.intermediate_act_fn(self.dense(hidden_states))  # [batch, seq, intermediate]


class BertOutput(BertSelfOutput):
    """The second half of the feed-forward block, which projects back to `hidden_size`."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, config.intermediate_size)


class BertLayer(nn.Module):
    """One Transformer layer: the attention block, then the feed-forward block."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.attention = BertAttention(config)
        self.intermediate = BertIntermediate(config)
        self.output = BertOutput(config)

    @accept_decoder_keywords
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        head_mask: Tensor | None = None,
        kernel: Kernel | None = None,
        attentions: list[Tensor | None] | None = None,  # collects the attention probabilities
    ) -> Tensor:
        result = self.attention(hidden_states, attention_mask, **drop_none_values(head_mask=head_mask, kernel=kernel))
        attended, probabilities = check_attention_output(result)
        if attentions is not None:
            attentions.append(probabilities)
        return self.output(self.intermediate(attended), attended)


class BertEncoder(nn.Module):
    """The stack of layers. Every layout, the ONNX export and distillation run this loop."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.layer = nn.ModuleList(BertLayer(config) for _ in range(config.num_hidden_layers))
        self.gradient_checkpointing = False

    @accept_decoder_keywords
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        head_mask: HeadMask | None = None,  # [heads] or [layers, heads]
        *,
        output_attentions: bool = False,
        output_hidden_states: bool = False,
        return_dict: bool = True,
        run_layer: LayerRunner = run_padded_layer,  # calls layer(hidden_states, mask), with a kernel where possible
    ) -> EncoderOutput:
        mask = None if attention_mask is None else create_additive_mask(attention_mask, hidden_states.dtype)
        if self.gradient_checkpointing and self.training:
            run_layer = partial(checkpoint, run_layer, use_reentrant=False)
        history = [hidden_states]
        attentions: list[Tensor] | None = [] if output_attentions else None
        head_masks = split_head_mask(head_mask, len(self.layer))
        for index, layer in enumerate(self.layer):
            keywords = drop_none_values(head_mask=head_masks[index], attentions=attentions)
            hidden_states = run_layer(layer, index, hidden_states, mask, **keywords)
            if output_hidden_states:
                history.append(hidden_states)
        if attentions is not None and len(attentions) != len(self.layer):
            raise ValueError("output_attentions requires every layer to pass its keywords to BertLayer.forward")
        return EncoderOutput.from_values(
            return_dict,
            last_hidden_state=hidden_states,
            hidden_states=tuple(history) if output_hidden_states else None,
            attentions=None if attentions is None else tuple(attentions),
        )


class BertPooler(nn.Module):
    """Represents a text by the final vector of its first token, [CLS]."""

    def __init__(self, config: BertConfig, act: str = "tanh") -> None:
        super().__init__()
        self.dense = create_linear(config.hidden_size, config.hidden_size, config.initializer_range)
        self.activation = create_activation(act)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.activation(self.dense(hidden_states[:, 0]))  # [batch, seq, hidden] to [batch, hidden]


class BertModel(BertPreTrainedModel):
    """BERT without a head. It returns a vector for each token, and a pooled vector for each text."""

    def __init__(self, config: BertConfig, add_pooling_layer: bool = True) -> None:
        super().__init__(config)
        self.embeddings = BertEmbeddings(self.config)
        self.encoder = BertEncoder(self.config)
        self.pooler = BertPooler(self.config) if add_pooling_layer and get_family(self.config).has_pooler else None
        self.prune_heads(self.config.pruned_heads)
        self.post_init()

    @accept_decoder_keywords
    def forward(
        self,
        input_ids: Tensor | None = None,  # [batch, seq]
        attention_mask: Tensor | None = None,  # [batch, seq] or [batch, seq, seq]; 0 masks a token
        token_type_ids: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        head_mask: HeadMask | None = None,  # [heads] or [layers, heads]; 0 disables a head
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        layout: LayoutName | Layout | None = None,  # "packed" skips padding, and returns zeros there
        wanted: OutputPositions | None = None,  # "first", or [batch, seq] of bool: only these positions are returned
    ) -> EncoderOutput:
        config = self.config
        head_mask = drop_empty_head_mask(head_mask)
        inputs = check_inputs(self.embeddings, input_ids, token_type_ids, position_ids, inputs_embeds)
        check_attention_mask(attention_mask, inputs, config.pad_token_id, layout)
        check_layout(layout, attention_mask, head_mask, output_attentions)
        layout = layout or self.layout
        output_attentions = config.output_attentions if output_attentions is None else output_attentions
        output_hidden_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        return_dict = config.return_dict if return_dict is None else return_dict

        # Packing runs the same modules without padding. "auto" selects it only if no padded position is returned.
        may_pack = wanted is not None and not output_hidden_states if layout == "auto" else layout != "padded"
        if may_pack and not output_attentions and head_mask is None:
            positions = position_ids
            if positions is None:
                positions = create_position_ids(inputs, getattr(self.embeddings, "padding_position", None))
            embedding_inputs = (input_ids, token_type_ids, positions, inputs_embeds)
            if outputs := try_packed(self, embedding_inputs, attention_mask, wanted, output_hidden_states, layout):
                return EncoderOutput.from_values(return_dict, **outputs)

        embedded = accelerate_module(self.embeddings, inputs)(
            input_ids, token_type_ids=token_type_ids, position_ids=position_ids, inputs_embeds=inputs_embeds
        )
        mask = None
        if attention_mask is not None:
            mask = create_additive_mask(move_to_device_of(attention_mask, embedded), embedded.dtype)
        keywords = drop_none_values(
            head_mask=head_mask,
            output_attentions=output_attentions or None,
            output_hidden_states=output_hidden_states or None,
        )
        encoded = self.encoder(embedded, mask, **keywords)
        states = encoded.last_hidden_state
        pooled = None if self.pooler is None else self.pooler(states)

        history = encoded.hidden_states
        if layout == "packed":
            states = zero_padding(states, attention_mask)
            history = history and tuple(zero_padding(layer_states, attention_mask) for layer_states in history)
        return EncoderOutput.from_values(
            return_dict,
            last_hidden_state=select_positions(states, wanted),
            pooler_output=pooled,
            hidden_states=history,
            attentions=encoded.attentions,
        )


# The fast paths apply to these classes, except for those whose source is edited.
register_builtin_modules(
    BertEmbeddings,
    BertSelfAttention,
    BertSelfOutput,
    BertAttention,
    BertIntermediate,
    BertOutput,
    BertLayer,
    BertEncoder,
    BertPooler,
    BertModel,
)
