"""Tag schemes, text segmentation, and training and evaluating a Tagger."""

import json
import random

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minibert import BertForTokenClassification, Tagger, read_conll
from minibert.data import segmentation
from minibert.tasks.tagging.tag_schemes import TagScheme
from tests.support.helpers import TINY, TOY, download_model, generate_reviews, parse_json_lines, run_cli
from tests.support.training import read_metrics

OPTIONS = {"lr": 2e-3, "dropout": 0, "device": "cpu", "quiet": True, "dev_share": 0}


@pytest.mark.parametrize(
    ("tags", "entity_type"),
    [
        ("O B I I B", "ENTITY"),
        ("O B M E S", "ENTITY"),
        ("O P-B P-I P-I P-B", "P"),
        ("O P_B P_M P_E P_S", "P"),
        ("- B-P I-P I-P B-P", "P"),
        ("o b-P i-P l-P u-P", "P"),
        ("_ B_P I_P I_P B_P", "P"),
    ],
)
def test_tag_scheme_decodes_spans_in_each_notation(tags, entity_type):
    assert TagScheme.from_tags(tags.split()).find_spans(tags.split()) == [(entity_type, 1, 4), (entity_type, 4, 5)]


def test_tag_scheme_merges_consecutive_unprefixed_entity_tags():
    assert TagScheme.from_tags(["O", "PER"]).find_spans(["PER", "PER", "O"]) == [("PER", 0, 2)]


@pytest.mark.parametrize("tags", [["DT", "NN", "-LRB-", "-"], list("NOS^VLMAE")])
def test_part_of_speech_tags_are_word_level(tags):
    assert TagScheme.from_tags(tags).is_word_level


def test_select_segmentation_depends_on_training_words():
    assert segmentation.select_segmentation([list("他买了iPhone 12")]) == "characters"
    assert segmentation.select_segmentation([[*"他在北京的公司里做了", "2008", *"个新的产品"]]) is None
    assert segmentation.select_segmentation([["I", "met", "a", "cat"]]) is None
    assert segmentation.select_segmentation([["あに", "は", "カレー", "を", "かう"]]) == "syllables"


def test_syllable_segmentation_splits_kana():
    assert segmentation.segment_text("カレーを2つ at 東京", "syllables").split() == [*"カレーを2つ", "at", "東京"]


@given(st.text("a1 é\u0301カー中\n👩\u200d"), st.sampled_from([None, "characters", "syllables"]))
def test_segmented_characters_map_to_original_offsets(text, mode):
    pairs = zip(segmentation.segment_text(text, mode), segmentation.get_original_offsets(text, mode), strict=True)
    actual = [(character, offset) for character, offset in pairs if character != " "]
    assert actual == [(character, offset) for offset, character in enumerate(text) if character != " "]


def create_stub_tagger(predicted_tags, labels, tokenizer):
    """Create a Tagger whose `tag_words` returns `predicted_tags`."""
    model = BertForTokenClassification.from_pretrained(TOY)
    model.config.id2label = dict(enumerate(labels))
    tagger = Tagger(model, tokenizer)
    tagger.tag_words = lambda _: predicted_tags
    return tagger


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tag_format", ["{}-{}", "{1}-{0}", "{}"])
@pytest.mark.parametrize("prefixes", ["I", "BI", "IE", "BIES", "BILU"])
@settings(max_examples=15)
@given(seed=st.integers(0, 10**6))
def test_entity_metrics_match_seqeval(tokenizer, tag_format, prefixes, seed):
    seqeval = pytest.importorskip("seqeval.metrics")
    generator = random.Random(seed)
    entity_types = ("PER", "LOC-CITY")
    entity_tags = [tag_format.format(prefix, entity_type) for prefix in prefixes for entity_type in entity_types]
    labels = ["O", *dict.fromkeys(entity_tags)]
    lengths = [generator.randint(1, 12) for _ in range(8)]
    true_tags = [generator.choices(labels, k=length) for length in lengths]
    predicted_tags = [
        [generator.choice(labels) if generator.random() < 0.2 else tag for tag in tags] for tags in true_tags
    ]
    actual = create_stub_tagger(predicted_tags, labels, tokenizer).evaluate([(tags, tags) for tags in true_tags])

    # seqeval reads L and U only in its strict mode, which drops entities that are not well formed.
    aliases = {
        tag_format.format(prefix, entity_type): tag_format.format(alias, entity_type)
        for prefix, alias in ("LE", "US")
        for entity_type in entity_types
    }

    def convert_to_bioes(sentences):
        return [[aliases.get(tag, tag) for tag in tags] for tags in sentences]

    report = seqeval.classification_report(
        convert_to_bioes(true_tags), convert_to_bioes(predicted_tags), suffix=tag_format == "{1}-{0}", output_dict=True
    )
    for name, scores in {"micro avg": actual, **actual["classes"]}.items():
        expected = report[name.replace("ENTITY", "_")]
        assert scores["precision"] == pytest.approx(expected["precision"])
        assert scores["recall"] == pytest.approx(expected["recall"])
        assert scores["f1"] == pytest.approx(expected["f1-score"])


def test_class_label_dataset_is_read_as_tag_names(tmp_path):
    datasets = pytest.importorskip("datasets")
    sentences = [(["Anna", "left"], ["B-PER", "O"])]
    dataset = datasets.Dataset.from_dict({"tokens": [["Anna", "left"]], "ner_tags": [[1, 0]]})
    dataset = dataset.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=["O", "B-PER"])))
    dataset.to_parquet(tmp_path / "a.parquet")
    assert read_conll(tmp_path / "a.parquet") == sentences
    tagger = Tagger.fit(dataset, TOY, max_steps=1, **OPTIONS)
    assert tagger.evaluate(dataset) == tagger.evaluate(pd.DataFrame(sentences, columns=["tokens", "tags"]))


def test_evaluate_raises_for_integer_tags():
    with pytest.raises(ValueError, match=r"tags.*(numbers|integers|numeric)"):
        Tagger.load(TOY).evaluate(pd.DataFrame({"tokens": [["a"]], "tags": [[1]]}))


def test_word_level_tags_are_predicted_and_scored_per_word():
    words = ["the", "cat", "dog", "cat's", "was"]
    tags = ["DT", "NN", "NN", "NN", "VB"]
    sentences = [(words[start:], tags[start:]) for start in range(4)] * 8
    tagger = Tagger.fit(sentences, TOY, dev=sentences, batch_size=4, epochs=20, **OPTIONS)
    assert [(entity.text, entity.label) for entity in tagger.tag(" ".join(words))] == list(
        zip(words, tags, strict=True)
    )
    metrics = tagger.evaluate([(words, ["DT", "NN", "VB", "NN", "VB"])])
    assert metrics["accuracy"] == 0.8
    assert metrics["classes"]["NN"]["support"] == 2


@pytest.mark.live
def test_character_level_tagger_finds_same_entities_in_raw_text(tmp_path):
    generator = random.Random(0)

    def generate_sentence():
        segments = [
            ("他的", "O"),
            (f"555 {generator.randrange(999)}", "TEL"),
            ("和 ", "O"),
            (f"b{generator.randrange(99)}", "CAR"),
            ("的", "O"),
            (f"{generator.randrange(99)}年", "O"),
        ]
        tags = []
        for text, label in segments:
            tags += ["O"] * len(text) if label == "O" else [f"B-{label}"] + [f"I-{label}"] * (len(text) - 1)
        return list("".join(text for text, _ in segments)), tags

    sentences = [generate_sentence() for _ in range(120)]
    test = sentences[:20]
    Tagger.fit(sentences[20:], download_model(TINY), epochs=5, batch_size=8, **OPTIONS).save(tmp_path)
    tagger = Tagger.load(tmp_path)
    assert tagger.evaluate(test)["f1"] == 1
    assert tagger.tag_words([test[0][0]]) == [test[0][1]]
    for (words, tags), entities in zip(test, tagger.tag(["".join(words) for words, _ in test]), strict=True):
        assert [(entity.label, entity.start, entity.end) for entity in entities] == TagScheme.from_tags(
            tags
        ).find_spans(tags)
        assert entities[0].text == "".join(words[2 : entities[0].end])


def test_train_command_skips_test_file_without_tags(write_file, tmp_path, capsys, caplog):
    write_file("train.data", "a B-X\nb O\n")
    write_file("test.data", "a\nb\n")
    arguments = ["--task", "tagging", "--data", tmp_path, "--model", TOY, "--max-steps", 1, "--out", tmp_path / "run"]
    assert run_cli(capsys, "train", *arguments)[0] == 0
    assert "test" not in read_metrics(tmp_path / "run")
    assert "test.data" in caplog.text


@pytest.mark.slow
def test_tagger_trains_from_conll_and_tags_long_texts(write_file, tmp_path, capsys):
    generator = random.Random(0)

    def create_conll_lines(word):
        if word == "film":
            return generator.choice(["cat", "@cat"]) + "\tB-Y\n"
        return "Unable\tB-X\ndog\tI-X\n" if word == "dog" else "the\tO\n"

    sentences = ["".join(map(create_conll_lines, text.split())) for text in generate_reviews(360)[0]]
    train_path = write_file("train.conll", "\n".join(sentences[:300]))
    test_path = write_file("test.conll", "\n".join(sentences[300:]))
    directory = tmp_path / "run"
    arguments = ["--task", "tagging", "--train", train_path, "--epochs", 20, "--max-length", 14, "--out", directory]
    arguments += ["--model", TOY, "--lr", "5e-3", "--dropout", 0, "--device", "cpu", "--quiet"]
    assert run_cli(capsys, "train", *arguments)[0] == 0
    _, output, _ = run_cli(capsys, "evaluate", directory, test_path, "--format", "json")
    assert json.loads(output)["f1"] > 0.9

    text = "the  UNÁBLE dog the the " * 40
    actual = [(entity.label, entity.text, entity.start) for entity in Tagger.load(directory).tag(text)]
    assert actual == [("X", "UNÁBLE dog", 5 + 24 * index) for index in range(40)]
    _, output, _ = run_cli(capsys, "tag", directory, "--text", text, "--text", "")
    assert [len(record["entities"]) for record in parse_json_lines(output)] == [40, 0]
