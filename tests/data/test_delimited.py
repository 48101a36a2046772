"""Quotes in CSV and TSV files never merge, split or drop a row without an error."""

import csv
import gzip
import io
import os
import re
import threading

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minibert import read_examples
from tests.data.helpers import read_prediction_texts

TEXT_PIECES = ["good", "film", " ", '"', '"', ",", ";", "\t", "|"]
LAYOUTS = [("text", "label"), ("label", "text"), ("id", "text", "label"), ("id", "label", "text")]


def write_file(path, content):
    path.write_bytes(content.encode())
    return path


def format_table(writer, rows, delimiter):
    if writer == "join":
        return [delimiter.join(row) + "\n" for row in rows]
    if writer == "pandas":
        return [pd.DataFrame([row]).to_csv(sep=delimiter, index=False, header=False) for row in rows]
    records = []
    for row in rows:
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=delimiter, quoting=getattr(csv, writer)).writerow(row)
        records.append(buffer.getvalue())
    return records


@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize("writer", ["pandas", "QUOTE_MINIMAL", "QUOTE_ALL", "join"])
@settings(max_examples=100)
@given(data=st.data(), layout=st.sampled_from(LAYOUTS))
def test_random_table_is_read_completely_or_error_names_line(tmp_path, writer, delimiter, data, layout):
    pieces = TEXT_PIECES if writer == "join" else [*TEXT_PIECES, "\n", "\n\n"]
    text_strategy = st.lists(st.sampled_from(pieces), min_size=1, max_size=5).map("".join).filter(str.strip)
    if writer == "join":  # a text that is itself a valid quoted cell gives the same bytes as a CSV writer
        text_strategy = text_strategy.filter(lambda text: not re.match(r'".*["\t].*"', text))
    unmatched_quote_strategy = st.sampled_from(['"good film', 'film 55"', "good"])
    texts = ["first", "second", *data.draw(st.lists(text_strategy | unmatched_quote_strategy, min_size=1, max_size=8))]
    labels = [("pos", "neg")[index % 2] for index in range(len(texts))]
    columns = {"id": list(map(str, range(len(texts)))), "text": texts, "label": labels}
    records = format_table(writer, [layout, *zip(*map(columns.get, layout), strict=True)], delimiter)
    for index in data.draw(st.lists(st.integers(1, len(records)), max_size=3)):
        records.insert(index, data.draw(st.sampled_from(["\n", delimiter * (len(layout) - 1) + "\n"])))
    path = write_file(tmp_path / ("a.tsv" if delimiter == "\t" else "a.csv"), "".join(records))
    try:
        examples = read_examples(path)
    except ValueError as error:
        assert re.search(r"a\.[ct]sv, line \d+: ", str(error))
        assert writer == "join" or (delimiter == "\t" and any("\t" in text and "\n" in text for text in texts))
        return
    assert examples.labels == labels
    # After plain joining, some texts are identical to a quoted cell, or to a text with empty cells after it.
    ambiguous_text = re.compile(rf'^".*"|{delimiter}\s*$')
    for actual, expected in zip(examples.texts, texts, strict=True):
        assert actual == expected or (writer == "join" and ambiguous_text.search(expected))


@pytest.mark.parametrize("separator", [None, "", "\t", "extra\ttab\tpos"])
@pytest.mark.parametrize("suffix", [".tsv", ".txt", ".tsv.gz"])
def test_unmatched_quotes_do_not_merge_tsv_rows(tmp_path, separator, suffix):
    lines = [f"text {index}\t{('pos', 'neg')[index % 2]}" for index in range(100)]
    lines[10] = '"Best TV\tpos'
    lines[60] = 'TV 55"\tneg'
    if separator is not None:
        lines.insert(15, separator)
    content = "\n".join(["text\tlabel", *lines]).encode()
    path = tmp_path / f"a{suffix}"
    path.write_bytes(gzip.compress(content) if suffix.endswith(".gz") else content)
    assert read_examples(path).texts == [line.rpartition("\t")[0] for line in lines if line.strip()]


@pytest.mark.parametrize("is_unmatched_first", [True, False])
def test_one_unmatched_quote_makes_all_tsv_quotes_literal(tmp_path, is_unmatched_first):
    texts = ['"a ""b"""', *["plain"] * 2500, 'six " wide'][:: -1 if is_unmatched_first else 1]
    path = write_file(tmp_path / "a.tsv", "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts))
    assert read_examples(path).texts == texts


def test_consistently_quoted_tsv_has_all_quotes_removed(tmp_path):
    path = write_file(tmp_path / "a.tsv", 'text\tlabel\n"a, b"\tx\n"c\td\ne"\ty\n"f ""g"""\tx\n')
    assert read_examples(path).texts == ["a, b", "c\td\ne", 'f "g"']


def test_ambiguous_tsv_quotes_require_input_format(tmp_path):
    path = write_file(tmp_path / "a.tsv", 'text\tlabel\n"a\tx\nb"\ty\n')
    with pytest.raises(ValueError, match=r"line 2: .*`input_format='tsv'`.*`input_format='csv'`"):
        read_examples(path)
    assert read_examples(path, input_format="tsv").texts == ['"a', 'b"']
    assert read_examples(path, input_format="csv").texts == ["a\tx\nb"]


def test_multiline_cell_in_inconsistently_quoted_tsv_is_an_error(tmp_path):
    path = write_file(tmp_path / "a.tsv", 'text\tlabel\n"a\nb"\tx\nsix " wide\ty\n')
    with pytest.raises(ValueError, match=r"line 2: .*not consistently quoted"):
        read_examples(path)
    assert read_examples(path, input_format="csv").texts == ["a\nb", 'six " wide']


@pytest.mark.unix
def test_tsv_from_pipe_is_checked_record_by_record(tmp_path):
    path = tmp_path / "a.tsv"
    os.mkfifo(path)
    content = 'text\tlabel\n"a\nb"\tx\n"c\ty\nd\ty\ne"\ty\n"f"\tx\n'
    threading.Thread(target=write_file, args=(path, content), daemon=True).start()
    assert read_examples(path).texts == ["a\nb", '"c', "d", 'e"', '"f"']


@pytest.mark.parametrize(
    "content",
    [
        'text,label\nfine,pos\n"Best,pos\n\nawful,rare\nok,pos\nis 5",neg\n',
        'label,text\npos,fine\nneg,"Best\npos,is 5"\n',
        'id,label,text\n1,pos,fine\n2,neg,"Best\n3,pos,is 5"\n',
    ],
)
def test_csv_quotes_that_enclose_rows_are_an_error(tmp_path, content):
    with pytest.raises(ValueError, match=r"line 3: a quote makes one text .*`input_format='csv'`"):
        read_examples(write_file(tmp_path / "a.csv", content))


def test_multiline_csv_text_with_commas_is_one_row(tmp_path):
    path = write_file(tmp_path / "a.csv", 'id,text,label\n1,"Hi,\nI paid 1,000\n2, or 3, times",1\n2,ok,0\n')
    assert read_examples(path).texts == ["Hi,\nI paid 1,000\n2, or 3, times", "ok"]


@given(st.lists(st.text('ab ,;"\n\t\'é', min_size=1).filter(lambda text: text == text.strip()), min_size=1, max_size=8),
       st.sampled_from([",", ";", "\t"]), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))  # fmt: skip
def test_csv_writer_output_round_trips(tmp_path, texts, delimiter, quoting):
    path = tmp_path / ("a.tsv" if delimiter == "\t" else "a.csv")
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(
            [("text", "label"), *((text, "x") for text in texts)]
        )
    # In a TSV file, a quoted text with tabs and line endings can be identical to rows with unescaped quotes.
    is_ambiguous = delimiter == "\t" and any("\t" in text and "\n" in text for text in texts)
    assert read_examples(path, input_format="csv" if is_ambiguous else None).texts == texts


def test_unescaped_tsv_quotes_preserve_all_rows(create_file):
    texts = ['"Open quote', "middle", 'close quote"', '"whole"', 'six " wide']
    for count in (3, 5):
        path = create_file("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts[:count]))
        assert read_examples(path).texts == texts[:count]


def test_label_follows_last_tab(create_file):
    assert read_examples(create_file("a.txt", "one two\t0\nthree\tfour\t1\nfive six\t0\n")).texts[1] == "three\tfour"
    with pytest.raises(ValueError, match=r"a\.txt, line 3: there is no tab"):
        read_examples(create_file("a.txt", "one two\t0\n\nthree 1\nfour five\t1\n"))


def test_single_column_tsv_preserves_commas_and_quotes(create_file):
    texts = ["a"] * 2100 + ["b, c; d", '"e" f']
    assert read_prediction_texts(create_file("a.tsv", "\n".join(["text", *texts])), ("text", None, "label")) == texts
