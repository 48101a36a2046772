"""The `train` command, and the agreement of `evaluate` and `predict` with it."""

import json

from tests.support.helpers import generate_reviews, parse_json_lines, run_cli


def test_evaluate_and_predict_reproduce_test_metrics(run_directory, capsys):
    test_path = run_directory.parent / "data" / "test.txt"
    expected = json.loads((run_directory / "metrics.json").read_bytes())["test"]
    assert expected["accuracy"] > 0.9

    _, output, _ = run_cli(capsys, "evaluate", run_directory, test_path, "--format", "json")
    assert json.loads(output) == expected
    _, output, _ = run_cli(capsys, "evaluate", run_directory, test_path)
    assert "true \\ predicted" in output

    _, output, _ = run_cli(capsys, "predict", run_directory, test_path)
    labels = [record["label"] for record in parse_json_lines(output)]
    correct_count = sum(label == "坏好"[index % 2] for index, label in enumerate(labels))
    assert correct_count / 30 == expected["accuracy"]


def test_train_saves_column_names(training_flags, tmp_path, capsys):
    texts, labels = generate_reviews(40)
    lines = [f"{index},x,{text},{label}\n" for index, (text, label) in enumerate(zip(texts, labels, strict=True))]
    data_path = tmp_path / "a.csv"
    data_path.write_text("n,text,said,felt\n" + "".join(lines))
    model_directory = tmp_path / "run"
    flags = ["--text-column", "said", "--label-column", "felt", *training_flags]
    status, output, progress = run_cli(capsys, "train", "--train", data_path, "--out", model_directory, *flags)
    assert status == 0
    assert output.startswith("dev (4 rows): accuracy")
    assert "rate 0.003" in progress

    _, output, _ = run_cli(capsys, "predict", model_directory, data_path)
    assert [record["text"] for record in parse_json_lines(output)] == texts
    _, output, _ = run_cli(capsys, "evaluate", model_directory, data_path)
    assert "(40 rows)" in output
