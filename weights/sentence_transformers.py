"""The settings in a sentence-transformers directory. A setting that changes results is applied or raises an error."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional as F

from ..filesystem.files import JsonObject, read_json
from . import pytorch
from .model_directory import SENTENCE_CONFIG_FILES
from .source import CheckpointSource, SentenceModule

_POOLING_KEYS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls", "pooling_mode_max_tokens": "max"}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_TASKS = {"SentenceTransformer": "feature-extraction", "CrossEncoder": "sequence-classification"}
_SUPPORTED_ENCODER_KEYS = (
    "max_seq_length",
    "do_lower_case",
    "transformer_task",
    "modality_config",
    "module_output_name",
    "unpad_inputs",
)
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


@dataclass
class SentenceSettings:
    """The settings around the encoder. The defaults apply to a checkpoint without sentence-transformers files."""

    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""
    activation: str | None = None  # of a cross-encoder's score
    pooling: str = "mean"
    pools_prompt: bool = True
    steps: list[Callable[[Tensor], Tensor]] = field(default_factory=list)  # after pooling: dense layers, F.normalize
    truncate_dim: int | None = None


def _find_encoder_config(source: CheckpointSource) -> Path | None:
    """Return the first config that is not empty, as sentence-transformers does."""
    return next((path for name in SENTENCE_CONFIG_FILES if (path := source.find_file(name)) and read_json(path)), None)


def read_auxiliary_files(source: CheckpointSource) -> dict[str, bytes]:
    """Return the files to save with the weights, by their paths in a directory that has the encoder at its root."""
    if not (modules := source.read_modules()):
        return {}
    entries = [entry | {"path": ""} if module_type == "Transformer" else entry for module_type, entry in modules]
    names = [f"{entry['path']}/{name}" for entry in entries if entry["path"] for name in _MODULE_FILES]
    paths = {name: source.find_file(name, at_root=True) for name in [*names, "config_sentence_transformers.json"]}
    paths["sentence_bert_config.json"] = _find_encoder_config(source)
    contents = {name: path.read_bytes() for name, path in paths.items() if path}
    return contents | {"modules.json": json.dumps(entries).encode()}


def update_auxiliary_files(
    files: dict[str, bytes], model_type: str, max_length: int, hidden_size: int
) -> dict[str, bytes]:
    """Return the files to save with a fine-tuned model.

    Args:
        files: The result of `read_auxiliary_files` for the starting checkpoint. Those of another type are discarded.
        model_type: "SentenceTransformer", which gets mean pooling if it has no files, or "CrossEncoder".
        max_length: The maximum token count of an input.
        hidden_size: The size of the token vectors.
    """
    if not files or _get_model_type(json.loads(files.get("config_sentence_transformers.json", "{}"))) != model_type:
        if model_type == "CrossEncoder":  # config.json and the tokenizer's files describe it completely
            return {}
        files = _create_mean_pooling_files(hidden_size)
    encoder_config = json.loads(files.get("sentence_bert_config.json", "{}")) | {"max_seq_length": max_length}
    return files | {"sentence_bert_config.json": json.dumps(encoder_config).encode()}


def _create_mean_pooling_files(hidden_size: int) -> dict[str, bytes]:
    """Use the format of release 2 of sentence-transformers, which all later releases read."""
    modules = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ]
    pooling_config = {"word_embedding_dimension": hidden_size, "pooling_mode_mean_tokens": True}
    return {"modules.json": json.dumps(modules).encode(), "1_Pooling/config.json": json.dumps(pooling_config).encode()}


def _get_model_type(model_config: JsonObject) -> str:
    return model_config.get("model_type", "SentenceTransformer")


def read_settings(source: CheckpointSource, model_type: str) -> SentenceSettings:
    """Return the settings of `source`. `model_type` is "SentenceTransformer" or "CrossEncoder"."""
    if not (modules := source.read_modules()):
        return SentenceSettings()
    try:
        return _read_settings(source, modules, model_type)
    except NotImplementedError as error:
        raise ValueError(f"{source.name} requires {error}, which is not implemented") from None
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(
            f"{source.name}: a sentence-transformers file has an unexpected structure ({error!r:.200})"
        ) from error


def _read_settings(source: CheckpointSource, modules: list[SentenceModule], model_type: str) -> SentenceSettings:
    model_config = source.read_json("config_sentence_transformers.json", at_root=True)
    encoder_path = _find_encoder_config(source)
    encoder_config = read_json(encoder_path) if encoder_path else {}
    declared_type = _get_model_type(model_config)
    if declared_type != model_type:
        if declared_type == "SentenceTransformer":  # obsolete files of an encoder on which a head was trained later
            return SentenceSettings()
        raise ValueError(
            f"{source.name} is a {declared_type} of sentence-transformers, but this task requires a {model_type}"
        )
    unsupported_keys = [key for key in encoder_config.keys() - _SUPPORTED_ENCODER_KEYS if encoder_config[key]]
    _check_settings(encoder_config, transformer_task=_TASKS[model_type], **dict.fromkeys(unsupported_keys))
    prompt_name = model_config.get("default_prompt_name")
    settings = SentenceSettings(
        max_length=encoder_config.get("max_seq_length"),
        lower_case=bool(encoder_config.get("do_lower_case")),
        prompt="" if prompt_name is None else model_config["prompts"][prompt_name] or "",
        activation=model_config.get("activation_fn"),
        truncate_dim=model_config.get("truncate_dim"),
    )
    if not all(isinstance(size, int) and size > 0 for size in (settings.max_length or 1, settings.truncate_dim or 1)):
        raise TypeError("max_seq_length and truncate_dim must be positive integers")
    for index, (module_type, entry) in enumerate(modules):
        supported_types = {0: ["Transformer"], 1: ["Pooling"]}.get(index, ["Dense", "Normalize"])
        if module_type not in supported_types or (index > 0 and model_type == "CrossEncoder"):
            raise NotImplementedError(f"a {module_type} module at index {index} of modules.json")
        path = source.find_file(f"{entry['path']}/config.json", at_root=True) if index > 0 and entry["path"] else None
        config = read_json(path) if path else {}
        _check_settings(config, module_input_name="sentence_embedding", module_output_name="sentence_embedding")
        if module_type == "Pooling":
            settings.pooling = _get_pooling_mode(config)
            settings.pools_prompt = config.get("include_prompt", True)
        elif module_type == "Normalize":
            settings.steps.append(F.normalize)
        elif module_type == "Dense":
            settings.steps.append(_load_dense_module(source, entry["path"], config))
    return settings


def _get_pooling_mode(config: JsonObject) -> str:
    """Return the enabled modes, joined with "+". `Embedder.embed` raises an error for an unsupported mode."""
    enabled_modes = [_POOLING_KEYS.get(key, key) for key in config if key.startswith("pooling_mode_") and config[key]]
    mode = config.get("pooling_mode") or enabled_modes
    return mode if isinstance(mode, str) else "+".join(mode)


def _check_settings(config: JsonObject, **expected: object) -> None:
    """Raise NotImplementedError if `config` sets a key to a value other than the expected one."""
    for key, value in expected.items():
        if config.get(key) not in (value, None):
            raise NotImplementedError(f"{key} = {config[key]!r:.100}")


def _load_dense_module(source: CheckpointSource, directory: str, config: JsonObject) -> nn.Module:
    _check_settings(config, use_residual=False)
    activation = config.get("activation_function", "torch.nn.Tanh")
    if not activation.startswith("torch.nn.") or activation.rpartition(".")[2] not in _ACTIVATIONS:
        raise NotImplementedError(f"activation_function = {activation!r:.100}")
    path = next(
        filter(None, (source.find_file(f"{directory}/{name}", at_root=True) for name in _MODULE_FILES[1:])), None
    )
    if path is None:
        raise source.create_missing_file_error(f"weights for its Dense module {directory}")
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True), device="meta")
    weights = {name.removeprefix("linear."): tensor.float() for name, tensor in pytorch.read_file(path).items()}
    linear.load_state_dict(weights, assign=True)
    return nn.Sequential(linear, getattr(nn, activation.rpartition(".")[2])()).requires_grad_(False)
