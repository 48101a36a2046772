"""Make PEFT use the module names of a model's family, so that transformers and minibert open the same adapters.

PEFT selects modules and names their tensors by the names in memory, which are BERT's in every family. It has no hook
for other names, so a model recognizes the call in which PEFT lists its modules. It then translates the LoRA config, and
makes the `save_pretrained` and `load_adapter` of that PeftModel instance translate the tensor names.
"""

import inspect
import re
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Protocol

from torch import nn

from ..weights import adapters, checkpoint, pytorch
from ..weights.families import BERT, NameConverter
from ..weights.model_directory import ADAPTER_WEIGHT_FILES

FamilyNames = Mapping[str, str]  # for each module's name in memory, its name in transformers


class LoraConfig(Protocol):
    """The settings of PEFT's LoraConfig that contain module names."""

    target_modules: str | set[str] | None
    exclude_modules: str | set[str] | None
    modules_to_save: list[str] | None
    layers_to_transform: list[int] | int | None
    layers_pattern: list[str] | str | None
    rank_pattern: dict[str, float]
    alpha_pattern: dict[str, float]


def is_injection_frame(frame: FrameType) -> bool:
    """Return whether `frame` runs the method in which PEFT adds an adapter to a model."""
    return frame.f_code.co_name == "inject_adapter" and frame.f_globals.get("__name__") == "peft.tuners.tuners_utils"


def prepare_injection(
    frame: FrameType, modules: Mapping[str, nn.Module], decoder: nn.Module | None, converter: NameConverter
) -> None:
    """Prepare the adapter that `frame` is adding to the model of `modules`, whose masked-LM decoder is `decoder`."""
    config = frame.f_locals["peft_config"]
    if config.peft_type == "LORA" and config.target_modules:
        names = {name: converter.convert_to_family(f"{name}.").removesuffix(".") for name in modules if name}
        _translate_modules_to_save(config, names)
        layers = {name: _get_base_layer(modules[name]) for name in names if not _is_inside_adapter(name, modules)}
        if config.target_modules == "all-linear":  # PEFT would use BERT's names, and include the decoder
            linear_names = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]
            config.target_modules = {name for name in linear_names if modules[name] is not decoder}
        names = {name: names[name] for name, layer in layers.items() if isinstance(layer, nn.Linear | nn.Embedding)}
        _translate_targets(config, names, partial(frame.f_globals["check_target_module_exists"], config))
    if converter.family is not BERT and (peft_model := _find_peft_model(frame)) is not None:
        vars(peft_model)["save_pretrained"] = partial(_save_adapters, peft_model, converter)
        vars(peft_model)["load_adapter"] = partial(_load_adapter, peft_model, converter)


def _get_base_layer(module: nn.Module) -> nn.Module:
    return getattr(module, "base_layer", module)


def _is_inside_adapter(name: str, modules: Mapping[str, nn.Module]) -> bool:
    parts = name.split(".")
    return any(hasattr(modules.get(".".join(parts[:end])), "base_layer") for end in range(1, len(parts)))


def _translate_modules_to_save(config: LoraConfig, names: FamilyNames) -> None:
    """Add the modules that `modules_to_save` contains only under the family's names. Parents precede children."""

    def is_saved(name: str) -> bool:
        return any(f".{saved_name}." in f".{name}." for saved_name in config.modules_to_save or ())

    for name, family_name in names.items():
        if is_saved(family_name) and not is_saved(name):
            config.modules_to_save = [*(config.modules_to_save or ()), name]


def _translate_targets(config: LoraConfig, names: FamilyNames, match_target: Callable[[str], object]) -> None:
    """Make `config` select the same layers, with the same rank and alpha, under both of their names."""
    matches = {name: (match_target(name), match_target(family_name)) for name, family_name in names.items()}
    targets = [name for name, results in matches.items() if any(results) and not any(map(_is_excluded, results))]
    for pattern in (config.rank_pattern, config.alpha_pattern):
        for name in targets if pattern else ():
            for known_name, other_name in ((name, names[name]), (names[name], name)):
                value = adapters.find_pattern_value(pattern, known_name)
                if value is not None and adapters.find_pattern_value(pattern, other_name) is None:
                    pattern[re.escape(other_name)] = value
    if all(bool(result) == (name in targets) for name, results in matches.items() for result in results):
        return
    target_names = {each for name in targets for each in (name, names[name])}
    config.target_modules = _create_name_pattern(target_names, {*names, *names.values()} - target_names)
    config.exclude_modules = None
    config.layers_to_transform = None
    config.layers_pattern = None


def _is_excluded(match_result: object) -> bool:
    """PEFT returns a false object of its own for an excluded module, and False or None for an unmatched one."""
    return not match_result and match_result not in (False, None)


def _create_name_pattern(names: set[str], other_names: set[str]) -> str:
    r"""Return a regular expression for `names` that matches none of `other_names`.

    >>> _create_name_pattern({"layer.0.key", "layer.1.key", "layer.1.query"}, {"layer.0.query"})
    'layer\\.1\\.query|layer\\.\\d+\\.key'
    """

    def generalize_layer(name: str) -> str:
        return r"\.\d+\.".join(map(re.escape, re.split(r"\.\d+\.", name)))

    other_patterns = set(map(generalize_layer, other_names))
    patterns = {
        re.escape(name) if generalize_layer(name) in other_patterns else generalize_layer(name) for name in names
    }
    return "|".join(sorted(patterns))


def _find_peft_model(frame: FrameType) -> nn.Module | None:
    """Return the PeftModel whose method has called `frame`, or None for `peft.inject_adapter_in_model`."""
    callers = (caller for caller, _ in traceback.walk_stack(frame))
    instances = (
        caller.f_locals.get("self") for caller in callers if caller.f_globals.get("__name__") == "peft.peft_model"
    )
    return next(instances, None)


def _convert_adapter_key(convert: Callable[[str], str], key: str) -> str:
    return adapters.KEY_PREFIX + convert(key.removeprefix(adapters.KEY_PREFIX))


def _save_adapters(peft_model: nn.Module, converter: NameConverter, *arguments: object, **keywords: object) -> None:
    """Call `PeftModel.save_pretrained`, and rename the tensors in the files that it has written."""
    save = inspect.getattr_static(type(peft_model), "save_pretrained")
    save(peft_model, *arguments, **keywords)
    call = inspect.signature(save).bind(peft_model, *arguments, **keywords)
    call.apply_defaults()
    if not call.arguments["is_main_process"]:
        return
    file_name = ADAPTER_WEIGHT_FILES[0 if call.arguments["safe_serialization"] else 1]
    for adapter_name in call.arguments["selected_adapters"] or peft_model.peft_config:  # type: ignore[union-attr]
        path = Path(call.arguments["save_directory"], "" if adapter_name == "default" else adapter_name, file_name)
        tensors = pytorch.read_file(path)
        checkpoint.write_tensors(
            path, {_convert_adapter_key(converter.convert_to_family, key): tensor for key, tensor in tensors.items()}
        )


def _load_adapter(peft_model: nn.Module, converter: NameConverter, *arguments: object, **keywords: object) -> object:
    """Call `PeftModel.load_adapter` for tensors with the family's names or BERT's, unless `key_mapping` is passed."""
    load = inspect.getattr_static(type(peft_model), "load_adapter")
    key_mapping = keywords.pop("key_mapping", None) or {".+": lambda match: converter.convert_to_canonical(match[0])}
    return load(peft_model, *arguments, key_mapping=key_mapping, **keywords)
