"""The statistics and the tables of an experiment."""

import re

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from minibert import Comparison
from minibert.reports.comparison import RunResult, SettingResult
from minibert.reports.comparison_html import render_comparison
from minibert.reports.significance import compute_p_value

MARKUP = "<script>alert(1)</script>"


def create_run(score, class_name):
    dev = {"accuracy": score, "classes": {class_name: {"f1": score}}, "positive_class": class_name}
    metrics = {"dev": dev, "test": dev | {"accuracy": 1 - score}}
    history = [{"epoch": 1, "loss": 1.0}, {"epoch": 1, "seconds": score, "dev": {"accuracy": score, "loss": 1.0}}]
    return RunResult("run", metrics, {"train s": 2.0, "peak MB": 300, "CPU %": 99}, history)


def create_comparison(scores_by_name, class_name="好评", **options):
    settings = [
        SettingResult(name, [create_run(score, class_name) for score in scores])
        for name, scores in scores_by_name.items()
    ]
    return Comparison(settings=settings, seeds=range(len(settings[0].runs)), metric="accuracy", **options)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100)), min_size=2, max_size=30))
def test_p_value_matches_scipy(rows):
    first, second = np.array(rows).T / 100
    assume(np.ptp(first) or np.ptp(second))
    expected = pytest.importorskip("scipy.stats").ttest_ind(first, second).pvalue
    assert compute_p_value(first.tolist(), second.tolist()) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("second", "expected"), [([0.5, 0.5], 1), ([0.6, 0.6], 0)])
def test_p_value_without_variance(second, expected):
    assert compute_p_value([0.5, 0.5], second) == expected


def test_winner_has_best_dev_mean_not_best_seed_or_test_score():
    assert create_comparison({"outlier": [0.9, 0.5, 0.5], "stable": [0.7, 0.7, 0.7]}).winner == "stable"


def test_winner_has_lowest_mean_if_lower_is_better():
    assert create_comparison({"high": [0.9], "low": [0.2]}, is_lower_better=True).winner == "low"


@given(st.lists(st.floats(0, 1), min_size=2, max_size=6))
def test_mean_and_deviation_match_numpy(scores):
    results = create_comparison({"a": scores}).to_dict()
    assert results["runs"]["a"]["dev accuracy"] == pytest.approx(np.mean(scores))
    assert results["standard_deviations"]["a"]["dev accuracy"] == pytest.approx(np.std(scores, ddof=1))


@pytest.mark.parametrize(
    ("scores", "pattern"),
    [
        ({"a": [0.8, 0.9], "b": [0.79, 0.89], "c": [0.1, 0.11]}, r"within the noise.*: b\n"),
        ({"a": [0.8, 0.81], "c": [0.1, 0.11]}, "exceeds the noise"),
        ({"a": [0.8], "c": [0.1]}, "With one seed"),
    ],
)
def test_text_says_whether_lead_is_within_noise(scores, pattern):
    assert re.search(pattern, str(create_comparison(scores)))


def test_markdown_table_has_scores_time_and_memory_and_escapes_name():
    header, _, row = create_comparison({"a|*b*<i>": [0.7, 0.9]}).to_markdown().splitlines()[:3]
    assert header == "| setting | dev accuracy | test accuracy | train s | peak MB |"
    assert row == r"| **a\|\*b\*\<i\>** | 0.8000 ± 0.1414 | 0.2000 ± 0.1414 | 2.0 | 300 |"


def test_latex_table_escapes_name_and_keeps_notes_in_comments():
    latex = create_comparison({"a_b&\\x%\n{": [0.7, 0.9]}).to_latex()
    comments, _, table = latex.partition(r"\begin{tabular}{lrrrr}")
    assert r"\textbf{a\_b\&\textbackslash{}x\% \{} & 0.8000 $\pm$ 0.1414 & " in table
    assert all(line.startswith("% ") for line in comments.splitlines())


def test_html_escapes_names_and_has_curve_for_each_setting_and_seed():
    pytest.importorskip("matplotlib")
    html = render_comparison(create_comparison({MARKUP: [0.7, 0.9], "b": [0.1, 0.2]}, class_name=MARKUP))
    assert "seconds (logarithmic)" in html  # the longest run takes 9 times as long as the shortest
    assert "<script" not in html
    assert len(set(re.findall(r'id="curve-[\d-]+"', html))) == 2 * 4 * 3  # settings, plots, and seeds with their mean


def test_html_without_matplotlib_has_tables(monkeypatch):
    monkeypatch.setattr("minibert.reports.comparison_html.find_spec", lambda _: None)
    html = render_comparison(create_comparison({"a": [0.7]}))
    assert "好评</th>" in html
    assert "install matplotlib" in html
