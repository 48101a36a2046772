"""Stops a predictor from running a head that was not trained for its task."""

import re

from ..pretrained import BertPreTrainedModel
from ..weights.families import get_declared_heads
from ..weights.source import CheckpointSource

HEADS_NAMED_CLASSIFIER = {"ForSequenceClassification", "ForTokenClassification", "ForMultipleChoice"}
USAGE_BY_HEAD: dict[str | None, str] = {
    "ForSequenceClassification": "minibert predict (Classifier)",
    "ForTokenClassification": "minibert tag (Tagger)",
    "ForQuestionAnswering": "minibert answer (Answerer)",
    "ForMaskedLM": "minibert fill-mask (MaskFiller)",
    "ForPreTraining": "minibert fill-mask (MaskFiller)",
    "ForNextSentencePrediction": "minibert next-sentence (NextSentenceScorer)",
}


def check_loaded_head(model: BertPreTrainedModel, source: CheckpointSource) -> None:
    """Raises if the checkpoint lacks a module, or if its `classifier` layer belongs to another task."""
    if module_names := model.find_untrained_modules():
        raise _create_untrained_error(model, module_names, source.name)
    other_heads = HEADS_NAMED_CLASSIFIER - {model._head_name}
    declared_heads = get_declared_heads(source.read_config(required=False))
    if model._head_name in HEADS_NAMED_CLASSIFIER and other_heads.intersection(declared_heads):
        raise _create_untrained_error(model, ["head for this task"], source.name)


def check_caller_head(model: BertPreTrainedModel) -> None:
    """Raises if no newly initialized module of a caller's model has changed. A model passes only once."""
    module_names = model.find_untrained_modules()
    new_module_names = {name.rpartition(".")[0] or name for name in model.new_parameters}
    includes_head = model.base_model is not model and any(not name.startswith("bert.") for name in module_names)
    if includes_head and len(module_names) == len(new_module_names):
        raise _create_untrained_error(model, module_names, "the model")
    model.new_parameters = {}


def _create_untrained_error(model: BertPreTrainedModel, module_names: list[str], model_name: str) -> ValueError:
    names = dict.fromkeys(re.sub(r"^cls\.predictions.*", "masked-LM head", name) for name in module_names)
    config = model.config.to_dict()
    if usage := next(filter(None, map(USAGE_BY_HEAD.get, get_declared_heads(config))), None):
        advice = f"It is a {config['architectures'][0]}: run it with {usage}, or fine-tune it for this task"
    elif config.get("minibert", {}).get("task") == "embedding":
        advice = "It is an embedder: run it with minibert embed (Embedder), or fine-tune it for this task"
    else:
        advice = "Fine-tune it first, or choose a model that was trained for this task"
    return ValueError(f"{model_name} has no trained {', '.join(names)}, so its answers would be random. {advice}")
