"""Convert the tensor names of every checkpoint format to transformers' names, with the `bert.` prefix."""

import re
from collections.abc import Callable, Iterable

import torch

from .families import BERT, FAMILIES, Family, convert_to_canonical_key

Tensors = dict[str, torch.Tensor]

ENCODER_PARTS = ("embeddings.", "encoder.", "pooler.")
WORD_EMBEDDINGS_KEY = "bert.embeddings.word_embeddings.weight"
DECODER_KEY = "cls.predictions.decoder.weight"
ENCODER_PREFIXES = ("bert.embeddings.", "bert.encoder.")
BUILTIN_KEY_PREFIXES = ("bert.", "cls.predictions.", "cls.seq_relationship.", "classifier.", "qa_outputs.")
_FAMILY_PREFIXES = tuple(f"{family.prefix}." for family in FAMILIES.values())
_UNPREFIXED_PARTS = (*ENCODER_PARTS, "transformer.layer.", "embeddings_project.")
BUILTIN_ENCODER_PATTERN = re.compile(
    r"bert\.(embeddings\.((word|position|(token|task)_type)_embeddings|LayerNorm|projection)|encoder\.layer\.\d+\."
    r"(attention\.self\.(query|key|value)|(attention\.output|intermediate|output)\.(dense|LayerNorm)))\.(weight|bias)"
)
# The attributes under which torch.compile, activation checkpointing and FSDP1 store the module that they wrap.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_WORD_EMBEDDINGS_PATTERN = re.compile(
    rf"((?:.+?\.)??)(?:{'|'.join(map(re.escape, _FAMILY_PREFIXES))})?embeddings\.word_embeddings\.weight"
)
_ID_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")
_DATA_PARALLEL_PREFIX = re.compile(r"^(module\.)+")
_OPTIMIZER_STATE = re.compile(r"(^|/)(adam_[mv]|Adam(_1)?|AdamWeightDecayOptimizer(_1)?|global_step|beta[12]_power)$")
_GOOGLE_HEADS = {
    "output_weights": "classifier.weight",
    "output_bias": "classifier.bias",
    "cls/squad/output_weights": "qa_outputs.weight",
    "cls/squad/output_bias": "qa_outputs.bias",
    "cls/seq_relationship/output_weights": "cls.seq_relationship.weight",
    "cls/seq_relationship/output_bias": "cls.seq_relationship.bias",
    "cls/predictions/output_bias": "cls.predictions.bias",
}


def is_google_weight(name: str) -> bool:
    """Return whether the TensorFlow variable `name` is a model weight, and not optimizer state."""
    return not _OPTIMIZER_STATE.search(name) and (name in _GOOGLE_HEADS or name.startswith(("bert/", "cls/")))


def convert_google_keys(variables: Tensors) -> Tensors:
    """Convert TensorFlow `variables` to PyTorch's names and weight layout."""
    tensors = {}
    for name, tensor in variables.items():
        if name.endswith("/kernel") and tensor.dim() == 2:  # TensorFlow stores [in, out]
            name = name.removesuffix("kernel") + "weight"
            tensor = tensor.T.contiguous()
        elif name.endswith("_embeddings"):
            name += "/weight"
        tensors[_GOOGLE_HEADS.get(name) or name.replace("/layer_", "/layer/").replace("/", ".")] = tensor
    return tensors


def remove_wrapper_names(name: str) -> str:
    """Remove the wrappers' attributes from the name of a tensor or module.

    >>> remove_wrapper_names("encoder.layer.0._orig_mod.output")
    'encoder.layer.0.output'
    """
    return ".".join(part for part in name.split(".") if part not in WRAPPER_ATTRIBUTES)


def find_model_prefix(names: Iterable[str]) -> str:
    """Return what precedes the standard name of the word embeddings, such as `model.` in a Lightning checkpoint."""
    prefixes = (match[1] for name in names if (match := _WORD_EMBEDDINGS_PATTERN.fullmatch(name)))
    return min(prefixes, key=len, default="")


def rename_layer_norm(name: str) -> str:
    """Replace TensorFlow's `gamma` and `beta` in `name` with `weight` and `bias`."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def create_key_standardizer(names: Iterable[str], family: Family, head: str) -> Callable[[str], str]:
    """Return a function from a key to its canonical key, for a file of `family` and `head` that contains `names`."""
    lacks_prefix = not any(name.startswith(_FAMILY_PREFIXES) for name in names)  # saved from a BertModel

    def standardize_key(name: str) -> str:
        name = "bert." + name if lacks_prefix and name.startswith(_UNPREFIXED_PARTS) else name
        return convert_to_canonical_key(rename_layer_norm(name), family, head)

    return standardize_key


def standardize_keys(tensors: Tensors, family: Family = BERT, head: str = "") -> Tensors:
    """Return `tensors`, saved by a model of `family` with `head`, under canonical keys and without ID buffers."""
    tensors = {_DATA_PARALLEL_PREFIX.sub("", remove_wrapper_names(name)): tensor for name, tensor in tensors.items()}
    prefix = find_model_prefix(tensors)
    if all(name.startswith(prefix) for name in tensors):
        tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    standardize_key = create_key_standardizer(tensors, family, head)
    renamed = {standardize_key(name): tensor for name, tensor in tensors.items() if not name.endswith(_ID_BUFFERS)}
    if "cls.predictions.decoder.bias" in renamed:  # one parameter under two names
        renamed.setdefault("cls.predictions.bias", renamed.pop("cls.predictions.decoder.bias"))
    return renamed
