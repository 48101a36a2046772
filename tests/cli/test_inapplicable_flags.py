"""A flag that would have no effect is an error."""

import pytest

from tests.support.helpers import TOY, generate_reviews, run_cli, write_reviews

TEXTS, LABELS = generate_reviews(60)


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("pretrain --train a.tsv --head-lr 1", "--head-lr"),
        ("pretrain --train a.tsv --report-texts", "--report-texts"),
        ("pretrain --train a.tsv --dev a.tsv --dev-share 0.3", "--dev-share"),
        ("train --train a.tsv --task answering --text-column 2", "--text-column"),
        ("train --train a.tsv --task tagging --class-names a.tsv", "--class-names"),
        ("train --train a.tsv --task answering --delimiter ;", "--delimiter"),
        ("train --train a.tsv --dev a.tsv --dev-share 0.3", "--dev-share"),
        ("train --train a.tsv --dev-share 0 --patience 5", "--patience"),
        ("train --train a.tsv --arch textcnn --hidden-act relu", "--hidden-act"),
        ("train --train a.tsv --revision v2", "--revision"),
        ("train --train regression.tsv --label-smoothing 0.2", "--label-smoothing"),
        ("compare --train a.tsv --arch textcnn --freeze-layers 1", "--freeze-layers"),
        ("compare --train a.tsv --distributed", "--distributed"),
        ("predict a.tsv --label-column 2", "--label-column"),
        ("predict --text a --delimiter ;", "--delimiter"),
    ],
)
def test_inapplicable_flag_exits_with_error(command, flag, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(write_reviews(tmp_path / "a.tsv", 20).parent)
    (tmp_path / "regression.tsv").write_text("".join(f"{text}\t{index / 7}\n" for index, text in enumerate(TEXTS)))
    name, *options = command.split()
    model_arguments = [TOY] if name == "predict" else ["--model", TOY, "--out", "run"]
    status, _, error = run_cli(capsys, name, *model_arguments, *options)
    assert status == 1
    assert f"error: {flag} " in error
