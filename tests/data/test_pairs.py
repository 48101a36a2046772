"""Reading pairs of texts, with hard negatives or scores."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minibert import read_examples
from minibert.data.pairs import TextPair, read_evaluation_pairs, read_pairs
from minibert.options import FileOptions

PLAIN = [TextPair("a cat", "it purrs"), TextPair("a dog", "it barks")]
WITH_NEGATIVES = [TextPair("a cat", "it purrs", ("it flies",)), TextPair("a dog", "it barks")]
SCORED = [TextPair("a cat", "it purrs", score=4.5), TextPair("a dog", "it barks", score=0.0)]


def read_csv(tmp_path, content, **options):
    path = tmp_path / "pairs.csv"
    path.write_text(content.replace("|", "\n"))
    return read_pairs(path, options=FileOptions(**options))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a cat,it purrs|a dog,it barks", PLAIN),
        ("Answer,Question|it purrs,a cat||it barks,a dog", PLAIN),
        ("query_id,query,reply,category|1,a cat,it purrs,pets|2,a dog,it barks,pets", PLAIN),
        ("query,passage,url,author|a cat,it purrs,x.org,Ada|a dog,it barks,y.org,Bob", PLAIN),
        ("a cat,it purrs,it flies|a dog,it barks,", WITH_NEGATIVES),
        ("negative_1,anchor,positive,negative_2|,a cat,it purrs,it flies|,a dog,it barks,", WITH_NEGATIVES),
        ("question,answer,wrong answer|a cat,it purrs,it flies|a dog,it barks,", WITH_NEGATIVES),
        ("a cat,it purrs,4.5|a dog,it barks,0", SCORED),
        ("year,sentence1,sentence2,score|2012,a cat,it purrs,4.5|2013,a dog,it barks,false", SCORED),
    ],
)
def test_columns_are_selected_by_name_or_position(content, expected, tmp_path):
    assert read_csv(tmp_path, content) == expected


def test_explicit_columns_override_names_and_ignore_unknown_columns(tmp_path):
    content = "x,y,z,w|it purrs,a cat,4.5,one|it barks,a dog,0,two"
    assert read_csv(tmp_path, content, text_column="y", pair_column="x") == PLAIN
    assert read_csv(tmp_path, content, text_column="y", pair_column="x", label_column="z") == SCORED


def test_third_column_with_unknown_name_is_reported(tmp_path, caplog):
    read_csv(tmp_path, "query,passage,other|a cat,it purrs,it flies")
    assert "hard negatives are column 'other'" in caplog.text


def test_rows_without_score_are_counted_and_left_out(tmp_path, caplog):
    content = "query,passage,score|a cat,it purrs,4.5|a,b,|c,d,#N/A|e,f,-1|a dog,it barks,0"
    assert read_csv(tmp_path, content, missing_label=-1) == SCORED
    assert "3 of 5 rows have no score" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("query,passage", r"pairs\.csv: it has no rows"),
        ("a cat purrs|a dog barks", "no tab, comma or other `delimiter`"),
        ("query,passage|a cat,it purrs|a dog, ", r"pairs\.csv, line 3: the second text is empty"),
        ("query,passage,score|a,b,1|c,d,high", "line 3: the score 'high' is not a number"),
        ("query,passage,score|a,b,1|c,d,1e999", "line 3: the score '1e999' is not a number"),
        ('query,passage,score|a,b,"0,5"', "line 2: .*decimal point"),
        ("query,passage,score|a,b,", "no rows with a score"),
        ("query,passage,negative,score|a,b,c,1", "line 2: it has both a score and a negative"),
        ("query,passage,score,label|a,b,1,0", "choose with `label_column`"),
        ("query,passage,year|a,b,2012", "'year' may be the score"),
        ("text,label|a cat,pet", "name them with `text_column` and `pair_column`"),
        ("1,a cat,it purrs|2,a dog,it barks", "numbers from 1"),
    ],
)
def test_invalid_file_raises_with_location_and_cause(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_csv(tmp_path, content)


def test_python_sequences_tables_and_examples_give_the_same_rows(tmp_path):
    pandas = pytest.importorskip("pandas")
    rows = [("a cat", "it purrs", 4.5), ("a dog", "it barks", 0)]
    frame = pandas.DataFrame(rows, columns=["query", "passage", "score"])
    frame.to_csv(tmp_path / "pairs.csv", index=False)
    pairs = [row[:2] for row in rows]
    assert read_pairs(iter(rows)) == SCORED
    assert read_pairs(SCORED) == SCORED
    assert read_pairs(np.array(pairs), np.array([4.5, 0])) == SCORED
    assert read_pairs(frame) == SCORED
    assert read_pairs(frame[["query", "passage"]], frame["score"]) == SCORED
    assert read_pairs(read_examples(tmp_path / "pairs.csv")) == SCORED


def test_two_rows_are_not_mistaken_for_pairs_and_scores():
    pairs = (("a cat", "it purrs"), ("a dog", "it barks"))
    assert read_evaluation_pairs(pairs, FileOptions()) == PLAIN
    assert read_evaluation_pairs((pairs, [4.5, 0]), FileOptions()) == SCORED


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a cat", "a dog"],), "row 0 is 'a cat', not a pair"),
        (([("a", "b"), ("c", None)],), "row 1: None is not text"),
        (([("a", "b")], [1, 0]), "1 pairs and 2 scores"),
        (([("a", "b", 1)], [1]), "include scores already"),
        (([("a", "b")], "bert-base"), "pass `model` by keyword"),
        (([],), "no rows"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read_pairs(*arguments)


TEXTS = st.text('ab1,;"\t\n é中', min_size=1, max_size=8).filter(str.strip)


@settings(max_examples=30)
@given(st.lists(st.tuples(TEXTS, TEXTS, TEXTS), min_size=1, max_size=5))
def test_triples_survive_csv_and_json_lines(tmp_path, rows):
    names = ("query", "positive", "negative")
    buffer = io.StringIO()
    csv.writer(buffer).writerows([names, *rows])
    (tmp_path / "rows.csv").write_bytes(buffer.getvalue().encode())
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in rows))
    expected = [TextPair(query, passage, (negative,)) for query, passage, negative in rows]
    assert read_pairs(tmp_path / "rows.csv", options=FileOptions(input_format="csv")) == expected
    assert read_pairs(tmp_path / "rows.jsonl") == expected
