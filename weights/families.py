"""The model families that share BERT's architecture: their names, and their differences from BERT, as data.

Each table maps a canonical name, which is BERT's, to the family's name. Loading uses the inverse mapping.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from ..filesystem.files import JsonObject

Names = Mapping[str, str]


class SupportsPositions(Protocol):
    """The config of any model with a maximum input length."""

    @property
    def max_position_embeddings(self) -> int: ...


class EmbeddingConfig(Protocol):
    """The settings that determine the embeddings. A config needs only those of its own family."""

    hidden_size: int
    embedding_size: int  # ELECTRA
    use_task_id: bool  # ERNIE
    task_type_vocab_size: int  # ERNIE


@dataclass(frozen=True)
class Family:
    """The tensor names, config keys and architecture options of one `model_type`."""

    class_prefix: str  # of its classes in transformers
    prefix: str  # of its encoder's tensors
    tokenizer_class: str = "BertTokenizer"
    encoder: Names = field(default_factory=dict)  # substrings of tensor names
    heads: Mapping[str, Names] = field(default_factory=dict)  # for each head, prefixes of tensor names
    config_keys: Names = field(default_factory=dict)
    defaults: Mapping[str, object] = field(default_factory=dict)  # those that differ from BERT's
    constants: Mapping[str, object] = field(default_factory=dict)  # these override the config file
    required: Mapping[str, object] = field(default_factory=dict)  # the only values that are implemented
    has_pooler: bool = True
    has_next_sentence: bool = False
    positions_follow_padding: bool = False  # positions start at pad_token_id + 1, and skip padding
    pre_classifier_act: str = "tanh"
    masked_lm_act: str | None = None  # None selects hidden_act
    has_attention_output_dropout: bool = True
    has_activation_outliers: bool = False  # see acceleration/outliers.py
    # For each head, the config key of a dropout probability.
    head_dropout: Names = field(default_factory=dict)  # before the output layer, if it differs from BERT
    pre_classifier_dropout: Names = field(default_factory=dict)  # before `pre_classifier`
    # For transformers 4 and 5, name prefixes in parameter order. Other parameters follow as registered.
    parameter_orders: Mapping[int, tuple[str, ...]] = field(default_factory=dict)


PRE_CLASSIFIER = "pre_classifier.dense."  # a pooler that belongs to the head
_TWO_LAYER_HEAD = {PRE_CLASSIFIER: "classifier.dense.", "classifier.": "classifier.out_proj."}
_ROBERTA_ORDER = tuple(f"bert.embeddings.{name}" for name in ("word", "token_type", "LayerNorm", "position"))
_ERNIE_ORDER = tuple(f"bert.embeddings.{name}" for name in ("word", "position", "token_type", "task_type"))
_DISTILBERT_ORDER = ("bert.", "cls.predictions.transform.", "cls.predictions.decoder.")
_ELECTRA_ORDER = ("bert.", "cls.predictions.transform.LayerNorm.", *_DISTILBERT_ORDER[1:])

BERT = Family("Bert", "bert", has_next_sentence=True)
ERNIE = replace(
    BERT,
    class_prefix="Ernie",
    prefix="ernie",
    defaults={"use_task_id": False, "task_type_vocab_size": 3},
    parameter_orders={4: _ERNIE_ORDER},
)
ROBERTA = Family(
    "Roberta",
    "roberta",
    "RobertaTokenizer",
    heads={
        "ForSequenceClassification": _TWO_LAYER_HEAD,
        "ForMaskedLM": {
            "cls.predictions.transform.dense.": "lm_head.dense.",
            "cls.predictions.transform.LayerNorm.": "lm_head.layer_norm.",
            "cls.predictions.": "lm_head.",
        },
    },
    defaults={"vocab_size": 50265, "pad_token_id": 1},
    positions_follow_padding=True,
    masked_lm_act="gelu",
    has_activation_outliers=True,
    head_dropout={"ForMultipleChoice": "hidden_dropout_prob"},
    pre_classifier_dropout={"ForSequenceClassification": "classifier_dropout"},
    parameter_orders={5: _ROBERTA_ORDER},
)
XLM_ROBERTA = replace(
    ROBERTA,
    class_prefix="XLMRoberta",
    tokenizer_class="XLMRobertaTokenizer",
    defaults={"pad_token_id": 1},
    parameter_orders={5: ("cls.", "pre_classifier.", "classifier.", "qa_outputs.", *_ROBERTA_ORDER)},
)
DISTILBERT = Family(
    "DistilBert",
    "distilbert",
    encoder={
        ".encoder.layer.": ".transformer.layer.",
        ".attention.self.query.": ".attention.q_lin.",
        ".attention.self.key.": ".attention.k_lin.",
        ".attention.self.value.": ".attention.v_lin.",
        ".attention.output.dense.": ".attention.out_lin.",
        ".attention.output.LayerNorm.": ".sa_layer_norm.",
        ".intermediate.dense.": ".ffn.lin1.",
        ".output.dense.": ".ffn.lin2.",
        ".output.LayerNorm.": ".output_layer_norm.",
    },
    heads={
        "ForSequenceClassification": {PRE_CLASSIFIER: "pre_classifier."},
        "ForMultipleChoice": {PRE_CLASSIFIER: "pre_classifier."},
        "ForMaskedLM": {
            "cls.predictions.transform.dense.": "vocab_transform.",
            "cls.predictions.transform.LayerNorm.": "vocab_layer_norm.",
            "cls.predictions.bias": "vocab_projector.bias",
            "cls.predictions.decoder.": "vocab_projector.",
        },
    },
    config_keys={
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "classifier_dropout": "seq_classif_dropout",
    },
    defaults={"num_hidden_layers": 6, "classifier_dropout": 0.2, "qa_dropout": 0.1},
    constants={"type_vocab_size": 0, "layer_norm_eps": 1e-12},
    has_pooler=False,
    pre_classifier_act="relu",
    has_attention_output_dropout=False,
    head_dropout={"ForTokenClassification": "hidden_dropout_prob", "ForQuestionAnswering": "qa_dropout"},
    parameter_orders={4: _DISTILBERT_ORDER, 5: _DISTILBERT_ORDER},
)
ELECTRA = Family(
    "Electra",
    "electra",
    encoder={".embeddings.projection.": ".embeddings_project."},
    heads={
        "ForSequenceClassification": _TWO_LAYER_HEAD,
        "ForMultipleChoice": {PRE_CLASSIFIER: "sequence_summary.summary."},
        "ForMaskedLM": {
            "cls.predictions.transform.": "generator_predictions.",
            "cls.predictions.bias": "generator_lm_head.bias",
            "cls.predictions.decoder.": "generator_lm_head.",
        },
    },
    defaults={
        "embedding_size": 128,
        "hidden_size": 256,
        "num_attention_heads": 4,
        "intermediate_size": 1024,
        "summary_first_dropout": 0.0,
        "summary_last_dropout": 0.1,
    },
    required={"summary_type": "first", "summary_use_proj": True, "summary_activation": "gelu"},
    has_pooler=False,
    pre_classifier_act="gelu",
    masked_lm_act="gelu",
    head_dropout={"ForMultipleChoice": "summary_last_dropout"},
    pre_classifier_dropout={
        "ForSequenceClassification": "classifier_dropout",
        "ForMultipleChoice": "summary_first_dropout",
    },
    parameter_orders={4: _ELECTRA_ORDER, 5: _ELECTRA_ORDER},
)
FAMILIES = {
    "bert": BERT,
    "distilbert": DISTILBERT,
    "roberta": ROBERTA,
    "xlm-roberta": XLM_ROBERTA,
    "electra": ELECTRA,
    "ernie": ERNIE,
}
_BUILTIN_CLASS = re.compile(
    r"(?!(?:FSDP)?ElectraForPreTraining)(?:TF|Flax|FSDP)?"
    rf"(?:{'|'.join(family.class_prefix for family in FAMILIES.values())})"
    r"(Model|LMHeadModel|For(?:MaskedLM|PreTraining|NextSentencePrediction|MultipleChoice|QuestionAnswering|"
    r"(?:Sequence|Token)Classification))"
)


def get_family(config: object) -> Family:
    """Return the family of `config`, which is a config object or a dict. An unknown `model_type` gives BERT."""
    model_type = config.get("model_type") if isinstance(config, dict) else getattr(config, "model_type", None)
    return FAMILIES.get(str(model_type), BERT)


def get_padding_position(config: object) -> int | None:
    """Return the position ID of padding tokens, or None if the family numbers its positions from 0."""
    return getattr(config, "pad_token_id", None) if get_family(config).positions_follow_padding else None


def get_max_tokens(config: SupportsPositions) -> int:
    """Return the maximum input length, including special tokens."""
    padding_position = get_padding_position(config)
    return config.max_position_embeddings - (0 if padding_position is None else padding_position + 1)


def get_embedding_size(config: EmbeddingConfig) -> int:
    """Return the width of the embedding tables, which only ELECTRA sets separately from `hidden_size`."""
    return config.embedding_size if get_family(config) is ELECTRA else config.hidden_size


def get_task_type_count(config: EmbeddingConfig) -> int:
    """Return the number of ERNIE's task type embeddings, or 0 if the model has none."""
    return config.task_type_vocab_size if get_family(config) is ERNIE and config.use_task_id else 0


def get_builtin_head(class_name: object) -> str | None:
    """Return the head suffix of `class_name`, or None if minibert has no such class.

    >>> get_builtin_head("RobertaForMaskedLM")
    'ForMaskedLM'
    """
    match = _BUILTIN_CLASS.fullmatch(str(class_name))
    return match[1] if match else None


def get_declared_heads(config: JsonObject) -> list[str | None]:
    """Return `get_builtin_head` of each class that `config` lists under "architectures"."""
    return [get_builtin_head(name) for name in config.get("architectures") or ()]


def convert_to_family_key(key: str, family: Family, head: str) -> str:
    """Convert a canonical state dict `key` to the key that `family` uses in a model with `head`."""
    head_names = family.heads.get(head, {})
    return _convert_key(key, "bert.", f"{family.prefix}.", family.encoder.items(), head_names.items())


def convert_to_canonical_key(key: str, family: Family, head: str) -> str:
    """Invert `convert_to_family_key`. A canonical `key` is returned unchanged."""
    if key.startswith(PRE_CLASSIFIER):  # DistilBERT's name for this layer is a prefix of the canonical one
        return key
    head_names = family.heads.get(head, {})
    return _convert_key(key, f"{family.prefix}.", "bert.", _invert_names(family.encoder), _invert_names(head_names))


@dataclass(frozen=True)
class NameConverter:
    """Converts the names of a model of `family` with `head`. The names of a base model have no prefix."""

    family: Family
    head: str
    is_base_model: bool

    def convert_to_family(self, key: str) -> str:
        return self._convert_key(convert_to_family_key, key)

    def convert_to_canonical(self, key: str) -> str:
        return self._convert_key(convert_to_canonical_key, key)

    def _convert_key(self, convert: Callable[[str, Family, str], str], key: str) -> str:
        if self.is_base_model:
            return convert(f"bert.{key}", self.family, "").partition(".")[2]
        return convert(key, self.family, self.head)


def _invert_names(names: Names) -> list[tuple[str, str]]:
    return [(family_name, canonical_name) for canonical_name, family_name in names.items()]


def _convert_key(
    key: str,
    old_prefix: str,
    new_prefix: str,
    encoder_replacements: Iterable[tuple[str, str]],
    head_replacements: Iterable[tuple[str, str]],
) -> str:
    if not key.startswith((old_prefix, new_prefix)):
        return next((new + key.removeprefix(old) for old, new in head_replacements if key.startswith(old)), key)
    key = new_prefix + key.partition(".")[2]
    for old, new in encoder_replacements:
        key = key.replace(old, new)
    return key
