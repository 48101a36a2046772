"""Classes, missing labels, and the encoding of labels as targets."""

import json

import numpy as np
import pandas as pd
import pytest

from minibert import Examples, read_examples
from minibert.data.examples import convert_to_examples
from minibert.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelSpace
from tests.data.helpers import encode_labels, infer_label_space


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([1, -1, 1], [-1, 1]),
        (["10", "2", "1"], ["1", "2", "10"]),
        (["财经", "体育 "], ["体育", "财经"]),
        (["007", "7"], ["007", "7"]),
    ],
)
def test_classes_are_sorted_and_keep_their_spelling(labels, classes):
    assert infer_label_space(labels).classes == classes
    assert infer_label_space(labels[::-1]).classes == classes


def test_numeric_class_names_are_distinguished_from_indices(create_file):
    examples = read_examples(
        create_file("a.txt", "".join(f"some text\t{index}\n" for index in (0, 1, 2))),
        create_file("class.txt", "1\n2\n3"),
    )
    assert LabelSpace.from_examples(examples).encode(examples).tolist() == [0, 1, 2]
    table = convert_to_examples(["a", "b", "c"], pd.DataFrame(np.eye(3), columns=[1, 2, 0]))
    assert (LabelSpace.from_examples(table).encode(table)[:] == np.eye(3)).all()
    with pytest.raises(ValueError, match="class names or class indices"):
        LabelSpace.from_examples(examples).encode(convert_to_examples(["a", "b"], [1, 2]))


def test_class_count_is_limited():
    with pytest.raises(ValueError, match="50,001 classes"):
        infer_label_space(range(50_001), SINGLE_LABEL)


MULTI_HOT_ROWS = [[0, 1, 0], [0, 1, 1], [0, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    "serialize",
    [list, tuple, np.array, str, lambda row: str(tuple(row)), lambda row: str(np.array(row, float)),
     lambda row: str(list(np.array(row))), lambda row: json.dumps(list(map(bool, row))),
     lambda row: ",".join(map(str, row)), lambda row: " ".join(map(str, row))],
)  # fmt: skip
def test_multi_hot_labels_give_one_class_per_position(serialize):
    labels = list(map(serialize, MULTI_HOT_ROWS))
    for task in (None, MULTI_LABEL):
        assert encode_labels(convert_to_examples([""] * 5, [*labels, None]), task) == (
            LabelSpace(MULTI_LABEL, [0, 1, 2]),
            MULTI_HOT_ROWS,
        )
    with pytest.raises(ValueError, match="row 4: the label has 2 zeros and ones"):
        infer_label_space([*labels, serialize([1, 1])], MULTI_LABEL)
    with pytest.raises(ValueError, match="3 zeros and ones for 2 classes"):
        LabelSpace(MULTI_LABEL, ["a", "b"]).encode(convert_to_examples([""] * 4, labels))


def test_class_index_lists_are_not_multi_hot():
    assert encode_labels(convert_to_examples([""] * 3, [[0], [0, 1], [1]]))[1] == [[1, 0], [1, 1], [0, 1]]


@pytest.mark.parametrize("missing", ["", " ", "#N/A", None, float("nan"), pd.NA])
@pytest.mark.parametrize(("labels", "targets"), [(["b", "a"], [1, 0]), ([["a"], ["b"]], [[1, 0], [0, 1]])])
def test_unlabelled_rows_are_dropped_and_counted(missing, labels, targets, caplog):
    assert encode_labels(convert_to_examples([""] * 3, [labels[0], missing, labels[1]]))[1] == targets
    assert "1 of 3 rows have no label" in caplog.text


def test_empty_cell_among_joined_labels_means_no_class():
    examples = convert_to_examples([""] * 6, ["a", "b", "a,b", "", None, "#N/A"])
    assert encode_labels(examples)[1] == [[1, 0], [0, 1], [1, 1], [0, 0], [0, 0]]


def test_regression_raises_for_total_row():
    with pytest.raises(ValueError, match="row 20: the label 95 is the sum"):
        infer_label_space([*np.arange(20) / 2, 95])


def test_minus_one_is_class_or_missing_label(create_file):
    assert infer_label_space(["+1", "-1", "1", "1.0"]).classes == ["-1", "+1"]
    assert infer_label_space([-1, 0, 1]).classes == [-1, 0, 1]
    path = create_file("a.csv", "text,label\n" + "a,0\nb,1\nc,2\n" * 30 + "d,-1\n")
    with pytest.raises(ValueError, match=r"line 92: the label '-1' is rare.*`missing_label=-1`.*`task="):
        LabelSpace.from_examples(read_examples(path))
    assert len(LabelSpace.from_examples(read_examples(path), SINGLE_LABEL).classes) == 4
    label_space, targets = encode_labels(read_examples(path, missing_label=-1))
    assert label_space.classes == ["0", "1", "2"]
    assert len(targets) == 90
    assert len(label_space.select_labelled(read_examples(path))) == 90
    label_space = LabelSpace(REGRESSION, ["value"])
    assert len(label_space.select_labelled(convert_to_examples(["", ""], [-1, 0.5]))) == 2
    assert len(label_space.select_labelled(convert_to_examples(["", ""], [-1, -1.0]))) == 0


@pytest.mark.parametrize(
    "examples", [Examples(["a"] * 2, [0, 1], class_names=["yes", "no"]), Examples(["a"] * 2, ["yes", "no"])]
)
def test_unknown_label_error_lists_both_sets_of_classes(examples):
    with pytest.raises(ValueError, match=r"label 'yes' is not .*\(NO, YES\).*data are \((yes, no|no, yes)\)"):
        LabelSpace(SINGLE_LABEL, ["NO", "YES"]).encode(examples)
