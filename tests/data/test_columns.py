"""Header detection, and the selection of the text, pair and label columns."""

import pandas as pd
import pytest

from minibert import read_examples
from minibert.data.examples import convert_to_examples, read_table_inputs
from minibert.data.labels import MULTI_LABEL, LabelSpace
from minibert.data.tables.headers import ColumnRequest
from minibert.options import FileOptions
from tests.data.helpers import encode_labels, read_prediction_texts


def test_options_select_columns_by_name_number_and_list(create_file):
    path = create_file("a.csv", "id,Head Line,b,toxic,rude\n1,x y,z,1,0\n2,u v,w,1,1\n")
    examples = read_examples(path, text_column="head line", pair_column="3", label_column="toxic,rude")
    assert examples.texts == ["x y", "u v"]
    assert examples.pairs == ["z", "w"]
    assert examples.labels == [["toxic"], ["toxic", "rude"]]


def test_binary_columns_give_multi_label_task(create_file):
    path = create_file("a.csv", "id,comment_text,toxic,insult\na0,x,1,1\na1,y,0,0\na2,z,-1,-1\na3,w,TRUE,0\n")
    assert encode_labels(read_examples(path)) == (
        LabelSpace(MULTI_LABEL, ["insult", "toxic"]),
        [[1, 1], [0, 0], [0, 1]],
    )


def test_column_choice_is_logged_and_text_columns_can_be_joined(create_file, caplog):
    path = create_file("a.csv", "title,description,score,stars\nOne,Two,1,5\n,Three,0,4\n")
    assert read_examples(path).columns == ("title", None, "score")
    assert "'title', not 'description'" in caplog.text
    assert "'score', not 'stars'" in caplog.text
    for text_column in ("title,description", ["title", "description"], "1,2"):
        joined = read_examples(path, text_column=text_column)
        assert joined.texts == ["One Two", "Three"]
        assert joined.columns[0] == ["title", "description"]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "Kind,review\nimage,a\ntext,b\nimage,c\n", ["a", "b", "c"]),
        ("a.csv", "Title:,Q3\nCategory:,All\nTicket,Description\n1,a\n2,b\n", ["a", "b"]),
        ("a.csv", "Info,Data\nid,text\n1,a\n", ["a"]),
        ("a.tsv", "how do I pay\tquestion\n" + "a\tbug\nb\tother\nc\tbug\n" * 3, ["how do I pay", *"abc" * 3]),
        ("a.txt", "I paid $1,200\nOver 3,000\nIt costs 2,500\n", ["I paid $1,200", "Over 3,000", "It costs 2,500"]),
        ("a.txt", 'Thanks,great review\n{"a" he said\n', ["Thanks,great review", '{"a" he said']),
    ],
    ids=range(6),
)
def test_column_name_in_data_row_is_not_header(create_file, name, content, texts):
    assert read_prediction_texts(create_file(name, content), ("text", None, "label")) == texts


@pytest.mark.parametrize(
    ("names", "takes_pairs", "options", "expected"),
    [
        (["text", "author"], None, {}, "a"),
        (["author", "text"], None, {}, "b"),
        (["text", "author"], None, {"pair_column": "author"}, ("a", "b")),
        (["hypothesis", "premise"], None, {}, ("b", "a")),
        (["context", "question"], True, {}, ("b", "a")),
        (["left", "right"], True, {}, ("a", "b")),
    ],
)
def test_second_column_is_a_pair_only_if_named_or_required(names, takes_pairs, options, expected):
    frame = pd.DataFrame([["a", "b"]], columns=names)
    assert list(read_table_inputs(frame, FileOptions(**options), ColumnRequest(False, takes_pairs))[0]) == [expected]


def test_two_unknown_columns_require_text_column():
    with pytest.raises(ValueError, match="`text_column`"):
        convert_to_examples(pd.DataFrame({"left": ["a"], "right": ["b"]}), ["x"])
