"""`compare` from start to finish, with its worker processes."""

import json
import shutil
import statistics

import pytest

from minibert import Classifier, compare
from minibert.data.examples import convert_to_examples
from minibert.data.labels import LabelSpace
from minibert.experiments import worker
from minibert.experiments.runs import Run
from minibert.options import TrainingOptions
from minibert.tasks.classification.finetuning import add_dev_split
from tests.support.fake_device import use_fake_device
from tests.support.helpers import TOY
from tests.support.training import LABELS, QUIET_CPU, TEXTS, UNSEEN, read_metrics

RUNS = [
    {"arch": "textcnn", "embedding_size": 512, "hidden_size": 1024, "max_steps": 1, "batch_size": 2},
    {"arch": "textcnn", "embedding_size": 8, "hidden_size": 8},
    {"batch_size": 16},
    {"lr": 1e30},
]


def run_experiment(directory, **options):
    options |= {"runs": RUNS, "lr": 5e-5, "max_steps": 4, "test": UNSEEN, **QUIET_CPU}
    return compare(TEXTS[:60], LABELS[:60], TOY, out=directory, **options)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("experiment")
    run_experiment(directory, grid={"seed": [0, 1]})
    return directory


@pytest.fixture
def results(directory):
    return json.loads((directory / "compare.json").read_text(encoding="utf-8"))


@pytest.mark.slow
def test_seeds_in_grid_are_averaged_and_never_selected(directory, results):
    scores = {
        name: [read_metrics(directory / run)["dev"]["macro_f1"] for run in run_names]
        for name, run_names in results["directories"].items()
    }
    assert [len(values) for values in scores.values()] == [2, 2, 2]
    assert results["winner"] == max(scores, key=lambda name: statistics.fmean(scores[name]))


@pytest.mark.slow
def test_bert_learning_rate_does_not_reach_baseline_models(directory, results):
    run_names = [names[0] for names in results["directories"].values()]
    assert [read_metrics(directory / name)["training"]["settings"]["lr"] for name in run_names] == [2e-3, 2e-3, 5e-5]


@pytest.mark.slow
def test_run_equals_fit_with_its_seed_on_dev_split_of_first_seed(directory, results):
    train = convert_to_examples(TEXTS[:60], LABELS[:60])
    splits = add_dev_split({"train": train}, LabelSpace.from_examples(train), TrainingOptions(seed=0))
    options = {"lr": 5e-5, "max_steps": 4, "batch_size": 16, "seed": 1, **QUIET_CPU}
    expected = Classifier.fit(splits["train"], model=TOY, dev=splits["dev"], **options).metrics["dev"]["loss"]
    _, run_name = results["directories"][f"{TOY} batch_size=16"]
    assert read_metrics(directory / run_name)["dev"]["loss"] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.unix
def test_peak_memory_excludes_earlier_runs(results):
    large, small, _ = (values["peak MB"] for values in results["values"].values())
    assert max(small) < min(large) - 50


@pytest.mark.slow
def test_diverged_setting_is_reported_and_not_ranked(results):
    assert results["diverged"] == [f"{TOY} lr=1e+30"]
    assert len(results["runs"]) == 3


@pytest.mark.slow
def test_repeated_experiment_trains_only_unfinished_runs(directory, results, tmp_path):
    copy = shutil.copytree(directory, tmp_path / "copy")
    *finished_names, removed_name = [name for names in results["directories"].values() for name in names]
    shutil.rmtree(copy / removed_name)
    modified_times = [(copy / name / "metrics.json").stat().st_mtime_ns for name in finished_names]
    comparison = run_experiment(copy, seeds=2)
    assert [(copy / name / "metrics.json").stat().st_mtime_ns for name in finished_names] == modified_times
    assert read_metrics(copy / removed_name)["test"] == read_metrics(directory / removed_name)["test"]
    assert comparison.winner == results["winner"]


@pytest.mark.slow
def test_regression_of_pairs_reports_correlations_without_fork(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "CAN_FORK", False)
    pairs = list(zip(TEXTS[:50], TEXTS[50:100], strict=True))
    options = {"runs": [{}], "metric": "spearman", "max_steps": 2, **QUIET_CPU}
    comparison = compare(pairs, [index / 7 for index in range(50)], TOY, out=tmp_path, **options)
    assert comparison.group_columns()["dev"] == ["dev pearson", "dev spearman", "dev rmse"]
    assert {path.suffix for path in tmp_path.glob("compare.*")} == {".txt", ".json", ".html", ".md", ".tex"}


@pytest.mark.slow
def test_error_of_run_is_raised_in_caller(tmp_path):
    with pytest.raises(ValueError, match="`max_length` is 9999"):
        compare(TEXTS, LABELS, TOY, out=tmp_path, runs=[{"max_length": 9999}], **QUIET_CPU)


def test_run_on_cuda_records_gpu_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.max_memory_allocated", lambda _: 3 * 2**20)
    splits = {"train": convert_to_examples(TEXTS, LABELS), "dev": convert_to_examples(*UNSEEN)}
    keywords = {"model": TOY, "max_steps": 1, "device": "cuda", "quiet": True}
    run = Run("bert", tmp_path / "run", keywords, data_hash="", measures_speed=True)
    with use_fake_device("cuda"):
        run.train(splits)
    assert run.read_result().costs["GPU MB"] == 3
