"""Build a model and load a checkpoint into it. Heads, the pooler and the parameters of a subclass may be new."""

import inspect
import logging
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from . import pooling
from .acceleration.layers import get_initial_std, initialize_weights, skip_initialization
from .compatibility.keywords import accept_model_loading_keywords
from .config import SETTINGS, BertConfig, convert_config
from .weights import checkpoint
from .weights.families import Family, get_builtin_head, get_embedding_size, get_family
from .weights.key_mapping import (
    BUILTIN_ENCODER_PATTERN,
    BUILTIN_KEY_PREFIXES,
    DECODER_KEY,
    ENCODER_PARTS,
    ENCODER_PREFIXES,
    WORD_EMBEDDINGS_KEY,
    Tensors,
    find_model_prefix,
)
from .weights.source import CheckpointSource

log = logging.getLogger("minibert")

CUSTOM_MODULES = "minibert_custom_modules"  # in config.json: {path: class} for the modules that are not built in
_KEYWORDS_KEY = "minibert_keywords"  # {class: keywords of its __init__}, to rebuild the same model
_RESIZABLE_TENSORS = {  # and the setting that gives the row count of each
    WORD_EMBEDDINGS_KEY: "vocab_size",
    DECODER_KEY: "vocab_size",
    "cls.predictions.bias": "vocab_size",
    "bert.embeddings.position_embeddings.weight": "max_position_embeddings",
    "bert.embeddings.token_type_embeddings.weight": "type_vocab_size",
}
_LAYER_PATTERN = re.compile(r"bert\.encoder\.layer\.(\d+)\.")


@accept_model_loading_keywords
def load_model(
    model_class: Any,
    source: CheckpointSource,
    /,
    *arguments: object,
    config: BertConfig | None = None,
    dtype: torch.dtype | str | None = None,
    from_tf: bool = False,
    use_safetensors: bool | None = None,
    ignore_mismatched_sizes: bool = False,
    ignore_custom_modules: bool = False,
    remedy: str = "",  # if set, a checkpoint with a custom head raises an error that ends with this advice
    **overrides: Any,
) -> Any:
    constructor_keywords = _pop_constructor_keywords(
        model_class, overrides, SETTINGS | source.read_config(required=False).keys()
    )
    if config is not None and overrides:
        raise TypeError(f"from_pretrained does not accept {min(overrides)} together with config: set it in the config")
    has_explicit_labels = config is not None or bool(overrides.keys() & {"num_labels", "id2label", "label2id"})
    saved_layer_count = _get_layer_count(source.read_config()) if config is None else None
    selects_gelu = config is None and "hidden_act" not in overrides
    config = _read_config(model_class, source, overrides) if config is None else convert_config(config)

    source.use_safetensors = use_safetensors
    tensors = read_tensors(source, get_family(config), model_class._head_name)
    if from_tf and not source.is_tensorflow:
        raise ValueError(f"from_tf is True, but {source.name} has PyTorch weights: pass the path of the .ckpt file")
    if remedy:
        _check_saved_class(source, remedy)
    is_classifier = model_class._head_name == "ForSequenceClassification"
    has_pooling_layer = _extract_pooling_layer(source, config, tensors, is_classifier)
    if source.read_adapter_config() is not None:
        _apply_adapter_sizes(config, tensors, source, has_explicit_labels)
    if DECODER_KEY in tensors and not torch.equal(
        tensors[DECODER_KEY], tensors.get(WORD_EMBEDDINGS_KEY, torch.empty(0))
    ):
        config.tie_word_embeddings = False
    if ignore_mismatched_sizes:
        _resize_embeddings(config, tensors, source)
    _check_size(config, tensors, source.name)
    if source.is_tensorflow and selects_gelu and config.hidden_act == "gelu":
        _select_gelu(config, tensors, source.name)
    head = tensors.get("classifier.weight")
    if head is not None and head.dim() == 2 and not has_explicit_labels and "id2label" not in source.read_config():
        config.num_labels = len(head)  # Google's configs omit it
    dtype = _resolve_dtype(dtype, tensors)

    constructor_keywords = vars(config).pop(_KEYWORDS_KEY, {}).get(model_class.__name__, {}) | constructor_keywords
    scalar_keywords = {
        name: value for name, value in constructor_keywords.items() if isinstance(value, str | int | float | None)
    }
    if scalar_keywords and not get_builtin_head(model_class.__name__):
        setattr(config, _KEYWORDS_KEY, {model_class.__name__: scalar_keywords})
    with skip_initialization():
        model = model_class(config, *arguments, **constructor_keywords)
    if has_pooling_layer and is_classifier:
        model.mean_pooling = pooling.MeanPooling(model.config)
    if remedy:
        _check_head_tensors(source, tensors, model._get_state_to_save(), remedy)
    if not ignore_custom_modules and (missing := find_missing_custom_modules(source, model, "" if remedy else "bert")):
        advice = "load it with a class that builds the same, or pass ignore_custom_modules=True and add it yourself"
        raise ValueError(f"{source.name} was saved with {', '.join(missing[:3])}: {remedy or advice}")
    keys = {name: _get_checkpoint_key(name, model.base_model is model) for name in model._get_state_to_save()}
    _check_unused_tensors(model, tensors.keys() - keys.values(), saved_layer_count, source.name)
    may_replace_head = ignore_mismatched_sizes or has_explicit_labels
    state = _select_matching_state(model._get_state_to_save(), tensors, keys, dtype, source.name, may_replace_head)
    _assign_state_dict(model, state, [name for name in keys if name not in state], dtype)
    model.name_or_path = source.name
    model.config.name_or_path = source.name
    model.hub_options = source.pinned_hub_options
    return model.eval()


def _read_config(model_class: type, source: CheckpointSource, overrides: dict[str, object]) -> BertConfig:
    """Use the `config_class` of `model_class`, unless it is one of transformers' classes."""
    config_class = getattr(model_class, "config_class", BertConfig)
    return (config_class if issubclass(config_class, BertConfig) else BertConfig).from_pretrained(source, **overrides)


def _apply_adapter_sizes(
    config: BertConfig, tensors: Tensors, source: CheckpointSource, has_explicit_labels: bool
) -> None:
    """An adapter may replace the word embeddings or the classifier, whose sizes the base model's config then lacks."""
    if WORD_EMBEDDINGS_KEY in tensors and config.vocab_size == source.read_config().get("vocab_size"):
        config.vocab_size = len(tensors[WORD_EMBEDDINGS_KEY])
    label_count = len(tensors.get("classifier.weight", config.id2label))
    if label_count != config.num_labels and not has_explicit_labels:
        config.num_labels = label_count
        vars(config).pop("minibert", None)  # the classes and the calibration of the replaced classifier


def _resize_embeddings(config: BertConfig, tensors: Tensors, source: CheckpointSource) -> None:
    """Give the embedding tables the sizes that the caller has changed. Saved rows are retained, and new ones random."""
    saved_config = BertConfig(**source.read_config()) if source.read_config(required=False) else config
    for key, setting in _RESIZABLE_TENSORS.items():
        row_count = getattr(config, setting)
        if key not in tensors or row_count in (len(tensors[key]), getattr(saved_config, setting)):
            continue
        saved = tensors[key]
        log.warning("%s: %s is resized from %d to %d rows", source.name, key, len(saved), row_count)
        new_rows = torch.zeros(max(row_count - len(saved), 0), *saved.shape[1:])
        if saved.dim() == 2:
            new_rows.normal_(std=config.initializer_range)
        tensors[key] = torch.cat([saved[:row_count], new_rows.to(saved.dtype)])


def _resolve_dtype(dtype: torch.dtype | str | None, tensors: Tensors) -> torch.dtype:
    if not isinstance(dtype, str):
        return dtype or torch.float32
    return tensors[WORD_EMBEDDINGS_KEY].dtype if dtype == "auto" else getattr(torch, dtype)


def _extract_pooling_layer(source: CheckpointSource, config: BertConfig, tensors: Tensors, is_classifier: bool) -> bool:
    """Remove a few-shot classifier's pooling layer from `tensors` and `config`. Return whether there was one.

    If another library has trained that layer, a classifier retains it as a regular layer. Other heads never do.
    """
    saved_config = source.read_config(required=False)
    getattr(config, "minibert", {}).pop(pooling.MARKER, None)
    if not saved_config.get("minibert", {}).get(pooling.MARKER):
        return False
    layer_index = _get_layer_count(saved_config) - 1
    layer = pooling.create_pooling_layer(config, layer_index)
    if not pooling.remove_pooling_layer(tensors, layer, tolerance=0 if is_classifier else 1):
        return False
    config.num_hidden_layers = min(config.num_hidden_layers, layer_index)
    return True


def _get_layer_count(settings: dict[str, Any]) -> int:
    family = get_family(settings)
    name = "num_hidden_layers"
    return settings.get(family.config_keys.get(name, name), family.defaults.get(name, BertConfig.num_hidden_layers))


def read_tensors(source: CheckpointSource, family: Family, head: str) -> Tensors:
    """Read the tensors. If the only head is `fc`, as in a common Chinese classifier, alias it as `classifier`."""
    tensors = checkpoint.read_tensors(source, family, head)
    head_keys = {name for name in tensors if not name.startswith("bert.")}
    if head_keys == {"fc.weight", "fc.bias"} and not _get_custom_classes(source):
        tensors |= {"classifier.weight": tensors["fc.weight"], "classifier.bias": tensors["fc.bias"]}
    return tensors


def _select_gelu(config: BertConfig, tensors: Tensors, origin: str) -> None:
    """Google's code has used the tanh form since February 2019, after its releases. The files do not record it."""
    if tensors.keys() & {"classifier.weight", "qa_outputs.weight"}:
        config.hidden_act = "gelu_new"
        log.warning("%s was fine-tuned by Google's code, so its GELU is tanh; for erf, set hidden_act to gelu", origin)
    else:
        log.warning("%s is taken to use Google's 2018 GELU, erf; for tanh, set hidden_act to gelu_new", origin)


def _pop_constructor_keywords(model_class: type, keywords: dict[str, object], settings: set[str]) -> dict[str, object]:
    """Remove and return the constructor's keywords. Those that are also settings, such as num_labels, remain."""
    parameters = inspect.signature(model_class).parameters
    accepts_any_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    names = [name for name in keywords if name in parameters or (accepts_any_keyword and name not in settings)]
    return {name: keywords[name] if name in settings else keywords.pop(name) for name in names}


def _get_checkpoint_key(name: str, is_base_model: bool) -> str:
    return "bert." + name if is_base_model and name.startswith(ENCODER_PARTS) else name


def _check_size(config: BertConfig, tensors: Tensors, origin: str) -> None:
    """Compare the config with the tensors before a model of the config's size is allocated."""
    if prefix := find_model_prefix(tensors):
        other_names = [name for name in tensors if not name.startswith(prefix)]
        raise ValueError(
            f"{origin}: the encoder's tensors have the prefix {prefix!r}, but {', '.join(other_names[:3])} do not. "
            "A prefix is removed only if every tensor has it: save the state_dict of the BERT model alone"
        )
    size = get_embedding_size(config)
    last_layer = f"bert.encoder.layer.{config.num_hidden_layers - 1}"
    shapes = {
        WORD_EMBEDDINGS_KEY: (config.vocab_size, size),
        "bert.embeddings.position_embeddings.weight": (config.max_position_embeddings, size),
        "bert.embeddings.token_type_embeddings.weight": (config.type_vocab_size, size),
        f"{last_layer}.intermediate.dense.weight": (config.intermediate_size, config.hidden_size),
    }
    for name, shape in shapes.items():
        if shape[0] and name not in tensors:
            first_names = ", ".join(list(tensors)[:3]) or "none"
            raise ValueError(f"{origin}: the checkpoint has no {name} (its tensors: {first_names}, ...)")
        if shape[0] and tensors[name].shape != shape:
            raise _create_shape_error(origin, name, tensors[name].shape, shape)


def _create_shape_error(origin: str, name: str, actual: tuple[int, ...], expected: tuple[int, ...]) -> ValueError:
    return ValueError(f"{origin}: {name} has the shape {list(actual)}, but the config requires {list(expected)}")


def _check_unused_tensors(model: Any, unused: set[str], saved_layer_count: int | None, origin: str) -> None:
    """Raise if an encoder tensor is unused, because the model would then differ from the one that was trained."""
    layer_count = len(model.base_model.encoder.layer) if hasattr(model.base_model, "encoder") else 0
    for name in sorted(name for name in unused if name.startswith(ENCODER_PREFIXES)):
        layer = _LAYER_PATTERN.match(name)
        is_dropped_layer = layer and 0 < layer_count <= int(layer[1]) < (saved_layer_count or 2**31)
        is_ignored = any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ())
        if not is_dropped_layer and not is_ignored:
            raise ValueError(
                f"{origin}: {type(model).__name__} has no parameter for {name}, so its results would be wrong. Load "
                "the class that saved it; a subclass may list tensors to omit in _keys_to_ignore_on_load_unexpected"
            )


def _select_matching_state(
    expected_state: Tensors,
    tensors: Tensors,
    keys: dict[str, str],
    dtype: torch.dtype,
    origin: str,
    may_replace_head: bool,
) -> Tensors:
    state = {}
    storages = set()
    for name, expected in expected_state.items():
        key = keys[name]
        tensor = tensors.get(key)
        if tensor is None:
            if BUILTIN_ENCODER_PATTERN.fullmatch(key):
                raise ValueError(f"{origin}: the checkpoint has no {key}")
        elif tensor.shape != expected.shape:
            if key.startswith(ENCODER_PREFIXES) or not may_replace_head:
                raise _create_shape_error(origin, key, tensor.shape, expected.shape)
        elif tensor.is_floating_point() != expected.is_floating_point():
            raise ValueError(f"{origin}: {key} contains {tensor.dtype} values, not {expected.dtype}")
        else:
            tensor = tensor.to(dtype if tensor.is_floating_point() else None).contiguous()
            state[name] = tensor.clone() if tensor.data_ptr() in storages else tensor  # a pickle may share them
            storages.add(tensor.data_ptr())
    return state


def _assign_state_dict(model: Any, state: Tensors, new_keys: list[str], dtype: torch.dtype) -> None:
    """Initialize the modules that contain `new_keys`, and then load `state`, which overwrites their other tensors."""
    new_modules = {
        model.get_submodule(".".join(name.split(".")[:end])) for name in new_keys for end in range(name.count(".") + 1)
    }

    def initialize_module(module: nn.Module) -> None:
        if module in new_modules:
            std = get_initial_std(module)
            if std is not None and isinstance(module, nn.Linear | nn.Embedding):
                initialize_weights(module, std)
            model._init_weights(module)

    model.apply(initialize_module)
    model.load_state_dict(state, strict=False, assign=True)
    model.tie_weights()
    model.to(dtype)
    for name in state:
        model.get_submodule(name.rpartition(".")[0]).is_loaded = True
    model.new_parameters = {
        name: value.detach().clone() for name, value in model.named_parameters() if name in new_keys
    }


def _get_custom_classes(source: CheckpointSource) -> list[str]:
    architectures = source.read_config(required=False).get("architectures") or ()
    return [str(name) for name in architectures if not get_builtin_head(name)]


def find_missing_custom_modules(source: CheckpointSource, model: Any, prefix_filter: str = "") -> list[str]:
    """Return the custom modules that the checkpoint was saved with, and that `model` lacks."""
    recorded = source.read_config(required=False).get(CUSTOM_MODULES)
    missing = recorded.items() - model.find_custom_modules().items() if isinstance(recorded, dict) else set()
    # Earlier releases recorded the subclass that FSDP2 creates for each sharded module.
    modules = model.named_modules(prefix="bert" if model.base_model is model else "") if missing else ()
    missing -= {(path, f"FSDP{type(module).__name__}") for path, module in modules}
    return [f"{name} as {path}" if path else name for path, name in sorted(missing) if path.startswith(prefix_filter)]


def _check_saved_class(source: CheckpointSource, remedy: str) -> None:
    """Raise for a custom class: a built-in class would load the matching tensors, and return wrong results."""
    if classes := _get_custom_classes(source):
        raise ValueError(f"{source.name} was saved by the class {classes[0]}, which minibert does not have: {remedy}")


def _check_head_tensors(source: CheckpointSource, tensors: Tensors, model_keys: Collection[str], remedy: str) -> None:
    """Raise for tensors that belong neither to a built-in head nor to the model, whose source may be edited."""
    has_fc_head = "fc.weight" in tensors and tensors["fc.weight"] is tensors.get("classifier.weight")
    heads = get_family(source.read_config(required=False)).heads.values()
    builtin_prefixes = (*BUILTIN_KEY_PREFIXES, *(start for names in heads for pair in names.items() for start in pair))
    unknown = [name for name in tensors if not name.startswith(builtin_prefixes) and name not in model_keys]
    if unknown and not has_fc_head:
        raise ValueError(f"{source.name} contains {', '.join(unknown[:3])}, which no head of minibert has: {remedy}")
