"""Detection of label errors."""

import pandas as pd
import pytest

from minibert import audit
from tests.support.helpers import TOY, parse_json_lines, run_cli
from tests.support.training import generate_topic_rows


@pytest.fixture(scope="module")
def noisy_rows():
    """Rows 4 and 9 are mislabelled, row 20 has no label, and row 160 duplicates row 2 with another label."""
    texts, labels = generate_topic_rows(40)
    texts = [f"{text} {text.split()[-1]}" for text in texts]
    labels[4] = "dog"
    labels[9] = "food"
    labels[20] = None
    return [*texts, texts[2].upper()], [*labels, "cat"]


@pytest.fixture(scope="module")
def issues(noisy_rows):
    return audit(*noisy_rows, TOY)


def test_audit_ranks_mislabelled_rows_first(issues):
    assert {(issue.row, issue.suggested_label) for issue in issues[:3]} == {(4, "cat"), (9, "dog"), (160, "film")}
    assert len(issues) == 160


def test_audit_reports_conflicting_labels_of_duplicates(issues):
    conflicts = {issue.row: issue.conflicting_labels for issue in issues}
    assert conflicts[2] == ("cat",)
    assert conflicts[160] == ("film",)


def test_audit_command_writes_ranked_rows_with_input_columns(noisy_rows, issues, tmp_path, capsys):
    texts, labels = noisy_rows
    table = pd.DataFrame({"id": [f"00{index}" for index in range(161)], "text": texts, "label": labels})
    table.to_csv(tmp_path / "train.csv", index=False)
    output_path = tmp_path / "audit.jsonl"
    assert run_cli(capsys, "audit", "--train", tmp_path / "train.csv", "--model", TOY, "--out", output_path)[0] == 0
    records = parse_json_lines(output_path.read_text())
    expected_indices = [issue.row for issue in issues] + [20]
    assert [record["id"] for record in records] == [f"00{index}" for index in expected_indices]
    assert [record["input_line"] for record in records] == [index + 2 for index in expected_indices]
    assert [record["suggested_label"] for record in records] == [issue.suggested_label for issue in issues] + [None]
