"""The import order and the packaging of the library's modules."""

import ast
import re
from collections import Counter
from configparser import ConfigParser
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import minibert
from tests.support.helpers import ROOT

# A module may import from its own level and from those before it.
LEVELS = [
    "options compatibility.keywords trainer_compatibility migrations filesystem",
    "weights",
    "tokenization",
    "config compatibility devices acceleration validation outputs reports data",
    "loading pretrained pooling",
    "modules",
    "heads baselines acceleration.fusion acceleration.outliers",
    "inference",
    "training",
    "tasks export.onnx_graph",
    "export diagnostics experiments",
    "cli __main__ sklearn",
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("minibert."): path
    for directory in ("minibert", "tokenization", "weights")
    for path in (ROOT / directory).rglob("*.py")
    if path == path.resolve() and path != ROOT / "minibert" / "__init__.py"
}
MAX_MODULES_PER_PACKAGE = 16


def get_package(module):
    return f"minibert.{module}".rpartition(".")[0]


def list_imports(module):
    """Return all imports, also those inside functions. Absolute imports have the prefix `external.`."""
    imports = set()
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            imports |= {f"external.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imports.add(f"external.{node.module}")
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), get_package(module))
            for alias in node.names:
                paths = (f"{origin}.{alias.name}", f"{origin}.{alias.name}.__init__", origin, f"{origin}.__init__")
                candidates = [path.removeprefix("minibert.") for path in paths]
                imports.update([name for name in candidates if name in FILES][:1])
    return imports


def get_level(module):
    levels = {name: level for level, names in enumerate(LEVELS) for name in names.split()}
    return levels.get(module, levels[module.split(".")[0]])


def test_every_package_is_installed():
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert set(setup["options"]["packages"].split()) == set(map(get_package, FILES))


def test_packages_are_within_module_limit():
    module_counts = Counter(map(get_package, FILES))
    assert [package for package, count in module_counts.items() if count > MAX_MODULES_PER_PACKAGE] == []


def test_imports_follow_levels():
    graph = {module: list_imports(module) & FILES.keys() for module in FILES}
    assert "heads" in graph["tasks.tagging.tagger"]
    assert "weights.tensorflow" in graph["weights.checkpoint"]
    edges = [(module, imported) for module in graph for imported in graph[module]]
    assert [(module, imported) for module, imported in edges if get_level(imported) > get_level(module)] == []
    TopologicalSorter(graph).prepare()  # raises on a cycle
    data_imports = [imported for module, imported in edges if module.startswith("data.")]
    assert list(filter(re.compile("pretrained|modules|heads|acceleration").match, data_imports)) == []


def test_library_imports_neither_transformers_nor_tensorflow():
    imports = {name for module in FILES for name in list_imports(module)}
    external_packages = {name.split(".")[1] for name in imports if name.startswith("external.")}
    assert "torch" in external_packages
    assert not external_packages & {"transformers", "tensorflow", "peft", "minibert"}


def test_private_torch_names_are_in_one_module():
    private_name = re.compile(
        r"torch\.ops\.|torch[\w.]*\._[a-zA-Z]|torch.* import _|\._(modules|parameters|buffers|\w+_hooks)\b"
    )
    modules = [module for module, path in FILES.items() if private_name.search(path.read_text(encoding="utf-8"))]
    assert modules == ["acceleration.torch_internals"]


def test_every_public_name_can_be_imported():
    assert all(getattr(minibert, name) for name in minibert.__all__)
    assert "BertModel" in dir(minibert)
