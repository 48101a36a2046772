"""The entry point: help, dispatch and error messages."""

import shlex
import subprocess
import sys
from importlib import import_module

import pytest

from minibert.cli.parser import EXAMPLES, build_parser
from tests.support.helpers import TOY, run_cli, write_reviews


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", TOY, "missing.csv"], "missing.csv: No such file"),
        (["predict", TOY], "either a file"),
        (["predict", "./no/such/model", "--text", "a"], "no such file or directory"),
        (["predict", TOY, "a.tsv", "--encoding", "klingon"], "no encoding called"),
        (["evaluate", TOY, "a.tsv"], "a.tsv, line 2: the label 'neg' is not among"),
        (["train", "--data", ".", "--out", "run"], "has no training file"),
        (["train", "--train", "a.tsv", "--out", "run", "--batch-size", "0"], "--batch-size must be at least 1"),
        (["train", "--train", "a.tsv", "--out", "a.tsv", "--model", TOY, "--device", "cpu"], "a.tsv"),
        (["fill-mask", TOY, "a.tsv"], "a.tsv, line 2: the text has no [MASK]"),
        (["compare", "--train", "a.tsv", "--out", "run", "--grid", "rate=1"], "--grid rate=1"),
    ],
)
def test_main_prints_error_as_one_line(arguments, message, tmp_path, capsys, monkeypatch):
    write_reviews(tmp_path / "a.tsv", 10)
    monkeypatch.chdir(tmp_path)
    status, output, error = run_cli(capsys, *arguments)
    assert status == 1
    assert output == ""
    assert error.splitlines()[-1].startswith("minibert: error: ")
    assert message in error


@pytest.mark.parametrize("command", EXAMPLES)
def test_command_handler_exists(command):
    arguments = build_parser().parse_args([command, *shlex.split(EXAMPLES[command])])
    module_name, function_name = arguments.handler.split(".")
    assert callable(getattr(import_module(f"minibert.cli.{module_name}"), function_name))


@pytest.mark.slow
def test_help_does_not_import_torch():
    code = "import sys, minibert.cli; minibert.cli.build_parser().format_help(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
