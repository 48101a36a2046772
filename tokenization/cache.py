"""A cache in which a hit costs one dict lookup and no Python function call."""

from collections.abc import Callable
from typing import TypeVar

Key = TypeVar("Key", str, int)
Value = TypeVar("Value")

MAX_ENTRIES = 200_000
MAX_KEY_LENGTH = 32  # longer strings rarely repeat


class BoundedCache(dict[Key, Value]):
    """`cache[key]` returns `compute(key)`, and stores it. The cache is cleared when it has MAX_ENTRIES entries."""

    def __init__(self, compute: Callable[[Key], Value]) -> None:
        self.compute: Callable[[Key], Value] = compute

    def __missing__(self, key: Key) -> Value:
        value = self.compute(key)
        if isinstance(key, int) or len(key) <= MAX_KEY_LENGTH:
            if len(self) >= MAX_ENTRIES:
                self.clear()
            self[key] = value
        return value
