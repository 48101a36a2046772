"""Format detection, and the rows that each text format yields."""

import json

import pytest

from minibert import read_examples
from tests.data.helpers import CSV, LABELS, TEXTS, encode_labels, read_prediction_texts
from tests.support.helpers import parse_json_lines, run_cli

HEADERLESS_TSV = "".join(f"{text}\t{label}\n" for text, label in zip(TEXTS, LABELS, strict=True))
JSONL = "".join(
    json.dumps({"id": 1, "Text": text, "label": label}) + "\n" for text, label in zip(TEXTS, LABELS, strict=True)
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", "\n\n" + CSV.replace("\n", "\n\n,\n")),
        ("a.csv", CSV.replace("text,label", " Text , LABEL ").replace(",pos", ", pos ")),
        ("a.csv", "Reviews, May\nExported on Monday,\n\n" + CSV),
        (
            "a.csv",
            "sep=;\n"
            + CSV.replace('"good, really"', "good, really")
            .replace(",pos", ";pos")
            .replace(",neg", ";neg")
            .replace(",label", ";label"),
        ),
        ("a.csv", CSV.replace("\n", ",,\n")),
        ("a.csv", CSV.replace("text,label", "text,polarity")),
        ("a.csv", CSV.removeprefix("text,label\n")),
        ("a.tsv", "sentence\tlabel\n" + HEADERLESS_TSV),
        ("a.tsv", "text\tlabel\n" + HEADERLESS_TSV.replace('a "bad" film', '"a ""bad"" film"')),
        ("a.txt", HEADERLESS_TSV),
        ("a.txt", "".join(f"{label}\t{text}\n" for text, label in zip(TEXTS, LABELS, strict=True))),
        ("a.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
    ],
)
def test_format_variants_give_same_rows(create_file, name, content):
    examples = read_examples(create_file(name, content))
    assert examples.texts == TEXTS
    assert list(filter(None, read_prediction_texts(examples.path))) == TEXTS
    assert [label.strip() for label in examples.labels] == LABELS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,category,topic\na,b,c\n", "both match: choose with `label_column`"),
        ("a.csv", "text,foo,bar\na,b,c\n", "`label_column`"),
        ("a.csv", "foo,bar\n" + "some long words,x\nother long words,y\n" * 3, "may be a header.*`header=False`"),
        ("a.csv", "text,label\none, two,x\nb,y\n", "line 2: 3 columns where 2"),
        ("a.csv", 'text,label\na,x\n"open,y\nb,x\n', "line 3: a quote is not closed"),
        ("a.csv", "a b,c;1\nd e,f;2\n", "`delimiter`"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": ["b"], "label": 1}\n', "line 2: the text is .*not a string"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"txet": "b"}\n', "line 2: it has no 'text'"),
        ("a.json", '[{"text": "a", "label": 1},\n"b"]', "record 2: each row must be a JSON object"),
        ("a.json", '[{"text": "a", "label": 1},\n{"text" 1}]', "line 2: not valid JSON"),
        (
            "a.csv",
            "text,queue,is_vip,is_late\na,x,0,1\nb,x,1,1\n",
            "`label_column`. Its columns are text, queue, is_vip",
        ),
        ("a.csv", "text,quality,price,speed\na,1,0,1\nb,0,1,1\n", "'quality' or all of quality,price,speed"),
        ("a.csv", "text,toxic,rude\n" + "a,1,0\n" * 3000 + "b,1,\n", "line 3002: .*'rude' has ''"),
        ("a.csv.gz", "text,label\n", "invalid or truncated gzip file"),
        ("a.parquet", "text,label\n", "invalid or truncated Parquet file"),
        ("a.csv", "id,date,label\n1,2026-01-11,x\n", "which column contains the text"),
        ("a.csv", "text,label\n,x\n,y\n", "all its texts are empty"),
        ("a.tsv", "May\none two\t1\nthree four\t0\n", "line 1: 1 columns where 2.*remove a title"),
        ("a.xls", "", "Save the table as .xlsx"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b", \n', "line 2: not valid JSON"),
        ("a.xlsx", "PK", "not an .xlsx workbook"),
    ],
)
def test_invalid_file_error_names_file_and_cause(create_file, name, content, message):
    with pytest.raises(ValueError, match=rf"a\.\w+.*{message}"):
        read_examples(create_file(name, content))


def test_prediction_reads_one_text_per_row(create_file):
    assert read_prediction_texts(create_file("a.txt", "text\n\na, b\nlabel")) == ["text", "", "a, b", "label"]
    assert read_prediction_texts(create_file("a.csv", "id,text\n1,a\n2,\n3,text\n")) == ["a", "", "text"]
    assert read_prediction_texts(create_file("a.csv", 'text\na\n""\ntext\n')) == ["a", "", "text"]
    assert read_prediction_texts(create_file("a.csv", "text\nWell, fine\nok\n")) == ["Well, fine", "ok"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "I loved it, really\nThe food was bad, sadly\n", "`input_format='lines'`"),
        ("a.txt", "good film\tbad\nnice food\tslow\n", "`input_format='lines'`"),
        ("a.csv", "What did you think?\nfine\nbad\n", "`header=True`.*`header=False`"),
        (
            "a.csv",
            'text,label\n"Best,pos\nawful,neg\nis 5",neg\ngood,pos\n',
            "line 2: a quote makes one text of 3 lines",
        ),
    ],
)
def test_prediction_raises_if_text_or_rows_could_be_dropped(create_file, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_prediction_texts(create_file(name, content))


@pytest.mark.parametrize("line", ["{} {}\n", "{}\t{}\n", "{1} {0}\n"])
def test_fasttext_lines_give_texts_and_labels(create_file, line):
    single = read_examples(
        create_file("a.txt", line.format("__label__a", "rye, hot") + "\n" + line.format("__label__b", "x"))
    )
    assert single.texts == ["rye, hot", "x"]
    assert single.labels == ["a", "b"]
    path = create_file("b.train", line.format("__label__a __label__b", "rye") + line.format("__label__b", "x"))
    assert encode_labels(read_examples(path))[1] == [[1, 1], [0, 1]]
    assert read_prediction_texts(path) == ["rye", "x"]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "text\ngood\n\nbad\n\n", ["good", "", "bad"]),
        ("a.csv", "id,text\r\r\n1,good\r\r\n2,bad\r\r\n", ["good", "bad"]),
        ("a.csv", "id,text\n1,good\n\n,\n2,bad", ["good", "", "", "bad"]),
        ("a.csv", "Customer feedback\ngood\nfine\n", ["good", "fine"]),
        ("a.csv", "评论内容\n很好\n很差\n", ["很好", "很差"]),
        ("a.csv", "It was good.\nfine\n", ["It was good.", "fine"]),
        ("a.csv", 'id, text\n1, "a, b"\n2, c\n', ["a, b", "c"]),
        ("a.txt", "id,text\n1,good\n", ["good"]),
        ("a.txt", "nice review\tpos\nawful\tneg\nnice\tpos\nbad\tneg\n", ["nice review", "awful", "nice", "bad"]),
        ("a.tsv", 'id\ttext\n1\t"Error\n\tat a\n\tat b"\n', ["Error\n\tat a\n\tat b"]),
        ("a.tsv", "text\n" + "a\n" * 2100 + '"b\nc"\n"d"""\n', ["a"] * 2100 + ["b\nc", 'd"']),
        ("a.json", '[\n{"text": "a"},\n{"text": null}]', ["a", ""]),
    ],
    ids=range(12),
)  # fmt: skip
def test_prediction_preserves_row_count(create_file, name, content, texts):
    assert read_prediction_texts(create_file(name, content)) == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "No comment\nToo slow\n", "may be a header"),
        ("a.csv", "没有评论\n很好\n", "may be a header"),
        ("a.tsv", "text\tid\nfirst\t1\textra\nb\t2\nc\t3\n", "line 2: 3 columns where 2"),
        (
            "a.jsonl",
            "".join(f'{{"text": "a", "k{index}": 1}}\n' for index in range(1500)),
            "line 1000: .*over 1,000 keys",
        ),
    ],
    ids=range(4),
)
def test_prediction_raises_if_cells_could_be_misaligned(create_file, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_prediction_texts(create_file(name, content))


def test_predict_reports_row_numbers_and_text_column(model_directory, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("title,said\nx,good\n\ny,bad\n,\n")
    _, output, error = run_cli(capsys, "predict", model_directory, tmp_path / "a.csv")
    assert [(record["row"], record["text"]) for record in parse_json_lines(output)] == [
        (1, "good"),
        (2, ""),
        (3, "bad"),
    ]
    assert "text 'said'" in error
