"""An edit of the source of modules.py or heads.py takes effect everywhere, or raises an error."""

import inspect
import shutil
import subprocess
import sys

import numpy as np
import pytest
from torch import nn

from minibert import BertForSequenceClassification, BertTokenizer, modules
from minibert.acceleration import source_digests
from minibert.acceleration.recorded_digests import RECORDED_DIGESTS
from tests.support import check_source_edits
from tests.support.helpers import ROOT, TOY, parse_json_lines
from tests.support.record_source_digests import compute_current_digests

SOURCE = """
SCALE = 2

class Base:
    def forward(self, states):
        return f"{states!r:>{SCALE}} values"

class Derived(Base):
    pass

class Other:
    pass
"""


def test_recorded_digests_match_source():
    assert compute_current_digests() == RECORDED_DIGESTS, (
        "The fast paths are disabled for the edited classes. If they still compute the same result as the source, "
        "run: python -m tests.support.record_source_digests"
    )


def test_digest_is_identical_in_every_python_version():
    assert source_digests.compute_class_digests(SOURCE)["Base"] == "6a34de9eab91bffa"


@pytest.mark.parametrize(
    ("old", "new", "expected_changes"),
    [
        ("(self, states):", '(\n        self,\n        states: int,\n    ):  # comment\n        """Docstring."""', []),
        ("values", "items", ["Base", "Derived"]),
        ("SCALE = 2", "SCALE = 3", ["Base", "Derived", "Other"]),
    ],
)
def test_digest_depends_only_on_code_that_class_can_use(old, new, expected_changes):
    original = source_digests.compute_class_digests(SOURCE)
    edited = source_digests.compute_class_digests(SOURCE.replace(old, new))
    assert [name for name in original if original[name] != edited[name]] == expected_changes


def test_class_without_source_counts_as_edited(monkeypatch):
    def raise_error(_):
        raise OSError("could not get source code")

    assert not source_digests.is_source_edited(modules.BertLayer)
    monkeypatch.setattr(inspect, "getsource", raise_error)
    monkeypatch.setattr(source_digests, "compute_module_digests", source_digests.compute_module_digests.__wrapped__)
    assert source_digests.is_source_edited(modules.BertLayer)


def test_edits_cover_every_class_of_modules_file():
    classes = [value for value in vars(modules).values() if isinstance(value, type) and issubclass(value, nn.Module)]
    assert {value.__name__ for value in classes if value.__module__ == modules.__name__} <= set(
        check_source_edits.EDITS
    )


@pytest.mark.slow
def test_entry_points_follow_each_source_edit(tmp_path):
    pytest.importorskip("onnxruntime")
    ignore_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "minibert", tmp_path / "minibert", ignore=ignore_caches)
    command = [sys.executable, check_source_edits.__file__, tmp_path, TOY, *check_source_edits.EDITS]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    results = parse_json_lines(process.stdout)
    assert [result["class_name"] for result in results] == list(check_source_edits.EDITS)

    model = BertForSequenceClassification.from_pretrained(TOY)
    original_logits = check_source_edits.compute_formula_logits(model, BertTokenizer.from_pretrained(TOY))
    for result in results:
        assert np.abs(original_logits - result["logits"]).max() > 1e-3, result
        for name in ("model", "fit", "predict", "export"):
            assert result[name] == "follows", result
        for name in ("int8", "int8 export"):
            assert result[name].startswith("raises: int8"), result
        assert result["distill"] == "follows" or "BERT student" in result["distill"], result
