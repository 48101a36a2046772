"""The `compare` command."""

import pytest

from tests.support.helpers import run_cli, write_reviews


@pytest.mark.slow
def test_compare_selects_by_dev_score_and_skips_finished_runs(tmp_path, capsys):
    train_path = write_reviews(tmp_path / "a.tsv", 100)
    test_path = write_reviews(tmp_path / "b.tsv", 20, 1)
    output_directory = tmp_path / "all"
    arguments = ["compare", "--train", train_path, "--test", test_path, "--out", output_directory]
    arguments += ["--arch", "textcnn", "--hidden-size", 8, "--epochs", 15]
    status, first_output, _ = run_cli(capsys, *arguments, "--grid", "lr=1e-7,1e-2")
    assert status == 0
    assert "Best by dev macro_f1: textcnn lr=0.01" in first_output
    for column in ("test macro_f1", "train s", "rows/s", "CPU %", "peak MB", "size MB"):
        assert column in first_output

    _, second_output, progress = run_cli(capsys, *arguments, "--grid", "lr=1e-7,1e-2")
    assert second_output == first_output
    assert (output_directory / "compare.txt").read_text() == first_output
    assert progress.count("already finished") == 2

    _, _, error = run_cli(capsys, *arguments, "--grid", "lr=1e-2", "--seed", 1)
    assert "other data or settings" in error

    (output_directory / "textcnn").mkdir()
    _, _, error = run_cli(capsys, *arguments)
    assert "not a run of this comparison" in error


def test_run_grid_and_seeds_flags_become_typed_keywords(tmp_path, capsys, monkeypatch):
    calls = []
    monkeypatch.setattr("minibert.cli.compare.compare", lambda _, **keywords: calls.append(keywords))
    flags = "--seeds 3 --run batch-size=128 lr=5e-5 --run arch=textcnn filter_widths=2,3 --grid calibrate=true,false"
    run_cli(capsys, "compare", "--train", write_reviews(tmp_path / "a.tsv", 20), "--out", "run", *flags.split())
    runs = [{"batch_size": 128, "lr": 5e-5}, {"arch": "textcnn", "filter_widths": "2,3"}]
    assert calls == [{"runs": runs, "grid": {"calibrate": [True, False]}, "seeds": 3, "out": "run"}]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--run lr=1e-3,1e-4", "--run lr=1e-3,1e-4: expected a number"),
        ("--run model", "--run model: expected a value"),
        ("--run lr=1 lr=2", "lr is given twice"),
        ("--run seed=1", "use --seeds"),
        ("--seeds 0", "--seeds must be at least 1"),
        ("--dev-share 0", "needs dev data"),
    ],
)
def test_invalid_experiment_exits_with_error(flags, message, tmp_path, capsys):
    train_path = write_reviews(tmp_path / "a.tsv", 20)
    status, _, error = run_cli(capsys, "compare", "--train", train_path, "--out", tmp_path, *flags.split())
    assert status == 1
    assert message in error
