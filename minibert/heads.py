"""BERT with a head and a loss for each task. Keywords other than the labels are those of BertModel."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .acceleration.cpu_kernels import run_accelerated, run_without_autocast
from .acceleration.device_transfer import move_to_device_of
from .acceleration.eligibility import has_edited_source, is_unmodified, register_builtin_modules
from .acceleration.layers import create_linear
from .acceleration.layout import Layout, LayoutName, OutputPositions, select_positions
from .compatibility.keywords import accept_decoder_keywords
from .compatibility.model_methods import HeadMask
from .config import IGNORE_INDEX, BertConfig
from .modules import BertModel, BertPooler, create_additive_mask
from .outputs import EncoderOutput, LogitsOutput, ModelOutput, PreTrainingOutput, SpanOutput
from .pooling import MeanPooling
from .pretrained import BertPreTrainedModel, create_activation
from .validation import drop_none_values
from .weights.families import PRE_CLASSIFIER, get_embedding_size, get_family

OutputT = TypeVar("OutputT", bound=ModelOutput)


def compute_cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int = IGNORE_INDEX) -> Tensor:
    """Return the mean loss over the labels other than `ignore_index`, or 0 if there are none."""
    logits = logits.reshape(-1, logits.shape[-1]).to(torch.promote_types(logits.dtype, torch.float32))
    total_loss = F.cross_entropy(logits, labels.reshape(-1).long(), ignore_index=ignore_index, reduction="sum")
    return total_loss / (labels != ignore_index).sum().clamp(min=1)


def _create_dropout(config: BertConfig, key: str) -> nn.Dropout:
    """Read the probability from the setting `key`, or from `hidden_dropout_prob` if that setting is None."""
    probability = getattr(config, key)
    return nn.Dropout(config.hidden_dropout_prob if probability is None else probability)


class _BertArguments(NamedTuple):
    """The arguments that a head passes to BertModel."""

    input_ids: Tensor | None
    attention_mask: Tensor | None
    token_type_ids: Tensor | None
    position_ids: Tensor | None
    inputs_embeds: Tensor | None
    head_mask: HeadMask | None
    output_attentions: bool | None
    output_hidden_states: bool | None
    layout: LayoutName | Layout | None


class _Head(BertPreTrainedModel):
    _has_pre_classifier = False

    def __init__(self, config: BertConfig, is_pooled: bool) -> None:
        super().__init__(config)
        family = get_family(self.config)
        self.is_pooled = is_pooled
        # The classifiers of most other model families have a pooler of their own.
        self._has_pre_classifier = PRE_CLASSIFIER in family.heads.get(self._head_name, ())
        self.bert = BertModel(self.config, add_pooling_layer=is_pooled and not self._has_pre_classifier)
        if self._has_pre_classifier:
            self.pre_classifier = BertPooler(self.config, family.pre_classifier_act)
        if dropout_key := family.pre_classifier_dropout.get(self._head_name):
            self.pre_classifier_dropout = _create_dropout(self.config, dropout_key)

    @property
    def _pooler(self) -> BertPooler:
        pooler = self.pre_classifier if self._has_pre_classifier else self.bert.pooler
        if pooler is None:
            raise AttributeError(f"{type(self).__name__} has no pooler")
        return pooler

    def _run_bert(self, arguments: _BertArguments, positions: OutputPositions | None) -> EncoderOutput:
        """Return the outputs of `self.bert` at `positions`. An unmodified BertModel may skip the other positions."""
        inputs = arguments[:3]
        keywords = drop_none_values(
            position_ids=arguments.position_ids,
            inputs_embeds=arguments.inputs_embeds,
            head_mask=arguments.head_mask,
            output_attentions=arguments.output_attentions,
            output_hidden_states=arguments.output_hidden_states,
            layout=arguments.layout,
            return_dict=True,
        )
        if is_unmodified(self.bert, deep=False):
            return self.bert(*inputs, **keywords, wanted=positions)
        encoded = self.bert(*inputs, **keywords)
        return EncoderOutput({**encoded, "last_hidden_state": select_positions(encoded.last_hidden_state, positions)})

    def _encode(self, arguments: _BertArguments, positions: OutputPositions | None) -> EncoderOutput:
        if self._has_pre_classifier and not is_unmodified(self.pre_classifier, deep=False):
            positions = None  # a modified pooler may read any position
        encoded = self._run_bert(arguments, positions)
        if self._has_pre_classifier:
            states = encoded.last_hidden_state if positions is None else encoded.last_hidden_state[:, None]
            if hasattr(self, "pre_classifier_dropout"):
                states = run_accelerated(self.pre_classifier_dropout, states)
            encoded.pooler_output = self.pre_classifier(states)
        return encoded

    def _create_output(
        self, output_class: type[OutputT], encoded: EncoderOutput, return_dict: bool | None, **values: Tensor | None
    ) -> OutputT:
        return_dict = self.config.return_dict if return_dict is None else return_dict
        return output_class.from_values(
            return_dict, **values, hidden_states=encoded.hidden_states, attentions=encoded.attentions
        )


class _LogitsHead(_Head):
    """A head with one set of logits: for each text if `is_pooled`, and otherwise for each token."""

    def _logits(self, encoded: EncoderOutput) -> Tensor:
        raise NotImplementedError

    def _compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return compute_cross_entropy(logits, labels)

    @accept_decoder_keywords
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,  # one for each row of logits
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        head_mask: HeadMask | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        layout: LayoutName | Layout | None = None,
        wanted: Tensor | None = None,  # for a head with logits for each token
    ) -> LogitsOutput:
        if self.is_pooled and wanted is not None:
            raise TypeError(f"{type(self).__name__} has no logits for tokens, so it does not accept `wanted`")
        arguments = _BertArguments(
            input_ids,
            attention_mask,
            token_type_ids,
            position_ids,
            inputs_embeds,
            head_mask,
            output_attentions,
            output_hidden_states,
            layout,
        )
        # A pooled head reads only [CLS]. After an edit, it may read any position.
        reads_first_only = self.is_pooled and not has_edited_source(self)
        encoded = self._encode(arguments, "first" if reads_first_only else wanted)
        logits = self._logits(encoded)
        loss = None if labels is None else self._compute_loss(logits, select_positions(labels, wanted))
        return self._create_output(LogitsOutput, encoded, return_dict, loss=loss, logits=logits)


class _ClassifierHead(_LogitsHead):
    def __init__(self, config: BertConfig, is_pooled: bool, output_size: int) -> None:
        super().__init__(config, is_pooled)
        self.num_labels = config.num_labels
        dropout_key = get_family(self.config).head_dropout.get(self._head_name, "classifier_dropout")
        self.dropout = _create_dropout(self.config, dropout_key)
        self.classifier = create_linear(config.hidden_size, output_size, config.initializer_range)
        self.post_init()

    def _classify(self, states: Tensor) -> Tensor:
        return run_without_autocast(self.classifier, run_accelerated(self.dropout, states))


class BertForSequenceClassification(_ClassifierHead):
    """Predicts one label, several labels or a value for a text or pair, depending on `config.problem_type`."""

    _head_name = "ForSequenceClassification"

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, is_pooled=True, output_size=config.num_labels)
        self.mean_pooling: MeanPooling | None = None  # set by few-shot training, to replace [CLS] as the pooler's input

    def _encode(self, arguments: _BertArguments, positions: OutputPositions | None) -> EncoderOutput:
        if self.mean_pooling is None:
            return super()._encode(arguments, positions)
        mask = arguments.attention_mask
        returns_padding = (
            arguments.output_attentions or arguments.output_hidden_states or self.config.output_hidden_states
        )
        may_pack = not returns_padding and arguments.head_mask is None and (mask is None or mask.dim() == 2)
        if may_pack and (arguments.layout or self.layout) == "auto":
            arguments = arguments._replace(layout="packed")
        encoded = self._run_bert(arguments, None)
        is_token = None if mask is None else create_additive_mask(mask, torch.float32)[:, 0, 0] == 0
        encoded.pooler_output = self._pooler(self.mean_pooling(encoded.last_hidden_state, is_token)[:, None])
        return encoded

    def _logits(self, encoded: EncoderOutput) -> Tensor:
        return self._classify(encoded.pooler_output)  # [batch, labels]

    def _compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Select the loss by `config.problem_type`, never by the dtype of `labels`."""
        problem_type = self.config.problem_type or (
            "regression" if self.num_labels == 1 else "single_label_classification"
        )
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if problem_type == "regression":
            return F.mse_loss(logits, labels.to(logits.dtype).view_as(logits))
        if problem_type == "multi_label_classification":
            return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))
        if labels.numel() != len(logits) or (labels.is_floating_point() and (labels != labels.round()).any()):
            raise ValueError(
                f"single-label classification takes one class index per row, not {labels.dtype} {list(labels.shape)}: "
                "for other tasks set problem_type to 'multi_label_classification' or 'regression'"
            )
        return compute_cross_entropy(logits, labels)


class BertForMultipleChoice(_ClassifierHead):
    """Scores each choice, paired with its question. Inputs are [batch, choices, seq]."""

    _head_name = "ForMultipleChoice"

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, is_pooled=True, output_size=1)

    def _encode(self, arguments: _BertArguments, positions: OutputPositions | None) -> EncoderOutput:
        names = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds")
        inputs = drop_none_values(**{name: getattr(arguments, name) for name in names})
        choice_count = next(iter(inputs.values())).shape[1]
        arguments = arguments._replace(**{name: tensor.flatten(0, 1) for name, tensor in inputs.items()})
        encoded = super()._encode(arguments, positions)
        encoded.pooler_output = encoded.pooler_output.unflatten(0, (-1, choice_count))
        return encoded

    def _logits(self, encoded: EncoderOutput) -> Tensor:
        return self._classify(encoded.pooler_output)[..., 0]  # [batch, choices]


class BertForTokenClassification(_ClassifierHead):
    """Predicts a label for each token, as in named-entity tagging."""

    _head_name = "ForTokenClassification"

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, is_pooled=False, output_size=config.num_labels)

    def _logits(self, encoded: EncoderOutput) -> Tensor:
        return self._classify(encoded.last_hidden_state)  # [batch, seq, labels]


class BertForQuestionAnswering(_Head):
    """Scores each token as the start and as the end of the answer. The loss ignores positions beyond the input."""

    _head_name = "ForQuestionAnswering"

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, is_pooled=False)
        if dropout_key := get_family(self.config).head_dropout.get(self._head_name):
            self.dropout = _create_dropout(self.config, dropout_key)
        self.num_labels = 2  # the start and the end
        self.qa_outputs = create_linear(config.hidden_size, 2, config.initializer_range)
        self.post_init()

    @accept_decoder_keywords
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        start_positions: Tensor | None = None,  # [batch]
        end_positions: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        head_mask: HeadMask | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        layout: LayoutName | Layout | None = None,
    ) -> SpanOutput:
        arguments = _BertArguments(
            input_ids,
            attention_mask,
            token_type_ids,
            position_ids,
            inputs_embeds,
            head_mask,
            output_attentions,
            output_hidden_states,
            layout,
        )
        encoded = self._encode(arguments, None)
        states = encoded.last_hidden_state
        if hasattr(self, "dropout"):
            states = run_accelerated(self.dropout, states)
        logits = run_without_autocast(self.qa_outputs, states)  # [batch, seq, 2]
        if (layout or self.layout) == "packed" and attention_mask is not None and attention_mask.dim() == 2:
            is_padding = move_to_device_of(attention_mask[..., None] == 0, logits)
            logits = logits.masked_fill(is_padding, -1e4)  # excludes padding from the softmax
        start, end = logits.unbind(-1)
        loss = None
        length = start.shape[1]
        if start_positions is not None and end_positions is not None:
            loss = compute_cross_entropy(start, start_positions.clamp(0, length), ignore_index=length) / 2
            loss = loss + compute_cross_entropy(end, end_positions.clamp(0, length), ignore_index=length) / 2
        return self._create_output(SpanOutput, encoded, return_dict, loss=loss, start_logits=start, end_logits=end)


class BertPredictionHeadTransform(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.dense = create_linear(config.hidden_size, get_embedding_size(config), config.initializer_range)
        self.transform_act_fn = create_activation(get_family(config).masked_lm_act or config.hidden_act)
        self.LayerNorm = nn.LayerNorm(get_embedding_size(config), config.layer_norm_eps)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.LayerNorm(self.transform_act_fn(self.dense(hidden_states)))


class BertLMPredictionHead(nn.Module):
    """Scores every token of the vocabulary: [batch, seq, hidden] to [batch, seq, vocabulary]."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.transform = BertPredictionHeadTransform(config)
        self.decoder = create_linear(get_embedding_size(config), config.vocab_size, config.initializer_range)
        self.decoder.bias = self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, hidden_states: Tensor) -> Tensor:
        states = run_accelerated(self.transform, hidden_states)
        if self.training:  # the decoder is too large to train without autocast
            return run_accelerated(self.decoder, states)
        return run_without_autocast(self.decoder, states)


class BertOnlyMLMHead(nn.Module):
    """The masked-LM head, under the name that its tensors have in a checkpoint."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.predictions = BertLMPredictionHead(config)

    def forward(self, sequence_output: Tensor) -> Tensor:
        return self.predictions(sequence_output)  # [batch, seq, vocabulary]


class BertOnlyNSPHead(nn.Module):
    """Scores whether the second text follows the first: [batch, hidden] to [batch, 2]."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.seq_relationship = _create_next_sentence_layer(config)

    def forward(self, pooled_output: Tensor) -> Tensor:
        return run_without_autocast(self.seq_relationship, pooled_output)


class BertPreTrainingHeads(nn.Module):
    """Returns the logits of both pretraining heads."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.predictions = BertLMPredictionHead(config)
        self.seq_relationship = _create_next_sentence_layer(config)

    def forward(self, sequence_output: Tensor, pooled_output: Tensor) -> tuple[Tensor, Tensor]:
        return self.predictions(sequence_output), run_without_autocast(self.seq_relationship, pooled_output)


def _create_next_sentence_layer(config: BertConfig) -> nn.Linear:
    if not get_family(config).has_next_sentence:
        raise ValueError(f"{config.model_type} has no next-sentence head: its masked-LM head can be used without it")
    return create_linear(config.hidden_size, 2, config.initializer_range)


class BertForMaskedLM(_LogitsHead):
    """Predicts masked tokens. With `wanted=labels != -100`, logits are computed only for those positions."""

    _head_name = "ForMaskedLM"

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, is_pooled=False)
        self.cls = BertOnlyMLMHead(config)
        self.post_init()

    def _logits(self, encoded: EncoderOutput) -> Tensor:
        return self.cls(encoded.last_hidden_state)  # [batch, seq, vocabulary]


class BertForNextSentencePrediction(_LogitsHead):
    """Label 0 means that the second text follows the first, and 1 that it was drawn at random."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, is_pooled=True)
        self.cls = BertOnlyNSPHead(config)
        self.post_init()

    def _logits(self, encoded: EncoderOutput) -> Tensor:
        return self.cls(encoded.pooler_output)  # [batch, 2]


class BertForPreTraining(_Head):
    """The masked-LM and next-sentence heads. The loss is the sum over the heads whose labels are passed."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config, is_pooled=True)
        self.cls = BertPreTrainingHeads(config)
        self.post_init()

    @accept_decoder_keywords
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,  # [batch, seq]
        next_sentence_label: Tensor | None = None,  # [batch]
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        head_mask: HeadMask | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        layout: LayoutName | Layout | None = None,
        wanted: Tensor | None = None,
    ) -> PreTrainingOutput:
        arguments = _BertArguments(
            input_ids,
            attention_mask,
            token_type_ids,
            position_ids,
            inputs_embeds,
            head_mask,
            output_attentions,
            output_hidden_states,
            layout,
        )
        encoded = self._encode(arguments, wanted)
        token_logits, pair_logits = self.cls(encoded.last_hidden_state, encoded.pooler_output)
        loss = None if labels is None else compute_cross_entropy(token_logits, select_positions(labels, wanted))
        if next_sentence_label is not None:
            loss = compute_cross_entropy(pair_logits, next_sentence_label) + (0 if loss is None else loss)
        logits = {"prediction_logits": token_logits, "seq_relationship_logits": pair_logits}
        return self._create_output(PreTrainingOutput, encoded, return_dict, loss=loss, **logits)


register_builtin_modules(
    BertForSequenceClassification,
    BertForMultipleChoice,
    BertForTokenClassification,
    BertForQuestionAnswering,
    BertForMaskedLM,
    BertForNextSentencePrediction,
    BertForPreTraining,
    BertPredictionHeadTransform,
    BertLMPredictionHead,
    BertOnlyMLMHead,
    BertOnlyNSPHead,
    BertPreTrainingHeads,
)
