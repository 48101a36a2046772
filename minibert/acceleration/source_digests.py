"""Detect an edit of the source files that define the model, by comparing syntax trees with recorded digests."""

import ast
import hashlib
import inspect
import sys
from functools import cache

from .recorded_digests import RECORDED_DIGESTS

_IGNORED_FIELDS = ("ctx", "kind", "type_comment", "annotation", "returns")


def is_source_edited(module_class: type) -> bool:
    """Return whether `module_class` is defined in a tracked file, and its source is changed or unavailable."""
    recorded_digests = RECORDED_DIGESTS.get(module_class.__module__)
    if recorded_digests is None:
        return False
    digest = compute_module_digests(module_class.__module__).get(module_class.__name__)
    return digest is None or digest != recorded_digests.get(module_class.__name__)


@cache
def compute_module_digests(module_name: str) -> dict[str, str]:
    """Return the digest of each class of an imported module, or no digests if its source is unavailable."""
    try:
        return compute_class_digests(inspect.getsource(sys.modules[module_name]))
    except (OSError, TypeError, SyntaxError):
        return {}


def compute_class_digests(source: str) -> dict[str, str]:
    """Return a digest for each class in `source`.

    It covers the class, its base classes in `source`, and all module-level functions and assignments, which any class
    may use. Docstrings, comments, annotations, imports and formatting do not affect it.
    """
    statements = ast.parse(source).body
    ignored_types = (ast.ClassDef, ast.Import, ast.ImportFrom, ast.Expr)
    shared_code = _serialize_node([node for node in statements if not isinstance(node, ignored_types)])
    digests: dict[str, str] = {}
    for node in statements:
        if isinstance(node, ast.ClassDef):
            base_digests = [digests.get(base.id, "") for base in node.bases if isinstance(base, ast.Name)]
            code = "".join([shared_code, *base_digests, _serialize_node(node)])
            digests[node.name] = hashlib.sha256(code.encode()).hexdigest()[:16]
    return digests


def _serialize_node(node: object) -> str:
    """Unlike `ast.dump`, give the same text in every Python version, by omitting empty fields."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # some versions of Python 3.12 add empty strings to the parts
        parts = map(_serialize_node, node.values)
        return f"f({','.join(part for part in parts if part != repr(''))})"
    if isinstance(node, list):
        return f"[{','.join(_serialize_node(item) for item in node if not _is_docstring(item))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [
        f"{name}={_serialize_node(value)}"
        for name, value in ast.iter_fields(node)
        if value is not None and value != [] and name not in _IGNORED_FIELDS
    ]
    return f"{type(node).__name__}({','.join(fields)})"


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
