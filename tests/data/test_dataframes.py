"""DataFrames, Arrow tables and Datasets as training and prediction data."""

import gzip

import pandas as pd
import pyarrow as pa
import pytest

from minibert import Classifier, Embedder, read_examples
from tests.data.helpers import FIT_OPTIONS, create_ticket_frame
from tests.support.helpers import TOY, generate_reviews


@pytest.mark.slow
def test_fit_gives_same_weights_for_every_source(model_directory, tmp_path):
    datasets = pytest.importorskip("datasets")
    frame = create_ticket_frame()
    columns = {"text_column": "said", "label_column": "queue"}
    frame.to_csv(tmp_path / "a.csv")
    frame.to_excel(tmp_path / "a.xlsx")
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.json", orient="records", indent=1)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress((tmp_path / "a.csv").read_bytes()))
    files = [read_examples(path, **columns) for path in sorted(tmp_path.iterdir())]
    tables = [pd.read_csv(tmp_path / "a.csv"), pa.table(frame), datasets.Dataset.from_pandas(frame)]
    expected = Classifier.load(model_directory).model.state_dict()
    for source in files + tables:
        classifier = Classifier.fit(source, **columns, **FIT_OPTIONS)
        assert classifier.metadata.columns == ("said", None, "queue")
        assert classifier.labels.classes == ["neg", "pos"]
        assert all(tensor.equal(expected[name]) for name, tensor in classifier.model.state_dict().items())


def test_classifier_selects_training_columns_in_dataframe(model_directory, caplog):
    classifier = Classifier.load(model_directory)
    frame = create_ticket_frame()
    assert classifier.predict(frame) == classifier.predict(frame["said"])
    assert classifier.predict(frame) == list(classifier.stream(frame[["id", "said"]]))
    assert classifier.predict(frame, text_column="title") == classifier.predict(["x"] * 40)
    labelled = frame.dropna()
    assert classifier.evaluate(frame) == classifier.evaluate(labelled["said"], labelled["queue"])
    assert "1 of 40 rows have no label" in caplog.text
    assert Classifier.fit(frame["said"], frame["queue"], **FIT_OPTIONS).predict(frame) == classifier.predict(frame)
    assert classifier.predict(frame[["id", "title"]]) == classifier.predict(["x"] * 40)
    assert "no column 'said', so the text is column 'title'" in caplog.text
    assert (Embedder.load(TOY).embed(frame.drop(columns="said")) == Embedder.load(TOY).embed(["x"] * 40)).all()
    with pytest.raises(ValueError, match=r"`label_column`\. Its columns are id, title, said"):
        classifier.evaluate(frame.drop(columns="queue"))


@pytest.mark.slow
def test_fit_uses_dataset_class_names_and_skips_unlabelled_split(tmp_path, caplog):
    datasets = pytest.importorskip("datasets")
    texts, labels = generate_reviews(40)
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["pos", "neg"])})
    train = datasets.Dataset.from_dict(
        {"text": texts, "label": [-1] + [int(label == "neg") for label in labels[1:]]}, features
    )
    classifier = Classifier.fit(train.shuffle(0), dev=train, test=train.select([0]), **FIT_OPTIONS)
    assert classifier.labels.classes == ["pos", "neg"]
    assert "no score" in caplog.text
    assert "test" not in classifier.metrics
    train.to_parquet(tmp_path / "a.parquet")
    expected = classifier.evaluate(texts[1:], labels[1:])
    assert classifier.evaluate(train) == expected
    assert classifier.evaluate(read_examples(tmp_path / "a.parquet")) == expected
    assert classifier.predict(train.select([3, 1])) == classifier.predict([texts[3], texts[1]])
    with pytest.raises(TypeError, match=r"dataset\['train'\]"):
        Classifier.fit(datasets.DatasetDict(train=train))
