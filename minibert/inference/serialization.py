"""Saves and loads any module, including a custom one that has no `save_pretrained`."""

import copy

from torch import nn

from ..acceleration.torch_internals import unwrap_compiled
from ..baselines.base import BaselineModel
from ..config import BertConfig
from ..pretrained import BertPreTrainedModel
from ..weights import checkpoint, pytorch
from ..weights.source import CheckpointSource, PathLike
from .model_adapter import ModelConfig, get_config

CUSTOM_MODEL_REMEDY = "in Python, give load its class as model_class=, or a module to fill as model="


def save_model(model: nn.Module, directory: PathLike) -> None:
    config = get_config(model)
    model = unwrap_compiled(model)
    if _is_mergeable(model):
        model = copy.deepcopy(model).merge_and_unload()  # type: ignore[operator]
    if isinstance(model, BertPreTrainedModel | BaselineModel):
        model.save_pretrained(directory)
        return
    assert isinstance(config, BertConfig)
    class_name = f"{type(model).__module__}.{type(model).__name__}"  # qualified, to differ from any built-in class
    checkpoint.save_checkpoint(directory, config.to_dict() | {"architectures": [class_name]}, model.state_dict())


def _is_mergeable(model: nn.Module) -> bool:
    """Whether `model` is a PEFT model around a BERT model, whose adapter can be added to the weights."""
    is_peft_model = hasattr(type(model), "get_base_model") and hasattr(model, "merge_and_unload")
    return is_peft_model and isinstance(model.get_base_model(), BertPreTrainedModel)  # type: ignore[operator]


def load_into_module(model: nn.Module, source: CheckpointSource) -> nn.Module:
    """Loads the weights, labels and task metadata. The module must have exactly the checkpoint's tensors."""
    if source.read_adapter_config() is not None:
        raise ValueError(f"{source.name} has a PEFT adapter, which cannot be applied to a module of yours: omit model=")
    path = source.find_file("model.safetensors")
    if path is None:
        raise source.create_missing_file_error("model.safetensors")
    module = unwrap_compiled(model)
    saved_tensors = pytorch.read_file(path)
    module_tensors = module.state_dict()
    names = saved_tensors.keys() | module_tensors.keys()
    if _is_mergeable(module) and saved_tensors.keys().isdisjoint(module_tensors):
        raise ValueError(f"{source.name} is a standard model, in which any PEFT adapter is merged: omit model=")
    if isinstance(module, BertPreTrainedModel):
        saved_tensors = module._convert_to_canonical_keys(saved_tensors)
        names = (saved_tensors.keys() | module_tensors.keys()) - set(module._keys_to_ignore_on_save)
    for name in sorted(names):
        saved_shape = list(saved_tensors[name].shape) if name in saved_tensors else "missing"
        module_shape = list(module_tensors[name].shape) if name in module_tensors else "missing"
        if saved_shape != module_shape:
            class_name = type(model).__name__
            raise ValueError(f"{source.name}: {name} is {saved_shape} there, but {module_shape} in this {class_name}")
    module.load_state_dict(saved_tensors, strict=False)

    config = unshare_config(model)
    saved_config = source.read_config()
    config.id2label = BertConfig(id2label=saved_config.get("id2label")).id2label
    vars(config).update(problem_type=saved_config.get("problem_type"), minibert=saved_config.get("minibert", {}))
    mark_as_trained(model)
    return model.eval()


def unshare_config(model: nn.Module) -> ModelConfig:
    """Gives the model its own copy of its config, since other models may have been built from the same object."""
    shared_config = get_config(model)
    config = copy.deepcopy(shared_config)
    for module in model.modules():
        vars(module).update({name: config for name, value in vars(module).items() if value is shared_config})
    return config


def mark_as_trained(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, BertPreTrainedModel):
            module.new_parameters = {}
