"""The corpus, masking and masked language model training."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from minibert import BertForPreTraining, Classifier, MaskFiller, pretrain
from minibert.options import FileOptions, PretrainOptions
from minibert.tasks.pretraining.batches import MaskedBatches, compute_pretraining_loss
from minibert.tasks.pretraining.corpus import Corpus, TextFiles, read_text_lines, write_corpus
from minibert.tasks.pretraining.holdout import hold_out_passages
from minibert.tasks.pretraining.masking import Masker, sample_sentence_pairs
from minibert.tasks.pretraining.wikitext import convert_wikitext
from tests.support.helpers import TOY, assert_close, copy_checkpoint, generate_reviews, load_weights
from tests.support.training import QUIET_CPU, get_notes


def create_corpus(text, tokenizer, directory, capacity=12):
    (directory / "text.txt").write_bytes(text.encode())
    write_corpus(directory, "name", TextFiles([directory / "text.txt"]), tokenizer, capacity, progress=False)
    return Corpus.open(directory, "name")


def assert_sample_rate(outcomes, expected):
    """Allow four standard errors of a binomial proportion."""
    standard_error = (expected * (1 - expected) / outcomes.size) ** 0.5
    assert outcomes.mean() == approx(expected, abs=4 * standard_error)


def test_corpus_is_memory_mapped_and_passages_respect_document_boundaries(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("minibert.tasks.pretraining.corpus._FLUSH_TOKENS", 3)
    corpus = create_corpus("\ufeffa b\r\nc\r\nd e f\r\n \r\n\r\ng\n\nh i j k l m", tokenizer, tmp_path, capacity=4)
    passages = [tokenizer.decode(corpus.ids[start : start + length]) for start, length, _ in corpus.passages]
    assert passages == ["a b c", "d e f", "g", "h i j k", "l m"]
    assert isinstance(corpus.ids, np.memmap)


def test_masker_uses_bert_probabilities_and_skips_special_tokens(tokenizer):
    generator = np.random.default_rng(0)
    ids = generator.integers(len(tokenizer), size=(4000, 128))
    inputs, labels = Masker(tokenizer)(ids, generator)
    is_special = np.isin(ids, tokenizer.all_special_ids)
    is_selected = labels != -100
    assert not is_selected[is_special].any()
    assert (inputs == ids)[~is_selected].all()
    assert (labels == ids)[is_selected].all()
    is_masked = (inputs == tokenizer.mask_token_id)[is_selected]
    is_unchanged = (inputs == ids)[is_selected]
    collision_probability = 0.1 / (len(tokenizer) - 5)  # the random replacement can equal the original token
    assert_sample_rate(is_selected[~is_special], 0.15)
    assert_sample_rate(is_masked, 0.8)
    assert_sample_rate(is_unchanged, 0.1 + collision_probability)
    assert_sample_rate(~is_masked & ~is_unchanged, 0.1 - collision_probability)
    assert not np.isin(inputs[is_selected][~is_masked], tokenizer.all_special_ids).any()


def test_whole_word_masking_selects_all_tokens_of_word(tokenizer, tmp_path):
    corpus = create_corpus("unable 中国人 好 ， 体育 [SEP] ok", tokenizer, tmp_path)
    batches = MaskedBatches(corpus, corpus.passages, tokenizer, PretrainOptions(whole_word=True))
    is_selected = (batches.create_batch(np.zeros(5000, int), np.random.default_rng(0))["labels"] != -100).numpy()
    for positions in ([1, 2], [3, 4, 5], [6], [8, 9], [11]):
        assert (is_selected[:, positions] == is_selected[:, positions[:1]]).all()
        assert is_selected[:, positions].mean() == approx(0.15, abs=0.02)
    assert (is_selected[:, 5] & is_selected[:, 6]).mean() == approx(0.15**2, abs=0.01)
    assert not is_selected[:, [0, 10, 12]].any()


def test_half_of_sentence_pairs_use_another_document(tokenizer, tmp_path):
    documents = ["x x\nx x x\nx".replace("x", letter) for letter in "abcdefgh"]
    corpus = create_corpus("\n\n".join(documents), tokenizer, tmp_path)
    passages = np.tile(corpus.passages, (300, 1))
    starts, lengths, is_replaced = sample_sentence_pairs(corpus, passages, corpus.passages, np.random.default_rng(0))
    assert ((corpus.ids[starts[:, 0]] != corpus.ids[starts[:, 1]]) == is_replaced).all()
    assert is_replaced.mean() == approx(0.5, abs=0.04)
    assert set(lengths[:, 0]) == {2, 5}
    assert (lengths.sum(1) == 6).all()
    assert (starts[:, 0] + lengths[:, 0] == starts[:, 1])[is_replaced == 0].all()


def test_pretraining_loss_matches_model_loss(tokenizer, tmp_path):
    corpus = create_corpus("\n".join(generate_reviews(60)[0]), tokenizer, tmp_path, capacity=20)
    batches = MaskedBatches(corpus, corpus.passages, tokenizer, PretrainOptions(next_sentence=True))
    batch = batches.create_batch(np.arange(8), np.random.default_rng(0))
    model = BertForPreTraining.from_pretrained(TOY)
    inputs = [batch[name] for name in ("input_ids", "attention_mask", "token_type_ids")]
    expected = model(*inputs, labels=batch["labels"], next_sentence_label=batch["replaced"]).loss
    assert_close(compute_pretraining_loss(model, batch), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"from_scratch": True, "recipe": "original", "next_sentence": True, "whole_word": True}]
)
def test_pretrain_lowers_loss_and_saves_usable_checkpoint(tmp_path, options):
    texts, _ = generate_reviews(900)
    lines = [text + ("\n\n" if index % 6 == 0 else "\n") for index, text in enumerate(texts)]
    (tmp_path / "text.txt").write_text("".join(lines))
    directory = tmp_path / "run"
    metrics = pretrain(tmp_path / "text.txt", directory, TOY, lr=5e-3, max_steps=80, quiet=True, **options).metrics
    assert metrics["dev"]["loss"] < metrics["dev_before"]["loss"] - 1.5
    pooler_key = "bert.pooler.dense.weight"
    assert torch.equal(load_weights(directory)[pooler_key], load_weights(TOY)[pooler_key]) == (not options)
    best_candidate = MaskFiller.load(directory).fill("the [MASK] is good")[0][0]
    assert best_candidate.token in " ".join(texts[:50]).split()
    classifier = Classifier.fit(*generate_reviews(200), directory, lr=2e-3, quiet=True)
    assert classifier.score(*generate_reviews(40, 1)) > 0.9


def test_each_table_row_is_one_document(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "\\u597d\\nb", "label": 1}\n{"text": "c", "label": 0}\n')
    assert list(read_text_lines(tmp_path / "a.jsonl", FileOptions())) == ["好", "b", "", "c", ""]


def test_wikitext_article_is_one_document_and_unk_is_unknown_token(tokenizer, tmp_path):
    text = " \n = a = \n \n b <unk> \n = c = \n \n = = d = = \n \n e @-@ f \n \n \n = g = \n \n h \n"
    corpus = create_corpus(text, tokenizer, tmp_path, capacity=20)
    passages = [corpus.ids[start : start + length].tolist() for start, length, _ in corpus.passages]
    assert passages == tokenizer(["a b [UNK] = c = d e-f", "g h"], add_special_tokens=False)["input_ids"]


@given(st.lists(st.sampled_from(["", " ", "a", "a = b", "==", "= =", "= = =", "= a", "= a = =", "== a =="])))
def test_text_without_wikitext_headings_keeps_its_documents(lines):
    def split_documents(lines):
        documents = "\n".join(map(str.strip, lines)).split("\n\n")
        return [document.strip() for document in documents if document.strip()]

    assert split_documents(convert_wikitext(lines, "[UNK]")) == split_documents(lines)


@settings(max_examples=50)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=30), st.floats(0, 0.9))
def test_held_out_passages_are_complete_documents_or_end_of_text(document_sizes, dev_share):
    documents = np.repeat(np.arange(len(document_sizes)), document_sizes)
    indices = np.arange(len(documents))
    train, dev = hold_out_passages(np.stack([indices, indices, documents], 1), dev_share, seed=0)
    assert sorted([*train[:, 0], *dev[:, 0]]) == indices.tolist()
    assert int(len(indices) * dev_share) / 2 <= len(dev) <= len(indices) * dev_share
    assert set(train[:, 2]).isdisjoint(dev[:, 2]) or train[-1, 0] < dev[0, 0]


@pytest.mark.parametrize(
    ("text", "config", "expected"),
    [("жук a", {}, "50% of the tokens are [UNK]"), ("a b", {"vocab_size": 30522}, "the config has 30,522")],
)
def test_unsuitable_vocabulary_gets_warning(tmp_path, caplog, text, config, expected):
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    checkpoint = copy_checkpoint(TOY, tmp_path / "start", **config)
    predictor = pretrain(tmp_path / "text.txt", tmp_path / "run", checkpoint, from_scratch=True, epochs=1, **QUIET_CPU)
    assert len(caplog.messages) == 1
    assert expected in caplog.text
    assert expected in get_notes(predictor)
