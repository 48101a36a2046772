"""Expansion of the shared keywords, the runs, the grid and the seeds into settings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minibert.experiments.settings import list_seeds, list_settings


def get_values(name, shared, runs=(), grid=None):
    return {setting.name: setting.keywords.get(name) for setting in list_settings(shared, runs, grid or {})}


def test_shared_learning_rate_does_not_reach_baseline_models():
    expected = {"bert": 5e-5, "lstm-attention": None, "gru-attention": None, "textcnn": None}
    assert get_values("lr", {"lr": 5e-5}) == expected


@pytest.mark.parametrize(
    ("runs", "grid"), [([], {"lr": [2e-5, 5e-5]}), ([{"lr": 2e-5}, {"lr": 5e-5}], {})], ids=["grid", "runs"]
)
def test_learning_rates_combined_with_architectures_apply_only_to_bert(runs, grid):
    values = get_values("lr", {}, runs, {"arch": ["bert", "textcnn"], **grid})
    assert values == {"bert lr=2e-05": 2e-5, "bert lr=5e-05": 5e-5, "textcnn": None}


def test_learning_rate_reaches_baseline_model_that_it_is_given_for():
    values = get_values("lr", {"lr": 5e-5}, [{}, {"arch": "textcnn", "lr": 0.01}])
    assert values == {"bert": 5e-5, "textcnn lr=0.01": 0.01}


def test_shared_learning_rate_reaches_baseline_model_in_comparison_without_bert():
    assert get_values("lr", {"arch": "textcnn", "lr": 0.01}) == {"textcnn": 0.01}


def test_baseline_model_starts_only_from_checkpoint_of_its_own_run():
    runs = [{"batch_size": 8}, {"model": "b"}, {"arch": "textcnn"}, {"arch": "textcnn", "model": "b"}]
    expected = {"a batch_size=8": "a", "b": "b", "textcnn": None, "textcnn model=b": "b"}
    assert get_values("model", {"model": "a"}, runs) == expected


@given(st.sets(st.integers(1, 99), min_size=1, max_size=3), st.sets(st.floats(1e-9, 1), min_size=1, max_size=3))
def test_each_run_is_combined_with_each_grid_value_once(batch_sizes, rates):
    settings = list_settings({}, [{"batch_size": size} for size in batch_sizes] * 2, {"lr": list(rates)})
    pairs = [(setting.keywords["batch_size"], setting.keywords["lr"]) for setting in settings]
    assert sorted(pairs) == sorted((size, rate) for size in batch_sizes for rate in rates)


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([{"seed": 1}], "a seed is not a setting"),
        ([{"metric": "f1"}], "`metric` must be the same"),
        ([{"rate": 1}], "no setting 'rate'"),
        ([{"lr": 0.0}], "`lr` must be above 0"),
        ([{"arch": "cnn"}], "`arch` must be one of"),
        ([{"hidden_size": 8}], "`hidden_size` does not apply to bert"),
        ([{"arch": "textcnn", "freeze_layers": 1}], "`freeze_layers` does not apply to textcnn"),
        ([{"arch": "textcnn", "filter_widths": "a"}], "whole numbers"),
        ([{"model": "a/b"}, {"model": "A_b"}], "two different settings"),
        ({"lr": 1e-3}, "list of dictionaries"),
    ],
)
def test_invalid_run_raises_before_training(runs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list_settings({}, runs, {})


def test_seed_count_starts_at_first_seed():
    assert list_seeds(3, first_seed=7) == [7, 8, 9]


@pytest.mark.parametrize("seeds", [0, [1, 1], [-1]])
def test_invalid_seeds_raise(seeds):
    with pytest.raises(ValueError, match="seed"):
        list_seeds(seeds, first_seed=0)
