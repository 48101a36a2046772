"""Parquet columns that a command does not read pass through unchanged."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from minibert import read_examples
from minibert.data.tables import arrow
from tests.support.helpers import TOY, run_cli

ROW_COUNT = 4
UNUSUAL_COLUMNS = {
    "ordered": pa.array(pd.Categorical(["high", "low", None, "mid"], ["low", "mid", "high", "top"], ordered=True)),
    "time": pa.array([123_456_789] * ROW_COUNT, pa.time64("ns")),
    "infinity": pa.array([2**63 - 1, 0, None, 1], pa.timestamp("us")),
    "year_zero": pa.array([-719_528] * ROW_COUNT, pa.date32()),
    "nested": pa.array([[{"day": -719_528}]] * ROW_COUNT, pa.list_(pa.struct({"day": pa.date32()}))),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(16.0).reshape(ROW_COUNT, 2, 2)),
}


@pytest.fixture
def input_path(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "SAMPLE_ROWS", 3)  # two batches
    columns = {"text": ["good", "bad", "cat", "dog"], "label": ["x", "y", "x", "y"], **UNUSUAL_COLUMNS}
    parquet.write_table(pa.table(columns), tmp_path / "in.parquet")
    return tmp_path / "in.parquet"


def test_prediction_writes_unread_columns_unchanged(input_path, tmp_path, capsys):
    assert run_cli(capsys, "predict", TOY, input_path, "--out", tmp_path / "out.parquet")[0] == 0
    expected = parquet.read_table(input_path)
    assert parquet.read_table(tmp_path / "out.parquet").select(expected.column_names).equals(expected)
    categories = pd.read_parquet(tmp_path / "out.parquet", columns=["ordered"])["ordered"].cat.categories
    assert list(categories) == ["low", "mid", "high", "top"]


def test_audit_reorders_unread_columns_with_their_rows(input_path, tmp_path, capsys):
    assert run_cli(capsys, "audit", "--train", input_path, "--model", TOY, "--out", tmp_path / "out.parquet")[0] == 0
    expected = parquet.read_table(input_path)
    actual = parquet.read_table(tmp_path / "out.parquet").sort_by("input_row")
    assert actual.select(expected.column_names).equals(expected)


def test_values_outside_python_ranges_are_written_as_text(input_path, tmp_path, capsys):
    assert run_cli(capsys, "predict", TOY, input_path, "--out", tmp_path / "out.csv")[0] == 0
    first_row = pd.read_csv(tmp_path / "out.csv").iloc[0]
    assert first_row["time"] == "00:00:00.123456789"
    assert first_row["year_zero"] == "0000-01-01"
    assert first_row["nested"] == '[{"day": "0000-01-01"}]'
    assert first_row["tensor"] == "[0.0, 1.0, 2.0, 3.0]"
    assert str(2**63 - 1) in first_row["infinity"]


def test_training_reads_categorical_labels_and_ignores_other_columns(input_path):
    assert read_examples(input_path, label_column="ordered").labels == ["high", "low", None, "mid"]


def test_period_is_written_as_text_in_csv(tmp_path, capsys):
    pd.DataFrame({"text": "good", "month": pd.period_range("2020-01", periods=2, freq="M")}).to_parquet(
        tmp_path / "a.parquet"
    )
    run_cli(capsys, "predict", TOY, tmp_path / "a.parquet", "--out", tmp_path / "out.csv")
    assert list(pd.read_csv(tmp_path / "out.csv")["month"]) == ["2020-01", "2020-02"]
