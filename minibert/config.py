"""BERT's architecture and settings, as stored in config.json and in Google's bert_config.json."""

import copy
import inspect
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self, SupportsIndex

from .compatibility.keywords import KeywordRules, accept_saving_keywords, accept_source_keywords
from .filesystem.files import JsonObject, read_json, write_json
from .weights.families import FAMILIES, get_embedding_size, get_family, get_max_tokens, get_task_type_count
from .weights.model_directory import stage_directory_update
from .weights.source import CheckpointSource, PathLike

ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "relu", "silu", "swish", "tanh")
PROBLEM_TYPES = (None, "regression", "single_label_classification", "multi_label_classification")
MAX_LABELS = 1_000_000
IGNORE_INDEX = -100  # a label that the loss ignores
_MAX_SIZES = {
    "vocab_size": 10_000_000,
    "hidden_size": 65_536,
    "num_hidden_layers": 1_000,
    "num_attention_heads": 4_096,
    "intermediate_size": 262_144,
    "max_position_embeddings": 1_000_000,
    "type_vocab_size": 65_536,
}
# Other values of these settings change the computation in ways that are not implemented.
_REQUIRED_VALUES = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "quantization_config": None,
    "transformers_weights": None,  # names another file of weights
}


class BertConfig:
    """The settings of a model. The defaults are those of BERT-base.

    Each attribute below is also a keyword, as are `num_labels` and `label2id`. Other keywords become attributes, and
    are saved too.
    """

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"  # erf; "gelu_new" is the tanh approximation
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None  # None selects hidden_dropout_prob
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    problem_type: str | None = None
    output_hidden_states: bool = False
    output_attentions: bool = False
    return_dict: bool = True
    model_type: str = "bert"  # or another family: see weights/families.py
    id2label: dict[int, str]
    pruned_heads: dict[int, list[int]]  # layer index -> head indices in the unpruned model

    # Settings that scripts for transformers read. They are saved only if they are set.
    architectures = None
    position_embedding_type = "absolute"
    is_decoder = False
    is_encoder_decoder = False
    add_cross_attention = False
    use_cache = True  # only a decoder has a cache
    chunk_size_feed_forward = 0  # chunks change the memory use of transformers, and not the result
    bos_token_id = None
    eos_token_id = None
    finetuning_task = None
    _name_or_path = ""  # the checkpoint that was loaded. It may be a local path, so it is never saved

    def __init__(self, **settings: Any) -> None:
        self.id2label = {}
        self.pruned_heads = {}
        self.model_type = settings.pop("model_type", None) or "bert"
        if str(self.model_type) not in FAMILIES:
            raise ValueError(f"model_type is {self.model_type!r}, but those that load are {', '.join(FAMILIES)}")
        family = get_family(self)
        num_labels = settings.pop("num_labels", None)
        label2id = settings.pop("label2id", None)
        for name, value in [*family.defaults.items(), *settings.items(), *family.constants.items()]:
            if callable(getattr(self, name, None)) or name.startswith("__"):
                raise ValueError(f"{name!r} cannot be the name of a setting")
            if name != "use_return_dict":
                setattr(self, name, value)
        try:  # JSON keys are strings
            names = self.id2label or {index: label for label, index in (label2id or {}).items()}
            self.id2label = dict(sorted((int(index), str(label)) for index, label in names.items()))
            self.pruned_heads = {
                int(layer): sorted(map(int, heads)) for layer, heads in (self.pruned_heads or {}).items()
            }
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"id2label and pruned_heads must have integer keys ({error})") from error
        self.num_labels = (len(self.id2label) or 2) if num_labels is None else num_labels
        self._validate()

    def _get_canonical_name(self, name: str) -> str:
        """Return BERT's name for a setting that the family names differently, such as DistilBERT's `dim`."""
        keys = get_family(self).config_keys
        return next((canonical_key for canonical_key, family_key in keys.items() if family_key == name), name)

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, self._get_canonical_name(name))

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(self._get_canonical_name(name), value)

    @property
    def num_labels(self) -> int:
        return len(self.id2label)

    @num_labels.setter
    def num_labels(self, count: int) -> None:
        _check_integer("num_labels", count, 1, MAX_LABELS)
        if count != len(self.id2label):
            self.id2label = {index: f"LABEL_{index}" for index in range(count)}

    @property
    def label2id(self) -> dict[str, int]:
        return {label: index for index, label in self.id2label.items()}

    @label2id.setter
    def label2id(self, ids: Mapping[str, int]) -> None:
        self.id2label = dict(sorted((index, label) for label, index in ids.items()))

    @property
    def use_return_dict(self) -> bool:
        return self.return_dict

    @property
    def name_or_path(self) -> str:
        return self._name_or_path

    @name_or_path.setter
    def name_or_path(self, name: PathLike) -> None:
        self._name_or_path = str(name)

    def get_text_config(self, **_: object) -> Self:
        return self  # transformers' Trainer and PEFT call this method

    def update(self, config_dict: Mapping[str, object]) -> None:
        """Set each setting of `config_dict`. If the result is invalid, raise ValueError and change nothing."""
        updated = copy.copy(self)
        for name, value in config_dict.items():
            setattr(updated, name, value)
        updated._validate()
        vars(self).update(vars(updated))

    def check_implemented(self) -> None:
        """Raise ValueError if a setting selects a computation that minibert does not implement."""
        for name, supported in {**_REQUIRED_VALUES, **get_family(self).required}.items():
            if getattr(self, name, None) not in (supported, None):
                raise ValueError(f"{name} is {getattr(self, name)!r}, but only {supported!r} is implemented")

    def _validate(self) -> None:
        self.check_implemented()
        family = get_family(self)
        for name, limit in _MAX_SIZES.items():
            if name not in family.constants:
                _check_integer(name, getattr(self, name), 1, limit)
        if self.pad_token_id is not None or family.positions_follow_padding:
            _check_integer("pad_token_id", self.pad_token_id, 0, self.vocab_size - 1)
        _check_integer("embedding_size", get_embedding_size(self), 1, _MAX_SIZES["hidden_size"])
        _check_integer("task_type_vocab_size", get_task_type_count(self), 0, _MAX_SIZES["type_vocab_size"])
        if get_max_tokens(self) < 1:
            raise ValueError("max_position_embeddings must be greater than pad_token_id + 1")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"hidden_size={self.hidden_size} must be a multiple of num_attention_heads={self.num_attention_heads}"
            )
        fractions = ["hidden_dropout_prob", "attention_probs_dropout_prob", "initializer_range", "layer_norm_eps"]
        head_keys = ["classifier_dropout", *family.head_dropout.values(), *family.pre_classifier_dropout.values()]
        fractions += [name for name in head_keys if getattr(self, name) is not None]
        for name in fractions:
            value = getattr(self, name)
            if not isinstance(value, int | float) or math.isnan(value) or not 0 <= value <= 1:
                raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
        for name, choices in {"hidden_act": ACTIVATIONS, "problem_type": PROBLEM_TYPES}.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is {getattr(self, name)!r}, but must be one of {choices}")
        if list(self.id2label) != list(range(self.num_labels)):
            raise ValueError("the keys of id2label must be consecutive integers from 0")
        self.check_heads(self.pruned_heads)

    def check_heads(self, heads_by_layer: Mapping[int, Iterable[int]]) -> None:
        """Raise ValueError if `heads_by_layer` contains a layer index or a head index that is out of range."""
        for layer, heads in heads_by_layer.items():
            if not 0 <= layer < self.num_hidden_layers or not set(heads) <= set(range(self.num_attention_heads)):
                raise ValueError(f"cannot prune heads {sorted(heads)} of layer {layer}: the model has no such heads")

    @classmethod
    @accept_source_keywords
    def from_pretrained(cls, name: PathLike | CheckpointSource, **overrides: object) -> Self:
        """Load the config of the checkpoint `name`, which is a path or a model name on the hub.

        `overrides` are hub options, such as `revision`, or settings that replace those of the file.
        """
        source = CheckpointSource.open(name, overrides)
        settings = source.read_consistently(source.read_config)
        family = get_family(settings)
        keys = family.config_keys
        # If the file has both names for a setting, the family's name takes precedence.
        settings = {key: value for key, value in settings.items() if keys.get(key) not in settings}
        known_names = {*SETTINGS, *settings, *keys.values(), *family.defaults, *inspect.signature(cls).parameters}
        if unknown := [name for name in overrides if name not in known_names and not hasattr(cls, name)]:
            raise TypeError(f"{min(unknown)!r} is neither an argument of from_pretrained nor a setting of BertConfig")
        try:
            return cls.from_dict(settings, **overrides, _name_or_path=source.name)
        except ValueError as error:
            raise ValueError(f"the config of {source.name}: {error}") from error

    @classmethod
    def for_model(cls, model_type: str, **settings: object) -> Self:
        """Create a config of the family `model_type`, whose defaults `settings` override."""
        return cls(model_type=model_type, **settings)

    @classmethod
    @accept_source_keywords
    def from_dict(cls, config_dict: Mapping[str, object], **overrides: object) -> Self:
        """Create a config from the settings in `config_dict`, which `overrides` replace."""
        return cls(**_merge_settings(config_dict, overrides))

    @classmethod
    @KeywordRules(aliases={"json_file": "path"})
    def from_json_file(cls, path: PathLike) -> Self:
        """Create a config from the JSON file `path`."""
        return cls(**read_json(Path(path)))

    def to_dict(self) -> JsonObject:
        """Return a deep copy of all settings, under the names that the model's family uses."""
        defaults = {name: getattr(self, name) for name in BertConfig.__annotations__}
        settings = defaults | vars(self) | {"label2id": self.label2id}
        settings.pop("_name_or_path", None)
        keys = get_family(self).config_keys
        settings = {name: value for name, value in settings.items() if value is not None or name not in keys}
        return copy.deepcopy({keys.get(name, name): value for name, value in settings.items()})

    @KeywordRules(ignored=("use_diff",))
    def to_json_string(self) -> str:
        """Return the result of `to_dict` as indented JSON."""
        return json.dumps(self.to_dict(), indent=2, ensure_ascii=False) + "\n"

    @KeywordRules(ignored=("use_diff",))
    def to_json_file(self, json_file_path: PathLike) -> None:
        """Write the result of `to_dict` to the file `json_file_path`."""
        write_json(Path(json_file_path), self.to_dict())

    @accept_saving_keywords
    def save_pretrained(self, folder: PathLike) -> None:
        """Write config.json to the directory `folder`, which is created if necessary."""
        with stage_directory_update(folder) as staging:
            write_json(staging / "config.json", self.to_dict())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BertConfig) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"BertConfig({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"


SETTINGS = {*BertConfig.__annotations__, "num_labels", "label2id", "finetuning_task"}


def _merge_settings(settings: Mapping[str, object], overrides: Mapping[str, object]) -> JsonObject:
    replaced_names = ("id2label", "num_labels") if overrides.keys() & {"id2label", "label2id"} else ()
    return {name: value for name, value in settings.items() if name not in replaced_names} | dict(overrides)


def convert_config(config: object) -> BertConfig:
    """Return `config` if it is a BertConfig, or else a copy of a transformers config as a BertConfig."""
    if isinstance(config, BertConfig):
        config.check_implemented()  # an attribute may have been assigned since its creation
        return config
    if not hasattr(config, "to_dict"):
        raise TypeError(f"expected a BertConfig, not a {type(config).__name__}: to load a model, use from_pretrained")
    return BertConfig(**config.to_dict())


def _check_integer(name: str, value: object, minimum: int, maximum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or not minimum <= int(value) <= maximum:
        raise ValueError(f"{name} must be an integer from {minimum} to {maximum:,}, not {value!r}")
