"""Small baseline classifiers. They take the same inputs as BERT, and return logits."""

import torch

from ..acceleration.layers import skip_initialization
from ..weights import checkpoint
from ..weights.source import CheckpointSource
from .base import BaselineModel, LightConfig
from .recurrent import RecurrentAttention
from .textcnn import TextCNN

__all__ = ["BaselineModel", "LightConfig", "RecurrentAttention", "TextCNN"]


def create_baseline(config: LightConfig) -> BaselineModel:
    return TextCNN(config) if config.model_type == "textcnn" else RecurrentAttention(config)


def load_baseline(source: CheckpointSource) -> BaselineModel:
    settings = source.read_config()
    tensors = checkpoint.read_tensors(source)
    try:
        settings["id2label"] = {int(index): label for index, label in settings["id2label"].items()}
        with torch.device("meta"), skip_initialization():
            model = create_baseline(LightConfig(**settings))
        model.to_empty(device="cpu").load_state_dict(tensors)
    except (TypeError, KeyError, AttributeError, RuntimeError, ValueError) as error:
        raise ValueError(f"{source.name}: its config and weights do not form a baseline model: {error}") from error
    return model.eval()
