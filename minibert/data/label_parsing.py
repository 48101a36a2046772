"""Normalize labels, and recognize the notations for a list of labels and for a missing label."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import TypeGuard

import numpy as np

from .tables.table import BOOLEAN_VALUES, MISSING_LABEL_TEXTS

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
SEPARATOR = re.compile(r"[,;|，；、]|(?<=')\s+(?=')")  # NumPy prints a space between quoted items
_INTEGER = re.compile(r"(?:\+|(-))?(\d+)(\.0+)?")
_BRACKETED = re.compile(r"\[(.*)\]|[({](|['\"\d].*)[)}]", re.DOTALL)  # the repr of a list, tuple or set
_VECTOR_ITEM = re.compile(r"(?:np\.\w+|array|tensor)\(|([^\s,;|\[\]()'\"]+)")


def normalize_label(label: object) -> str:
    """Return the key of the label's class: 1, 1.0, "+1" and " 1" have one key, and so do True and "TRUE"."""
    text = unicodedata.normalize("NFKC", str(label)).strip().removeprefix("__label__")
    if integer_match := _INTEGER.fullmatch(text):
        return (integer_match[1] or "") + integer_match[2]
    return text.title() if text in ("TRUE", "FALSE", "true", "false") else text


def is_empty(label: object) -> bool:
    """Return whether `label` is blank text, None, NaN or pandas' NA."""
    if isinstance(label, str):
        return not label.strip()
    return label is None or (not is_list(label) and str(label) in ("nan", "<NA>"))


def is_missing(label: object) -> bool:
    """Return whether `label` is empty, or is an Excel error code such as #N/A."""
    return label.strip() in MISSING_LABEL_TEXTS if isinstance(label, str) else is_empty(label)


def is_list(label: object) -> TypeGuard[Collection[object]]:
    """Return whether `label` is a list, tuple, set or array."""
    return isinstance(label, list | tuple | set | frozenset | np.ndarray)


def is_serialized_list(label: object) -> bool:
    """Return whether `label` is a collection that was saved as text, such as "['a', 'b']"."""
    return isinstance(label, str) and bool(_BRACKETED.fullmatch(label.strip()))


def split_label_list(label: object) -> list[object]:
    """Return the classes in a multi-label row's `label`, which is a collection, its text, or delimited names."""
    if is_list(label):
        return list(label)
    if not isinstance(label, str):
        return [] if is_empty(label) else [label]
    if list_match := _BRACKETED.fullmatch(label.strip()):
        content = list_match[1] or list_match[2] or ""
        items = content.split() if re.fullmatch(r"[\d\s]+", content) else SEPARATOR.split(content)
        return [item.strip().strip("'\"") for item in items if item.strip()]
    return [item.strip() for item in SEPARATOR.split(label) if item.strip()]


def parse_multi_hot(label: object) -> list[bool] | None:
    """Return `label` as a multi-hot vector, or None if it contains anything other than 0 and 1.

    >>> parse_multi_hot("[0. 1. 0.]"), parse_multi_hot("0,2")
    ([False, True, False], None)
    """
    if isinstance(label, str):
        items: Iterable[object] = filter(None, _VECTOR_ITEM.findall(label))
    elif isinstance(label, list | tuple | np.ndarray):
        items = label
    else:
        return None
    flags = [BOOLEAN_VALUES.get(str(item).lower().removesuffix(".")) for item in items]
    return None if None in flags else flags  # type: ignore[return-value]
