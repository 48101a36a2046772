"""The task is inferred from the values of the labels, and ambiguous labels raise ValueError."""

import numpy as np
import pytest

from minibert.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelSpace
from tests.data.helpers import infer_label_space


def test_task_depends_on_values_not_dtype():
    for labels in (
        [0, 1, 2],
        [0.0, 1.0, 2.0],
        ["0", "1.0", "2"],
        np.arange(3, dtype=np.float32),
        ["Arts, Culture", "Sport"],
    ):
        assert infer_label_space(labels).task == SINGLE_LABEL
    assert infer_label_space(np.linspace(0, 5, 30)).task == REGRESSION
    assert infer_label_space([str(index / 7) for index in range(30)]).task == REGRESSION
    assert infer_label_space(["a", "b", "a,b"]).task == MULTI_LABEL
    assert infer_label_space([["a"], [], ["b"]]).task == MULTI_LABEL
    assert infer_label_space(np.eye(3)).task == MULTI_LABEL
    for labels in ([0.5, 1.0, 1.5], ["3", "3,5", "5"], list(range(100))):
        with pytest.raises(ValueError, match="`task='regression'`"):
            infer_label_space(labels)


@pytest.mark.parametrize("joined_label", ["a|b", "a; b", "a，b", "a、b"])
def test_label_separators_give_multi_label_task(joined_label):
    assert infer_label_space(["a", "b", joined_label]) == LabelSpace(MULTI_LABEL, ["a", "b"])
    assert infer_label_space(["['a']", "[]", "['a' 'b']"]) == LabelSpace(MULTI_LABEL, ["a", "b"])


def test_suspicious_label_error_names_row():
    assert infer_label_space(["é", "e\u0301", "ａ", "a"]).classes == ["ａ", "é"]
    for labels in (["pos", "neg", "pos", "POS"], ["pos", "neg", "pos", "pos."], ["0", "1", "0", "unsure"]):
        with pytest.raises(ValueError, match=r"row 3: the label .*`task='classification'`"):
            infer_label_space(labels)
        assert len(infer_label_space(labels, SINGLE_LABEL).classes) == 3


@pytest.mark.parametrize("placeholder", ["-", "--", "?", "N/A", "nan"])
def test_rare_placeholder_label_requires_option(placeholder):
    labels = ["yes", "no"] * 30 + [placeholder] * 2
    with pytest.raises(ValueError, match=r"row 60: .* is rare.*`missing_label=.*`task='classification'`"):
        infer_label_space(labels)
    assert infer_label_space(labels, missing_label=placeholder).classes == ["no", "yes"]
    assert placeholder in infer_label_space(labels, SINGLE_LABEL).classes


def test_frequent_minus_sign_is_a_class():
    assert infer_label_space(["+", "-"] * 10).classes == ["+", "-"]


def test_numerically_equal_class_codes_require_task():
    codes = [f"1.{index}" for index in range(1, 13)]
    with pytest.raises(ValueError, match=r"'1\.1' and '1\.10' may be two classes.*`task='classification'`"):
        infer_label_space(codes)
    assert set(infer_label_space(codes, SINGLE_LABEL).classes) == set(codes)
    assert infer_label_space([*codes, "1.05", "2.750"]).task == REGRESSION


def test_entity_spans_are_not_classes():
    with pytest.raises(ValueError, match=r"row 1: .*`task='tagging'`"):
        infer_label_space([[], [[0, 3, "PER"]], [[1, 2, "LOC"]]])
