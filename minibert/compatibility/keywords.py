"""Keywords of transformers that minibert's signatures omit. docs/migrating.md lists them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import wraps
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@dataclass(frozen=True)
class KeywordRules:
    """How to translate the keywords of a call. An instance is also a decorator that applies the rules.

    Args:
        aliases: For each keyword of transformers, the name of the same parameter in minibert.
        ignored: Keywords whose value cannot change a result.
        disabled: Keywords of unimplemented features, each with the value that disables it. None is also accepted.
    """

    aliases: Mapping[str, str] = field(default_factory=dict)
    ignored: Collection[str] = ()
    disabled: Mapping[str, object] = field(default_factory=dict)

    def translate_keywords(self, keywords: dict[str, object]) -> None:
        """Apply the rules to `keywords` in place. Raise TypeError if one enables an unimplemented feature."""
        for name in list(keywords):
            if name in self.ignored:
                del keywords[name]
            elif name in self.disabled:
                _check_disabled(name, keywords.pop(name), self.disabled[name])
            elif name in self.aliases:
                _rename_keyword(keywords, name, self.aliases[name])

    def __call__(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @wraps(function)
        def call_translated(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            self.translate_keywords(keywords)
            return function(*arguments, **keywords)

        return call_translated


def _check_disabled(name: str, value: object, disabled_value: object) -> None:
    if value is not None and value is not disabled_value:
        raise TypeError(f"only {name}={disabled_value!r} is implemented: see docs/migrating.md for the replacement")


def _rename_keyword(keywords: dict[str, object], alias: str, name: str) -> None:
    value = keywords.pop(alias)
    if keywords.get(name) is None:
        keywords[name] = value
    elif value is not None:
        raise TypeError(f"{alias} is an alias of {name}: pass only one of them")


# transformers also ignores use_cache in an encoder.
accept_decoder_keywords = KeywordRules(
    ignored=("use_cache",),
    disabled={
        "encoder_hidden_states": None,
        "encoder_attention_mask": None,
        "past_key_value": None,
        "past_key_values": None,
        "past_key_values_length": 0,
        "cache": None,
        "cache_length": 0,
        "cache_position": None,
    },
)
accept_source_keywords = KeywordRules(
    aliases={"pretrained_model_name_or_path": "name", "use_auth_token": "token"},
    ignored=("resume_download", "tqdm_class", "attn_implementation"),
    disabled={"proxies": None, "gguf_file": None, "return_unused_kwargs": False},
)
accept_model_loading_keywords = KeywordRules(
    aliases={"torch_dtype": "dtype"},
    ignored=("low_cpu_mem_usage", "disable_mmap", "weights_only"),
    disabled={
        "device_map": None,
        "quantization_config": None,
        "state_dict": None,
        "output_loading_info": False,
    },
)
accept_saving_keywords = KeywordRules(
    aliases={"save_directory": "folder"},
    ignored=("token", "save_peft_format", "legacy_format"),
    disabled={
        "push_to_hub": False,
        "variant": None,
        "filename_prefix": None,
        "save_original_format": True,
        "distributed_checkpoint": False,
    },
)
accept_encoding_keywords = KeywordRules(
    aliases={"encoded_inputs": "encoded"},
    ignored=("verbose",),
    disabled={"text_target": None, "text_pair_target": None, "tokenizer_kwargs": None},
)
accept_tokenizer_keywords = KeywordRules(
    aliases={"vocab": "vocab_file", "max_len": "model_max_length"},
    ignored=("verbose", "config"),
    disabled={"clean_up_tokenization_spaces": False},
)
