"""Merge a LoRA adapter, in the format of PEFT, into the tensors of its base model."""

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from ..filesystem.files import JsonObject
from . import pytorch
from .families import PRE_CLASSIFIER, Family
from .key_mapping import DECODER_KEY, WORD_EMBEDDINGS_KEY, Tensors, create_key_standardizer
from .model_directory import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHT_FILES
from .source import CheckpointSource

KEY_PREFIX = "base_model.model."
_LORA_KEY = re.compile(r"(.+?)\.(lora_.+)")
_WRAPPER_KEY = re.compile(r"\.(original_module|modules_to_save)\.")  # bias="all" saves these unused copies
_OPTIONAL_PREFIXES = ("bert.pooler.", PRE_CLASSIFIER, "classifier.", "qa_outputs.", "cls.")
# The settings that the merge implements, or that the tensors already reflect. Any other setting must be unset.
_SUPPORTED_SETTINGS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "bias", "lora_bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("init_lora_weights", "eva_config", "lora_dropout", "inference_mode", "fan_in_fan_out", "runtime_config"),
    *("megatron_core", "qalora_group_size"),
}
_SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base weights
_LINEAR_PARTS = ("lora_A.weight", "lora_B.weight")
_EMBEDDING_PARTS = ("lora_embedding_A", "lora_embedding_B")
_BIAS_PART = "lora_B.bias"
_MAGNITUDE_PART = "lora_magnitude_vector"


def check_adapter_settings(source: CheckpointSource, settings: JsonObject) -> None:
    """Raise ValueError if the adapter of `source`, whose config is `settings`, cannot be merged."""
    unsupported = [name for name, value in settings.items() if value and name not in _SUPPORTED_SETTINGS]
    if settings.get("init_lora_weights", True) not in _SUPPORTED_INITIALIZATIONS:
        unsupported.insert(0, "init_lora_weights")
    if settings.get("peft_type") != "LORA":
        unsupported.insert(0, "peft_type")
    if unsupported:
        name = unsupported[0]
        raise ValueError(
            f"{source.name} has a PEFT adapter with {name}={settings.get(name)!r:.60} in {ADAPTER_CONFIG_FILE}, which "
            "minibert cannot merge. Load the base model with from_pretrained(..., ignore_adapter=True), and pass it to "
            "peft.PeftModel.from_pretrained"
        )


def merge_adapter(tensors: Tensors, source: CheckpointSource, settings: JsonObject, family: Family, head: str) -> None:
    """Update `tensors`, which have standard keys, with the adapter of `source`, whose config is `settings`.

    `family` and `head` give the names that the adapter uses, as for the base model.
    """
    path = next(filter(None, map(source.find_file, ADAPTER_WEIGHT_FILES)), None)
    if path is None:
        raise source.create_missing_file_error(f"{ADAPTER_WEIGHT_FILES[0]}, which {ADAPTER_CONFIG_FILE} requires")
    adapter = {key.removeprefix(KEY_PREFIX): tensor for key, tensor in pytorch.read_file(path).items()}
    standardize_key = create_key_standardizer(adapter, family, head)
    layers: dict[str, Tensors] = {}  # for each module's name in the file, its LoRA tensors
    replacements = {}  # complete tensors, such as those of a head
    for key, tensor in adapter.items():
        if match := _LORA_KEY.fullmatch(key):
            layers.setdefault(match[1], {})[match[2]] = tensor.float()
        elif not _WRAPPER_KEY.search(key):
            replacements[standardize_key(key.replace(".base_layer.", "."))] = tensor
    if not layers:
        raise ValueError(f"{path} contains no LoRA tensors")
    if "cls.predictions.decoder.bias" in replacements:
        replacements["cls.predictions.bias"] = replacements.pop("cls.predictions.decoder.bias")

    changed_keys = {*replacements, *(standardize_key(f"{name}.weight") for name in layers)}
    if "cls.predictions.bias" in tensors and changed_keys & {WORD_EMBEDDINGS_KEY, DECODER_KEY}:
        tensors.setdefault(DECODER_KEY, tensors[WORD_EMBEDDINGS_KEY])  # PEFT adapts each tied tensor separately
    tensors |= replacements
    for name, parts in layers.items():
        weight_key = standardize_key(f"{name}.weight")
        if weight_key not in tensors and weight_key.startswith(_OPTIONAL_PREFIXES):
            continue  # the base model lacks this pooler or head, so loading reports it as newly initialized
        try:
            _merge_layer(tensors, weight_key, parts, *_read_rank_and_scale(settings, name))
        except (ValueError, TypeError, AttributeError, RuntimeError, re.error) as error:
            raise ValueError(f"{source.name}: the adapter cannot be applied to {name}: {error}") from error


def find_pattern_value(pattern: Mapping[str, float], module_name: str) -> float | None:
    """Return the value of the first regular expression in `pattern` that matches the end of `module_name`."""
    return next((value for key, value in pattern.items() if re.fullmatch(rf"(.*\.)?({key})", module_name)), None)


def _read_rank_and_scale(settings: JsonObject, module_name: str) -> tuple[int, float]:
    """Return the rank of a module's update, and the factor of that update."""
    rank = find_pattern_value(settings.get("rank_pattern") or {}, module_name) or settings.get("r", 8)
    alpha = find_pattern_value(settings.get("alpha_pattern") or {}, module_name)
    if alpha is None:
        alpha = settings.get("lora_alpha", 8)
    if not isinstance(rank, int) or rank < 1 or not isinstance(alpha, int | float):
        raise ValueError(f"r={rank!r} must be a positive integer, and lora_alpha={alpha!r} a number")
    return rank, alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _merge_layer(tensors: Tensors, weight_key: str, parts: Tensors, rank: int, scale: float) -> None:
    """Replace a layer's weight W by W + scale * BA. With DoRA, each row is then rescaled to its saved magnitude."""
    is_embedding = _EMBEDDING_PARTS[0] in parts
    factor_names = _EMBEDDING_PARTS if is_embedding else _LINEAR_PARTS
    if parts.keys() - {_BIAS_PART, _MAGNITUDE_PART} != set(factor_names):
        raise ValueError(f"it has {', '.join(sorted(parts))}, but requires {' and '.join(factor_names)}")
    if weight_key not in tensors:
        raise ValueError("the base model has no such layer")
    down, up = (parts[name] for name in factor_names)
    if len(down) != rank:
        raise ValueError(f"its rank is {len(down)}, but {ADAPTER_CONFIG_FILE} gives {rank}")
    weight = _transpose_if(is_embedding, tensors[weight_key].float())  # [outputs, inputs]
    update = scale * (up @ down)
    if update.shape != weight.shape:
        raise ValueError(f"its shape is {list(update.shape)}, but that of the base model is {list(weight.shape)}")
    weight = weight + update
    if _MAGNITUDE_PART in parts:
        weight = weight * (parts[_MAGNITUDE_PART] / torch.linalg.norm(weight, dim=1))[:, None]
    tensors[weight_key] = _transpose_if(is_embedding, weight)
    if _BIAS_PART in parts:
        bias_key = "cls.predictions.bias" if weight_key == DECODER_KEY else weight_key.removesuffix("weight") + "bias"
        tensors[bias_key] = tensors[bias_key] + scale * parts[_BIAS_PART]


def _transpose_if(condition: bool, matrix: Tensor) -> Tensor:
    return matrix.T if condition else matrix
