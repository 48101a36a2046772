"""transformers' Trainer pads batches and saves config.json only for subclasses of its own base classes."""

import sys
from functools import cache
from typing import Any


def create_trainer_class_property(base_name: str) -> Any:
    """Return a `__class__` property that satisfies the Trainer's `isinstance` checks, and affects no other caller."""

    def get_class(self: object) -> type:
        caller_globals = sys._getframe(1).f_globals
        if caller_globals.get("__name__") == "transformers.trainer" and base_name in caller_globals:
            return _add_base_class(type(self), caller_globals[base_name])  # type: ignore[arg-type]
        return type(self)

    return property(get_class, vars(object)["__class__"].__set__)


@cache
def _add_base_class(original_class: type, base_class: type) -> type:
    return type(original_class.__name__, (original_class, base_class), {"__module__": original_class.__module__})
