"""Compare with transformers and sentence-transformers on published checkpoints."""

import numpy as np
import pytest
import torch

import minibert
from tests.support.helpers import (
    CASED,
    CHINESE,
    MINILM,
    MULTILINGUAL,
    TINY,
    UNCASED,
    assert_close,
    download_model,
    get_shared_path,
)

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.live

PARAPHRASE = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FIRST_TEXTS = ["The [MASK] sat on the mat, and nobody minded.", "今天天气很好，我们去公园。", "Ça va?", "No."]
SECOND_TEXTS = ["It slept.", "公园里有很多人", "Oui, très bien, merci beaucoup.", "Why?"]


@pytest.mark.parametrize("name", [UNCASED, CASED, CHINESE, MULTILINGUAL])
@torch.no_grad()
def test_base_models_match_at_every_position(name, tmp_path):
    directory = download_model(name)
    inputs = minibert.BertTokenizer.from_pretrained(directory)(
        FIRST_TEXTS, SECOND_TEXTS, padding=True, return_tensors="pt"
    )
    minibert.BertForSequenceClassification.from_pretrained(directory, num_labels=5).save_pretrained(tmp_path)
    for head, source in (
        ("BertForPreTraining", directory),
        ("BertForNextSentencePrediction", directory),
        ("BertForSequenceClassification", tmp_path),
    ):
        models = [getattr(library, head).from_pretrained(source) for library in (minibert, transformers)]
        is_pretraining = head == "BertForPreTraining"
        for dtype, token_tolerance, row_tolerance in ((torch.float32, 1e-3, 1e-4), (torch.float64, 1e-8, 1e-8)):
            actual, expected = (model.to(dtype)(**inputs, output_hidden_states=is_pretraining) for model in models)
            if is_pretraining:
                assert_close(torch.stack(actual.hidden_states), torch.stack(expected.hidden_states), token_tolerance)
                assert_close(actual.prediction_logits, expected.prediction_logits, token_tolerance)
                assert_close(actual.seq_relationship_logits, expected.seq_relationship_logits, row_tolerance)
            else:
                assert_close(actual.logits, expected.logits, row_tolerance)
    (tmp_path / "model.safetensors").unlink()


@pytest.mark.parametrize(("name", "dtype", "tolerance"), [(TINY, torch.float64, 1e-8), (UNCASED, torch.float32, 1e-4)])
def test_packed_gradients_match_transformers(name, dtype, tolerance):
    inputs = minibert.BertTokenizer.from_pretrained(download_model(name))(
        FIRST_TEXTS, SECOND_TEXTS, padding=True, return_tensors="pt"
    )
    model, reference = (
        library.BertForSequenceClassification.from_pretrained(download_model(name), dtype=dtype)
        for library in (minibert, transformers)
    )
    reference.load_state_dict(model.state_dict())
    for variant in (model, reference):
        variant(**inputs, labels=torch.tensor([0, 1, 1, 0])).loss.backward()
    for key, parameter in model.named_parameters():
        assert_close(parameter.grad, reference.get_parameter(key).grad, tolerance)


def test_fill_mask_and_next_sentence_predictions():
    texts = ["Paris is the [MASK] of France.", "[MASK] is good."]
    expected = transformers.pipeline("fill-mask", str(download_model(UNCASED)), device="cpu")(texts)
    for (candidates,), entries in zip(
        minibert.MaskFiller.load(download_model(UNCASED), "cpu").fill(texts), expected, strict=True
    ):
        assert [candidate.token for candidate in candidates] == [entry["token_str"] for entry in entries]
        assert_close([candidate.score for candidate in candidates], [entry["score"] for entry in entries], 1e-4)
    pairs = [
        ("He went to the shop.", "He bought some milk."),
        ("He went to the shop.", "Penguins are flightless birds."),
    ]
    follows, unrelated = minibert.NextSentenceScorer.load(download_model(UNCASED), "cpu").score(pairs)
    assert follows > 0.99
    assert unrelated < 0.01


@pytest.mark.parametrize("name", [MINILM, "intfloat/e5-small-v2", PARAPHRASE])
def test_embeddings_match_sentence_transformers(name):
    download_model(name)
    texts = [*FIRST_TEXTS, "", "  padded  ", "A long review of a long film. " * 90]
    reference = pytest.importorskip("sentence_transformers").SentenceTransformer(name, device="cpu")
    assert_close(minibert.Embedder.load(name, "cpu").embed(texts), reference.encode(texts), 1e-5)


def test_cross_encoder_scores_match_sentence_transformers():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    download_model(name)
    pairs = [
        *zip(FIRST_TEXTS, SECOND_TEXTS, strict=True),
        ("how long is the film?", "The film lasts three hours. " * 120),
    ]
    reference = pytest.importorskip("sentence_transformers").CrossEncoder(name, device="cpu")
    assert_close(minibert.PairScorer.load(name, "cpu").score(pairs), reference.predict(pairs), 1e-4)


def test_entities_match_the_pipeline_on_wnut():
    """On every 20th sentence; `python -m benchmarks tasks:tag` checks them all."""
    directory = download_model("dslim/bert-base-NER")
    texts = [
        " ".join(words) for words, _ in minibert.read_conll(get_shared_path("data/wnut17/emerging.dev.conll"))[::20]
    ]
    expected = transformers.pipeline("ner", str(directory), aggregation_strategy="first", device="cpu")(texts)
    actual = minibert.Tagger.load(directory, "cpu").tag(texts)
    assert [[(entity.label, entity.start, entity.end) for entity in row] for row in actual] == [
        [(entry["entity_group"], entry["start"], entry["end"]) for entry in row] for row in expected
    ]
    assert_close(
        [entity.score for row in actual for entity in row],
        np.array([entry["score"] for row in expected for entry in row]),
        1e-4,
    )


def test_long_text_is_tagged_completely():
    text = "The river Rhine flows past Köln on its way north. " * 70
    tagger = minibert.Tagger.load(download_model("dslim/bert-base-NER"), "cpu")
    tagger.max_length = 64  # in 512 tokens of one repeated sentence the model itself misses some, under any library
    actual = tagger.tag(text)
    assert [entity.text for entity in actual] == ["Rhine", "Köln"] * 70


def test_int8_embeddings_do_not_depend_on_the_batch():
    embedder = minibert.Embedder.load(download_model(MINILM), "cpu", "int8")
    words = " ".join(FIRST_TEXTS + SECOND_TEXTS).split()
    texts = [" ".join((words * 9)[start : start + count]) for start, count in enumerate([*range(1, 60), 7, 7, 7, 200])]
    assert_close(np.array([embedder.embed(text) for text in texts]), embedder.embed(texts), 1e-6)


def test_int8_mask_scores_do_not_depend_on_the_batch():
    predictor = minibert.MaskFiller.load(download_model(TINY), "cpu", "int8")
    words = " ".join(FIRST_TEXTS + SECOND_TEXTS).split() * 20
    texts = [" ".join(words[index : index + 12 - index % 9] + ["[MASK]"] * (1 + index % 9)) for index in range(300)]

    def collect_scores(results):
        return [candidate.score for masks in results for candidates in masks for candidate in candidates]

    assert_close(
        collect_scores(predictor.fill([text])[0] for text in texts), collect_scores(predictor.fill(texts)), 1e-5
    )


def select_non_padding_positions(outputs, inputs):
    token_mask = inputs["attention_mask"] > 0
    tensors = {name: torch.stack(value, 2) if name == "hidden_states" else value for name, value in outputs.items()}
    return {
        name: tensor[token_mask] if tensor.shape[:2] == token_mask.shape else tensor for name, tensor in tensors.items()
    }


@pytest.mark.parametrize(
    ("name", "head", "tolerance"),
    [
        ("distilbert/distilbert-base-uncased", "MaskedLM", 1e-3),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "SequenceClassification", 1e-4),
        ("distilbert/distilbert-base-cased-distilled-squad", "QuestionAnswering", 1e-4),
        ("FacebookAI/roberta-base", "MaskedLM", 1e-3),
        ("FacebookAI/xlm-roberta-base", "MaskedLM", 1e-3),
    ],
)
@torch.no_grad()
def test_other_families_match_at_non_padding_positions(name, head, tolerance):
    directory = download_model(name)
    tokenizer, reference = (library.AutoTokenizer.from_pretrained(directory) for library in (minibert, transformers))
    first_texts = [text.replace("[MASK]", tokenizer.mask_token) for text in FIRST_TEXTS]
    edge_cases = [
        " two  spaces\t\r\n",
        "ﬁ ½ 🙂 한국 e\u0301\u200b",
        f"a{tokenizer.mask_token} {tokenizer.sep_token}b",
        "",
        "x " * 600,
    ]
    for texts in ([first_texts + edge_cases], [first_texts + edge_cases, SECOND_TEXTS + edge_cases[::-1]]):
        options = {"truncation": True, "return_offsets_mapping": True}
        assert tokenizer(*texts, **options) == reference(*texts, **options).data
    inputs = tokenizer(first_texts, SECOND_TEXTS, padding=True, return_tensors="pt")
    models = [
        getattr(library, f"AutoModelFor{head}").from_pretrained(directory) for library in (minibert, transformers)
    ]
    for dtype, dtype_tolerance in ((torch.float32, tolerance), (torch.float64, 1e-8)):
        outputs = (model.to(dtype)(**inputs, output_hidden_states=True) for model in models)
        actual, expected = (select_non_padding_positions(output, inputs) for output in outputs)
        torch.testing.assert_close(actual, expected, atol=dtype_tolerance, rtol=0)
