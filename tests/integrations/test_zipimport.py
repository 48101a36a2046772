"""Importing the package with zipimport."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT


@pytest.mark.slow
def test_package_imports_from_zip_file(tmp_path):
    shutil.copytree(ROOT / "minibert", tmp_path / "source" / "minibert", ignore=shutil.ignore_patterns("__pycache__"))
    archive = shutil.make_archive(tmp_path / "library", "zip", tmp_path / "source")
    command = [sys.executable, "-c", "import minibert; minibert.BertTokenizer; print(minibert.__file__)"]
    output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": archive}, text=True)
    assert "library.zip" in output
