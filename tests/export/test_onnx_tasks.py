"""The ONNX file of an embedder, a reranker or a tagger gives the results of its model directory."""

import json
import pickle
from dataclasses import astuple

import pytest

from minibert import Classifier, Embedder, PairScorer, Tagger, export_onnx
from tests.support.helpers import FIXTURES, assert_close, parse_json_lines, run_cli
from tests.support.search import TEXTS, TRIPLES, fit_embedder, fit_reranker, write_encoder, write_sentence_encoder

pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")

pytestmark = pytest.mark.slow  # each export takes several seconds

TEST_TEXTS = [*TEXTS, "", "Ünknown 世界 [SEP]"]
TEST_PAIRS = list(zip(TEST_TEXTS, TEST_TEXTS[::-1], strict=True))
SENTENCES = [(text.split(), ["B-SHORT" if len(word) < 4 else "B-LONG" for word in text.split()]) for text in TEXTS]


def save_and_export(predictor, directory, exports_instance=False):
    predictor.save(directory)
    export_onnx(predictor if exports_instance else directory, directory / "model.onnx")
    return directory / "model.onnx"


@pytest.fixture(scope="module")
def embedder_path(tmp_path_factory):
    checkpoint = write_sentence_encoder(tmp_path_factory.mktemp("start"), num_hidden_layers=1)
    embedder = fit_embedder(model=checkpoint, dev_share=0)
    return save_and_export(embedder, tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def reranker_path(tmp_path_factory):
    checkpoint = write_encoder(tmp_path_factory.mktemp("start"), num_hidden_layers=1)
    scorer = fit_reranker(model=checkpoint, max_length=20, dev_share=0)
    return save_and_export(scorer, tmp_path_factory.mktemp("reranker"), exports_instance=True)


@pytest.fixture(scope="module")
def tagger_path(tmp_path_factory):
    """RoBERTa's tokenizer needs the setting `respaces`, and the length of 16 needs several windows."""
    pytest.importorskip("tokenizers")
    options = {"max_steps": 1, "max_length": 16, "dev_share": 0, "quiet": True}
    tagger = Tagger.fit(SENTENCES, FIXTURES / "families" / "roberta", **options)
    return save_and_export(tagger, tmp_path_factory.mktemp("tagger"))


def test_embedder_file_matches_directory(embedder_path):
    original = Embedder.load(embedder_path.parent, "cpu")
    exported = Embedder.load(embedder_path)
    assert_close(exported.embed(TEST_TEXTS), original.embed(TEST_TEXTS))
    assert exported.embed([]).shape == (0, 12)
    assert exported.evaluate(TRIPLES[:10]) == original.evaluate(TRIPLES[:10])
    assert_close(pickle.loads(pickle.dumps(exported)).embed("a cat"), original.embed("a cat"))


@pytest.mark.parametrize("options", [{"pooling": "cls"}, {"normalize": False}])
def test_embedder_file_raises_for_option_that_its_graph_fixes(options, embedder_path):
    with pytest.raises(ValueError, match="ONNX file has a fixed"):
        Embedder.load(embedder_path).embed(TEXTS, **options)


def test_reranker_file_matches_directory(reranker_path):
    expected = PairScorer.load(reranker_path.parent, "cpu").score(TEST_PAIRS)
    assert_close(PairScorer.load(reranker_path).score(TEST_PAIRS), expected)


def test_reranker_file_gives_its_logits_as_a_classifier(reranker_path):
    expected = Classifier.load(reranker_path.parent, "cpu").decision_function(TEST_PAIRS)
    assert_close(Classifier.load(reranker_path).decision_function(TEST_PAIRS), expected)


def test_tagger_file_matches_directory(tagger_path):
    original = Tagger.load(tagger_path.parent, "cpu")
    exported = Tagger.load(tagger_path)
    expected = [value for entities in original.tag(TEST_TEXTS) for entity in entities for value in astuple(entity)]
    actual = [value for entities in exported.tag(TEST_TEXTS) for entity in entities for value in astuple(entity)]
    assert expected
    assert actual == pytest.approx(expected, abs=1e-5)
    assert exported.evaluate(SENTENCES) == original.evaluate(SENTENCES)


@pytest.mark.parametrize(
    ("fixture_name", "arguments", "field"),
    [
        ("embedder_path", ["embed"], "embedding"),
        ("reranker_path", ["score", "--pair", "good"], "score"),
        ("tagger_path", ["tag"], "entities"),
    ],
)
def test_command_gives_same_result_for_file_and_directory(fixture_name, arguments, field, request, capsys):
    def run_command(model):
        _, output, _ = run_cli(capsys, *arguments, model, "--text", TEXTS[-1], "--device", "cpu")
        result = parse_json_lines(output)[0][field]
        return [entity["score"] for entity in result] if field == "entities" else result

    path = request.getfixturevalue(fixture_name)
    assert_close(run_command(path), run_command(path.parent))


@pytest.mark.parametrize("fixture_name", ["embedder_path", "reranker_path", "tagger_path"])
def test_evaluate_command_gives_same_metrics_for_file_and_directory(fixture_name, request, tmp_path, capsys):
    if fixture_name == "tagger_path":
        records = [{"tokens": words, "tags": tags} for words, tags in SENTENCES]
    else:
        records = [dict(zip(("query", "positive", "negative"), triple, strict=True)) for triple in TRIPLES[:8]]
    data_path = tmp_path / "test.jsonl"
    data_path.write_text("\n".join(map(json.dumps, records)))
    path = request.getfixturevalue(fixture_name)
    status, output, _ = run_cli(capsys, "evaluate", path, data_path)
    assert status == 0
    assert output == run_cli(capsys, "evaluate", path.parent, data_path, "--device", "cpu")[1]


@pytest.mark.parametrize(
    ("fixture_name", "predictor_class", "expected_command"),
    [("embedder_path", Classifier, "embed"), ("reranker_path", Tagger, "score"), ("tagger_path", Embedder, "tag")],
)
def test_file_of_another_task_raises_with_its_command(fixture_name, predictor_class, expected_command, request):
    with pytest.raises(ValueError, match=f"run it with minibert {expected_command}"):
        predictor_class.load(request.getfixturevalue(fixture_name))
