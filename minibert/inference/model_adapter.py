"""Calls any module on a batch: a built-in model on its fast path, and any other module as its author would."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..acceleration.cuda.graphs import FixedShapeBatch
from ..acceleration.device_transfer import get_cpu_tensor
from ..acceleration.eligibility import is_unmodified
from ..acceleration.packing import OutputPositions, select_positions
from ..acceleration.torch_internals import unwrap_compiled
from ..baselines.base import BaselineModel, LightConfig
from ..config import BertConfig, convert_config
from ..data.batching import MODEL_INPUTS, Batch
from ..weights.families import FAMILIES

ModelConfig = BertConfig | LightConfig
Outputs = Mapping[str, Tensor]
ModelAdapter = Callable[[nn.Module, Batch, OutputPositions | None], Outputs]

INPUT_ALIASES = {
    "input_ids": ("ids", "token_ids", "tokens", "input", "x"),
    "attention_mask": ("mask", "masks", "attention_masks", "attn_mask", "input_mask"),
    "token_type_ids": ("segment_ids", "segments", "seg_ids", "token_types", "type_ids"),
}
_PER_TOKEN_OUTPUTS = ("logits", "prediction_logits", "last_hidden_state")


def run_model(model: nn.Module, batch: Batch, output_positions: OutputPositions | None = None) -> Outputs:
    """Returns the outputs by name. With `output_positions`, each per-token output is [positions, ...]."""
    return select_adapter(_unwrap_distributed(model), batch)(model, batch, output_positions)


def select_adapter(module: nn.Module, batch: Batch) -> ModelAdapter:
    """This is decided for each batch, because a caller may add a hook or replace a layer at any time."""
    if isinstance(module, BaselineModel) and type(module).forward is BaselineModel.forward:
        return _run_baseline
    if isinstance(batch, FixedShapeBatch) or is_unmodified(module):
        return _run_builtin_model
    return _run_custom_module


def compute_logits(model: nn.Module, batch: Batch) -> Tensor:
    return run_model(model, batch)["logits"]


def get_token_logits(outputs: Outputs) -> Tensor:
    """Returns the vocabulary logits of a masked-LM or a pretraining model."""
    return outputs["prediction_logits" if "prediction_logits" in outputs else "logits"]


def compute_class_logits(model: nn.Module, batch: Batch, class_count: int) -> Tensor:
    """Returns [rows, class_count] in fp32."""
    logits = compute_logits(model, batch)
    row_count = len(batch["input_ids"])
    if logits.shape != (row_count, class_count) and not (class_count == 1 and logits.numel() == row_count):
        shape = list(logits.shape)
        raise ValueError(f"the model gives logits of {shape} for {row_count} texts and {class_count} classes")
    return logits.reshape(row_count, class_count).float()


def _unwrap_distributed(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, DistributedDataParallel) else model


def _run_baseline(model: nn.Module, batch: Batch, _: OutputPositions | None) -> Outputs:
    return model(batch["input_ids"], get_cpu_tensor(batch, "attention_mask"))


def _run_builtin_model(model: nn.Module, batch: Batch, output_positions: OutputPositions | None) -> Outputs:
    options: dict[str, object] = {"return_dict": True, "output_attentions": False, "output_hidden_states": False}
    if isinstance(batch, FixedShapeBatch):
        options["layout"] = batch.layout
        mask = batch["attention_mask"]
    else:
        options["layout"] = "packed"
        mask = get_cpu_tensor(batch, "attention_mask")  # the host plans the packing from it
    if output_positions is not None:
        options["wanted"] = output_positions
    return model(batch["input_ids"], mask, batch["token_type_ids"], **options)


def _run_custom_module(model: nn.Module, batch: Batch, output_positions: OutputPositions | None) -> Outputs:
    module = _unwrap_distributed(model)
    forward = unwrap_compiled(module).forward
    input_names = _match_parameters(getattr(forward, "__func__", forward))
    arguments: dict[str, object] = {parameter: batch[name] for parameter, name in input_names.items()}
    if not getattr(get_config(module), "return_dict", True):
        arguments["return_dict"] = True
    outputs = model(**arguments)
    if isinstance(outputs, tuple) and len(outputs) == 1:
        outputs = outputs[0]
    if not isinstance(outputs, Mapping):
        outputs = {"logits": getattr(outputs, "logits", outputs)}
        if not isinstance(outputs["logits"], Tensor):
            raise TypeError(f"{type(module).__name__} must return a tensor of logits, or an object with .logits")
    return {
        name: select_positions(value, output_positions) if name in _PER_TOKEN_OUTPUTS else value
        for name, value in outputs.items()
    }


@lru_cache(64)
def _match_parameters(forward: Callable[..., object]) -> dict[str, str]:
    """Maps parameters to model inputs: by name, then by alias, then by position for those without a default."""
    parameters = [parameter for parameter in inspect.signature(forward).parameters.values() if parameter.name != "self"]
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    defaults = {parameter.name: parameter.default for parameter in parameters if parameter.kind not in variadic}
    required = [name for name, default in defaults.items() if default is inspect.Parameter.empty]
    matches: dict[str, str] = {}
    for input_name, aliases in INPUT_ALIASES.items():
        names = [name for name in (input_name, *aliases) if name in required or defaults.get(name, False) is None]
        if names:
            matches[names[0]] = input_name
    unassigned = [name for name in MODEL_INPUTS if name not in matches.values()]
    for name in required:
        if unassigned and name not in matches:
            matches[name] = unassigned.pop(0)
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return matches | {name: name for name in unassigned if name not in defaults}
    masks = [name for name in defaults if "mask" in name and name != "head_mask" and name not in matches]
    if masks and "attention_mask" in unassigned:
        raise TypeError(f"forward would not receive the attention mask: rename `{masks[0]}` to `attention_mask`")
    return matches


def get_config(model: nn.Module) -> ModelConfig:
    """Returns the config with the model's labels and sizes. A custom module gets a copy of its encoder's config."""
    config = getattr(model, "config", None)
    if isinstance(config, ModelConfig):
        return config
    if "minibert_config" not in vars(model):
        configs = [getattr(module, "config", None) for module in model.modules()]
        encoder_config = next((each for each in configs if getattr(each, "model_type", None) in FAMILIES), None)
        if encoder_config is None:
            vars(model)["minibert_config"] = BertConfig(vocab_size=10_000_000)
        else:
            vars(model)["minibert_config"] = copy.deepcopy(convert_config(encoder_config))
    return vars(model)["minibert_config"]
