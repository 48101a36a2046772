"""Fixtures for the tests of the commands."""

import pytest

from minibert.cli import main
from tests.support.helpers import TOY, generate_reviews


@pytest.fixture(scope="session")
def training_flags():
    """Return the flags with which the toy model learns the generated reviews."""
    return ["--model", TOY, "--lr", "3e-3", "--epochs", 8, "--dropout", 0, "--device", "cpu"]


@pytest.fixture(scope="session")
def run_directory(tmp_path_factory, training_flags):
    """Train a classifier on a data directory that has class indices as labels, and their names in class.txt."""
    root = tmp_path_factory.mktemp("classic")
    data_directory = root / "data"
    data_directory.mkdir()
    (data_directory / "class.txt").write_text("好\n坏", encoding="utf-8")
    for seed, (split, row_count) in enumerate({"train": 200, "dev": 20, "test": 30}.items()):
        rows = zip(*generate_reviews(row_count, seed), strict=True)
        lines = [f"{text}\t{int(label == 'neg')}\n" for text, label in rows]
        (data_directory / f"{split}.txt").write_text("".join(lines))
    arguments = ["train", "--data", root, "--out", root / "run", *training_flags]
    assert main(list(map(str, arguments))) == 0
    return root / "run"
