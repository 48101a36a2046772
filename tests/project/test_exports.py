"""The export table in `minibert/__init__.py`."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import minibert


def read_type_checking_exports():
    """Return the names that the TYPE_CHECKING block defines, in the format of the export table."""
    module = ast.parse(Path(minibert.__file__).read_bytes())
    (block,) = [node for node in module.body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"]
    exports = {}
    for statement in block.body:
        if isinstance(statement, ast.ImportFrom):
            exports |= {alias.asname: f"{statement.module}.{alias.name}" for alias in statement.names}
        else:
            exports[statement.targets[0].id] = exports[statement.value.id]
    return exports


def test_export_table_matches_type_checking_imports():
    assert read_type_checking_exports() == minibert._EXPORTS


def test_auto_names_are_aliases():
    assert minibert.AutoConfig is minibert.BertConfig
    assert minibert.AutoModel is minibert.BertModel
    assert minibert.AutoModelForMaskedLM is minibert.BertForMaskedLM


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'Missing'"):
        _ = minibert.Missing


@pytest.mark.slow
def test_importing_package_imports_no_submodule():
    code = "import sys, minibert; print([name for name in sys.modules if name.startswith(('minibert.', 'torch'))])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
