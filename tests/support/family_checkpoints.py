"""Small checkpoints of the other model families, and their recorded outputs."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.helpers import (
    FIXTURES,
    copy_checkpoint,
    load_weights,
)

CLASSES = {
    "distilbert": "DistilBert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "electra": "Electra",
    "ernie": "Ernie",
}


parametrize_families = pytest.mark.parametrize("family", CLASSES)


def get_family_directory(family):
    return FIXTURES / "families" / family


def load_recorded_tensors(family, prefix):
    tensors = load_file(get_family_directory(family) / "reference.safetensors")
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def save_with_head(family, head, directory):
    """Write the directory that transformers would save for this head."""
    copy_checkpoint(get_family_directory(family), directory)
    state = load_weights(directory)
    if head != "MaskedLM":
        state = {name: tensor for name, tensor in state.items() if name.startswith(family.removeprefix("xlm-"))}
    save_file(state | load_recorded_tensors(family, f"{head}/weights/"), directory / "model.safetensors")
    config = json.loads((directory / "config.json").read_text()) | {"architectures": [f"{CLASSES[family]}For{head}"]}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


@torch.no_grad()
def run_transformers(directory, head, *texts):
    """Return the outputs of transformers, which must find no missing or unexpected tensors."""
    transformers = pytest.importorskip("transformers")
    model, info = getattr(transformers, f"AutoModelFor{head}").from_pretrained(directory, output_loading_info=True)
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    assert model.config.architectures == [type(model).__name__]
    inputs = transformers.AutoTokenizer.from_pretrained(directory)(*texts, padding=True, return_tensors="pt")
    if model.config.model_type == "distilbert":  # transformers 5 ignores this input, and transformers 4 rejects it
        inputs.pop("token_type_ids", None)
    return model(**inputs)
