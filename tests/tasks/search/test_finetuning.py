"""`Embedder.fit` and `PairScorer.fit`."""

import json

import numpy as np
import pytest
import torch

from minibert import BertModel, Classifier, Embedder, PairScorer
from tests.support.fake_device import use_fake_device
from tests.support.helpers import TOY, assert_close, load_weights
from tests.support.search import (
    LABELLED_PAIRS,
    LABELS,
    PAIRS,
    TEXTS,
    TRIPLES,
    convert_to_labelled_pairs,
    fit_embedder,
    fit_reranker,
    generate_triples,
    write_cross_encoder,
    write_encoder,
    write_sentence_encoder,
)
from tests.support.training import create_interrupt_callback, get_notes, read_log

DEV_PAIRS, DEV_LABELS = convert_to_labelled_pairs(generate_triples(30, seed=1))
IDENTITY = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}


@pytest.mark.parametrize(
    ("data", "expected_note", "step_count"),
    [
        ((PAIRS,), "in-batch negatives, since", 40),
        ((TRIPLES,), "in-batch negatives and 80 hard negatives", 40),
        ((LABELLED_PAIRS, LABELS), "ranking loss", 80),
    ],
)
def test_embedder_learns_with_the_loss_that_its_data_selects(data, expected_note, step_count, tmp_path):
    embedder = fit_embedder(*data, model=write_encoder(tmp_path), dev=(DEV_PAIRS, DEV_LABELS), max_steps=step_count)
    assert expected_note in get_notes(embedder)
    assert embedder.metrics["dev_before"]["recall@1"] < 0.7
    assert embedder.metrics["dev"]["recall@1"] > 0.9


@pytest.mark.parametrize("high_score", [1, 5])
def test_reranker_learns_labels_and_scores(high_score, tmp_path):
    labels = [high_score * ("good" in passage) for _, passage in LABELLED_PAIRS]
    scorer = fit_reranker(labels=labels, model=write_encoder(tmp_path), max_steps=60, dropout=0, dev_share=0)
    is_relevant = ["good" in passage for _, passage in DEV_PAIRS]
    assert (scorer.score(DEV_PAIRS) > 0.5).tolist() == is_relevant


def test_reranker_reads_negatives_as_label_zero():
    expected = fit_reranker().score(DEV_PAIRS)
    assert_close(fit_reranker(TRIPLES, None).score(DEV_PAIRS), expected, 0)


def test_reranker_keeps_trained_head_and_activation(tmp_path):
    checkpoint = write_cross_encoder(tmp_path / "start", **IDENTITY)
    fit_reranker(model=checkpoint, out=tmp_path / "run", lr=1e-9, dev_share=0)
    assert_close(PairScorer.load(tmp_path / "run").score(PAIRS), PairScorer.load(checkpoint).score(PAIRS))


def test_classifier_that_replaces_reranker_head_names_the_remedy(tmp_path):
    options = {"max_steps": 1, "few_rows": False, "dev_share": 0, "quiet": True}
    classifier = Classifier.fit(LABELLED_PAIRS, LABELS, write_cross_encoder(tmp_path), **options)
    assert "PairScorer.fit" in get_notes(classifier)
    with pytest.raises(ValueError, match=r"2 classes.*PairScorer\.fit"):
        PairScorer(classifier.model, classifier.tokenizer).score(PAIRS)


@pytest.mark.parametrize("passes_module", [False, True])
def test_embedder_keeps_pooling_prompt_and_normalization(passes_module, tmp_path):
    checkpoint = write_sentence_encoder(tmp_path / "start")
    model = BertModel.from_pretrained(checkpoint) if passes_module else checkpoint
    fit_embedder(model=model, out=tmp_path / "run", lr=1e-9, dev_share=0)
    assert_close(Embedder.load(tmp_path / "run").embed(TEXTS), Embedder.load(checkpoint).embed(TEXTS))


def test_fit_does_not_change_tokenizer_of_caller(tokenizer):
    expected = tokenizer.model_max_length
    fit_embedder(tokenizer=tokenizer, max_length=8, max_steps=1)
    assert tokenizer.model_max_length == expected


@pytest.mark.parametrize("fit", [fit_embedder, fit_reranker])
def test_starting_model_is_saved_if_training_is_worse_on_dev(fit, tmp_path):
    checkpoint = write_cross_encoder(tmp_path / "start")
    if fit is fit_embedder:
        embed = Embedder.load(checkpoint).embed
        first_vectors, second_vectors = (embed(texts, normalize=True) for texts in zip(*DEV_PAIRS, strict=True))
        dev_scores = (first_vectors * second_vectors).sum(1)
    else:
        dev_scores = PairScorer.load(checkpoint).score(DEV_PAIRS)
    predictor = fit(LABELLED_PAIRS, LABELS, checkpoint, dev=(DEV_PAIRS, dev_scores), out=tmp_path / "run")
    assert "Keeping the starting model" in get_notes(predictor)
    assert predictor.metrics["dev"] == predictor.metrics["dev_before"]
    starting_weights = {name.removeprefix("bert."): tensor for name, tensor in load_weights(checkpoint).items()}
    for name, tensor in load_weights(tmp_path / "run").items():
        assert torch.equal(tensor, starting_weights[name.removeprefix("bert.")])


def test_trained_model_is_saved_if_it_equals_starting_model_on_dev():
    embedder = fit_embedder(dev=[("a cat", "good"), ("the cat", "good")])
    assert embedder.metrics["training"]["best_step"] == 3


@pytest.mark.parametrize(
    ("options", "expected_epochs"), [({}, [0, 3]), ({"epochs": 7}, [0, 3, 6, 7]), ({"eval_every": 5}, [0, 1, 2, 3])]
)
def test_embedder_evaluates_dev_every_three_epochs_by_default(options, expected_epochs):
    log = []
    options = {"max_steps": None, "eval_every": None, "callbacks": [log.append]} | options
    fit_embedder(dev=(DEV_PAIRS, DEV_LABELS), **options)
    assert [entry["epoch"] for entry in log if "dev" in entry] == expected_epochs


def test_reports_have_metrics_before_and_after_training(tmp_path):
    pytest.importorskip("matplotlib")
    test_triples = generate_triples(10, seed=2)
    embedder = fit_embedder(test=test_triples, out=tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert list(metrics) == ["dev_before", "dev", "test_before", "test", "training"]
    assert metrics["test_before"] == Embedder.load(TOY, "cpu").evaluate(test_triples)
    assert metrics["test"] == embedder.evaluate(test_triples)
    assert "<b>dev_before</b>" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("pair_count", "options", "expected_count"),
    [(400, {}, 40), (4000, {}, 200), (15_000, {}, 300), (4000, {"dev_share": 0.1}, 400)],
)
def test_embedder_holds_out_smaller_fraction_of_larger_data(pair_count, options, expected_count):
    pairs = [(f"cat {index}", f"good {index}") for index in range(pair_count)]
    assert fit_embedder(pairs, max_steps=1, **options).metrics["dev"]["rows"] == expected_count


def test_dev_split_keeps_rows_of_one_query_together():
    metrics = fit_reranker(max_steps=1).metrics["dev"]
    assert metrics["rows"] == 2 * metrics["queries"]


def test_resumed_run_equals_uninterrupted_run(tmp_path, monkeypatch):
    monkeypatch.setattr("minibert.reports.run_report.find_spec", lambda _: None)
    options = {"max_steps": 6, "eval_every": 3, "batch_size": 8, "accumulate": 2, "dropout": 0.1}
    fit_embedder(out=tmp_path / "expected", **options)
    with pytest.raises(KeyboardInterrupt):
        fit_embedder(out=tmp_path / "resumed", callbacks=[create_interrupt_callback(1)], **options)
    with pytest.raises(ValueError, match="data differs"):
        fit_embedder(PAIRS[::-1], out=tmp_path / "resumed", resume=True, **options)
    fit_embedder(out=tmp_path / "resumed", resume=True, **options)
    torch.testing.assert_close(load_weights(tmp_path / "resumed"), load_weights(tmp_path / "expected"), atol=0, rtol=0)
    assert [entry["step"] for entry in read_log(tmp_path / "resumed") if "dev" in entry] == [0, 3, 6]


@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize("data_kind", ["triples", "scores", "reranker"])
def test_training_on_simulated_device_matches_cpu(data_kind, device, tmp_path):
    checkpoint = write_sentence_encoder(tmp_path)

    def train_and_predict(device):
        options = {"model": checkpoint, "device": device, "precision": "fp32", "dropout": 0, "max_steps": 1}
        options |= {"batch_size": 4, "accumulate": 2, "dev_share": 0, "lr": 5e-4}
        if data_kind == "reranker":
            return fit_reranker(**options).score(PAIRS[:8])
        data = (TRIPLES,) if data_kind == "triples" else (LABELLED_PAIRS, LABELS)
        return fit_embedder(*data, **options).embed(TEXTS)

    expected = train_and_predict("cpu")
    with use_fake_device(device):
        assert_close(train_and_predict(device), expected, 1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_loss_on_simulated_device_is_close_to_fp32(precision, fast_cuda, tmp_path):
    def compute_losses(**options):
        log = []
        options |= {"lr": 1e-3, "max_steps": 2, "dropout": 0, "dev_share": 0, "callbacks": [log.append]}
        fit_embedder(TRIPLES, model=write_encoder(tmp_path), **options)
        return [entry["loss"] for entry in log]

    expected = compute_losses()
    with use_fake_device("cuda"):
        np.testing.assert_allclose(compute_losses(device="cuda", precision=precision), expected, rtol=0.02)


@pytest.mark.parametrize(
    ("fit", "arguments", "message"),
    [
        (fit_embedder, {"scores": [1] * len(PAIRS)}, "every training pair has the score 1"),
        (fit_embedder, {"batch_size": 1}, "`batch_size`.*at least 2"),
        (fit_embedder, {"metric": "spearman"}, "`metric` must be one of ndcg@10"),
        (fit_embedder, {"metric": "mrr", "dev_share": 0}, "`metric` needs dev data"),
        (fit_embedder, {"max_length": 65}, "limit is 64"),
        (fit_reranker, {"labels": None}, "needs irrelevant pairs"),
    ],
)
def test_unusable_data_or_setting_raises(fit, arguments, message):
    with pytest.raises(ValueError, match=message):
        fit(**arguments)
