"""The `compare` command: train several settings of a classifier with several seeds, and print their table."""

from collections.abc import Sequence
from dataclasses import fields

from ..data.splits import read_split_files
from ..experiments.experiment import compare
from ..experiments.settings import OPTIONS_CLASSES
from ..options import FileOptions, pop_options
from .data_files import pop_split_paths
from .parser import Arguments, get_flag_type

_OPTION_TYPES = dict.fromkeys(("model", "revision", "hidden_act"), str) | {
    field.name: get_flag_type(field) for options_class in OPTIONS_CLASSES for field in fields(options_class)
}
_LIST_OPTIONS = ("filter_widths", "class_weights")  # commas separate the values of --grid, so + may join their items


def run_compare(arguments: Arguments) -> None:
    """Train each setting of --run and --grid with each seed, and print the tables of the results."""
    runs = [_parse_run(entries) for entries in arguments.pop("run", [])]
    grid = _parse_entries("--grid", arguments.pop("grid", []))
    test_is_optional = "test" not in arguments
    paths = pop_split_paths(arguments)
    file_options = pop_options(FileOptions, arguments)
    arguments |= read_split_files(paths, file_options, test_is_optional)
    print(compare(arguments.pop("train"), runs=runs, grid=grid, **arguments))


def _parse_run(entries: Sequence[str]) -> dict[str, object]:
    return {name: value for name, (value,) in _parse_entries("--run", entries).items()}


def _parse_entries(flag: str, entries: Sequence[str]) -> dict[str, list[object]]:
    """Convert entries such as `lr=2e-5,5e-5` to typed values by option name. Only --grid splits them at commas."""
    values_by_name: dict[str, list[object]] = {}
    for entry in entries:
        key, _, text = entry.partition("=")
        name = key.strip("-").replace("-", "_")
        if name not in _OPTION_TYPES:
            raise ValueError(f"{flag} {entry}: there is no setting {name!r}. Expected a setting such as lr=5e-5")
        if name in values_by_name:
            raise ValueError(f"{flag} {entry}: {name} is given twice")
        try:
            value_texts = text.split(",") if flag == "--grid" else [text]
            values_by_name[name] = [_parse_value(name, value_text) for value_text in value_texts]
        except (KeyError, ValueError):
            expected = {bool: "true or false", int: "an integer", float: "a number"}.get(_OPTION_TYPES[name], "a value")
            raise ValueError(f"{flag} {entry}: expected {expected} after {name}=") from None
    return values_by_name


def _parse_value(name: str, text: str) -> object:
    if not text:
        raise ValueError(f"{name} has no value")
    if name in _LIST_OPTIONS:
        return text.replace("+", ",")
    if _OPTION_TYPES[name] is bool:
        return {"true": True, "false": False}[text.lower()]
    return _OPTION_TYPES[name](text)
