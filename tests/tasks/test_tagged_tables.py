"""Tagged words in tables, and entities as character spans."""

import json

import numpy as np
import pandas as pd
import pytest

from minibert import Entity, Tagger, read_conll
from minibert.tasks.tagging.conll import convert_to_sentences
from minibert.tasks.tagging.tag_schemes import TagScheme
from tests.support.helpers import TOY, run_cli

SENTENCES = [(["Ada", "King", ","], ["B-PER", "I-PER", "O"]), (["NA", '"'], ["B-LOC", "O"])]
TEXT = "Ada King left Rome."
TAGGED_TEXT = (["Ada", "King", "left", "Rome", "."], ["B-PER", "I-PER", "O", "B-LOC", "O"])
SPANS = [(0, 8, "PER"), (14, 18, "LOC")]


def write_frame(path, columns, header=True):
    frame = pd.DataFrame(columns)
    if path.suffix == ".xlsx":
        frame.to_excel(path, index=False, header=header)
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_csv(path, index=False, header=header, sep="\t" if path.suffix == ".tsv" else ",")
    return path


def write_records(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet", ".jsonl"])
@pytest.mark.parametrize(
    "id_columns",
    [
        {"sentence_id": [7, 7, 7, 9, 9]},
        {"Sentence #": ["Sentence: 1", None, None, "Sentence: 2", None]},
        {"doc_id": list("aaabb"), "sent_id": [0] * 5},
        {"id": [1, 2, 3, 1, 2]},
        {"id": list("aaabb")},
    ],
)
def test_word_rows_are_grouped_by_id(tmp_path, suffix, id_columns):
    columns = {"Word": SENTENCES[0][0] + SENTENCES[1][0], "Tag": SENTENCES[0][1] + SENTENCES[1][1]}
    assert read_conll(write_frame(tmp_path / f"a{suffix}", id_columns | columns)) == SENTENCES


@pytest.mark.parametrize("header", ["", "word,tag\n", "Export of May\n\ntoken,ner\n"])
@pytest.mark.parametrize("separator", ["\n", ",\n"])
def test_word_rows_are_grouped_by_blank_rows(tmp_path, header, separator):
    (tmp_path / "a.csv").write_text(f'{header}Ada,B-PER\nKing,I-PER\n",",O\n{separator}NA,B-LOC\n"""",O\n')
    assert read_conll(tmp_path / "a.csv") == SENTENCES


def test_first_column_of_other_tags_is_not_a_sentence_id(tmp_path):
    (tmp_path / "a.csv").write_text("chunk,word,tag\nNP,a,O\nNP,b,B-X\nVP,c,O\nNP,d,O\n")
    assert read_conll(tmp_path / "a.csv") == [(list("abcd"), ["O", "B-X", "O", "O"])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,entities\na,[]\nb\n", "line 3: the row ends before the column 'entities'"),
        ("word,tag\na,O\nb\n", "line 3: it needs both 'word' and 'tag'"),
        ("word,tag\n,O\n,B-X\n", "it has no words"),
    ],
)
def test_incomplete_rows_are_an_error(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        read_conll(tmp_path / "a.csv")


def test_unknown_column_names_require_options(tmp_path):
    path = write_frame(tmp_path / "a.csv", {"Wort": SENTENCES[0][0], "Klasse": SENTENCES[0][1]})
    with pytest.raises(ValueError, match="`text_column` and `label_column`"):
        read_conll(path)
    assert read_conll(path, text_column="Wort", label_column="Klasse") == SENTENCES[:1]


@pytest.mark.parametrize("serialize", [json.dumps, str, lambda items: str(np.array(items)), " ".join])
def test_lists_in_csv_cells_are_parsed(tmp_path, serialize):
    columns = {
        "tokens": [serialize(words) for words, _ in SENTENCES],
        "tags": [serialize(tags) for _, tags in SENTENCES],
    }
    assert read_conll(write_frame(tmp_path / "a.csv", columns)) == SENTENCES


@pytest.mark.parametrize(
    "annotation",
    [
        {"label": SPANS},
        {"entities": [{"start_offset": start, "end_offset": end, "label": label} for start, end, label in SPANS]},
        {"spans": [{"start": start, "end": end, "labels": [label]} for start, end, label in SPANS], "tokens": [{}]},
        {"label": {"PER": {"Ada King": [[0, 7]]}, "LOC": {"Rome": [[14, 17]]}}},
        {"entities": [{"text": "Rome", "label": "LOC"}, [0, 9, "PER"], [0, 8, "PER"]], "label": "news"},
        {"entities": SPANS, "label": ["news"]},
    ],
)
def test_span_layouts_give_bio_tags(tmp_path, annotation):
    assert read_conll(write_records(tmp_path / "a.jsonl", {"text": TEXT} | annotation)) == [TAGGED_TEXT]


def test_spans_are_accepted_in_python():
    entities = [Entity(label, TEXT[start:end], start, end, 1.0) for start, end, label in SPANS]
    assert convert_to_sentences([(TEXT, entities), (TEXT, {"entities": SPANS})]) == [TAGGED_TEXT] * 2
    assert convert_to_sentences(pd.DataFrame({"text": [TEXT], "entities": [SPANS]})) == [TAGGED_TEXT]


@pytest.mark.parametrize(
    ("text", "end", "words"), [("北京2008年", 2, ["北", "京", "2008", "年"]), ("서울에 12", 2, list("서울에12"))]
)
def test_unspaced_scripts_are_split_into_characters(text, end, words):
    assert convert_to_sentences([(text, [(0, end, "LOC")])]) == [(words, ["B-LOC", "I-LOC"] + ["O"] * (len(words) - 2))]


@pytest.mark.parametrize(
    ("entities", "message"),
    [
        ([[0, 8, "PER"], [4, 13, "ORG"]], "overlap"),
        ([[14, 40, "LOC"]], "exceeds its 19 characters"),
        ([[-5, 18, "LOC"]], "offsets from 0, not -5"),
        ([[0, 7, "PER"], [14, 17, "LOC"]], "inside a word.*end is exclusive"),
        ([{"text": "Rome", "start": 9, "end": 13, "label": "LOC"}], "'Rome' is not at 9:13, which is 'left'"),
        ([{"text": "e", "label": "LOC"}], "occurs 2 times"),
        ([[0, 8, 1]], "needs a label"),
        ("PER Ada", "not a JSON list of spans"),
    ],
)
def test_invalid_span_error_names_the_line(tmp_path, entities, message):
    path = write_records(tmp_path / "a.jsonl", {"text": "a", "entities": []}, {"text": TEXT, "entities": entities})
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 2: .*{message}"):
        read_conll(path)


def test_unannotated_texts_are_dropped_and_counted(tmp_path, caplog):
    path = write_records(
        tmp_path / "a.jsonl", {"text": TEXT, "label": SPANS}, {"text": "a"}, {"text": "b", "label": []}
    )
    assert read_conll(path) == [TAGGED_TEXT, (["b"], ["O"])]
    assert "1 of 3" in caplog.text


@pytest.fixture(scope="module")
def tagger_directory(tmp_path_factory):
    rows = [("the cat was good", [(4, 7, "PET")]), ("@dog, a film", [(1, 4, "PET")]), ("a film", [])]
    directory = tmp_path_factory.mktemp("tagger")
    Tagger.fit(rows * 8, TOY, lr=2e-3, epochs=15, batch_size=8, dropout=0, dev_share=0, quiet=True).save(directory)
    return directory


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet", ".jsonl", None])
def test_output_of_tag_command_is_training_data(tagger_directory, tmp_path, capsys, suffix):
    path = write_frame(
        tmp_path / "in.csv", {"id": range(4), "said": ["the cat was good", "@dog, a film", "", "a film"]}
    )
    output_path = tmp_path / f"out{suffix or '.txt'}"
    if suffix:
        run_cli(capsys, "tag", tagger_directory, path, "--out", output_path)
    else:
        output_path.write_text(run_cli(capsys, "tag", tagger_directory, path)[1])
    assert read_conll(output_path) == [
        (["the", "cat", "was", "good"], ["O", "B-PET", "O", "O"]),
        (["@", "dog", ",", "a", "film"], ["O", "B-PET", "O", "O", "O"]),
        (["a", "film"], ["O", "O"]),
    ]
    assert json.loads(run_cli(capsys, "evaluate", tagger_directory, output_path, "--format", "json")[1])["f1"] == 1


@pytest.mark.parametrize("tags", ["PER PER 0 0", "PER PER 0 O", "B-PER I-PER 0 0", "B-PER I-PER 0 O"])
def test_digit_zero_is_the_outside_tag(tags):
    assert TagScheme.from_tags(tags.split()).find_spans(tags.split()) == [("PER", 0, 2)]


def test_digit_zero_among_numeric_tags_is_a_class():
    assert TagScheme.from_tags(["0", "1", "many"]).is_word_level
