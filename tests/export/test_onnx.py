"""ONNX export, and use of the exported file by Classifier, the commands and ONNX Runtime."""

import json
import os
import pickle
import re
import shutil

import numpy as np
import pytest
import torch

from minibert import BertForSequenceClassification, BertModel, BertTokenizer, Classifier, Tagger, export_onnx
from tests.support.helpers import (
    ROOT,
    TOY,
    assert_close,
    generate_reviews,
    load_reference,
    parse_json_lines,
    run_cli,
    write_reviews,
)
from tests.support.training import update_metadata

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")
onnxruntime = pytest.importorskip("onnxruntime")

pytestmark = pytest.mark.slow  # each export takes several seconds

TEXTS, LABELS = generate_reviews(120)
MULTI_LABELS = [[label] + ["cat"] * ("cat" in text) for text, label in zip(TEXTS, LABELS, strict=True)]
TEST_TEXTS = [
    *generate_reviews(30, seed=1)[0],
    "",
    "Ünknown 世界 [SEP]",
    "good " + "the film was " * 40 + "awful",
    "dog " * 70,
]
OPTIONS = {"max_steps": 30, "eval_every": 30, "lr": 3e-3, "quiet": True}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """Save a multi-label classifier whose thresholds are not 0.5."""
    directory = tmp_path_factory.mktemp("model")
    Classifier.fit(TEXTS, MULTI_LABELS, TOY, out=directory, max_length=16, **OPTIONS)
    update_metadata(directory, thresholds=[0.2, 0.7, 0.4])
    return directory


@pytest.fixture(scope="module")
def onnx_path(model_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    export_onnx(model_directory, path)
    return path


def predict_labels(classifier, texts):
    return [prediction.label for prediction in classifier.predict(texts)]


def test_onnx_classifier_matches_original(model_directory, onnx_path, tmp_path):
    original = Classifier.load(model_directory)
    exported = Classifier.load(shutil.copy(onnx_path, tmp_path))
    assert_close(exported.predict_proba(TEST_TEXTS), original.predict_proba(TEST_TEXTS))
    assert predict_labels(exported, TEST_TEXTS) == predict_labels(original, TEST_TEXTS)
    assert exported.evaluate(TEXTS, MULTI_LABELS)["classes"] == original.evaluate(TEXTS, MULTI_LABELS)["classes"]
    assert exported.predict([]) == []
    assert pickle.loads(pickle.dumps(exported)).predict("good") == exported.predict("good")


def test_onnx_file_has_no_local_paths_or_custom_operators(onnx_path):
    assert str(ROOT).encode() not in onnx_path.read_bytes()
    assert {node.domain for node in onnx.load(onnx_path).graph.node} == {""}


def test_documented_program_runs_without_minibert(model_directory, onnx_path, monkeypatch):
    pytest.importorskip("tokenizers")
    page = (ROOT / "docs" / "deploying.md").read_text(encoding="utf-8")
    program = next(code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "import onnxruntime" in code)
    assert "minibert" not in program
    monkeypatch.chdir(onnx_path.parent)
    namespace = {}
    exec(program, namespace)
    original = Classifier.load(model_directory)
    for text in TEST_TEXTS:
        outputs = namespace["run"](text)
        assert_close(outputs["probabilities"], original.predict_proba([text]))
        assert set(original.classes_[outputs["chosen"][0]]) == set(original.predict(text).label)


@pytest.mark.parametrize("uses_command", [True, False])
def test_graph_accepts_any_batch_size_and_length(uses_command, tmp_path, capsys):
    path = tmp_path / "model.onnx"
    if uses_command:
        model = BertForSequenceClassification.from_pretrained(TOY)
        model.save_pretrained(tmp_path)
        assert run_cli(capsys, "export", tmp_path, "--out", path)[0] == 0
    else:
        model = BertModel.from_pretrained(TOY)
        export_onnx(model, path)
    session = onnxruntime.InferenceSession(path)
    reference_inputs = load_reference("inputs")
    smallest_inputs = {name: tensor[:1, :1] for name, tensor in reference_inputs.items()}
    larger_inputs = {name: tensor.repeat(2, 5) for name, tensor in reference_inputs.items()}
    for inputs in (reference_inputs, smallest_inputs, larger_inputs):
        expected_outputs = model(**inputs)
        actual_outputs = session.run(list(expected_outputs), {name: tensor.numpy() for name, tensor in inputs.items()})
        for actual, expected in zip(actual_outputs, expected_outputs.values(), strict=True):
            assert_close(actual, expected)


def test_int8_export_is_smaller_accurate_and_independent_of_batch(tmp_path, capsys):
    original = Classifier.fit(
        TEXTS, LABELS, TOY, out=tmp_path / "model", long_texts="windows", max_length=16, **OPTIONS
    )
    path = tmp_path / "int8.onnx"
    assert run_cli(capsys, "export", tmp_path / "model", "--out", path, "--precision", "int8")[0] == 0
    exported = Classifier.load(path)
    assert exported.precision == "int8"
    probabilities = exported.predict_proba(TEST_TEXTS)
    assert_close(probabilities, original.predict_proba(TEST_TEXTS), 0.03)
    assert (probabilities[:30] == np.concatenate([exported.predict_proba([text]) for text in TEST_TEXTS[:30]])).all()
    byte_count = sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in onnx.load(path).graph.initializer)
    assert byte_count < 0.5 * 4 * original.model.num_parameters()
    assert "QAttention" in {node.op_type for node in onnx.load(path).graph.node}

    test_path = write_reviews(tmp_path / "test.tsv", 20, seed=4)
    texts, labels = generate_reviews(20, seed=4)
    _, output, _ = run_cli(capsys, "predict", path, test_path)
    assert [record["label"] for record in parse_json_lines(output)] == predict_labels(exported, texts)
    _, output, _ = run_cli(capsys, "evaluate", path, test_path, "--format", "json")
    assert json.loads(output)["accuracy"] == exported.score(texts, labels)


@pytest.mark.parametrize(
    "options",
    [
        {"arch": "textcnn"},
        {"arch": "lstm-attention"},
        {"arch": "gru-attention", "pooling": "max", "bidirectional": False},
    ],
    ids=lambda options: options["arch"],
)
def test_exported_baseline_matches_original(options, tmp_path):
    directory = tmp_path / "model"
    original = Classifier.fit(TEXTS, LABELS, hidden_size=8, embedding_size=8, out=directory, **options, **OPTIONS)
    export_onnx(directory, tmp_path / "model.onnx")
    exported = Classifier.load(tmp_path / "model.onnx")
    assert_close(exported.decision_function(TEST_TEXTS), original.decision_function(TEST_TEXTS), 1e-4)
    assert_close(exported.decision_function([""]), original.decision_function([""]), 1e-4)


class TanhRegressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = BertModel.from_pretrained(TOY)
        self.linear = torch.nn.Linear(32, 1)

    def forward(self, ids, mask, types):
        return self.linear(self.bert(ids, mask, types).last_hidden_state[:, 0]).tanh()


def test_exported_custom_pair_regressor_keeps_label_units(tmp_path):
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    values = [20.5 + len(text) for text in TEXTS]
    original = Classifier.fit(pairs, values, TanhRegressor(), task="regression", **OPTIONS)
    export_onnx(original, tmp_path / "model.onnx")
    exported = Classifier.load(tmp_path / "model.onnx")
    test_pairs = list(zip(TEST_TEXTS, TEST_TEXTS[::-1], strict=True))
    assert_close(exported.decision_function(test_pairs), original.decision_function(test_pairs), 1e-3)
    with pytest.raises(ValueError, match="pairs"):
        exported.predict("one text")


def copy_with_metadata(source, destination, metadata):
    model = onnx.load(source)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, destination)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["truncated.onnx"], r"truncated\.onnx.*ONNX Runtime"),
        (["missing.onnx"], r"missing\.onnx"),
        (["no_metadata.onnx"], r"no_metadata\.onnx.*vocabulary"),
        (["newer.onnx"], r"newer\.onnx.*version\W+3"),
        (["model.onnx", "--precision", "int8"], "int8"),
        (["model.onnx", "--device", "cuda"], "--device"),
    ],
)
def test_predict_command_fails_for_invalid_onnx_file_or_option(
    arguments, pattern, onnx_path, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(onnx_path, tmp_path)
    (tmp_path / "truncated.onnx").write_bytes(onnx_path.read_bytes()[:5000])
    copy_with_metadata(onnx_path, tmp_path / "no_metadata.onnx", {})
    copy_with_metadata(onnx_path, tmp_path / "newer.onnx", {"classifier.json": '{"format_version": 3}'})
    status, _, error = run_cli(capsys, "predict", *arguments, "--text", "good")
    assert status == 1
    assert re.search(pattern, error)


@pytest.mark.parametrize("load", [Tagger.load, BertModel.from_pretrained, BertTokenizer.from_pretrained])
def test_other_loaders_raise_for_onnx_file(load, onnx_path):
    with pytest.raises(ValueError, match=r"model\.onnx.*ONNX"):
        load(onnx_path)


def test_save_raises_for_onnx_classifier(onnx_path, tmp_path):
    classifier = Classifier.load(onnx_path)
    with pytest.raises(ValueError, match="ONNX"):
        classifier.save(tmp_path / "saved")


def test_onnx_runtime_starts_with_telemetry_disabled(onnx_path, monkeypatch):
    session = onnxruntime.InferenceSession(onnx_path)
    environments = []

    def record_environment(*_, **__):
        environments.append(dict(os.environ))
        return session

    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setattr(onnxruntime, "InferenceSession", record_environment)
    Classifier.load(onnx_path)
    assert environments[0]["ORT_DISABLE_TELEMETRY"] == "1"
    assert "ORT_DISABLE_TELEMETRY" not in os.environ


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_model_is_exported_in_fp32(dtype, tmp_path):
    model = BertForSequenceClassification.from_pretrained(TOY, dtype=dtype)
    tokenizer = BertTokenizer.from_pretrained(TOY)
    if dtype == "float16":
        export_onnx(TOY, tmp_path / "model.onnx", dtype=dtype)
    else:
        export_onnx(Classifier(model, tokenizer, "cpu"), tmp_path / "model.onnx")
    assert model.dtype == getattr(torch, dtype)
    expected = Classifier(model.float(), tokenizer, "cpu").decision_function(TEST_TEXTS)
    assert_close(Classifier.load(tmp_path / "model.onnx").decision_function(TEST_TEXTS), expected)


def test_large_model_is_exported_with_external_data(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("minibert.export.onnx_export.MAX_SINGLE_FILE_BYTES", 1000)
    export_onnx(TOY, tmp_path / "model.onnx")
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "model.onnx.data"]
    assert "model.onnx.data" in caplog.text
    assert [entry.version for entry in onnx.load(tmp_path / "model.onnx").opset_import] == [20]
    assert_close(
        Classifier.load(tmp_path / "model.onnx").decision_function(TEST_TEXTS),
        Classifier.load(TOY).decision_function(TEST_TEXTS),
    )


def test_export_raises_and_keeps_existing_file_if_graph_differs_from_model(tmp_path):
    class DependsOnTracing(BertForSequenceClassification):
        def _logits(self, encoded):
            return super()._logits(encoded) + torch.compiler.is_compiling()

    (tmp_path / "model.onnx").write_text("previous")
    with pytest.raises(ValueError, match="logits"):
        export_onnx(DependsOnTracing.from_pretrained(TOY), tmp_path / "model.onnx", overwrite=True)
    assert os.listdir(tmp_path) == ["model.onnx"]
    assert (tmp_path / "model.onnx").read_text() == "previous"
