"""Determine whether a module tree can use the fast paths.

A module is unmodified if it has an exact built-in class whose source is not edited, no hook and no replaced method.
"""

import logging
from collections.abc import Iterable

from torch import nn

from .source_digests import is_source_edited
from .torch_internals import get_named_children, has_hooks, may_have_global_hooks

log = logging.getLogger("minibert")

BUILTIN_CLASSES: set[type] = set()
_edited_classes: set[type] = set()
_eligible_classes: set[type] = set()  # built-in and not edited
_original_methods: list[tuple[type, str, object]] = []  # the methods that a fast path replaces


def register_builtin_modules(*module_classes: type[nn.Module]) -> None:
    """Allow the fast paths for `module_classes`, except for those whose source differs from its recorded digest."""
    BUILTIN_CLASSES.update(module_classes)
    edited_classes = [module_class for module_class in module_classes if is_source_edited(module_class)]
    _edited_classes.update(edited_classes)
    _eligible_classes.update(set(module_classes) - _edited_classes)
    if edited_classes:
        names = ", ".join(module_class.__name__ for module_class in edited_classes)
        log.warning("The source of %s is edited or unavailable, so the fast paths are disabled there.", names)
    for module_class in module_classes:
        for name in ("forward", "split_heads"):
            if hasattr(module_class, name):
                _original_methods.append((module_class, name, getattr(module_class, name)))


def has_edited_source(module: nn.Module) -> bool:
    """Return whether the class of `module`, or one of its base classes, is an edited built-in class."""
    return bool(_edited_classes) and any(base in _edited_classes for base in type(module).__mro__)


def has_builtin_class(module: nn.Module) -> bool:
    """Return whether `module` has an exact built-in class with its original source, and no replaced method."""
    attributes = module.__dict__
    return type(module) in _eligible_classes and "forward" not in attributes and "split_heads" not in attributes


def is_unmodified(module: nn.Module, deep: bool = True) -> bool:
    """Return whether `module` is unmodified. With `deep`, all its submodules must be unmodified too."""
    return are_unmodified([module], deep)


def are_unmodified(modules: Iterable[nn.Module], deep: bool = True) -> bool:
    """Return whether all `modules` are unmodified. This is faster than calling `is_unmodified` for each."""
    if may_have_global_hooks():
        return False
    for module_class, name, method in _original_methods:
        if getattr(module_class, name) is not method:
            return False
    pending = list(modules)
    for module in pending:
        if "_is_sealed" in module.__dict__:  # is_sealed, without the overhead of a call
            continue
        if has_hooks(module) or not (has_builtin_class(module) or _is_plain_lora(module)):
            return False
        for name, child in get_named_children(module) if deep else ():
            if name == "dropout" and not isinstance(child, nn.Dropout):  # kernels read its `p`, and never call it
                return False
            if child is not None:
                pending.append(child)
    return True


def seal_modules(model: nn.Module) -> None:
    """Declare that no other code has a reference to `model`, so that `is_unmodified` need not traverse it.

    Submodules and parameters become plain attributes too: `nn.Module.__getattr__` takes a tenth of the time of a small
    model on one text. They must not be replaced afterwards.
    """
    for module in model.modules():
        vars(module).update(module.named_children())
        vars(module).update(module.named_parameters(recurse=False))
        vars(module)["_is_sealed"] = True


def is_sealed(module: nn.Module) -> bool:
    return "_is_sealed" in module.__dict__


def _is_plain_lora(module: nn.Module) -> bool:
    """PEFT's LoRA layer transforms each token independently. Some of its variants do not."""
    module_class = type(module)
    is_lora = (module_class.__module__, module_class.__name__) == ("peft.tuners.lora.layer", "Linear")
    return is_lora and "forward" not in module.__dict__ and not getattr(module, "lora_variant", None)


# Each of these transforms every token independently, so the token layout does not affect it.
register_builtin_modules(nn.Linear, nn.Embedding, nn.LayerNorm, nn.Dropout, nn.Identity)
register_builtin_modules(nn.GELU, nn.ReLU, nn.SiLU, nn.Tanh)
register_builtin_modules(nn.ModuleList, nn.ModuleDict, nn.ParameterDict)
